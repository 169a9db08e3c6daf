"""Exported files beside Python: python benchmarks/serving.py [FOLDER]

With FOLDER, which holds the Abt-Buy tables, it also runs serving/without_torch.py in a new environment without torch.
"""

import json
import subprocess
import sys
import tempfile
import venv
from functools import partial
from pathlib import Path

import faiss
import torch
from huggingface_hub import snapshot_download
from measuring import announce, embeddings_for, side_by_side, table
from onnxruntime import InferenceSession, SessionOptions

from cove_lightning import Gallery, Verifier, load_data, load_embeddings, load_encoder, split_by_identity

MODEL = "Xenova/all-MiniLM-L6-v2"
RECIPE = Path(__file__).parents[1] / "serving/without_torch.py"
WITH_TORCH = """
import json, sys
from cove_lightning import Verifier, load_encoder
verifier = Verifier.from_pretrained(sys.argv[1])
probe, reference = json.loads(input())
print(verifier.verify([probe], [reference], encoder=load_encoder(verifier.encoder)))
"""
# A child of this process would report this one's peak memory as its own.
PEAK = "import resource, subprocess, sys; subprocess.run(sys.argv[1:]); print(resource.getrusage(-1).ru_maxrss)"


def session_of(deployed, path):
    settings = SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.add_session_config_entry("session.force_spinning_stop", "1")  # or its idle threads would slow the others
    return InferenceSession(deployed.export_onnx(path), settings)


def one_at_a_time(folder):
    """Yield rows of microseconds. Each timing is of 20 calls in a row."""

    def row(name, ours, exported, other=None):
        works = {"Python": ours, "exported": exported} | ({"faiss": other} if other else {})
        times = side_by_side({key: lambda work=work: [work() for _ in range(20)] for key, work in works.items()}, 50)
        found = [f"{1e6 * seconds / 20:.0f}" for seconds in times.values()]
        return name, *found, *["-"] * (not other), f"{times['exported'] / times.get('faiss', times['Python']):.2f}"

    embeddings = embeddings_for([2] * 6001, 512)[0].numpy()
    verifier = Verifier(embeddings[:2000:2], far=1e-4)
    session = session_of(verifier, folder / "pairs.onnx")
    first = 2000 + 2 * int(verifier.verify(embeddings[2000::2], embeddings[2001::2]).nonzero()[0])
    for name, pair in (("an accepted pair, m = 1,000", (first, first + 1)), ("an impostor pair", (first, first + 2))):
        probe, reference = (embeddings[[each]] for each in pair)
        feed = {"probes": probe, "references": reference}
        yield row(name, partial(verifier.verify, probe, reference), partial(session.run, None, feed))
    enrolled, probe = embeddings[:12000:2].copy(), embeddings[1:2]
    gallery, index = Gallery(enrolled, range(6000)), faiss.IndexFlatIP(512)
    index.add(enrolled)
    search = partial(session_of(gallery, folder / "search.onnx").run, None, {"probes": probe})
    yield row("a probe in 6,000", partial(gallery.search, probe), search, partial(index.search, probe, 1))


def without_torch(tables, folder):
    names = {"references": tables / "Abt.csv", "matches": tables / "abt_buy_perfectMapping.csv"}
    products = load_data(tables / "Buy.csv", **names, encoding="cp1252", input_column="name")
    parts, encoder = split_by_identity(products, {"calibration": 0.5, "test": 0.5}), load_encoder(MODEL)
    verifier = Verifier.from_samples(load_embeddings(parts["calibration"], encoder=encoder), far=1e-3)
    verifier.save_pretrained(folder / "verifier")
    references = {row["identity"]: row["text"] for row in parts["test"] if row["side"] == "reference"}
    pairs = [(row["text"], references[row["identity"]]) for row in parts["test"] if row["side"] == "probe"]
    pairs += [(probe, reference) for (probe, _), (_, reference) in zip(pairs, pairs[1:], strict=False)]  # noqa: RUF007

    venv.create(folder / "env", with_pip=True)
    subprocess.run([folder / "env/bin/pip", "install", "--quiet", "onnxruntime", "tokenizers<1"], check=True)
    subprocess.run([folder / "env/bin/pip", "uninstall", "--quiet", "--yes", "pip", "setuptools"], check=True)
    model = snapshot_download(MODEL, allow_patterns=["onnx/model.onnx", "tokenizer.json"])
    commands = {
        "without torch": [folder / "env/bin/python", RECIPE, verifier.export_onnx(folder / "decision.onnx"), model],
        "Verifier.verify": [sys.executable, "-c", WITH_TORCH, folder / "verifier"],
    }

    def run(command, asked):
        lines = "".join(json.dumps(each) + "\n" for each in asked)
        return subprocess.run(command, input=lines, text=True, stdout=subprocess.PIPE, check=True).stdout.split()

    served = list(map(json.loads, run(commands["without torch"], pairs)))
    ours = verifier.verify(*zip(*pairs, strict=True), encoder=encoder).tolist()
    size = sum(path.stat().st_size for path in (folder / "env").rglob("*") if path.is_file() and not path.is_symlink())
    print(f"\n{sum(map(bool.__eq__, served, ours))} of {len(pairs)} decisions agree, and {sum(ours)} are accepts.")
    print(f"The environment takes {size / 1e6:.0f} MB.")
    seconds = side_by_side({name: partial(run, each, pairs[:1]) for name, each in commands.items()}, 3)
    peaks = {name: int(run([sys.executable, "-c", PEAK, *each], pairs[:1])[-1]) for name, each in commands.items()}
    rows = ([name, f"{seconds[name]:.2f}", f"{peaks[name] * 1024 / 1e6:,.0f}"] for name in commands)
    table(["a new process decides one pair", "seconds", "peak MB"], rows)


if __name__ == "__main__":
    announce()
    with tempfile.TemporaryDirectory() as draft:
        header = ["microseconds, width 512", "Python", "exported", "faiss", "exported over faiss or Python"]
        table(header, one_at_a_time(Path(draft)))
        if sys.argv[1:]:
            without_torch(Path(sys.argv[1]), Path(draft))

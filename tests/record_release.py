"""Records what a release promises: its examples, logged keys and figures, and one file of every format that it writes.

At each release run `python tests/record_release.py`, and commit the new folder in tests/stored/releases. The
test_promises files hold all later code to every such folder, so a folder is never recorded again or edited.

Only public names are used, so that the same functions can describe a release and the code that follows it.
"""

import contextlib
import csv
import io
import json
import re
import shutil
import sys
import tempfile
from importlib.metadata import version
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from modules import Passthrough, loader, trainer
from small_models import TEXTS, images, save_bert, save_timm, save_vit
from support import ROOT, write_photos
from torchvision import transforms

import cove_lightning as cove
from cove_lightning.cli.main import main

RELEASES = Path(__file__).resolve().parent / "stored" / "releases"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
SMALL = {"far": [0.2, 0.02], "num_calibration": 30, "draws": 4}
METRIC = SMALL | {"far": 0.02}
ROWS_IN_METRIC = 250
CACHE_LIBRARIES = ("transformers", "tokenizers")
VERIFY_FAR = 0.05
SIDES = ("probe", "reference")
# The callback's options, and how its loaders are arranged.
LAYOUTS = {
    "one loader": ({}, lambda first, second: first),
    "named": ({"name": "my faces", "far": [0.1, 0.025, 0.0015]}, lambda first, second: first),
    "more figures": ({"far": 0.01, "fpir": 0.1, "metrics": "all", "confidence": 0.8}, lambda first, second: first),
    "list of loaders": ({"far": 0.01}, lambda first, second: [first, second]),
    "mapping of loaders": ({"far": 0.01, "name": "id"}, lambda first, second: {"in-door": first, "out": second}),
    "calibration loader": ({"far": 0.01, "calibration_loader": 0}, lambda first, second: [first, second]),
    "calibration loader and two more": (
        {"far": 0.01, "calibration_loader": "pool"},
        lambda first, second: {"pool": first, "day": second, "night": second},
    ),
}


def releases():
    return sorted(path for path in RELEASES.iterdir() if path.is_dir())


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def examples(page):
    """The language and the text of each block of Python or shell on a page of the manual."""
    text = page.read_text().replace("\\\n", "")
    return [list(each) for each in re.findall(r"^```(python|sh)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)]


def plain(value):
    return json.loads(json.dumps(value, default=repr))


def read_rows(release):
    with np.load(release / "rows.npz") as arrays:
        return dict(arrays) | {"embeddings": arrays["embeddings"].astype(np.float32)}


def halves(rows):
    """Two sets of rows with no identity in common."""
    first = rows["identities"] < 100
    return [{name: column[chosen] for name, column in rows.items()} for chosen in (first, ~first)]


def with_sides(rows):
    """The same rows, each with a side and a session."""
    places = np.arange(len(rows["identities"]))
    return rows | {"sides": np.where(places % 2, "probe", "reference"), "sessions": places % 3}


def as_pool(rows):
    return rows["embeddings"], rows["identities"], rows["sample_ids"]


def as_loader(rows):
    return loader(rows["embeddings"], rows["identities"], ids=True, batch_size=128)


def full_report(rows):
    """A report in which every part is filled, near-identical pairs included."""
    embeddings = rows["embeddings"].copy()
    embeddings[-1] = embeddings[0]
    return cove.evaluate(**rows | {"embeddings": embeddings}, **SMALL, rules="all", diagnostics=True)


def comparison(rows):
    return cove.compare(**rows, **SMALL, rules="cove", score=["cosine", "csls"])


def two_sided_report(rows):
    """A report of format 2, with a search, the standard metrics and a trial list."""
    identities, first = rows["identities"], np.arange(0, 200, 2)
    trials = first + 1, first, identities[first + 1] == identities[first]
    more = {"fpir": 0.2, "metrics": "all", "trials": trials, "confidence": 0.8}
    return cove.evaluate(**with_sides(rows), **SMALL, **more)


def grouped_report(rows):
    return cove.evaluate(**rows, far=0.2, num_calibration=80, draws=4, per_group=True)


def two_sided_comparison(rows):
    return cove.compare(**with_sides(rows), **SMALL, rules="cove", fpir=0.2, score=["cosine", "snorm"])


def gated_comparison(rows):
    contenders = {"narrow": rows["embeddings"][:, :6], "wide": rows["embeddings"]}
    return cove.compare(contenders, rows["identities"], **SMALL, rules="cove", baseline="narrow", max_drop=0.1)


COMPARISONS = {"": comparison, "sides": two_sided_comparison, "gate": gated_comparison}


def logged(rows, layout):
    options, arrange = LAYOUTS[layout]
    callback, keys = cove.COVECallback(draws=2, **options), set()
    loaders = arrange(*map(as_loader, halves(rows)))
    for stage in ("validate", "test"):
        running = trainer(callback)
        getattr(running, stage)(Passthrough(), loaders, verbose=False)
        keys |= set(running.callback_metrics)
    return {"state_key": callback.state_key, "keys": sorted(keys), "reports": sorted(callback.reports)}


def figures(rows, options):
    """The TAR and the measured FAR of each rule at each FAR."""
    first, second = halves(rows)
    data = second | {"calibration": as_pool(first)} if options["split"] == "fixed" else rows
    options = dict(options)
    report = cove.evaluate(**with_sides(data) if options.pop("sided", False) else data, **options)
    return (
        {f"{row.rule} at {row.far}": [row.tar, row.measured_far] for row in report.results}
        | {f"search at {row.fpir}": [row.dir, row.measured_fpir] for row in report.searches}
        | report.metrics
    )


def evidence(verifier, rows, *, grouped=False):
    new = halves(rows)[1]
    probes, references = new["embeddings"][:20], new["embeddings"][1:21]
    groups = (new["groups"][:20], new["groups"][1:21]) if grouped else None
    found = verifier.explain(probes, references, groups=groups)
    far = None if verifier.promise and verifier.promise.far else 0.02
    return {
        "accepted": verifier.verify(probes, references, far=far, groups=groups).tolist(),
        **{name: getattr(found, name).tolist() for name in ("rank", "p_value", "hub_load", "score")},
    }


def answers(gallery, rows):
    """What a gallery says of some probes, and then again after a change."""
    probes = rows["embeddings"][1::16]

    def now():
        found = gallery.search(probes, top_k=2)
        return {
            "calibrated_on": gallery.calibrated_on,
            "level": gallery.level,
            "enrolled": len(gallery.identities),
            "threshold_pairs": gallery.threshold_pairs(),
            "identities": found.identities,
            "p_values": found.p_values.tolist(),
            "candidates": found.candidates,
        }

    stored = now()
    gallery.remove(gallery.identities[:3])
    gallery.add(rows["embeddings"][-2:], ["late", "later"])
    return plain({"as stored": stored, "changed": now()})


def search_arguments(folder):
    """The command that searches the gallery in a folder for its saved embeddings."""
    return ["search", "--gallery", folder / "gallery", "--data", folder / "embedded.npz"]


def encoder_samples(encoder):
    return TEXTS if encoder.modality == "text" else images()


def verify_arguments(folder):
    """The command that decides the pairs in a calibrated verifier's folder."""
    places = ["--verifier", folder / "verifier", "--encoder", folder / "encoder"]
    return ["verify", *places, "--json", "--far", VERIFY_FAR]


def checkpoint_callbacks():
    return [cove.COVECallback(**SMALL), cove.COVECallback(**METRIC, name="csls", score="csls")]


class Tuning(Passthrough):
    """Holds an encoder, whose weights it leaves as they are, and passes the batches' embeddings through."""

    def __init__(self, folder):
        LightningModule.__init__(self)
        self.encoder = cove.load_encoder(folder).train()
        self.widths = ()

    def training_step(self, batch, batch_idx):
        return 0 * next(self.parameters()).sum()


def named(role, count=30):
    """The names of the identities that the recorded training run gave a role, or of `new` ones."""
    return [f"{role} {number}" for number in range(count)]


def update(metric, rows, start, stop):
    for first in range(start, stop, 100):
        batch = {name: column[first : min(first + 100, stop)] for name, column in rows.items()}
        metric.update(batch.pop("embeddings"), batch.pop("identities"), **batch)


def _write_json(path, value):
    def text(part, indent):
        inner = part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()
        fits = len(json.dumps(part)) < 140 and not any(isinstance(each, dict) for each in inner)
        if fits or not inner:
            return json.dumps(part)
        if isinstance(part, list):
            return "[" + ", ".join(text(each, indent) for each in part) + "]"
        lines = [f"{indent} {json.dumps(key)}: {text(each, indent + ' ')}" for key, each in part.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"

    Path(path).write_text(text(value, "") + "\n", encoding="utf-8")


def _run(*arguments, code=0):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([str(argument) for argument in arguments]) == code
    return printed.getvalue()


def _copy_with_relative_names(path, folder):
    Path(folder, path.name).write_bytes(path.read_bytes().replace(f"{Path.cwd()}/".encode(), b""))


def _record_rows():
    """Small integers, which every machine rounds alike. They are stored because NumPy's streams may change."""
    random = np.random.default_rng(0)
    identities = np.repeat(np.arange(200), random.integers(1, 5, 200))
    embeddings = random.integers(-9, 10, (200, 12))[identities] + random.integers(-8, 9, (len(identities), 12))
    np.savez_compressed(
        "rows.npz",
        embeddings=embeddings.astype(np.int8),
        identities=identities,
        sample_ids=[f"s{row}" for row in range(len(identities))],
        groups=[f"g{identity % 4}" for identity in identities],
    )
    return read_rows(Path())


def _record_interface(rows):
    interface = {
        "verify_columns": list(read_json(Path("text", "decisions.json"))[0]),
        "callback": {layout: logged(rows, layout) for layout in LAYOUTS},
    }
    _write_json("interface.json", interface)


def _record_figures(rows):
    promises = {"mean": {}, "confidence": {"confidence": 0.8}, "probe in calibration": {"probe_in_calibration": True}}
    scores = {score: {"score": score} for score in ("cosine", "csls", "snorm", "whitened")}
    scores["adaptive snorm"] = {"score": "snorm", "cohort_top_k": 12}
    cases = {}
    for score, split, promise in product(scores, ("random", "fixed", "group"), promises):
        options = SMALL | scores[score] | promises[promise] | {"split": split, "rules": "all"}
        cases[f"{score}, {split}, {promise}"] = {"options": options, "figures": figures(rows, options)}
    layouts = {
        "sides and sessions": {"sided": True, "fpir": 0.2, "metrics": "all"},
        "templates": {"template_size": 2},
        "groups": {"per_group": True, "num_calibration": 80},
        "search": {"fpir": 0.2, "metrics": "all"},
    }
    for layout, score in product(layouts, ("cosine", "csls")):
        options = SMALL | {"score": score, "split": "random", "confidence": 0.8} | layouts[layout]
        cases[f"{score}, {layout}"] = {"options": options, "figures": figures(rows, options)}
    _write_json("figures.json", cases)


def _record_reports(rows):
    for name, result in {
        "report.json": full_report(rows),
        "comparison.json": comparison(rows),
        "sides/report.json": two_sided_report(rows),
        "sides/comparison.json": two_sided_comparison(rows),
        "groups/report.json": grouped_report(rows),
        "gate/comparison.json": gated_comparison(rows),
        "whitened/report.json": cove.evaluate(**rows, **SMALL, score="whitened"),
    }.items():
        Path(name).parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory() as pages:
            shutil.copy(result.save(pages) / Path(name).name, name)


def _record_verifiers(rows):
    first = halves(rows)[0]
    own = first["identities"] < 70
    for score, top_k in (("cosine", None), ("csls", None), ("snorm", 12), ("whitened", None)):
        cohort = None if score == "cosine" else first["embeddings"][~own]
        verifier = cove.Verifier.from_samples(
            first["embeddings"][own], first["identities"][own], score=score, cohort=cohort, cohort_top_k=top_k
        )
        _write_json(verifier.save_pretrained(f"verifiers/{score}") / "evidence.json", evidence(verifier, rows))

    sided = with_sides(first)
    cohort = {name: sided[name][~own] for name in ("embeddings", "identities", "sides")}
    layouts = {
        "promise": {"far": 0.05, "confidence": 0.8},
        "confidence": {"confidence": 0.8},
        "sides": {"sides": sided["sides"][own], "score": "snorm", "cohort": cohort},
        "templates": {"template_size": 2},
        "groups": {"groups": first["groups"][own], "per_group": True, "far": 0.1},
    }
    for name, options in layouts.items():
        verifier = cove.Verifier.from_samples(first["embeddings"][own], first["identities"][own], **options)
        found = evidence(verifier, rows, grouped=name == "groups")
        _write_json(verifier.save_pretrained(f"verifiers/{name}") / "evidence.json", found)


def _record_galleries(rows):
    """One for each kind of calibration."""
    identities = rows["identities"]
    is_first = np.r_[True, np.diff(identities) > 0]

    def pool(chosen):
        return rows["embeddings"][chosen], identities[chosen]

    one_each, several = pool(is_first & (identities < 80)), pool(identities < 80)
    strangers = pool((identities >= 80) & (identities < 140))
    apart = (identities >= 140) & (identities < 170)
    cohort = {name: with_sides(rows)[name][apart] for name in ("embeddings", "identities", "sides")}
    kinds = {
        "gallery": (one_each, {}),
        "enrolled": (several, {"seed": 3}),
        "probes": (one_each, {"calibration": pool(~is_first & (identities < 80))}),
        "strangers": (several, {"calibration": strangers, "seed": 5}),
        "confident": (one_each, {"calibration": strangers, "confidence": 0.8}),
        "csls": (one_each, {"score": "csls", "cohort": cohort["embeddings"]}),
        "snorm": (one_each, {"score": "snorm", "cohort": cohort, "cohort_top_k": 12, "calibration": strangers}),
        "whitened": (one_each, {"score": "whitened", "cohort": pool(apart)}),
    }
    for name, (enrolled, options) in kinds.items():
        gallery = cove.Gallery(*enrolled, fpir=0.2, **options)
        folder = gallery.save_pretrained(f"galleries/{name}")
        _write_json(folder / "answers.json", answers(gallery, rows))


def _record_embedded(folder):
    """A file of `cove embed`, the gallery that the command makes of it, and what a search of that gallery finds."""
    texts = (folder / "texts.csv").read_text().splitlines()
    Path("listed.csv").write_text("\n".join([*texts, "long," + "x " * 100]) + "\n")
    places = ["--encoder", folder / "encoder", "--cache-dir", "listed", "--output", folder / "embedded.npz"]
    _run("embed", "--data", "listed.csv", *places, "--num-workers", 0, "--accelerator", "cpu")
    Path("listed.csv").unlink()
    shutil.rmtree("listed")
    with np.load(folder / "embedded.npz") as stored:
        arrays = dict(stored)
    arrays["cove_encoder"] = np.array(str(arrays["cove_encoder"]).replace(f"{Path.cwd()}/", ""))
    np.savez(folder / "embedded.npz", **arrays)
    _run("enroll", "--data", folder / "embedded.npz", "--fpir", 0.2, "--output", folder / "gallery")
    _run(*search_arguments(folder), "--output", folder / "matches.csv")


def _record_calibration(folder, data, pairs, cache):
    """Calibrate with the encoder in the folder, and note what it embeds and what the verifier decides."""
    places = ["--encoder", folder / "encoder", "--output", folder / "verifier", "--cache-dir", cache]
    _run("calibrate", "--data", data, *places, "--hold-back", 0.2, "--num-workers", 0, "--accelerator", "cpu")
    verifier = cove.Verifier.from_pretrained(folder / "verifier")
    verifier.encoder["name"] = (folder / "encoder").as_posix()  # the record must not name this machine's folders
    verifier.save_pretrained(folder / "verifier")
    lines = ["probe,reference", *map(",".join, pairs)]
    (folder / "pairs.csv").write_text("\n".join(lines) + "\n")
    printed = _run(*verify_arguments(folder), "--pairs", folder / "pairs.csv", code=1)
    _write_json(folder / "decisions.json", [json.loads(line) for line in printed.splitlines()])
    encoder = cove.load_encoder(folder / "encoder")
    _write_json(folder / "embeddings.json", encoder.embed(encoder_samples(encoder)).double().numpy().round(6).tolist())


def _record_encoders(scratch):
    save_bert(scratch / "bert")
    cove.load_encoder(scratch / "bert", pooling="max", prompt="q ").save_pretrained("text/encoder")
    random = np.random.default_rng(0)
    words = ["".join(random.choice(list("abcdefghijklmnopqrstuvwxyz"), 9)) for _ in range(34)]
    texts = [f"item{index},{word} {ending}" for index, word in enumerate(words[:30]) for ending in "ab"]
    Path("text/texts.csv").write_text("\n".join(["identity,text", *texts]) + "\n")
    pairs = [(f"{probe} a", f"{reference} b") for probe in words[30:32] for reference in words[30:]]
    _record_calibration(Path("text"), "text/texts.csv", pairs, "text/cache")
    # Only the command's reports describe their encoder and data, and hold previews.
    places = ["--data", "text/texts.csv", "--encoder", "text/encoder", "--cache-dir", "text/cache"]
    _run("evaluate", *places, "--far", 0.1, "--draws", 2, "--diagnostics", "--output", scratch / "report")
    _copy_with_relative_names(scratch / "report" / "report.json", "text")
    _write_json("text/libraries.json", {name: version(name) for name in CACHE_LIBRARIES})
    _record_embedded(Path("text"))
    prompted = cove.load_encoder(scratch / "bert", probe_prompt="q ", reference_prompt="p ")
    by_side = {side: prompted.embed(words[:3], side=side).double().numpy().round(6).tolist() for side in SIDES}
    _write_json(prompted.save_pretrained("prompts/encoder").parent / "embeddings.json", by_side | {"texts": words[:3]})

    save_vit(scratch / "vit")
    cove.load_encoder(scratch / "vit", pooling="mean").save_pretrained("image/encoder")
    save_timm(scratch / "timm", "test_vit", embed_dim=16, depth=1, patch_size=8, img_size=32, num_classes=0)
    cove.load_encoder(scratch / "timm", image_size=32, crop=0.9).save_pretrained("timm/encoder")
    _record_shaped_encoders(scratch)
    write_photos(scratch / "photos", [f"item{index}" for index in range(30)])
    write_photos(Path("photos"), ["first", "second"], seed=1)
    pairs = [
        (f"../photos/{one}/0.png", f"../photos/{other}/1.png") for one, other in product(("first", "second"), repeat=2)
    ]
    for folder in ("image", "timm"):
        _record_calibration(Path(folder), scratch / "photos", pairs, scratch / "cache")


def _record_shaped_encoders(scratch):
    """Two encoders of images that are not square: a library's model, and an own module, which is saved as ONNX."""
    save_timm(scratch / "resnet", "test_resnet", num_classes=0, channels=(8, 8, 8, 8), stem_width=8)
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    transform = transforms.Compose([transforms.Resize((24, 16)), transforms.ToTensor()])
    for name, encoder in {
        "timm": cove.load_encoder(scratch / "resnet", image_size=(48, 32)),
        "module": cove.load_encoder(module, transform=transform),
    }.items():
        folder = encoder.save_pretrained(f"shaped/{name}/encoder").parent
        _write_json(folder / "embeddings.json", encoder.embed(images()).double().numpy().round(6).tolist())


def _record_training(rows):
    callbacks = checkpoint_callbacks()
    running = trainer(*callbacks, max_epochs=1, limit_train_batches=1, enable_checkpointing=False)
    running.fit(Passthrough(), as_loader(rows), as_loader(rows))
    running.save_checkpoint("callback.ckpt")

    metric = cove.COVEFAR(**METRIC)
    metric.persistent(True)
    update(metric, rows, 0, ROWS_IN_METRIC)
    torch.save(metric.state_dict(), "metric.pt")
    stored = metric.compute().item()
    update(metric, rows, ROWS_IN_METRIC, len(rows["identities"]))
    _write_json("metric.json", {"stored rows": stored, "all rows": metric.compute().item()})


def _record_remembered(rows):
    """Checkpoints that hold the hashes of a run's identities, and each kind of file that those were passed on to."""
    embeddings, folder = rows["embeddings"][:60], Path("remembered")
    training, validation = (loader(embeddings, 2 * named(role)) for role in ("trained", "validated"))
    callback = cove.COVECallback(far=0.1, draws=2, save_embeddings=True)
    # The key of the hashes is written into a ModelCheckpoint's folder.
    running = trainer(callback, ModelCheckpoint(folder, save_top_k=0), max_epochs=1, default_root_dir=folder)
    running.fit(Tuning("text/encoder"), training, validation)
    running.save_checkpoint(folder / "whole.ckpt")
    running.save_checkpoint(folder / "weights.ckpt", weights_only=True)
    for path in folder.glob("*.ckpt"):
        content = torch.load(path, weights_only=True)
        content.get("callbacks", {}).pop(running.checkpoint_callback.state_key, None)  # it names this machine's folders
        for state in content.get("callbacks", {}).values():
            state["reports"] = {key: text.replace(f"{Path.cwd()}/", "") for key, text in state["reports"].items()}
        torch.save(content, path)

    encoder = cove.load_encoder("text/encoder", checkpoint=folder / "whole.ckpt")
    description = json.loads(json.dumps(encoder.description).replace(f"{Path.cwd()}/", ""))
    with Path("text/texts.csv").open() as stream:
        vectors = encoder.embed([row["text"] for row in csv.DictReader(stream)][::2])
    cove.Verifier.from_samples(vectors, named("new"), far=0.05, encoder=description).save_pretrained(folder / "apart")
    cove.Gallery(vectors, named("new"), fpir=0.2, encoder=description).save_pretrained(folder / "apart")


def _record_matchings():
    """A job of two tables and one of a single table, each with a reviewer's answers and the list that they gave."""
    random, folder = np.random.default_rng(0), Path("matchings")
    names = ["".join(random.choice(list("abcdefghijklmnopqrstuvwxyz"), 12)) for _ in range(150)]
    tables = {
        "ours.csv": [(f"a{row}", f"{name} kettle") for row, name in enumerate(names)],
        "theirs.csv": [(f"b{row}", f"kettle, {name[:-1]}") for row, name in enumerate(names[:140])],
    }
    tables["both.csv"] = [*tables["ours.csv"], *tables["theirs.csv"], *[(f"c{row}", names[row]) for row in range(20)]]
    folder.mkdir()
    for name, rows in tables.items():
        with (folder / name).open("w", newline="") as stream:
            csv.writer(stream).writerows([("id", "name"), *rows])
    jobs = {
        "two_tables": (["ours.csv", "theirs.csv"], []),
        "confident": (["ours.csv", "theirs.csv"], ["--confidence", 0.8]),
        "one_table": (["both.csv"], []),
    }
    for name, (given, options) in jobs.items():
        job = folder / name
        inputs = [
            part
            for flag, each in zip(("--data", "--references"), given, strict=False)
            for part in (flag, folder / each)
        ]
        _run("match", *inputs, "--fdr", 0.1, "--review-size", 60, "--output", job, *options)
        _copy_with_relative_names(job / "rows.json", job)
        first, second = tables[given[0]], tables[given[-1]]
        pairs = cove.Matching.from_pretrained(job).to_review
        same = [first[one][0][1:] == second[other][0][1:] for one, other in pairs]
        with (job / "review.csv").open(encoding="utf-8-sig") as stream:
            labels = [row["pair"] for row in csv.DictReader(stream)]
        lines = [f"{label},{'same' if each else 'different'}" for label, each in zip(labels, same, strict=True)]
        (job / "answers.csv").write_text("\n".join(["pair,answer", *lines]) + "\n")
        _run("match", "--output", job, "--answers", job / "answers.csv")


def record(target):
    if target.exists():
        sys.exit(f"{target} exists. A release is recorded once.")
    with tempfile.TemporaryDirectory() as temporary, pytest.MonkeyPatch.context() as patch:
        scratch = Path(temporary).resolve()
        (scratch / "release").mkdir()
        patch.chdir(scratch / "release")
        rows = _record_rows()
        _record_encoders(scratch)
        stored = _record_reports, _record_verifiers, _record_galleries, _record_training, _record_remembered
        for step in (_record_interface, _record_figures, *stored):
            step(rows)
        _record_matchings()
        _write_json("examples.json", {page.name: examples(page) for page in PAGES if examples(page)})
        for path in Path().rglob("*"):
            assert path.is_dir() or bytes(scratch) not in path.read_bytes(), f"{path} names this machine's folders."
        shutil.copytree(".", target)


if __name__ == "__main__":
    record(RELEASES / version("cove-lightning"))

import csv
import json
import os
import re
import runpy
import warnings
import zipfile
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard, hf_hub_download
from support import ROOT, run_python, shared_file

from cove_lightning import Report, Verifier, load_data, load_encoder, split_by_identity

pytestmark = pytest.mark.download
BASE = "timm/resnet18.a1_in1k"


@pytest.fixture
def recipe(monkeypatch, capsys):
    def run(path, *arguments):
        monkeypatch.syspath_prepend((ROOT / path).parent)
        monkeypatch.setattr("sys.argv", [path, *map(str, arguments)])
        monkeypatch.setattr("os.environ", dict(os.environ))  # seed_everything writes to it
        with torch.random.fork_rng():
            runpy.run_path(str(ROOT / path), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("path", "printed"),
    [
        ("metrics/plain_loop.py", "Best epoch: 1"),
        ("metrics/in_a_module.py", r"val_tar\W+0\.\d*[1-9]"),
        ("callbacks/frozen_encoder.py", r"COVE accepts [45]\d\.\d%"),
    ],
)
def test_short_recipes(recipe, path, printed):
    assert re.search(printed, recipe(path))


@pytest.mark.long
def test_the_lightning_cli_config_logs_its_keys_and_saves_a_report(recipe):
    printed = recipe("callbacks/lightning_cli.py", "validate", "--config", ROOT / "configs/lightning_cli.yaml")
    tars = {far: float(tar) for far, tar in re.findall(r"val_tar_far_(1e_\d)\W+(0\.\d+)", printed)}
    assert tars["1e_2"] > tars["1e_3"] > 0
    (saved,) = Path().rglob("cove/val")
    assert Report.load(saved).encoder["image_size"] == 112


@pytest.mark.long
def test_fine_tuning_raises_the_guaranteed_tar(recipe):
    printed = recipe("callbacks/fine_tune.py", "--identities", 160, "--epochs", 2)
    before, after, checkpoint = re.search(r"([\d.]+) before, ([\d.]+) in (.*)", printed).groups()
    assert float(after) > float(before) + 0.1
    assert Path(checkpoint).is_file()


@pytest.fixture
def base_model():
    """The real model's files, fetched before the Hub is replaced by the stand-in."""
    return {name: Path(hf_hub_download(BASE, name)).read_bytes() for name in ("config.json", "model.safetensors")}


@pytest.mark.long
def test_the_whole_journey(recipe, base_model, hub, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    hub.add(BASE, base_model)
    with zipfile.ZipFile(shared_file("omniglot.zip")) as archive:
        archive.extractall(
            members=[name for name in archive.namelist() if re.match(r"omniglot/[A-C].*_0[1-4]\.png", name)]
        )
    data = "--data", "omniglot", "--identity-depth", 2, "--identities", 200
    printed = recipe("callbacks/whole_journey.py", *data, "--epochs", 2, "--owner", "me")
    for said in ("Picked epoch=", "The gate is passed", "none of these"):
        assert said in printed
    assert ModelCard(hub.repositories["me/tuned"].files["README.md"].decode()).data.base_model == BASE
    saved = load_encoder("cove-output/encoder")
    chosen = load_data("omniglot", identity_depth=2, max_identities=200, max_per_identity=8)
    new = split_by_identity(chosen, runpy.run_path(str(ROOT / "callbacks/whole_journey.py"))["SHARES"])["new"]
    probe, reference = new.sort("identity")["image"][:2]
    here = Verifier.from_pretrained("cove-output/verifier").explain([probe], [reference], encoder=saved).p_value
    assert float(re.search(r'"p_value": ([^,]+)', printed)[1]) == pytest.approx(float(here))
    everyone = sorted(set(load_data("omniglot", identity_depth=2)["identity"]))
    with pytest.raises(ValueError, match="100 trained the encoder"):
        Verifier.from_samples(torch.eye(len(everyone)), everyone, encoder=saved)


def test_a_transformers_trainer_picks_its_best_model_by_the_guaranteed_tar(recipe):
    before, after = re.search(r"([\d.]+) before, ([\d.]+) after", recipe("metrics/transformers_trainer.py")).groups()
    state = json.loads(max(Path().rglob("trainer_state.json"), key=os.path.getmtime).read_text())
    logged = [each["eval_tar_far_1e_2"] for each in state["log_history"] if "eval_tar_far_1e_2" in each]
    assert float(after) == pytest.approx(max(logged), abs=1e-4)
    assert float(after) > float(before) + 0.3


@pytest.mark.long
def test_fabric_gives_the_one_process_tar_on_two():
    found = re.search(r"([\d.]+) on 2 processes, ([\d.]+) on one", run_python(ROOT / "metrics/fabric_loop.py").stdout)
    assert 0 < float(found[1]) == float(found[2]) < 1


@pytest.mark.long
def test_sentence_transformers_keeps_the_best_model_and_writes_its_card(recipe):
    printed = recipe("callbacks/sentence_trainer.py", shared_file("abt-buy"), "--steps", 20)
    before, best = map(float, re.search(r"([\d.]+) before, ([\d.]+) at step", printed).groups())
    assert best > before + 0.02
    (result,) = ModelCard.load("cove-output/model/README.md").data.eval_results
    assert (result.task_type, result.metric_type, result.dataset_type) == ("verification", "tar_far_1e_3", "abt_buy")


@pytest.mark.long
def test_a_module_that_knows_nothing_of_us(recipe, cove):
    assert "cove_lightning" not in (ROOT / "callbacks/reid_model.py").read_text()
    with zipfile.ZipFile(shared_file("omniglot.zip")) as archive:
        for name in filter(re.compile(r"omniglot/[A-F].*_0[1-5]\.png").match, archive.namelist()):
            _, alphabet, character, file = name.split("/")
            split = ("train", "train", "val", "fresh")[int(character[-2:]) % 4]
            folder = Path("data", split, f"{alphabet}-{character}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes(archive.read(name))
    printed = recipe("callbacks/reid.py", "data", "--epochs", 2)
    trained, fresh = (len(list(Path("data", split).iterdir())) for split in ("train", "fresh"))
    assert f"cannot calibrate. Of these {trained} identities, {trained} trained the encoder" in printed
    assert f"none of these {fresh} identities trained" in printed

    tar, checkpoint = re.search(r"0.01: ([\d.]+) in (.*)", printed).groups()
    model = "--encoder reid_model:Net --transform reid_model:transform --prefix net. --checkpoint"
    cove("evaluate", "--data", "data/val", "--far", 0.01, "--num-workers", 0, *model.split(), checkpoint)
    assert Report.load("cove-output").result(0.01).tar == pytest.approx(float(tar), abs=1e-3)


@pytest.mark.long
def test_a_service_without_torch_agrees_with_the_verifier():
    def names(file):
        with (shared_file("abt-buy") / file).open(encoding="cp1252") as stream:
            return {row["id"]: row["name"] for row in csv.DictReader(stream)}

    abt, buy, encoder = names("Abt.csv"), names("Buy.csv"), load_encoder("Xenova/all-MiniLM-L6-v2")
    matches = list(csv.reader((shared_file("abt-buy") / "abt_buy_perfectMapping.csv").read_text().splitlines()))[1:]
    pairs = [(buy[probe], abt[reference]) for reference, probe in dict(matches).items()]
    probes, references = zip(*pairs, strict=True)
    verifier = Verifier(encoder.embed(probes[:150]), encoder.embed(references[150:300]), far=1e-3, encoder=encoder)
    asked = [*pairs[300:500], *zip(probes[500:600], references[501:601], strict=True), ("", ""), ("🙂", "🙃")]
    model = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")).parent
    blocked = "import runpy, sys; sys.modules['torch'] = None; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    command = "-c", blocked, ROOT / "serving/without_torch.py", verifier.export_onnx("decision.onnx"), model
    served = list(map(json.loads, run_python(*command, input="\n".join(map(json.dumps, asked))).stdout.split()))
    with warnings.catch_warnings(action="ignore"):
        assert served == verifier.verify(*zip(*asked, strict=True), encoder=encoder).tolist()
    assert 50 < sum(served) < 250

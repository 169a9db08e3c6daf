import os
import re
import runpy
import zipfile
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from support import ROOT, shared_file

from cove_lightning import Report, Verifier, load_data, load_encoder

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
def test_the_whole_journey(recipe, base_model, hub):
    hub.add(BASE, base_model)
    with zipfile.ZipFile(shared_file("omniglot.zip")) as archive:
        archive.extractall(
            members=[name for name in archive.namelist() if re.match(r"omniglot/[A-C].*_0[1-4]\.png", name)]
        )
    data = "--data", "omniglot", "--identity-depth", 2, "--identities", 200
    printed = recipe("callbacks/whole_journey.py", *data, "--epochs", 2, "--owner", "me")
    for said in ("Picked epoch=", "The gate is passed", "none of these", "From the Hub: me/tuned, then me/base"):
        assert said in printed
    assert b"| me/tuned |" in hub.repositories["me/leaderboard"].files["README.md"]
    saved = load_encoder("cove-output/encoder")
    Verifier.from_pretrained("cove-output/verifier").check_encoder(saved)
    everyone = sorted(set(load_data("omniglot", identity_depth=2)["identity"]))
    with pytest.raises(ValueError, match="100 trained the encoder"):
        Verifier.from_samples(torch.eye(len(everyone)), everyone, encoder=saved)

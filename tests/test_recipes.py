import os
import re
import runpy
from pathlib import Path

import pytest
import torch
from support import ROOT

from cove_lightning import Report, Verifier, load_encoder

pytestmark = pytest.mark.download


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
    ("command", "printed"),
    [
        (["metrics/plain_loop.py"], "Best epoch: 1"),
        (["metrics/in_a_module.py"], r"val_tar\W+0\.\d*[1-9]"),
        (["callbacks/frozen_encoder.py"], r"COVE accepts [45]\d\.\d%"),
        (
            ["callbacks/lightning_cli.py", "validate", "--config", ROOT / "configs/lightning_cli.yaml"],
            r"val_tar_far_1e_3\W+0\.\d*[1-9]",
        ),
    ],
)
def test_short_recipes(recipe, command, printed):
    assert re.search(printed, recipe(*command))


def test_fine_tuning_raises_the_guaranteed_tar(recipe):
    printed = recipe("callbacks/fine_tune.py", "--identities", 160, "--epochs", 2)
    before, after, checkpoint = re.search(r"([\d.]+) before, ([\d.]+) in (.*)", printed).groups()
    assert float(after) > float(before) + 0.1
    assert Path(checkpoint).is_file()


def test_the_whole_journey(recipe):
    assert "On new identities" in recipe("callbacks/whole_journey.py", "--identities", 180, "--epochs", 1)
    assert Report.load("cove-output/report").checkpoint.startswith("epoch=0")
    Verifier.from_pretrained("cove-output/verifier").check_encoder(load_encoder("cove-output/encoder"))

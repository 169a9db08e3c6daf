"""Commands that run several encoders: each with its own options, and none stopped by another."""

from pathlib import Path

import pytest
import small_models

from cove_lightning import Comparison, Report

pytestmark = pytest.mark.slow
SHARED = ["--data", "photos", "--cache-dir", "cache", "--num-workers", 0, "--far", 0.1]


def test_an_option_that_one_contender_cannot_take_is_refused_before_anything_is_embedded(photos, cove):
    small_models.save_vit("vit")
    told = cove("compare", *SHARED, "--encoder", "model", "vit", "--crop", 0.9, code=2).err
    assert "The contender vit: Leave --crop out" in told
    assert '"ENCODER --crop ..."' in told
    assert not Path("cache").exists()

    own = ["model --crop 0.9 --image-size 32", "model --image-size 32 16", "vit"]
    cove("compare", *SHARED, "--encoder", *own)
    encoders = [Comparison.load("cove-output").reports[name].encoder for name in own]
    assert [(each["crop"], each["image_size"]) for each in encoders] == [(0.9, 32), (None, [32, 16]), (None, None)]
    assert "only be an encoder's" in cove("compare", *SHARED, "--encoder", "model --seed 1", "vit", code=2).err


def test_a_run_that_fails_stops_no_other_and_can_be_repeated_by_name(photos, cove):
    runs = [f"  - {{name: '{name}', encoder: {encoder}}}" for name, encoder in (("a, 1", "./later"), ("b", "model"))]
    Path("table.yaml").write_text("\n".join(["image_size: 32", "runs:", *runs]))
    command = ["evaluate", "--config", "table.yaml", *SHARED]
    assert "these failed: a, 1" in cove(*command, code=2).err
    assert "The run a, 1 failed: There is no folder" in Path("cove-output/summary.md").read_text()
    second = Path("cove-output/b/report.json").read_bytes()

    Path("model").rename("later")
    cove(*command, "--only", "a, 1")
    assert Report.load("cove-output/a-1").results == Report.load("cove-output/b").results
    cove(*command, code=2)
    assert Path("cove-output/b/report.json").read_bytes() == second
    assert "The runs are: a, 1; b." in cove(*command, "--only", "c", code=2).err

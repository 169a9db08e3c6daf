import json
from dataclasses import replace

import pytest
import torch
from modules import by_position
from support import NOISY, ROOT, noisy, run_python
from two_ranks import four_each, layouts, two_sides, with_singleton

from cove_lightning import Report, evaluate, load_embeddings

pytestmark = pytest.mark.slow


def test_two_processes_give_the_one_process_result(tmp_path):
    """One launch runs every case, since starting the processes is what takes the time."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    run_python(*launcher, ROOT / "tests" / "two_ranks.py")
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert first.pop("own group")["report"] == evaluate(*noisy(), **NOISY).to_dict()
    assert second.pop("own group")["tars"] == [0, 0]
    steps = first.pop("saved in an epoch")
    assert (steps["whole"], steps["weights"]) == ([6, 0], [3, None])
    assert all(case["scored"] for case in first.values())
    assert [name for name, case in second.items() if case["scored"]] == ["own gather"]

    padded = by_position(*with_singleton())
    expected = {
        **dict.fromkeys(("padding", "padding with ids", "shuffled", "wrapped sampler"), padded),
        **dict.fromkeys(
            ("callback, empty rank", "tensor parallel", "unsharded stream", "sharded stream"), by_position(*noisy())
        ),
        **dict.fromkeys(("padding in fit", "submodule"), replace(padded, picked_checkpoint=True, score_trial=None)),
        "own gather": evaluate(*noisy(), **NOISY),
        "uneven": evaluate(*noisy(), **NOISY),
        "empty rank": evaluate(*noisy(), **NOISY),
    }
    rules = {}
    for name, (labels, options) in layouts().items():
        rule = options.pop("rule", "cove")
        for way in ("callback", "metric"):
            expected[f"{way}, {name}"], rules[f"{way}, {name}"] = by_position(*four_each(), **labels, **options), rule
    sided = by_position(
        *map(torch.cat, zip(*two_sides(), strict=True)),
        sample_ids=[*range(121), *range(119)],
        sides=["probe"] * 121 + ["reference"] * 119,
    )
    assert first["remembered"]["overlap"] == [20, 40]
    assert padded.counts.samples == 121
    assert Report.load("cove/val") == padded
    further = by_position(*with_singleton(), fpir=0.2, metrics="eer")
    assert evaluate(**load_embeddings("cove/val.npz"), **NOISY) == padded
    for cases in (first, second):
        logged = [cases["more figures"][key] for key in ("val_dir_fpir_2e_1", "val_eer")]
        assert logged == torch.tensor([further.search(0.2).dir, further.metrics["eer"]]).tolist()
        for name, report in expected.items():
            tar = torch.tensor(report.result(0.05, rule=rules.get(name, "cove")).tar).item()
            assert 0 < tar < 1, name
            assert cases[name]["report"] == report.to_dict(), name
            assert cases[name].get("tars", [cases[name].get("val_tar_far_5e_2")] * 2) == [tar, tar], name
        assert cases["padding with ids"]["metric"] == cases["padding with ids"]["val_tar_far_5e_2"]
        assert cases["two loaders"]["report"] == sided.to_dict()
        assert cases["two loaders"]["val_0_tar_far_5e_2"] == cases["sharded stream"]["val_tar_far_5e_2"]
        assert cases["two loaders"]["val_1_tar_far_5e_2"] == torch.tensor(sided.result(0.05).tar).item()
        for name in ("padding with ids", "tensor parallel", "unsharded stream", "two loaders", "callback, sides"):
            assert cases[name]["warnings"] == [], name
        assert ["of their identity: 1." in each for each in cases["padding"]["warnings"]] == [True]
        assert ["repeated each other" in each for each in cases["sharded stream"]["warnings"]] == [True]
        assert cases["uneven"]["warnings"] == []
        assert cases["metric, padding"]["report"] == evaluate(*with_singleton(), **NOISY).to_dict()
        assert (cases["text"]["tars"], cases["text"]["report"]["counts"]["identities"]) == ([1, 1], 20)
        assert (cases["NaN"]["tars"], cases["callback, NaN"]["val_tar_far_5e_2"]) == ([0, 0], 0)
        assert "(identity '1') is NaN" in cases["NaN"]["warnings"][-1]
        assert "(identity '1', sample '5') is NaN" in cases["callback, NaN"]["warnings"][-1]

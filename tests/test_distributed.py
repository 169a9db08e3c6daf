import json

import torch
from support import NOISY, ROOT, noisy, run_python
from two_ranks import with_singleton

from cove_lightning import Report, evaluate


def test_two_processes_give_the_one_process_result(tmp_path):
    """One launch runs every case, since starting the processes is what takes the time."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    run_python(*launcher, ROOT / "tests" / "two_ranks.py")
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert (first["scored"] > 0, second["scored"]) == (True, 0)

    padded = evaluate(*with_singleton(), **NOISY)
    expected = {
        "padding": padded,
        "padding in fit": padded,
        "padding with ids": evaluate(*with_singleton(), sample_ids=range(121), **NOISY),
        "callback, empty rank": evaluate(*noisy(), sample_ids=range(120), **NOISY),
        "uneven": evaluate(*noisy(), **NOISY),
        "empty rank": evaluate(*noisy(), **NOISY),
    }
    assert padded.counts.samples == 121
    assert Report.load("cove/val") == padded
    for cases in (first["cases"], second["cases"]):
        for name, report in expected.items():
            tar = torch.tensor(report.result(0.05).tar).item()
            assert cases[name]["report"] == report.to_dict(), name
            assert cases[name].get("tars", [cases[name].get("val_tar_far_5e_2")] * 2) == [tar, tar], name
        assert cases["padding with ids"]["metric"] == cases["padding with ids"]["val_tar_far_5e_2"]
        assert cases["padding"]["warnings"] == cases["padding with ids"]["warnings"] == []
        assert ["sample_ids" in each for each in cases["uneven"]["warnings"]] == [True]
        assert (cases["text"]["tars"], cases["text"]["report"]["counts"]["identities"]) == ([1, 1], 20)
        assert (cases["NaN"]["tars"], cases["callback, NaN"]["val_tar_far_5e_2"]) == ([0, 0], 0)
        for name in ("NaN", "callback, NaN"):
            assert "(identity '1') is NaN" in cases[name]["warnings"][-1]

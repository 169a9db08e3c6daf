"""Which process writes, by what its environment says."""

import os
from pathlib import Path

import numpy as np
import pytest
from support import noisy

from cove_lightning.cli import plan
from cove_lightning.core.launch import is_first_rank


@pytest.fixture
def environment(monkeypatch):
    def set_to(variables):
        for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "MASTER_ADDR", "SLURM_PROCID", "SLURM_NTASKS"):
            monkeypatch.delenv(name, raising=False)
        for variable in variables.split():
            monkeypatch.setenv(*variable.split("="))

    return set_to


@pytest.mark.parametrize(
    "variables",
    [
        "RANK=8",
        "RANK=high",
        "RANK=",
        "LOCAL_RANK=1",
        "NODE_RANK=1",
        "SLURM_PROCID=3",
        "RANK=8 WORLD_SIZE=1",
        "RANK=8 MASTER_ADDR=127.0.0.1",
        "RANK=1 SLURM_PROCID=0 SLURM_NTASKS=4",
    ],
)
def test_a_lone_process_is_the_first(environment, variables):
    environment(variables)
    assert is_first_rank()


@pytest.mark.parametrize(
    "launch",
    [
        "RANK={0} LOCAL_RANK=0 WORLD_SIZE=3 MASTER_ADDR=127.0.0.1",
        "LOCAL_RANK={0} NODE_RANK=0 WORLD_SIZE=3 MASTER_ADDR=127.0.0.1",
        "NODE_RANK={0} MASTER_ADDR=127.0.0.1",
        "SLURM_PROCID={0} SLURM_NTASKS=3",
    ],
    ids=["torchrun", "lightning", "nodes by hand", "srun"],
)
def test_a_launch_has_one_first_process(environment, launch):
    for rank in range(3):
        environment(launch.format(rank))
        assert is_first_rank() == (rank == 0)


def test_a_command_does_its_job_or_says_who_does(environment, cove):
    np.savez("e.npz", **dict(zip(("embeddings", "identities"), noisy(), strict=True)))
    environment("RANK=1 WORLD_SIZE=2")
    assert "If it runs alone, unset RANK." in cove("calibrate", "--data", "e.npz").err
    assert not Path("cove-verifier").exists()
    environment("RANK=1")
    cove("calibrate", "--data", "e.npz")
    assert Path("cove-verifier/verifier.json").exists()


def test_lightning_sees_no_stray_rank(environment, cove, monkeypatch):
    monkeypatch.setattr(plan, "run", lambda options: int("LOCAL_RANK" in os.environ))
    environment("LOCAL_RANK=1")
    cove("plan", code=0)
    assert os.environ["LOCAL_RANK"] == "1"
    environment("LOCAL_RANK=1 WORLD_SIZE=2")
    cove("plan", code=1)

import signal
import subprocess
import sys

import pytest
import small_models
import torch
from support import run_python

from cove_lightning import Encoder, Report

pytestmark = pytest.mark.slow

# The process kills itself in its fifth batch, when two parts are written.
KILLED_PART_WAY = """
import itertools, os, signal, sys
from cove_lightning import Encoder
from cove_lightning.cli import main
from cove_lightning.encoders import embedding
embedding.PART_SAMPLES, calls = 16, itertools.count(1)
def hook(module, inputs):
    if isinstance(module, Encoder) and next(calls) == 5:
        os.kill(os.getpid(), signal.SIGKILL)
import torch
torch.nn.modules.module.register_module_forward_pre_hook(hook)
main.main(sys.argv[1:])
"""


@pytest.fixture
def embedded(cove, photos):
    """Evaluates, and returns how many samples reached the model."""
    counts = []

    def count(module, inputs, output):
        if isinstance(module, Encoder):
            counts.append(len(output))

    def run(*options, code=0):
        counts.clear()
        run.printed = cove("evaluate", *photos, "--draws", 5, *options, code=code)
        return sum(counts)

    with torch.nn.modules.module.register_module_forward_hook(count):
        yield run


def test_only_what_changes_an_embedding_misses_the_cache(embedded, photos, tmp_path):
    assert embedded() == 90
    assert embedded("--far", 0.2, "--score", "csls", "--batch-size", 7) == 0
    assert embedded("--pooling", "max") == embedded("--precision", "bf16") == 90
    photos[photos.index("--image-size") + 1] = 48
    assert embedded() == 90
    with (tmp_path / "photos/item0/0.png").open("ab") as stream:
        stream.write(b"\0")
    assert embedded() == 1
    small_models.save_timm(tmp_path / "model", "test_resnet", zero_init_last=False)
    assert embedded() == 90


def test_unreadable_files_are_named_and_finished_work_is_kept(embedded, tmp_path):
    damaged = tmp_path / "photos/item3/1.png"
    damaged.write_bytes(damaged.read_bytes()[:200])
    assert embedded(code=2) == 89
    assert "Cannot read item3/1.png" in embedded.printed.err
    (tmp_path / "photos/item4/gone.png").symlink_to("nowhere")
    embedded(code=2)
    assert "Cannot read item4/gone.png" in embedded.printed.err
    assert embedded("--skip-unreadable") == 0
    report = Report.load("cove-output")
    assert (report.data["skipped"], report.counts.samples) == (2, 89)


@pytest.mark.long
def test_a_killed_run_resumes_to_the_uninterrupted_result(embedded, photos, tmp_path):
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_PART_WAY, "evaluate", *photos, "--batch-size", "8"], capture_output=True
    )
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    part = min((tmp_path / "cache").glob("*/*.safetensors"))
    part.write_bytes(part.read_bytes()[:-9])
    assert embedded("--batch-size", 8, "--output", "resumed") == 90 - 16
    assert embedded("--batch-size", 8, "--output", "whole", "--cache-dir", "fresh") == 90
    assert Report.load("resumed") == Report.load("whole")


@pytest.mark.long
def test_two_processes_give_the_one_process_result(cove, photos):
    options = ["evaluate", *photos, "--draws", 5, "--batch-size", 13, "--accelerator", "cpu"]
    done = run_python("-m", "cove_lightning", *options, "--devices", 2, "--output", "two")
    assert done.stdout.count("COVE report") == 1
    cove(*options, "--cache-dir", "fresh", "--output", "one")
    assert Report.load("two") == Report.load("one")

"""Small data that many tests share."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from cove_lightning.core.rows import Rows
from cove_lightning.evaluation.protocol import Protocol, RowsByRole
from cove_lightning.evaluation.settings import Settings

ROOT = Path(__file__).resolve().parents[1]
HOSTILE = [
    "<script>alert(1)</script>",
    "a|b",
    "{{x}}",
    "=1+1",
    "[bold red]x[/]",
    "$\\frac{$",
    "\x1b[2Jx\n# y",
    "![a](b)",
]
NOISY = {"far": 0.05, "num_calibration": 20}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device.")


def shared_file(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"The real data file {name} is not in ../shared/data.")
    return path


def one_hot():
    """20 identities of 3 samples that separate perfectly."""
    identities = torch.arange(20).repeat_interleave(3)
    return torch.eye(20)[identities], identities


def noisy(identities=40, each=3, width=16, noise=0.9, seed=0):
    """Identities whose TAR is strictly between 0 and 1 under `NOISY`."""
    random = torch.Generator().manual_seed(seed)
    labels = torch.arange(identities).repeat_interleave(each)
    centres = torch.randn(identities, width, generator=random)
    return centres[labels] + noise * torch.randn(len(labels), width, generator=random), labels


def tied(seed, identities=30, width=4):
    """Identities of 1 to 4 samples on a coarse grid, so that scores tie often."""
    random = np.random.default_rng(seed)
    labels = np.repeat(np.arange(identities), random.integers(1, 5, identities))
    grid = random.integers(-2, 3, (identities, width))[labels] + random.integers(-1, 2, (len(labels), width))
    grid[~grid.any(axis=1), 0] = 1
    return grid.astype(np.float32), labels


def write_photos(root, names, each=2, seed=0):
    """A folder for each name, of noisy copies of one pattern."""
    random = np.random.default_rng(seed)
    for name in names:
        (root / name).mkdir(parents=True)
        pattern = random.integers(0, 256, (4, 4, 3))
        for index in range(each):
            pixels = np.clip(pattern + random.normal(0, 25, pattern.shape), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).resize((32, 32)).save(root / name / f"{index}.png")
    return root


def run_python(*arguments, timeout=240, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def labelled(seed, identities, *columns, width=4):
    """The arguments of `evaluate` for tied data, with some of the columns sides, sessions and groups."""
    embeddings, labels = tied(seed, identities, width)
    random = np.random.default_rng([seed, 1])
    extra = {
        "sides": random.choice(["probe", "reference"], len(labels)),
        "sessions": random.integers(0, 3, len(labels)),
        "groups": random.choice(list("abc"), identities)[labels],
    }
    return {"embeddings": embeddings, "identities": labels} | {name: extra[name] for name in columns}


def on_a_line(*places):
    """Points of a short arc, whose cosine falls with their distance."""
    angles = np.array(places) / 20
    return np.c_[np.cos(angles), np.sin(angles)]


def lay_out(embeddings, identities, groups=None, **options):
    """The input rows of each draw, of the trial pool and of the cohort. Only this much is taken from the package."""
    protocol = Protocol(RowsByRole(Rows.from_embeddings(embeddings, identities, groups=groups)), Settings(**options))
    rows = protocol.population.rows
    return (
        rows[protocol.whole.draws],
        rows[np.isin(protocol.population.identity, protocol.tried)],
        rows[protocol.cohort],
    )

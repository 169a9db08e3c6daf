"""The shortcuts of a scan, beside the whole matrix of scores. Coarse grids make those tie with every floor."""

import numpy as np
import pytest
import torch
from support import tied

from cove_lightning.core.scoring import blocks, exact, pairs
from cove_lightning.core.scoring.calibration_set import CalibrationSet
from cove_lightning.core.scoring.scores import Score


@pytest.fixture(params=range(3))
def grid(request, monkeypatch):
    """Units, their identities and all their raw scores, with blocks so small that there are many."""
    monkeypatch.setattr(blocks, "BLOCK", 32)
    monkeypatch.setattr(blocks, "LEAST_FOLDED", 1)
    embeddings, identities = tied(request.param, 60)
    vectors = exact.quantise(torch.from_numpy(embeddings))
    return Score().units(vectors), identities, vectors.numpy().astype(np.int64) @ vectors.numpy().astype(np.int64).T


@pytest.mark.parametrize("share", [0.5, 0.995])
def test_overlapping_sets_give_each_ordered_pair_once(grid, share):
    units, identities, scores = grid
    rows, columns = np.arange(0, len(units), 2), np.arange(0, len(units), 3)
    floor = float(np.quantile(scores[identities[:, None] != identities], share, method="lower"))
    edges = pairs.scan_between(units, rows, columns, floor, None, identities)
    expected = [
        (row, column, scores[row, column])
        for row in rows
        for column in columns
        if scores[row, column] > floor and identities[row] != identities[column]
    ]
    assert sorted(zip(edges.left, edges.right, edges.scores, strict=True)) == expected


def test_no_guess_changes_the_highest_scores(grid):
    units, _, scores = grid
    ascending = np.sort(scores[np.triu_indices(len(units), 1)])
    for guess in (-np.inf, *ascending[[0, -101, -100, -99, -1]]):
        assert pairs.highest_scores(units, 100, float(guess))[-100:].tolist() == ascending[-100:].tolist()


def test_a_load_bound_is_within_its_room_just_where_the_load_is(grid, monkeypatch):
    monkeypatch.setattr("cove_lightning.core.scoring.calibration_set.LOADS_AT_ONCE", 7)
    units, _, scores = grid
    random = np.random.default_rng(0)
    ends = random.integers(40, len(units), (2, 200))
    own = scores[ends[0], ends[1]]
    loads = sum((scores[each, :40] >= own[:, None]).sum(axis=1) for each in ends)
    room = loads + random.integers(-1, 30, len(loads)) // 2
    bounds = CalibrationSet(units[:40]).load_bounds(units, ends, own.astype(np.float32), room)
    assert (bounds >= loads).all()
    assert np.array_equal(bounds <= room, loads <= room)

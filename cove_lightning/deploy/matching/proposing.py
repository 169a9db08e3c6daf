"""The pairs that may be matches, best first. Any order keeps the promise, and a good one lists more."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import minimum_spanning_tree
from torch import Tensor

from cove_lightning.core import feedback, hashing, options
from cove_lightning.core.scoring.nearest import NOBODY, Nearest
from cove_lightning.core.scoring.neighbours import neighbours
from cove_lightning.core.scoring.scores import Score, Whitened
from cove_lightning.core.scoring.whitening import Whitening

CANDIDATES = 3
FOREST_NEIGHBOURS = 10


@dataclass(frozen=True)
class Proposed:
    """Pairs of rows, of shape `(pairs, 2)`, with their scores; and each row of the first table's nearest others.

    Attributes:
        candidates, candidate_scores: For each row, up to `CANDIDATES` of them, best first.
    """

    pairs: np.ndarray
    scores: np.ndarray
    candidates: np.ndarray
    candidate_scores: np.ndarray


def propose(tables: Sequence[Tensor], seed: int) -> Proposed:
    """The proposals within one table of quantised rows, or between two. Row order decides only among equal rows."""
    keys = [hashing.salted(hashing.row_keys(each.cpu().numpy()), "matching", seed) for each in tables]
    orders = [np.argsort(each, kind="stable") for each in keys]
    score = _score_of(tables, keys)
    left, *right = (score.units(each[torch.from_numpy(order)]) for each, order in zip(tables, orders, strict=True))
    if right:
        with feedback.progress("Comparing pairs", len(left) * len(right[0])) as advance:
            forward, backward = neighbours(left, right[0], CANDIDATES, advance)
        first, second, scores = _mutual(forward, backward)
    else:
        with feedback.progress("Comparing pairs", len(left) ** 2 // 2) as advance:
            forward, _ = neighbours(left, None, FOREST_NEIGHBOURS, advance)
        first, second, scores = _forest(forward)
    pairs = np.c_[orders[0][first], orders[-1][second]]
    nearest = forward[np.argsort(orders[0])]
    count = min(CANDIDATES, len(right[0]) if right else len(left) - 1)
    candidates = orders[-1][nearest.owners[:, :count].astype(np.int64)]
    return Proposed(
        pairs if right else np.sort(pairs, axis=1),
        left.readable(scores),
        candidates,
        left.readable(nearest.scores[:, :count]),
    )


def _score_of(tables: Sequence[Tensor], keys: Sequence[np.ndarray]) -> Score:
    """The whitened score, fitted on the rows of lowest key, or the cosine where that score cannot take these rows."""
    last = np.sort(np.concatenate(keys))[: options.MAX_COHORT][-1]
    chosen = (torch.from_numpy(np.flatnonzero(own <= last)[: options.MAX_COHORT]) for own in keys)
    cohort = torch.cat([each[rows] for each, rows in zip(tables, chosen, strict=True)])
    if cohort.shape[1] > options.MAX_WHITENED_WIDTH or (cohort == cohort[0]).all():
        return Score()
    score = Whitened(whitening=Whitening.fitted_on(cohort))
    return Score() if any(score.lacks_direction(each).any() for each in tables) else score


def _mutual(forward: Nearest, backward: Nearest) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows that are each other's nearest and their scores, by their margin over the best rival of either."""
    nearest = forward.owners[:, 0].astype(np.int64)
    first = np.flatnonzero(backward.owners[nearest, 0].astype(np.int64) == np.arange(len(nearest)))
    second, scores = nearest[first], forward.scores[first, 0]
    margins = scores - np.maximum(forward.scores[first, 1], backward.scores[second, 1])
    order = np.lexsort((-scores, -margins))
    return first[order], second[order], scores[order]


def _forest(found: Nearest) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The edges of the maximum spanning forest of each row's nearest, and their scores, from the highest down."""
    count = len(found.owners)
    rows, places = np.nonzero(found.owners != NOBODY)
    ends = np.sort(np.c_[rows, found.owners[rows, places].astype(np.int64)], axis=1)
    edges, kept = np.unique(ends[:, 0] * count + ends[:, 1], return_index=True)
    scores = found.scores[rows, places][kept]
    order = np.argsort(-scores, kind="stable")
    first, second = (each.astype(np.int32) for each in np.divmod(edges[order], count))
    # Weighted by their ranks, the edges have no ties, and the forest is unique.
    graph = coo_array((np.arange(1, len(order) + 1), (first, second)), shape=(count, count))
    ranks = np.sort(minimum_spanning_tree(graph).data).astype(np.int64) - 1
    return first[ranks], second[ranks], scores[order[ranks]]

"""The pairs that may be matches, best first. Any order keeps the promise, and a good one lists more."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cove_lightning.core import feedback, hashing, options
from cove_lightning.core.scoring.nearest import NOBODY, Nearest, find_neighbours
from cove_lightning.core.scoring.scores import Score, Units, Whitened
from cove_lightning.core.scoring.whitening import Whitening
from cove_lightning.deploy.matching import joins
from cove_lightning.deploy.matching.joins import Links

SCORES = (Whitened.name, Score.name)
CANDIDATES = 3
LEAST_WHITENED_ROWS = 10
_ROWS_AT_ONCE, _COLUMNS_AT_ONCE = 2048, 64
DEFAULT = 0.4


@dataclass(frozen=True)
class Floor:
    """The user's `min_score` or else the default, which is lowered as long as at most `reviewable` pairs reach it."""

    min_score: float | None
    reviewable: int

    @property
    def highest(self) -> float:
        """The floor before it is lowered."""
        return DEFAULT if self.min_score is None else self.min_score

    def among(self, scores: np.ndarray, pairs: np.ndarray) -> float:
        """Return the floor, given each candidate's score and the number of `pairs` that it would propose."""
        if self.min_score is not None:
            return self.min_score
        order = np.argsort(-scores)
        too_low = scores[order][np.cumsum(pairs[order]) > self.reviewable].max(initial=-np.inf)
        return float(scores[scores > too_low].min(initial=DEFAULT))


@dataclass(frozen=True, kw_only=True)
class Proposed:
    """Pairs of rows, of shape `(pairs, 2)`, with their scores. `Commitment` describes the other fields."""

    pairs: np.ndarray
    scores: np.ndarray
    candidates: np.ndarray
    candidate_scores: np.ndarray
    score: str
    floor: float
    next_score: float | None
    join_ends: list[int] | None = None
    capped_at: int | None = None


def propose(tables: Sequence[Tensor], score: str | None, floor: Floor, seed: int) -> Proposed:
    """Return the proposals within one table of quantised rows, or between two, whose memory is overwritten.

    The order of the rows decides only among equal ones.
    """
    keys = [hashing.derive_keys(hashing.row_keys(each.cpu().numpy()), "matching", seed) for each in tables]
    if not tables[1:]:
        return _within(tables[0], keys[0], score, floor)
    fitted = _fitted(score, tables, keys)
    orders = [np.argsort(each, kind="stable") for each in keys]
    left, right = (_units_in_place(table, order, fitted) for table, order in zip(tables, orders, strict=True))
    return _between(left, right, orders, floor)


def _fitted(name: str | None, tables: Sequence[Tensor], keys: Sequence[np.ndarray]) -> Score:
    """The whitened score, fitted on the distinct rows of lowest key, or the cosine where whitening cannot work."""
    width = tables[0].shape[1]
    chosen = np.unique(np.concatenate(keys), return_index=True)[1][: options.MAX_COHORT]
    is_too_wide = name is None and width > options.MAX_WHITENED_WIDTH
    if name == Score.name or is_too_wide or len(chosen) < LEAST_WHITENED_ROWS:
        return Score()
    in_first = chosen < len(tables[0])
    rows = (chosen[in_first], chosen[~in_first] - len(tables[0]))
    cohort = torch.cat([table[torch.from_numpy(own)] for table, own in zip(tables, rows, strict=False)])
    # At the usual trace, a table with fewer rows than columns would whiten its own matches away.
    score = Whitened(whitening=Whitening.fit(cohort, trace=min(len(cohort), width)))
    slices = (each for table in tables for each in table.split(_ROWS_AT_ONCE))
    return Score() if any(score.lacks_direction(each).any() for each in slices) else score


def _units_in_place(vectors: Tensor, rows: np.ndarray, score: Score) -> Units:
    """Return the units of these rows, in the table's own memory. A copy would double a large matching's memory."""
    for columns in vectors.split(_COLUMNS_AT_ONCE, dim=1):
        columns[: len(rows)] = columns[torch.from_numpy(rows)]
    for part in vectors[: len(rows)].split(_ROWS_AT_ONCE):
        part.copy_(score.transform(part))
    return score.units_from_transformed(vectors[: len(rows)])


def _between(left: Units, right: Units, orders: Sequence[np.ndarray], floor: Floor) -> Proposed:
    """Each row's nearest in the other table, if it reaches the floor or, under the default floor, is mutual."""
    with feedback.progress("Comparing pairs", len(left) * len(right)) as advance:
        forward, backward = find_neighbours(left, right, CANDIDATES, lambda block, scores: advance(scores.numel()))
    to_right, to_left = (each.owners[:, 0].astype(np.int64) for each in (forward, backward))
    further = np.flatnonzero(to_right[to_left] != np.arange(len(right)))
    first = np.r_[np.arange(len(left)), to_left[further]]
    second = np.r_[to_right, further]
    scores = left.to_user_scale(np.r_[forward.scores[:, 0], backward.scores[further, 0]])
    # The column of each end's best rival: its second nearest where the pair is its nearest.
    rivals = (to_right[first] == second).astype(int), (to_left[second] == first).astype(int)
    margins = 2 * scores - left.to_user_scale(forward.scores[first, rivals[0]])
    margins -= left.to_user_scale(backward.scores[second, rivals[1]])
    is_mutual = (rivals[0] & rivals[1]) == 1
    reach = np.where(is_mutual & (floor.min_score is None), np.inf, scores)
    least = floor.among(reach, np.ones(len(reach)))
    order = np.argsort(-(margins + scores / 2), kind="stable")
    order = order[reach[order] >= least]
    nearest = forward[np.argsort(orders[0])]
    return Proposed(
        pairs=np.c_[orders[0][first[order]], orders[1][second[order]]],
        scores=scores[order],
        candidates=_rows_of(nearest, orders[1]),
        candidate_scores=left.to_user_scale(nearest.scores),
        score=left.score.name,
        floor=least,
        next_score=max(scores[reach < least].tolist(), default=None),
    )


def _within(vectors: Tensor, keys: np.ndarray, score: str | None, floor: Floor) -> Proposed:
    """The pairs within the groups that average linkage makes. Equal rows are compared once, as one unit."""
    _, first_rows, unit_of_row, copies = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    joins.require_few_copies(copies, first_rows)
    units = _units_in_place(vectors, first_rows, _fitted(score, [vectors], [keys]))
    links = Links(units, floor.highest)
    nearest = links.find(CANDIDATES)
    tree = joins.Tree.of(units, copies, links.parts())
    least = floor.among(tree.scores, tree.pairs)
    chosen, capped_at = tree.chosen(least)
    rows_of_unit = np.split(np.argsort(unit_of_row, kind="stable"), np.cumsum(copies)[:-1])
    pairs = tree.pairs_of(chosen, rows_of_unit)
    # A row's best candidate is a copy of it, if it has one.
    twins = np.array([each[1] if each[1:].size else -1 for each in rows_of_unit])[unit_of_row]
    twins = np.where(first_rows[unit_of_row] == np.arange(len(keys)), twins, first_rows[unit_of_row])
    candidates = _rows_of(nearest, first_rows)[unit_of_row]
    candidate_scores = units.to_user_scale(nearest.scores)[unit_of_row]
    has_twin = twins >= 0
    candidates[has_twin] = np.c_[twins, candidates][has_twin, :-1]
    candidate_scores[has_twin] = np.c_[np.ones(len(keys)), candidate_scores][has_twin, :-1]
    return Proposed(
        pairs=pairs,
        scores=_scores_of(units, unit_of_row[pairs]),
        candidates=candidates,
        candidate_scores=candidate_scores,
        score=units.score.name,
        floor=least,
        next_score=max(tree.scores[tree.scores < least].tolist(), default=None),
        join_ends=np.cumsum(tree.pairs[chosen]).tolist(),
        capped_at=capped_at,
    )


def _rows_of(nearest: Nearest, rows: np.ndarray) -> np.ndarray:
    """The row of each neighbour, and -1 where there are too few."""
    return np.r_[rows, -1][np.where(nearest.owners == NOBODY, len(rows), nearest.owners).astype(np.int64)]


def _scores_of(units: Units, pairs: np.ndarray) -> np.ndarray:
    scores = np.ones(len(pairs))
    unequal = np.flatnonzero(pairs[:, 0] != pairs[:, 1])
    for start in range(0, len(unequal), _ROWS_AT_ONCE):
        chunk = unequal[start : start + _ROWS_AT_ONCE]
        scores[chunk] = units.to_user_scale(units[pairs[chunk, 0]].score_pairs(units[pairs[chunk, 1]]).cpu().numpy())
    return scores

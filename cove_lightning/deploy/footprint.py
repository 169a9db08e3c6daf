"""A test for embeddings of another encoder, from nothing but the units that a verifier or a gallery holds.

An encoder uses some directions far more than others, so most of each embedding is a mix of the known units. Another
encoder's embedding is no more such a mix than a random direction is. A row's *novelty* is what ridge regression on the
units leaves of it, as a share of what it leaves of a random direction.

The right encoder's embeddings of quite another kind of input are novel too. A rejected pair or an unmatched probe is
the right answer for those, so a few pairs and the probes of a search are found foreign only on further evidence.
"""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from cove_lightning.core import hashing

KNOWN_UNITS, TESTED_ROWS = 256, 64
FEWEST_UNITS, LEAST_WIDTH = 16, 16
# So many distinct rows are evidence by themselves. Fewer may be one odd input.
MANY_ROWS, CROWD_ROWS = 8, 32
RIDGE = 0.01
# The usual novelty is that of all but the oddest units. Where it nears 1, the units use all directions alike.
USUAL_QUANTILE, MOST_USUAL = 0.98, 0.85
# Where the usual novelty is low, even other kinds of input mostly stay under so many times that, or under the last.
LOW_USUAL, TIMES_USUAL, LIKE_RANDOM = 0.5, 3, 0.85
# Among the cosines of the units' pairs, where close ones start and where the closest do.
CLOSE_QUANTILES = 0.9, 0.99
LEAST_NEIGHBOUR_COSINE = 0.5
UNITS_AT_ONCE = 4096


class Footprint:
    """Where an encoder's embeddings lie. With too few or too narrow units, it finds nothing foreign.

    Each test takes `every_unit`, in parts, which are read only to clear rows that look foreign.

    Args:
        units: Quantised rows, each of another identity. A hashed choice of them is used.
        has_groups: Whether a call's rows may all be of one group, and so be close to each other.
    """

    def __init__(self, units: Tensor, *, has_groups: bool = False) -> None:
        self._has_groups = has_groups
        rows = units.cpu().numpy()
        known = _unit_length(rows[np.unique(hashing.row_keys(rows), return_index=True)[1][:KNOWN_UNITS]])
        count, width = known.shape
        self._is_idle = count < FEWEST_UNITS or width < LEAST_WIDTH
        if self._is_idle:
            return
        cosines, ridge = known @ known.T, RIDGE * count / width
        inverse_root = np.linalg.inv(np.linalg.cholesky(cosines + ridge * np.eye(count)))
        axes = (inverse_root @ known).T
        self._axes, self._left_of_random = axes.astype(np.float32), 1 - np.square(axes).sum() / width
        left_by_the_others = 1 / np.square(inverse_root).sum(axis=0) - ridge
        self._usual = float(np.quantile(left_by_the_others / self._left_of_random, USUAL_QUANTILE))
        self._limit = (self._usual + 1) / 2 if self._usual <= MOST_USUAL else np.inf
        self._close, self._closest = np.quantile(_pairs_in(cosines), CLOSE_QUANTILES)
        np.fill_diagonal(cosines, -1)
        self._neighbour_cosine = max(LEAST_NEIGHBOUR_COSINE, float(np.quantile(cosines.max(axis=1), 0.1)))

    def foreign_samples(self, samples: Tensor, every_unit: Iterable[Tensor], fewest: int = 1) -> bool:
        """Whether most embeddings are novel and at least `fewest` are distinct, or they are unusually close."""
        if self._is_idle or self._limit == np.inf:
            return False
        return self._are_novel(_tested(samples), every_unit, fewest) or self.is_crowd(samples)

    def foreign_side(self, side: Tensor, every_unit: Iterable[Tensor]) -> bool:
        """Whether one side of the pairs has many distinct rows, most of them novel."""
        return not self._is_idle and len(side) >= MANY_ROWS and self._are_novel(_tested(side), every_unit, MANY_ROWS)

    def foreign_pairs(self, probes: Tensor, references: Tensor, every_unit: Iterable[Tensor]) -> bool:
        """Whether pairs could pass by being foreign: both sides are crowds, or one is close and most are novel."""
        if self._is_idle:
            return False
        if self.is_crowd(probes) and self.is_crowd(references):
            return True
        left, right = _tested(probes), _tested(references)
        has_close_pair = left.shape == right.shape and (np.einsum("ij,ij->i", left, right) > self._close).any()
        return bool(has_close_pair) and self._are_novel(_unit_length(left + right), every_unit)

    def foreign_probes(self, probes: Tensor, every_unit: Iterable[Tensor]) -> bool:
        """Whether many probes of a search are novel, and are either very novel or a crowd."""
        if not self.foreign_samples(probes, every_unit, MANY_ROWS):
            return False
        far_out = min(TIMES_USUAL * self._usual, LIKE_RANDOM) if self._usual <= LOW_USUAL else np.inf
        return self._novelty(_tested(probes)) > far_out or self.is_crowd(probes)

    def is_crowd(self, samples: Tensor) -> bool:
        """Whether many rows are all as close as only the closest units are, and novelty does not clear them.

        Many samples of one identity are as close, but have the usual novelty.
        """
        if self._is_idle or self._has_groups or len(samples) < CROWD_ROWS:
            return False
        rows = _tested(samples)
        if len(rows) < CROWD_ROWS or np.median(_pairs_in(rows @ rows.T)) <= self._closest:
            return False
        return _distinct(rows) >= CROWD_ROWS and (self._limit == np.inf or self._novelty(rows) > self._usual)

    def _novelty(self, rows: np.ndarray) -> float:
        """What more than half of the rows reach."""
        left = 1 - np.square(rows.astype(np.float32) @ self._axes).sum(axis=1)
        return float(np.sort(left)[(len(rows) - 1) // 2] / self._left_of_random)

    def _are_novel(self, rows: np.ndarray, every_unit: Iterable[Tensor], fewest: int = 1) -> bool:
        if len(rows) < fewest or self._novelty(rows) <= self._limit or _distinct(rows) < fewest:
            return False
        # Rows of a rare kind, which the choice of units has missed, still have neighbours among all the units.
        blocks = (block.cpu().numpy() for part in every_unit if len(part) for block in part.split(UNITS_AT_ONCE))
        best = np.max([(rows @ _unit_length(block).T).max(axis=1) for block in blocks], axis=0)
        return bool(np.median(best) < self._neighbour_cosine)


def _distinct(rows: np.ndarray) -> int:
    return len({row.tobytes() for row in rows})


def _tested(matrix: Tensor) -> np.ndarray:
    """Rows from all over a matrix, at unit length."""
    if len(matrix) > TESTED_ROWS:
        matrix = matrix[:: -(-len(matrix) // TESTED_ROWS)]
    return _unit_length(matrix.cpu().double().numpy())


def _unit_length(rows: np.ndarray) -> np.ndarray:
    """Return the rows at unit length in float64, without those that are zero or not finite."""
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
    usable = (lengths > 0) & (lengths < np.inf)
    return np.asarray(rows[usable] / lengths[usable, None])


def _pairs_in(cosines: np.ndarray) -> np.ndarray:
    return cosines[np.triu_indices(len(cosines), 1)]

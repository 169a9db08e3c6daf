"""A table cut at its weakest links, into parts that are small enough to be clustered alone."""

import math

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse import coo_array
from scipy.sparse.csgraph import minimum_spanning_tree
from torch import Tensor

from cove_lightning.core import feedback
from cove_lightning.core.scoring.blocks import Block, entries_above
from cove_lightning.core.scoring.nearest import NOBODY, Nearest, find_neighbours
from cove_lightning.core.scoring.scores import Units

LARGEST_PART = 2048
MOST_STRONG_LINKS = 3_000_000


class Links:
    """Each unit's links to its nearest, and the strongest links above a floor.

    The nearest alone would not do: in a large group they all lie in one clump, and never reach the next.
    """

    def __init__(self, units: Units, floor: float) -> None:
        self._units = units
        self._floor = math.floor(floor * units.score.divisor(units.vectors.shape[1])) - 1
        self._found: list[tuple[np.ndarray, ...]] = []
        self._count = 0

    def find(self, count: int) -> Nearest:
        """Score every pair once, and return each unit's `count` nearest."""
        with feedback.progress("Comparing pairs", len(self._units) ** 2 // 2) as advance:

            def visit(block: Block, scores: Tensor) -> None:
                rows, columns, strong = entries_above(scores, self._floor)
                self._found.append((block.rows[rows], block.columns[columns], strong))
                self._count += len(strong)
                if self._count > 2 * MOST_STRONG_LINKS:
                    self._keep_strongest()
                advance(scores.numel() // (1 + block.diagonal))

            nearest, _ = find_neighbours(self._units, None, count, visit)
        self._keep_strongest()
        own, ranks = np.nonzero(nearest.owners != NOBODY)
        others = nearest.owners[own, ranks].astype(np.int64)
        self._found.append((np.minimum(own, others), np.maximum(own, others), nearest.scores[own, ranks]))
        return nearest

    def _keep_strongest(self) -> None:
        first, second, scores = map(np.concatenate, zip(*self._found, strict=True))
        if len(scores) > MOST_STRONG_LINKS:
            self._floor = int(np.partition(scores, -MOST_STRONG_LINKS - 1)[-MOST_STRONG_LINKS - 1])
        kept = scores > self._floor
        self._found = [(first[kept], second[kept], scores[kept])]
        self._count = int(kept.sum())

    def parts(self) -> list[np.ndarray]:
        """Return the units of each part, after `find`. Links join parts from the strongest down, while those fit."""
        count = len(self._units)
        first, second, scores = map(np.concatenate, zip(*self._found, strict=True))
        distinct = np.unique(first.astype(np.int64) * count + second, return_index=True)[1]
        order = distinct[np.argsort(-scores[distinct], kind="stable")]
        # Only the links of a spanning forest matter. Weighted by their ranks they have no ties, so it is unique.
        ends = first[order].astype(np.int32), second[order].astype(np.int32)
        forest = minimum_spanning_tree(coo_array((np.arange(1, len(order) + 1), ends), shape=(count, count)))
        order = order[np.sort(forest.data).astype(np.int64) - 1]
        parts = DisjointSet(range(count))
        for one, other in zip(first[order].tolist(), second[order].tolist(), strict=True):
            if parts.subset_size(one) + parts.subset_size(other) <= LARGEST_PART:
                parts.merge(one, other)
        return [np.array(sorted(each)) for each in parts.subsets()]

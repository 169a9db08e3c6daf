"""The joins that average linkage makes within one table. A join of two groups proposes every pair between them.

The table is first cut at its weakest links, into parts that are small enough to be clustered alone.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import DisjointSet, linkage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial.distance import squareform
from torch import Tensor

from cove_lightning.core import feedback, options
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
                advance(scores.numel() - block.diagonal * len(scores) ** 2 // 2)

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


def require_few_copies(copies: np.ndarray, rows: np.ndarray) -> None:
    """Refuse a table whose equal rows alone make too many pairs. Each of the `rows` has so many `copies`."""
    if (pairs := int((copies * (copies - 1) // 2).sum())) > options.MAX_PROPOSALS:
        raise ValueError(
            f"Rows with equal embeddings make {pairs:,} pairs, and a matching proposes {options.MAX_PROPOSALS:,} at "
            f"most. The most common one occurs {copies.max():,} times, first at usable row {rows[copies.argmax()]}. "
            "Keep one of each set of equal rows, or compare columns that tell them apart."
        )


@dataclass(frozen=True)
class Tree:
    """Every join, each after those that made its two groups. The first ones each join the equal rows of one unit.

    Attributes:
        children: For each join, the two that made its groups, or -1 for one of equal rows.
        scores: The mean score between the units of its two groups.
        sizes, pairs: How many rows the joined group has, and how many pairs the join proposes.
    """

    children: np.ndarray
    scores: np.ndarray
    sizes: np.ndarray
    pairs: np.ndarray

    @classmethod
    def of(cls, units: Units, copies: np.ndarray, parts: Sequence[np.ndarray]) -> "Tree":
        """Cluster the units within each part. `copies` is the number of equal rows that each unit stands for."""
        children = [[-1, -1]] * len(units)
        scores = [1.0] * len(units)
        for part in parts:
            if len(part) > 1:
                own = units[part].to_float()
                between = squareform(own.score_matrix(own).cpu().numpy(), checks=False)
                merged = linkage(1 - own.to_user_scale(between), "average")
                numbers = np.r_[part, len(children) + np.arange(len(merged))]
                children += numbers[merged[:, :2].astype(int)].tolist()
                scores += (1 - merged[:, 2]).tolist()
        sizes = copies.tolist()
        pairs = (copies * (copies - 1) // 2).tolist()
        for one, other in children[len(units) :]:
            sizes.append(sizes[one] + sizes[other])
            pairs.append(sizes[one] * sizes[other])
        return cls(np.array(children), np.array(scores), np.array(sizes), np.array(pairs))

    def chosen(self, floor: float) -> tuple[np.ndarray, int | None]:
        """Return the joins that reach a floor, best first, and the least size of a group that the limit left unmade."""
        reaching = np.flatnonzero((self.scores >= floor) & (self.pairs > 0))
        by_size = reaching[np.argsort(self.sizes[reaching], kind="stable")]
        fits = np.cumsum(self.pairs[by_size]) <= options.MAX_PROPOSALS
        kept = np.sort(by_size[fits])
        # A join is sure if it scores high, and far above its group's next join. A large one risks more pairs.
        is_merge = self.children[:, 0] >= 0
        next_scores = np.full(len(self.scores), floor)
        next_scores[self.children[is_merge]] = np.maximum(self.scores[is_merge], floor)[:, None]
        merits = 2 * self.scores - next_scores - np.log2(self.sizes) / 10
        for join in reversed(kept[is_merge[kept]]):
            merits[self.children[join]] = np.maximum(merits[self.children[join]], merits[join])
        capped_at = None if fits.all() else int(self.sizes[by_size[~fits][0]])
        return kept[np.argsort(-merits[kept], kind="stable")], capped_at

    def pairs_of(self, joins: np.ndarray, rows_of_unit: Sequence[np.ndarray]) -> np.ndarray:
        """Return the pairs of rows that these joins propose, in their order, each with its lower row first."""
        groups = dict(enumerate(rows_of_unit))
        found = [np.empty((0, 2), dtype=np.int64)]
        for join in joins.tolist():
            if join < len(rows_of_unit):
                found.append(groups[join][np.transpose(np.triu_indices(self.sizes[join], 1))])
            else:
                one, other = map(groups.pop, self.children[join].tolist())
                found.append(np.c_[one.repeat(len(other)), np.tile(other, len(one))])
                groups[join] = np.r_[one, other]
        return np.sort(np.concatenate(found), axis=1)

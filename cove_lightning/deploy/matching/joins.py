"""The joins that average linkage makes within one table. A join of two groups proposes every pair between them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import squareform

from cove_lightning.core import options
from cove_lightning.core.scoring.scores import Units


def require_few_copies(copies: np.ndarray, rows: np.ndarray) -> None:
    """Refuse a table whose equal rows alone make too many pairs. Each of the `rows` has so many `copies`."""
    if (pairs := int((copies * (copies - 1) // 2).sum())) > options.MAX_PROPOSALS:
        raise ValueError(
            f"Rows with equal embeddings make {pairs:,} pairs, and a matching proposes {options.MAX_PROPOSALS:,} at "
            f"most. The commonest stands {copies.max():,} times, first as usable row {rows[copies.argmax()]}. Keep one "
            "of each set of equal rows, or compare columns that tell them apart."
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
        """Cluster each part of some units, each of which stands for so many equal rows."""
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
        """Return the pairs of rows that some joins propose, in their order, each with its lower row first."""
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

"""Blocked passes over pairs of units, which keep only the high scores and never hold the whole matrix."""

from dataclasses import dataclass

import numpy as np

from cove_lightning.core.scoring.blocks import blocks_of
from cove_lightning.core.scoring.scores import Units


@dataclass(frozen=True)
class Edges:
    """Every pair that scores strictly above `floor`, as its raw score and the positions of its two units."""

    left: np.ndarray
    right: np.ndarray
    scores: np.ndarray
    floor: float

    def __len__(self) -> int:
        return len(self.scores)

    def select(self, keep: np.ndarray) -> "Edges":
        """Return the edges that a mask or an index picks."""
        places = np.flatnonzero(keep) if keep.dtype == bool else keep
        return Edges(self.left.take(places), self.right.take(places), self.scores.take(places), self.floor)

    def drop_genuine(self, of_left: np.ndarray, of_right: np.ndarray) -> "Edges":
        """Return the impostor edges, given the identities of the left and the right units."""
        return self.select(of_left.take(self.left) != of_right.take(self.right))

    def renumber(self, positions: np.ndarray, of_right: np.ndarray | None = None) -> "Edges":
        """Return the edges with each unit i at `positions[i]`. `of_right` gives the right units their own."""
        left, right = (each.astype(np.int32) for each in (positions, positions if of_right is None else of_right))
        return Edges(left.take(self.left), right.take(self.right), self.scores, self.floor)

    def flip(self) -> "Edges":
        """Return the edges with left and right swapped."""
        return Edges(self.right, self.left, self.scores, self.floor)

    def both_ways(self) -> "Edges":
        """Return each edge twice, once in each direction."""
        return concatenate([self, self.flip()], self.floor)

    def above(self, floor: float) -> "Edges":
        """Return the edges with their floor raised to `floor`, if that is higher."""
        if floor <= self.floor:
            return self
        kept = self.select(self.scores > floor)
        return Edges(kept.left, kept.right, kept.scores, floor)

    def keep_top(self, count: int) -> "Edges":
        """Return at most the `count` highest edges, with the floor raised to match. Ties stay or go together."""
        if len(self) <= count:
            return self
        cut = len(self) - count - 1
        return self.above(float(np.partition(self.scores, cut)[cut]))


class Collector:
    """Gathers the edges of a pass, and raises its `floor` whenever it holds well over `budget` of them."""

    def __init__(self, floor: float, budget: int | None) -> None:
        self.floor, self._budget = floor, budget
        nothing = np.empty(0, dtype=np.int32)
        self._parts = [Edges(nothing, nothing, np.empty(0, dtype=np.float32), floor)]
        self._held = 0

    def add(self, part: Edges) -> None:
        """Add all the edges that one block has above the floor."""
        self._parts.append(part)
        self._held += len(part)
        if self._budget is not None and self._held > 1.25 * self._budget:
            kept = self.edges()
            self._parts, self.floor, self._held = [kept], kept.floor, len(kept)

    def edges(self) -> Edges:
        """Return the highest edges that the budget allows, and empty the collector."""
        edges = concatenate(self._parts, self.floor)
        return edges if self._budget is None else edges.keep_top(self._budget)


def scan(
    rows: Units,
    columns: Units | None = None,
    *,
    floor: float = -np.inf,
    budget: int | None = None,
    identities: tuple[np.ndarray, np.ndarray] | None = None,
) -> Edges:
    """Return the pairs above `floor`, raised if more than `budget` pass it. The block size changes nothing.

    Args:
        rows: One side of each pair, or both sides if `columns` is left out.
        columns: The other side.
        floor: A raw score that units really can have, so that comparing with it is exact in their dtype.
        budget: The most edges to return.
        identities: Those of the rows and of the columns, to leave out genuine pairs.
    """
    collector = Collector(floor, budget)
    for block in blocks_of(rows, columns):
        part = Edges(*block.above(collector.floor), collector.floor)
        collector.add(part if identities is None else part.drop_genuine(*identities))
    return collector.edges()


def scan_between(
    units: Units, rows: np.ndarray, columns: np.ndarray, floor: float, budget: int | None, identity: np.ndarray | None
) -> Edges:
    """`scan` two ascending sets of positions in `units`, without scoring any pair of their overlap twice.

    No unit is paired with itself, and a pair within the overlap appears both ways. Edges are by position in `units`.
    """
    shared = np.intersect1d(rows, columns, assume_unique=True)
    only_rows, only_columns = (np.setdiff1d(each, shared, assume_unique=True) for each in (rows, columns))
    parts: list[Edges] = []
    for left, right in ((shared, None), (only_rows, columns), (shared, only_columns)):
        others = left if right is None else right
        owners = None if identity is None else (identity[left], identity[others])
        found = scan(
            units[left], None if right is None else units[right], floor=floor, budget=budget, identities=owners
        )
        floor = found.floor
        parts.append(found.renumber(left, others))
    parts = [part.above(floor) for part in parts]
    return concatenate([*parts, parts[0].flip()], floor)


def unique_positions(*positions: np.ndarray) -> np.ndarray:
    """Return the distinct positions in the arrays, ascending. `np.unique` is many times slower."""
    return np.flatnonzero(np.bincount(np.concatenate(positions)))


def concatenate(parts: list[Edges], floor: float) -> Edges:
    """Join edges that share one floor, and empty the list `parts`."""
    columns = zip(*((part.left, part.right, part.scores) for part in parts), strict=True)
    left, right, scores = (np.concatenate(column) for column in columns)
    parts.clear()  # frees the pieces before the caller makes another copy
    return Edges(left, right, scores, floor)


def highest_scores(units: Units, count: int, guess: float = -np.inf) -> np.ndarray:
    """Return the `count` highest raw scores among pairs of `units`, or all of them, in ascending order.

    Args:
        guess: A raw score that probably lies under them all. It saves time if so, and changes no result.
    """
    parts = [np.empty(0, dtype=np.float32)]
    floor, held = guess, 0
    for block in blocks_of(units):
        parts.append(block.scores_above(floor))
        held += len(parts[-1])
        if held > 2 * count:
            parts = [np.partition(np.concatenate(parts), held - count)[held - count :].copy()]
            floor, held = float(parts[0][0]), count
    if held < count and guess > -np.inf:
        return highest_scores(units, count)
    scores = np.concatenate(parts)
    parts.clear()
    scores.sort()
    return scores[-count:]


def count_by_owner(owners: np.ndarray, scores: np.ndarray, asked: np.ndarray, cutoffs: np.ndarray) -> np.ndarray:
    """Count, for each i, the `scores` that belong to the owner `asked[i]` and are at least `cutoffs[i]`."""
    if scores.dtype == np.float32:  # cosines, which are integers already
        width = 1 << 26
        held = scores.astype(np.int64) + width // 2
        wanted = np.ceil(cutoffs.clip(-width // 2)).astype(np.int64) + width // 2
    else:
        steps, wanted = np.unique(cutoffs, return_inverse=True)
        width = len(steps) + 1
        held = np.searchsorted(steps, scores, side="right")
        wanted = wanted + 1
    # One sorted integer key for each score turns every question into one binary search.
    keys = np.sort(owners.astype(np.int64) * width + held)
    ends = np.bincount(owners, minlength=asked.max(initial=0) + 1).cumsum()
    return ends.take(asked) - np.searchsorted(keys, asked.astype(np.int64) * width + wanted)

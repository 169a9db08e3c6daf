"""Blocked passes over pairs of units, which keep only the high scores and never hold the whole matrix."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cove_lightning.core.scores import Units

BLOCK = 1024


@dataclass(frozen=True)
class Edges:
    """Every pair that scores strictly above `floor`, as the positions of its two units."""

    left: np.ndarray
    right: np.ndarray
    scores: np.ndarray
    floor: float

    def __len__(self) -> int:
        return len(self.scores)

    def where(self, keep: np.ndarray) -> "Edges":
        """The edges that a mask or an index picks."""
        return Edges(self.left[keep], self.right[keep], self.scores[keep], self.floor)

    def renumbered(self, positions: np.ndarray) -> "Edges":
        """The same edges, with each unit at a new position."""
        return Edges(positions[self.left], positions[self.right], self.scores, self.floor)

    def above(self, floor: float) -> "Edges":
        """The same edges with a floor at least this high."""
        if floor <= self.floor:
            return self
        kept = self.where(self.scores > floor)
        return Edges(kept.left, kept.right, kept.scores, floor)

    def at_most(self, count: int) -> "Edges":
        """The same edges with the lowest floor that leaves no more than `count`. Ties stay together."""
        if len(self) <= count:
            return self
        cut = len(self) - count - 1
        return self.above(float(np.partition(self.scores, cut)[cut]))


def score_blocks(rows: Units, columns: Units | None = None) -> Iterator[tuple[np.ndarray, np.ndarray, Tensor]]:
    """Blocks of raw scores, with the positions of their rows and columns.

    Without `columns`, each pair of rows comes once and the rest is -inf. With sides, only unlike ones meet.
    """
    size = BLOCK * (8 if rows.vectors.is_cuda else 1)
    others = rows if columns is None else columns
    triangular = columns is None and rows.is_reference is None
    for down, across in _meetings(rows, others)[: 1 if columns is None else 2]:
        for top in range(0, len(down), size):
            band = _taken(rows, down[top : top + size]).widened()
            for start in range(top if triangular else 0, len(across), size):
                block = band.against(_taken(others, across[start : start + size]))
                if triangular and start == top:
                    block.masked_fill_(torch.ones_like(block, dtype=torch.bool).tril_(), -torch.inf)
                yield down[top : top + size], across[start : start + size], block


def _meetings(rows: Units, columns: Units) -> list[tuple[np.ndarray, np.ndarray]]:
    down, across = np.arange(len(rows), dtype=np.int32), np.arange(len(columns), dtype=np.int32)
    if rows.is_reference is None or columns.is_reference is None:
        return [(down, across)]
    return [(down[rows.is_reference == side], across[columns.is_reference != side]) for side in (False, True)]


def _taken(units: Units, ascending: np.ndarray) -> Units:
    """A slice spares a copy."""
    first, last = int(ascending[0]), int(ascending[-1])
    return units[first : last + 1] if last - first + 1 == len(ascending) else units[ascending]


def edges_above(rows: np.ndarray, columns: np.ndarray, block: Tensor, floor: float) -> Edges:
    """The pairs of one of those blocks that score above a floor."""
    found, scores = _entries_above(block, floor)
    left, right = np.divmod(found.astype(np.int32), block.shape[1])
    return Edges(rows.take(left), columns.take(right), scores, floor)


def _entries_above(block: Tensor, floor: float) -> tuple[np.ndarray, np.ndarray]:
    flat = block.flatten()
    if flat.is_cpu:  # NumPy finds sparse entries several times faster than torch
        values = flat.numpy()
        found = np.flatnonzero(values > floor)
        return found, values[found]
    positions = (flat > floor).nonzero().flatten()
    return positions.cpu().numpy(), flat[positions].cpu().numpy()


def scan(
    rows: Units,
    columns: Units | None = None,
    *,
    floor: float = -np.inf,
    budget: int | None = None,
    identities: tuple[np.ndarray, np.ndarray] | None = None,
) -> Edges:
    """The pairs above `floor`, which rises if more than `budget` pass it. The block size never changes the set.

    Args:
        rows: One side of each pair, or both sides if `columns` is left out.
        columns: The other side.
        floor: A raw score that units really can have, so that comparing with it is exact in their dtype.
        budget: The most edges to return.
        identities: Those of the rows and of the columns, to leave out genuine pairs.
    """
    nothing = np.empty(0, dtype=np.int32)
    parts, held = [Edges(nothing, nothing, np.empty(0, dtype=np.float32), floor)], 0
    for block in score_blocks(rows, columns):
        part = edges_above(*block, floor)
        if identities is not None:
            part = part.where(identities[0][part.left] != identities[1][part.right])
        parts.append(part)
        held += len(part)
        if budget is not None and held > 1.25 * budget:
            parts = [_joined(parts, floor).at_most(budget)]
            floor, held = parts[0].floor, len(parts[0])
    edges = _joined(parts, floor)
    return edges if budget is None else edges.at_most(budget)


def _joined(parts: list[Edges], floor: float) -> Edges:
    columns = zip(*((part.left, part.right, part.scores) for part in parts), strict=True)
    left, right, scores = (np.concatenate(column) for column in columns)
    parts.clear()  # frees the pieces before the caller makes another copy
    return Edges(left, right, scores, floor)


def highest_scores(units: Units, count: int) -> np.ndarray:
    """The `count` highest raw scores among pairs of `units`, or all of them, in ascending order."""
    parts = [np.empty(0, dtype=np.float32)]
    floor, held = -np.inf, 0
    for _, _, block in score_blocks(units):
        parts.append(_entries_above(block, floor)[1])
        held += len(parts[-1])
        if held > 2 * count:
            parts = [np.partition(np.concatenate(parts), held - count)[held - count :].copy()]
            floor, held = float(parts[0][0]), count
    scores = np.concatenate(parts)
    parts.clear()
    scores.sort()
    return scores[-count:]


def count_reaching(owners: np.ndarray, scores: np.ndarray, asked: np.ndarray, bars: np.ndarray) -> np.ndarray:
    """For each i, how many `scores` belong to the owner `asked[i]` and are at least `bars[i]`."""
    steps, step = np.unique(bars, return_inverse=True)
    width = len(steps) + 1
    # One sorted integer key per score turns every question into two binary searches.
    keys = np.sort(owners.astype(np.int64) * width + np.searchsorted(steps, scores, side="right"))
    base = asked.astype(np.int64) * width
    return np.searchsorted(keys, base + width) - np.searchsorted(keys, base + step, side="right")

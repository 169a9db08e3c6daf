"""Scoring many pairs one block at a time. The engine, the verifier and the gallery all use this."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from cove_lightning.core.scoring import screening
from cove_lightning.core.scoring.scores import Units

BLOCK = 1024
CUDA_WIDENING = 2  # a block then takes 16 MB, which a card that is full of a training run can still spare
ROWS, COLUMNS = 0, 1
MOST_WIDENING = 32  # for few rows, wider blocks save Python's overhead
MOST_NARROWING = 8
FOLDS, LEAST_FOLDED = 16, 1 << 14
# Under these sizes, making the codes costs more than they save.
LEAST_SCREENED_SIDE, LEAST_SCREENED_WIDTH = 256, 96


@dataclass
class _Screen:
    """The int8 codes of one pass, by tile. Each time screening fails to help, it skips about twice as many blocks."""

    centre: Tensor
    columns: screening.Codes | None = None
    codes: dict[tuple[int, int], screening.Codes] = field(default_factory=dict)
    blocks_to_skip: int = 0
    next_skip: int = 0

    def codes_of(self, units: Units, place: tuple[int, int]) -> screening.Codes:
        if self.columns is not None and place[0] == COLUMNS:
            return self.columns[place[1] : place[1] + len(units)]
        if place not in self.codes:
            self.codes[place] = screening.Codes.encode(units.vectors, self.centre)
        return self.codes[place]


class Scratch:
    """A buffer that successive blocks reuse, since allocating one takes as long as a narrow product."""

    def __init__(self) -> None:
        self._values: Tensor | None = None

    def scores(self, left: Units, right: Units) -> Tensor:
        """Return `left.score_matrix(right)`, valid until the buffer is used again."""
        return left.score_matrix(right, self._view(len(left), len(right), left.vectors.device))

    def like(self, scores: Tensor) -> Tensor:
        """Return a view of the buffer with the shape and layout of `scores`."""
        if scores.is_contiguous():
            return self._view(scores.shape[0], scores.shape[1], scores.device)
        return self._view(scores.shape[1], scores.shape[0], scores.device).T

    def _view(self, rows: int, columns: int, device: torch.device) -> Tensor:
        if self._values is None or len(self._values) < rows * columns:
            self._values = torch.empty(rows * columns, dtype=torch.float32, device=device)
        return self._values[: rows * columns].view(rows, columns)


@dataclass(frozen=True)
class Block:
    """One tile of a score matrix, at the positions `rows` and `columns`. A `diagonal` tile counts each pair once."""

    rows: np.ndarray
    columns: np.ndarray
    left: Units
    right: Units
    diagonal: bool
    screen: _Screen | None
    places: tuple[tuple[int, int], tuple[int, int]]
    memory: Scratch

    def scores(self) -> Tensor:
        """Return the raw scores, with -inf for pairs that do not count. The next block may overwrite them."""
        scores = self.memory.scores(self.left, self.right)
        if self.diagonal:
            square = scores[:, : len(scores)]
            square.masked_fill_(torch.ones_like(square, dtype=torch.bool).tril_(), -torch.inf)
        return scores

    def screen_pairs(self, floors: np.ndarray | float) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """Return the row, column and raw score of every pair at or above its row's floor, and of a few others.

        Return None where `scores` is faster.
        """
        if (screen := self.screen) is None or np.min(floors) == -np.inf:
            return None
        if screen.blocks_to_skip:
            screen.blocks_to_skip -= 1
            return None
        left, right = map(screen.codes_of, (self.left, self.right), self.places)
        if (found := screening.candidates(left, right, floors)) is None:
            screen.blocks_to_skip, screen.next_skip = screen.next_skip, 2 * screen.next_skip + 1
            return None
        screen.next_skip = 0
        rows, columns = (each[found[0] < found[1]] for each in found) if self.diagonal else found
        return rows, columns, screening.rescore(self.left.vectors, self.right.vectors, rows, columns)

    def scores_above(self, floor: float) -> np.ndarray:
        """Return the raw scores that are strictly above `floor`, which is faster than finding their positions too."""
        if (screened := self.screen_pairs(floor)) is not None:
            return np.asarray(screened[2][screened[2] > floor])
        return _flat_entries_above(self.scores().flatten(), floor)[1]

    def above(self, floor: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the positions and raw scores of the pairs that score strictly above `floor`."""
        if (screened := self.screen_pairs(floor)) is not None:
            rows, columns, scores = (each[screened[2] > floor] for each in screened)
        else:
            rows, columns, scores = entries_above(self.memory.scores(self.left, self.right), floor)
            if self.diagonal:
                upper = np.flatnonzero(rows < columns)
                rows, columns, scores = rows.take(upper), columns.take(upper), scores.take(upper)
        return self.rows.take(rows), self.columns.take(columns), scores


def blocks_of(rows: Units, columns: Units | None = None, codes: screening.Codes | None = None) -> Iterator[Block]:
    """Yield blocks over all pairs of a row and a column, or else of two rows. With sides, probes meet references.

    Args:
        codes: The result of `codes_for(columns)`, kept by a caller that scans those columns often.
    """
    size = BLOCK * (CUDA_WIDENING if rows.vectors.is_cuda else 1)
    others = rows if columns is None else columns
    triangular = columns is None and rows.is_reference is None
    # Half of each diagonal square is wasted, and here those would be most of the work. So take thin, whole bands.
    in_bands = triangular and rows.vectors.is_cpu and len(rows) <= 2 * size
    if in_bands:
        size = -(-size // 4)
    memory = Scratch()
    for down, across in _sides_to_pair(rows, others)[: 1 if columns is None else 2]:
        screen = None
        if codes is not None:
            screen = _Screen(codes.centre, codes)
        elif min(len(down), len(across)) >= LEAST_SCREENED_SIDE and _suits_screening(rows, max(len(down), len(across))):
            screen = _Screen(screening.centre_of(others.vectors))
        # Columns that must first be converted or coded stay few, so that they stay in the processor's cache.
        are_ready = codes is not None or others.vectors.is_floating_point()
        widening = max(1, min(MOST_WIDENING, size // max(len(down), 1))) if are_ready else 1
        wide = len(across) + 1 if in_bands else size * widening
        # A screen has no floor until one block is scored in full. So where blocks are wide, that one is narrow.
        opening = max(size // min(widening, MOST_NARROWING), 1) if screen else wide
        for top in range(0, len(down), size):
            band_rows = down[top : top + size]
            band = _select(rows, band_rows).to_float()
            first = top if triangular else 0
            for start, end in pairwise([first, *range(first + opening, len(across), wide), len(across)]):
                if len(side := across[start:end]):
                    places = (ROWS, top), (ROWS if triangular else COLUMNS, start)
                    diagonal = triangular and start == top
                    yield Block(band_rows, side, band, _select(others, side), diagonal, screen, places, memory)
            if screen:
                screen.codes.pop((ROWS, top), None)


def codes_for(units: Units) -> screening.Codes | None:
    """Return the int8 codes of units without sides, or None if screening them would not help."""
    return screening.Codes.encode(units.vectors) if _suits_screening(units, len(units)) else None


def _suits_screening(units: Units, count: int) -> bool:
    plain = units.vectors.is_cpu and units.score.is_cosine
    return count > 2 * BLOCK and plain and units.vectors.shape[1] >= LEAST_SCREENED_WIDTH and screening.is_worthwhile()


def _sides_to_pair(rows: Units, columns: Units) -> list[tuple[np.ndarray, np.ndarray]]:
    down, across = np.arange(len(rows), dtype=np.int32), np.arange(len(columns), dtype=np.int32)
    if rows.is_reference is None or columns.is_reference is None:
        return [(down, across)]
    return [(down[rows.is_reference == side], across[columns.is_reference != side]) for side in (False, True)]


def _select(units: Units, ascending: np.ndarray) -> Units:
    """Return the units at ascending positions, without a copy if the positions are consecutive."""
    first, last = int(ascending[0]), int(ascending[-1])
    return units[first : last + 1] if last - first + 1 == len(ascending) else units[ascending]


def entries_above(scores: Tensor, floor: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row, column and value of each score strictly above `floor`. Only those leave the device."""
    found, values = _flat_entries_above(scores.flatten(), floor)
    rows, columns = np.divmod(found.astype(np.int32), scores.shape[1])
    return rows, columns, values


def _flat_entries_above(flat: Tensor, floor: float) -> tuple[np.ndarray, np.ndarray]:
    if not flat.is_cpu:
        positions = (flat > floor).nonzero().flatten()
        return positions.cpu().numpy(), flat[positions].cpu().numpy()
    # NumPy finds sparse entries several times faster than torch, but on one thread. So torch first folds the block.
    values, size = flat.numpy(), len(flat) // FOLDS
    if size >= LEAST_FOLDED and not len(flat) % FOLDS:
        passing = flat.view(FOLDS, size).amax(dim=0).numpy() > floor
        if np.count_nonzero(passing) < size // FOLDS:
            places = (np.arange(0, len(flat), size)[:, None] + np.flatnonzero(passing)).ravel()
            found = places[values.take(places) > floor]
            return found, values.take(found)
    found = np.flatnonzero(values > floor)
    return found, values.take(found)


def count_chosen(chosen: Tensor) -> int:
    """Count the true entries of a mask."""
    return int(np.count_nonzero(chosen.numpy()) if chosen.is_cpu else chosen.count_nonzero())


def entries_chosen(scores: Tensor, chosen: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row, column and value of each score that a mask picks. Only those leave the device."""
    found = torch.from_numpy(np.flatnonzero(chosen.numpy())) if chosen.is_cpu else chosen.flatten().nonzero().flatten()
    rows, columns = np.divmod(found.cpu().numpy(), scores.shape[1])
    return rows, columns, scores.take(found).cpu().numpy()


def count_above(
    scores: Tensor, cutoffs: np.ndarray, *, or_equal: bool = False, out: Tensor | None = None
) -> np.ndarray:
    """Count each row's scores above that row's cutoff. This overwrites `out` or, without it, `scores`."""
    # Comparing into floats is several times faster than into booleans, which must be widened to be summed.
    compare = torch.ge if or_equal else torch.gt
    passing = compare(scores, torch.from_numpy(cutoffs).to(scores)[:, None], out=scores if out is None else out)
    return passing.sum(dim=1).cpu().numpy().astype(np.int32)

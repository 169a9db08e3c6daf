"""The one blocked product, which the engine, the verifier and the gallery share."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from cove_lightning.core.scoring import screening
from cove_lightning.core.scoring.scores import Units

BLOCK = 1024
ROWS, COLUMNS = 0, 1
MOST_WIDENING = 32  # for few rows, wider blocks spare Python's overhead
# Under these, making the codes costs more than they save.
LEAST_SCREENED_SIDE, LEAST_SCREENED_WIDTH = 256, 96


@dataclass
class _Screen:
    """The codes of a pass, by the first position of each tile. Where the bound is too loose, it rests ever longer."""

    centre: Tensor
    columns: screening.Codes | None = None
    codes: dict[tuple[int, int], screening.Codes] = field(default_factory=dict)
    resting: int = 0
    next_rest: int = 0

    def codes_of(self, units: Units, place: tuple[int, int]) -> screening.Codes:
        if self.columns is not None and place[0] == COLUMNS:
            return self.columns[place[1] : place[1] + len(units)]
        if place not in self.codes:
            self.codes[place] = screening.Codes.of(units.vectors, self.centre)
        return self.codes[place]


@dataclass(frozen=True)
class Block:
    """Some units against others, at the positions `rows` and `columns`. On the diagonal, each pair counts once."""

    rows: np.ndarray
    columns: np.ndarray
    left: Units
    right: Units
    diagonal: bool
    screen: _Screen | None
    places: tuple[tuple[int, int], tuple[int, int]]

    def scores(self) -> Tensor:
        """All its raw scores, with -inf for what does not count."""
        scores = self.left.against(self.right)
        if self.diagonal:
            scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).tril_(), -torch.inf)
        return scores

    def screened(self, floors: np.ndarray | float) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """The row, column and raw score of every pair that reaches its row's floor, and of a few that do not.

        It is None where `scores` is the faster way.
        """
        if (screen := self.screen) is None or np.min(floors) == -np.inf:
            return None
        if screen.resting:
            screen.resting -= 1
            return None
        left, right = map(screen.codes_of, (self.left, self.right), self.places)
        if (found := screening.candidates(left, right, floors)) is None:
            screen.resting, screen.next_rest = screen.next_rest, 2 * screen.next_rest + 1
            return None
        screen.next_rest = 0
        rows, columns = (each[found[0] < found[1]] for each in found) if self.diagonal else found
        return rows, columns, screening.rescored(self.left.vectors, self.right.vectors, rows, columns)

    def above(self, floor: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The positions and raw scores of the pairs that score strictly above a floor."""
        if (screened := self.screened(floor)) is not None:
            rows, columns, scores = (each[screened[2] > floor] for each in screened)
        else:
            found, scores = _entries_above(self.scores().flatten(), floor)
            rows, columns = np.divmod(found.astype(np.int32), len(self.columns))
        return self.rows.take(rows), self.columns.take(columns), scores


def blocks_of(rows: Units, columns: Units | None = None, codes: screening.Codes | None = None) -> Iterator[Block]:
    """Every pair of a row and a column or, without `columns`, of two rows. With sides, only unlike ones meet.

    Args:
        codes: From `codes_for(columns)`, kept by a caller that scans those columns often.
    """
    size = BLOCK * (8 if rows.vectors.is_cuda else 1)
    others = rows if columns is None else columns
    triangular = columns is None and rows.is_reference is None
    for down, across in _meetings(rows, others)[: 1 if columns is None else 2]:
        screen, wide = None, size
        if codes is not None:
            screen, wide = _Screen(codes.centre, codes), size * max(1, min(MOST_WIDENING, size // max(len(down), 1)))
        elif min(len(down), len(across)) >= LEAST_SCREENED_SIDE and _suits_screening(rows, max(len(down), len(across))):
            screen = _Screen(screening.centre_of(others.vectors))
        for top in range(0, len(down), size):
            band, first = _taken(rows, down[top : top + size]).widened(), top if triangular else 0
            # The first block is never wide, since a search has no floor until it has scored one in full.
            for start, end in pairwise([first, *range(first + size, len(across), wide), len(across)]):
                if len(side := across[start:end]):
                    places = (ROWS, top), (ROWS if triangular else COLUMNS, start)
                    diagonal = triangular and start == top
                    yield Block(down[top : top + size], side, band, _taken(others, side), diagonal, screen, places)
            if screen:
                screen.codes.pop((ROWS, top), None)


def codes_for(units: Units) -> screening.Codes | None:
    """The codes of units without sides, if screening them would help."""
    return screening.Codes.of(units.vectors) if _suits_screening(units, len(units)) else None


def _suits_screening(units: Units, count: int) -> bool:
    plain = units.vectors.is_cpu and units.score.is_cosine
    return count > 2 * BLOCK and plain and units.vectors.shape[1] >= LEAST_SCREENED_WIDTH and screening.is_worthwhile()


def _meetings(rows: Units, columns: Units) -> list[tuple[np.ndarray, np.ndarray]]:
    down, across = np.arange(len(rows), dtype=np.int32), np.arange(len(columns), dtype=np.int32)
    if rows.is_reference is None or columns.is_reference is None:
        return [(down, across)]
    return [(down[rows.is_reference == side], across[columns.is_reference != side]) for side in (False, True)]


def _taken(units: Units, ascending: np.ndarray) -> Units:
    """A slice spares a copy."""
    first, last = int(ascending[0]), int(ascending[-1])
    return units[first : last + 1] if last - first + 1 == len(ascending) else units[ascending]


def _entries_above(flat: Tensor, floor: float) -> tuple[np.ndarray, np.ndarray]:
    if flat.is_cpu:  # NumPy finds sparse entries several times faster than torch
        values = flat.numpy()
        found = np.flatnonzero(values > floor)
        return found, values[found]
    positions = (flat > floor).nonzero().flatten()
    return positions.cpu().numpy(), flat[positions].cpu().numpy()

"""The nearest rows of every row, in both directions from one pass over the pairs."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from cove_lightning.core.scoring.blocks import Block, blocks_of
from cove_lightning.core.scoring.nearest import Nearest
from cove_lightning.core.scoring.scores import Units


def neighbours(
    left: Units, right: Units | None, count: int, visit: Callable[[Block, Tensor], None]
) -> tuple[Nearest, Nearest]:
    """Each left unit's `count` nearest right ones, and each right unit's two nearest left ones, all by position.

    Ties go to the lower position.

    Args:
        right: If it is None, the left units are searched among themselves, and both results are the same.
        visit: Is shown each block with its scores.
    """
    forward = Nearest.nobody(len(left), count)
    backward = forward if right is None else Nearest.nobody(len(right), 2)
    for block in blocks_of(left, right):
        scores = block.scores()
        # In this order each unit meets the others by ascending position, so a later tie never displaces one.
        _take_in(backward, block.columns, block.rows, scores, axis=0)
        _take_in(forward, block.rows, block.columns, scores, axis=1)
        visit(block, scores)
    return forward, backward


def _take_in(found: Nearest, own: np.ndarray, others: np.ndarray, block: Tensor, axis: int) -> None:
    """Count the scores of a block that beat what is `found`. The `others` lie along `axis`."""
    active = np.flatnonzero(block.amax(dim=axis).cpu().numpy() > found.scores[own, -1])
    taken = block.index_select(1 - axis, torch.as_tensor(active, device=block.device))
    scores, units = taken.movedim(axis, 1).contiguous().cpu().numpy(), own[active]
    # Few units gain more than one neighbour from a block, so each round takes the best that is left of each.
    places = scores.argmax(axis=1)
    while len(units):
        rows = np.arange(len(units))
        _insert(found, units, others[places], scores[rows, places])
        scores[rows, places] = -np.inf
        places = scores.argmax(axis=1)
        gaining = scores[rows, places] > found.scores[units, -1]
        scores, units, places = scores[gaining], units[gaining], places[gaining]


def _insert(found: Nearest, units: np.ndarray, others: np.ndarray, scores: np.ndarray) -> None:
    """Put one new neighbour in the place of the last of each of some units, after any that it ties with."""
    found.owners[units, -1], found.scores[units, -1] = others, scores
    order = np.argsort(-found.scores[units], axis=1, kind="stable")
    for column in (found.owners, found.scores):
        column[units] = column[units[:, None], order]

"""Nearest neighbours, found block by block: each probe's best identities, and each row's closest rows."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cove_lightning.core.scoring.blocks import Block, blocks_of, count_chosen, entries_chosen
from cove_lightning.core.scoring.scores import Units
from cove_lightning.core.scoring.screening import Codes

NOBODY = np.iinfo(np.uint64).max
# Up to this many scores of a block for each probe, sorting them costs less than taking each identity's best first.
FEW_SCORES = 8


class References(NamedTuple):
    """Enrolled samples, the key of each one's identity, and their screening codes if those are kept."""

    units: Units
    owners: np.ndarray
    codes: Codes | None = None


@dataclass(frozen=True)
class Nearest:
    """The keys and raw scores of each probe's best identities. Ties go to the lower key, and gaps are `NOBODY`."""

    owners: np.ndarray
    scores: np.ndarray

    @classmethod
    def empty(cls, probes: int, count: int = 1) -> "Nearest":
        """Return the state before any reference is scored."""
        return cls(np.full((probes, count), NOBODY, dtype=np.uint64), np.full((probes, count), -np.inf))

    def __getitem__(self, probes: np.ndarray) -> "Nearest":
        return Nearest(self.owners[probes], self.scores[probes])

    def update(self, probes: np.ndarray, owners: np.ndarray, scores: np.ndarray) -> None:
        """Merge in new scores, each of one probe against one sample of the identity in `owners`."""
        touched, count = np.unique(probes), self.owners.shape[1]
        probes = np.concatenate([touched.repeat(count), probes])
        owners = np.concatenate([self.owners[touched].ravel(), owners])
        scores = np.concatenate([self.scores[touched].ravel(), scores])
        order = np.lexsort((-scores, owners, probes))
        is_repeat = (np.diff(probes[order]) == 0) & (np.diff(owners[order]) == 0)
        order = order[np.concatenate([[True], ~is_repeat])]
        order = order[np.lexsort((owners[order], -scores[order], probes[order]))]
        place = np.arange(len(order)) - np.searchsorted(probes[order], probes[order])
        order, place = order[place < count], place[place < count]
        self.owners[probes[order], place], self.scores[probes[order], place] = owners[order], scores[order]


def update_nearest(
    probes: Units,
    parts: Iterable[References],
    found: Nearest,
    *,
    ranked: int | None = None,
    own: np.ndarray | None = None,
    advance: Callable[[int], None] = lambda count: None,
) -> Nearest:
    """Score the probes against `parts`, and update `found` in place. An identity's score is its samples' best.

    Args:
        ranked: How many of the places in `found` must be right, by default all. A later place is right only where it
            ties with the last of these, which shows a tie at no further cost.
        own: For each probe, the identity to leave out.
        advance: Called with the number of references in each finished part.
    """
    places = found.owners.shape[1]
    ranked = ranked or places
    for references, owners, codes in parts:
        for block in blocks_of(probes, references, codes):
            floors = found.scores[block.rows, ranked - 1]
            excluded = None if own is None else own[block.rows]
            if (screened := block.screen_pairs(floors)) is None:
                rows, keys, scores = _candidates(block, owners, floors, excluded, ranked, places)
            else:
                rows, columns, scores = screened
                keys = owners[block.columns[columns]]
            kept = scores >= floors[rows]
            if excluded is not None:
                kept &= excluded[rows] != keys
            if kept.any():
                found.update(block.rows[rows[kept]], keys[kept], scores[kept])
        advance(len(references))
    return found


def _candidates(
    block: Block, owners: np.ndarray, floors: np.ndarray, excluded: np.ndarray | None, ranked: int, most_tied: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row, key and score of each pair that could be among its row's `ranked` best, and of a few others.

    Only what is returned leaves the device.
    """
    scores, owners = block.scores(), owners.take(block.columns)
    highest = scores.amax(dim=1).cpu().numpy()
    active = np.flatnonzero(highest >= floors)
    if not len(active):
        return active, owners[:0], highest[:0]
    if len(active) < len(scores):
        scores = scores.index_select(0, torch.as_tensor(active, device=scores.device))
    cutoffs = highest if ranked == 1 and excluded is None else floors
    chosen = scores >= torch.from_numpy(cutoffs[active, None]).to(scores)
    if count_chosen(chosen) > FEW_SCORES * len(floors):
        owners, scores = _best_of_each_identity(scores, owners)
        if excluded is not None:
            scores.masked_fill_(torch.as_tensor(excluded[active, None] == owners, device=scores.device), -torch.inf)
        chosen = _highest_in_rows(scores, ranked, most_tied)
    rows, columns, values = entries_chosen(scores, chosen)
    return active[rows], owners[columns], values


def _best_of_each_identity(scores: Tensor, owners: np.ndarray) -> tuple[np.ndarray, Tensor]:
    """Return the columns' distinct owners, ascending, and each row's best score against each owner."""
    keys, identity = np.unique(owners, return_inverse=True)
    places = torch.as_tensor(identity, device=scores.device).expand(len(scores), -1)
    return keys, scores.new_full((len(scores), len(keys)), -torch.inf).scatter_reduce_(1, places, scores, "amax")


def _highest_in_rows(scores: Tensor, count: int, most_tied: int) -> Tensor:
    """Return a mask of each row's `count` highest scores, and of at least `most_tied` that tie with the last."""
    least = scores.amax(dim=1, keepdim=True) if count == 1 else scores.topk(min(count, scores.shape[1])).values[:, -1:]
    chosen = scores >= least
    if count_chosen(chosen) > 2 * most_tied * len(scores):
        tied = scores == least
        chosen &= ~tied | (tied.cumsum(dim=1, dtype=torch.int32) <= most_tied)
    return chosen


def find_neighbours(
    left: Units, right: Units | None, count: int, visit: Callable[[Block, Tensor], None]
) -> tuple[Nearest, Nearest]:
    """Return each left unit's `count` nearest right units, and each right unit's two nearest left units.

    Neighbours are positions, and ties go to the lower position.

    Args:
        right: If it is None, the left units are searched among themselves, and both results are the same.
        visit: Called with each block and its scores.
    """
    forward = Nearest.empty(len(left), count)
    backward = forward if right is None else Nearest.empty(len(right), 2)
    for block in blocks_of(left, right):
        scores = block.scores()
        # In this order each unit meets the others by ascending position, so a later tie never displaces one.
        _update_from_block(backward, block.columns, block.rows, scores, axis=0)
        _update_from_block(forward, block.rows, block.columns, scores, axis=1)
        visit(block, scores)
    return forward, backward


def _update_from_block(found: Nearest, own: np.ndarray, others: np.ndarray, block: Tensor, axis: int) -> None:
    """Merge in a block's scores that beat those in `found`. The `others` lie along `axis`."""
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
    """Replace each unit's last neighbour with a new one, and sort it in after any that it ties with."""
    found.owners[units, -1], found.scores[units, -1] = others, scores
    order = np.argsort(-found.scores[units], axis=1, kind="stable")
    for column in (found.owners, found.scores):
        column[units] = column[units[:, None], order]

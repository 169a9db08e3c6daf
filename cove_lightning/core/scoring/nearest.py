"""Each probe's best identities among some references, found block by block."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from cove_lightning.core.scoring.blocks import Block, blocks_of
from cove_lightning.core.scoring.scores import Units
from cove_lightning.core.scoring.screening import Codes

NOBODY = np.iinfo(np.uint64).max


class References(NamedTuple):
    """Some enrolled samples, each one's identity's key, and perhaps their kept codes."""

    units: Units
    owners: np.ndarray
    codes: Codes | None = None


@dataclass(frozen=True)
class Nearest:
    """For each probe, its best identities' keys and raw scores. Ties go to the lower key, and gaps are `NOBODY`."""

    owners: np.ndarray
    scores: np.ndarray

    @classmethod
    def nobody(cls, probes: int, count: int = 1) -> "Nearest":
        """What is known before any reference is seen."""
        return cls(np.full((probes, count), NOBODY, dtype=np.uint64), np.full((probes, count), -np.inf))

    def __getitem__(self, probes: np.ndarray) -> "Nearest":
        return Nearest(self.owners[probes], self.scores[probes])

    def take_in(self, probes: np.ndarray, owners: np.ndarray, scores: np.ndarray) -> None:
        """Count some further scores, each of a probe against one identity's sample."""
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


def nearest(
    probes: Units,
    parts: Iterable[References],
    found: Nearest,
    *,
    ranked: int | None = None,
    own: np.ndarray | None = None,
    advance: Callable[[int], None] = lambda count: None,
) -> Nearest:
    """Add some references to what is `found`, in place. A score against an identity is the best against its samples.

    Args:
        ranked: How many of the places in `found` must be right, by default all. A later place is right only where it
            ties with the last of these, which shows a tie at no further cost.
        own: For each probe, the identity to leave out.
        advance: Counts the references that are done.
    """
    places = found.owners.shape[1]
    ranked = ranked or places
    for references, owners, codes in parts:
        for block in blocks_of(probes, references, codes):
            floors = found.scores[block.rows, ranked - 1]
            barred = None if own is None else own[block.rows]
            if (screened := block.screened(floors)) is None:
                rows, keys, scores = _best_in(block, owners[block.columns], floors, barred, ranked, places)
            else:
                rows, columns, scores = screened
                keys = owners[block.columns[columns]]
            kept = scores >= floors[rows]
            if barred is not None:
                kept &= barred[rows] != keys
            if kept.any():
                found.take_in(block.rows[rows[kept]], keys[kept], scores[kept])
        advance(len(references))
    return found


def _best_in(
    block: Block, owners: np.ndarray, floors: np.ndarray, barred: np.ndarray | None, ranked: int, most_tied: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, key and score of each row's `ranked` best identities in a block, and of a few that tie with the last.

    A row that reaches its floor nowhere is passed over. Only what is returned leaves the device.
    """
    everything, device = block.scores(), block.left.vectors.device
    active = np.flatnonzero(everything.amax(dim=1).cpu().numpy() >= floors)
    scores = everything.index_select(0, torch.as_tensor(active, device=device))
    keys, identity = np.unique(owners, return_inverse=True)
    places = torch.as_tensor(identity, device=device).expand(len(active), -1)
    scores = scores.new_full((len(active), len(keys)), -torch.inf).scatter_reduce_(1, places, scores, "amax")
    if barred is not None:
        scores.masked_fill_(torch.as_tensor(barred[active, None] == keys, device=device), -torch.inf)
    least = scores.amax(dim=1, keepdim=True) if ranked == 1 else scores.topk(min(ranked, len(keys))).values[:, -1:]
    chosen = scores >= least
    if int(chosen.count_nonzero()) > 2 * most_tied * len(active):
        # Keys ascend along a row, and ties go to the lower key.
        tied = scores == least
        chosen &= ~tied | (tied.cumsum(dim=1, dtype=torch.int32) <= most_tied)
    rows, columns = chosen.nonzero(as_tuple=True)
    return active[rows.cpu().numpy()], keys[columns.cpu().numpy()], scores[rows, columns].cpu().numpy()

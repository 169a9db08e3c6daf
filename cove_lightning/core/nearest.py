"""Each probe's best identities among some references, found block by block."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cove_lightning.core.blocks import Block, blocks_of
from cove_lightning.core.scores import Units
from cove_lightning.core.screening import Codes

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
        probes = np.r_[touched.repeat(count), probes]
        owners, scores = np.r_[self.owners[touched].ravel(), owners], np.r_[self.scores[touched].ravel(), scores]
        order = np.lexsort((-scores, owners, probes))
        order = order[np.r_[True, (np.diff(probes[order]) != 0) | (np.diff(owners[order]) != 0)]]
        order = order[np.lexsort((owners[order], -scores[order], probes[order]))]
        place = np.arange(len(order)) - np.searchsorted(probes[order], probes[order])
        order, place = order[place < count], place[place < count]
        self.owners[probes[order], place], self.scores[probes[order], place] = owners[order], scores[order]


def nearest(
    probes: Units,
    parts: Iterable[References],
    found: Nearest,
    *,
    most_each: int = 1,
    own: np.ndarray | None = None,
    advance: Callable[[int], None] = lambda count: None,
) -> Nearest:
    """Add some references to what is `found`, in place. A score against an identity is the best against its samples.

    Args:
        most_each: The most references that one identity has.
        own: For each probe, the identity to leave out.
        advance: Counts the references that are done.
    """
    # So many references hold at least as many identities as are wanted.
    enough = (found.owners.shape[1] - 1) * most_each + 1
    for references, owners, codes in parts:
        for block in blocks_of(probes, references, codes):
            floors = found.scores[block.rows, -1]
            barred = None if own is None else (own[block.rows], owners[block.columns])
            rows, columns, scores = block.screened(floors) or _best_in(block, floors, enough, barred)
            kept = scores >= floors[rows]
            if barred is not None:
                kept &= barred[0][rows] != barred[1][columns]
            if kept.any():
                found.take_in(block.rows[rows[kept]], owners[block.columns[columns[kept]]], scores[kept])
        advance(len(references))
    return found


def _best_in(
    block: Block, floors: np.ndarray, count: int, barred: tuple[np.ndarray, np.ndarray] | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's `count` highest scores, with their ties, unless none of them reaches its floor."""
    everything = block.scores()
    active = np.flatnonzero(everything.amax(dim=1).cpu().numpy() >= floors)
    scores = everything[active].cpu().numpy()
    if barred is not None:
        scores[barred[0][active, None] == barred[1]] = -np.inf
    cut = max(scores.shape[1] - count, 0)
    least = scores.max(axis=1) if count == 1 else np.partition(scores, cut, axis=1)[:, cut]
    rows, columns = np.nonzero(scores >= least[:, None])
    return active[rows], columns, scores[rows, columns]

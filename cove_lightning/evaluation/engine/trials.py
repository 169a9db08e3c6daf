"""What genuine and impostor trials have in common."""

from dataclasses import dataclass

import numpy as np

from cove_lightning.core.pairs import Edges
from cove_lightning.core.population import Population

MOST_SAMPLES_EACH = 256
MOST_UNITS = 1 << 17
NOTHING = np.empty(0, dtype=np.int64)


@dataclass(frozen=True)
class Accepted:
    """The trials that a rule accepts in a draw: the first `end`, less those at the sorted positions `rejected`."""

    end: int
    rejected: np.ndarray

    def mask(self) -> np.ndarray:
        """Which of the first `end` trials are accepted."""
        mask = np.ones(self.end, dtype=bool)
        mask[self.rejected] = False
        return mask


class Trials:
    """Pairs among some units, from the highest score down.

    Attributes:
        members, kept: The identities that the units belong to, and how many units each has here.
        sampled: Whether any sample of the identities that could take part is left out.
    """

    def __init__(self, population: Population, units: np.ndarray, eligible: np.ndarray, edges: Edges) -> None:
        """`edges` are positions in `units`, which are a uniform choice among the `eligible` identities' samples."""
        self.population, self.units, self.floor = population, units, edges.floor
        self.members, self.kept = np.unique(population.identity[units], return_counts=True)
        self.sampled = bool(len(units) < population.counts[eligible].sum())
        self._left_out = 1 - len(self.members) / max(len(eligible), 1) * self.kept / population.counts[self.members]

        # Ties are ordered by their units, so that sums of weights come out the same for any block size.
        order = np.argsort(-edges.scores)
        self.scores = edges.scores[order].astype(np.float64)
        self._ascending = -self.scores
        run = np.cumsum(np.diff(self.scores, prepend=self.scores[:1]) != 0)
        low, high = np.minimum(edges.left, edges.right)[order], np.maximum(edges.left, edges.right)[order]
        bits = len(units).bit_length()
        keys = np.sort((run << bits | low) << bits | high)
        mask = (1 << bits) - 1
        self.probes, self.references = first, second = units[keys >> bits & mask], units[keys & mask]
        if population.is_reference is not None:
            self.probes, self.references = np.where(population.is_reference[first], (second, first), (first, second))
        self.probe_identity = population.identity[self.probes].astype(np.intp)
        self.reference_identity = population.identity[self.references].astype(np.intp)

    def __len__(self) -> int:
        return len(self.scores)

    def count_above(self, threshold: float) -> int:
        """How many trials score strictly above a threshold, which must not be under the floor."""
        return int(np.searchsorted(self._ascending, -threshold))

    def open_between(self, start: int, end: int, tried: np.ndarray) -> np.ndarray:
        """Which trials of a range have both identities among those tried in a draw."""
        return tried.take(self.probe_identity[start:end]) & tried.take(self.reference_identity[start:end])

    def sampling_error(self, influence: np.ndarray) -> float:
        """The standard error that leaving samples out gives a mean over identities, from each member's term."""
        if not self.sampled or len(influence) < 2:
            return 0.0
        return float(np.sqrt(np.sum((influence - influence.mean()) ** 2 * self._left_out)) / len(influence))

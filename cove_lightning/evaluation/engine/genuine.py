"""The genuine trials of an evaluation, and each identity's share of them that is accepted."""

from bisect import bisect_left
from functools import cached_property

import numpy as np
import torch

from cove_lightning.core.pairs import Edges
from cove_lightning.core.scores import Units
from cove_lightning.evaluation.engine import trials
from cove_lightning.evaluation.engine.trials import Accepted, Trials
from cove_lightning.evaluation.protocol import Protocol

MOST_PAIRS = 1 << 21
UNITS_AT_ONCE = 2048
# One binary search takes about as long as counting this many trials.
SEARCH_COST = 32


class GenuineTrials(Trials):
    """Chosen from the data and the seed alone, so that a TAR never depends on what else is asked for."""

    def __init__(self, protocol: Protocol) -> None:
        population = protocol.population
        eligible = protocol.tried[population.counts[protocol.tried] > 1]
        identities = eligible[: trials.MOST_UNITS // 2]
        units = np.sort(population.spread_over(identities, _cap(population.counts[identities]), trials.MOST_UNITS))
        super().__init__(population, units, eligible, _pairs_within(protocol.units, units, population.identity[units]))

        self.pair_counts = self.kept * (self.kept - 1) // 2
        self._member = np.searchsorted(self.members, self.probe_identity)
        # With trials keyed by member and then position, one search per member counts those above any threshold.
        self._keys = np.sort(self._member * len(self) + np.arange(len(self)))
        self._bases = np.arange(len(self.members)) * len(self)
        self._starts = np.cumsum(self.pair_counts) - self.pair_counts

    @cached_property
    def weights(self) -> np.ndarray:
        """Each trial's share of its identity."""
        return 1 / self.pair_counts[self._member]

    def rates(self, accepted: Accepted) -> np.ndarray:
        """Each member's TAR."""
        if accepted.end < SEARCH_COST * len(self.members):
            counts = np.bincount(self._member[: accepted.end], minlength=len(self.members))
        else:
            counts = np.searchsorted(self._keys, self._bases + accepted.end) - self._starts
        return (counts - np.bincount(self._member[accepted.rejected], minlength=len(counts))) / self.pair_counts


def _cap(counts: np.ndarray) -> int:
    """The most samples of one identity with which the trials fit their budgets."""

    def too_many(cap: int) -> bool:
        kept = np.minimum(counts, cap)
        return bool(kept.sum() > trials.MOST_UNITS or (kept * (kept - 1) // 2).sum() > MOST_PAIRS)

    return 2 + bisect_left(range(3, trials.MOST_SAMPLES_EACH + 1), True, key=too_many)


def _pairs_within(everyone: Units, units: np.ndarray, identity: np.ndarray) -> Edges:
    """Every pair within each run of one identity. Identities of one size share batched products."""
    _, starts, sizes = np.unique(identity, return_index=True, return_counts=True)
    left, right, scores = [], [], []
    for size in np.unique(sizes):
        first, second = np.triu_indices(size, 1)
        runs = starts[sizes == size][:, None] + np.arange(size)
        for chunk in np.array_split(runs, -(-runs.size // UNITS_AT_ONCE)):
            together = everyone[units[chunk]].widened()
            matrices = together.against(together).cpu()
            scores.append(matrices[:, torch.from_numpy(first), torch.from_numpy(second)].flatten().numpy())
            left.append(chunk[:, first].ravel())
            right.append(chunk[:, second].ravel())
    return Edges(np.concatenate(left), np.concatenate(right), np.concatenate(scores), -np.inf)

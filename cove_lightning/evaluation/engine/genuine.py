"""The genuine trials of a cell, and each identity's share of them that is accepted."""

from functools import cached_property

import numpy as np

from cove_lightning.core import genuine
from cove_lightning.evaluation.cells import Cell
from cove_lightning.evaluation.engine import trials
from cove_lightning.evaluation.engine.trials import Accepted, Trials

# One binary search takes about as long as counting this many trials.
SEARCH_COST = 32


class GenuineTrials(Trials):
    """Chosen from the data and the seed alone, so that a TAR never depends on what else is asked for."""

    def __init__(self, cell: Cell) -> None:
        population = cell.population
        eligible = genuine.having_trials(population, cell.tried)
        units = genuine.sampled_units(population, eligible, trials.MOST_SAMPLES_EACH, trials.MOST_UNITS)
        edges = genuine.trials_among(population, cell.units, units)
        # Sampling can leave an identity only pairs of one session.
        paired = np.isin(population.identity[units], population.identity[units[edges.left]])
        position = paired.cumsum() - 1
        super().__init__(population, units[paired], eligible, edges.renumbered(position))

        self._member = np.searchsorted(self.members, self.probe_identity)
        self.pair_counts = np.bincount(self._member, minlength=len(self.members))
        # With trials keyed by member and then position, one search per member counts those above any threshold.
        self._keys = np.sort(self._member * len(self) + np.arange(len(self)))
        self._bases = np.arange(len(self.members)) * len(self)
        self._starts = np.cumsum(self.pair_counts) - self.pair_counts

    @cached_property
    def weights(self) -> np.ndarray:
        """Each trial's share of its identity."""
        return 1 / self.pair_counts[self._member]

    @cached_property
    def cumulative_tar(self) -> np.ndarray:
        """Entry i is the TAR when the first i trials are accepted."""
        return np.r_[0, np.cumsum(self.weights)] / max(len(self.members), 1)

    def rates(self, accepted: Accepted) -> np.ndarray:
        """Each member's TAR."""
        if accepted.end < SEARCH_COST * len(self.members):
            counts = np.bincount(self._member[: accepted.end], minlength=len(self.members))
        else:
            counts = np.searchsorted(self._keys, self._bases + accepted.end) - self._starts
        if len(accepted.rejected):
            counts -= np.bincount(self._member[accepted.rejected], minlength=len(counts))
        return counts / self.pair_counts

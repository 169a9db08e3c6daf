"""The counts from which a rule decides. The verifier computes them directly, and the engine from its graph."""

from typing import Protocol

import numpy as np

from cove_lightning.core.budgets import Shape


class Calibration(Protocol):
    """One calibration set. All scores are raw, as `Score` defines that."""

    @property
    def shape(self) -> Shape:
        """The size of the set."""

    def kth(self, order: int) -> float:
        """Return the `order`-th highest score among the calibration pairs."""

    def kth_disjoint(self, order: int) -> float:
        """Return the `order`-th highest score among random calibration pairs that share no sample."""


class Experiment(Calibration, Protocol):
    """A calibration set in an evaluation, which also knows the labels of the trials."""

    def bootstrap(self, far: float) -> float:
        """Return the 95th percentile of the `quantile` threshold over resamples of the identities."""

    def oracle(self, far: float) -> float:
        """Return the lowest threshold whose FAR over all the impostor trials is within COVE's level."""


class TrialCounts(Protocol):
    """Counts for a batch of trials against one calibration set.

    A trial's *hub load* is the number of scores between its two samples and the calibration samples that are at least
    its own score. The argument `trials` holds positions in the batch, of trials that score above `floor`.
    """

    def between(self, floor: float, ceiling: float) -> np.ndarray:
        """Return the positions of the trials that score above `floor` and at most `ceiling`."""

    def count_pairs_at_least(self, trials: np.ndarray) -> np.ndarray:
        """Count the calibration pairs that score at least as high as each trial."""

    def max_hub_load(self, floor: float) -> int:
        """Return a cheap upper bound on the hub load of any trial above `floor`."""

    def load_bounds(self, trials: np.ndarray, floor: float, room: np.ndarray) -> np.ndarray | int:
        """Return an upper bound on each trial's hub load. A bound within the trial's `room` is tight enough."""

    def hub_loads(self, trials: np.ndarray, floor: float) -> np.ndarray:
        """Return each trial's hub load."""

    def loads_above(self, trials: np.ndarray, floor: float) -> np.ndarray:
        """Count the scores above `floor` between each trial's two samples and the calibration samples."""

    def lightest_loads(self, trials: np.ndarray) -> np.ndarray:
        """Return, for each trial, the fewest pairs at or above its score that any calibration sample is in."""

"""What a rule may ask before it decides. The verifier answers from products, and the engine from its graph."""

from typing import Protocol

import numpy as np

from cove_lightning.core.budgets import Shape


class Calibration(Protocol):
    """One calibration set. All scores are raw."""

    @property
    def shape(self) -> Shape:
        """Its size."""

    def kth(self, order: int) -> float:
        """The `order`-th highest score of its pairs."""

    def kth_disjoint(self, order: int) -> float:
        """The same among the pairs of a random matching."""


class Experiment(Calibration, Protocol):
    """A calibration set in an evaluation, where more is known than in deployment."""

    def bootstrap(self, far: float) -> float:
        """The 95th percentile of the `quantile` threshold over resamples of the identities."""

    def oracle(self, far: float) -> float:
        """The lowest threshold that keeps all the impostor trials within COVE's level."""


class TrialCounts(Protocol):
    """Some trials against one calibration set. `trials` are positions among them, all scoring above `floor`."""

    def between(self, floor: float, ceiling: float) -> np.ndarray:
        """The trials that score above `floor` and at most `ceiling`."""

    def count_pairs_at_least(self, trials: np.ndarray) -> np.ndarray:
        """How many calibration pairs score at least as high as each trial."""

    def max_hub_load(self, floor: float) -> int:
        """A cheap upper bound on the hub load of any trial above `floor`."""

    def load_bounds(self, trials: np.ndarray, floor: float, room: np.ndarray) -> np.ndarray | int:
        """A bound on the hub load of each of some trials. It need be no tighter than the `room` that each has."""

    def hub_loads(self, trials: np.ndarray, floor: float) -> np.ndarray:
        """How many scores of each trial's units against calibration units reach its own."""

    def loads_above(self, trials: np.ndarray, floor: float) -> np.ndarray:
        """How many of those scores are strictly above `floor`."""

    def lightest_loads(self, trials: np.ndarray) -> np.ndarray:
        """The fewest pairs reaching each trial's score that any one calibration unit takes part in."""

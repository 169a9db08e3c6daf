"""COVE: a trial is accepted if it ranks high enough among all the pairs that it makes with the calibration set."""

from __future__ import annotations

from math import comb
from typing import TYPE_CHECKING

from cove_lightning.core import budgets
from cove_lightning.core.rules.base import Rule
from cove_lightning.core.shapes import Shape

if TYPE_CHECKING:
    import numpy as np

    from cove_lightning.core.counts import Calibration, TrialCounts


class Cove(Rule):
    """The paper's rule, with its variant for a probe in calibration and a smaller budget under a confidence.

    >>> from cove_lightning.core.budgets import Guarantee
    >>> plain, confident = Cove(Guarantee(1e-3)), Cove(Guarantee(1e-3, confidence=0.95))
    >>> plain.budget(Shape(800)), confident.budget(Shape(800)), plain.identities_needed()
    (321, 46, 44)
    """

    name = "cove"
    valid = ranks = is_default = True

    @property
    def promise(self) -> str:
        confidence = self.guarantee.confidence
        return "valid" if confidence is None else f"valid at {100 * confidence:g}%"

    @property
    def yardstick(self) -> Cove:
        return self

    def pairs(self, shape: Shape) -> int:
        """The number of pairs among which a trial is ranked."""
        return comb(shape.size + 1, 2) if self.guarantee.probe_in_calibration else shape.pairs(1)

    def level(self, shape: Shape) -> float:
        """The FAR that the budget gives on average."""
        return self.budget(shape) / self.pairs(shape)

    def cap(self, shape: Shape) -> int | None:
        """The most scores with calibration units that a trial's two may have above the threshold, if it has a limit."""
        return None

    def _budget(self, shape: Shape) -> int:
        marginal = budgets.largest_count(self.far, self.pairs(shape))
        if self.guarantee.confidence is None:
            return marginal
        return budgets.largest_passing(lambda budget: self._holds(budget, shape), marginal)

    def _holds(self, budget: int, shape: Shape) -> bool:
        confidence = self.guarantee.confidence
        eligible = budgets.eligible_pairs(budget, shape)
        return confidence is None or budgets.rarely_exceeds(eligible, shape, self.far, confidence)

    def reaches(self, shape: Shape) -> bool:
        return 1 / self.pairs(shape) <= self.far and self._holds(1, shape)

    def depth(self, shape: Shape) -> int:
        budget = self.budget(shape)
        if not self.guarantee.probe_in_calibration or budget == 0:
            return budget
        if shape.size <= 2:
            return shape.pairs(1)
        # The lightest calibration unit carries at most the mean load, 2 (rank - 1) / m.
        return (shape.size * budget - 2) // (shape.size - 2)

    def threshold(self, calibration: Calibration) -> float:
        return calibration.kth(self.depth(calibration.shape))

    def rejected(self, calibration: Calibration, counts: TrialCounts) -> np.ndarray:
        budget, floor = self.budget(calibration.shape), self.threshold(calibration)
        # Bounds on the hub load settle most trials without counting it.
        trials = counts.between(floor, calibration.kth(budget - counts.most_load(floor)))
        room = budget - 1 - counts.pairs_reaching(trials)
        doubtful = counts.load_bounds(trials, floor) > room
        trials, room = trials[doubtful], room[doubtful]
        if not len(trials):
            return trials
        excess = counts.hub_loads(trials, floor) - room
        if self.guarantee.probe_in_calibration:
            near = (excess > 0) & (excess <= self.depth(calibration.shape) - budget)
            if near.any():
                excess[near] -= counts.lightest_loads(trials[near])
        return trials[excess > 0]

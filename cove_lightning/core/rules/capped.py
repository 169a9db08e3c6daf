"""Capped COVE: turning away trials of high hub load buys a larger budget under a confidence."""

from __future__ import annotations

from functools import lru_cache
from math import isqrt
from typing import TYPE_CHECKING

from cove_lightning.core import budgets
from cove_lightning.core.budgets import Shape
from cove_lightning.core.rules.cove import Cove

if TYPE_CHECKING:
    import numpy as np

    from cove_lightning.core.counts import Calibration, TrialCounts

MOMENTS = 64


class Capped(Cove):
    """Where a cap would not raise the budget, this is plain COVE. docs/proofs.md has the proof.

    >>> rule = Capped(budgets.Guarantee(1e-3, confidence=0.95))
    >>> rule.cap(Shape(800)), rule.budget(Shape(800))
    (12, 148)
    """

    name, needs_confidence = "cove_capped", True
    is_default = False

    def cap(self, shape: Shape) -> int | None:
        return _cap(self.far, shape) if self.budget(shape) > Cove(self.guarantee).budget(shape) else None

    def _holds(self, budget: int, shape: Shape) -> bool:
        assert self.guarantee.confidence is not None
        each = _cap(self.far, shape) + 1
        eligible = (budget + others * each + shape.pairs_between_trials(others + 1) for others in range(MOMENTS))
        with_cap = budgets.rarely_exceeds(eligible, shape, self.far, self.guarantee.confidence)
        return with_cap or super()._holds(budget, shape)

    def find_rejected(self, calibration: Calibration, counts: TrialCounts) -> np.ndarray:
        import numpy as np

        outranked, cap = super().find_rejected(calibration, counts), self.cap(calibration.shape)
        if cap is None:
            return outranked
        floor = self.threshold(calibration)
        trials = counts.between(floor, np.inf)
        return np.union1d(outranked, trials[counts.loads_above(trials, floor) > cap])


@lru_cache(maxsize=1 << 12)
def _cap(far: float, shape: Shape) -> int:
    marginal = budgets.largest_count(far, shape.pairs(1))
    return isqrt(marginal) // 2 - (-8 * marginal // max(shape.size, 1))

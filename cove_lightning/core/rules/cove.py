"""The base class of the rules, COVE, and its capped form."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from math import comb, isqrt
from typing import TYPE_CHECKING, ClassVar

from cove_lightning.core import budgets
from cove_lightning.core.budgets import Guarantee, Shape, least_passing

if TYPE_CHECKING:
    import numpy as np

    from cove_lightning.core.counts import Calibration, Experiment, TrialCounts

CAPPED_MOMENTS = 64


@dataclass(frozen=True)
class Rule:
    """A way to decide trials under a guarantee: accept those above `threshold`, except what `find_rejected` returns.

    Attributes:
        valid: Whether the rule's promise is proved.
        ranks: Whether it ranks each trial, as COVE does, and so has a level of its own.
        is_default: Whether it is plain COVE, which every evaluation runs and reports lead with.
        sees_trials: Whether its threshold comes from the trials themselves.
        reads_top_pairs: Whether its threshold is one of the highest calibration pairs.
    """

    guarantee: Guarantee

    name: ClassVar[str]
    valid: ClassVar[bool] = False
    ranks: ClassVar[bool] = False
    is_default: ClassVar[bool] = False
    sees_trials: ClassVar[bool] = False
    reads_top_pairs: ClassVar[bool] = True
    needs_confidence: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.needs_confidence and self.guarantee.confidence is None:
            raise ValueError(f"The rule {self.name} needs a confidence, such as `confidence=0.95`.")

    @property
    def far(self) -> float:
        """The FAR that was asked for."""
        return self.guarantee.far

    @property
    def promise(self) -> str:
        """What the rule promises about its FAR, in a few words."""
        return "valid" if self.valid else "none"

    @property
    def yardstick(self) -> Cove:
        """The COVE rule whose level this rule's FAR is compared with. If that accepts nothing, this is not run."""
        return Cove(self.guarantee)

    def budget(self, shape: Shape) -> int:
        """Return the *budget*: the worst rank among the counted pairs that is accepted. Under 1, nothing is."""
        return _cached_budget(self, shape)

    def _budget(self, shape: Shape) -> int:
        raise NotImplementedError

    def identities_needed(self, two_sided: bool = False) -> int:
        """Return the fewest calibration identities with which the rule accepts anything."""
        return least_passing(lambda size: self.reaches(Shape.balanced(size, two_sided)))

    def reaches(self, shape: Shape) -> bool:
        """Return whether the rule can accept anything with a calibration set of this shape."""
        return self.budget(shape) >= 1

    def depth(self, shape: Shape) -> int:
        """Return how many of the highest calibration pairs the rule reads."""
        return self.budget(shape) if self.reads_top_pairs else 0

    def threshold(self, calibration: Experiment) -> float:
        """Return the raw score at or under which the rule accepts nothing."""
        return calibration.kth(self.depth(calibration.shape))

    def find_rejected(self, calibration: Experiment, counts: TrialCounts) -> np.ndarray | None:
        """Return the sorted positions of the trials rejected above the threshold, or None for a plain threshold."""
        return None


@lru_cache(maxsize=1 << 14)
def _cached_budget(rule: Rule, shape: Shape) -> int:
    return rule._budget(shape)


class Cove(Rule):
    """A trial is accepted if it ranks high enough among all the pairs that it makes with the calibration set.

    This is the paper's rule, with its variant for a probe in calibration and a smaller budget under a confidence.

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
        """Return the number of pairs among which a trial is ranked."""
        return comb(shape.size + 1, 2) if self.guarantee.probe_in_calibration else shape.pairs(1)

    def level(self, shape: Shape) -> float:
        """Return the *level*: the budget over the number of pairs, which bounds the mean FAR."""
        return self.budget(shape) / self.pairs(shape)

    def cap(self, shape: Shape) -> int | None:
        """Return the most scores above the threshold that a trial may have with calibration samples, if limited."""
        return None

    def _budget(self, shape: Shape) -> int:
        marginal = budgets.largest_count(self.far, self.pairs(shape))
        if self.guarantee.confidence is None:
            return marginal
        return budgets.largest_passing(lambda budget: self._meets_confidence(budget, shape), marginal)

    def _meets_confidence(self, budget: int, shape: Shape) -> bool:
        confidence = self.guarantee.confidence
        eligible = budgets.eligible_pairs(budget, shape)
        return confidence is None or budgets.rarely_exceeds(eligible, shape, self.far, confidence)

    def reaches(self, shape: Shape) -> bool:
        return 1 / self.pairs(shape) <= self.far and self._meets_confidence(1, shape)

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

    def find_rejected(self, calibration: Calibration, counts: TrialCounts) -> np.ndarray:
        budget, floor = self.budget(calibration.shape), self.threshold(calibration)
        # Bounds on the hub load settle most trials without counting it.
        trials = counts.between(floor, calibration.kth(budget - counts.max_hub_load(floor)))
        room = budget - 1 - counts.count_pairs_at_least(trials)
        doubtful = counts.load_bounds(trials, floor, room) > room
        trials, room = trials[doubtful], room[doubtful]
        if not len(trials):
            return trials
        excess = counts.hub_loads(trials, floor) - room
        if self.guarantee.probe_in_calibration:
            near = (excess > 0) & (excess <= self.depth(calibration.shape) - budget)
            if near.any():
                excess[near] -= counts.lightest_loads(trials[near])
        return trials[excess > 0]


class Capped(Cove):
    """COVE that also rejects trials of high hub load, which allows a larger budget under a confidence.

    Where a cap would not raise the budget, this is plain COVE. docs/proofs.md has the proof.

    >>> rule = Capped(Guarantee(1e-3, confidence=0.95))
    >>> rule.cap(Shape(800)), rule.budget(Shape(800))
    (12, 148)
    """

    name, needs_confidence = "cove_capped", True
    is_default = False

    def cap(self, shape: Shape) -> int | None:
        return _cap(self.far, shape) if self.budget(shape) > Cove(self.guarantee).budget(shape) else None

    def _meets_confidence(self, budget: int, shape: Shape) -> bool:
        assert self.guarantee.confidence is not None
        per_trial = _cap(self.far, shape) + 1
        eligible = (budget + j * per_trial + shape.pairs_between_trials(j + 1) for j in range(CAPPED_MOMENTS))
        with_cap = budgets.rarely_exceeds(eligible, shape, self.far, self.guarantee.confidence)
        return with_cap or super()._meets_confidence(budget, shape)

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

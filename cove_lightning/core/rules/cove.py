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
    """A rule, held to one guarantee. It accepts the trials above its `threshold`, less those that it has `rejected`.

    Attributes:
        valid: Whether its promise is proved.
        ranks: Whether it ranks each trial, and so has a level of its own.
        is_default: Whether it is the rule that every evaluation runs, and that reports lead with.
        sees_trials: Whether its threshold comes from the trials themselves.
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
        """What it promises about its FAR, in a few words."""
        return "valid" if self.valid else "none"

    @property
    def yardstick(self) -> Cove:
        """The rule whose level this one's FAR is held against. Where that accepts nothing, this one is not run."""
        return Cove(self.guarantee)

    def budget(self, shape: Shape) -> int:
        """The worst rank, among the pairs that it counts, that it accepts. Under 1 it accepts nothing."""
        return _cached_budget(self, shape)

    def _budget(self, shape: Shape) -> int:
        raise NotImplementedError

    def identities_needed(self, two_sided: bool = False) -> int:
        """The fewest calibration identities with which it accepts anything."""
        return least_passing(lambda size: self.reaches(Shape.balanced(size, two_sided)))

    def reaches(self, shape: Shape) -> bool:
        """Whether it can accept anything."""
        return self.budget(shape) >= 1

    def depth(self, shape: Shape) -> int:
        """How many of the highest calibration pairs it reads."""
        return self.budget(shape) if self.reads_top_pairs else 0

    def threshold(self, calibration: Experiment) -> float:
        """The raw score at or under which it accepts nothing."""
        return calibration.kth(self.depth(calibration.shape))

    def find_rejected(self, calibration: Experiment, counts: TrialCounts) -> np.ndarray | None:
        """The trials above the threshold that it rejects all the same, in order, or None if it is a plain threshold."""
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
    """Where a cap would not raise the budget, this is plain COVE. docs/proofs.md has the proof.

    >>> rule = Capped(budgets.Guarantee(1e-3, confidence=0.95))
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

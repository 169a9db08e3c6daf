"""What every rule has: a name, a promise, a budget and a decision."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, ClassVar

from cove_lightning.core.budgets import Guarantee, least_passing
from cove_lightning.core.shapes import Shape

if TYPE_CHECKING:
    import numpy as np

    from cove_lightning.core.counts import Experiment, TrialCounts
    from cove_lightning.core.rules.cove import Cove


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
    needs_confidence: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.needs_confidence and self.guarantee.confidence is None:
            raise ValueError(f"The rule {self.name} keeps the FAR at a confidence. Set `confidence=0.95`, or another.")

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
        from cove_lightning.core.rules.cove import Cove

        return Cove(self.guarantee)

    def budget(self, shape: Shape) -> int:
        """The worst rank, among the pairs that it counts, that it accepts. Under 1 it accepts nothing."""
        return _remembered_budget(self, shape)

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
        return self.budget(shape)

    def threshold(self, calibration: Experiment) -> float:
        """The raw score at or under which it accepts nothing."""
        return calibration.kth(self.depth(calibration.shape))

    def rejected(self, calibration: Experiment, counts: TrialCounts) -> np.ndarray | None:
        """The trials above the threshold that it rejects all the same, in order, or None if it is a plain threshold."""
        return None


@lru_cache(maxsize=1 << 14)
def _remembered_budget(rule: Rule, shape: Shape) -> int:
    return rule._budget(shape)

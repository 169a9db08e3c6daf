"""Rank budgets: how high a trial must rank, among all pairs, to be accepted at a FAR."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from math import comb

from cove_lightning.core import options

MOMENTS = 32


def largest_count(share: float, total: int) -> int:
    """The largest k with k / total <= share in float64, the division that p-values use too."""
    if total == 0:
        return 0
    return least_passing(lambda count: count / total > share) - 1


def least_passing(passes: Callable[[int], bool]) -> int:
    """The least positive integer that passes a test which, once true, stays true."""
    low, high = 0, 1
    while not passes(high):
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if passes(middle) else (middle, high)
    return high


def exceedance_bound(budget: int, calibration_size: int, far: float) -> Fraction:
    """An upper bound on the chance that one calibration set's own FAR is over `far`. See docs/guarantee.md."""
    bound = best = Fraction(1)
    for moment in range(1, MOMENTS + 1):
        eligible = budget + (moment - 1) * (2 * budget + 4 * moment - 5)
        bound *= Fraction(eligible, comb(calibration_size + 2 * moment, 2)) / Fraction(far)
        best = min(best, bound)
    return best


@dataclass(frozen=True)
class Guarantee:
    """A FAR, and the sense in which it must hold.

    >>> Guarantee(1e-3).budget(800), Guarantee(1e-3, confidence=0.95).budget(800), Guarantee(1e-3).identities_needed()
    (321, 46, 44)
    """

    far: float
    confidence: float | None = None
    probe_in_calibration: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "far", options.share("far", self.far))
        if self.confidence is not None:
            object.__setattr__(self, "confidence", options.share("confidence", self.confidence))
            if self.probe_in_calibration:
                raise ValueError(
                    "probe_in_calibration holds only on average over calibration sets, so it cannot take a "
                    "confidence. Use one or the other."
                )

    def pairs(self, calibration_size: int) -> int:
        """The number of pairs among which a trial is ranked."""
        return comb(calibration_size + (1 if self.probe_in_calibration else 2), 2)

    def budget(self, calibration_size: int) -> int:
        """The worst rank that is accepted. Zero means that the FAR is unreachable."""
        return _budget(self, calibration_size)

    def level(self, calibration_size: int) -> float:
        """The FAR that the budget gives on average."""
        return self.budget(calibration_size) / self.pairs(calibration_size)

    def identities_needed(self) -> int:
        """The fewest calibration identities that reach the FAR."""
        return least_passing(lambda size: 1 / self.pairs(size) <= self.far and self.holds(1, size))

    def worst_rank(self, calibration_size: int) -> int:
        """No trial with a higher plain rank is accepted."""
        budget = self.budget(calibration_size)
        if not self.probe_in_calibration or budget == 0:
            return budget
        if calibration_size <= 2:
            return comb(calibration_size + 2, 2)
        # The lightest calibration unit carries at most the mean load, 2 (rank - 1) / m.
        return (calibration_size * budget - 2) // (calibration_size - 2)

    def holds(self, budget: int, calibration_size: int) -> bool:
        """Whether a budget that keeps the FAR on average also keeps it at the confidence."""
        if self.confidence is None:
            return True
        return exceedance_bound(budget, calibration_size, self.far) <= 1 - Fraction(self.confidence)


@lru_cache(maxsize=1024)
def _budget(guarantee: Guarantee, size: int) -> int:
    marginal = largest_count(guarantee.far, guarantee.pairs(size))
    return bisect_left(range(1, marginal + 1), True, key=lambda budget: not guarantee.holds(budget, size))

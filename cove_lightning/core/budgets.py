"""The arithmetic of budgets: how many pairs a FAR allows, on average or at a confidence."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction

from cove_lightning.core import options
from cove_lightning.core.shapes import Shape

MOMENTS = 32


@dataclass(frozen=True)
class Guarantee:
    """A FAR, and the sense in which it must hold."""

    far: float
    confidence: float | None = None
    probe_in_calibration: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "far", options.share("far", self.far))
        if self.confidence is not None:
            object.__setattr__(self, "confidence", options.share("confidence", self.confidence))
            if self.probe_in_calibration:
                raise ValueError(
                    "`probe_in_calibration` holds only on average over calibration sets, so it cannot take a "
                    "`confidence`. Use one or the other."
                )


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


def largest_passing(passes: Callable[[int], bool], most: int) -> int:
    """The largest integer up to `most` that passes a test which, once false, stays false. Zero if none does."""
    return bisect_left(range(1, most + 1), True, key=lambda count: not passes(count))


def eligible_pairs(budget: int, shape: Shape) -> Iterable[int]:
    """For j = 1, 2, ...: among how many pairs the first of j accepted trials must be. See docs/guarantee.md."""
    for others in range(MOMENTS):
        # Each unit of a trial may be outranked by its pairs with the other trials' units.
        depth = budget + shape.between(2) // 2 * others
        yield budget + others * (2 * depth - 1)


def rarely_exceeds(eligible: Iterable[int], shape: Shape, far: float, confidence: float) -> bool:
    """Whether some moment shows, exactly, that at most 1 - `confidence` of calibration sets have a FAR over `far`."""
    rate, risk = Fraction(far), 1 - Fraction(confidence)
    bound, allowed = risk.denominator, risk.numerator
    for trials, count in enumerate(eligible, 1):
        bound *= count * rate.denominator
        allowed *= shape.pairs(trials) * rate.numerator
        if bound <= allowed:
            return True
    return False


def clopper_pearson_order(far: float, pairs: int, confidence: float) -> int:
    """One more than the largest count of independent `pairs` whose upper confidence bound is within `far`."""
    from scipy.special import betaincc  # slow to import, and the parser needs only the rules' names

    # The upper bound on k of n is within `far` exactly when P(Binomial(n, far) <= k) is within the risk.
    def too_many(accepted: int) -> bool:
        return bool(betaincc(accepted + 1.0, float(pairs - accepted), far) > 1 - confidence)

    return bisect_left(range(int(far * pairs) + 1), True, key=too_many) if pairs else 0


def relative_error(rate: float, shape: Shape, zoo_index: float) -> float:
    """The relative standard error of the share of calibration pairs in a tail of mass `rate`."""
    return ((shape.adjacent * zoo_index * rate**2 + rate * (1 - rate)) / max(shape.pairs(), 1)) ** 0.5 / rate

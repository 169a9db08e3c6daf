"""The arithmetic of a calibration set: its number of pairs, and the rank budget that a FAR allows."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction
from math import comb

from cove_lightning.core import options

MOMENTS = 32


@dataclass(frozen=True)
class Shape:
    """The size of a calibration set, which holds one sample from each of `size` identities.

    If `probes` is None, any two samples make a pair. Otherwise that many are probes, the rest are references, and a
    pair is one of each.
    """

    size: int
    probes: int | None = None

    @classmethod
    def balanced(cls, size: int, two_sided: bool) -> "Shape":
        """Return the shape of `size` identities, of which half give a probe if there are two sides."""
        return cls(size, size // 2 if two_sided else None)

    @property
    def two_sided(self) -> bool:
        """Whether probes and references are different kinds of sample."""
        return self.probes is not None

    def pairs(self, trials: int = 0) -> int:
        """Count the pairs among the calibration samples and the samples of `trials` further trials."""
        if self.probes is None:
            return comb(self.size + 2 * trials, 2)
        return (self.probes + trials) * (self.size - self.probes + trials)

    @property
    def disjoint_pairs(self) -> int:
        """The largest number of calibration pairs that share no sample."""
        return self.size // 2 if self.probes is None else min(self.probes, self.size - self.probes)

    @property
    def max_hub_load(self) -> int:
        """The number of pairs between one trial's two samples and the calibration samples."""
        return self.pairs(1) - self.pairs() - 1

    @property
    def adjacent_pairs(self) -> int:
        """The number of other calibration pairs that share a sample with any one pair."""
        return max(self.size - 2, 0) * (1 if self.two_sided else 2)

    def pairs_between_trials(self, trials: int) -> int:
        """Count the pairs whose samples come from two different trials, out of `trials` trials."""
        return trials * (trials - 1) * (1 if self.two_sided else 2)


@dataclass(frozen=True)
class Guarantee:
    """A FAR to keep: on average over calibration sets or, with a `confidence`, for at least that share of them."""

    far: float
    confidence: float | None = None
    probe_in_calibration: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "far", options.check_share("far", self.far))
        if self.confidence is not None:
            object.__setattr__(self, "confidence", options.check_share("confidence", self.confidence))
            if self.probe_in_calibration:
                raise ValueError(
                    "`probe_in_calibration` holds only on average over calibration sets, so it cannot take a "
                    "`confidence`. Use one or the other."
                )


def largest_count(share: float, total: int) -> int:
    """Return the largest k with k / total <= share in float64, the division that p-values use too."""
    if total == 0:
        return 0
    return least_passing(lambda count: count / total > share) - 1


def least_passing(passes: Callable[[int], bool]) -> int:
    """Return the least positive integer that passes a test which, once true, stays true."""
    low, high = 0, 1
    while not passes(high):
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if passes(middle) else (middle, high)
    return high


def largest_passing(passes: Callable[[int], bool], most: int) -> int:
    """Return the largest integer up to `most` that passes a test which, once false, stays false; or else 0."""
    return bisect_left(range(1, most + 1), True, key=lambda count: not passes(count))


def eligible_pairs(budget: int, shape: Shape) -> Iterable[int]:
    """Yield the factors q_1, q_2, ... of the bound on the FAR's moments. See docs/guarantee.md."""
    for others in range(MOMENTS):
        # Each unit of a trial may be outranked by its pairs with the other trials' units.
        depth = budget + shape.pairs_between_trials(2) // 2 * others
        yield budget + others * (2 * depth - 1)


def rarely_exceeds(eligible: Iterable[int], shape: Shape, far: float, confidence: float) -> bool:
    """Return whether a moment bound proves that at most 1 - `confidence` of calibration sets exceed `far`."""
    rate, risk = Fraction(far), 1 - Fraction(confidence)
    bound, allowed = risk.denominator, risk.numerator
    for trials, count in enumerate(eligible, 1):
        bound *= count * rate.denominator
        allowed *= shape.pairs(trials) * rate.numerator
        if bound <= allowed:
            return True
    return False


def clopper_pearson_order(far: float, pairs: int, confidence: float) -> int:
    """Return 1 + the most accepts among independent `pairs` whose upper confidence bound is within `far`."""
    from scipy.special import betaincc  # slow to import, and the parser needs only the rules' names

    # The upper bound on k of n is within `far` exactly when P(Binomial(n, far) <= k) is within the risk.
    def too_many(accepted: int) -> bool:
        return bool(betaincc(accepted + 1.0, float(pairs - accepted), far) > 1 - confidence)

    return bisect_left(range(int(far * pairs) + 1), True, key=too_many) if pairs else 0


def relative_error(rate: float, shape: Shape, zoo_index: float) -> float:
    """Return the relative standard error of the share of calibration pairs in a tail of mass `rate`."""
    return ((shape.adjacent_pairs * zoo_index * rate**2 + rate * (1 - rate)) / max(shape.pairs(), 1)) ** 0.5 / rate

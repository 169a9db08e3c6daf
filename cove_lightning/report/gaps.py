"""The differences between contenders, and the gate that judges them against a baseline."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from numbers import Real


@dataclass(frozen=True)
class Difference:
    """How much higher one TAR is than another, and the interval's ends. With one draw there is no interval."""

    far: float
    better: str
    worse: str
    difference: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class SearchDifference:
    """How much higher one DIR is than another at an FPIR, and the interval's ends. With one draw there is none."""

    fpir: float
    better: str
    worse: str
    difference: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class GateCheck:
    """One contender's TAR minus the baseline's at one FAR, and the paired interval. What is not known is None."""

    name: str
    far: float
    difference: float | None
    low: float | None
    high: float | None
    passed: bool | None


@dataclass(frozen=True)
class Gate:
    """Whether no contender's TAR can be more than `max_drop` under the baseline's, at any FAR. It is true if so.

    Attributes:
        passed: None if that cannot be told, because a FAR is unreachable, a difference has no interval, or a contender
            measured significantly more than the FAR, which buys it true matches.
    """

    baseline: str
    max_drop: float
    passed: bool | None
    checks: list[GateCheck]

    def __bool__(self) -> bool:
        return bool(self.passed)

    @classmethod
    def over(
        cls,
        differences: Sequence[Difference],
        names: Collection[str],
        fars: Sequence[float],
        baseline: str,
        drop: float,
        over_far: Collection[str],
    ) -> "Gate":
        """The gate of some contenders at the FARs that were asked for. Those in `over_far` cannot pass it."""
        gains = {(each.better, each.worse, each.far): (each.difference, each.low, each.high) for each in differences}
        for (better, worse, far), (gain, low, high) in list(gains.items()):
            gains[worse, better, far] = (-gain, high and -high, low and -low)
        checks = []
        for name in (name for name in names if name != baseline):
            for far in fars:
                difference, low, high = gains.get((name, baseline, far), (None, None, None))
                passed = None if low is None or (low >= -drop and name in over_far) else low >= -drop
                checks.append(GateCheck(name, far, difference, low, high, passed))
        verdicts = [check.passed for check in checks]
        return cls(baseline, drop, None if None in verdicts or not verdicts else all(verdicts), checks)


def allowed_drop(baseline: str | None, max_drop: object, names: Collection[str]) -> float:
    """`max_drop` as a number, once it and the baseline are checked against the contenders' names."""
    if baseline is None and max_drop is not None:
        raise ValueError("`max_drop` is the TAR that a contender may lose against a `baseline`. Name that too.")
    if baseline is not None and baseline not in names:
        raise ValueError(f"`baseline` is {baseline!r}, but the contenders are {', '.join(map(repr, names))}.")
    if max_drop is None:
        return 0.0
    if not isinstance(max_drop, Real) or not 0 <= float(max_drop) < 1:
        raise ValueError(f"`max_drop` is a share of the true matches, from 0 to under 1; found {max_drop!r}.")
    return float(max_drop)

"""The differences between compared reports, and the gate that judges them against a baseline."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from math import hypot
from numbers import Real
from statistics import NormalDist

from cove_lightning.report.figures import COVERAGE, cove_rows
from cove_lightning.report.records import Findings


@dataclass(frozen=True)
class Difference:
    """How much higher the TAR of `better` is than that of `worse`. With one draw, `low` and `high` are None."""

    far: float
    better: str
    worse: str
    difference: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class SearchDifference:
    """How much higher the DIR of `better` is than that of `worse`. With one draw, `low` and `high` are None."""

    fpir: float
    better: str
    worse: str
    difference: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class GateCheck:
    """One contender's TAR minus the baseline's at one FAR, and its paired interval. What is not known is None."""

    name: str
    far: float
    difference: float | None
    low: float | None
    high: float | None
    passed: bool | None


@dataclass(frozen=True)
class Gate:
    """Whether every contender keeps up with a baseline. `bool(gate)` is true only if the gate is passed.

    Attributes:
        baseline: The name of the contender that the others are held to.
        max_drop: The most TAR that a contender may lose against the baseline.
        passed: Whether, at every FAR, each contender's interval rules out a larger loss. It is None if that cannot be
            judged: a FAR is unreachable, a difference has no interval, or a contender measured significantly more than
            the FAR, which inflates its TAR.
        checks: For each contender and FAR, its `name`, `far`, `difference` from the baseline's TAR, the interval's
            `low` and `high` ends, and whether it `passed`.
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
        """Judge the contenders against the baseline.

        Args:
            differences: The differences in TAR between every two contenders.
            names: The names of all the contenders.
            fars: The FARs that were asked for.
            baseline: The baseline's name.
            drop: The most TAR that a contender may lose.
            over_far: The contenders that measured significantly more than a FAR. They cannot pass.
        """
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
    """Check `baseline` and `max_drop` against the contenders' names, and return `max_drop` as a number."""
    if baseline is None and max_drop is not None:
        raise ValueError("`max_drop` is the TAR that a contender may lose against a `baseline`. Give `baseline` too.")
    if baseline is not None and baseline not in names:
        raise ValueError(f"`baseline` is {baseline!r}, but the contenders are {', '.join(map(repr, names))}.")
    if max_drop is None:
        return 0.0
    if not isinstance(max_drop, Real) or not 0 <= float(max_drop) < 1:
        raise ValueError(f"`max_drop` is a share of the true matches, from 0 to under 1; found {max_drop!r}.")
    return float(max_drop)


def reasons_to_leave_out(reports: Mapping[str, Findings]) -> dict[str, str]:
    """Say why each report cannot join the largest set in which every two agree. Their order plays no part."""
    reasons = {}
    for name, report in reports.items():
        if not cove_rows(report.results):
            reasons[name] = "it has no TAR at a guaranteed FAR"
        elif report.fingerprint is None:
            reasons[name] = "the release that made it recorded no fingerprint of its data, so evaluate it again"
    usable = {name: reports[name] for name in sorted(reports) if name not in reasons}
    # A report that records no inputs agrees with any, so those that record theirs lead, and win ties.
    leaders = sorted(usable, key=lambda name: _inputs_hash(usable[name]) is None)
    objections = [
        _objections(usable, leader, row.far) for leader in leaders for row in cove_rows(usable[leader].results)
    ]
    return reasons | min(objections, key=len, default={})


def without_inputs(reports: Mapping[str, Findings]) -> list[str]:
    """Return the names of the reports that record no hash of their inputs."""
    return [name for name, report in reports.items() if _inputs_hash(report) is None]


def _objections(reports: Mapping[str, Findings], leader: str, far: float) -> dict[str, str]:
    """Return why each report cannot be ranked with the report `leader` at one FAR, for those that cannot."""
    reasons = {}
    for name, report in reports.items():
        if report.fingerprint != reports[leader].fingerprint:
            reasons[name] = f"compared with {leader}, it has {' and '.join(_mismatches(report, reports[leader]))}"
        elif _inputs_hash(report) not in (None, _inputs_hash(reports[leader])):
            reasons[name] = f"compared with {leader}, it has other inputs under the same labels"
        elif far not in {row.far for row in cove_rows(report.results)}:
            reasons[name] = "it has none of the FARs that the others share"
    return reasons


def unpaired_differences(reports: Mapping[str, Findings]) -> Iterator[Difference]:
    """Yield the differences at each shared FAR. Reports keep no TAR by identity, so errors count as independent."""
    rows = {name: {row.far: row for row in cove_rows(report.results)} for name, report in reports.items()}
    for far in sorted(set.intersection(*map(set, rows.values())), reverse=True):
        tars = {name: own[far].tar or 0.0 for name, own in rows.items()}
        for better, worse in combinations(sorted(tars, key=tars.__getitem__, reverse=True), 2):
            gap = tars[better] - tars[worse]
            first, second = (rows[name][far].tar_population_error for name in (better, worse))
            if first is None or second is None:
                yield Difference(far, better, worse, gap, None, None)
            else:
                reach = NormalDist().inv_cdf((1 + COVERAGE) / 2) * hypot(first, second)
                yield Difference(far, better, worse, gap, gap - reach, gap + reach)


def _inputs_hash(report: Findings) -> str | None:
    """Return the hash of the images, clips or texts, if it was recorded. That of an embeddings file does not count."""
    data = report.data or {}
    return data.get("sha256") if "modality" in data else None


def _mismatches(report: Findings, leader: Findings) -> Iterator[str]:
    assert report.fingerprint
    assert leader.fingerprint
    if report.fingerprint.labels != leader.fingerprint.labels:
        yield f"other labels ({report.counts.samples:,} samples of {report.counts.identities:,} identities)"
    theirs = leader.settings.protocol
    settings = [
        f"{key} {value}, not {theirs[key]}" for key, value in report.settings.protocol.items() if value != theirs[key]
    ]
    if report.fingerprint.protocol != leader.fingerprint.protocol:
        yield f"another protocol ({'; '.join(settings) or 'that of another release'})"

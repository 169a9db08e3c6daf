"""What a FAR costs in identities, before there is any data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cove_lightning.core import options
from cove_lightning.core.budgets import Guarantee, Shape, relative_error
from cove_lightning.core.options import Options, copy_of, integer_check, option, switch
from cove_lightning.core.rules import RULES, Cove, Rule
from cove_lightning.core.rules.best_score import SEARCH_RULES, SearchRule, Strangers
from cove_lightning.core.rules.compared import PAC_CONFIDENCE
from cove_lightning.evaluation.settings import DEFAULT_FARS, Settings

SMALLEST_FAR = 1e-15


def _zoo_index(name: str, value: float) -> float:
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be zero or more, found {value}.")
    return value


@dataclass(frozen=True, kw_only=True)
class Planning(Options):
    """The options of `plan`."""

    far: tuple[float, ...] | None = copy_of(Settings, "far", "the FARs to plan for (default: 1e-1 to 1e-6)")
    num_calibration: int | None = option(
        None, "the calibration identities at hand", integer_check(1, 10**9), aliases=["--identities"]
    )
    confidence: float | None = copy_of(Settings, "confidence")
    probe_in_calibration: bool = copy_of(Settings, "probe_in_calibration")
    zoo_index: float | None = option(
        None, "from a report's diagnostics, for the spread between calibration sets", _zoo_index
    )
    fpir: tuple[float, ...] | None = copy_of(
        Settings, "fpir", "plan a search, in which this share of strangers may match"
    )
    two_sided: bool = switch("plan for unlike probes and references, as with two catalogues or with templates")
    num_groups: int | None = option(
        None, "plan for a guarantee in each of this many groups of like size", integer_check(1)
    )
    gallery_size: int | None = option(None, "for the false accepts to expect of each query", integer_check(1))


@dataclass(frozen=True)
class PlanRow:
    """One valid rule at one FAR, or for a search at one FPIR. A field is None where it needs a missing input.

    Attributes:
        rule: The rule's name.
        promise: What the rule guarantees, in words.
        far: The FAR, or for a search the FPIR.
        confidence: The probability with which a single calibration set keeps it, or None if it holds on average.
        identities_needed: The fewest calibration identities with which the rule accepts anything.
        reachable: Whether the given identities are that many.
        level: COVE's mean FAR with the given identities.
        far_spread: The standard deviation of COVE's FAR between calibration sets, from the zoo index.
        false_accepts: Those to expect for one query against the gallery: at the level if known, else at the FAR.
    """

    rule: str
    promise: str
    far: float
    confidence: float | None
    identities_needed: int
    reachable: bool | None = None
    level: float | None = None
    far_spread: float | None = None
    false_accepts: float | None = None


def plan(
    *,
    far: float | Sequence[float] | None = None,
    num_calibration: int | None = None,
    confidence: float | None = None,
    probe_in_calibration: bool = False,
    zoo_index: float | None = None,
    gallery_size: int | None = None,
    fpir: float | Sequence[float] | None = None,
    two_sided: bool = False,
    num_groups: int | None = None,
) -> list[PlanRow]:
    """Find how many calibration identities a FAR needs, before there is any data.

    Args:
        far: One FAR or several. By default 1e-1 to 1e-6.
        num_calibration: The calibration identities at hand, to learn which FARs are in reach.
        confidence: The confidence of the second COVE row, by default 0.95. Give one to add a row for `cove_capped`.
        probe_in_calibration: Plan for the variant alone. No other rule covers such a probe.
        zoo_index: From a report's diagnostics, to learn the spread between calibration sets.
        gallery_size: References that each query is checked against.
        fpir: Plan a search at these FPIRs, with a row for each way to calibrate it. FARs are then only those given.
        two_sided: Plan for unlike probes and references, as with two catalogues or with templates.
        num_groups: Plan for `per_group` on this many groups of like size. Counts are then for all of them together.

    Returns:
        For each FAR, a `PlanRow` for COVE, for COVE at a confidence, and for each valid threshold rule.

    Raises:
        ValueError: If an option is out of range, or no proof covers two options together.

    Example:
        >>> [row.identities_needed for row in plan(far=1e-3)]
        [44, 146, 3998, 1998, 5990]
    """
    return plan_rows(Planning.from_mapping(locals()))


def plan_rows(planning: Planning) -> list[PlanRow]:
    """Return the rows of `plan` for options that are already checked."""
    for other in ("two_sided", "num_groups", "fpir"):
        if planning.probe_in_calibration and getattr(planning, other):
            raise ValueError(options.no_proof_message("probe_in_calibration", other))
    if planning.fpir and planning.num_groups:
        raise ValueError(options.no_proof_message("num_groups", "fpir"))
    rules: list[Rule] = []
    for far in planning.far or (() if planning.fpir else DEFAULT_FARS):
        if far < SMALLEST_FAR:
            raise ValueError(f"far must be at least {SMALLEST_FAR:g}, found {far}.")
        if planning.probe_in_calibration:
            rules.append(Cove(Guarantee(far, planning.confidence, probe_in_calibration=True)))
            continue
        rules += [Cove(Guarantee(far)), Cove(Guarantee(far, planning.confidence or PAC_CONFIDENCE))]
        rules += [kind(Guarantee(far)) for kind in RULES.values() if kind.valid and not kind.ranks]
        rules += [
            kind(Guarantee(far, planning.confidence))
            for kind in RULES.values()
            if kind.needs_confidence and planning.confidence
        ]
    searches = [
        rule
        for fpir in planning.fpir or ()
        for rule in (
            *(kind(fpir) for kind in SEARCH_RULES.values()),
            Strangers(fpir, planning.confidence or PAC_CONFIDENCE),
        )
    ]
    return [_row(rule, planning) for rule in rules] + [_search_row(rule, planning.num_calibration) for rule in searches]


def _search_row(rule: SearchRule, size: int | None) -> PlanRow:
    known = (None, None) if size is None else (rule.depth(size) > 0, rule.level(size))
    return PlanRow(f"search_{rule.name}", rule.promise, rule.fpir, rule.confidence, rule.identities_needed(), *known)


def _row(rule: Rule, planning: Planning) -> PlanRow:
    size = planning.num_calibration
    groups = planning.num_groups or 1
    needed = groups * rule.identities_needed(planning.two_sided)
    shape = Shape.balanced((size or needed) // groups, planning.two_sided)
    reachable = None if size is None else rule.reaches(shape)
    rate = rule.yardstick.level(shape) if rule.ranks else None
    level = rate if size else None
    spread = expected = None
    if rate and planning.zoo_index is not None:
        spread = rate * relative_error(rate, shape, planning.zoo_index)
    if planning.gallery_size is not None and reachable is not False:
        expected = planning.gallery_size * (level or rule.far)
    confidence = rule.guarantee.confidence
    return PlanRow(rule.name, rule.promise, rule.far, confidence, needed, reachable, level, spread, expected)

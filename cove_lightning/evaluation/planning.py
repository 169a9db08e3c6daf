"""What a FAR costs in identities, before there is any data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cove_lightning.core import options
from cove_lightning.core.budgets import Guarantee
from cove_lightning.core.rules import PAC_CONFIDENCE, THRESHOLD_RULES, promise, relative_error
from cove_lightning.evaluation.settings import DEFAULT_FARS

SMALLEST_FAR = 1e-15


@dataclass(frozen=True)
class PlanRow:
    """One valid rule at one FAR. A field is None where it needs an input that was not given.

    Attributes:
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
    confidence: float = PAC_CONFIDENCE,
    probe_in_calibration: bool = False,
    zoo_index: float | None = None,
    gallery_size: int | None = None,
) -> list[PlanRow]:
    """For each FAR, a row for COVE, for COVE at a confidence, and for each valid threshold rule.

    Args:
        far: One FAR or several. By default 1e-1 to 1e-6.
        num_calibration: The calibration identities at hand, to learn which FARs are in reach.
        confidence: That of the second COVE row.
        probe_in_calibration: Plan for the variant alone. No other rule covers such a probe.
        zoo_index: From a report's diagnostics, to learn the spread between calibration sets.
        gallery_size: References that each query is checked against.

    Example:
        >>> [row.identities_needed for row in plan(far=1e-3)]
        [44, 146, 3998, 1998, 5990]
    """
    size = None if num_calibration is None else options.whole("num_calibration", num_calibration, 1, 10**9)
    gallery = None if gallery_size is None else options.whole("gallery_size", gallery_size, 1)
    if zoo_index is not None and not 0 <= zoo_index < math.inf:
        raise ValueError(f"zoo_index must be zero or more, found {zoo_index}.")

    def row(rule: str, guarantee: Guarantee, needed: int) -> PlanRow:
        reachable = None if size is None else size >= needed
        level = guarantee.level(size) if size and rule == "cove" else None
        spread = None
        if zoo_index is not None and rule == "cove":
            rate = guarantee.level(size or needed)
            spread = rate * relative_error(rate, size or needed, zoo_index) if rate else None
        expected = None if gallery is None or reachable is False else gallery * (level or guarantee.far)
        return PlanRow(
            rule,
            promise(rule, guarantee.confidence),
            guarantee.far,
            guarantee.confidence,
            needed,
            reachable,
            level,
            spread,
            expected,
        )

    rows = []
    for each in DEFAULT_FARS if far is None else options.listed(far):
        marginal = Guarantee(each, None, probe_in_calibration)
        if marginal.far < SMALLEST_FAR:
            raise ValueError(f"far must be at least {SMALLEST_FAR:g}, found {each}.")
        rows.append(row("cove", marginal, marginal.identities_needed()))
        if not probe_in_calibration:
            confident = Guarantee(each, confidence)
            rows.append(row("cove", confident, confident.identities_needed()))
            valid = {name: rule for name, rule in THRESHOLD_RULES.items() if rule.promise.startswith("valid")}
            rows += [row(name, marginal, rule.identities_needed(marginal.far)) for name, rule in valid.items()]
    return rows

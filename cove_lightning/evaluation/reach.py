"""Why a FAR is out of reach, and what would bring it in."""

from math import ceil

import numpy as np

from cove_lightning.core import options
from cove_lightning.core.budgets import least_passing
from cove_lightning.core.rules import Rule
from cove_lightning.core.shapes import Shape
from cove_lightning.evaluation.protocol import Protocol
from cove_lightning.evaluation.settings import DEFAULT_MOST_CALIBRATION


def explain_unreachable(protocol: Protocol, rule: Rule) -> str:
    """The reason, in the terms of the evaluation's own options."""
    settings, needed = protocol.settings, rule.identities_needed(protocol.population.two_sided)
    at = "" if settings.confidence is None else f" at confidence {settings.confidence:g}"
    text = f"FAR {rule.far:g} is unreachable{at} with m = {protocol.size:,}. It needs {needed:,} calibration identities"
    if protocol.grouping:
        largest = max(cell.shape.size for cell in protocol.grouping.within.values())
        return f"{text} of one group, and the largest has about {largest:,}. Merge groups, or ask for a larger FAR."
    if (drawn := _drawn_for(protocol, rule)) > needed:
        text, needed = f"{text}, or about {drawn:,} drawn, since some lack the side that they are asked for", drawn
    if needed > options.MAX_CALIBRATION:
        return f"{text}, over the limit of {options.MAX_CALIBRATION:,}: ask for a larger FAR."
    where = "in all" if settings.split == "random" else "on the calibration side"
    setting = f"set `num_calibration={needed}` with {_with_cohort(protocol, needed + protocol.spared):,} {where}"
    found = len(protocol.calibrating) + (0 if settings.cohort is None else protocol.cohort_identities)
    if needed > DEFAULT_MOST_CALIBRATION:
        return f"{text}: {setting}. Found {found:,}."
    by_default = _with_cohort(protocol, least_passing(lambda count: protocol.default_size(count) >= needed))
    how = "with these settings" if settings.num_calibration is None else "if `num_calibration` is left out"
    return f"{text}: {by_default:,} {where} {how}, or {setting}. Found {found:,}."


def small_groups(protocol: Protocol, rule: Rule) -> list[str]:
    """A remark if some groups, but not all, accept nothing in most draws."""
    cells = protocol.grouping.within.values() if protocol.grouping else ()
    if not (count := sum(not rule.reaches(cell.shape) for cell in cells)):
        return []
    return [
        f"At FAR {rule.far:g}, {count:,} of {len(cells):,} groups are too small in most draws, and then accept "
        f"nothing. Each needs {rule.identities_needed(protocol.population.two_sided):,} calibration identities of its "
        "own. Merge small groups in advance, or add identities."
    ]


def _drawn_for(protocol: Protocol, rule: Rule) -> int:
    """How many identities a typical draw must pick to reach a rule's FAR, given how many have each side."""
    has_side = np.mean(protocol.population.run_counts[protocol.calibrating] > 0, axis=0)
    if not protocol.population.two_sided or not has_side.all():
        return 0

    def obtained(size: int) -> Shape:
        probes, references = int(size // 2 * has_side[0]), int(ceil(size / 2) * has_side[1])
        return Shape(probes + references, probes)

    return least_passing(lambda size: rule.reaches(obtained(size)))


def _with_cohort(protocol: Protocol, rest: int) -> int:
    share = protocol.settings.cohort
    if share is None:
        return rest
    return least_passing(lambda total: total - max(round(share * total), protocol.cohort_identities) >= rest)

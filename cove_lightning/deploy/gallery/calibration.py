"""Which samples calibrate a gallery, and each one's best score against it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cove_lightning.core import feedback
from cove_lightning.core.rows import PROBE, Rows, require_known_sides
from cove_lightning.core.rules.best_score import SearchRule, Strangers, choose_search_rule
from cove_lightning.core.scoring.calibration_set import count_at_least, kth_highest
from cove_lightning.core.scoring.nearest import Nearest, References, update_nearest
from cove_lightning.core.warning_classes import warn
from cove_lightning.deploy.arguments import rows_of_pool
from cove_lightning.deploy.gallery.roster import Part, Roster


@dataclass(frozen=True)
class CalibrationScores:
    """One sample of each of n identities, by ascending key, and its best against the gallery less its own identity."""

    rule: SearchRule
    samples: Part
    best: Nearest

    @cached_property
    def _ascending(self) -> np.ndarray:
        return np.sort(self.best.scores[:, 0])

    @cached_property
    def depth(self) -> int:
        """How many calibration scores set the threshold. Zero means that the FPIR is unreachable."""
        return self.rule.depth(len(self.samples))

    @property
    def threshold(self) -> float:
        """The raw score that a match must exceed."""
        return kth_highest(self._ascending, self.depth)

    @property
    def shortfall(self) -> str:
        """Why nothing is matched, or the empty string."""
        return shortfall(self.rule, len(self.samples))

    def p_values(self, scores: np.ndarray) -> np.ndarray:
        """The least FPIR at which each best score is a match."""
        return np.minimum(1.0, self.rule.rank(count_at_least(self._ascending, scores)) / (len(self.samples) + 1))


def require_strangers(confidence: float | None, calibrating: Iterable[str], enrolled: Iterable[str]) -> None:
    """Refuse a confidence unless at least one calibration identity is not enrolled."""
    if confidence is not None and not set(calibrating) - set(enrolled):
        raise ValueError(
            "A gallery's `confidence` is proved only for strangers. Give identities that are not enrolled as "
            "`calibration`, or leave `confidence` out."
        )


def probes_in(calibration: Any) -> Rows:
    """The rows of the argument `calibration` that may calibrate. References are unlike a stranger's probe."""
    rows = rows_of_pool("calibration", calibration)
    for column in ("groups", "sessions"):
        if getattr(rows, column):
            warn(f"The {column} of `calibration` have no effect on a gallery. Leave them out.")
    if not rows.sides:
        return rows
    require_known_sides(rows.sides, "calibration")
    if PROBE not in rows.sides:
        raise ValueError("`calibration` holds only references. Give samples that are captured like future probes.")
    return rows[[row for row, side in enumerate(rows.sides) if side == PROBE]]


def choose_rule_and_samples(
    enrolled: Roster, given: Roster | None, fpir: float, confidence: float | None
) -> tuple[SearchRule, Part]:
    """The rule of a gallery, and the samples that it calibrates on."""
    if given is None:
        identities = len(enrolled.keys)
        rule = choose_search_rule(fpir, probed=identities, sole_samples=enrolled.samples == identities)
        return rule, enrolled.lowest(rule.most_counted)
    samples = given.lowest(None)
    is_enrolled = enrolled.has(samples.owners)
    others, known = np.flatnonzero(~is_enrolled), np.flatnonzero(is_enrolled)
    rule = choose_search_rule(fpir, confidence, strangers=len(others), probed=len(known))
    return rule, samples[others if isinstance(rule, Strangers) else known[: rule.most_counted]]


def score_samples(
    rule: SearchRule,
    samples: Part,
    enrolled: Roster,
    before: CalibrationScores | None = None,
    added: Sequence[Part] = (),
) -> CalibrationScores:
    """Score the samples. What is known from `before` is only raised by the `added` references, unless its best left."""
    best, known = Nearest.empty(len(samples)), np.zeros(len(samples), dtype=bool)
    if before is not None and len(before.samples):
        old = np.searchsorted(before.samples.owners, samples.owners).clip(max=len(before.samples) - 1)
        known = (before.samples.owners[old] == samples.owners) & (
            before.samples.sample_keys[old] == samples.sample_keys
        )
        known &= enrolled.has(before.best.owners[old, 0])
        best.owners[known], best.scores[known] = before.best.owners[old[known]], before.best.scores[old[known]]
    for rows, parts in ((np.flatnonzero(known), added), (np.flatnonzero(~known), enrolled.parts)):
        if len(rows) and (total := sum(map(len, parts))):
            references = (References(part.units, part.owners) for part in parts)
            with feedback.progress("Calibrating", total) as advance:
                found = update_nearest(
                    samples.units[rows], references, best[rows], own=samples.owners[rows], advance=advance
                )
            best.owners[rows], best.scores[rows] = found.owners, found.scores
    return CalibrationScores(rule, samples, best)


def shortfall(rule: SearchRule, size: int) -> str:
    """Why a rule matches nothing with `size` calibration scores, or the empty string if it does match."""
    if rule.depth(size):
        return ""
    at = "" if rule.confidence is None else f" at confidence {rule.confidence:g}"
    text = (
        f"FPIR {rule.fpir:g} is unreachable{at}: it needs {rule.identities_needed():,} {rule.calibrates_on}, and "
        f"this gallery has {size:,}."
    )
    if isinstance(rule, Strangers):
        return f"{text} Give more as `calibration`, or raise `fpir`."
    return f"{text} {Strangers(rule.fpir).identities_needed():,} strangers as `calibration` would also be enough."

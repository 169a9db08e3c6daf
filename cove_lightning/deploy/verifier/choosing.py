"""Choosing a verifier's units: one sample of each calibration identity."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cove_lightning.core import options, roles
from cove_lightning.core.intake import build_population
from cove_lightning.core.population import Population
from cove_lightning.core.rows import Rows, has_identities
from cove_lightning.core.scoring import exact
from cove_lightning.core.scoring.scores import needs_cohort
from cove_lightning.core.warning_classes import InputWarning, warn
from cove_lightning.deploy.arguments import require_sides
from cove_lightning.deploy.cohort import NO_COHORT, Cohort
from cove_lightning.deploy.verifier import auditing

HELD_BACK = "held back"


@dataclass(frozen=True)
class CalibrationUnits:
    """Quantised units. With two sides, the first `probes` of them are probes.

    Attributes:
        label_hashes: A hash of each unit's identity, and then of each other identity of calibration and the cohort.
    """

    vectors: Tensor
    probes: int | None = None
    groups: list[str] | None = None
    label_hashes: Sequence[str] = ()

    @property
    def is_reference(self) -> np.ndarray | None:
        """Each unit's side, if there are two."""
        return None if self.probes is None else np.arange(len(self.vectors)) >= self.probes


def units_from_embeddings(first: Any, references: Any) -> CalibrationUnits:
    """Units that the caller has chosen."""
    if isinstance(first, Mapping) or (has_identities(first) and getattr(first[0], "ndim", 1) == 2):
        raise ValueError(
            "A Verifier's `calibration` is one embedding of each identity, with no labels. To have those picked from "
            "labelled samples, call Verifier.from_samples(embeddings, identities)."
        )
    probes = exact.quantise_checked(first, "calibration")
    if references is None:
        return CalibrationUnits(probes)
    others = exact.quantise_checked(references, "references")
    if probes.shape[1] != others.shape[1] or not (len(probes) and len(others)):
        raise ValueError(
            f"calibration and references need rows of one width, found {tuple(probes.shape)} and {tuple(others.shape)}."
        )
    return CalibrationUnits(torch.cat([probes, others.to(probes.device)]), len(probes))


def assign_roles(rows: Rows, cohort: Any, score: str, hold_back: float | None, seed: int) -> dict[str, Rows]:
    """The rows of each role: those held back, those of a cohort that is a share, and those of calibration.

    Args:
        cohort: Its samples, or its share of the identities. A score that needs one takes a share by default. A
            share leaves out its rows that equal those of another role.
    """
    shares = {} if hold_back is None else {HELD_BACK: options.check_share("hold_back", hold_back)}
    if not needs_cohort(options.check_choice("score", score, options.SCORES)):
        if cohort is not None:
            raise ValueError(NO_COHORT.format(score))
    elif not options.holds_rows(cohort):
        shares["cohort"] = options.check_share(
            "A cohort share", options.DEFAULT_COHORT_SHARE if cohort is None else cohort
        )
    if sum(shares.values()) >= 1:
        raise ValueError("`hold_back` and `cohort` leave no identities to calibrate on. Lower them.")
    if not shares:
        return {"calibration": rows}
    by_role = roles.rows_by_role(rows.identities, shares | {"calibration": 1 - sum(shares.values())}, seed)
    parts = {role: rows[own] for role, own in by_role.items()}
    if (picked := parts.get("cohort")) is not None:
        others = torch.cat([part.vectors for part in parts.values() if part is not picked])
        if (is_copy := exact.are_among(picked.vectors, others)).all() and len(picked):
            raise ValueError(
                "Every row of the cohort's identities equals a row of another identity, which leaves no cohort. Check "
                "that the encoder has not collapsed, and that no sample is listed under several identities."
            )
        parts["cohort"] = picked[np.flatnonzero(~is_copy).tolist()]
    return parts


def from_roles(
    parts: Mapping[str, Rows], seed: int, template_size: int | None, per_group: bool
) -> tuple[CalibrationUnits, Cohort | None]:
    """The calibration units and the cohort, from the rows of roles that must share no identity."""
    if per_group and not parts["calibration"].groups:
        raise ValueError("`per_group` needs the group of every calibration identity. Give `groups`.")
    population = population_of(parts, seed, template_size)
    calibrating = population.identities_in_role("calibration")
    units = population.probes_first(population.representatives(calibrating))
    shape, owners = population.shape_of(units), population.identity[units]
    if population.two_sided and not shape.pairs():
        raise ValueError("Calibration needs probes and references, of distinct identities. Check `sides`.")
    groups = [str((population.groups or [])[each]) for each in owners] if per_group else None
    names = [
        population.names[each]
        for each in np.r_[owners, np.setdiff1d(calibrating, owners), population.identities_in_role("cohort")]
    ]
    chosen = CalibrationUnits(population.vectors_and_sides(units)[0], shape.probes, groups, auditing.hashes_of(names))
    return chosen, Cohort.from_population(population)


def population_of(parts: Mapping[str, Rows], seed: int, template_size: int | None) -> Population:
    """Return the population of the rows of all roles, with a warning for each doubt about their labels."""
    intake = build_population(parts, options.check_integer("seed", seed, 0), template_size)
    for warning in intake.doubts:
        warn(warning, InputWarning)
    return intake.population


def require_like_calibration(verifier: Any, labels: Mapping[str, Any]) -> None:
    """Refuse new samples whose `sides` and `groups` are not as those of a verifier's calibration were."""
    has_sides = bool(labels.get("sides"))
    require_sides(verifier.encoder, has_sides)
    if not verifier.template_size and has_sides != verifier.two_sided:
        advice = "one side. Leave `sides` out" if has_sides else "two sides. Give `sides`"
        raise ValueError(f"This verifier was calibrated on {advice}.")
    if verifier.groups and not labels.get("groups"):
        raise ValueError("This verifier was calibrated for each group. Give `groups`.")

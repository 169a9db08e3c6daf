"""Choosing a verifier's units: one sample of each calibration identity."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cove_lightning.core import exact, options
from cove_lightning.core.intake import take_in
from cove_lightning.core.population import Population
from cove_lightning.core.rows import Rows, has_identities
from cove_lightning.verifier import recognising
from cove_lightning.verifier.cohort import Cohort


@dataclass(frozen=True)
class Chosen:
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


def as_given(first: Any, references: Any) -> Chosen:
    """Units that the caller has chosen."""
    if isinstance(first, Mapping) or (has_identities(first) and getattr(first[0], "ndim", 1) == 2):
        raise ValueError(
            "A Verifier's `calibration` is one embedding of each identity, with no labels. To have those picked from "
            "labelled samples, call Verifier.from_samples(embeddings, identities)."
        )
    probes = exact.directions(first, "calibration")
    if references is None:
        return Chosen(probes)
    others = exact.directions(references, "references")
    if probes.shape[1] != others.shape[1] or not (len(probes) and len(others)):
        raise ValueError(
            f"calibration and references need rows of one width, found {tuple(probes.shape)} and {tuple(others.shape)}."
        )
    return Chosen(torch.cat([probes, others.to(probes.device)]), len(probes))


def from_roles(
    roles: Mapping[str, Rows], seed: int, template_size: int | None, per_group: bool
) -> tuple[Chosen, Cohort | None]:
    """The calibration units and the cohort, from the rows of roles that must share no identity."""
    if per_group and not roles["calibration"].groups:
        raise ValueError("`per_group` needs the group of every calibration identity. Give `groups`.")
    population = population_of(roles, seed, template_size)
    calibrating = population.of_role("calibration")
    units = population.probes_first(population.representatives(calibrating))
    shape, owners = population.shape_of(units), population.identity[units]
    if population.two_sided and not shape.pairs():
        raise ValueError("Calibration needs probes and references, of distinct identities. Check `sides`.")
    groups = [str((population.groups or [])[each]) for each in owners] if per_group else None
    names = [
        population.names[each]
        for each in np.r_[owners, np.setdiff1d(calibrating, owners), population.of_role("cohort")]
    ]
    chosen = Chosen(population.sided(units)[0], shape.probes, groups, recognising.hashes_of(names))
    return chosen, Cohort.among(population)


def population_of(roles: Mapping[str, Rows], seed: int, template_size: int | None) -> Population:
    """The population of some roles, with a warning for each doubt about their labels."""
    intake = take_in(roles, options.whole("seed", seed, 0), template_size)
    for warning in intake.label_warnings:
        warnings.warn(warning, stacklevel=4)
    return intake.population

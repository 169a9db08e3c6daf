"""Choosing a verifier's units: one sample of each calibration identity, and its cohort."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cove_lightning.core import exact, hashing, options
from cove_lightning.core.intake import take_in
from cove_lightning.core.population import Population
from cove_lightning.core.rows import Rows


@dataclass(frozen=True)
class Chosen:
    """Quantised units. With two sides, the first `probes` of them are probes."""

    vectors: Tensor
    probes: int | None = None
    groups: list[str] | None = None

    @classmethod
    def of(cls, population: Population, units: np.ndarray, *, grouped: bool = False) -> "Chosen":
        """Some units of a population."""
        if population.is_reference is not None:
            units = units[np.argsort(population.is_reference[units], kind="stable")]
        groups = [str((population.groups or [])[each]) for each in population.identity[units]] if grouped else None
        return cls(population.sided(units)[0], population.shape_of(units).probes, groups)

    @property
    def is_reference(self) -> np.ndarray | None:
        """Each unit's side, if there are two."""
        return None if self.probes is None else np.arange(len(self.vectors)) >= self.probes


def as_given(first: Any, references: Any) -> Chosen:
    """Units that the caller has chosen."""
    probes = _checked(first, "calibration")
    if references is None:
        return Chosen(probes)
    others = _checked(references, "references")
    if probes.shape[1] != others.shape[1] or not (len(probes) and len(others)):
        raise ValueError(
            f"calibration and references need rows of one width, found {tuple(probes.shape)} and {tuple(others.shape)}."
        )
    return Chosen(torch.cat([probes, others.to(probes.device)]), len(probes))


def from_roles(
    roles: Mapping[str, Rows], seed: int, template_size: int | None, per_group: bool
) -> tuple[Chosen, Chosen | None]:
    """The calibration units and the cohort, from the rows of roles that must share no identity."""
    if per_group and not roles["calibration"].groups:
        raise ValueError("`per_group` needs the group of every calibration identity. Give `groups`.")
    population = population_of(roles, seed, template_size)
    units = population.representatives(population.of_role("calibration"))
    if population.two_sided and not population.shape_of(units).pairs():
        raise ValueError("Calibration needs probes and references, of distinct identities. Check `sides`.")
    return Chosen.of(population, units, grouped=per_group), _cohort_of(population)


def population_of(roles: Mapping[str, Rows], seed: int, template_size: int | None) -> Population:
    """The population of some roles, with a warning for each doubt about their labels."""
    intake = take_in(roles, options.whole("seed", seed, 0), template_size)
    for warning in intake.label_warnings:
        warnings.warn(warning, stacklevel=4)
    return intake.population


def given_cohort(cohort: Any, calibrating: Tensor, two_sided: bool) -> Chosen | None:
    """A cohort that comes apart from the calibration identities: embeddings, or a mapping with a step's keys."""
    if cohort is None:
        return None
    chosen = None
    if isinstance(cohort, Mapping):
        named = {"identities": range(len(cohort.get("embeddings", ()))), **cohort}
        chosen = _cohort_of(take_in({"cohort": Rows.given_as("cohort", named)}, 0).population)
    chosen = chosen or Chosen(_checked(cohort, "cohort"))
    if two_sided != (chosen.probes is not None):
        raise ValueError(
            "Calibration has two sides, so the cohort needs them too: give it as a mapping with embeddings and sides."
            if two_sided
            else "The cohort has sides, and calibration does not. Give them for both or for neither."
        )
    # Without the identities of both, equal rows are the only sign of an overlap.
    own, theirs = (hashing.row_keys(each.cpu().numpy()) for each in (chosen.vectors, calibrating))
    if shared := int(np.isin(own, theirs).sum()):
        warnings.warn(
            f"{shared:,} cohort rows equal samples of the calibration identities. An overlap voids the guarantee, and "
            "can multiply the FAR many times: take the cohort from other identities.",
            stacklevel=3,
        )
    return chosen


def _cohort_of(population: Population) -> Chosen | None:
    units = population.spread_over(population.of_role("cohort"), options.MAX_COHORT, options.MAX_COHORT)
    return Chosen.of(population, units) if len(units) else None


def _checked(embeddings: Any, name: str) -> Tensor:
    vectors = exact.quantise(exact.as_matrix(embeddings, name))
    exact.require_directions(vectors, name)
    return vectors

"""Choosing a verifier's units: one sample of each calibration identity, and its cohort."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cove_lightning.core import exact, hashing, options
from cove_lightning.core.intake import take_in
from cove_lightning.core.population import Population
from cove_lightning.core.rows import Rows, require_same_width
from cove_lightning.core.scores import Score, make_score, needs_cohort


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
    """A verifier's cohort, which comes apart from its calibration identities."""
    if (chosen := _read_cohort(cohort)) is None:
        return None
    if two_sided != (chosen.probes is not None):
        raise ValueError(
            "Calibration has two sides, so the cohort needs them too: give it as a mapping with embeddings and sides."
            if two_sided
            else "The cohort has sides, and calibration does not. Give them for both or for neither."
        )
    warn_of_overlap(chosen.vectors, calibrating)
    return chosen


def cohort_apart_from(cohort: Any, others: Sequence[Rows]) -> Chosen | None:
    """A gallery's cohort, which must share no identity with some other rows."""
    if (chosen := _read_cohort(cohort)) is None:
        return None
    named = Rows.given_as("cohort", cohort).identities if isinstance(cohort, Mapping) and "identities" in cohort else []
    for rows in others:
        if shared := set(named).intersection(rows.identities):
            raise ValueError(
                f"The cohort shares {len(shared):,} identities with the gallery or its calibration, such as "
                f"{min(shared)!r}. The guarantee needs them disjoint."
            )
        warn_of_overlap(chosen.vectors, rows.vectors)
    return chosen


def warn_of_overlap(cohort: Tensor, others: Tensor) -> None:
    """Without the identities of both, equal rows are the only sign of an overlap."""
    own, theirs = (hashing.row_keys(each.cpu().numpy()) for each in (cohort, others))
    if shared := int(np.isin(own, theirs).sum()):
        warnings.warn(
            f"{shared:,} cohort rows equal samples of the identities that are scored. An overlap voids the guarantee, "
            "and can multiply the false accepts many times: take the cohort from other identities.",
            stacklevel=4,
        )


def score_with(name: str, cohort: Chosen | None, top_k: int | None, like: Tensor) -> Score:
    """The named score for such units, with its cohort on their device."""
    if cohort is None:
        return make_score(name, top_k=top_k)
    require_same_width([like, cohort.vectors])
    score = make_score(name, cohort.vectors.to(like.device), cohort.is_reference, top_k=top_k)
    if not needs_cohort(name):
        raise ValueError(f"The {name} score takes no cohort. Choose csls or snorm, or leave the cohort out.")
    return score


def _read_cohort(cohort: Any) -> Chosen | None:
    """From embeddings, or a mapping with a step's keys."""
    if not isinstance(cohort, Mapping):
        return None if cohort is None else Chosen(_checked(cohort, "cohort"))
    named = {"identities": range(len(cohort.get("embeddings", ()))), **cohort}
    return _cohort_of(take_in({"cohort": Rows.given_as("cohort", named)}, 0).population)


def _cohort_of(population: Population) -> Chosen | None:
    units = population.spread_over(population.of_role("cohort"), options.MAX_COHORT, options.MAX_COHORT)
    return Chosen.of(population, units) if len(units) else None


def _checked(embeddings: Any, name: str) -> Tensor:
    vectors = exact.quantise(exact.as_matrix(embeddings, name))
    exact.require_directions(vectors, name)
    return vectors

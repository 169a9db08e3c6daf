"""The cohort of a verifier or a gallery, and the checks that keep it apart from everyone who is scored."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from cove_lightning.core import options
from cove_lightning.core.feedback import counted
from cove_lightning.core.intake import build_population
from cove_lightning.core.population import Population
from cove_lightning.core.rows import has_identities, require_same_width
from cove_lightning.core.scoring import exact
from cove_lightning.core.scoring.scores import Score, make_score, needs_cohort
from cove_lightning.core.scoring.whitening import Whitening
from cove_lightning.core.warning_classes import GuaranteeWarning, warn
from cove_lightning.deploy.arguments import rows_of_pool

NO_COHORT = "The {} score takes no `cohort`. Choose whitened, csls or snorm, or leave it out."


@dataclass(frozen=True)
class Cohort:
    """The quantised units that a score describes samples by. With two sides, the first `probes` of them are probes.

    Attributes:
        identities: Their names. It is empty if they came without any, and None if a stored file has lost them.
        whitening: The map that was fitted on them, if it was stored.
    """

    vectors: Tensor
    probes: int | None = None
    identities: frozenset[str] | None = frozenset()
    whitening: Whitening | None = None

    @classmethod
    def from_argument(cls, cohort: Any, seed: int) -> "Cohort | None":
        """The argument `cohort`: embeddings alone, `(embeddings, identities)`, or a mapping with a step's keys."""
        if cohort is None:
            return None
        if isinstance(cohort, float):
            raise ValueError(
                f"Here `cohort` must be samples of other identities, not a fraction of them. Found {cohort!r}."
            )
        rows = rows_of_pool("cohort", cohort, needs_identities=False)
        found = cls.from_population(build_population({"cohort": rows}, seed).population)
        return found if has_identities(cohort) else found and replace(found, identities=frozenset())

    @classmethod
    def from_population(cls, population: Population) -> "Cohort | None":
        """Units spread over those identities of a population that came as its cohort, if any did."""
        members = population.identities_in_role("cohort")
        if not len(members):
            return None
        units = population.probes_first(population.sample_evenly(members, options.MAX_COHORT, options.MAX_COHORT))
        names = frozenset(population.names[member] for member in members)
        return cls(population.vectors_and_sides(units)[0], population.shape_of(units).probes, names)

    @classmethod
    def stored_in(
        cls, tensors: Mapping[str, Tensor], probes: int | None, identities: frozenset[str] | None = frozenset()
    ) -> "Cohort | None":
        """Return the cohort among the stored tensors, or None if their score has none."""
        return (
            cls(tensors["cohort"], probes, identities, Whitening.from_tensors(tensors)) if "cohort" in tensors else None
        )

    def require_sides(self, two_sided: bool) -> None:
        """Refuse a cohort that has sides where calibration has none, or the reverse."""
        if two_sided != (self.probes is not None):
            raise ValueError(
                "Calibration has two sides, so the cohort needs them too: give it as a mapping with embeddings and "
                "sides."
                if two_sided
                else "The cohort has sides, and calibration does not. Give them for both or for neither."
            )

    def require_apart(self, identities: Iterable[str]) -> None:
        """Refuse to enrol, or to calibrate a gallery on, an identity of this cohort."""
        if self.identities is None:
            warn(
                "This gallery was saved without the names of its cohort, so it cannot check for them. Enrolling one "
                "would void the guarantee. Build it again to have that checked.",
                GuaranteeWarning,
            )
        elif shared := self.identities.intersection(identities):
            raise ValueError(
                f"The cohort shares {counted(len(shared), 'identity')} with the gallery or its calibration, such as "
                f"{min(shared)!r}. The guarantee needs other identities in the cohort."
            )


def require_other_rows(cohort: Tensor, scored: Tensor, name: str, describe: Callable[[int], object] = str) -> None:
    """Refuse a cohort that holds any quantised row of the argument `name`, whatever its label."""
    if len(shared := np.flatnonzero(exact.are_among(scored, cohort))):
        raise ValueError(
            f"The cohort also holds {counted(len(shared), 'row')} of {name}, such as row {describe(int(shared[0]))}. "
            "That voids the guarantee, and can multiply the false accepts many times. Take the cohort from other "
            "identities, or leave these rows out of one of the two."
        )


def score_with(name: str, cohort: Cohort | None, top_k: int | None, like: Tensor) -> Score:
    """The named score for units `like` these, with its cohort on their device."""
    if cohort is None:
        return make_score(name, top_k=top_k)
    require_same_width([like, cohort.vectors])
    is_reference = None if cohort.probes is None else np.arange(len(cohort.vectors)) >= cohort.probes
    score = make_score(name, cohort.vectors.to(like.device), is_reference, top_k=top_k, stored=cohort.whitening)
    if not needs_cohort(name):
        raise ValueError(NO_COHORT.format(name))
    return score


def tensors_of(score: Score) -> dict[str, Tensor]:
    """What to store of a score: its cohort and its map, where it has them."""
    tensors = {} if score.cohort is None else {"cohort": score.cohort}
    return tensors | (score.whitening.tensors() if score.whitening else {})

"""The rules of a 1:N search. Each is a threshold on a probe's best score, set by n calibration scores.

A calibration score is one sample's best score against the gallery without its own identity. The rules differ in
which samples those are. docs/proofs.md has the proofs.
"""

from dataclasses import dataclass
from math import ceil
from typing import Any, ClassVar

from cove_lightning.core.budgets import clopper_pearson_order, largest_count, largest_passing, least_passing

LEAST_COUNTED = 10_000


@dataclass(frozen=True)
class SearchRule:
    """A rule that keeps a search's false-positive identification rate within `fpir`.

    Attributes:
        calibrates_on: Whose samples give the calibration scores.
        assumption: What must be true for the FPIR to hold.
    """

    fpir: float
    confidence: float | None = None

    name: ClassVar[str]
    calibrates_on: ClassVar[str]
    assumption: ClassVar[str]

    @property
    def promise(self) -> str:
        """What the rule promises about its FPIR, in a few words."""
        return "valid" if self.confidence is None else f"valid at {100 * self.confidence:g}%"

    def rank(self, at_least: Any) -> Any:
        """Return a probe's rank, given how many calibration scores are at least its best. It takes arrays too."""
        raise NotImplementedError

    def budget(self, size: int) -> int:
        """Return the worst rank that counts as a match, with `size` calibration scores."""
        return largest_count(self.fpir, size + 1)

    def depth(self, size: int) -> int:
        """Return k such that a match must beat the k-th highest calibration score, or 0 if nothing can match."""
        budget = self.budget(size)
        return largest_passing(lambda order: self.rank(order - 1) <= budget, budget)

    def level(self, size: int) -> float:
        """Return the bound on the mean FPIR, with `size` calibration scores."""
        return self.budget(size) / (size + 1) if self.depth(size) else 0.0

    def identities_needed(self, depth: int = 1) -> int:
        """Return the fewest calibration scores that give at least this `depth`. At 1, a match is possible."""
        return least_passing(lambda size: self.depth(size) >= depth)

    @property
    def most_counted(self) -> int | None:
        """The most identities that give a calibration score. This keeps the cost linear in the gallery's size."""
        return max(LEAST_COUNTED, ceil(20 / self.fpir))


class Strangers(SearchRule):
    """Calibrates on identities that are not enrolled. Given the gallery, their best scores are exchangeable."""

    name, calibrates_on = "strangers", "identities that are not enrolled"
    assumption = "Future strangers are sampled and captured like the calibration strangers."
    most_counted = None

    def rank(self, at_least: Any) -> Any:
        return at_least + 1

    def budget(self, size: int) -> int:
        if self.confidence is None:
            return super().budget(size)
        return clopper_pearson_order(self.fpir, size, self.confidence)


class GallerysOwn(SearchRule):
    """Calibrates on the gallery itself, which holds one sample of each identity. This costs one more rank."""

    name, calibrates_on = "gallery", "enrolled identities"
    assumption = (
        "Future strangers are sampled and captured like the enrolled samples, and no identity is enrolled under two "
        "names."
    )

    def rank(self, at_least: Any) -> Any:
        return at_least + 2


class EnrolledProbes(SearchRule):
    """Calibrates on one sample of each enrolled identity, where neither of the other rules applies.

    >>> [EnrolledProbes(budget / 10_000).depth(9_999) for budget in (2, 4, 8, 10, 80, 1000)]
    [1, 2, 5, 6, 68, 956]
    """

    name, calibrates_on = "enrolled", "enrolled identities with a calibration sample"
    assumption = (
        "Future strangers are sampled and captured like the calibration samples of the enrolled identities, and would "
        "have references like theirs."
    )

    def rank(self, at_least: Any) -> Any:
        # A float64 root is exact for squares this small.
        return at_least + 1 + (1 + (8 * at_least + 1) ** 0.5 // 1) // 2


SEARCH_RULES: dict[str, type[SearchRule]] = {rule.name: rule for rule in (Strangers, GallerysOwn, EnrolledProbes)}


def choose_search_rule(
    fpir: float, confidence: float | None = None, *, strangers: int = 0, probed: int = 0, sole_samples: bool = False
) -> SearchRule:
    """Choose a gallery's rule from counts alone. No rule mixes strangers with enrolled identities.

    Args:
        strangers, probed: The numbers of identities with a calibration sample, outside the gallery and in it.
        sole_samples: Whether the calibration samples are the gallery itself, which holds one of each identity.
    """
    if sole_samples:
        return GallerysOwn(fpir)
    outside, inside = Strangers(fpir, confidence), EnrolledProbes(fpir)
    if confidence is not None or outside.depth(strangers):
        return outside
    counted = min(probed, inside.most_counted or probed)
    # Where neither reaches, the one that is nearer to it explains why.
    return inside if inside.depth(counted) or counted >= 2 * strangers else outside

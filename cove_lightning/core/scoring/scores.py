"""Symmetric scores. Each is an exact dot product, which a cohort of other identities may whiten or adjust."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cove_lightning.core import options
from cove_lightning.core.budgets import Shape
from cove_lightning.core.scoring import exact
from cove_lightning.core.scoring.whitening import Whitening

CSLS_NEIGHBOURS = 10
COHORT_BLOCK_VALUES = 1 << 21


class Score:
    """The cosine score, and the base of the others. A *raw* score is on the scale of the integer dot product.

    Attributes:
        is_cosine: Whether a raw score is the plain dot product of two units, so that screening applies.
        whitening: The transform of quantised rows before they are scored, if there is one.
    """

    name = "cosine"
    is_cosine = True

    def __init__(
        self,
        cohort: Tensor | None = None,
        cohort_is_reference: np.ndarray | None = None,
        top_k: int | None = None,
        whitening: Whitening | None = None,
    ) -> None:
        self.cohort = cohort
        self.cohort_is_reference = cohort_is_reference
        self.top_k = top_k
        self.whitening = whitening

    def units(self, vectors: Tensor, is_reference: np.ndarray | None = None) -> "Units":
        """Prepare quantised rows for scoring, with each row's side if there are two."""
        return self.units_from_transformed(self.transform(vectors), is_reference)

    def transform(self, vectors: Tensor) -> Tensor:
        """Whiten quantised rows if the score does so, and otherwise return them unchanged."""
        return vectors if self.whitening is None else self.whitening.apply(vectors)

    def units_from_transformed(self, vectors: Tensor, is_reference: np.ndarray | None = None) -> "Units":
        """Prepare rows for scoring that have already been through `transform`."""
        return Units(self, vectors, vectors.new_empty((len(vectors), 0), dtype=torch.float64), is_reference)

    def lacks_direction(self, vectors: Tensor) -> np.ndarray:
        """Return which quantised rows cannot be scored: those that are all zeros, before or after whitening."""
        lacking = exact.are_zero(vectors)
        return lacking if self.whitening is None else lacking | exact.are_zero(vectors - self.whitening.mean.short())

    def require_directions(self, vectors: Tensor, name: str, describe: Callable[[int], object] = str) -> None:
        """Refuse quantised rows that cannot be scored. `describe` names a row for the message."""
        exact.require_directions(vectors, name, describe)
        if self.whitening is not None and len(rows := np.flatnonzero(self.lacks_direction(vectors))):
            raise ValueError(
                f"{name}: row {describe(int(rows[0]))} equals the mean of the cohort, so whitening makes it zero. "
                "Give a cohort of other identities, and check that the encoder has not collapsed."
            )

    def adjust(self, dots: Tensor, left: Tensor, right: Tensor) -> Tensor:
        """Turn dot products into raw scores, given their units' statistics along the last axis."""
        return dots

    def divisor(self, width: int) -> float:
        """Return what a raw score is divided by before users see it."""
        return exact.scale(width) ** 2


class Whitened(Score):
    """The cosine of two rows after `Whitening`. Probes and references share one transform."""

    name = "whitened"


class CohortScore(Score):
    """A score adjusted by statistics of each unit's dot products with the cohort, or with its opposite side."""

    cohort: Tensor
    is_cosine = False

    def units_from_transformed(self, vectors: Tensor, is_reference: np.ndarray | None = None) -> "Units":
        if is_reference is None or self.cohort_is_reference is None:
            return Units(self, vectors, self._statistics(vectors, self.cohort), is_reference)
        side, other = torch.from_numpy(is_reference), torch.from_numpy(self.cohort_is_reference)
        parts = (
            self._statistics(vectors[~side], self.cohort[other]),
            self._statistics(vectors[side], self.cohort[~other]),
        )
        in_given_order = torch.from_numpy(np.argsort(np.argsort(is_reference, kind="stable")))
        return Units(self, vectors, torch.cat(parts)[in_given_order], is_reference)

    def _statistics(self, vectors: Tensor, cohort: Tensor) -> Tensor:
        cohort = cohort.float()
        blocks = vectors.split(max(1, COHORT_BLOCK_VALUES // len(cohort)))
        return torch.cat([self.describe(exact.products(block, cohort)) for block in blocks])

    def describe(self, dots: Tensor) -> Tensor:
        """Return a row of float64 statistics for each unit, independent of the batch and the cohort's order."""
        raise NotImplementedError


class CSLS(CohortScore):
    """Ten times 2 s(u, v) - r(u) - r(v), which is an integer and so exact in float64."""

    name = "csls"

    def describe(self, dots: Tensor) -> Tensor:
        return dots.topk(CSLS_NEIGHBOURS, dim=1).values.double().sum(dim=1, keepdim=True)

    def adjust(self, dots: Tensor, left: Tensor, right: Tensor) -> Tensor:
        return dots.double().mul_(2 * CSLS_NEIGHBOURS).sub_(left[..., 0]).sub_(right[..., 0])

    def divisor(self, width: int) -> float:
        return CSLS_NEIGHBOURS * super().divisor(width)


class SNorm(CohortScore):
    """The mean of a pair's two z-scores, each against one unit's cohort scores or the top k of them."""

    name = "snorm"

    def describe(self, dots: Tensor) -> Tensor:
        if self.top_k is not None:
            dots = dots.topk(self.top_k, dim=1, sorted=False).values
        # Integer sums are the same in any order. Centred, the squares of the largest cohort fit int64.
        steps, count = dots.long(), dots.shape[1]
        centre = steps.sum(dim=1) // count
        steps -= centre[:, None]
        # A GPU would multiply by the reciprocal of a plain number, and round differently from a CPU.
        counts = torch.full_like(centre, count, dtype=torch.float64)
        offset = steps.sum(dim=1).double() / counts
        variance = steps.mul_(steps).sum(dim=1).double() / counts - offset * offset
        return torch.stack([centre + offset, exact.square_root(variance.clamp(min=1))], dim=1)

    def adjust(self, dots: Tensor, left: Tensor, right: Tensor) -> Tensor:
        dots = dots.double()
        towards_left = (dots - left[..., 0]).div_(left[..., 1])
        return towards_left.add_(dots.sub_(right[..., 0]).div_(right[..., 1]))

    def divisor(self, width: int) -> float:
        return 2.0


_SCORES = {score.name: score for score in (Score, CSLS, SNorm, Whitened)}


def needs_cohort(name: str) -> bool:
    """Return whether the named score is computed against a cohort."""
    return name != Score.name


def make_score(
    name: str,
    cohort: Tensor | None = None,
    is_reference: np.ndarray | None = None,
    *,
    top_k: int | None = None,
    stored: Whitening | None = None,
) -> Score:
    """Build the named score, from a quantised cohort and its sides where the score needs them.

    Args:
        stored: For the whitened score, the transform that was fitted on this cohort before.
    """
    top_k = options.check_cohort_top_k(options.check_choice("score", name, _SCORES), top_k)
    if not needs_cohort(name):
        return Score()
    if cohort is None:
        raise ValueError(f"The {name} score needs a `cohort`: samples of identities outside calibration and trials.")
    options.check_integer("The number of cohort samples", len(cohort), options.MIN_COHORT, options.MAX_COHORT)
    if name == Whitened.name:
        return Whitened(cohort, is_reference, whitening=stored or Whitening.fit(cohort))
    fewest, where = len(cohort), ""
    if is_reference is not None:
        fewest, where = min(int(is_reference.sum()), int((~is_reference).sum())), " on one side"
        options.check_integer("The number of cohort samples on each side", fewest, options.MIN_COHORT)
    if top_k is not None and top_k > fewest:
        raise ValueError(f"cohort_top_k is {top_k}, but the cohort has only {fewest} samples{where}.")
    return _SCORES[name](cohort, is_reference, top_k)


@dataclass(frozen=True)
class Units:
    """Quantised samples or templates, with the statistics that their score needs and, if there are two, their sides."""

    score: Score
    vectors: Tensor
    statistics: Tensor
    is_reference: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.vectors)

    def __getitem__(self, index: slice | np.ndarray) -> "Units":
        sides = None if self.is_reference is None else self.is_reference[index]
        rows = index if isinstance(index, slice) else torch.as_tensor(index, device=self.vectors.device)
        if isinstance(rows, Tensor) and rows.ndim == 1 and rows.dtype in (torch.int32, torch.int64):
            # This copies whole rows, several times faster than indexing does.
            return Units(self.score, self.vectors.index_select(0, rows), self.statistics.index_select(0, rows), sides)
        return Units(self.score, self.vectors[rows], self.statistics[rows], sides)

    @property
    def shape(self) -> Shape:
        """The shape of the calibration set that these units would make."""
        return Shape(len(self), None if self.is_reference is None else int((~self.is_reference).sum()))

    def joined(self, other: "Units") -> "Units":
        """Return these units and then those of `other`, without sides."""
        return Units(
            self.score, torch.cat([self.vectors, other.vectors]), torch.cat([self.statistics, other.statistics])
        )

    def to_float(self) -> "Units":
        """Return the units in float32, which saves a conversion each time they are scored."""
        return Units(self.score, self.vectors.float(), self.statistics, self.is_reference)

    def score_matrix(self, other: "Units", out: Tensor | None = None) -> Tensor:
        """Return the raw score of every unit with every unit of `other`. It may use the float32 memory `out`."""
        dots = exact.products(self.vectors, other.vectors, out)
        if self.score.is_cosine:
            return dots
        return self.score.adjust(dots, self.statistics.unsqueeze(-2), other.statistics.unsqueeze(-3))

    def score_pairs(self, other: "Units") -> Tensor:
        """Return the raw score of each unit with the unit at the same position in `other`."""
        return self.score.adjust(exact.paired_products(self.vectors, other.vectors), self.statistics, other.statistics)

    def to_user_scale(self, raw: np.ndarray) -> np.ndarray:
        """Convert raw scores to the scale that users see. A cosine that rounding lifts over 1 is clipped."""
        scores = np.asarray(raw, dtype=np.float64) / self.score.divisor(self.vectors.shape[-1])
        return scores.clip(-1, 1) if self.score.is_cosine else scores

"""What the engine found, as plain values."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cove_lightning.core.rules import Rule
from cove_lightning.core.rules.best_score import SearchRule
from cove_lightning.report.records import Diagnostics, GroupResult, ListedTrials, MetricCounts, Mistakes, Separation

# Sums of weights are rounded, so a rate that equals a bound can come out a hair over it.
ROUNDING = 1 + 1e-9


@dataclass(frozen=True)
class Rate:
    """A rate in each draw. A draw with no trial has NaN, whatever the scores.

    Attributes:
        shared_error: The standard error from sampling that all draws share, which more draws do not shrink.
    """

    by_draw: np.ndarray
    shared_error: float = 0.0

    @property
    def mean(self) -> float | None:
        """The mean over draws. An estimate from sampled loads can stray past 0 or 1, and is then clipped."""
        return float(np.nanmean(self.by_draw).clip(0, 1)) if self._count else None

    @property
    def spread(self) -> float | None:
        """The standard deviation between draws."""
        return float(np.nanstd(self.by_draw, ddof=1)) if self._count > 1 else None

    @property
    def error(self) -> float | None:
        """The standard error of the mean."""
        spread = self.spread
        return None if spread is None else float(np.hypot(spread / self._count**0.5, self.shared_error))

    def share_over(self, bound: float) -> float | None:
        """Return the share of draws whose rate exceeds `bound`."""
        return float(np.mean(self.by_draw[np.isfinite(self.by_draw)] > bound * ROUNDING)) if self._count else None

    @property
    def _count(self) -> int:
        return int(np.isfinite(self.by_draw).sum())


@dataclass(frozen=True)
class Variation:
    """The standard error of a mean TAR that comes from which identities the data happens to hold.

    Attributes:
        identities: The number of identities that the TAR is a mean over.
        freedom: The degrees of freedom of the error.
    """

    error: float
    identities: int
    freedom: float


@dataclass(frozen=True)
class Figures:
    """The TAR and FAR of one rule at one target FAR.

    Attributes:
        sampled: Whether any figure rests on a sample of the trials.
        identities_tried: For each draw, the number of identities that its TAR is a mean over.
    """

    tar: Rate
    far: Rate
    sampled: bool
    identities_tried: np.ndarray
    variation: Variation | None = None


@dataclass(frozen=True)
class SearchFigures:
    """The rates of one search rule at one FPIR. `reweighted` is the DIR under each reweighting, if asked for."""

    dir: Rate
    fpir: Rate
    wrong_match: Rate
    sampled: bool
    reweighted: np.ndarray | None


@dataclass(frozen=True)
class Sampling:
    """How the trials were sampled, where there were too many to score.

    Attributes:
        genuine: The numbers of samples and identities kept, and the most samples of one identity, if any were left out.
        impostors: For each FAR that was measured on subsets of the samples, the sizes of those subsets.
        ranked: The most trials of a kind that a draw expects to rank under one rule, if it does not rank them all.
        cells: Under `per_group`, the number of cells whose trials were sampled.
        cross_cells: The number of cells between two groups that were measured, if not all were.
    """

    genuine: tuple[int, int, int] | None = None
    impostors: dict[float, list[int]] = field(default_factory=dict)
    ranked: int | None = None
    cells: int = 0
    cross_cells: int | None = None


class Reweighted(NamedTuple):
    """Under each reweighting of the identities, the weight of the genuine trials accepted and of all of them."""

    accepted: np.ndarray
    tried: np.ndarray

    @property
    def tars(self) -> np.ndarray:
        """The TAR under each reweighting."""
        return self.accepted / self.tried


@dataclass(frozen=True)
class StandardMetrics:
    """The figures over all pairs that carry no guarantee, by their keys in a report, and the CMC curve."""

    values: dict[str, float]
    counts: MetricCounts
    cmc: list[tuple[int, float]]


@dataclass(frozen=True, kw_only=True)
class Measurements:
    """Everything that the engine measured for one protocol.

    Attributes:
        figures: The TAR and FAR of each rule that could be run.
        cells: Each rule's figures within each group, under `per_group`.
        searches: The figures of each FPIR in reach, among those asked for and those of the curve.
        tied: Whether a long run of equal scores spans the strictest FAR's budget.
        copy_share: The share of the genuine trials whose two embeddings are equal.
        zoo_indices: By FAR, the tail's zoo index, where diagnostics or a FAR over its level call for it.
        reweighted: By FAR, COVE's TAR under each reweighting of the identities, if that was asked for.
        standard, listed: The figures without a guarantee, over all pairs and on a trial list.
    """

    figures: dict[Rule, Figures] = field(default_factory=dict)
    cells: dict[str, dict[Rule, Figures]] = field(default_factory=dict)
    searches: dict[SearchRule, SearchFigures] = field(default_factory=dict)
    groups: list[GroupResult] = field(default_factory=list)
    sampling: Sampling = Sampling()
    tied: bool = False
    copy_share: float | None = None
    shift_p_value: float | None = None
    zoo_indices: dict[float, float | None] = field(default_factory=dict)
    diagnostics: Diagnostics | None = None
    reweighted: dict[float, Reweighted] = field(default_factory=dict)
    separation: Separation | None = None
    mistakes: Mistakes | None = None
    standard: StandardMetrics | None = None
    listed: ListedTrials | None = None

    def tar(self, rule: Rule) -> float | None:
        """Return a rule's mean TAR, or None if it has none."""
        return self.figures[rule].tar.mean if rule in self.figures else None

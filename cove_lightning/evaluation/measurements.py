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
    """A rate in each draw. A draw that leaves no trial to make has NaN, whatever the scores.

    Attributes:
        shared_error: From sampling that all draws share, so that more draws do not shrink it.
    """

    by_draw: np.ndarray
    shared_error: float = 0.0

    @property
    def mean(self) -> float | None:
        """The mean over draws."""
        return float(np.nanmean(self.by_draw)) if self._count else None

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
        """The share of draws that exceed a bound."""
        return float(np.mean(self.by_draw[np.isfinite(self.by_draw)] > bound * ROUNDING)) if self._count else None

    @property
    def _count(self) -> int:
        return int(np.isfinite(self.by_draw).sum())


@dataclass(frozen=True)
class Variation:
    """The standard error that a mean TAR has from which identities the data holds.

    Attributes:
        identities: How many it is a mean over.
        freedom: The degrees of freedom of that error.
    """

    error: float
    identities: int
    freedom: float


@dataclass(frozen=True)
class Figures:
    """One rule at one FAR.

    Attributes:
        sampled: Whether any figure rests on a sample of the trials.
        identities_tried: For each draw, the identities that its TAR is a mean over.
    """

    tar: Rate
    far: Rate
    sampled: bool
    identities_tried: np.ndarray
    variation: Variation | None = None


@dataclass(frozen=True)
class SearchFigures:
    """One search rule at one FPIR. `reweighted` is the DIR under each reweighting, if that was asked for."""

    dir: Rate
    fpir: Rate
    wrong_match: Rate
    sampled: bool
    reweighted: np.ndarray | None


@dataclass(frozen=True)
class Sampling:
    """Which trials stood in for all of them.

    Attributes:
        genuine: The samples, the identities and the most samples of one identity, if any were left out.
        impostors: For each FAR that was measured on a part, the sizes of those parts in samples.
        cells, cross_cells: Under `per_group`, how many cells had their trials sampled; and how many cells between two
            groups were measured, if not all were.
    """

    genuine: tuple[int, int, int] | None = None
    impostors: dict[float, list[int]] = field(default_factory=dict)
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
    """The outcome of one protocol.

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
        """A rule's mean TAR, or None where there is none."""
        return self.figures[rule].tar.mean if rule in self.figures else None

"""The part of an evaluation that is calibrated by itself, and its draws."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median_low

import numpy as np

from cove_lightning.core import trial_pairs
from cove_lightning.core.budgets import Shape
from cove_lightning.core.population import NO_UNIT, Population
from cove_lightning.core.rules import Cove, Rule
from cove_lightning.core.scoring.scores import Score, Units
from cove_lightning.evaluation.settings import Settings

# On up to so many units, every trial that is measured gets its exact decision in every draw.
MOST_EXACT_UNITS = 20_000
# No pass over pairs of units takes more units than this.
MOST_UNITS = 1 << 17


@dataclass(frozen=True, kw_only=True)
class Cell:
    """A *cell* is data that is calibrated by itself: all of it or, under `per_group`, a group or a pair of groups.

    A *draw* is one random calibration set. Its trials are the pairs among the identities that it leaves out.

    Attributes:
        calibrating, tried: The identities that may calibrate and be tried. They are the same under the random split.
        drawn: For each draw, the identities that it takes out of the trials.
        draws: For each draw, its calibration units: probes first, and otherwise in random order.
        share: The share of the engine's memory and time that the cell may take.
    """

    settings: Settings
    population: Population
    score: Score
    calibrating: np.ndarray
    tried: np.ndarray
    drawn: Sequence[np.ndarray]
    draws: Sequence[np.ndarray]
    share: float = 1.0
    statistics_from: tuple["Cell", np.ndarray] | None = None

    @cached_property
    def units(self) -> Units:
        """Every unit, ready to be scored. A subset keeps the cohort statistics that it has in the whole."""
        if self.statistics_from is None:
            return self.score.units(self.population.vectors, self.population.is_reference)
        whole, units = self.statistics_from
        return replace(whole.units[units], is_reference=self.population.is_reference)

    @cached_property
    def shapes(self) -> list[Shape]:
        """The shape of each draw."""
        return [self.population.shape_of(units) for units in self.draws]

    @cached_property
    def _shape_counts(self) -> Counter[Shape]:
        return Counter(self.shapes)

    @cached_property
    def shape(self) -> Shape:
        """The shape of the median draw."""
        return sorted(self.shapes, key=lambda shape: shape.pairs(1))[(len(self.shapes) - 1) // 2]

    @cached_property
    def samples_loads(self) -> bool:
        """Whether each draw ranks only a sample of its trials, because that costs less than a pass over all pairs.

        No FAR or rule plays a part in this, so that asking for one cannot change the TAR of another.
        """
        population = self.population
        # Groups that share this cell each get figures, and a small group's would rest on a few ranked trials.
        is_shared_by_groups = population.groups and not self.settings.per_group
        if len(population) <= MOST_EXACT_UNITS or is_shared_by_groups:
            return False
        all_pairs = population.shape_of(np.arange(len(population))).pairs()
        return len(self.draws) * self.shape.pairs() < all_pairs * min(MOST_UNITS / len(population), 1) ** 2

    def level(self, rule: Cove) -> float:
        """Return a rule's mean level over the draws."""
        return sum(rule.level(shape) * (count / len(self.shapes)) for shape, count in self._shape_counts.items())

    def budget(self, rule: Rule) -> int:
        """Return a rule's median budget over the draws."""
        return median_low(rule.budget(shape) for shape in self.shapes)

    def depths(self, rules: Sequence[Rule]) -> list[int]:
        """Return the most calibration pairs that each rule reads in any draw, and skip rules that read none."""
        return [depth for rule in rules if (depth := max(map(rule.depth, self._shape_counts))) > 0]

    def reaches(self, rule: Rule) -> bool:
        """Return whether a rule can accept anything in at least one draw."""
        return any(map(rule.reaches, self._shape_counts))

    def tried_in(self, draw: int) -> np.ndarray:
        """Return a mask of the identities that a draw's trials use."""
        tried = self._may_be_tried.copy()
        tried[self.drawn[draw]] = False
        return tried

    @cached_property
    def _may_be_tried(self) -> np.ndarray:
        return np.isin(np.arange(len(self.population.names)), self.tried)

    @cached_property
    def impostor_pairs(self) -> np.ndarray:
        """For each draw, the number of pairs of identities that can make an impostor trial."""
        present = self.population.run_counts > 0
        return np.array([trial_pairs.identity_pairs(present[self.tried_in(draw)]) for draw in range(len(self.draws))])

    def subset(self, units: np.ndarray, is_reference: np.ndarray | None, share: float) -> "Cell":
        """Return the cell of the given ascending units, under the same draws. A draw that lacks a side is emptied."""
        population, present = self.population.subset(units, is_reference)
        unit_at, identity_at = _positions(units, len(self.population)), _positions(present, len(self.population.names))
        draws = [_renumber(unit_at, each) for each in self.draws]
        if is_reference is not None:
            draws = [each[np.argsort(is_reference[each], kind="stable")] for each in draws]
            draws = [each if population.shape_of(each).pairs() else each[:0] for each in draws]
        return replace(
            self,
            population=population,
            calibrating=_renumber(identity_at, self.calibrating),
            tried=_renumber(identity_at, self.tried),
            drawn=[_renumber(identity_at, each) for each in self.drawn],
            draws=draws,
            share=share,
            statistics_from=(self, units),
        )


def _positions(members: np.ndarray, total: int) -> np.ndarray:
    positions = np.full(total, NO_UNIT, dtype=np.int32)
    positions[members] = np.arange(len(members))
    return positions


def _renumber(positions: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    found = positions.take(wanted)
    return found[found != NO_UNIT]

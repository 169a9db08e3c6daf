"""The cells of an evaluation that calibrates each group alone, and how much each counts in the whole."""

from dataclasses import dataclass
from functools import cached_property
from statistics import median_low

import numpy as np

from cove_lightning.core import hashing, trial_pairs
from cove_lightning.core.rules import Cove, Rule
from cove_lightning.evaluation.calibration_cells import Cell

# Every genuine trial is within a group. The cells between groups only add to the measured FAR, so they are sampled.
MOST_CROSS_CELLS = 12


@dataclass(frozen=True)
class Grouping:
    """A cell for each group that has identities to try, and cells between two groups.

    Attributes:
        cross_cells: Each with how many times it counts.
        sampled: Whether the crossings are a sample, each picked in proportion to its impostor pairs.
    """

    whole: Cell
    within: dict[str, Cell]
    cross_cells: list[tuple[Cell, float]]
    sampled: bool

    @classmethod
    def from_cell(cls, whole: Cell) -> "Grouping":
        """The cells of the groups that a population records."""
        population, groups = whole.population, whole.population.groups or []
        names = hashing.shuffle((str(groups[each]) for each in whole.tried), "cells", whole.settings.seed)
        index = {name: position for position, name in enumerate(names)}
        group = np.array([index.get(each or "", -1) for each in groups])
        group[np.setdiff1d(np.arange(len(group)), np.union1d(whole.calibrating, whole.tried))] = -1
        by_group = np.argsort(group[population.identity], kind="stable")
        _, *units = np.split(by_group, np.searchsorted(group[population.identity[by_group]], np.arange(len(names))))

        present = (population.run_counts[whole.tried] > 0).T
        with_probe, with_reference = (np.bincount(group[whole.tried], present[side]) for side in (0, -1))
        picked, sampled = _crossings(with_probe, with_reference, whole)
        share, sides = 1 / (len(names) + len(picked)), population.is_reference

        def between(first: int, second: int) -> Cell:
            probes, references = units[first], units[second]
            if sides is not None:
                probes, references = probes[~sides[probes]], references[sides[references]]
            both = np.union1d(probes, references)
            return whole.subset(both, np.isin(both, references), share)

        within = {name: units[index[name]] for name in sorted(names)}
        return cls(
            whole=whole,
            within={
                name: whole.subset(own, None if sides is None else sides[own], share) for name, own in within.items()
            },
            cross_cells=[(between(*pair), weight) for pair, weight in picked.items()],
            sampled=sampled,
        )

    @property
    def cells(self) -> list[Cell]:
        """The cells within groups, and then the crossings."""
        return [*self.within.values(), *(cell for cell, _ in self.cross_cells)]

    @cached_property
    def weights(self) -> np.ndarray:
        """Each cell's share of the impostor trials, with a column for each draw."""
        within = np.array([cell.impostor_pairs for cell in self.within.values()])
        across = np.array([weight * cell.impostor_pairs for cell, weight in self.cross_cells]).reshape(
            -1, within.shape[1]
        )
        across *= (self.whole.impostor_pairs - within.sum(axis=0)) / np.maximum(across.sum(axis=0), 1e-300)
        pairs = np.r_[within, across]
        return pairs / np.maximum(pairs.sum(axis=0), 1e-300)

    def level(self, rule: Cove) -> float:
        """A rule's mean level over the impostor trials and the draws."""
        levels = [[rule.level(shape) for shape in cell.shapes] for cell in self.cells]
        return min(float((self.weights * levels).sum() / max(self.weights.sum(), 1e-300)), rule.far)

    def budget(self, rule: Rule) -> int:
        """A rule's median budget over the groups."""
        return median_low(cell.budget(rule) for cell in self.within.values())

    def reaches(self, rule: Rule) -> bool:
        """Whether a rule can accept a genuine trial of some group in some draw."""
        return any(cell.reaches(rule) for cell in self.within.values())


def _crossings(probes: np.ndarray, references: np.ndarray, whole: Cell) -> tuple[dict[tuple[int, int], float], bool]:
    """The pairs of groups to measure and their weights, from each group's identities on each side."""
    two_sided, rows, columns = whole.population.two_sided, np.flatnonzero(probes), np.flatnonzero(references)
    count = trial_pairs.identity_pairs(np.c_[probes, references][:, : 1 + two_sided] > 0)
    if count <= MOST_CROSS_CELLS:
        return {(int(g), int(h)): 1.0 for g in rows for h in columns if g < h or (two_sided and g != h)}, False
    random = hashing.generator("crossings", whole.settings.seed)
    picked: dict[tuple[int, int], float] = {}
    outside = probes * (references.sum() - references)
    for first in random.choice(len(probes), MOST_CROSS_CELLS, p=outside / outside.sum()).tolist():
        others = references * (np.arange(len(references)) != first)
        second = int(random.choice(len(others), p=others / others.sum()))
        picked[first, second] = picked.get((first, second), 0.0) + 1 / (probes[first] * references[second])
    return picked, True

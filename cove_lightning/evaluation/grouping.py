"""Evaluation with `per_group`: a cell for each group and pair of groups, and their figures pooled into one."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from statistics import median_low

import numpy as np

from cove_lightning.core import hashing, trial_pairs
from cove_lightning.core.rules import Cove, Rule
from cove_lightning.evaluation.calibration_cells import Cell
from cove_lightning.evaluation.measurements import Figures, Measurements, Rate, Reweighted, Sampling, Variation

# Every genuine trial is within a group. The cells between groups only add to the measured FAR, so they are sampled.
MOST_CROSS_CELLS = 12


@dataclass(frozen=True)
class Grouping:
    """A cell for each group that has identities to try, and cells for the trials between two groups.

    Attributes:
        cross_cells: The cells between two groups, each with its sampling weight.
        sampled: Whether the cross cells are a sample, each picked in proportion to its impostor pairs.
    """

    whole: Cell
    within: dict[str, Cell]
    cross_cells: list[tuple[Cell, float]]
    sampled: bool

    @classmethod
    def from_cell(cls, whole: Cell) -> "Grouping":
        """Split the cell of all the data by its population's groups."""
        population, groups = whole.population, whole.population.groups or []
        names = hashing.shuffle((str(groups[each]) for each in whole.tried), "cells", whole.settings.seed)
        index = {name: position for position, name in enumerate(names)}
        group = np.array([index.get(each or "", -1) for each in groups])
        group[np.setdiff1d(np.arange(len(group)), np.union1d(whole.calibrating, whole.tried))] = -1
        by_group = np.argsort(group[population.identity], kind="stable")
        _, *units = np.split(by_group, np.searchsorted(group[population.identity[by_group]], np.arange(len(names))))

        present = (population.run_counts[whole.tried] > 0).T
        with_probe, with_reference = (np.bincount(group[whole.tried], present[side]) for side in (0, -1))
        picked, sampled = _cross_pairs(with_probe, with_reference, whole)
        share, sides = 1 / (len(names) + len(picked)), population.is_reference

        def between(first: int, second: int) -> Cell:
            probes, references = units[first], units[second]
            if sides is not None:
                probes, references = probes[~sides[probes]], references[sides[references]]
            both = np.union1d(probes, references)
            return whole.subset(both, np.isin(both, references), share)

        def within(own: np.ndarray) -> Cell:
            return whole.subset(own, None if sides is None else sides[own], share)

        group_cells = {name: within(units[index[name]]) for name in sorted(names)}
        return cls(whole, group_cells, [(between(*pair), weight) for pair, weight in picked.items()], sampled)

    @property
    def cells(self) -> list[Cell]:
        """The cells within groups, and then the cross cells."""
        return [*self.within.values(), *(cell for cell, _ in self.cross_cells)]

    @cached_property
    def weights(self) -> np.ndarray:
        """Each cell's share of the impostor trials, with a column for each draw."""
        within = np.array([cell.impostor_pairs for cell in self.within.values()])
        across = np.array([weight * cell.impostor_pairs for cell, weight in self.cross_cells])
        across = across.reshape(-1, within.shape[1])
        across *= (self.whole.impostor_pairs - within.sum(axis=0)) / np.maximum(across.sum(axis=0), 1e-300)
        pairs = np.r_[within, across]
        return pairs / np.maximum(pairs.sum(axis=0), 1e-300)

    def level(self, rule: Cove) -> float:
        """Return a rule's mean level over the impostor trials and the draws."""
        levels = [[rule.level(shape) for shape in cell.shapes] for cell in self.cells]
        return min(float((self.weights * levels).sum() / max(self.weights.sum(), 1e-300)), rule.far)

    def budget(self, rule: Rule) -> int:
        """Return a rule's median budget over the groups."""
        return median_low(cell.budget(rule) for cell in self.within.values())

    def reaches(self, rule: Rule) -> bool:
        """Return whether a rule can accept a genuine trial in at least one group and draw."""
        return any(cell.reaches(rule) for cell in self.within.values())


def _cross_pairs(probes: np.ndarray, references: np.ndarray, whole: Cell) -> tuple[dict[tuple[int, int], float], bool]:
    """Pick and weight the pairs of groups to measure, from each group's identities on each side. Say if sampled."""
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


def pool_cells(grouping: Grouping, parts: Sequence[Measurements]) -> Measurements:
    """Pool the measurements of `grouping.cells`. Where only the TAR was measured, `parts` lacks the cross cells."""
    rules = dict.fromkeys(rule for part in parts for rule in part.figures)
    fars = dict.fromkeys(far for part in parts for far in part.reweighted)
    return Measurements(
        figures={rule: _pool_figures(grouping, parts, rule) for rule in rules},
        cells={name: part.figures for name, part in zip(grouping.within, parts, strict=False)},
        sampling=Sampling(
            ranked=max(filter(None, (part.sampling.ranked for part in parts)), default=None),
            cells=sum(part.sampling != Sampling() for part in parts),
            cross_cells=len(grouping.cross_cells) if grouping.sampled else None,
        ),
        tied=any(part.tied for part in parts),
        reweighted={
            far: Reweighted(*np.sum([part.reweighted[far] for part in parts if far in part.reweighted], axis=0))
            for far in fars
        },
    )


def _pool_figures(grouping: Grouping, parts: Sequence[Measurements], rule: Rule) -> Figures:
    cells = [index for index, part in enumerate(parts) if rule in part.figures]
    figures = [parts[index].figures[rule] for index in cells]
    tried = np.array([each.identities_tried for each in figures])
    weights = grouping.weights[cells]
    far = _pool_rates([each.far for each in figures], weights)
    across = [each.far.mean for index, each in zip(cells, figures, strict=True) if index >= len(grouping.within)]
    if grouping.sampled and len(means := [mean for mean in across if mean is not None]) > 1:
        share = grouping.weights[len(grouping.within) :].sum(axis=0).mean()
        far = Rate(
            far.by_draw, float(np.hypot(far.shared_error, share * np.std(means, ddof=1) / MOST_CROSS_CELLS**0.5))
        )
    sampled = grouping.sampled or any(each.sampled for each in figures)
    return Figures(
        _pool_rates([each.tar for each in figures], tried), far, sampled, tried.sum(axis=0), _pool_variation(figures)
    )


def _pool_variation(figures: Sequence[Figures]) -> Variation | None:
    """Return the pooled TAR's variation: that within the groups, plus that of the groups' sizes.

    Group g has the TAR t_g with the error e_g, and the share w_g of all n identities. With t = sum w_g t_g:

        variance = sum (w_g e_g)^2 + sum w_g (t_g - t)^2 / n

    The degrees of freedom of that sum are Welch and Satterthwaite's: variance^2 / sum (term^2 / its freedom).
    """
    parts = [(each.tar.mean, *astuple(each.variation)) for each in figures if each.variation]
    if not parts:
        return None
    tars, errors, counts, freedoms = np.array(parts).T
    shares = counts / counts.sum()
    between = np.sum(shares * (tars - np.sum(shares * tars)) ** 2) / counts.sum()
    variances, freedoms = np.r_[(shares * errors) ** 2, between], np.r_[freedoms, counts.sum()]
    freedom = variances.sum() ** 2 / np.sum(variances**2 / freedoms) if variances.any() else counts.sum()
    return Variation(float(variances.sum() ** 0.5), int(counts.sum()), float(freedom))


def _pool_rates(rates: Sequence[Rate], weights: np.ndarray) -> Rate:
    """Return the weighted mean of the cells' rates in each draw, without the cells that had no trial in it.

    Cells are sampled apart, so their shared errors e_c, at overall shares w_c, add up to sqrt(sum (w_c e_c)^2).
    """
    by_draw = np.array([rate.by_draw for rate in rates])
    weights = weights * np.isfinite(by_draw)
    totals = weights.sum(axis=0)
    sums = (weights * np.nan_to_num(by_draw)).sum(axis=0)
    means = np.divide(sums, totals, out=np.full(len(totals), np.nan), where=totals > 0)
    shares = weights.sum(axis=1) / max(totals.sum(), 1e-300)
    return Rate(means, float(np.linalg.norm(shares * [rate.shared_error for rate in rates])))

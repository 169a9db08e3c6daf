"""A verifier's own FAR and TAR on new identities, with intervals that allow for trials that share them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import isqrt

import numpy as np
from scipy.special import betaincinv, ndtri, stdtrit

from cove_lightning.core import genuine
from cove_lightning.core.blocks import blocks_of
from cove_lightning.core.calibration import CalibrationSet
from cove_lightning.core.impostors import identity_pairs, partners
from cove_lightning.core.population import Population
from cove_lightning.core.rules import Cove
from cove_lightning.core.scores import Units
from cove_lightning.verifier.cells import Cells, GroupPair

COVERAGE = 0.95
MOST_SAMPLES, MOST_SAMPLES_EACH = 40_000, 64
# Samples are limited so that about this many impostor trials come near the threshold.
NEAR_TRIALS = 200_000
TRIALS_AT_ONCE = 2048


@dataclass(frozen=True, kw_only=True)
class Audit:
    """What a verifier did on new identities, each of which counts alike.

    Attributes:
        far, confidence, rule: What it was asked to keep.
        measured_far_interval, tar_interval: Approximate 95% intervals for the population behind these identities.
        tar: None if no identity has a genuine trial.
        sampled: Whether some samples were left out, to bound the time.
    """

    far: float
    confidence: float | None
    rule: str
    identities: int
    measured_far: float
    measured_far_interval: tuple[float, float]
    tar: float | None
    tar_interval: tuple[float, float] | None
    sampled: bool

    @property
    def exceeded(self) -> bool:
        """Whether the whole interval of the measured FAR lies over the FAR that was to be kept."""
        return self.measured_far_interval[0] > self.far


def audit(cells: Cells, rule: Cove, population: Population, identities: np.ndarray) -> Audit:
    """Try the pairs among some identities of a population."""
    everyone = cells.whole.units.score.units(population.vectors, population.is_reference)
    most = min(MOST_SAMPLES, isqrt(int(2 * NEAR_TRIALS / rule.far)) * (1 + population.two_sided))
    # The interval rests on the number of identities, so each keeps a sample of each side where there is room.
    most = min(MOST_SAMPLES, max(most, int(np.count_nonzero(population.run_counts[identities]))))
    units = population.spread_over(identities, MOST_SAMPLES_EACH, most)
    far, far_interval = _far(cells, rule, population, everyone, units)
    tar, tar_interval = _tar(cells, rule, population, everyone, identities)
    return Audit(
        far=rule.far,
        confidence=rule.guarantee.confidence,
        rule=rule.name,
        identities=len(identities),
        measured_far=far,
        measured_far_interval=far_interval,
        tar=tar,
        tar_interval=tar_interval,
        sampled=bool(len(units) < population.counts[identities].sum()),
    )


def _far(
    cells: Cells, rule: Cove, population: Population, everyone: Units, units: np.ndarray
) -> tuple[float, tuple[float, float]]:
    kept = population.counts_among(units)
    if not (total := identity_pairs(kept > 0)):
        raise ValueError("An audit needs two new identities that make an impostor trial.")
    accepted = np.zeros(len(population.names))
    for pair, rows, columns in _meetings(cells, population, units):
        calibration = cells.set_of(pair)
        floor, others = rule.threshold(calibration), None if columns is None else everyone[columns]
        for block in blocks_of(everyone[rows], others) if floor < np.inf else ():
            left, right, _ = block.above(floor)
            ends = np.stack([rows[left], (rows if columns is None else columns)[right]])
            ends = ends[:, np.not_equal(*population.identity[ends])]
            ends = ends[:, _decided(calibration, rule, everyone, *ends)]
            weights = 1 / kept.ravel()[population.run[ends]].prod(axis=0)
            accepted += np.bincount(population.identity[ends].ravel(), np.tile(weights, 2), len(accepted))
    rate, met = float(accepted.sum() / 2 / total), (partners(kept > 0) * (kept > 0)).sum(axis=1)
    # Every pair stands under both of its identities, so this counts their own noise twice and errs on the wide side.
    variance = float(((accepted - rate * met) ** 2).sum()) / total**2
    return rate, _interval(rate, variance, total / 2, int(np.count_nonzero(met)))


def _tar(
    cells: Cells, rule: Cove, population: Population, everyone: Units, identities: np.ndarray
) -> tuple[float | None, tuple[float, float] | None]:
    units = genuine.sampled_units(
        population, genuine.having_trials(population, identities), MOST_SAMPLES_EACH, MOST_SAMPLES
    )
    edges = genuine.trials_among(population, everyone, units).renumbered(units)
    if not len(edges):
        return None, None
    owners, accepted = population.identity[edges.left], np.zeros(len(edges))
    groups = np.array(population.groups)[owners] if cells.groups else None
    for pair, trials in cells.split(None if groups is None else (groups, groups), len(edges)):
        calibration = cells.set_of(pair)
        trials = trials[edges.scores[trials] > rule.threshold(calibration)]
        accepted[trials] = _decided(calibration, rule, everyone, edges.left[trials], edges.right[trials])
    members = np.unique(owners, return_inverse=True)[1]
    rates = np.bincount(members, accepted) / np.bincount(members)
    variance = float(rates.var(ddof=1) / len(rates)) if len(rates) > 1 else 0.0
    return float(rates.mean()), _interval(float(rates.mean()), variance, len(rates), len(rates), capped=False)


def _meetings(
    cells: Cells, population: Population, units: np.ndarray
) -> Iterator[tuple[GroupPair, np.ndarray, np.ndarray | None]]:
    """Each cell with the units of its probes and references; or with no references, where any two units pair."""
    if cells.groups is None:
        yield None, units, None
        return
    group, sides = np.array(population.groups)[population.identity[units]], population.is_reference
    members = {name: own for name in cells.names if len(own := units[group == name])}
    for (first, rows), (second, columns) in product(members.items(), repeat=2):
        if sides is not None:
            yield (first, second), rows[~sides[rows]], columns[sides[columns]]
        elif first <= second:
            yield (first, second), rows, None if first == second else columns


def _decided(
    calibration: CalibrationSet, rule: Cove, everyone: Units, probes: np.ndarray, references: np.ndarray
) -> np.ndarray:
    decisions = np.empty(len(probes), dtype=bool)
    for start in range(0, len(probes), TRIALS_AT_ONCE):
        some = slice(start, start + TRIALS_AT_ONCE)
        decisions[some] = calibration.accepts(everyone[probes[some]], everyone[references[some]], rule)
    return decisions


def _interval(
    rate: float, variance: float, trials: float, identities: int, *, capped: bool = True
) -> tuple[float, float]:
    """Korn and Graubard's: Clopper and Pearson's interval for the independent trials that would have this variance.

    `trials` stands in where the variance says nothing and, if `capped`, is the most that is believed.
    """
    tail = (1 - COVERAGE) / 2
    if variance > 0 and 0 < rate < 1:
        worth = rate * (1 - rate) / variance * float(ndtri(tail) / stdtrit(max(identities - 1, 1), tail)) ** 2
        trials = min(trials, worth) if capped else worth
    hits = rate * trials
    low = float(betaincinv(hits, trials - hits + 1, tail)) if rate > 0 else 0.0
    return low, float(betaincinv(hits + 1, trials - hits, 1 - tail)) if rate < 1 else 1.0

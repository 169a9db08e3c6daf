"""A bootstrap of the TAR, which reweights identities in the genuine trials and in the impostor tail alike.

Each draw's threshold keeps its FAR, and the reweighted tail gives the score at that FAR. Hub loads are left out here:
they shift the TAR, but hardly its variation.
"""

from collections.abc import Sequence

import numpy as np

from cove_lightning.core import hashing
from cove_lightning.core.population import Population
from cove_lightning.core.rules import Rule
from cove_lightning.core.trial_pairs import identity_pairs
from cove_lightning.evaluation.engine.ladder import Ladder
from cove_lightning.evaluation.engine.loop import DrawResults
from cove_lightning.evaluation.measurements import Reweighted

RESAMPLES = 200


def weights(population: Population) -> np.ndarray:
    """Return the weights, with a row for each reweighting and a column for each identity."""
    return np.array([_weight(population, index) for index in range(RESAMPLES)], dtype=np.float32)


def _weight(population: Population, index: int) -> np.ndarray:
    """Return exponential weights derived from the identities' keys, so that compared encoders get the same ones."""
    return -np.log((hashing.derive_keys(population.keys, "reweight", index) + 0.5) / 2.0**64)


def reweight_tars(done: DrawResults, rules: Sequence[Rule]) -> dict[float, Reweighted]:
    """Return, for each FAR that has a TAR, the weight of the genuine trials accepted under each reweighting."""
    cell, ladder = done.cell, done.ladder
    apart = not np.array_equal(cell.calibrating, cell.tried)
    if ladder is None or (apart and identity_pairs(cell.population.run_counts[cell.calibrating] > 0)):
        ladder = Ladder(cell, cell.calibrating, full=True)
    elif cell.samples_loads:  # the tail of fewer identities varies more, and would widen the interval
        ladder = Ladder(cell, cell.tried, full=True)
    return {
        rule.far: _reweight_one_far(done, ladder, rule.far, done.series[rule].thresholds)
        for rule in rules
        if np.isfinite(done.series[rule].tar).any()
    }


def _reweight_one_far(done: DrawResults, ladder: Ladder, far: float, thresholds: np.ndarray) -> Reweighted:
    genuine = done.genuine
    impostors = ladder.rung_for_threshold(far, thresholds.min())
    places = impostors.cumulative_far[[impostors.count_above(threshold) for threshold in thresholds]]
    impostors = ladder.rung_for_level(far, min(1, 2 * places.max()))
    end = int(np.searchsorted(impostors.cumulative_far, 4 * places.max())) + 100
    passed = np.searchsorted(-genuine.scores, -np.r_[impostors.scores[: end + 1], impostors.floor])
    probes, references = impostors.probe_identity[:end], impostors.reference_identity[:end]
    accepted, tried = np.empty((2, RESAMPLES))
    for index in range(RESAMPLES):
        weight = _weight(done.cell.population, index)
        tail = np.cumsum(impostors.weights[:end] * weight[probes] * weight[references])
        positions = np.searchsorted(tail, places * impostors.identity_pairs(weight), side="right")
        so_far = np.r_[0, np.cumsum(genuine.weights * weight[genuine.probe_identity])]
        accepted[index] = np.mean(so_far[passed[positions]] * (thresholds < np.inf))
        tried[index] = weight[genuine.members].sum()
    return Reweighted(accepted, tried)

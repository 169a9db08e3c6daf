"""What lies in the impostor tail: look-alikes, the worst pairs, and what hub loads cost."""

import numpy as np

from cove_lightning.core import exact, hashing, pairs
from cove_lightning.core.calibration import CalibrationSet
from cove_lightning.core.impostors import partners
from cove_lightning.core.population import Population
from cove_lightning.core.scores import Score
from cove_lightning.evaluation.cells import Cell
from cove_lightning.evaluation.engine.genuine import GenuineTrials
from cove_lightning.evaluation.engine.impostors import ImpostorTrials, Ladder
from cove_lightning.evaluation.measurements import ImpostorTail, ScoredPairs, Suspects
from cove_lightning.report.records import LoadAcceptance

LISTED = 10
NEAR_IDENTICAL = 0.999
MOST_NEAR_IDENTICAL = 100_000
LOAD_DRAWS = 50
LOAD_TRIALS = 1000
HEAVY_LOAD = 3


def impostor_tail(cell: Cell, ladder: Ladder, far: float) -> ImpostorTail:
    """The tail that the oracle accepts at a FAR."""
    threshold = ladder.oracle(far)
    impostors = ladder.reaching(far, threshold)
    rates, zoo_index = unit_rates(impostors, threshold)
    order = np.argsort(-rates, kind="stable")
    first_of_each = np.unique(cell.population.identity[impostors.units[order]], return_index=True)[1]
    worst = order[np.sort(first_of_each)[:LISTED]]
    return ImpostorTail(
        threshold=float(cell.units.readable(np.array(threshold))) if np.isfinite(threshold) else None,
        zoo_index=zoo_index,
        lookalikes={int(impostors.units[each]): float(rates[each]) for each in worst if rates[each] > 0},
    )


def suspects(cell: Cell, genuine: GenuineTrials, ladder: Ladder, fars: list[float]) -> Suspects:
    """The pairs to look at, among the samples of the largest rung."""
    impostors = ladder.trials(0)
    scores = cell.units.readable(impostors.scores[:LISTED])
    count, near_identical = _near_identical(cell.population, impostors.units)
    return Suspects(
        acceptance_by_load={far: _acceptance_by_load(cell, genuine, far, ladder.oracle(far)) for far in fars},
        worst_pairs=ScoredPairs(impostors.probes[:LISTED], impostors.references[:LISTED], scores),
        near_identical_count=count,
        near_identical=near_identical,
        samples_searched=len(impostors.units),
    )


def unit_rates(impostors: ImpostorTrials, threshold: float) -> tuple[np.ndarray, float | None]:
    """Each unit's impostor rate at a threshold, and the zoo index: their variance over their squared mean."""
    end, population, kept = impostors.count_above(threshold), impostors.population, impostors.kept_by_run.ravel()
    runs = population.run[impostors.units]
    others = partners(impostors.kept_by_run > 0).ravel()[runs]
    units = np.r_[impostors.probes[:end], impostors.references[:end]]
    against = population.run[np.r_[impostors.references[:end], impostors.probes[:end]]]
    meetings, hits = np.unique(units * len(kept) + against, return_counts=True)
    unit, run = np.divmod(meetings, len(kept))
    shares = hits / kept[run]
    sums, squares = (np.bincount(unit, each, len(population))[impostors.units] for each in (shares, shares**2))
    rates = sums / np.maximum(others, 1)
    if not end or others.min() < 2:
        return rates, None
    # Products over two different identities estimate the squared rate without the binomial noise of its estimate.
    squared_rate = np.average((sums**2 - squares) / (others * (others - 1)), weights=1 / kept[runs])
    return rates, max(0.0, float(squared_rate / np.average(rates, weights=1 / kept[runs]) ** 2 - 1))


def _acceptance_by_load(cell: Cell, genuine: GenuineTrials, far: float, threshold: float) -> list[LoadAcceptance]:
    """Of the genuine trials that the oracle accepts, the share that COVE accepts too, by hub load."""
    end, random = genuine.count_above(threshold), hashing.generator("hub load", cell.settings.seed)
    met, taken = np.zeros((2, HEAVY_LOAD + 1))
    for draw, units in enumerate(cell.draws[:LOAD_DRAWS]):
        candidates = np.flatnonzero(cell.tried_in(draw)[genuine.probe_identity[:end]])
        chosen = random.permutation(candidates)[:LOAD_TRIALS]
        if not len(chosen):
            continue
        calibration = CalibrationSet(cell.units[units])
        probes, references = cell.units[genuine.probes[chosen]], cell.units[genuine.references[chosen]]
        load = np.minimum(calibration.hub_load(probes, references, genuine.scores[chosen]), HEAVY_LOAD)
        accepted = calibration.accepts(probes, references, cell.settings.cove(far))
        weights = genuine.weights[chosen] * (len(candidates) / len(chosen))
        met += np.bincount(load, weights, len(met))
        taken += np.bincount(load, weights * accepted, len(met))
    return [
        LoadAcceptance(int(load), float(met[load] / met.sum()), float(taken[load] / met[load]))
        for load in np.flatnonzero(met)
    ]


def _near_identical(population: Population, units: np.ndarray) -> tuple[int, ScoredPairs]:
    """How many impostor pairs are near-identical by cosine, whatever the score, and the closest of them."""
    plain, identity = Score().units(population.vectors)[units], population.identity[units]
    floor = float(int(NEAR_IDENTICAL * exact.scale(population.vectors.shape[1]) ** 2))
    edges = pairs.scan(plain, floor=floor, budget=MOST_NEAR_IDENTICAL, identities=(identity, identity))
    count = len(edges) if edges.floor == floor else MOST_NEAR_IDENTICAL
    edges = edges.where(np.lexsort((edges.right, edges.left, -edges.scores))[: 10 * LISTED])
    return count, ScoredPairs(units[edges.left], units[edges.right], plain.readable(edges.scores))

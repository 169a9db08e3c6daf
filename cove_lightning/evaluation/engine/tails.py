"""What lies in the impostor tail: look-alikes, the worst pairs, and what hub loads cost."""

import numpy as np

from cove_lightning.core import hashing
from cove_lightning.core.budgets import relative_error
from cove_lightning.core.scoring import exact, pairs
from cove_lightning.core.scoring.calibration_set import CalibrationSet
from cove_lightning.core.scoring.scores import Score
from cove_lightning.core.trial_pairs import partner_weights
from cove_lightning.evaluation.calibration_cells import Cell
from cove_lightning.evaluation.engine.ladder import ImpostorTrials, Ladder
from cove_lightning.evaluation.engine.scored_trials import GenuineTrials, ScoredTrials
from cove_lightning.report.records import Diagnostics, LoadAcceptance, Lookalike, Pair, Tail

LISTED = 10
NEAR_IDENTICAL = 0.999
MOST_NEAR_IDENTICAL = 100_000
LOAD_DRAWS = 50
LOAD_TRIALS = 1000
HEAVY_LOAD = 3


def diagnose(cell: Cell, genuine: GenuineTrials, ladder: Ladder, fars: list[float]) -> Diagnostics:
    """The tail at each FAR, and the pairs to look at among the samples of the largest rung."""
    impostors = ladder.trials(0)
    count, near_identical = _near_identical(cell, impostors.units)
    return Diagnostics(
        tails=[_tail(cell, genuine, ladder, far) for far in fars],
        worst_pairs=name_trials(cell, impostors, slice(LISTED)),
        near_identical_count=count,
        near_identical=near_identical,
        samples_searched=len(impostors.units),
    )


def _tail(cell: Cell, genuine: GenuineTrials, ladder: Ladder, far: float) -> Tail:
    """The impostors that the oracle accepts at a FAR."""
    threshold = ladder.oracle(far)
    impostors = ladder.rung_for_threshold(far, threshold)
    rates, zoo_index = unit_rates(impostors, threshold)
    order = np.argsort(-rates, kind="stable")
    worst = order[first_of_each(cell.population.identity[impostors.units[order]])[:LISTED]]
    level = cell.level(cell.settings.cove(far))
    error = None if zoo_index is None else relative_error(level, cell.shape, zoo_index)
    return Tail(
        far=far,
        oracle_threshold=float(cell.units.to_user_scale(np.array(threshold))) if np.isfinite(threshold) else None,
        zoo_index=zoo_index,
        pairs=cell.shape.pairs(),
        effective_pairs=None if error is None else (1 - level) / (level * error**2),
        acceptance_by_load=_acceptance_by_load(cell, genuine, far, threshold),
        hubs=[Lookalike(*cell.population.names_of(impostors.units[at]), float(rates[at])) for at in worst if rates[at]],
    )


def first_of_each(keys: np.ndarray) -> np.ndarray:
    """The position at which each key first stands, in ascending order."""
    return np.sort(np.unique(keys, return_index=True)[1])


def name_trials(cell: Cell, trials: ScoredTrials, chosen: np.ndarray | slice) -> list[Pair]:
    """Some trials under the user's own names, with their scores on the scale that users know."""
    return name_pairs(
        cell, trials.probes[chosen], trials.references[chosen], cell.units.to_user_scale(trials.scores[chosen])
    )


def name_pairs(cell: Cell, first: np.ndarray, second: np.ndarray, scores: np.ndarray) -> list[Pair]:
    """Pairs of units by name. Only diagnostics name a sample by its row: nothing else may depend on the rows' order."""
    population = cell.population

    def name(unit: int) -> tuple[str, str]:
        identity, sample = population.names_of(unit)
        has_id = population.sample_ids[population.rows[unit]] is not None
        return identity, sample if has_id or cell.settings.diagnostics else ""

    return [
        Pair(identities=(one[0], other[0]), samples=(one[1], other[1]), score=float(score))
        for one, other, score in zip(map(name, first), map(name, second), scores, strict=True)
    ]


def unit_rates(impostors: ImpostorTrials, threshold: float) -> tuple[np.ndarray, float | None]:
    """Each unit's impostor rate at a threshold, and the zoo index: their variance over their squared mean."""
    end, population, kept = impostors.count_above(threshold), impostors.population, impostors.kept_by_run.ravel()
    runs = population.run[impostors.units]
    others = partner_weights(impostors.kept_by_run > 0).ravel()[runs]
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


def _near_identical(cell: Cell, units: np.ndarray) -> tuple[int, list[Pair]]:
    """How many impostor pairs are near-identical by cosine, whatever the score, and the closest of them."""
    plain = Score().units(cell.population.vectors)[units]
    identity = cell.population.identity[units]
    floor = float(int(NEAR_IDENTICAL * exact.scale(cell.population.vectors.shape[1]) ** 2))
    edges = pairs.scan(plain, floor=floor, budget=MOST_NEAR_IDENTICAL, identities=(identity, identity))
    count = len(edges) if edges.floor == floor else MOST_NEAR_IDENTICAL
    edges = edges.select(np.lexsort((edges.right, edges.left, -edges.scores))[: 10 * LISTED])
    return count, name_pairs(cell, units[edges.left], units[edges.right], plain.to_user_scale(edges.scores))

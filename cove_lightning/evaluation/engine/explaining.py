"""What explains a TAR: the distributions of the scores, the worst pairs, look-alikes, and what hub loads cost."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from cove_lightning.core import hashing
from cove_lightning.core.budgets import relative_error
from cove_lightning.core.scoring import exact, pairs
from cove_lightning.core.scoring.calibration_set import CalibrationSet
from cove_lightning.core.scoring.scores import Score
from cove_lightning.core.trial_pairs import partner_weights
from cove_lightning.evaluation.calibration_cells import Cell
from cove_lightning.evaluation.engine.ladder import Ladder
from cove_lightning.evaluation.engine.scored_trials import GenuineTrials, ImpostorTrials, ScoredTrials
from cove_lightning.evaluation.measurements import ROUNDING
from cove_lightning.report.records import Diagnostics, LoadAcceptance, Lookalike, Mistakes, Pair, Separation, Tail

PILOT_UNITS = 400
# How many trials are read at either end, which keeps the cost the same for data of any size.
MOST_READ = 20_000
CLOSEST_CHECKED = 200
ZOO_FAR = 1e-2
MOST_OVERLAP = 0.05
MOST_SUSPECT_PAIRS = 1 << 23
BINS = 40
CURVE_FARS = (0.9, 0.7, 0.3, *(float(f"{digit}e-{power}") for power in range(1, 8) for digit in (5, 2, 1)))
LISTED_MISTAKES, LISTED_DIAGNOSTICS = 5, 10
MOST_NEAR_IDENTICAL = 100_000
LOAD_DRAWS = 50
LOAD_TRIALS = 1000
HEAVY_LOAD = 3


class SortedScores(NamedTuple):
    """Scores from the highest down. `shares[i]` is the weighted share of all trials in the first i."""

    scores: np.ndarray
    shares: np.ndarray

    @classmethod
    def unweighted(cls, scores: np.ndarray) -> "SortedScores":
        """Sort scores that all have the same weight."""
        return cls(np.sort(scores.astype(np.float64))[::-1], np.arange(len(scores) + 1) / len(scores))

    def share_above(self, cutoffs: np.ndarray) -> np.ndarray:
        """Return the share of the trials that score strictly above each cutoff."""
        return self.shares[len(self.scores) - np.searchsorted(self.scores[::-1], cutoffs, side="right")]


def explain(
    cell: Cell, genuine: GenuineTrials, used: Iterable[ImpostorTrials], fars: Sequence[float]
) -> tuple[Separation | None, Mistakes | None]:
    """Return the score distributions and the worst pairs, or two Nones without both genuine and impostor trials."""
    rungs = sorted(used, key=lambda rung: -len(rung.units))
    if not rungs or rungs[-1].floor > -np.inf:
        rungs.append(_pilot(cell))
    if not len(genuine) or not len(rungs[-1]):
        return None, None
    impostors = next(rung for rung in rungs if len(rung))
    end = min(int(np.searchsorted(impostors.cumulative_far, ZOO_FAR)), MOST_READ, len(impostors) - 1)
    ranked = SortedScores(genuine.scores, genuine.cumulative_tar)
    curves = [SortedScores(rung.scores, rung.cumulative_far) for rung in rungs]
    lowest = np.arange(len(genuine))[: -MOST_READ - 1 : -1]
    return separation(ranked, curves, fars, cell.units.to_user_scale), Mistakes(
        false_accepts=_list_pairs(cell, impostors, np.arange(min(len(impostors), MOST_READ))),
        missed_matches=_list_pairs(cell, genuine, lowest),
        near_identical=_list_pairs(cell, impostors, _near_identical_trials(cell, impostors)),
        misfiled=_find_misfiled(cell, genuine, ranked, curves[-1]),
        zoo_index=unit_rates(impostors, impostors.scores[end])[1],
        samples_searched=len(impostors.units),
    )


def _pilot(cell: Cell) -> ImpostorTrials:
    units = cell.population.sample_evenly(cell.tried, PILOT_UNITS, PILOT_UNITS)
    identity = cell.population.identity[units]
    edges = pairs.scan(cell.units[units], identities=(identity, identity))
    return ImpostorTrials(cell.population, units, cell.tried, edges)


def _list_pairs(cell: Cell, trials: ScoredTrials, order: np.ndarray) -> list[Pair]:
    """Name the first few trials in `order`, with no identity or pair of identities twice."""
    first, second = trials.probe_identity[order], trials.reference_identity[order]
    keys = np.minimum(first, second) * len(cell.population.names) + np.maximum(first, second)
    return name_trials(cell, trials, order[first_of_each(keys)[:LISTED_MISTAKES]])


def _near_identical_trials(cell: Cell, impostors: ImpostorTrials) -> np.ndarray:
    plain, closest = Score().units(cell.population.vectors), slice(CLOSEST_CHECKED)
    cosines = plain[impostors.probes[closest]].score_pairs(plain[impostors.references[closest]])
    return np.flatnonzero(plain.to_user_scale(cosines.cpu().numpy()) > exact.SAME_SAMPLE_COSINE)


def _find_misfiled(cell: Cell, genuine: GenuineTrials, ranked: SortedScores, every: SortedScores) -> list[Pair]:
    """Find samples that seem to belong to another identity, each paired with its closest sample there.

    Such a sample beats the median genuine score with two samples of the other identity, and all its own genuine pairs
    are in the lowest quarter. It is scored here, since the impostor trials may hold one sample of each identity.
    """
    median, low = genuine.scores.take(np.searchsorted(ranked.shares, [0.5, 0.75]), mode="clip")
    # Where true matches often score like impostors, such samples are the encoder's fault and not the labels'.
    if every.share_above(low) > MOST_OVERLAP:
        return []
    best = np.full(len(cell.population), -np.inf)
    for side in (genuine.probes, genuine.references):
        np.maximum.at(best, side, genuine.scores)
    units, identity = genuine.units, cell.population.identity
    suspects = units[np.argsort(best[units], kind="stable")[: MOST_SUSPECT_PAIRS // len(units)]]
    suspects = np.sort(suspects[best[suspects] <= low])
    owners = identity[suspects], identity[units]
    close = pairs.scan(cell.units[suspects], cell.units[units], floor=median, budget=MOST_READ, identities=owners)
    close = close.select(np.lexsort((close.right, close.left, -close.scores))).renumber(suspects, units)
    keys = close.left.astype(np.int64) * len(cell.population.names) + identity[close.right]
    _, first, counts = np.unique(keys, return_index=True, return_counts=True)
    first = np.sort(first[counts > 1])
    kept = close.select(first[first_of_each(close.left[first])[:LISTED_MISTAKES]])
    return name_pairs(cell, kept.left, kept.right, cell.units.to_user_scale(kept.scores.astype(np.float64)))


def separation(
    genuine: SortedScores,
    impostors: Sequence[SortedScores],
    fars: Sequence[float],
    readable: Callable[[np.ndarray], np.ndarray],
) -> Separation:
    """Return the histograms of both kinds of score, and an ROC curve that includes `fars`.

    `impostors` run from the top scores of many samples to all the scores of a few.
    """
    whole = impostors[-1]
    low, high = min(genuine.scores[-1], whole.scores[-1]), max(genuine.scores[0], whole.scores[0])
    edges = np.r_[-np.inf, np.linspace(low, high, BINS + 1)[1:-1], np.inf]
    points = {}
    for far in sorted({*CURVE_FARS, *fars}):
        holding = next((each for each in impostors if each.shares[-1] > far), whole)
        within = int(np.searchsorted(holding.shares, far * ROUNDING, side="right")) - 1
        # A FAR that is under a single pair's share cannot be read.
        if 0 < within < len(holding.scores):
            points[far] = holding.scores[within]
    cutoffs = np.minimum.accumulate(list(points.values()))
    return Separation(
        span=(_rounded(readable(low)), _rounded(readable(high))),
        genuine=[_rounded(share) for share in -np.diff(genuine.share_above(edges))],
        impostors=[_rounded(share) for share in -np.diff(whole.share_above(edges))],
        fars=list(points),
        tars=[round(float(tar), 5) for tar in genuine.share_above(cutoffs)],
        thresholds=[_rounded(cutoff) for cutoff in readable(cutoffs)],
    )


def _rounded(value: np.ndarray) -> float:
    return float(f"{value:.4g}") + 0.0  # the sum turns -0.0 into 0.0


def diagnose(cell: Cell, genuine: GenuineTrials, ladder: Ladder, fars: list[float]) -> Diagnostics:
    """Describe the impostor tail at each FAR, and list the worst pairs among the samples of the largest rung."""
    impostors = ladder.trials(0)
    count, near_identical = _scan_near_identical(cell, impostors.units)
    return Diagnostics(
        tails=[_tail(cell, genuine, ladder, far) for far in fars],
        worst_pairs=name_trials(cell, impostors, slice(LISTED_DIAGNOSTICS)),
        near_identical_count=count,
        near_identical=near_identical,
        samples_searched=len(impostors.units),
    )


def _tail(cell: Cell, genuine: GenuineTrials, ladder: Ladder, far: float) -> Tail:
    """Describe the impostor trials that the oracle accepts at a FAR."""
    threshold = ladder.oracle(far)
    impostors = ladder.rung_for_threshold(far, threshold)
    rates, zoo_index = unit_rates(impostors, threshold)
    order = np.argsort(-rates, kind="stable")
    worst = order[first_of_each(cell.population.identity[impostors.units[order]])[:LISTED_DIAGNOSTICS]]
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
    """Return the position of each key's first occurrence, in ascending order."""
    return np.sort(np.unique(keys, return_index=True)[1])


def name_trials(cell: Cell, trials: ScoredTrials, chosen: np.ndarray | slice) -> list[Pair]:
    """Return the chosen trials with the user's names, and with scores on the user's scale."""
    scores = cell.units.to_user_scale(trials.scores[chosen])
    return name_pairs(cell, trials.probes[chosen], trials.references[chosen], scores)


def name_pairs(cell: Cell, first: np.ndarray, second: np.ndarray, scores: np.ndarray) -> list[Pair]:
    """Return pairs of units by name. Only diagnostics may name a row number, which depends on the rows' order."""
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
    """Return each unit's impostor accept rate, and the zoo index: the rates' variance over their squared mean."""
    end = impostors.count_above(threshold)
    population, kept = impostors.population, impostors.kept_by_run.ravel()
    runs = population.run[impostors.units]
    others = partner_weights(impostors.kept_by_run > 0).ravel()[runs]
    units = np.r_[impostors.probes[:end], impostors.references[:end]]
    against = population.run[np.r_[impostors.references[:end], impostors.probes[:end]]]
    unit_runs, hits = np.unique(units * len(kept) + against, return_counts=True)
    unit, run = np.divmod(unit_runs, len(kept))
    shares = hits / kept[run]
    sums, squares = (np.bincount(unit, each, len(population))[impostors.units] for each in (shares, shares**2))
    rates = sums / np.maximum(others, 1)
    if not end or others.min() < 2:
        return rates, None
    # Products over two different identities estimate the squared rate without the binomial noise of its estimate.
    squared_rate = np.average((sums**2 - squares) / (others * (others - 1)), weights=1 / kept[runs])
    return rates, max(0.0, float(squared_rate / np.average(rates, weights=1 / kept[runs]) ** 2 - 1))


def _acceptance_by_load(cell: Cell, genuine: GenuineTrials, far: float, threshold: float) -> list[LoadAcceptance]:
    """Return, by hub load, the share of the genuine trials accepted by the oracle that COVE accepts too."""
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


def _scan_near_identical(cell: Cell, units: np.ndarray) -> tuple[int, list[Pair]]:
    """Count the impostor pairs whose plain cosine is nearly 1, and list the closest of them."""
    plain = Score().units(cell.population.vectors)[units]
    identity = cell.population.identity[units]
    floor = float(int(exact.SAME_SAMPLE_COSINE * exact.scale(cell.population.vectors.shape[1]) ** 2))
    edges = pairs.scan(plain, floor=floor, budget=MOST_NEAR_IDENTICAL, identities=(identity, identity))
    count = len(edges) if edges.floor == floor else MOST_NEAR_IDENTICAL
    edges = edges.select(np.lexsort((edges.right, edges.left, -edges.scores))[: 10 * LISTED_DIAGNOSTICS])
    return count, name_pairs(cell, units[edges.left], units[edges.right], plain.to_user_scale(edges.scores))

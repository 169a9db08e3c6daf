"""The DIR and FPIR of each draw of a search. One scan collects the high scores that all the draws need."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from cove_lightning.core.population import Population
from cove_lightning.core.rules.best_score import SearchRule
from cove_lightning.core.scoring import blocks, pairs
from cove_lightning.core.scoring.calibration_set import kth_highest
from cove_lightning.core.scoring.pairs import Edges
from cove_lightning.core.scoring.scores import Units
from cove_lightning.evaluation.calibration_cells import MOST_UNITS
from cove_lightning.evaluation.engine import graph, reweighting, scored_trials
from cove_lightning.evaluation.engine.graph import TailGraph
from cove_lightning.evaluation.measurements import Rate, SearchFigures
from cove_lightning.evaluation.search.galleries import Search, SearchDraw

# Probes are sampled so that the scan has about as many pairs as the largest one of impostor trials.
MOST_PAIRS = MOST_UNITS**2 // 2
LEAST_PROBES = 20_000


@dataclass(frozen=True)
class _BestScores:
    """Each unit's best score as a probe in one draw: against other identities, and against its own.

    A score at or under the graph's floor is -inf, and so is `own` where another identity beats it.
    """

    other: np.ndarray
    own: np.ndarray


def measure_search(
    search: Search,
    units: Units,
    rules: Sequence[SearchRule],
    tail: Edges | None,
    *,
    reweight: bool,
    advance: Callable[[int], None],
) -> dict[SearchRule, SearchFigures]:
    """Return the figures of each rule that any draw reaches. A deep enough `tail` of all pairs saves the scan."""
    population, draws = search.population, search.draws
    depths = {rule: [rule.depth(len(draw.calibrating[: rule.most_counted])) for draw in draws] for rule in rules}
    if not (depths := {rule: each for rule, each in depths.items() if any(each)}):
        return {}
    most_counted = max(len(draw.calibrating[: rule.most_counted]) for draw in draws for rule in depths)
    references = pairs.unique_positions(*(draw.enrolled for draw in draws))
    probes, left_out = _sample_probes(population, search.tried, len(references))
    asked = pairs.unique_positions(probes, *(draw.calibrating[:most_counted] for draw in draws))
    # Draws differ in how deep they reach, the more so the smaller the order.
    floor = min(
        _find_floor(population, units, draw, {rule: 3 * max(each) // 2 + 10 for rule, each in depths.items()})
        for draw in draws[: graph.PILOT_DRAWS]
    )
    if tail is not None and tail.floor <= floor:
        shared = TailGraph.from_edges(tail.above(floor).both_ways(), len(units))
    else:
        shared = _scan(units, references, asked, floor, graph.MOST_EDGE_BUDGET // 2)

    rates = {rule: np.full((3, len(draws)), np.nan) for rule in depths}
    weights = reweighting.weights(population) if reweight else None
    reweighted: dict[SearchRule, list[np.ndarray]] = {rule: [] for rule in depths}
    for index, draw in enumerate(draws):
        orders = {rule: each[index] for rule, each in depths.items()}
        best, floor = _best_scores(population, draw, shared), shared.floor
        # Where the shared graph is too shallow for this draw's thresholds, the draw gets a deeper one of its own.
        is_short = min(_threshold(best, draw, rule, order) for rule, order in orders.items()) < max(floor, -1e300)
        if is_short and (floor == -np.inf or _find_floor(population, units, draw, orders) != floor):
            floor = _find_floor(population, units, draw, {rule: 2 * order + 10 for rule, order in orders.items()})
            best = _best_scores(population, draw, _scan(units, draw.enrolled, asked, floor, None))
        mated, strangers = _split_probes(population, draw, probes)
        for rule, order in orders.items():
            threshold = max(_threshold(best, draw, rule, order), floor)  # it is the floor itself where scores tie
            right = best.own[mated] > threshold
            wrong = (best.other[mated] > threshold) & ~right
            outcomes = ((mated, right), (strangers, best.other[strangers] > threshold), (mated, wrong))
            rates[rule][:, index] = [_mean_over_identities(population, *each) for each in outcomes]
            if weights is not None and len(mated):
                calibrating = draw.calibrating[: rule.most_counted]
                reweighted[rule].append(_reweighted_dir(population, weights, best, calibrating, order, mated))
        advance(1)

    def rate(by_draw: np.ndarray) -> Rate:
        mean = Rate(by_draw).mean or 0.0
        return Rate(by_draw, (mean * (1 - mean) * left_out / len(np.unique(population.identity[probes]))) ** 0.5)

    means = {rule: np.mean(each, axis=0) for rule, each in reweighted.items() if each}
    return {
        rule: SearchFigures(rate(right), rate(false), rate(wrong), left_out > 0, means.get(rule))
        for rule, (right, false, wrong) in rates.items()
    }


def _sample_probes(population: Population, identities: np.ndarray, references: int) -> tuple[np.ndarray, float]:
    """Return the units to use as probes, and the share that is left out."""
    is_probe = np.ones(len(population), dtype=bool) if population.is_reference is None else ~population.is_reference
    units = population.sample_evenly(identities, scored_trials.MOST_SAMPLES_EACH, len(population))
    units = units[is_probe[units]][: min(MOST_UNITS, max(LEAST_PROBES, MOST_PAIRS // references))]
    return np.sort(units), 1 - len(units) / max(int(population.run_counts[identities, 0].sum()), 1)


def _find_floor(population: Population, units: Units, draw: SearchDraw, orders: dict[SearchRule, int]) -> float:
    """Return a score just under each rule's calibration score of its order, or the top score if ties reach there."""
    calibrating = max((draw.calibrating[: rule.most_counted] for rule in orders), key=len)
    scores = _calibration_scores(population, units, draw, calibrating)
    lowest = min(kth_highest(np.sort(scores[: rule.most_counted]), order) for rule, order in orders.items())
    if lowest == scores.max(initial=-np.inf) and (scores == lowest).sum() > 1:
        return lowest
    return float(scores[scores < lowest].max(initial=-np.inf))


def _calibration_scores(population: Population, units: Units, draw: SearchDraw, calibrating: np.ndarray) -> np.ndarray:
    """Compute each calibrating unit's best score against the other enrolled identities."""
    best = np.full(len(calibrating), -np.inf)
    own, owners = population.identity[calibrating], population.identity[draw.enrolled]
    for block in blocks.blocks_of(units[calibrating], units[draw.enrolled]):
        rows, scores = block.rows, block.scores()
        _, down, across = np.intersect1d(own[rows], owners[block.columns], assume_unique=True, return_indices=True)
        scores[torch.from_numpy(down), torch.from_numpy(across)] = -torch.inf
        best[rows] = np.maximum(best[rows], scores.amax(dim=1).cpu().numpy())
    return best


def _scan(units: Units, references: np.ndarray, probes: np.ndarray, floor: float, budget: int | None) -> TailGraph:
    return TailGraph.from_edges(pairs.scan_between(units, references, probes, floor, budget, None), len(units))


def _best_scores(population: Population, draw: SearchDraw, scores: TailGraph) -> _BestScores:
    rows = scores.matrix[draw.enrolled].tocoo()
    probes, enrolled, values = rows.col, population.identity[draw.enrolled[rows.row]], rows.data.astype(np.float64)
    other, own = np.full((2, len(population)), -np.inf)
    genuine = population.identity[probes] == enrolled
    own[probes[genuine]] = values[genuine]
    np.maximum.at(other, probes[~genuine], values[~genuine])
    # Identities are numbered by key, and a tie goes to the lower one.
    wins_tie = (values == own[probes]) & (enrolled < population.identity[probes])
    own[probes[(values > own[probes]) | wins_tie]] = -np.inf
    return _BestScores(other, own)


def _threshold(best: _BestScores, draw: SearchDraw, rule: SearchRule, order: int) -> float:
    return kth_highest(np.sort(best.other[draw.calibrating[: rule.most_counted]]), order)


def _split_probes(population: Population, draw: SearchDraw, probes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mated probes, without the enrolled sample and its session, and the strangers' probes."""
    reference = np.full(len(population.names), -1)
    reference[population.identity[draw.enrolled]] = draw.enrolled
    own = reference[population.identity[probes]]
    mated = (own >= 0) & (own != probes)
    for label in population.separators:
        mated &= label[own] != label[probes]
    return probes[mated], probes[np.isin(population.identity[probes], draw.strangers)]


def _shares(population: Population, probes: np.ndarray) -> np.ndarray:
    """Return each probe's weight. The weights of one identity add up to 1."""
    identity = population.identity.take(probes)
    return 1 / np.bincount(identity).take(identity)


def _mean_over_identities(population: Population, probes: np.ndarray, outcomes: np.ndarray) -> float:
    return float(np.average(outcomes, weights=_shares(population, probes))) if len(probes) else np.nan


def _reweighted_dir(
    population: Population,
    weights: np.ndarray,
    best: _BestScores,
    calibrating: np.ndarray,
    order: int,
    mated: np.ndarray,
) -> np.ndarray:
    """Return the DIR under each reweighting of the identities. The threshold stays at the same quantile."""
    if not order:
        return np.zeros(len(weights))
    ranked = calibrating[np.argsort(-best.other[calibrating], kind="stable")]
    mass = weights[:, population.identity[ranked]].cumsum(axis=1)
    places = (mass < mass[:, -1:] * (order - 0.5) / len(ranked)).sum(axis=1)
    # Scores under the graph's floor are unknown, and the lowest that is known stands in for them.
    thresholds = best.other[ranked[np.minimum(places, max(np.isfinite(best.other[ranked]).sum() - 1, 0))]]
    own = weights[:, population.identity[mated]] * _shares(population, mated).astype(np.float32)
    return (own * (best.own[mated] > thresholds[:, None])).sum(axis=1) / own.sum(axis=1)

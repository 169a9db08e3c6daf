"""What explains a TAR, read from trials that are already scored, and from one small scan."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cove_lightning.core.scoring import pairs
from cove_lightning.core.scoring.scores import Score
from cove_lightning.evaluation.calibration_cells import Cell
from cove_lightning.evaluation.engine import tails
from cove_lightning.evaluation.engine.ladder import ImpostorTrials
from cove_lightning.evaluation.engine.loop import DrawResults
from cove_lightning.evaluation.engine.scored_trials import GenuineTrials, ScoredTrials
from cove_lightning.evaluation.measurements import ROUNDING
from cove_lightning.report.records import Mistakes, Pair, Separation

LISTED = 5
PILOT_UNITS = 400
# How many trials are read at either end, which keeps the cost the same for data of any size.
MOST_READ = 20_000
CLOSEST_CHECKED = 200
ZOO_FAR = 1e-2
MOST_OVERLAP = 0.05
BINS = 40
CURVE_FARS = (0.9, 0.7, 0.3, *(float(f"{digit}e-{power}") for power in range(1, 8) for digit in (5, 2, 1)))


class SortedScores(NamedTuple):
    """Scores from the highest down. Entry i of `shares` is the share of all such trials that the first i are."""

    scores: np.ndarray
    shares: np.ndarray

    @classmethod
    def unweighted(cls, scores: np.ndarray) -> "SortedScores":
        """Scores in any order that all weigh the same."""
        return cls(np.sort(scores.astype(np.float64))[::-1], np.arange(len(scores) + 1) / len(scores))

    def share_above(self, bars: np.ndarray) -> np.ndarray:
        """The share that is strictly over each bar."""
        return self.shares[len(self.scores) - np.searchsorted(self.scores[::-1], bars, side="right")]


def explain(
    cell: Cell, genuine: GenuineTrials, done: DrawResults | None, fars: Sequence[float]
) -> tuple[Separation | None, Mistakes | None]:
    """The scores of both kinds of trial and the worst pairs, or neither if the cell lacks a kind."""
    used = dict.fromkeys(rung for each in done.series.values() for rung in each.rungs) if done else {}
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
        false_accepts=_listed(cell, impostors, np.arange(min(len(impostors), MOST_READ))),
        missed_matches=_listed(cell, genuine, lowest),
        near_identical=_listed(cell, impostors, _near_identical(cell, impostors)),
        misfiled=_misfiled(cell, genuine, ranked, impostors, curves[-1]),
        zoo_index=tails.unit_rates(impostors, impostors.scores[end])[1],
        samples_searched=len(impostors.units),
    )


def _pilot(cell: Cell) -> ImpostorTrials:
    units = cell.population.sample_evenly(cell.tried, PILOT_UNITS, PILOT_UNITS)
    identity = cell.population.identity[units]
    edges = pairs.scan(cell.units[units], identities=(identity, identity))
    return ImpostorTrials(cell.population, units, cell.tried, edges)


def _listed(cell: Cell, trials: ScoredTrials, order: np.ndarray) -> list[Pair]:
    """The first few of some trials, with no identity or pair of identities twice."""
    first, second = trials.probe_identity[order], trials.reference_identity[order]
    keys = np.minimum(first, second) * len(cell.population.names) + np.maximum(first, second)
    return tails.name_trials(cell, trials, order[tails.first_of_each(keys)[:LISTED]])


def _near_identical(cell: Cell, impostors: ImpostorTrials) -> np.ndarray:
    plain, closest = Score().units(cell.population.vectors), slice(CLOSEST_CHECKED)
    cosines = plain[impostors.probes[closest]].score_pairs(plain[impostors.references[closest]])
    return np.flatnonzero(plain.to_user_scale(cosines.cpu().numpy()) > tails.NEAR_IDENTICAL)


def _misfiled(
    cell: Cell, genuine: GenuineTrials, ranked: SortedScores, impostors: ImpostorTrials, every: SortedScores
) -> list[Pair]:
    """Samples that fit another identity and not their own, each with its closest sample there.

    Two samples of the other outscore the median genuine pair, and all its own pairs are in the lowest quarter.
    """
    median, low = genuine.scores.take(np.searchsorted(ranked.shares, [0.5, 0.75]), mode="clip")
    doubted = np.zeros(len(cell.population), dtype=bool)
    # Where true matches often score like impostors, such samples are the encoder's fault and not the labels'.
    doubted[genuine.units] = every.share_above(low) <= MOST_OVERLAP
    for side in (genuine.probes, genuine.references):
        doubted[side[: genuine.count_above(low)]] = False
    end = min(impostors.count_above(max(median, impostors.floor)), MOST_READ)
    ends = np.c_[impostors.probes[:end], impostors.references[:end]]
    at = np.flatnonzero(doubted[ends.ravel()])
    sample, other = ends.ravel()[at], ends[:, ::-1].ravel()[at]
    keys = sample.astype(np.int64) * len(cell.population.names) + cell.population.identity[other]
    _, first, counts = np.unique(keys, return_index=True, return_counts=True)
    first = np.sort(first[counts > 1])
    kept = first[tails.first_of_each(sample[first])[:LISTED]]
    return tails.name_pairs(cell, sample[kept], other[kept], cell.units.to_user_scale(impostors.scores[at[kept] // 2]))


def separation(
    genuine: SortedScores,
    impostors: Sequence[SortedScores],
    fars: Sequence[float],
    readable: Callable[[np.ndarray], np.ndarray],
) -> Separation:
    """`impostors` run from the far tail of many samples to every score of a few. The curve includes `fars`."""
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
    bars = np.minimum.accumulate(list(points.values()))
    return Separation(
        span=(_short(readable(low)), _short(readable(high))),
        genuine=[_short(share) for share in -np.diff(genuine.share_above(edges))],
        impostors=[_short(share) for share in -np.diff(whole.share_above(edges))],
        fars=list(points),
        tars=[round(float(tar), 5) for tar in genuine.share_above(bars)],
        thresholds=[_short(bar) for bar in readable(bars)],
    )


def _short(value: np.ndarray) -> float:
    return float(f"{value:.4g}") + 0.0  # the sum turns -0.0 into 0.0

"""What explains a TAR, read from trials that are already scored, and from one small scan."""

from collections.abc import Sequence

import numpy as np

from cove_lightning.core.scoring import pairs
from cove_lightning.core.scoring.scores import Score
from cove_lightning.evaluation.calibration_cells import Cell
from cove_lightning.evaluation.engine import tails
from cove_lightning.evaluation.engine.ladder import ImpostorTrials
from cove_lightning.evaluation.engine.loop import DrawResults
from cove_lightning.evaluation.engine.scored_trials import GenuineTrials, Trials
from cove_lightning.evaluation.engine.separation import Ranked, separation
from cove_lightning.report.records import Mistakes, Pair, Separation

LISTED = 5
PILOT_UNITS = 400
# How many trials are read at either end, which keeps the cost the same for data of any size.
MOST_READ = 20_000
CLOSEST_CHECKED = 200
ZOO_FAR = 1e-2
MOST_OVERLAP = 0.05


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
    ranked = Ranked(genuine.scores, genuine.cumulative_tar)
    curves = [Ranked(rung.scores, rung.cumulative_far) for rung in rungs]
    lowest = np.arange(len(genuine))[: -MOST_READ - 1 : -1]
    return separation(ranked, curves, fars, cell.units.readable), Mistakes(
        false_accepts=_listed(cell, impostors, np.arange(min(len(impostors), MOST_READ))),
        missed_matches=_listed(cell, genuine, lowest),
        near_identical=_listed(cell, impostors, _near_identical(cell, impostors)),
        misfiled=_misfiled(cell, genuine, ranked, impostors, curves[-1]),
        zoo_index=tails.unit_rates(impostors, impostors.scores[end])[1],
        samples_searched=len(impostors.units),
    )


def _pilot(cell: Cell) -> ImpostorTrials:
    units = cell.population.spread_over(cell.tried, PILOT_UNITS, PILOT_UNITS)
    identity = cell.population.identity[units]
    edges = pairs.scan(cell.units[units], identities=(identity, identity))
    return ImpostorTrials(cell.population, units, cell.tried, edges)


def _listed(cell: Cell, trials: Trials, order: np.ndarray) -> list[Pair]:
    """The first few of some trials, with no identity or pair of identities twice."""
    first, second = trials.probe_identity[order], trials.reference_identity[order]
    keys = np.minimum(first, second) * len(cell.population.names) + np.maximum(first, second)
    return tails.named_trials(cell, trials, order[tails.first_of_each(keys)[:LISTED]])


def _near_identical(cell: Cell, impostors: ImpostorTrials) -> np.ndarray:
    plain, closest = Score().units(cell.population.vectors), slice(CLOSEST_CHECKED)
    cosines = plain[impostors.probes[closest]].paired(plain[impostors.references[closest]])
    return np.flatnonzero(plain.readable(cosines.cpu().numpy()) > tails.NEAR_IDENTICAL)


def _misfiled(
    cell: Cell, genuine: GenuineTrials, ranked: Ranked, impostors: ImpostorTrials, every: Ranked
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
    return tails.named_pairs(cell, sample[kept], other[kept], cell.units.readable(impostors.scores[at[kept] // 2]))

"""Why the tail is as it is: hubs, the worst impostor pairs, and likely label errors."""

from math import comb

import numpy as np

from cove_lightning.core import exact, hashing, pairs
from cove_lightning.core.ranks import CalibrationSet
from cove_lightning.core.rules import relative_error
from cove_lightning.core.samples import Samples
from cove_lightning.core.scores import Score
from cove_lightning.evaluation.engine import Engine
from cove_lightning.evaluation.impostors import ImpostorTrials
from cove_lightning.report.records import Diagnostics, Hub, LoadAcceptance, Pair, Tail

LISTED = 10
NEAR_IDENTICAL = 0.999
MOST_NEAR_IDENTICAL = 100_000
LOAD_DRAWS = 50
LOAD_TRIALS = 1000
HEAVY_LOAD = 3


def diagnose(engine: Engine) -> Diagnostics:
    """The diagnostics of an engine that measured at least one FAR."""
    assert engine.ladder is not None
    protocol, pool = engine.protocol, engine.ladder.pool(0)
    scores = protocol.units.readable(pool.scores[:LISTED])
    worst = _pairs(protocol.samples, pool.probes, pool.references, scores)
    count, near_identical = _near_identical(protocol.samples, pool.units)
    return Diagnostics(
        tails=[_tail(engine, far) for far in engine.reachable],
        worst_pairs=worst,
        near_identical_count=count,
        near_identical=near_identical,
        samples_searched=len(pool.units),
    )


def unit_rates(pool: ImpostorTrials, threshold: float) -> tuple[np.ndarray, float | None]:
    """Each unit's impostor rate at a threshold, and the zoo index: their variance over their squared mean."""
    end, others = pool.above(threshold).end, len(pool.members) - 1
    identities, size = len(pool.kept_by_identity), len(pool.samples)
    units = np.r_[pool.probes[:end], pool.references[:end]]
    against = np.r_[pool.reference_identity[:end], pool.probe_identity[:end]]
    meetings, hits = np.unique(units * identities + against, return_counts=True)
    unit, identity = np.divmod(meetings, identities)
    shares = hits / pool.kept_by_identity[identity]
    sums, squares = (np.bincount(unit, each, size)[pool.units] for each in (shares, shares**2))
    if not end or others < 2:
        return sums / others, None
    weights = 1 / pool.kept_by_identity[pool.samples.identity[pool.units]]
    # Products over two different identities estimate the squared rate without the binomial noise of its estimate.
    squared_rate = np.average((sums**2 - squares) / (others * (others - 1)), weights=weights)
    return sums / others, max(0.0, float(squared_rate / np.average(sums / others, weights=weights) ** 2 - 1))


def _tail(engine: Engine, far: float) -> Tail:
    assert engine.ladder is not None
    protocol, samples = engine.protocol, engine.protocol.samples
    level, threshold = protocol.settings.guarantee(far).level(protocol.size), engine.oracle(far)
    pool = engine.ladder.reaching(far, threshold)
    rates, zoo_index = unit_rates(pool, threshold)
    error = None if zoo_index is None else relative_error(level, protocol.size, zoo_index)

    order = np.argsort(-rates, kind="stable")
    worst_of_each = np.sort(np.unique(samples.identity[pool.units[order]], return_index=True)[1])[:LISTED]
    hubs = [
        Hub(samples.names[samples.identity[unit]], samples.sample_name(unit), float(rate))
        for unit, rate in zip(pool.units[order[worst_of_each]], rates[order[worst_of_each]], strict=True)
        if rate > 0
    ]
    return Tail(
        far=far,
        oracle_threshold=float(protocol.units.readable(np.array(threshold))) if np.isfinite(threshold) else None,
        zoo_index=zoo_index,
        pairs=comb(protocol.size, 2),
        effective_pairs=None if error is None else (1 - level) / (level * error**2),
        acceptance_by_load=_acceptance_by_load(engine, far, threshold),
        hubs=hubs,
    )


def _acceptance_by_load(engine: Engine, far: float, threshold: float) -> list[LoadAcceptance]:
    """Of the genuine trials that the oracle accepts, the share that COVE accepts too, by hub load."""
    protocol, genuine = engine.protocol, engine.genuine
    guarantee, end = protocol.settings.guarantee(far), genuine.above(threshold).end
    random = hashing.generator("hub load", protocol.settings.seed)
    met, taken = np.zeros((2, HEAVY_LOAD + 1))
    for units in protocol.draws[:LOAD_DRAWS]:
        candidates = np.flatnonzero(~np.isin(genuine.probe_identity[:end], protocol.samples.identity[units]))
        chosen = random.permutation(candidates)[:LOAD_TRIALS]
        if not len(chosen):
            continue
        calibration = CalibrationSet(protocol.units[units])
        probes, references = protocol.units[genuine.probes[chosen]], protocol.units[genuine.references[chosen]]
        load = np.minimum(calibration.hub_load(probes, references, genuine.scores[chosen]), HEAVY_LOAD)
        accepted = calibration.accepts(probes, references, guarantee)
        weights = 1 / genuine.pair_counts[np.searchsorted(genuine.members, genuine.probe_identity[chosen])]
        weights *= len(candidates) / len(chosen)
        met += np.bincount(load, weights, len(met))
        taken += np.bincount(load, weights * accepted, len(met))
    return [
        LoadAcceptance(int(load), float(met[load] / met.sum()), float(taken[load] / met[load]))
        for load in np.flatnonzero(met)
    ]


def _near_identical(samples: Samples, units: np.ndarray) -> tuple[int, list[Pair]]:
    """How many impostor pairs are near-identical by cosine, whatever the score, and the closest of them."""
    plain, identity = Score().units(samples.vectors)[units], samples.identity[units]
    floor = float(int(NEAR_IDENTICAL * exact.scale(samples.vectors.shape[1]) ** 2))
    edges = pairs.scan(plain, floor=floor, budget=MOST_NEAR_IDENTICAL, identities=(identity, identity))
    count = len(edges) if edges.floor == floor else MOST_NEAR_IDENTICAL
    edges = edges.where(np.lexsort((edges.right, edges.left, -edges.scores))[: 10 * LISTED])
    return count, _pairs(samples, units[edges.left], units[edges.right], plain.readable(edges.scores))


def _pairs(samples: Samples, first: np.ndarray, second: np.ndarray, scores: np.ndarray) -> list[Pair]:
    return [
        Pair(
            identities=(samples.names[samples.identity[one]], samples.names[samples.identity[other]]),
            samples=(samples.sample_name(one), samples.sample_name(other)),
            score=float(score),
        )
        for one, other, score in zip(first, second, scores, strict=False)
    ]

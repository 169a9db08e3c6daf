"""How the TAR moves when identities are reweighted, both as genuine trials and as the tail that sets the bar.

Each draw keeps its place in the impostor tail, and the reweighted tail gives the score at that place. Hub loads are
left out here: they shift the TAR, but hardly its variation.
"""

from collections.abc import Mapping

import numpy as np

from cove_lightning.core import hashing
from cove_lightning.evaluation.engine.genuine import GenuineTrials
from cove_lightning.evaluation.engine.impostors import Ladder
from cove_lightning.evaluation.engine.series import Series
from cove_lightning.evaluation.protocol import Protocol

RESAMPLES = 200


def tars(
    protocol: Protocol, genuine: GenuineTrials, ladder: Ladder, series: Mapping[float, Series]
) -> dict[float, np.ndarray]:
    """For each FAR that has a TAR, that TAR under each reweighting."""
    if len(protocol.calibrating) > 1 and not np.array_equal(protocol.calibrating, protocol.tried):
        ladder = Ladder(protocol, protocol.calibrating)
    return {
        far: _reweighted(protocol, genuine, ladder, far, each.thresholds)
        for far, each in series.items()
        if np.isfinite(each.tar).any()
    }


def _reweighted(
    protocol: Protocol, genuine: GenuineTrials, ladder: Ladder, far: float, thresholds: np.ndarray
) -> np.ndarray:
    impostors = ladder.reaching(far, thresholds.min())
    places = impostors.cumulative_far[[impostors.count_above(threshold) for threshold in thresholds]]
    impostors = ladder.holding(far, min(1, 2 * places.max()))
    end = int(np.searchsorted(impostors.cumulative_far, 4 * places.max())) + 100
    passed = np.searchsorted(-genuine.scores, -np.r_[impostors.scores[: end + 1], impostors.floor])
    probes, references = impostors.probe_identity[:end], impostors.reference_identity[:end]
    resampled = np.empty(RESAMPLES)
    for index in range(RESAMPLES):
        # Exponential weights, by identity key, so that every contender sees the same ones.
        weight = -np.log((hashing.salted(protocol.population.keys, "reweight", index) + 0.5) / 2.0**64)
        tail = np.cumsum(impostors.weights[:end] * weight[probes] * weight[references])
        bars = np.searchsorted(tail, places * impostors.identity_pairs(weight), side="right")
        accepted = np.r_[0, np.cumsum(genuine.weights * weight[genuine.probe_identity])]
        resampled[index] = accepted[passed[bars]].mean() / weight[genuine.members].sum()
    return resampled

"""The threshold of the bootstrap rule."""

from math import comb

import numpy as np

from cove_lightning.core import hashing, pairs
from cove_lightning.core.budgets import largest_count
from cove_lightning.core.scores import Units

RESAMPLES = 200
BOOTSTRAP_QUANTILE = 0.95


def resampled_counts(size: int, seed: int, draw: int) -> np.ndarray:
    """How often each calibration identity comes up in each resample."""
    return hashing.generator("bootstrap", seed, draw).multinomial(size, np.full(size, 1 / size), RESAMPLES)


def threshold(units: Units, far: float, counts: np.ndarray) -> float:
    """The 95th percentile of the resamples' `quantile` thresholds, each pair weighted by its two counts."""
    totals = (len(units) ** 2 - (counts**2).sum(axis=1)) // 2
    orders = np.array([largest_count(far, int(total)) + 1 for total in totals])
    depth = 2 * int(orders.max()) + 50
    while True:
        edges = pairs.scan(units, budget=depth)
        edges = edges.where(np.argsort(-edges.scores))
        # A resample that the edges do not fill has a threshold at or under the floor.
        scores = np.r_[edges.scores, -np.inf]
        found = [
            scores[np.searchsorted(np.cumsum(weights.take(edges.left) * weights.take(edges.right)), order)]
            if total
            else np.inf
            for weights, order, total in zip(counts, orders, totals, strict=True)
        ]
        percentile = float(np.quantile(found, BOOTSTRAP_QUANTILE, method="inverted_cdf"))
        if percentile > -np.inf or depth >= comb(len(units), 2):
            return percentile
        depth *= 8

"""The threshold of the bootstrap rule."""

import numpy as np

from cove_lightning.core import hashing
from cove_lightning.core.budgets import Shape, largest_count
from cove_lightning.core.scoring import blocks, pairs
from cove_lightning.core.scoring.scores import Units

RESAMPLES = 200
BOOTSTRAP_QUANTILE = 0.95


def resampled_counts(shape: Shape, seed: int, draw: int) -> np.ndarray:
    """Return how often each calibration identity occurs in each resample. Each side is resampled by itself."""
    random = hashing.generator("bootstrap", seed, draw)
    sizes = [shape.size] if shape.probes is None else [shape.probes, shape.size - shape.probes]
    return np.hstack([random.multinomial(size, np.full(size, 1 / size), RESAMPLES) for size in sizes])


def threshold(units: Units, far: float, counts: np.ndarray) -> float:
    """Return the 95th percentile of the resamples' `quantile` thresholds. A pair weighs its two counts' product."""
    shape = units.shape
    totals = np.full(len(counts), shape.pairs()) if shape.two_sided else (shape.size**2 - (counts**2).sum(axis=1)) // 2
    orders = np.array([largest_count(far, int(total)) + 1 for total in totals])
    depth = 2 * int(orders.max()) + 50
    while True:
        edges = pairs.scan(units, budget=depth)
        edges = edges.select(np.argsort(-edges.scores))
        # A resample that the edges do not fill has a threshold at or under the floor.
        scores = np.r_[edges.scores, -np.inf]
        found = [
            scores[np.searchsorted(np.cumsum(weights.take(edges.left) * weights.take(edges.right)), order)]
            if total
            else np.inf
            for weights, order, total in zip(counts, orders, totals, strict=True)
        ]
        percentile = float(np.quantile(found, BOOTSTRAP_QUANTILE, method="inverted_cdf"))
        if percentile > -np.inf or depth >= shape.pairs():
            return percentile
        # Ties at the floor are left out of the edges, and may be too many to list.
        if len(edges) < depth // 2:
            reached = _weight_at_least(units, edges.floor, counts) >= orders
            found = np.maximum(found, np.where(reached, edges.floor, -np.inf)).tolist()
            percentile = float(np.quantile(found, BOOTSTRAP_QUANTILE, method="inverted_cdf"))
            if percentile > -np.inf:
                return percentile
        depth *= 8


def _weight_at_least(units: Units, cutoff: float, counts: np.ndarray) -> np.ndarray:
    """Return, for each resample, the total weight of the pairs that score at least `cutoff`."""
    weights = counts.astype(np.float64)
    total = np.zeros(len(counts))
    for block in blocks.blocks_of(units):
        passing = (block.scores() >= cutoff).cpu().numpy()
        total += (weights[:, block.rows] @ passing * weights[:, block.columns]).sum(axis=1)
    return total

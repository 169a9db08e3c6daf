"""A permutation test of whether deployment identities have heavier impostor tails than calibration identities."""

from math import comb

import numpy as np

from cove_lightning.core import hashing, pairs
from cove_lightning.core.scores import Units

DEPTHS = (16, 64, 256, 1024)
PERMUTATIONS = 999
MOST_IDENTITIES = 5000


def shift_p_value(pooled: Units, calibration_size: int, seed: int) -> float:
    """The p-value for one unit of each identity, the calibration ones first. Each side needs two or more."""
    deployed_size = len(pooled) - calibration_size
    # A run of ties that straddles a depth is left out whole, so the labels play no part in picking the pairs.
    edges = pairs.scan(pooled, budget=max(DEPTHS))
    observed = np.arange(len(pooled)) >= calibration_size
    labellings = np.tile(observed, (PERMUTATIONS + 1, 1))
    labellings[1:] = hashing.generator("shift", seed).permuted(labellings[1:], axis=1)

    standardised = []
    for depth in DEPTHS:
        top = edges.at_most(depth)
        left, right = labellings[:, top.left], labellings[:, top.right]
        deployed, calibrating = (left & right).sum(axis=1), (~left & ~right).sum(axis=1)
        contrast = deployed / comb(deployed_size, 2) - calibrating / comb(calibration_size, 2)
        if np.ptp(contrast) > 0:
            standardised.append((contrast - contrast.mean()) / contrast.std())
    if not standardised:
        return 1.0
    largest = np.max(standardised, axis=0)
    return float(np.mean(largest >= largest[0]))

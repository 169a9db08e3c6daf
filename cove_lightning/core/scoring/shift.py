"""A permutation test of whether deployment identities have heavier impostor tails than calibration identities."""

import numpy as np
import torch
from torch import Tensor

from cove_lightning.core import hashing
from cove_lightning.core.scoring import pairs
from cove_lightning.core.scoring.scores import Units

DEPTHS = (16, 64, 256, 1024)
PERMUTATIONS = 999
MOST_IDENTITIES = 5000


def deployment_p_value(calibration: Units, vectors: Tensor, is_reference: np.ndarray | None, seed: int) -> float:
    """Return the shift test's p-value for new quantised rows against calibration units, whose probes come first."""
    step = -(-len(calibration) // MOST_IDENTITIES)
    own = calibration[:MOST_IDENTITIES] if is_reference is None else calibration[::step]
    sides = None if is_reference is None else np.r_[own.is_reference, is_reference]
    pooled = torch.cat([own.vectors, own.score.transform(vectors).to(own.vectors)])
    return shift_p_value(own.score.units_from_transformed(pooled, sides), len(own), seed)


def shift_p_value(pooled: Units, calibration_size: int, seed: int) -> float:
    """Return the p-value for one unit of each identity, calibration first. Each part must have at least one pair."""
    calibration_pairs, deployed_pairs = pooled[:calibration_size].shape.pairs(), pooled[calibration_size:].shape.pairs()
    # A run of ties that straddles a depth is left out whole, so the labels play no part in picking the pairs.
    edges = pairs.scan(pooled, budget=max(DEPTHS))
    labellings = np.tile(np.arange(len(pooled)) >= calibration_size, (PERMUTATIONS + 1, 1))
    random, sides = hashing.generator("shift", seed), pooled.is_reference
    for side in [slice(None)] if sides is None else [~sides, sides]:  # only like units are exchangeable
        labellings[1:, side] = random.permuted(labellings[1:, side], axis=1)

    standardised = []
    for depth in DEPTHS:
        top = edges.keep_top(depth)
        left, right = labellings[:, top.left], labellings[:, top.right]
        deployed, calibrating = (left & right).sum(axis=1), (~left & ~right).sum(axis=1)
        contrast = deployed / deployed_pairs - calibrating / calibration_pairs
        if np.ptp(contrast) > 0:
            standardised.append((contrast - contrast.mean()) / contrast.std())
    if not standardised:
        return 1.0
    largest = np.max(standardised, axis=0)
    return float(np.mean(largest >= largest[0]))

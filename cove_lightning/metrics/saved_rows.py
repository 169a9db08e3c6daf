"""Quantised rows as floats again, for saving an epoch's embeddings."""

import numpy as np
from torch import Tensor

from cove_lightning.core.scoring import exact


def unit_vectors(vectors: Tensor) -> np.ndarray:
    """Float32 rows of length 1 that are quantised to these very rows again.

    Scaling alone could carry a large value past the next half. So every value moves outwards, or inwards, by one and
    the same step, which need not pass a half because the rows that were rounded had the right length.
    """
    units, length = np.empty(vectors.shape, dtype=np.float32), exact.scale(vectors.shape[1])
    size = max(1, exact.CHUNK_VALUES // vectors.shape[1])
    for start in range(0, len(vectors), size):
        rows = vectors[start : start + size].cpu().numpy().astype(np.float64)
        total, excess = np.abs(rows).sum(1, keepdims=True), (rows**2).sum(1, keepdims=True) - length**2
        signs = np.where((rows == 0) & (excess < 0), 1, np.sign(rows))
        count = np.abs(signs).sum(1, keepdims=True)
        step = (np.sqrt(total**2 - count * excess) - total) / count
        units[start : start + size] = (rows + step * signs) * (total > 0) / length
    return units

"""Templates: several samples of one identity, pooled into one reference."""

import torch
from torch import Tensor

from cove_lightning.core import exact

VALUES_AT_ONCE = 1 << 22


def pooled(vectors: Tensor) -> Tensor:
    """From quantised `(templates, samples, width)` to the float32 means of unit-length embeddings.

    The sums are of integers, so the order of the samples changes nothing.
    """
    _, size, width = vectors.shape
    parts = vectors.split(max(1, VALUES_AT_ONCE // (size * width)))
    # A GPU would multiply by the reciprocal of a plain number, and round otherwise than a CPU.
    length = torch.tensor([size * exact.scale(width)], dtype=torch.float64, device=vectors.device)
    return torch.cat([(part.sum(dim=1, dtype=torch.float64) / length).float() for part in parts])

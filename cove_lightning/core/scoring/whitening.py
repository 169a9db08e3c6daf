"""The transform of the whitened score, which evens out the directions in which a cohort's embeddings vary.

With mu the cohort's mean and C its covariance, scaled so that the eigenvalues have mean 1:

    W = round(2^20 (I + 2 C)^(-1/2))        the whitened unit of q = quantise((q - mu) W)

mu and W are integers, and every partial sum of that product is one under 2^34. So it is exact in float64, in any order.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cove_lightning.core import hashing, options
from cove_lightning.core.scoring import exact
from cove_lightning.core.warning_classes import InputWarning, warn

STEPS = 2**20
ROWS_AT_ONCE = 1024
MEAN, MATRIX = "whitening.mean", "whitening.matrix"


@dataclass(frozen=True)
class Whitening:
    """mu, of shape `(width,)`, and W, of shape `(width, width)`. Both hold integers in float64."""

    mean: Tensor
    matrix: Tensor

    @classmethod
    def fit(cls, cohort: Tensor, trace: int | None = None) -> "Whitening":
        """Fit the transform to quantised rows, and put it on their device. Their order changes nothing.

        Args:
            trace: What the eigenvalues of C add up to, by default the width. A lower one whitens less.
        """
        require_width(cohort.shape[1])
        rows = cohort.cpu()
        rows = rows[torch.from_numpy(np.argsort(hashing.row_keys(rows.numpy())))].double()
        mean = rows.mean(dim=0)
        rows -= mean
        if total := float(rows.square().sum()):
            root = _inverse_root(rows.mul_(((trace or rows.shape[1]) / total) ** 0.5))
        else:
            warn(
                "All of the cohort's embeddings are equal, so whitening can only subtract their mean. Give a cohort "
                "of many identities, and check that the encoder has not collapsed.",
                InputWarning,
            )
            root = torch.eye(len(mean), dtype=torch.float64, device="cpu")
        return cls(mean.round_().to(cohort.device), root.mul_(STEPS).round_().to(cohort.device))

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "Whitening | None":
        """Read the transform from stored tensors, if it is there. Refitting could change a last digit."""
        return cls(tensors[MEAN].double(), tensors[MATRIX].double()) if MATRIX in tensors else None

    def tensors(self) -> dict[str, Tensor]:
        """Return the tensors to store."""
        return {MEAN: self.mean.int(), MATRIX: self.matrix.int()}

    def apply(self, vectors: Tensor) -> Tensor:
        """Whiten quantised rows, and quantise them again. A row that equals the mean becomes all zeros."""
        units = torch.empty_like(vectors, dtype=torch.int16)
        for start in range(0, len(vectors), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            units[rows] = exact.quantise((vectors[rows] - self.mean) @ self.matrix)  # autocast leaves float64 alone
        return units


def require_width(width: int) -> None:
    """Refuse embeddings so wide that whitening would take too much time and memory."""
    if width > options.MAX_WHITENED_WIDTH:
        raise ValueError(
            f"The whitened score takes a width of at most {options.MAX_WHITENED_WIDTH:,}, and these embeddings have "
            f"{width:,}. Choose another `score`, or a narrower encoder."
        )


def _inverse_root(rows: Tensor) -> Tensor:
    """Return (I + 2 C)^(-1/2) for C = X'X, from the eigenvectors of X'X or of XX', whichever is smaller."""
    count, width = rows.shape
    if count >= width:
        values, axes = torch.linalg.eigh(rows.T @ rows)
        root: Tensor = (axes * (1 + 2 * values).rsqrt()) @ axes.T
        return root
    values, weights = torch.linalg.eigh(rows @ rows.T)
    # Each column is an axis of C times the root of its eigenvalue v, and (1/s - 1) / v = -2 / (s (1 + s)).
    axes = rows.T @ weights
    stretch = (1 + 2 * values).sqrt()
    root = (axes * (-2 / (stretch * (1 + stretch)))) @ axes.T
    root.diagonal().add_(1)
    return root

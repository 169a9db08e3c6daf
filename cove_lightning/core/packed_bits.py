"""Telling sign bits that are packed eight to a byte from embeddings that are quantised to a byte for each value."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cove_lightning.core.warning_classes import COVEWarning, InputWarning, warn

ROWS_READ = 1024
LEAST_BYTES = 256
LEAST_DISTINCT_BYTES = 32
MOST_DISTANCE = 0.2
ADVICE = (
    "The embeddings look like sign bits packed eight to a byte, but each byte is scored as one number. If they are "
    "bits, unpack them first: `numpy.unpackbits(embeddings.astype('uint8'), axis=1) * 2.0 - 1`."
)


def warn_if_packed(matrix: Tensor) -> None:
    """Say how to unpack embeddings without labels, if they look packed."""
    if looks_packed(matrix, ()):
        warn(ADVICE, InputWarning)


def looks_packed(matrix: Tensor, identities: Sequence[str]) -> bool:
    """Whether embeddings look like packed bits. Their identities, if known, make the judgement surer.

    In a packed byte all bits are alike. In a number the low bits are noise, and the high ones are not.
    """
    if matrix.numel() < LEAST_BYTES or _has_fractions(matrix):
        return False
    owners = np.array(identities[:ROWS_READ])
    values = matrix[:ROWS_READ].cpu().float().numpy()
    if not (np.abs(values) <= 255).all() or (values % 1).any():
        return False
    signed = values.min() < 0
    if signed and (values.min() < -128 or values.max() > 127):
        return False
    octets = (values + 128 * signed).astype(np.uint8)
    # Clipped and sparse numbers pile up at the ends and at zero.
    inner = octets[(values != 0) & (octets != 0) & (octets != 255)]
    if len(np.unique(inner)) < LEAST_DISTINCT_BYTES:
        return False
    high, low = (np.bincount(half, minlength=16) / len(inner) for half in (inner >> 4, inner & 15))
    if np.abs(high - low).sum() / 2 > MOST_DISTANCE:
        return False
    # Evenly spread numbers get this far, but within an identity their highest bit changes less than their lowest.
    order = np.argsort(owners, kind="stable")
    same = owners[order[1:]] == owners[order[:-1]]
    changes = octets[order[1:][same]] ^ octets[order[:-1][same]]
    return changes.size < LEAST_BYTES or bool((changes >> 7).mean() >= 0.75 * (changes & 1).mean())


class FirstBatches:
    """Judges the first rows of a stream once, since a single batch may be too small to tell by."""

    def __init__(self) -> None:
        self._matrices: list[Tensor] = []
        self._identities: list[str] = []
        self._is_open = True

    def add(self, matrix: Tensor, identities: Sequence[str]) -> None:
        """Keep a batch, until there are enough rows or the first shows that these are no bytes."""
        if not self._is_open or not len(matrix):
            return
        first = self._matrices[0] if self._matrices else None
        if _has_fractions(matrix) if first is None else first.shape[1] != matrix.shape[1]:
            self._is_open = False
            return
        self._matrices.append(matrix[:ROWS_READ].to("cpu", torch.float32, copy=True))
        self._identities += identities[:ROWS_READ]
        self._is_open = len(self._identities) < ROWS_READ

    def take_warnings(self) -> list[COVEWarning]:
        """A warning if the rows so far look packed. They are then forgotten."""
        packed = bool(self._matrices) and looks_packed(torch.cat(self._matrices), self._identities)
        self._matrices, self._identities, self._is_open = [], [], True
        return [InputWarning(ADVICE)] if packed else []


def _has_fractions(matrix: Tensor) -> bool:
    return bool((matrix[0].float() % 1 != 0).any())

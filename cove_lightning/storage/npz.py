"""The npz file in which COVE saves embeddings. Its arrays are named as the arguments of `evaluate`."""

import io
import json
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

# The encoder's description as JSON, and each row's doubts with spaces between them.
ENCODER, DOUBTS = "cove_encoder", "cove_flags"
# Sample ids in which the copies of an image or a clip share one.
COUNTED_IDS = "cove_counted_ids"
_COMMENT = b"cove-lightning"


def to_npz(
    embeddings: np.ndarray,
    labels: Mapping[str, Sequence[str] | None],
    encoder: Mapping[str, Any] | None = None,
    doubts: Sequence[Sequence[str]] = (),
    counted_ids: Sequence[str] = (),
) -> bytes:
    """The file's content. Labels that are None are left out."""
    arrays: dict[str, Any] = {name: np.array(each, dtype=str) for name, each in labels.items() if each is not None}
    if encoder is not None:
        arrays[ENCODER] = np.array(json.dumps(encoder))
    if any(doubts):
        arrays[DOUBTS] = np.array(list(map(" ".join, doubts)))
    if counted_ids:
        arrays[COUNTED_IDS] = np.array(counted_ids, dtype=str)
    stream = io.BytesIO()
    np.savez(stream, embeddings=embeddings, **arrays)
    with zipfile.ZipFile(stream, "a") as archive:
        archive.comment = _COMMENT
    return stream.getvalue()


def is_ours(path: Path) -> bool:
    """Whether COVE wrote a file, as its comment or its record of the encoder shows."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.comment == _COMMENT or f"{ENCODER}.npy" in archive.namelist()
    except zipfile.BadZipFile:
        return False

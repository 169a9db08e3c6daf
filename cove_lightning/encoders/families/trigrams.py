"""Texts as counts of their runs of three characters, which needs no model.

Verifiers and galleries store these embeddings, so every step here must stay as it is.
"""

import re
import unicodedata
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from cove_lightning.core.doubts import Doubt
from cove_lightning.encoders.backbone import Backbone, Recipe, Steps

NAME = "trigrams"
WIDTH = 2048
_ALL_BITS = 0xFFFFFFFF
_CRC_STEPS = np.array([zlib.crc32(bytes([byte]), _ALL_BITS) ^ _ALL_BITS for byte in range(256)], dtype=np.uint32)
_SPACE = ord(" ")
_LETTER_OR_DIGIT = re.compile("[A-Za-z0-9]")


class _WithoutPunctuation(dict[int, int | None]):
    """A table for `str.translate`, which is filled as characters are met."""

    def __missing__(self, code: int) -> int | None:
        self[code] = None if unicodedata.category(chr(code)).startswith("P") else code
        return self[code]


_KEPT = _WithoutPunctuation()


class Trigrams(Backbone):
    """The encoder called `trigrams`. All its work is preprocessing."""

    is_cheap = True

    def __init__(self) -> None:
        recipe = Recipe(library="cove-lightning", library_version="1", architecture=NAME, modality="text")
        super().__init__(nn.Identity(), Steps(_words, _counts, _doubts, alike_by_design=True), recipe)

    def save(self, folder: Path) -> None:
        raise ValueError(f'The {NAME} encoder has nothing to save. Load it again with load_encoder("{NAME}").')


def _words(text: str) -> str:
    """A text's words without case or punctuation, with a space between them."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().translate(_KEPT).split())


def _doubts(text: str) -> list[Doubt]:
    return [] if _LETTER_OR_DIGIT.search(text) or _words(text) else [Doubt.BLANK]


def _counts(texts: Sequence[str]) -> Tensor:
    """A row for each text. A trigram's CRC-32 picks a column by its lowest 11 bits, and is -1 if its highest is set."""
    encoded = [text.encode() + b" " for text in texts]
    data = np.frombuffer(b" " + b"".join(encoded), dtype=np.uint8)
    characters = np.r_[np.flatnonzero(data & 0xC0 != 0x80), len(data)]
    # Each character of a word is the middle of one trigram, and neighbouring words share the space that pads them.
    middles = np.flatnonzero(data[characters[:-1]] != _SPACE)
    hashes = _crc32(data, characters[middles - 1], characters[middles + 2])
    rows = np.repeat(np.arange(len(texts)), list(map(len, encoded)))[characters[middles] - 1]
    counts = np.zeros((len(texts), WIDTH), dtype=np.float32)
    places = rows * WIDTH + hashes % WIDTH
    np.add.at(counts.reshape(-1), places, np.where(hashes >> 31, np.float32(-1), np.float32(1)))
    # Every embedding needs a direction, even that of a text which is all punctuation.
    counts[np.bincount(rows, counts.take(places) != 0, len(texts)) == 0, 0] = 1
    return torch.from_numpy(counts)


def _crc32(data: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """`zlib.crc32` of many short slices at once."""
    state = np.full(len(starts), _ALL_BITS, dtype=np.uint32)
    sizes = ends - starts
    for offset in range(sizes.max(initial=0)):
        stepped = _CRC_STEPS.take((state ^ data.take(starts + offset, mode="clip")) & 0xFF) ^ (state >> 8)
        np.copyto(state, stepped, where=sizes > offset)
    return ~state

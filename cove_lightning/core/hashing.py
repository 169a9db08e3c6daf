"""Seeded hashes. Every random choice comes from one, so row order and the global random state play no part."""

from collections.abc import Iterable
from hashlib import blake2b

import numpy as np


def text_keys(texts: Iterable[str]) -> np.ndarray:
    """Return a 64-bit key for each text, the same in every process."""
    digests = [blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest() for text in texts]
    return np.frombuffer(b"".join(digests), dtype="<u8").copy()


def short_hash(value: object) -> str:
    """Return a hash of 16 hexadecimal digits for a value of built-in types."""
    return f"{text_keys([repr(value)])[0]:016x}"


def mix(keys: np.ndarray) -> np.ndarray:
    """Scramble 64-bit keys with the SplitMix64 finaliser, a bijection in which every bit affects every other."""
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))


def derive_keys(keys: np.ndarray, *purpose: object) -> np.ndarray:
    """Derive new keys from `keys`, independent of those derived for any other `purpose`."""
    return mix(mix(keys) + text_keys([repr(purpose)]))


def identity_keys(names: Iterable[str], seed: int) -> np.ndarray:
    """Return each identity's seeded key, from which every random choice among identities is derived."""
    return derive_keys(text_keys(names), "identities", seed)


def row_keys(rows: np.ndarray) -> np.ndarray:
    """Return a 64-bit key for each row of integers."""
    multipliers = derive_keys(np.arange(rows.shape[1], dtype=np.uint64), "columns") | np.uint64(1)
    return np.einsum("ij,j->i", rows, multipliers.view(np.int64), dtype=np.int64).view(np.uint64)


def shuffle(texts: Iterable[str], *purpose: object) -> list[str]:
    """Return the distinct texts in a seeded order that does not depend on the order given."""
    distinct = list(set(texts))
    return [distinct[index] for index in np.argsort(derive_keys(text_keys(distinct), *purpose))]


def generator(*purpose: object) -> np.random.Generator:
    """Return a random generator seeded by `purpose`. Use it only on items that are already in hashed order."""
    return np.random.default_rng(text_keys([repr(purpose)]))

"""Keeping a seeded part of some data, for a quick look."""

from collections import Counter
from collections.abc import Sequence
from itertools import repeat

import numpy as np

from cove_lightning.core import hashing


def limited_rows(
    identities: Sequence[str],
    sample_keys: np.ndarray,
    most_identities: int | None,
    most_each: int | None,
    seed: int,
    sides: Sequence[str] | None = None,
) -> list[int]:
    """The rows of a quick first look, counted within each side. A larger limit keeps all that a smaller one kept."""
    most_each = most_each or len(identities)
    kept = set(hashing.shuffled(identities, "limit", seed)[:most_identities])
    runs = list(zip(identities, sides or repeat(None), strict=False))
    taken: Counter[tuple[str, str | None]] = Counter()
    rows = []
    for row in np.argsort(
        hashing.salted(sample_keys ^ hashing.mix(hashing.text_keys(identities)), "limit", seed)
    ).tolist():
        if identities[row] in kept and taken[runs[row]] < most_each:
            taken[runs[row]] += 1
            rows.append(row)
    return sorted(rows)

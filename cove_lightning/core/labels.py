"""Identities, groups and sample ids. All are kept as text, so 7 and "7" are one label and "007" is another."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np


def as_labels(values: Any, name: str, count: int | None = None) -> list[str]:
    """Integers or strings as text, one for each of `count` rows."""
    if getattr(values, "shape", None) in ((), (count, 1)):  # a column, or a batch of one that was squeezed
        values = values.reshape(-1) if hasattr(values, "reshape") else values
    items = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(items, str | bytes | Mapping | Set) or not isinstance(items, Iterable):
        raise ValueError(f"{name} must be a sequence with one label for each row, found {type(items).__name__}.")
    labels = [item if type(item) is str else _as_text(item, name, row) for row, item in enumerate(items)]
    if count is not None and len(labels) != count:
        raise ValueError(f"Found {count:,} embeddings but {len(labels):,} {name}. Give one for each row.")
    return labels


def _as_text(item: Any, name: str, row: int) -> str:
    value = item.tolist() if hasattr(item, "tolist") else item
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, int | str):
        return str(value)
    # Floats are refused because large ids may already have been rounded into one another.
    hint = " Cast whole numbers to an integer type." if isinstance(value, float) and value.is_integer() else ""
    raise ValueError(f"{name} must be a flat sequence of integers or strings, but row {row} holds {value!r:.60}.{hint}")


def factorise(labels: Iterable[str]) -> tuple[list[str], np.ndarray]:
    """The distinct labels as first met, and each label's position among them."""
    positions: dict[str, int] = {}
    codes = np.array([positions.setdefault(label, len(positions)) for label in labels], dtype=np.int64)
    return list(positions), codes

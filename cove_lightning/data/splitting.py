"""Seeded choices of identities and samples that do not depend on row order."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from cove_lightning.core import hashing, roles
from cove_lightning.core.labels import as_labels


def split_by_identity(data: Any, shares: Mapping[str, float], *, identities: Any = "identity", seed: int = 0) -> Any:
    """Cut a data set into parts that share no identity.

    Args:
        data: A `datasets.Dataset`, or anything with a length and indexing, such as a torch data set.
        shares: Each part's share of the identities, by name. They add up to 1.
        identities: The name of the identity column, or an identity for each row.
        seed: Picks the parts.

    Returns:
        A `datasets.DatasetDict` for a `datasets.Dataset`, and otherwise a dict of torch `Subset`s.

    Example:
        >>> parts = split_by_identity(range(8), {"train": 0.75, "validation": 0.25}, identities=[0, 1, 2, 3] * 2)
        >>> len(parts["train"]), len(parts["validation"])
        (6, 2)
    """
    import datasets
    from torch.utils.data import Subset

    from cove_lightning.data import schema

    tabular = isinstance(data, datasets.Dataset)
    if isinstance(identities, str) and not tabular:
        raise ValueError(
            f"{type(data).__name__} has no columns to name. Give an identity for each row as `identities`."
        )
    labels = (
        schema.column(data, identities)
        if isinstance(identities, str)
        else as_labels(identities, "identities", len(data))
    )
    rows = roles.rows_by_role(labels, shares, seed)
    if tabular:
        return datasets.DatasetDict({name: data.select(part) for name, part in rows.items()})
    return {name: Subset(data, part) for name, part in rows.items()}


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

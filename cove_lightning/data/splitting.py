"""Seeded choices of identities and samples that do not depend on row order."""

from collections.abc import Mapping
from typing import Any

from cove_lightning.core import roles
from cove_lightning.core.labels import as_labels
from cove_lightning.core.rows import HEADERS
from cove_lightning.data.loaded import select_rows


def split_by_identity(data: Any, shares: Mapping[str, float], *, identities: Any = "identity", seed: int = 0) -> Any:
    """Cut a data set into parts that share no identity.

    Args:
        data: A `datasets.Dataset`, what `load_embeddings` returns, or anything with a length and indexing, such as a
            torch data set.
        shares: Each part's share of the identities, by name. They add up to 1.
        identities: The name of the identity column, or an identity for each row.
        seed: Picks the parts.

    Returns:
        A `datasets.DatasetDict` for a `datasets.Dataset`. For saved embeddings, a dict of parts in the form that
        `load_embeddings` gives. Otherwise a dict of torch `Subset`s.

    Example:
        >>> parts = split_by_identity(range(8), {"train": 0.75, "validation": 0.25}, identities=[0, 1, 2, 3] * 2)
        >>> len(parts["train"]), len(parts["validation"])
        (6, 2)
    """
    if isinstance(data, Mapping) and "embeddings" in data:
        return _split_saved(data, shares, identities, seed)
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


def _split_saved(saved: Mapping[str, Any], shares: Mapping[str, float], identities: Any, seed: int) -> dict[str, Any]:
    if isinstance(identities, str):
        key = {header: name for name, header in HEADERS.items()}.get(identities, identities)
        if key not in saved:
            raise ValueError(
                f"The embeddings have no {key}, only {', '.join(saved)}. Give an identity for each row as `identities`."
            )
        identities = saved[key]
    if "trials" in saved:
        raise ValueError(
            "A trial list refers to rows of the whole set. To split the embeddings, read them without `trials`."
        )
    labels = as_labels(identities, "identities", len(saved["embeddings"]))
    return {name: select_rows(saved, rows) for name, rows in roles.rows_by_role(labels, shares, seed).items()}

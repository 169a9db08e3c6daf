"""What `load_embeddings` returns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor


class Saved(dict[str, Any]):
    """`embeddings` and their labels, under the names of `evaluate`'s arguments.

    Attributes:
        encoder: The description of the encoder that made them, if the file has it.
    """

    encoder: dict[str, Any] | None = None
    _flags: Sequence[Sequence[str]] = ()
    _ignored = 0


def select_rows(saved: Saved, rows: list[int]) -> Saved:
    """Some rows of saved embeddings, with their labels, their flags and the record of their encoder."""
    part = Saved({name: _taken(column, rows) for name, column in saved.items()})
    part.encoder = saved.encoder
    part._flags = saved._flags and [saved._flags[row] for row in rows]
    part._ignored = saved._ignored
    return part


def _taken(column: Any, rows: list[int]) -> Any:
    if isinstance(column, np.ndarray | Tensor):
        return column[rows]
    cells = list(column)
    return [cells[row] for row in rows]

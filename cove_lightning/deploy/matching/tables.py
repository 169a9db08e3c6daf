"""The tables of a matching: how large they may be, and which of their rows can be proposed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from cove_lightning.core import doubts, options
from cove_lightning.core.feedback import counted
from cove_lightning.core.rows import require_same_width
from cove_lightning.core.scoring import exact
from cove_lightning.core.warning_classes import InputWarning, warn
from cove_lightning.deploy import arguments
from cove_lightning.encoders.inputs.decoded import require_list

_ROWS_AT_ONCE = 1024
# Some rows' embeddings, their places in the table, and the doubts about each.
_Slice = tuple[Tensor, Sequence[int], Sequence[Sequence[str]]]


@dataclass(frozen=True)
class UsableRows:
    """The quantised `vectors` of the `rows` of a table that may be proposed, and why each other row is `left_out`."""

    vectors: Tensor
    rows: np.ndarray
    left_out: dict[int, str]

    @property
    def count(self) -> int:
        """The number of rows in the whole table."""
        return len(self.rows) + len(self.left_out)


def require_row_count(name: str, count: int) -> None:
    """Refuse a table that is empty or too long."""
    options.check_integer(f"The number of {name}", count, 1, options.MAX_MATCHED_ROWS)


def usable_rows(tables: Mapping[str, Any], encoder: Any) -> list[UsableRows]:
    """Return the usable rows of each table, by side. Every table is checked before the first is embedded."""
    raw = [side for side, given in tables.items() if encoder is not None and not _holds_embeddings(given)]
    counts = {}
    for side, given in tables.items():
        if side in raw:
            require_list(given, f"{side}s")
        counts[side] = len(arguments.embeddings_in(given))
        require_row_count(f"{side}s", counts[side])
    found = []
    for side, given in tables.items():
        left_out: dict[int, str] = {}
        if side in raw:
            slices = _embedded(given, side, encoder, sum(counts.values()), left_out)
        else:
            slices = _sliced(given, f"{side}s")
        found.append(_quantised(slices, f"{side}s", counts[side], left_out))
    require_same_width([each.vectors for each in found])
    return found


def _holds_embeddings(given: Any) -> bool:
    """Whether a table is a matrix of numbers or has one. A DataFrame beside an encoder may be a column of codes."""
    if isinstance(given, Mapping):
        return "embeddings" in given
    return isinstance(given, Tensor) or (
        isinstance(given, np.ndarray) and given.ndim == 2 and given.dtype.kind in "fiub"
    )


def _sliced(given: Any, name: str) -> Iterator[_Slice]:
    matrix = exact.as_matrix(arguments.embeddings_in(given), name)
    own = arguments.doubts_of(given) or [()] * len(matrix)
    for start in range(0, len(matrix), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        yield matrix[rows], range(len(matrix))[rows], own[rows]


def _embedded(inputs: Any, side: str, encoder: Any, rows_in_all: int, unreadable: dict[int, str]) -> Iterator[_Slice]:
    """Embed a slice at a time, so that the floats of a whole table are never held. It fills in `unreadable`."""

    remaining = iter(inputs)
    doubted: dict[str, Sequence[str]] = {}
    for start in range(0, len(inputs), _ROWS_AT_ONCE):
        embeddings, known = arguments.embed_readable(encoder, list(islice(remaining, _ROWS_AT_ONCE)), 32, side)
        unreadable |= {start + row: reason for row, reason in known.unreadable.items()}
        if not known.rows:
            continue
        most = options.MAX_MATCHED_VALUES // embeddings.shape[1]
        options.check_integer(f"At a width of {embeddings.shape[1]:,}, the number of rows in all", rows_in_all, 1, most)
        rows = [start + row for row in known.rows]
        own = zip(rows, known.doubts, strict=True)
        doubted |= {f"row {row}": each for row, each in own if each and not arguments.why_unusable(each)}
        yield exact.as_matrix(embeddings), rows, known.doubts
    doubts.warn_about(list(doubted), list(doubted.values()))


def _quantised(slices: Iterator[_Slice], name: str, count: int, left_out: dict[int, str]) -> UsableRows:
    vectors = None
    usable: list[int] = []
    for embeddings, rows, own_doubts in slices:
        quantised = exact.quantise(embeddings)
        if vectors is None:
            vectors = quantised.new_empty((count, quantised.shape[1]))
        for row, own, is_zero in zip(rows, own_doubts, exact.are_zero(quantised), strict=True):
            if reason := arguments.why_unusable(own, is_zero):
                left_out[row] = reason
        kept = [place for place, row in enumerate(rows) if row not in left_out]
        vectors[len(usable) : len(usable) + len(kept)] = quantised[kept]
        usable += [rows[place] for place in kept]
    if left_out:
        row = min(left_out)
        example = f"such as row {row} ({left_out[row]})"
        if vectors is None or not usable:
            raise ValueError(f"None of the {count:,} {name} can be matched, {example}.")
        warn(
            f"Of the {name}, {counted(len(left_out), 'row')} will never be proposed, {example}. Rows count from 0.",
            InputWarning,
        )
    assert vectors is not None
    return UsableRows(vectors[: len(usable)], np.array(usable), dict(sorted(left_out.items())))

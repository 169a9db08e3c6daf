"""Parquet files, with errors that name the file."""

from collections.abc import Collection, Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from cove_lightning.data.tables.headers import Keys, Row, names_a_part

_BATCH_ROWS = 1024


@contextmanager
def opened(path: Path) -> Iterator[pyarrow.parquet.ParquetFile]:
    """A file whose damage, whenever it is met, is a `ValueError`."""
    with path.open("rb") as stream:
        try:
            yield pyarrow.parquet.ParquetFile(stream, page_checksum_verification=True)
        except MemoryError:
            raise
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise ValueError(
                f"Cannot read {path}: it is cut short, damaged or not Parquet ({str(error).strip().rstrip('.')}). "
                "Save or fetch it again."
            ) from None


def read_schema(path: Path) -> pyarrow.Schema:
    """The names and types of the columns."""
    with opened(path) as file:
        return file.schema_arrow


def holds_media(path: Path) -> bool:
    """Whether a column holds images or clips themselves, as `datasets` stores them."""
    columns = read_schema(path)
    inner = {name for each in columns if pyarrow.types.is_struct(each.type) for name in each.type.names}
    has_lists = any(hasattr(each.type, "value_type") and each.name in ("audio", "array") for each in columns)
    return "bytes" in inner or {"array", "sampling_rate"} <= inner or (has_lists and "sampling_rate" in columns.names)


def count_rows(path: Path) -> int:
    """The number of rows, without reading them."""
    with opened(path) as file:
        return int(file.metadata.num_rows)


def require_whole(path: Path) -> None:
    """Read every page, to find damage."""
    with opened(path) as file:
        for batch in file.iter_batches(_BATCH_ROWS // 16):
            batch.validate(full=True)


def parquet_rows(path: Path, kept: Collection[str] | None) -> Generator[Row, None, None]:
    """Each row. Of a list, a struct or a date outside the `kept` keys, only its presence is read."""
    with opened(path) as file:
        keys, number = Keys(file.schema_arrow.names), 0
        for batch in file.iter_batches(_BATCH_ROWS):
            columns = [
                _cells(path, key, column, is_kept=kept is None or key in kept or names_a_part(key))
                for key, column in zip(keys, batch.columns, strict=True)
            ]
            for cells in zip(*columns, strict=True):
                number += 1
                yield number, keys, cells


def _cells(path: Path, key: str, column: pyarrow.Array, *, is_kept: bool) -> list[Any]:
    if not is_kept and (pyarrow.types.is_nested(column.type) or pyarrow.types.is_temporal(column.type)):
        return [present or None for present in column.is_valid().to_pylist()]
    try:
        return column.to_pylist()
    except OverflowError:
        raise ValueError(
            f"The column {key} of {path} holds a date outside the years 1 to 9999. Save it as text, or leave it out."
        ) from None

"""Tables with an embedding in each row, as JSON, Python, NumPy, torch or a database prints one."""

import re
import warnings
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from cove_lightning.data.choices import Choices
from cove_lightning.data.tables import table_files
from cove_lightning.data.tables.headers import Row, column_key

COLUMNS = ("embedding", "embeddings")
_NAMED_BY = "`identity_column`"
_ROWS_TO_TELL = 20
_FEWEST_BARE_NUMBERS = 8
_PRINTED = re.compile(r"(?:(?:array|tensor)\()?\[\[?([^\[\]]*)\]\]?(?:(?:,[^\[\]]*)?\))?|\((.*)\)|\{(.*)\}", re.DOTALL)
_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")
_NUMBER = re.compile(r"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?)|null|\.\.\.|…", re.IGNORECASE)


def holds_vectors(path: Path, choices: Choices, needed: Sequence[str] = ()) -> bool:
    """Whether a table is to be read as embeddings, by its first rows. One that cannot be read is not."""
    if not table_files.is_table(path) or len(choices.input_column or ()) > 1:
        return False
    needed = needed or [table_files.identity_column(path, choices) or choices.identity_column]
    try:
        # Whichever reader follows gives the warnings and errors.
        with (
            warnings.catch_warnings(action="ignore"),
            table_files.opened_rows(path, needed, _NAMED_BY, choices.encoding, keep=_wanted(choices)) as rows,
        ):
            table = table_files.collect(path, islice(rows, _ROWS_TO_TELL), needed, _NAMED_BY)
    except (ValueError, OSError):
        return False
    name = table.find(*_wanted(choices))
    if choices.input_column:
        return name is not None and (name in COLUMNS or are_vectors(table.columns[name]))
    # Samples win over embeddings beside them, since an encoder may have been chosen for those.
    return name is not None and table.find(*table_files.INPUT_COLUMNS) is None


def read_vector_table(
    path: Path, choices: Choices, needed: Sequence[str], keep: Collection[str] | None, *, allow_empty: bool = False
) -> tuple[np.ndarray, table_files.Table]:
    """The embeddings as a float32 matrix, and the other columns. An empty cell that is allowed gives zeros."""
    wanted, values = _wanted(choices), array("f")
    width, filled = 0, []

    def without_vectors(rows: Iterator[Row]) -> Iterator[Row]:
        # The text of a vector is several times its size, so each is parsed as it passes.
        nonlocal width
        for number, keys, cells in rows:
            name = next((key for key in wanted if key in keys), None)
            place = f"{path}, {table_files.unit_of(path)} {number}: {name or wanted[0]}"
            cell = cells[keys.index(name)] if name else None
            yield number, keys, [None if key == name else each for key, each in zip(keys, cells, strict=False)]
            filled.append(not (allow_empty and _is_empty(cell)))
            if not filled[-1]:
                continue
            vector = _parse(cell, place)
            width = width or len(vector)
            if len(vector) != width:
                raise ValueError(
                    f"{place} has {len(vector):,} numbers, but the first has {width:,}. Embeddings must be whole and "
                    "of one length; a spreadsheet cuts a cell at 32,767 characters."
                )
            values.frombytes(vector.tobytes())

    with table_files.opened_rows(path, needed, _NAMED_BY, choices.encoding, keep=keep and wanted) as rows:
        table = table_files.collect(path, without_vectors(rows), needed, _NAMED_BY, keep=keep)
    if not width:
        raise ValueError(f"{path} has no embedding in any row.")
    table.columns.pop(table.find(*wanted) or "", None)
    matrix = np.frombuffer(values, dtype=np.float32).reshape(-1, width)
    if not all(filled):
        matrix, parsed = np.zeros((len(filled), width), dtype=np.float32), matrix
        matrix[filled] = parsed
    return matrix, table


def are_vectors(cells: Iterable[Any]) -> bool:
    """Whether most of a column's first cells are vectors, even ones that are cut short."""
    first = list(islice((cell for cell in cells if cell not in (None, "")), _ROWS_TO_TELL))
    return 2 * sum(map(_is_vector, first)) > len(first)


def not_samples(source: object, name: str) -> ValueError:
    """The error for vectors where samples are wanted."""
    return ValueError(
        f"The column {name} of {source} holds embeddings, which cannot be embedded again. Give them to `evaluate()` as "
        "an array, or give the command a table with a row and an identity for each, and name it as `input_column`."
    )


def _wanted(choices: Choices) -> tuple[str, ...]:
    return tuple(map(column_key, choices.input_column or COLUMNS))


def _is_vector(cell: Any) -> bool:
    if isinstance(cell, list):
        return bool(cell) and (isinstance(cell[0], int | float) or (len(cell) == 1 and _is_vector(cell[0])))
    if not isinstance(cell, str):
        return False
    text = cell.strip()
    numbers = _numbers(text)
    if not _PRINTED.fullmatch(text):
        # Without brackets, a few numbers are as likely a date, a size or a telephone number. The ends are not looked
        # at, because a cell that was cut has one bracket.
        numbers = numbers[1:-1] if len(numbers) >= _FEWEST_BARE_NUMBERS and "." in text else []
    return len(numbers) > 1 and all(_NUMBER.fullmatch(number.strip()) for number in numbers)


def _numbers(text: str) -> list[str]:
    match = _PRINTED.fullmatch(text)
    inner = _SCALAR.sub(r"\1", match[match.lastindex or 0] if match else text)
    # With one separator only, decimal commas give an error and not twice as many numbers.
    return inner.split("," if "," in inner else ";" if ";" in inner else None)


def _is_empty(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _parse(cell: Any, place: str) -> np.ndarray:
    if _is_empty(cell):
        raise ValueError(f"{place} is empty. Fill it in, or delete the row.")
    if isinstance(cell, str) and ("..." in cell or "…" in cell):
        raise ValueError(
            f"{place} was printed with '...' in place of most of its numbers, which are lost. Save the embeddings "
            "again, each as a list with `.tolist()`, or all in an npz file."
        )
    try:
        with np.errstate(over="ignore"):
            vector = np.array(_numbers(cell.strip()) if isinstance(cell, str) else cell, dtype=np.float32).squeeze()
    except (ValueError, TypeError, OverflowError):
        vector = np.empty(0, dtype=np.float32)
    if vector.ndim != 1 or not len(vector):
        shown = repr(cell) if len(repr(cell)) < 70 else f"{cell!r:.40} (and so on, to {repr(cell)[-20:]})"
        raise ValueError(f"{place} is {shown}, and must be a whole list of numbers such as [0.12, -0.5].")
    if not np.isfinite(vector).all():
        raise ValueError(f"{place} holds a number that is missing or infinite. Embed it again, or delete the row.")
    return vector

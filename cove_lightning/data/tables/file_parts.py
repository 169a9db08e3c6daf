"""Refusing rows that name stretches or boxes of one file. Files are embedded whole, so those would all be alike."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from cove_lightning.data.choices import Choices
from cove_lightning.data.tables.headers import column_key, names_a_part


def part_columns(columns: Collection[str], choices: Choices) -> list[str]:
    """The columns that are called like places within a file, and that no option gives another meaning."""
    inputs = [*(choices.input_column or ()), *(choices.pair_columns or ())]
    taken = set(map(column_key, [*inputs, *choices.id_column, *choices.label_column_names]))
    return [name for name in columns if names_a_part(column_key(name)) and column_key(name) not in taken]


def require_whole_files(
    origin: object, columns: Mapping[str, Sequence[Any]], files: Sequence[Any], choices: Choices
) -> None:
    """Refuse a column of places, such as `start` or `bbox`, that differs between the rows of one file.

    Args:
        files: Each row's file: one such list, or two for a table of pairs.
    """
    places = part_columns(columns, choices)
    if differing := [name for name in places if all(_differs_within(each, columns[name]) for each in files)]:
        raise ValueError(
            f"Rows of {origin} share a file and differ in {', '.join(differing)}, so they seem to name stretches or "
            "boxes of it. Each file is embedded whole, and they would all get one embedding. Save each part as a file "
            "of its own, and list those. If the rows do mean whole files, rename or delete those columns."
        )


def _differs_within(files: Iterable[Any], cells: Iterable[Any]) -> bool:
    first: dict[Any, str] = {}
    rows = zip(files, map(str, cells), strict=True)
    # A missing file has no hash, and an empty path is tidied to a dot.
    return any(first.setdefault(file, cell) != cell for file, cell in rows if file not in (None, "."))

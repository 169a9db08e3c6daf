"""Which columns of a table or a Hub data set give labels, and which only look as if they did."""

from collections.abc import Collection

from cove_lightning.core.rows import HEADERS
from cove_lightning.core.warning_classes import InputWarning, warn
from cove_lightning.data.choices import Choices
from cove_lightning.data.tables.headers import column_key


def find(columns: Collection[str], choices: Choices) -> dict[str, str]:
    """The column of each kind of label, for the kinds that are among `columns`."""
    by_key = {column_key(name): name for name in columns}
    found: dict[str, str] = {}
    for header, names in choices.label_columns.items():
        if present := [by_key[key] for key in map(column_key, names) if key in by_key]:
            found[header] = present[0]
    return found


def warn_of_unused(origin: object, columns: Collection[str], used: Collection[str], choices: Choices) -> None:
    """Name each column that is called like a label and is not read, unless an option chose another in its place."""
    taken = set(map(column_key, [*used, *(choices.input_column or ())]))
    for plural, header in HEADERS.items():
        unused = {header, plural} - taken
        for name in columns:
            if column_key(name) in unused and not choices.column_of(header):
                option = f'set `{header}_column="{name}"`' if hasattr(choices, f"{header}_column") else "keep it alone"
                warn(
                    f"The column {name} of {origin} is not read. If it holds the {plural.replace('_', ' ')} of the "
                    f"samples, {option}. If it does not, rename it.",
                    InputWarning,
                )

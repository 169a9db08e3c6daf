"""What a table says of its rows beside their inputs: labels, ids and names."""

from collections import Counter
from dataclasses import replace
from typing import Any

from cove_lightning.core.labels import is_missing, tidy_label
from cove_lightning.data.choices import Choices, Naming
from cove_lightning.data.source import Source
from cove_lightning.data.tables.table_files import Table


def columns_to_keep(choices: Choices, naming: Naming) -> list[str] | None:
    """The columns that `described` reads, or None for all."""
    ids = () if naming is Naming.IDENTITIES else choices.id_column
    return None if naming is Naming.PROBES else [*choices.label_column_names, *ids]


def described(source: Source, table: Table, choices: Choices, naming: Naming, paths: list[str] | None = None) -> Source:
    """A source of a table's inputs, with the rest of what the table gives. `paths` are the files that it lists."""
    places = [table.places[row] for row in range(len(table.places))]
    id_column = choices.id_column[0]
    has_ids = naming is not Naming.IDENTITIES and (table.find(id_column) or id_column not in Choices.id_column)
    if naming is Naming.PROBES:
        cells = table.columns[table.require(id_column)] if has_ids else [None] * len(places)
        columns = {table.headers[key]: column for key, column in table.columns.items()}
        return replace(source, names=_distinct_names(cells, places), columns=columns, files=paths or ())
    labels = table.labels(choices)
    if naming is Naming.IDENTITIES:
        table.warn_of_unused(choices)
    # An empty path is tidied to a dot, which would not lead to its row.
    listed = [place if path == "." else tidy_label(path) for path, place in zip(paths or (), places, strict=False)]
    samples = labels.get("sample_ids") or listed
    ids = table.ids(id_column) if has_ids else samples
    # Several rows may share an id, as the photos of one product do, and a name must not pass them off as one sample.
    names = samples or (ids if len(set(ids)) == len(places) else places)
    return replace(source, labels=labels | ({"sample_ids": names} if ids else {}), names=names, ids=ids)


def _distinct_names(cells: list[Any], places: list[str]) -> list[str]:
    """Each row's id. Every probe gets its answer, so a blank or repeated id is not refused, but gets its place."""
    ids = ["" if is_missing(cell) else str(cell).strip() for cell in cells]
    counts = Counter(ids)
    return [
        place if not own else own if counts[own] == 1 else f"{own} ({place})"
        for own, place in zip(ids, places, strict=True)
    ]

"""A table of probes and one of references, whose identities a match table gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cove_lightning.core.rows import PROBE, REFERENCE
from cove_lightning.core.warning_classes import InputWarning, warn
from cove_lightning.data import schema
from cove_lightning.data.choices import Choices
from cove_lightning.data.source import Source
from cove_lightning.data.tables import label_columns, listings, table_files
from cove_lightning.data.tables.headers import column_key
from cove_lightning.data.tables.match_tables import Catalogue, read_matches
from cove_lightning.data.tables.text_tables import EncodingError

# The tables give these by what they are, and by their ids.
_NOT_READ = ("identity", "side", "sample_id")


@dataclass(frozen=True)
class _Side:
    catalogue: Catalogue
    samples: listings.ListedInputs
    labels: dict[str, list[str]]


def read_two_tables(path: Path, choices: Choices) -> Source:
    """Rows joined by a chain of matches are one identity. Each other row is one by itself, and is not `matched`."""
    paths = (
        path,
        table_files.existing("references", choices.references),
        table_files.existing("matches", choices.matches),
    )
    if paths[0].samefile(paths[1]):
        raise ValueError(f"`references` is {path} itself, so each row would be its own impostor. Give another table.")
    encodings = _encodings(paths, choices)
    probes = _read_side(paths[0], choices.id_column[0], encodings[0], choices)
    try:
        references = _read_side(paths[1], choices.id_column[-1], encodings[1], choices)
    except EncodingError as error:
        raise ValueError(f"{error} For this table alone, that option is `reference_encoding`.") from None
    _require_alike(probes, references, choices)
    matches = read_matches(paths[2], probes.catalogue, references.catalogue, choices, encodings[2])

    by_side = {PROBE: probes, REFERENCE: references}
    # The two tables may use the same ids for other things.
    ids = [f"{side}:{each}" for side, read in by_side.items() for each in read.catalogue.rows]
    left, right = matches.probes, matches.references + len(probes.catalogue.rows)
    chains = listings.chain_matches(matches.table, ids, left, right, matches.same, named_by=max)
    matched = np.isin(np.arange(len(ids)), np.r_[left[matches.same], right[matches.same]])
    dataset = schema.make_dataset(
        probes.samples.modality,
        [*probes.samples.inputs, *references.samples.inputs],
        chains.identities,
        sample_id=ids,
        side=[side for side, read in by_side.items() for _ in read.catalogue.rows],
        **{header: labels + references.labels[header] for header, labels in probes.labels.items()},
        matched=matched.tolist(),
    )
    description = {
        "kind": "matched",
        "columns": {"input": probes.samples.columns, "id": choices.id_column[0]},
        "references": {"name": choices.references, "local": True}
        | {"columns": {"input": references.samples.columns, "id": choices.id_column[-1]}},
        "matches": {"name": choices.matches, "local": True, "columns": matches.columns},
        "unmatched": int((~matched).sum()),
        "contradictions": chains.contradictions,
    }
    return Source(dataset, description, cautions=chains.cautions)


def _encodings(paths: Sequence[Path], choices: Choices) -> list[str]:
    """Each table's encoding. The shared one is for those that are text, as long as any is."""
    binary = [path.suffix.lower() in table_files.BINARY_SUFFIXES for path in paths]
    first, second, third = (Choices.encoding if each and not all(binary) else choices.encoding for each in binary)
    return [first, choices.reference_encoding or second, third]


def _read_side(path: Path, id_column: str, encoding: str, choices: Choices) -> _Side:
    # One table's column of groups is of no use alone, so here groups too are read only when they are named.
    named = {header: name for header in choices.label_columns if (name := choices.column_of(header))}
    named = {header: name for header, name in named.items() if header not in _NOT_READ}
    keep = [*(choices.input_column or table_files.INPUT_COLUMNS), *named.values()]
    table = table_files.read_table(path, [id_column], "`id_column`", encoding, keep=keep)
    # The two tables give identities, sides and ids themselves, so only these columns could be missed.
    unread = [name for name in table.names if name in ("groups", "session", "sessions")]
    label_columns.warn_of_unused(path, unread, [id_column, *named.values()], choices)
    rows: dict[str, int] = {}
    for row, each in enumerate(table.ids(id_column)):
        if rows.setdefault(each, row) != row:
            raise table.fault(row, id_column, f"{each!r}, as on {table.places[rows[each]]}. Give each row its own id.")
    # Two shops seldom name their columns alike, so each table gives those that it has.
    present = [name for name in choices.input_column or () if table.find(name)] or choices.input_column
    samples = listings.samples_of(table, present, choices)
    return _Side(Catalogue(path, rows), samples, {header: table.ids(name) for header, name in named.items()})


def _require_alike(probes: _Side, references: _Side, choices: Choices) -> None:
    sides = probes, references
    if probes.samples.modality != references.samples.modality:
        kinds = " and ".join(f"{side.catalogue.path} holds {side.samples.modality}" for side in sides)
        raise ValueError(f"{kinds}, but one encoder must embed both. Choose their columns with `input_column`.")
    for name in choices.input_column or ():
        lacking = [side.catalogue.path for side in sides if column_key(name) not in side.samples.columns]
        if lacking[1:]:
            raise ValueError(f"Neither {lacking[0]} nor {lacking[1]} has the column {name}. Mend `input_column`.")
        if lacking:
            warn(f"{lacking[0]} has no column {name}, so only the other table's is read.", InputWarning)

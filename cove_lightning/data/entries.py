"""Samples or embeddings that need have no identities, as probes and catalogues come, with all else that is known."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from cove_lightning.core.labels import is_missing, tidy_label
from cove_lightning.core.rows import HEADERS, SIDES
from cove_lightning.data import embeddings, tables, vectors
from cove_lightning.data.choices import Choices

_NAMED_BY = "`input_column`"


@dataclass(frozen=True)
class Entries:
    """An entry for each row or file of a source, in its order.

    Attributes:
        names: What tells the user which entry it is: its path or id, or else its place in the file.
        ids: What a match table calls each, if anything does.
        labels: Identities and the other labels that the source gives, named as in `Rows`.
        columns: The user's own columns, as they were written.
        files: The files that a table lists, from its own folder.
        samples: A data set of the inputs. Otherwise they are embedded already, and `saved` has them.
    """

    names: list[str]
    ids: list[str] | None
    labels: dict[str, list[str]]
    columns: dict[str, list[Any]] = field(default_factory=dict)
    samples: Any = None
    saved: embeddings.Saved | None = None
    description: dict[str, Any] = field(default_factory=dict)
    files: Sequence[str] = ()


def read_entries(source: str, choices: Choices, *, as_probes: bool = False, with_ids: bool = False) -> Entries:
    """Read a source. Probes keep all their columns and files, and nothing is asked of their labels.

    Unless its column of ids is wanted, a table with identities is read as every other command reads it.
    """
    path = Path(source).expanduser().absolute()
    # The ids of a single table are read here, and no other reader knows of them.
    others = choices if choices.references else replace(choices, id_column=Choices.id_column)
    # Limits and sides are applied by the readers of labelled data.
    is_table, is_labelled = (
        path.suffix.lower() in tables.SUFFIXES and path.is_file(),
        bool(choices.limits or choices.side_column),
    )
    if is_table and not (is_labelled or as_probes or with_ids) and others == choices:
        is_labelled = tables.first_column(path, [choices.identity_column], choices) is not None
    is_saved = embeddings.holds_embeddings(source, choices) if is_labelled else embeddings.holds_arrays(path, choices)
    if source == embeddings.HUB_MODEL or is_saved:
        others.require_applicable(source, embeddings.kind_of(path))
        if path.suffix.lower() == ".parquet" and not is_labelled:
            return _of_parquet(path, choices, as_probes)
        return _of_saved(embeddings.read_saved(source, choices, labelled=is_labelled))
    if is_table and not (is_labelled or _is_read_whole(path, choices)):
        others.require_applicable(source, "table")
        return _of_table(path, choices, as_probes)
    from cove_lightning.data import folders, schema, sources

    if path.is_dir() and not is_labelled and (as_probes or folders.is_flat(path)):
        others.require_applicable(source, "folder")
        found, known = folders.read_folder(path, 0, choices.modality), ["sample_id"]
    else:
        found = sources.read_source(source, others)
        known = found.dataset.column_names
    labels = {name: schema.column(found.dataset, header) for name, header in HEADERS.items() if header in known}
    names, samples = labels["sample_ids"], found.dataset.select_columns(schema.modality_of(found.dataset))
    shown = {"identity": labels["identities"]} if "identities" in labels else {}
    return Entries(names, names, labels, shown, samples, description=found.description)


def _is_read_whole(path: Path, choices: Choices) -> bool:
    """Whether a table's rows are not its entries, or hold the files themselves."""
    from cove_lightning.data import parquet

    with_media = path.suffix.lower() == ".parquet" and parquet.holds_media(path)
    return bool(with_media or choices.references or choices.pair_columns)


def _of_parquet(path: Path, choices: Choices, as_probes: bool) -> Entries:
    saved = embeddings.read_saved(str(path), replace(choices, ignore_identities=None), labelled=False)
    keep = None if as_probes else [*choices.label_columns.values(), *choices.id_column]
    table = tables.read_table(path, (), _NAMED_BY, choices.encoding, keep=keep, without=vectors.COLUMNS)
    return _described(table, choices, as_probes, None, saved=saved)


def _of_saved(saved: embeddings.Saved) -> Entries:
    count, labels = len(saved["embeddings"]), {name: saved[name] for name in HEADERS if name in saved}
    if "sides" in labels:
        labels["sides"] = [SIDES.get(side.casefold(), side) for side in labels["sides"]]
    ids = labels.get("sample_ids")
    shown = {HEADERS[name]: each for name, each in labels.items() if name != "sample_ids"}
    return Entries(ids or [f"row {row}" for row in range(count)], ids, labels, shown, saved=saved)


def _of_table(path: Path, choices: Choices, as_probes: bool) -> Entries:
    marks = choices.input_column or (*tables.INPUT_COLUMNS, *vectors.COLUMNS)
    if (mark := tables.first_column(path, marks, choices)) is None:
        table = tables.read_table(path, choices.input_column or (), _NAMED_BY, choices.encoding, keep=())
        raise ValueError(
            f"{path} has no column path, image, audio, text or embedding. Name one of {', '.join(table.names)} as "
            "`input_column`."
        )
    keep = None if as_probes else [*marks, *choices.label_columns.values(), *choices.id_column]
    if vectors.holds_vectors(path, choices, [mark]):
        matrix, table = vectors.read_vector_table(path, choices, [mark], keep, allow_empty=as_probes)
        return _described(table, choices, as_probes, None, saved=embeddings.Saved(embeddings=matrix))
    from cove_lightning.data import listings, schema

    table = tables.read_table(path, [mark], _NAMED_BY, choices.encoding, keep=keep)
    present = [name for name in choices.input_column or () if table.find(name)]
    found = listings.samples_of(table, present, choices)
    listings.warn_of_absent(table, choices.input_column or ())
    dataset = schema.make_dataset(found.modality, found.inputs, [""] * len(found.inputs)).remove_columns("identity")
    return _described(table, choices, as_probes, found.paths, samples=dataset)


def _described(
    table: tables.Table, choices: Choices, as_probes: bool, paths: list[str] | None, **inputs: Any
) -> Entries:
    places = [table.places[row] for row in range(len(table.places))]
    id_column = choices.id_column[0]
    has_ids = bool(table.find(id_column)) or id_column not in Choices.id_column
    if as_probes:
        # Every probe gets its answer, so ids that cannot tell them apart are passed over and not refused.
        cells = table.columns[table.require(id_column)] if has_ids else []
        own = ["" if is_missing(cell) else str(cell).strip() for cell in cells]
        names = own if all(own) and len(set(own)) == len(places) else places
        return Entries(names, None, {}, table.columns, files=paths or (), **inputs)
    # An empty path is tidied to a dot, which would not lead to its row.
    paths = paths and [place if path == "." else path for path, place in zip(paths, places, strict=True)]
    if table.find(choices.identity_column) or choices.column_of("identity"):
        found = table.labels(choices)
    else:
        named = [header for header in choices.label_columns if header != "identity"]
        found = {
            header: table.ids(name)
            for header in named
            if table.find(name := choices.label_columns[header]) or choices.column_of(header)
        }
    labels = {name: found[header] for name, header in HEADERS.items() if header in found}
    ids = labels.get("sample_ids") or (paths and list(map(tidy_label, paths)))
    if has_ids:
        ids = table.ids(id_column)
    # Several rows may share an id, as the photos of one product do, and a name must not pass them off as one sample.
    names = labels.get("sample_ids") or paths or (ids if ids and len(set(ids)) == len(ids) else places)
    description = {"name": str(table.path), "local": True, "kind": "table"}
    return Entries(names, ids or None, labels, description=description, **inputs)


def matched_identities(probes: Any, references: Any, same: np.ndarray, identities: list[str]) -> dict[int, str | None]:
    """For each probe that a match names, the identity of its references, or None if its chain reaches several."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    left, right, offset = probes[same], references[same], int(probes.max()) + 1
    graph = coo_array((np.ones(len(left)), (left, right + offset)), shape=(offset + len(identities),) * 2)
    chains, reached = connected_components(graph, directed=False)[1][left].tolist(), dict[int, set[str]]()
    for chain, row in zip(chains, right.tolist(), strict=True):
        reached.setdefault(chain, set()).add(identities[row])
    sole = {chain: min(names) if len(names) == 1 else None for chain, names in reached.items()}
    return {probe: sole[chain] for probe, chain in sorted(zip(left.tolist(), chains, strict=True))}

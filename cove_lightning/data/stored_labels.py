"""The class names and sample ids of a data set in memory, found without decoding a sample."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cove_lightning.core import batches
from cove_lightning.data import identity_folders, schema
from cove_lightning.data.choices import Choices
from cove_lightning.data.source import counted_ids
from cove_lightning.storage import files


@dataclass(frozen=True)
class StoredLabels:
    """What the commands call the identities and the samples of a data set.

    Attributes:
        names: The identity for each label that its batches have.
        sample_ids: The id of the sample at each position, in which copies share one. It is empty if they are unknown.
        is_certain: Whether the data set is of a library's own class, whose labels are surely those that it stores.
    """

    names: Mapping[str, str]
    sample_ids: Sequence[str] = ()
    is_certain: bool = True


@dataclass(frozen=True)
class FolderFiles:
    """The files of a torchvision `ImageFolder`, each with its number in a batch, its identity and its sample id."""

    paths: list[str]
    numbers: list[str]
    identities: list[str]
    sample_ids: list[str]


def stored_labels(dataset: Any, key: batches.Key) -> StoredLabels | None:
    """Return the labels of a data set whose batches have their identities at `key`, or None if it names nothing."""
    if batches.is_usual(key) and (folder := folder_files(dataset)):
        hashes = [files.sha256_of(Path(path)) for path in folder.paths]
        names = dict(zip(folder.numbers, folder.identities, strict=True))
        return StoredLabels(names, counted_ids(folder.identities, folder.sample_ids, hashes))
    if (table := as_table(dataset)) is not None:
        column = batches.column_for(table.features, key)
        return None if column is None else _of_table(table.with_format(None), column)
    classes = batches.as_text(batches.class_names(dataset, key))
    if not classes or len(set(classes)) < len(classes):
        return None
    return StoredLabels({str(number): name for number, name in enumerate(classes)}, is_certain=False)


def folder_files(dataset: Any) -> FolderFiles | None:
    """Return the files of an `ImageFolder` or a part of one. A subclass that makes its own items has none."""
    whole, positions = batches.without_subsets(dataset)
    makes_items = getattr(type(whole), "__getitem__", None)
    if getattr(makes_items, "__module__", None) != "torchvision.datasets.folder" or whole.target_transform:
        return None
    samples = whole.samples if positions is None else [whole.samples[position] for position in positions]
    paths = [os.path.abspath(path) for path, _ in samples]  # noqa: PTH100 (a link must keep its name)
    numbers = batches.as_text([number for _, number in samples])
    if not paths or numbers is None:
        return None
    inside = [Path(os.path.relpath(path, whole.root)).parts for path in paths]
    classes = {str(number): Path(str(name)).parts for number, name in enumerate(whole.classes)}
    # Samples that were filtered and numbered afresh no longer lie in the folders of their classes.
    is_named = all(parts[: len(classes.get(n, ()))] == classes.get(n) for parts, n in zip(inside, numbers, strict=True))
    identities = [identity_folders.name_of(classes[number]) for number in numbers] if is_named else numbers
    return FolderFiles(paths, numbers, identities, identity_folders.sample_ids_of(inside))


def as_table(dataset: Any) -> Any:
    """Return a `datasets.Dataset`, or the part of one that torch's `Subset`s keep. Anything else gives None."""
    whole, positions = batches.without_subsets(dataset)
    if not any(kind.__module__ == "datasets.arrow_dataset" for kind in type(whole).__mro__):
        return None
    return whole if positions is None else whole.select(positions)


def _of_table(table: Any, column: str) -> StoredLabels | None:
    from cove_lightning.data import hub_datasets

    try:
        labels = schema.column(table, column, allow_missing=True)
        identities = hub_datasets.named_labels(table, column, allow_missing=True)
    except ValueError:  # the batch has them in another form
        return None
    names = dict(zip(labels, identities, strict=True))
    try:
        samples, inputs = hub_datasets.inputs_of(table, Choices(), "The data set")
        found = {name: schema.column(table, each) for name, each in label_columns_of(table).items()}
    except ValueError:  # no command could read it either, as when it is tokenised already
        return StoredLabels(names)
    hashes = list(schema.content_hashes(samples))
    owners = [identities, *(found[name] for name in ("side", "session") if name in found)]
    ids = found.get("sample_id") or schema.ids_from_content(map("#".join, zip(*owners, strict=True)), hashes)
    if "text" in samples.features:  # two records may well have one text
        return StoredLabels(names, ids)
    return StoredLabels(names, counted_ids(identities, ids, schema.contents_under_transform(table, hashes, inputs)))


def label_columns_of(table: Any) -> dict[str, str]:
    """Return a data set's columns of sample ids, sides and sessions, which are found as a batch's keys are."""
    usual = {"sample_id": ("sample_ids", "sample_id"), "side": ("sides", "side"), "session": ("sessions", "session")}
    present = {name: [each for each in keys if each in table.column_names] for name, keys in usual.items()}
    return {name: columns[0] for name, columns in present.items() if columns}

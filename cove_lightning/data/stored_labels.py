"""The class names and sample ids of a data set in memory, found without decoding a sample."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cove_lightning.core import batches
from cove_lightning.core.rows import SIDES
from cove_lightning.data import identity_folders, schema
from cove_lightning.data.choices import Choices
from cove_lightning.data.source import counted_ids
from cove_lightning.storage import files

_TORCHVISION = "torchvision.datasets.folder"


@dataclass(frozen=True)
class StoredLabels:
    """What the commands call the identities and the samples of a data set.

    Attributes:
        names: The identity for each label that it stores.
        numbers: The label at each position, if the data set shows them.
        sample_ids: The id of the sample at each position, in which copies share one. It is empty if they are unknown.
    """

    names: Mapping[str, str]
    numbers: Sequence[str] | None = None
    sample_ids: Sequence[str] = ()

    def describe(self, labels: Sequence[str], positions: Sequence[int] | None) -> bool:
        """Whether the labels that came out of the data set, at these positions if known, are those that it stores."""
        if self.numbers is None or positions is None:
            return self.names.keys() >= set(labels)
        return list(labels) == [self.numbers[position] for position in positions]


@dataclass(frozen=True)
class FolderFiles:
    """The files of a torchvision `ImageFolder`, each with its number in a batch, its identity and its sample id.

    Attributes:
        are_items: Whether each item is just its file. A subclass may make anything of it.
    """

    paths: list[str]
    numbers: list[str]
    identities: list[str]
    sample_ids: list[str]
    are_items: bool


def stored_labels(dataset: Any, key: batches.Key) -> StoredLabels | None:
    """Return the labels of a data set whose batches have their identities at `key`, or None if it names nothing."""
    if folder := folder_files(dataset):
        hashes = [files.sha256_of(Path(path)) if folder.are_items else None for path in folder.paths]
        names = dict(zip(folder.numbers, folder.identities, strict=True))
        return StoredLabels(names, folder.numbers, counted_ids(folder.identities, folder.sample_ids, hashes))
    if (table := batches.as_table(dataset)) is not None:
        column = batches.column_for(table.features, key)
        return None if column is None else _of_table(table.with_format(None), column)
    classes = batches.class_names(dataset, key)
    if not classes or len(set(classes.values())) < len(classes):
        return None
    return StoredLabels(classes, batches.stored_numbers(dataset, key))


def folder_files(dataset: Any) -> FolderFiles | None:
    """Return the files of an `ImageFolder`, or of a part of one."""
    whole, positions = batches.without_subsets(dataset)
    if not any(kind.__module__ == _TORCHVISION for kind in type(whole).__mro__) or whole.target_transform:
        return None
    if not (numbers := batches.stored_numbers(dataset, 1)):
        return None
    samples = whole.samples if positions is None else [whole.samples[position] for position in positions]
    paths = [os.path.abspath(each[0]) for each in samples]  # noqa: PTH100 (a link must keep its name)
    inside = [Path(os.path.relpath(path, whole.root)).parts for path in paths]
    classes = {str(number): Path(str(name)).parts for number, name in enumerate(whole.classes)}
    # Samples that were filtered and numbered afresh no longer lie in the folders of their classes.
    is_named = all(parts[: len(classes.get(n, ()))] == classes.get(n) for parts, n in zip(inside, numbers, strict=True))
    identities = [identity_folders.name_of(classes[number]) for number in numbers] if is_named else numbers
    are_items = type(whole).__getitem__.__module__ == _TORCHVISION
    return FolderFiles(paths, numbers, identities, identity_folders.sample_ids_of(inside), are_items)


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
        return StoredLabels(names, labels)
    hashes = list(schema.content_hashes(samples))
    owners = [identities, *(found[name] for name in ("side", "session") if name in found)]
    ids = found.get("sample_id") or schema.ids_from_content(map("#".join, zip(*owners, strict=True)), hashes)
    if "text" in samples.features:  # two records may well have one text
        return StoredLabels(names, labels, ids)
    return StoredLabels(
        names, labels, counted_ids(identities, ids, schema.contents_under_transform(table, hashes, inputs))
    )


def label_columns_of(table: Any) -> dict[str, str]:
    """Return a data set's columns of sample ids, sides and sessions, which are found as a batch's keys are."""
    usual = {"sample_id": ("sample_ids", "sample_id"), "side": ("sides", "side"), "session": ("sessions", "session")}
    present = {name: [each for each in keys if each in table.column_names] for name, keys in usual.items()}
    found = {name: columns[0] for name, columns in present.items() if columns}
    if found.get("side") == "side" and not set(map(str.casefold, schema.column(table, "side"))) <= set(SIDES):
        del found["side"]  # it means something else, such as left or right
    return found

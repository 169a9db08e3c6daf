"""Finding the labels in a loader's batch, and the class names that they stand for."""

import os
from collections.abc import Mapping, Sequence, Sized
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.utils.data import Subset

from cove_lightning.core.labels import as_labels
from cove_lightning.core.rows import label_columns_in

IDENTITY_KEYS = ("identities", "identity")
CLASS_KEYS = ("labels", "label", "targets", "target")
# A key of a mapping, or a position in a tuple.
Key = str | int


def as_key(given: Any) -> Any:
    """Return a key or a position. A config or a flag gives a position as text."""
    return int(given) if isinstance(given, str) and given.removeprefix("-").isdecimal() else given


def identity_key(batch: Any, named: Key | None = None) -> Key | None:
    """Return where a batch has its identities, or None if that is not clear.

    It is `named` if that is given. Otherwise it is the second item of a tuple, or a mapping's only usual key.
    """
    if isinstance(batch, Mapping):
        if named is not None:
            return named if batch.get(named) is not None else None
        own, classes = ([key for key in keys if batch.get(key) is not None] for keys in (IDENTITY_KEYS, CLASS_KEYS))
        return own[0] if own else classes[0] if len(classes) == 1 else None
    if isinstance(named, str):
        return named if hasattr(batch, named) else None
    place = 1 if named is None else named
    return place if isinstance(batch, list | tuple) and -len(batch) <= place < len(batch) else None


def value_at(batch: Any, key: Key | None) -> Any:
    """Return a batch's item or attribute, or None for no key."""
    if key is None:
        return None
    return getattr(batch, key) if isinstance(key, str) and not isinstance(batch, Mapping) else batch[key]


def labels_of(batch: Any, named: Key | None = None) -> dict[str, Any]:
    """Return the columns of labels that a batch has, under the names of `evaluate`'s arguments."""
    columns = label_columns_in(batch) if isinstance(batch, Mapping) else {}
    columns["identities"] = value_at(batch, identity_key(batch, named))
    return {name: column for name, column in columns.items() if column is not None}


def describe(value: Any) -> str:
    """Say for a message what a batch or a step's output is."""
    if isinstance(value, Mapping):
        return f"the keys {[key for key, each in value.items() if each is not None]}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of length {len(value)}"
    return type(value).__name__


def without_subsets(dataset: Any) -> tuple[Any, Sequence[int] | None]:
    """Return the data set under any torch `Subset`s, and the positions that they keep, which are None without one."""
    positions: Sequence[int] | None = None
    while isinstance(dataset, Subset):
        own = [int(index) for index in dataset.indices]
        positions = own if positions is None else [own[index] for index in positions]
        dataset = dataset.dataset
    return dataset, positions


def name_of(dataset: Any) -> str | None:
    """Return the name of a `datasets` data set, or the folder of a torchvision one."""
    whole = without_subsets(dataset)[0]
    name = getattr(getattr(whole, "info", None), "dataset_name", None) or getattr(whole, "root", None)
    return os.fspath(name) if isinstance(name, str | os.PathLike) else None


def as_table(dataset: Any) -> Any:
    """Return a `datasets.Dataset`, or the part of one that torch's `Subset`s keep. Anything else gives None."""
    whole, positions = without_subsets(dataset)
    if not any(
        (kind.__module__, kind.__name__) == ("datasets.arrow_dataset", "Dataset") for kind in type(whole).__mro__
    ):
        return None
    return whole if positions is None else whole.select(positions)


def stored_numbers(dataset: Any, key: Key | None) -> list[str] | None:
    """Return the label that a data set stores for each position, before any transform, if it shows them."""
    if (table := as_table(dataset)) is not None:
        column = column_for(table.features, key)
        return column and as_text(table.select_columns(column).with_format(None)[:][column])
    whole, positions = without_subsets(dataset)
    samples = getattr(whole, "samples", None) if hasattr(whole, "class_to_idx") else None
    numbers = as_text([each[1] for each in samples] if samples else getattr(whole, "targets", None))
    if not numbers or not isinstance(whole, Sized) or len(numbers) != len(whole):
        return None
    return numbers if positions is None else [numbers[position] for position in positions]


def class_names(dataset: Any, key: Key | None) -> dict[str, str] | None:
    """Return the name of each number under a batch's `key`, from torchvision's `classes` or a `ClassLabel`.

    A number that the data set does not store has none, since it shows that the labels were numbered afresh.
    """
    whole = without_subsets(dataset)[0]
    features = getattr(whole, "features", None)
    if isinstance(features, Mapping):
        names = as_text(getattr(features.get(column_for(features, key)), "names", None))
    else:
        names = as_text(getattr(whole, "classes", None)) if is_usual(key) and has_own_classes(whole) else None
    if not names:
        return None
    stored = set(stored_numbers(dataset, key) or ())
    return {str(number): name for number, name in enumerate(names) if not stored or str(number) in stored}


def has_own_classes(dataset: Any) -> bool:
    """Whether a torchvision data set's `classes` still name its labels. People filter and renumber its samples."""
    names = getattr(dataset, "classes", None)
    if not isinstance(names, list | tuple) or getattr(dataset, "target_transform", None):
        return False
    if not hasattr(dataset, "imgs") or not dataset.samples:
        return True
    ends = (dataset.samples[0][:2], dataset.samples[-1][:2])
    return all(n in range(len(names)) and f"/{names[n]}/" in Path("/", path).as_posix() for path, n in ends)


def column_for(features: Mapping[str, Any], key: Key | None) -> Any:
    """Return the column of a `datasets` data set that a batch's `key` came from. Collating may rename a usual one."""
    return key if key in features else identity_key(features) if is_usual(key) else None


def is_usual(key: Key | None) -> bool:
    """Whether a batch's labels are looked for under this key by default."""
    return key in (1, *IDENTITY_KEYS, *CLASS_KEYS)


def as_text(labels: Any) -> list[str] | None:
    """Return labels as tidy text, or None for values that cannot be labels, such as floats."""
    with suppress(ValueError):
        return as_labels(labels, "identities", allow_missing=True)
    return None


def to_class_names(labels: set[str], names: Mapping[str, str] | None) -> set[str]:
    """Replace labels by their class names, if every label has one."""
    return {names[label] for label in labels} if names and labels <= names.keys() else labels

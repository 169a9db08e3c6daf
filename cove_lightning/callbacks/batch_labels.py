"""Reading the identities of a loader's batches, as class names where the data set has them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.utils.data import Subset

from cove_lightning.core.labels import as_labels

_KEYS = ("identities", "identity")


def by_loader(loaders: Any, batch: Any) -> Iterator[tuple[Any, Any]]:
    """Pair each training loader with its part of a batch. Lightning nests the parts as the loaders are nested."""
    if isinstance(loaders, Mapping) and isinstance(batch, Mapping) and loaders.keys() == batch.keys():
        for key in loaders:
            yield from by_loader(loaders[key], batch[key])
    elif isinstance(loaders, list | tuple) and isinstance(batch, list | tuple) and len(loaders) == len(batch):
        for loader, part in zip(loaders, batch, strict=True):
            yield from by_loader(loader, part)
    elif batch is not None:  # a loader that has run out gives None
        yield loaders, batch


def dataset_of(loader: Any) -> Any:
    """Return a loader's data set, or the whole one if it has a `Subset`. It is None if the loader has none."""
    dataset = getattr(loader, "dataset", None)
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return dataset


def class_names(loader: Any) -> Sequence[str] | None:
    """Return the names that a loader's numbered labels stand for: torchvision's `classes`, or a `ClassLabel`'s."""
    dataset = dataset_of(loader)
    features = getattr(dataset, "features", None)
    if isinstance(features, Mapping):
        column = next((key for key in (*_KEYS, "label") if key in features), None)
        return getattr(features.get(column), "names", None)
    names = getattr(dataset, "classes", None)
    if not isinstance(names, list | tuple) or getattr(dataset, "target_transform", None):
        return None
    # People filter an ImageFolder's samples and number them afresh, which leaves its `classes` stale.
    if hasattr(dataset, "imgs") and dataset.samples:
        path, number = dataset.samples[-1][:2]
        if number not in range(len(names)) or names[number] not in Path(path).parts:
            return None
    return names


def labels_in(batch: Any, *, has_class_names: bool = False) -> Any:
    """Return the labels of a batch or of a step's output, or None if it is not clear which values are the labels."""
    if isinstance(batch, Mapping):
        keys = (*_KEYS, "label") if has_class_names else _KEYS
        return next((batch[key] for key in keys if batch.get(key) is not None), None)
    return batch[1] if has_class_names and isinstance(batch, list | tuple) and batch[1:] else None


def as_text(labels: Any) -> list[str] | None:
    """Return labels as tidy text, or None for values that cannot be labels, such as floats."""
    with suppress(ValueError):
        return as_labels(labels, "identities", allow_missing=True)
    return None


def to_class_names(labels: set[str], names: Sequence[str] | None) -> set[str]:
    """Replace labels by their class names, if every label is the number of one."""
    if names is None or not all(label.isdecimal() and int(label) < len(names) for label in labels):
        return labels
    return set(as_text([names[int(label)] for label in labels]) or labels)

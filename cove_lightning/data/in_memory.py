"""Data that is given as an object: a data set of `datasets` or torch, an `ImageFolder`, or a loader of one."""

import io
import os
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, RandomSampler, Subset, default_collate

from cove_lightning.core import batches, options
from cove_lightning.core.labels import as_labels
from cove_lightning.core.rows import HEADERS, SIDE_FLAGS, normalise_sides
from cove_lightning.data import saved_datasets, schema
from cove_lightning.data.choices import Choices
from cove_lightning.data.source import Source, take_rows, with_copies_counted_once
from cove_lightning.data.stored_labels import folder_files, stored_labels
from cove_lightning.encoders import preprocessed
from cove_lightning.encoders.backbone import stack_by_shape
from cove_lightning.encoders.machine import Machine

TAKEN = (
    "Data is a name (of a folder, a table, Parquet shards, a save_to_disk folder, a Hub data set or a benchmark), a "
    "datasets.Dataset or DatasetDict, an ImageFolder, or a torch data set or loader of inputs and labels."
)
_INPUT_KEYS = (*options.MODALITIES, "inputs", "input", "images", "pixel_values")
_LABEL_KEYS = (*HEADERS, *HEADERS.values(), *batches.CLASS_KEYS, *SIDE_FLAGS)
_BATCH_SIZE = 32


@dataclass(frozen=True)
class _Batch:
    """Inputs, raw in a list or preprocessed, with their labels and the key at which the identities were."""

    inputs: Any
    labels: dict[str, list[str]]
    key: batches.Key | None


def read_object(data: Any, choices: Choices, encoder: Any, machine: Machine, skip: bool) -> Source:
    """Read an object's samples, each once and with no change to the global random state.

    Samples that exist only while they are iterated, as images or tensors, come back embedded if there is an `encoder`.
    """
    if isinstance(data, list | tuple) and data and all(str(each).endswith(".parquet") for each in data):
        shards = saved_datasets.read_shards([Path(each).expanduser() for each in data], choices, "The Parquet files")
        return replace(shards, name=os.fspath(data[0]))
    if isinstance(data, Mapping) and data and all(hasattr(each, "features") for each in data.values()):
        if all(batches.as_table(each) is not None and not _has_transform(each) for each in data.values()):
            return replace(
                saved_datasets.read_dataset(data, choices, "The data"),
                name=batches.name_of(next(iter(data.values()))) or "the data",
            )
        (split,) = saved_datasets.chosen_splits(data, choices, "The data", joins_pools=False)
        data, choices = data[split], replace(choices, data_split=None)
    with _keeping_random_states():
        dataset, positions = _dataset_of(data)
        loader = data if isinstance(data, DataLoader) else DataLoader(dataset, _BATCH_SIZE)
        is_encoders_own = _has_transform_of(encoder, dataset)
        source = None
        if _is_preprocessed_table(dataset, choices):
            dataset = (
                batches.as_table(dataset) if _has_transform(dataset) else batches.as_table(dataset).with_format("torch")
            )
        elif loader.collate_fn is default_collate:
            source = _from_storage(
                dataset if positions is None else Subset(dataset, positions), choices, is_encoders_own
            )
        if source is None:
            read = _batches_of(dataset, positions, loader, choices, machine)
            source = _from_batches(read, dataset, positions, choices, encoder, machine, skip)
    return replace(source, name=batches.name_of(dataset) or "the data")


@contextmanager
def _keeping_random_states() -> Iterator[None]:
    """Put back the global random states, from which the user's samplers and transforms may draw."""
    of_python, of_numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=()):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)  # noqa: NPY002


def _dataset_of(data: Any) -> tuple[Any, list[int] | None]:
    """Return the data set, and the positions that a loader's sampler picks, unless it picks all."""
    if not isinstance(data, DataLoader):
        is_pairs = isinstance(data, list | tuple) and bool(data) and isinstance(data[0], tuple | Mapping)
        is_indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__") and type(data).__module__ != "builtins"
        # An array, a DataFrame or one column has no labels.
        is_table = (hasattr(data, "shape") and batches.as_table(data) is None) or type(data).__name__ == "Column"
        if not (is_pairs or isinstance(data, Dataset) or is_indexed) or is_table or isinstance(data, Mapping):
            raise ValueError(f"A {type(data).__name__} is not data that can be read. {TAKEN}")
        return data, None
    if isinstance(data.dataset, IterableDataset) or data.batch_sampler is None:
        return data.dataset, None
    size = len(data.dataset)  # type: ignore[arg-type]
    if isinstance(data.sampler, RandomSampler) and not data.sampler.replacement and len(data.sampler) == size:
        return data.dataset, None
    # A plain batch sampler would drop its last batch, which under shuffling holds other samples each time.
    is_plain = type(data.batch_sampler) is BatchSampler
    sampler: Any = data.batch_sampler
    positions, again = (sorted(set(map(int, sampler.sampler if is_plain else chain(*sampler)))) for _ in range(2))
    if positions != again:
        raise ValueError(
            "The loader's sampler picks other samples on each pass, as one for training does. Give `loader.dataset`, "
            "or a loader without that sampler."
        )
    return data.dataset, None if len(positions) == size else positions


def _has_transform(table: Any) -> bool:
    return bool(batches.as_table(table).format["type"] == "custom")


def _is_preprocessed_table(dataset: Any, choices: Choices) -> bool:
    """Whether a `datasets` data set has a model's inputs as its columns, and not the samples that they were made of."""
    table = batches.as_table(dataset)
    if table is None or not {"input_ids", "pixel_values"} & set(table.column_names):
        return False
    return not choices.input_column and not set(options.MODALITIES) & set(table.column_names)


def _from_storage(dataset: Any, choices: Choices, has_encoders_transform: bool) -> Source | None:
    """Read the columns or the files that a data set stores, or return None if its items are anything more."""
    if (table := batches.as_table(dataset)) is not None:
        return None if _has_transform(table) else saved_datasets.read_dataset(table, choices, "The data set")
    whole, folder = batches.without_subsets(dataset)[0], folder_files(dataset)
    if not (folder and folder.are_items) or getattr(whole.loader, "__module__", None) != "torchvision.datasets.folder":
        return None
    if whole.transform is not None and not has_encoders_transform:
        return None
    paths = schema.from_files("image", folder.paths)
    return Source(
        schema.make_dataset("image", paths, folder.identities, sample_id=folder.sample_ids), {"kind": "torch"}
    )


def _has_transform_of(encoder: Any, dataset: Any) -> bool:
    """Whether a data set's `transform` is the encoder's own. Another that makes tensors of images is refused."""
    transform = getattr(batches.without_subsets(dataset)[0], "transform", None)
    if encoder is None or encoder.modality != "image" or not callable(transform):
        return False
    is_same = preprocessed.is_own_transform(transform, encoder.backbone)
    if is_same is False:
        raise ValueError(
            "The data set's transform gives other tensors than the encoder's own preprocessing, which a verifier would "
            "use on new images. Make the data set with no transform. Or, to use its transform, load the encoder as "
            "`load_encoder(model, transform=dataset.transform)`, with a model whose own output is the embedding."
        )
    return bool(is_same)


def _batches_of(
    dataset: Any, positions: list[int] | None, loader: DataLoader, choices: Choices, machine: Machine
) -> Iterable[_Batch]:
    """Return the batches in the order of the data set, collated by the loader's function if that is the user's own."""
    workers = loader.num_workers if machine.num_workers is None else machine.num_workers
    if loader.batch_sampler is None:  # its data set gives whole batches
        return map(partial(_from_batch, choices=choices), loader)
    size = machine.batch_size or loader.batch_size or _BATCH_SIZE
    in_order = partial(DataLoader, dataset, size, sampler=positions, num_workers=workers)
    if loader.collate_fn is default_collate:
        return map(partial(_from_items, choices=choices), in_order(collate_fn=list))
    return map(partial(_from_batch, choices=choices), in_order(collate_fn=loader.collate_fn))


def _from_items(items: Sequence[Any], choices: Choices) -> _Batch:
    """Collate items. Raw inputs stay in a list, and tensors of unequal shape are not padded."""
    first = items[0]
    if isinstance(first, Mapping):
        columns: Any = {key: [each[key] for each in items] for key in first}
    else:
        columns = list(zip(*items, strict=True)) if isinstance(first, list | tuple) else first
    batch = _from_batch(columns, choices)
    inputs = [_inputs_in(item, batch.key, choices) for item in items]
    values = inputs[0].values() if isinstance(inputs[0], Mapping) else [inputs[0]]
    is_tensors = all(isinstance(each, Tensor | np.ndarray) for each in values)
    return replace(batch, inputs=stack_by_shape(inputs) if is_tensors else inputs)


def _from_batch(batch: Any, choices: Choices) -> _Batch:
    named = batches.as_key(choices.column_of("identity"))
    key, labels = batches.identity_key(batch, named), batches.labels_of(batch, named)
    for name in ("group", "side", "session"):
        if column := choices.column_of(name):
            labels[f"{name}s"] = _column_of(batch, column)
    if batches.as_text(labels.get("identities")) is None:
        raise ValueError(
            f"The data's items are {batches.describe(batch)}, with no integers or strings where identities usually "
            f"are. Give their key or position as `identity_column`. {TAKEN}"
        )
    text = {name: as_labels(column, name, allow_missing=True) for name, column in labels.items()}
    return _Batch(_inputs_in(batch, key, choices), text, key)


def _inputs_in(batch: Any, identity_key: batches.Key | None, choices: Choices) -> Any:
    """Return the inputs of an item or a batch."""
    if choices.input_column:
        return _column_of(batch, choices.input_column[0])
    if not isinstance(batch, Mapping):
        return batch[1 if identity_key == 0 else 0]
    if key := next((key for key in _INPUT_KEYS if key in batch), None):
        return batch[key]
    if "input_ids" in batch:
        return {key: batch[key] for key in ("input_ids", "attention_mask", "token_type_ids") if key in batch}
    others = {key: each for key, each in batch.items() if key not in (*_LABEL_KEYS, identity_key)}
    return next(iter(others.values())) if len(others) == 1 else others


def _column_of(batch: Any, column: str) -> Any:
    if (key := batches.identity_key(batch, batches.as_key(column))) is None:
        raise ValueError(f"The data's items have no {column}. They are {batches.describe(batch)}.")
    return batches.value_at(batch, key)


def _from_batches(
    read: Iterable[_Batch],
    dataset: Any,
    positions: list[int] | None,
    choices: Choices,
    encoder: Any,
    machine: Machine,
    skip: bool,
) -> Source:
    """Make a source of batches. Texts and files are kept as they are, so that the cache can serve them."""
    remaining = iter(read)
    if (first := next(remaining, None)) is None:
        raise ValueError("The data has no samples.")
    labels: dict[str, list[str]] = {name: [] for name in first.labels}

    def inputs() -> Iterator[Any]:
        for batch in chain([first], remaining):
            for name, column in labels.items():
                column += batch.labels[name]
            yield batch.inputs

    is_list = isinstance(first.inputs, list | tuple) and not preprocessed.is_in_parts(first.inputs)
    is_light = is_list and isinstance(first.inputs[0], str | bytes | os.PathLike)
    if encoder is None or is_light:
        samples = [_storable(each) for part in inputs() for each in (part if is_list else [part])]
        modality = choices.modality or getattr(encoder, "modality", None) or _modality_of(samples[0])
        labels = _named(labels, dataset, positions, first.key)
        columns = {HEADERS[name]: column for name, column in labels.items() if name != "identities"}
        return Source(schema.make_dataset(modality, samples, labels["identities"], **columns), {"kind": "torch"})
    from cove_lightning.data.computing import embed_batches

    source, contents = embed_batches(inputs(), encoder, machine, skip)
    labels = _named(labels, dataset, positions, first.key)
    if len(labels["identities"]) != len(source) + len(source.unreadable):
        raise ValueError(f"The data has {len(labels['identities']):,} labels, but {len(source):,} inputs.")
    kept = {name: take_rows(column, source.origins or range(len(source))) for name, column in labels.items()}
    source = replace(source, labels=kept, ids=kept["sample_ids"], description={"kind": "torch"})
    return with_copies_counted_once(source, contents) if any(contents) else source


def _named(
    labels: dict[str, list[str]], dataset: Any, positions: list[int] | None, key: batches.Key | None
) -> dict[str, list[str]]:
    """Return the labels with class names and sample ids, which are those that the callback gives the same samples."""
    count = len(labels["identities"])
    whole = range(len(dataset)) if isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset) else ()
    places = positions or whole
    known = list(places) if len(places) == count else None
    ids = list(map(str, known or range(count)))
    stored = None if key is None else stored_labels(dataset, key)
    if stored and stored.describe(labels["identities"], known):
        labels = labels | {"identities": [stored.names[each] for each in labels["identities"]]}
        ids = [stored.sample_ids[place] for place in known] if known and stored.sample_ids else ids
    sides = {"sides": normalise_sides(labels["sides"])} if "sides" in labels else {}
    return {"sample_ids": ids} | labels | sides


def _storable(sample: Any) -> Any:
    """Return a raw input in a form that a `datasets` column keeps without loss."""
    if isinstance(sample, str | os.PathLike):
        return os.fspath(sample)
    if isinstance(sample, Image.Image):
        stream = io.BytesIO()
        is_plain = sample.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
        sample.save(stream, "PNG" if is_plain else "TIFF", exif=sample.getexif(), compress_level=1)
        sample = stream.getvalue()
    if isinstance(sample, bytes):
        return {"bytes": sample, "path": None}
    if schema.holds_arrays(sample):
        return {"array": sample["array"], "sampling_rate": sample["sampling_rate"]}
    raise ValueError(
        f"The data's inputs are {batches.describe(sample)}, and not images, clips, texts or their files. If they are "
        "preprocessed, give the data to load_embeddings with `encoder`, or make it with no transform."
    )


def _modality_of(sample: Any) -> str:
    if isinstance(sample, str):
        is_media = schema.modality_of_file(sample) in ("image", "audio")
        return str(schema.modality_of_file(sample)) if is_media else "text"
    return "audio" if "array" in sample else "image"

"""Any data set that `datasets` can load, with a named identity column."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import datasets
import pyarrow
from datasets.exceptions import DatasetGenerationError
from huggingface_hub import HfApi
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
)

from cove_lightning.core import versions
from cove_lightning.core.labels import is_missing, tidy_label
from cove_lightning.data import hub_cache, schema
from cove_lightning.data.choices import Choices
from cove_lightning.data.source import Source
from cove_lightning.data.tables import parquet, vectors
from cove_lightning.data.tables.headers import column_key
from cove_lightning.hub.outages import outage_behind

_UNREACHABLE: tuple[type[Exception], ...] = (OfflineModeIsEnabled, *versions.hub_connection_errors())
_NOT_FETCHED: tuple[type[Exception], ...] = (HfHubHTTPError, HFValidationError, LocalEntryNotFoundError, *_UNREACHABLE)
_DAMAGE = (DatasetGenerationError, pyarrow.ArrowInvalid)


@contextmanager
def explained(repository: str) -> Iterator[None]:
    """Turn the Hub's refusals into what to do about them."""
    try:
        yield
    except GatedRepoError as error:
        raise ValueError(
            f"{repository} is gated. Accept its terms at https://huggingface.co/datasets/{repository}, then "
            "log in with `hf auth login`."
        ) from error
    except Exception as error:
        if outage := outage_behind(error):
            raise ValueError(f"{repository} could not be fetched: {outage}. Try again later.") from error
        if not isinstance(error, _NOT_FETCHED):
            raise
        raise ValueError(
            f"{repository} is not a file or folder, and no such data set could be fetched from the Hub. "
            "Check the name, the revision and the connection; for a private data set, run `hf auth login`."
        ) from error


def read_hub_dataset(repository: str, choices: Choices) -> Source:
    """One split, from the Hub or, if that cannot be reached, from the cache."""
    loaded, commit, split = _fetched_or_cached(repository, choices)
    source = in_schema(loaded, choices, repository)
    place = {"repository": repository, "revision": commit, "config": choices.data_config, "split": split}
    return Source(source.dataset, {"kind": "hub", **place, **source.description})


def _fetched_or_cached(repository: str, choices: Choices) -> tuple[datasets.Dataset, str, str]:
    with explained(repository):
        try:
            return _fetch(repository, choices)
        except Exception as error:  # `datasets` wraps the client's errors in several of its own
            outage = outage_behind(error)
            if not outage and not isinstance(error, _UNREACHABLE):
                raise
    return hub_cache.read_cached(repository, choices, outage or "the Hub cannot be reached")


def _fetch(repository: str, choices: Choices) -> tuple[datasets.Dataset, str, str]:
    """The split, of which only its own files are fetched, with its commit and its name."""
    commit = str(HfApi().dataset_info(repository, revision=choices.data_revision).sha)
    try:
        builder = datasets.load_dataset_builder(repository, choices.data_config, revision=commit)
        splits = {str(name): list(files) for name, files in builder.config.data_files.items()}
        split = choices.data_split or (next(iter(splits)) if len(splits) == 1 else None)
        if split not in splits:
            raise ValueError(f"{repository} has the splits {', '.join(splits)}. Choose one with `data_split`.")
        loaded = datasets.load_dataset(
            repository,
            choices.data_config,
            revision=commit,
            data_files={split: splits[split]},
            split=split,
            verification_mode="no_checks",
        )
    except _DAMAGE as error:
        raise ValueError(
            f"A file of {repository} at {commit} is damaged: {error.__cause__ or error} Choose another `data_revision`."
        ) from error
    hub_cache.note_commit(repository, choices.data_revision, commit)
    return loaded, commit, str(split)


def from_parquet(paths: Sequence[Path]) -> datasets.Dataset:
    """Parquet files as one data set."""
    try:
        return datasets.Dataset.from_parquet([glob.escape(str(path)) for path in paths])  # it takes patterns
    except (*_DAMAGE, OSError, ValueError) as error:
        for path in paths:  # `datasets` does not say which is at fault
            parquet.require_whole(path)
        raise ValueError(f"Cannot read {', '.join(map(str, paths))}: {error.__cause__ or error}") from error


def read_media_parquet(path: Path, choices: Choices) -> Source:
    """A Parquet file that holds its images or clips itself."""
    source = in_schema(from_parquet([path]), choices, path)
    return Source(source.dataset, {"kind": "table", **source.description})


def in_schema(dataset: datasets.Dataset, choices: Choices, origin: object) -> Source:
    """A data set's chosen columns under the schema's names."""
    names = {column_key(name): name for name in dataset.column_names}

    def named(wanted: str) -> str:
        if column_key(wanted) not in names:
            raise ValueError(f"{origin} has no column {wanted}. Its columns are {', '.join(dataset.column_names)}.")
        return names[column_key(wanted)]

    kinds = {name: _modality(name, feature) for name, feature in dataset.features.items()}
    inputs = list(dict.fromkeys(map(named, choices.input_column or ())))
    if inputs:
        source = inputs[0]
    else:
        fitting = [name for name, kind in kinds.items() if kind and choices.modality in (None, kind)]
        fitting = [name for name in fitting if kinds[name] != "text"] or fitting
        if len(fitting) != 1:
            raise ValueError(f"Name the column to embed as `input_column`: one of {', '.join(dataset.column_names)}.")
        source = fitting[0]
    for each in inputs or [source]:
        if kinds[each] in (None, "text") and vectors.are_vectors(dataset.select_columns(each)[:100][each]):
            raise vectors.not_samples(origin, each)
        if inputs[1:] and (kinds[each] or choices.modality or "text") != "text":
            raise schema.not_joinable(origin, each)
    modality = kinds[source] or choices.modality or "text"
    columns = {
        header: named(name) if header == "identity" or choices.column_of(header) else names.get(name)
        for header, name in choices.label_columns.items()
    }

    if inputs[1:]:
        result = datasets.Dataset.from_dict({source: schema.joined_texts([_texts(dataset, each) for each in inputs])})
    else:
        result = dataset.select_columns(source)
    result = result if source == modality else result.rename_column(source, modality)
    result = result.cast_column(modality, schema.media_feature(modality, decode=True))
    for role, name in columns.items():
        if name:
            result = result.add_column(role, named_labels(dataset, name, allow_missing=role == "identity"))
    return Source(result, {"columns": {"input": schema.one_or_all(inputs or [source]), **columns}})


def _texts(dataset: datasets.Dataset, name: str) -> list[str]:
    cells = dataset.select_columns(name).with_format(None)[:][name]
    if odd := [cell for cell in cells if not (isinstance(cell, str | int) or is_missing(cell))]:
        raise ValueError(
            f"The column {name} holds {odd[0]!r:.40}, and must hold texts. Leave it out of `input_column`."
        )
    return ["" if is_missing(cell) else str(cell).strip() for cell in cells]


def _modality(name: str, feature: object) -> str | None:
    by_type = {datasets.Image: "image", datasets.Audio: "audio"}.get(type(feature))
    return by_type or (column_key(name) if column_key(name) in ("image", "audio", "text") else None)


def named_labels(dataset: datasets.Dataset, name: str, *, allow_missing: bool = False) -> list[str]:
    """A column of labels as text, with classes by name."""
    labels, feature = schema.column(dataset, name, allow_missing=allow_missing), dataset.features[name]
    if not isinstance(feature, datasets.ClassLabel):
        return labels
    if set(labels) == {"-1"} or ("-1" in labels and not allow_missing):
        raise ValueError(f"{labels.count('-1'):,} rows have no {name}: it is -1. Choose a split that has labels.")
    # Two classes can share a name, as ImageNet's two cranes do.
    if len(set(feature.names)) < len(feature.names):
        return labels
    names = {str(number): tidy_label(each) for number, each in enumerate(feature.names)}
    return [names.get(label, label) for label in labels]

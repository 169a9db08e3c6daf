"""Any data set that `datasets` can load, with a named identity column."""

import glob
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from gzip import BadGzipFile
from pathlib import Path, PurePosixPath
from zipfile import BadZipFile

import datasets
import pyarrow
from datasets.exceptions import DatasetGenerationError, DatasetNotFoundError
from huggingface_hub import HfApi, constants, hf_hub_download, metadata_load
from huggingface_hub.errors import (
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
)

from cove_lightning.core import versions
from cove_lightning.core.labels import is_missing, tidy_label
from cove_lightning.data import hub_cache, hub_files, schema
from cove_lightning.data.choices import Choices
from cove_lightning.data.hub_cache import NotFetchedError
from cove_lightning.data.source import Source
from cove_lightning.data.tables import file_parts, label_columns, parquet, vectors
from cove_lightning.data.tables.headers import column_key
from cove_lightning.hub.remote import GATED, outage_behind, refusal_behind

_UNREACHABLE: tuple[type[Exception], ...] = (OfflineModeIsEnabled, *versions.hub_connection_errors())
_NOT_FETCHED: tuple[type[Exception], ...] = (HFValidationError, LocalEntryNotFoundError, *_UNREACHABLE)
_DAMAGE = (DatasetGenerationError, pyarrow.ArrowInvalid, BadZipFile, BadGzipFile)
_DOWNLOADS_AT_ONCE = 8


@contextmanager
def explained(repository: str) -> Iterator[None]:
    """Turn a failure to fetch a data set into a `NotFetchedError` that says what to do."""
    try:
        yield
    except Exception as error:
        page = f"{constants.ENDPOINT}/datasets/{repository}"
        cause: str | None
        if outage := outage_behind(error):
            cause = f"{outage}. Try again later"
        # `datasets` drops the cause of this one. It is asked only for what the Hub has just shown to exist.
        elif isinstance(error, DatasetNotFoundError):
            cause = GATED.format(page)
        elif not (cause := refusal_behind(error, page)) and not isinstance(error, _NOT_FETCHED):
            raise
        raise NotFetchedError(
            f"{repository} is not a file or folder, and could not be fetched from the Hub: "
            f"{cause or 'check the name and the connection'}."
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
    info = HfApi().dataset_info(repository, revision=choices.data_revision)
    commit, everything = str(info.sha), [each.rfilename for each in info.siblings or ()]
    download = partial(hf_hub_download, repository, repo_type="dataset", revision=commit)
    prefix = f"hf://datasets/{repository}@{commit}/"
    try:
        builder = datasets.load_dataset_builder(repository, choices.data_config, revision=commit)
        splits = {
            str(name): [url.removeprefix(prefix) for url in urls] for name, urls in builder.config.data_files.items()
        }
        modality = hub_files.FOLDER_BUILDERS.get(builder.name)
        card = metadata_load(download("README.md")) if modality and "README.md" in everything else None
        if modality and not any("data_files" in each for each in (card or {}).get("configs", ())):
            inside = [name for name in everything if PurePosixPath(name).is_relative_to(builder.config.data_dir or "")]
            splits = hub_files.folder_splits(inside, modality, splits)
        split = choices.data_split or (next(iter(splits)) if len(splits) == 1 else None)
        if split not in splits:
            raise ValueError(f"{repository} has the splits {', '.join(splits)}. Choose one with `data_split`.")
        if not (names := splits[split]):
            raise ValueError(f"No file of {repository} has a label. Put each identity's files in a folder of its own.")
        if builder.name in hub_files.TABLE_BUILDERS or (modality and hub_files.are_unpacked(names)):
            with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
                paths = list(pool.map(download, names))
            snapshot = Path(paths[0]).parents[names[0].count("/")]
            loaded = hub_files.read_files(repository, snapshot, names, choices)
            hub_cache.note_split(repository, builder.config.name, split, len(loaded), snapshot, names)
        else:
            loaded = datasets.load_dataset(
                repository,
                choices.data_config,
                revision=commit,
                data_files={split: [name if "://" in name else prefix + name for name in names]},
                split=split,
                verification_mode="no_checks",
            )
    except _DAMAGE as error:
        raise ValueError(
            f"A file of {repository} at {commit} is damaged: {error.__cause__ or error} Choose another `data_revision`."
        ) from error
    hub_cache.note_commit(repository, choices.data_revision, commit)
    return loaded, commit, str(split)


def from_parquet(paths: Sequence[Path], cache_dir: str | None = None) -> datasets.Dataset:
    """Parquet files as one data set."""
    try:
        patterns = [glob.escape(str(path)) for path in paths]
        return datasets.Dataset.from_parquet(patterns, cache_dir=cache_dir)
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
    dataset = _with_clips_joined(dataset)
    result, inputs = inputs_of(dataset, choices, origin)
    found = label_columns.find(dataset.column_names, choices)
    for header, usual in choices.label_columns.items():
        if header not in found and (header == "identity" or choices.column_of(header)):
            _column_called(usual[0], dataset, origin)
    label_columns.warn_of_unused(origin, dataset.column_names, [inputs[0], *found.values()], choices)
    columns = dict.fromkeys(("identity", "group", "sample_id")) | found

    if "text" not in result.features and (parts := file_parts.part_columns(dataset.column_names, choices)):
        parts = [name for name in parts if name not in inputs and not _modality(name, dataset.features[name])]
        places = {name: dataset.select_columns(name)[:][name] for name in parts}
        file_parts.require_whole_files(origin, places, [list(schema.content_hashes(result))], choices)
    for role, name in columns.items():
        if name:
            result = result.add_column(role, named_labels(dataset, name, allow_missing=role == "identity"))
    return Source(result, {"columns": {"input": schema.one_or_all(inputs), **columns}})


def inputs_of(dataset: datasets.Dataset, choices: Choices, origin: object) -> tuple[datasets.Dataset, list[str]]:
    """Return the samples alone, in a column that is named after their modality, and the columns that they came from."""
    kinds = {name: _modality(name, feature) for name, feature in dataset.features.items()}
    inputs = list(dict.fromkeys(_column_called(name, dataset, origin) for name in choices.input_column or ()))
    if not inputs:
        inputs = [name for name, kind in kinds.items() if kind and choices.modality in (None, kind)]
        inputs = [name for name in inputs if kinds[name] != "text"] or inputs
        if len(inputs) != 1:
            raise ValueError(f"Name the column to embed as `input_column`: one of {', '.join(dataset.column_names)}.")
    for each in inputs:
        if kinds[each] in (None, "text") and vectors.are_vectors(dataset.select_columns(each)[:100][each]):
            raise vectors.not_samples(origin, each)
        if inputs[1:] and (kinds[each] or choices.modality or "text") != "text":
            raise schema.not_joinable(origin, each)
    first, modality = inputs[0], kinds[inputs[0]] or choices.modality or "text"
    if inputs[1:]:
        samples = datasets.Dataset.from_dict({first: schema.joined_texts([_texts(dataset, each) for each in inputs])})
    else:
        samples = dataset.select_columns(first)
    samples = samples if first == modality else samples.rename_column(first, modality)
    return schema.with_input_type(samples, modality, decode=True), inputs


def _column_called(wanted: str, dataset: datasets.Dataset, origin: object) -> str:
    names = {column_key(name): name for name in dataset.column_names}
    if column_key(wanted) not in names:
        raise ValueError(f"{origin} has no column {wanted}. Its columns are {', '.join(dataset.column_names)}.")
    return names[column_key(wanted)]


def _with_clips_joined(dataset: datasets.Dataset) -> datasets.Dataset:
    """The data set with a column of samples and one of their `sampling_rate` as one column of clips."""
    listed = [name for name in ("audio", "array") if hasattr(dataset.features.get(name), "feature")]
    if not listed or "sampling_rate" not in dataset.column_names:
        return dataset
    table = dataset.with_format("arrow")[:]
    fields = table.select([listed[0], "sampling_rate"]).rename_columns(["array", "sampling_rate"])
    return dataset.remove_columns([listed[0], "sampling_rate"]).add_column(listed[0], fields.to_struct_array())


def _texts(dataset: datasets.Dataset, name: str) -> list[str]:
    cells = dataset.select_columns(name).with_format(None)[:][name]
    if odd := [cell for cell in cells if not (isinstance(cell, str | int) or is_missing(cell))]:
        raise ValueError(
            f"The column {name} holds {odd[0]!r:.40}, and must hold texts. Leave it out of `input_column`."
        )
    return ["" if is_missing(cell) else str(cell).strip() for cell in cells]


def _modality(name: str, feature: object) -> str | None:
    if schema.holds_arrays(feature):
        return "audio"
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

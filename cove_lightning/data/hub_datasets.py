"""Any data set that `datasets` can load, with a named identity column."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import datasets
import httpx2
from huggingface_hub import HfApi
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

from cove_lightning.data import schema
from cove_lightning.data.choices import Choices
from cove_lightning.data.tables import column_key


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
    except (HfHubHTTPError, HFValidationError, LocalEntryNotFoundError, httpx2.TransportError) as error:
        raise ValueError(
            f"{repository} is not a file or folder, and no such data set could be fetched from the Hub. "
            "Check the name, the revision and the connection; for a private data set, run `hf auth login`."
        ) from error


def read_hub_dataset(repository: str, choices: Choices) -> schema.Source:
    """One split, of which only its own files are fetched."""
    with explained(repository):
        commit = HfApi().dataset_info(repository, revision=choices.data_revision).sha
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
    source = in_schema(loaded, choices)
    place = {"repository": repository, "revision": commit, "config": choices.data_config, "split": split}
    return schema.Source(source.dataset, {"kind": "hub", **place, **source.description})


def read_media_parquet(path: Path, choices: Choices) -> schema.Source:
    """A Parquet file that holds its images or clips itself."""
    source = in_schema(datasets.Dataset.from_parquet(str(path)), choices)
    return schema.Source(source.dataset, {"kind": "table", **source.description})


def in_schema(dataset: datasets.Dataset, choices: Choices) -> schema.Source:
    """A data set's chosen columns under the schema's names."""
    names = {column_key(name): name for name in dataset.column_names}

    def named(wanted: str) -> str:
        if column_key(wanted) not in names:
            raise ValueError(f"The data has no column {wanted}. Its columns are {', '.join(dataset.column_names)}.")
        return names[column_key(wanted)]

    kinds = {name: _modality(name, feature) for name, feature in dataset.features.items()}
    if choices.input_column:
        source = named(choices.input_column)
    else:
        fitting = [name for name, kind in kinds.items() if kind and choices.modality in (None, kind)]
        fitting = [name for name in fitting if kinds[name] != "text"] or fitting
        if len(fitting) != 1:
            raise ValueError(f"Name the column to embed as `input_column`: one of {', '.join(dataset.column_names)}.")
        source = fitting[0]
    modality = kinds[source] or choices.modality or "text"
    group = named(choices.group_column) if choices.group_column else names.get("group")
    columns = {"identity": named(choices.identity_column), "group": group, "sample_id": names.get("sample_id")}

    result = dataset.select_columns(source)
    result = result if source == modality else result.rename_column(source, modality)
    result = result.cast_column(modality, schema.media_feature(modality, decode=True))
    for role, name in columns.items():
        if name:
            result = result.add_column(role, named_labels(dataset, name))
    return schema.Source(result, {"columns": {"input": source, **columns}})


def _modality(name: str, feature: object) -> str | None:
    by_type = {datasets.Image: "image", datasets.Audio: "audio"}.get(type(feature))
    return by_type or (column_key(name) if column_key(name) in ("image", "audio", "text") else None)


def named_labels(dataset: datasets.Dataset, name: str) -> list[str]:
    """A column of labels as text, with classes by name."""
    labels, feature = schema.column(dataset, name), dataset.features[name]
    if not isinstance(feature, datasets.ClassLabel):
        return labels
    if "-1" in labels:
        raise ValueError(f"{labels.count('-1'):,} rows have no {name}: it is -1. Choose a split that has labels.")
    # Two classes can share a name, as ImageNet's two cranes do.
    distinct = len(set(feature.names)) == len(feature.names)
    return [feature.names[int(label)] for label in labels] if distinct else labels

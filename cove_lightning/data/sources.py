"""`load_data`: from one string to the reader that knows it."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
import pyarrow.parquet

from cove_lightning.core import hashing, options
from cove_lightning.data import benchmarks, folders, hub_datasets, listings, schema, splitting, tables
from cove_lightning.data.catalogue import BENCHMARKS
from cove_lightning.data.choices import Choices

GLYPHS = "glyphs"


def load_data(source: str | os.PathLike[str], **choices: Any) -> datasets.Dataset:
    """Read images, clips or texts with their identities.

    Args:
        source: A benchmark's name, `glyphs`, a folder of identities, a table, or a Hub data set.
        choices: `identity_depth`, `identity_column`, `pair_columns`, `max_identities` and the others of docs/data.md.

    Returns:
        A data set with one of `image`, `audio` and `text`, then `identity`, `sample_id`, and `group` if it is known.
    """
    return read_source(source, Choices(**choices)).dataset


def read_source(source: str | os.PathLike[str], choices: Choices) -> schema.Source:
    """`load_data`, with the description that reports record."""
    if choices.modality is not None:
        options.choice("modality", choices.modality, options.MODALITIES)
    path = Path(source).expanduser()
    # A name wins over a folder, so that a command means the same in every directory.
    built_in = isinstance(source, str) and source in (GLYPHS, *BENCHMARKS)
    found = _read_built_in(str(source), choices) if built_in else _read_path(source, path.absolute(), choices)
    kind = found.description["kind"]
    choices.require_applicable(source, kind)
    dataset = schema.with_sample_ids(found.dataset)
    if choices.limits:
        keys = hashing.text_keys(schema.column(dataset, "sample_id"))
        identities = schema.column(dataset, "identity")
        dataset = dataset.select(
            splitting.limited_rows(identities, keys, choices.max_identities, choices.max_per_identity, choices.seed)
        )
    local = kind in ("folder", "table", "pairs")
    return replace(
        found,
        dataset=dataset,
        description={"name": os.fspath(source), "local": local} | found.description | choices.limits,
    )


def _read_built_in(name: str, choices: Choices) -> schema.Source:
    if name == GLYPHS:
        from cove_lightning.data.glyphs import read_glyphs

        return read_glyphs()
    return benchmarks.read_benchmark(name, choices)


def _read_path(source: str | os.PathLike[str], path: Path, choices: Choices) -> schema.Source:
    if path.is_dir():
        return folders.read_folder(path, choices.identity_depth, choices.modality)
    suffix = path.suffix.lower()
    if not path.exists():
        if (
            isinstance(source, str)
            and source.count("/") == 1
            and all(source.split("/"))
            and source[0] not in ".~"
            and suffix not in tables.SUFFIXES
        ):
            return hub_datasets.read_hub_dataset(source, choices)
        raise ValueError(
            f"{source} is not a file, a folder, a Hub data set's owner/name, or one of "
            f"{', '.join((GLYPHS, *BENCHMARKS))}."
        )
    if suffix not in tables.SUFFIXES:
        raise ValueError(
            f"{source} is not a table that can be read. Save it as one of {', '.join(tables.SUFFIXES)}, or unpack it."
        )
    if choices.pair_columns is not None:
        return listings.read_pairs(path, choices)
    if suffix == ".parquet" and any(_holds_media(field.type) for field in pyarrow.parquet.read_schema(path)):
        return hub_datasets.read_media_parquet(path, choices)
    return listings.read_samples(path, choices)


def _holds_media(kind: Any) -> bool:
    return pyarrow.types.is_struct(kind) and "bytes" in kind.names

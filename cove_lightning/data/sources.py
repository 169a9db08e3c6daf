"""`load_data`: from one string to the reader that knows it."""

import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets

from cove_lightning.core import hashing, labels, options
from cove_lightning.core.rows import SIDES
from cove_lightning.data import (
    benchmarks,
    folders,
    hub_datasets,
    listings,
    parquet,
    schema,
    splitting,
    tables,
    two_tables,
)
from cove_lightning.data.catalogue import BENCHMARKS
from cove_lightning.data.choices import Choices

GLYPHS = "glyphs"
_EMBEDDING_SUFFIXES = (".npy", ".npz", ".safetensors", ".ark", ".scp")


def load_data(source: str | os.PathLike[str], **choices: Any) -> datasets.Dataset:
    """Read images, clips or texts with their identities.

    Args:
        source: A benchmark's name, `glyphs`, a folder of identities, a table, or a Hub data set.
        choices: `identity_depth`, `identity_column`, `pair_columns`, `max_identities` and the others of docs/data.md.

    Returns:
        A data set with one of `image`, `audio` and `text`, then `identity` and `sample_id`, and those of `group`,
        `side` and `session` that are known. With `matches`, the column `matched` says whether a match names the row.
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
    _warn_of_idle_options(source, found, choices)
    found = _without_ignored(source, found, choices)
    dataset = schema.with_sample_ids(_with_plain_sides(source, found.dataset, choices))
    if choices.limits:
        keys = hashing.text_keys(schema.column(dataset, "sample_id"))
        identities = schema.column(dataset, "identity")
        sides = schema.column(dataset, "side") if "side" in dataset.column_names else None
        limits = choices.max_identities, choices.max_per_identity
        dataset = dataset.select(splitting.limited_rows(identities, keys, *limits, choices.seed, sides))
    local = kind in ("folder", "table", "pairs", "matched")
    return replace(
        found,
        dataset=dataset,
        description={"name": os.fspath(source), "local": local} | found.description | choices.limits,
    )


def _warn_of_idle_options(source: object, found: schema.Source, choices: Choices) -> None:
    kind = found.description["kind"]
    applies = {
        "encoding": kind in ("table", "pairs", "matched"),  # which say so themselves where it does not
        "identity_column": kind in ("table", "hub"),
        "side_column": kind != "matched",
        "check_counts": kind == "benchmark",
        "modality": choices.modality == schema.modality_of(found.dataset),
    }
    for option, has_effect in applies.items():
        if not has_effect and getattr(choices, option) != getattr(Choices, option):
            name = "check_counts=False" if option == "check_counts" else option
            warnings.warn(
                f"`{name}` has no effect on {source}, which is read as {kind} data. Leave it out.", stacklevel=4
            )


def _with_plain_sides(source: object, dataset: datasets.Dataset, choices: Choices) -> datasets.Dataset:
    """The data set with each side as probe or reference. Any other is refused here, before anything is embedded."""
    if "side" not in dataset.column_names:
        return dataset
    written = schema.column(dataset, "side")
    if unknown := sorted(side for side in set(written) if side.casefold() not in SIDES):
        raise ValueError(
            f"The column {choices.side_column} of {source} holds {unknown[0]!r}, but a side is probe or reference, or "
            "else query or gallery. Write it so or delete such rows, or name another `side_column`."
        )
    sides = [SIDES[side.casefold()] for side in written]
    return dataset if sides == written else dataset.remove_columns("side").add_column("side", sides)


def _without_ignored(source: object, found: schema.Source, choices: Choices) -> schema.Source:
    """The samples that count. Damage to their identities is refused here, before anything is embedded."""
    identities, ignored = schema.column(found.dataset, "identity"), labels.ignored_labels(choices.ignore_identities)
    distinct = set(identities)
    for warning in labels.absent_labels(ignored, distinct):
        warnings.warn(f"In {source}: {warning}", stacklevel=4)
    # The identities of pairs are named after their samples, which may be any text.
    if found.description["kind"] != "pairs" and (damaged := labels.find_damage(distinct - ignored)):
        raise ValueError(f"An identity of {source} is {damaged[1]}")
    if not ignored:
        return found
    rows = labels.kept_rows(identities, ignored)
    if not rows:
        raise ValueError(f"`ignore_identities` names every identity of {source}. Name fewer.")
    return schema.Source(found.dataset.select(rows), found.description | {"ignored": len(identities) - len(rows)})


def _read_built_in(name: str, choices: Choices) -> schema.Source:
    if name == GLYPHS:
        from cove_lightning.data.glyphs import read_glyphs

        return read_glyphs()
    return benchmarks.read_benchmark(name, choices)


def _read_path(source: str | os.PathLike[str], path: Path, choices: Choices) -> schema.Source:
    if path.is_dir():
        return folders.read_folder(path, choices.identity_depth, choices.modality, choices.session_depth)
    suffix = path.suffix.lower()
    if not path.exists():
        if (
            isinstance(source, str)
            and source.count("/") == 1
            and all(source.split("/"))
            and source[0] not in ".~"
            and suffix not in (*tables.SUFFIXES, *_EMBEDDING_SUFFIXES)
        ):
            return hub_datasets.read_hub_dataset(source, choices)
        raise ValueError(
            f"{source} is not a file, a folder, a Hub data set's owner/name, or one of "
            f"{', '.join((GLYPHS, *BENCHMARKS))}."
        )
    if suffix in _EMBEDDING_SUFFIXES:
        raise ValueError(
            f"{source} holds embeddings, not samples. Give it to the command, or read it with `load_embeddings()`."
        )
    if suffix not in tables.SUFFIXES:
        raise ValueError(
            f"{source} is not a table that can be read. Save it as one of {', '.join(tables.SUFFIXES)}, or unpack it."
        )
    if choices.references is not None:
        return two_tables.read_two_tables(path, choices)
    if choices.pair_columns is not None:
        return listings.read_pairs(path, choices)
    if suffix == ".parquet" and parquet.holds_media(path):
        tables.warn_of_idle_encoding(path, choices.encoding)
        return hub_datasets.read_media_parquet(path, choices)
    return listings.read_samples(path, choices)

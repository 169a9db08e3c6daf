"""The one way from a name to a `Source`: the reader that knows it, and then the rows that the options keep."""

import os
from collections import Counter
from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cove_lightning.core import hashing, labels, options
from cove_lightning.core.rows import HEADERS, SIDE_FLAGS, SIDES, normalise_sides, sides_from_flags
from cove_lightning.core.scoring import exact
from cove_lightning.core.warning_classes import InputWarning, warn
from cove_lightning.data import identity_folders, saved_datasets, schema
from cove_lightning.data.benchmarks.catalogue import BENCHMARKS
from cove_lightning.data.choices import Choices, Naming
from cove_lightning.data.embeddings import arrays
from cove_lightning.data.source import Source
from cove_lightning.data.tables import listings, parquet, table_files, two_tables
from cove_lightning.encoders.machine import Machine
from cove_lightning.hub.fetching import similar_path

if TYPE_CHECKING:
    import datasets

GLYPHS = "glyphs"


def load_data(source: Any, **choices: Any) -> "datasets.Dataset":
    """Read images, clips or texts with their identities.

    Args:
        source: A benchmark's name, `glyphs`, a folder of identities, a table, a Hub data set, a `save_to_disk`
            folder, or Parquet shards as a folder, a pattern or a list. Or a `datasets.Dataset` or `DatasetDict`, an
            `ImageFolder`, or a torch data set or loader of raw inputs and labels.
        **choices: How to read the source, such as `identity_depth`, `identity_column`, `pair_columns` and
            `max_identities`. docs/data.md lists them all.

    Returns:
        A data set with one of `image`, `audio` and `text`, then `identity` and `sample_id`, and those of `group`,
        `side` and `session` that are known. With `matches`, the column `matched` says whether a match names the row.

    Raises:
        ValueError: If the source cannot be read, has damaged identities, or holds embeddings.
    """
    return read_samples(source, Choices(**choices)).dataset


def is_name(source: Any) -> bool:
    """Whether data is given by a name or a path, and not as an object."""
    return isinstance(source, str | os.PathLike)


def read_object(
    data: Any, choices: Choices, encoder: Any = None, machine: Machine | None = None, skip: bool = False
) -> Source:
    """The rows of data in memory that the options keep. With an encoder, they may come back embedded."""
    from cove_lightning.data import in_memory

    source = in_memory.read_object(data, choices, encoder, machine or Machine(), skip)
    choices.require_applicable(source.name, source.description["kind"])
    source = source if source.is_embedded else _with_its_labels(source, choices)
    return selected(replace(source, description={"name": source.name, "local": True} | source.description), choices)


def read_samples(name: Any, choices: Choices) -> Source:
    """A source with identities that must hold samples, and not embeddings."""
    if is_name(name) and Path(name).suffix.lower() in arrays.SUFFIXES and Path(name).expanduser().is_file():
        raise ValueError(
            f"{name} holds embeddings, not samples. Give it to the command, or read it with `load_embeddings()`."
        )
    source = (
        selected(open_source(name, choices, embedded=False), choices) if is_name(name) else read_object(name, choices)
    )
    source.dataset.info.dataset_name = source.name  # it stays with every part, so that a callback can name its data
    return source


def read_source(name: str | os.PathLike[str], choices: Choices, naming: Naming = Naming.IDENTITIES) -> Source:
    """The rows of a source that its options keep, be they samples or embeddings."""
    return selected(open_source(name, choices, naming), choices)


def read_cohort(name: str, choices: Choices) -> Source:
    """A source beside the data. If it has no identities, each row is one."""
    source = read_source(name, choices.for_other_sources, Naming.ANY)
    return source if "identities" in source.labels else source.with_identity_per_row()


def open_source(
    name: str | os.PathLike[str],
    choices: Choices,
    naming: Naming = Naming.IDENTITIES,
    *,
    embedded: bool | None = None,
    warns: bool = True,
) -> Source:
    """Every row of a source.

    Args:
        embedded: Whether it holds embeddings or samples. By default that is told from the source itself.
        warns: Give its `cautions` as warnings. Without, the caller must tell them.
    """
    if choices.modality is not None:
        options.check_choice("modality", choices.modality, options.MODALITIES)
    path = Path(name).expanduser().absolute()
    if choices.limits or (naming is Naming.ANY and _is_labelled_table(path, choices)):
        naming = Naming.IDENTITIES
    # Rows that need no identities may have ids, of which otherwise only two tables know.
    is_for_ids = naming is not Naming.IDENTITIES and not choices.references
    applicable = replace(choices, id_column=Choices.id_column) if is_for_ids else choices
    if embedded is not False and (name == arrays.HUB_MODEL or arrays.holds_arrays(path, choices)):
        applicable.require_applicable(name, arrays.kind_of(path))
        source = arrays.read_arrays(os.fspath(name), choices, naming)
    else:
        source = _read_other(name, path, choices, naming, embedded)
        applicable.require_applicable(name, source.description["kind"])
    for message in source.cautions if warns else ():
        warn(message, InputWarning)
    if source.dataset is not None:
        _warn_of_idle_options(name, source, choices)
        source = _with_its_labels(source, choices)
    elif "sides" in source.labels:
        source = source.with_labels(sides=_plain_sides(source.labels["sides"], choices))
    is_local = name != arrays.HUB_MODEL and source.description["kind"] not in ("built-in", "benchmark", "hub")
    description = {"name": os.fspath(name), "local": is_local} | source.description
    return replace(source, name=os.fspath(name), description=description)


def selected(source: Source, choices: Choices) -> Source:
    """The rows that are neither ignored nor past a limit. Samples are checked too, before any is embedded."""
    identities = source.labels.get("identities")
    if identities is None:
        return source
    if ignored := labels.ignored_labels(choices.ignore_identities):
        for message in labels.absent_labels(ignored, identities):
            warn(f"In {source.name}: {message}", InputWarning)
        if not (rows := labels.kept_rows(identities, ignored)):
            raise ValueError(f"`ignore_identities` names every identity of {source.name}. Name fewer.")
        source = replace(source.take(rows), description=source.description | {"ignored": len(identities) - len(rows)})
    if not source.is_embedded:
        _check_labels(source, choices)
    if choices.limits:
        if ids := source.labels.get("sample_ids"):
            keys = hashing.text_keys(ids)
        else:
            keys = hashing.row_keys(exact.quantise(exact.as_matrix(source.embeddings)).numpy())
        source = source.take(_limited_rows(source, keys, choices))
    return replace(source, description=source.description | choices.limits)


def _is_labelled_table(path: Path, choices: Choices) -> bool:
    return choices.id_column == Choices.id_column and table_files.identity_column(path, choices) is not None


def _read_other(
    name: str | os.PathLike[str], path: Path, choices: Choices, naming: Naming, embedded: bool | None
) -> Source:
    """Read any source but a file of arrays. Readers that need `datasets` or matplotlib are imported on use."""
    # A name wins over a folder, so that a command means the same in every directory.
    if name == GLYPHS:
        from cove_lightning.data.glyphs import read_glyphs

        return read_glyphs()
    if isinstance(name, str) and name in BENCHMARKS:
        from cove_lightning.data.benchmarks.benchmark_pools import read_benchmark

        return read_benchmark(name, choices)
    if saved_datasets.is_saved(path):
        return saved_datasets.read_saved(path, choices)
    if path.is_dir():
        if naming is Naming.PROBES or (naming is not Naming.IDENTITIES and identity_folders.is_flat(path)):
            found = identity_folders.read_folder(path, 0, choices.modality)
            return replace(found, dataset=found.dataset.remove_columns("identity"))
        return identity_folders.read_folder(path, choices.identity_depth, choices.modality, choices.session_depth)
    suffix = path.suffix.lower()
    if not path.exists():
        is_repository = isinstance(name, str) and name.count("/") == 1 and all(name.split("/")) and name[0] not in ".~"
        if is_repository and suffix not in (*table_files.SUFFIXES, *arrays.SUFFIXES):
            return _read_from_hub(str(name), path, choices)
        raise ValueError(
            f"{name} is not a file, a folder, a Hub data set's owner/name, or one of "
            f"{', '.join((GLYPHS, *BENCHMARKS))}.{_did_you_mean(path)}"
        )
    if suffix not in table_files.SUFFIXES:
        known = ", ".join(table_files.SUFFIXES)
        raise ValueError(f"{name} is not a table that can be read. Save it as one of {known}, or unpack it.")
    if choices.references is not None:
        return two_tables.read_two_tables(path, choices)
    if choices.pair_columns is not None:
        return listings.read_pairs(path, choices)
    if suffix == ".parquet" and parquet.holds_media(path):
        from cove_lightning.data.hub_datasets import read_media_parquet

        table_files.warn_of_idle_encoding(path, choices.encoding)
        return read_media_parquet(path, choices)
    return listings.read_rows(path, choices, naming, embedded)


def _read_from_hub(name: str, path: Path, choices: Choices) -> Source:
    """A Hub data set. If its owner is also a folder here, a failure more likely means that a path was mistyped."""
    from cove_lightning.data import hub_cache, hub_datasets

    try:
        return hub_datasets.read_hub_dataset(name, choices)
    except hub_cache.NotFetchedError as error:
        if not path.parent.is_dir():
            raise
        raise ValueError(
            f"The folder {path.parent} has nothing called {path.name}.{_did_you_mean(path)} It was then looked "
            f"up on the Hub: {error}"
        ) from error


def _did_you_mean(path: Path) -> str:
    similar = similar_path(path, folders_only=False)
    return f" Did you mean {similar}?" if similar else ""


def _plain_sides(sides: list[str], choices: Choices) -> list[str]:
    """Return sides as probe and reference. A `side_column` such as is_query holds booleans."""
    flag = (choices.side_column or "").casefold()
    return (flag in SIDE_FLAGS and sides_from_flags({flag: sides})) or normalise_sides(sides)


def _with_its_labels(source: Source, choices: Choices) -> Source:
    """A source of samples with plain sides and, if it has identities, sample ids. Its `labels` are its columns."""
    dataset = source.dataset
    if "side" in dataset.column_names and (sides := schema.column(dataset, "side")) != _plain_sides(sides, choices):
        dataset = dataset.remove_columns("side").add_column("side", _plain_sides(sides, choices))
    if "identity" in dataset.column_names:
        dataset = schema.with_sample_ids(dataset)
    columns = {name: schema.column(dataset, header) for name, header in HEADERS.items() if header in dataset.features}
    own_ids = columns.get("sample_ids", ())
    is_named = bool(source.names)
    return replace(
        source,
        dataset=dataset,
        labels=source.labels | columns,
        names=source.names if is_named else own_ids,
        ids=source.ids if is_named and not dataset.features.get("identity") else own_ids,
    )


def _warn_of_idle_options(name: object, source: Source, choices: Choices) -> None:
    kind = source.description["kind"]
    applies = {
        "encoding": kind in ("table", "pairs", "matched"),  # which say so themselves where it does not
        "identity_column": kind in ("table", "hub", "dataset"),
        "side_column": kind != "matched",
        "check_counts": kind == "benchmark",
        "modality": choices.modality in source.dataset.column_names,
    }
    for option, has_effect in applies.items():
        if not has_effect and getattr(choices, option) != getattr(Choices, option):
            spelled = "check_counts=False" if option == "check_counts" else option
            warn(f"`{spelled}` has no effect on {name}, which is read as {kind} data. Leave it out.")


def _check_labels(source: Source, choices: Choices) -> None:
    # The identities of pairs are named after their samples, which may be any text.
    if source.description["kind"] != "pairs" and (damaged := labels.find_damage(set(source.labels["identities"]))):
        raise ValueError(f"An identity of {source.name} is {damaged[1]}")
    if unknown := sorted(set(source.labels.get("sides", ())) - set(SIDES)):
        raise ValueError(
            f"The column {choices.side_column or 'sides'} of {source.name} holds {unknown[0]!r}, but a side is probe "
            "or reference, or else query or gallery. Write it so or delete such rows, or rename the column."
        )


def _limited_rows(source: Source, sample_keys: np.ndarray, choices: Choices) -> list[int]:
    """The rows of a quick first look, counted within each side. A larger limit keeps all that a smaller one kept."""
    identities, seed = source.labels["identities"], choices.seed
    most_each = choices.max_per_identity or len(identities)
    kept = set(hashing.shuffle(identities, "limit", seed)[: choices.max_identities])
    runs = list(zip(identities, source.labels.get("sides") or repeat(None), strict=False))
    taken: Counter[tuple[str, str | None]] = Counter()
    rows = []
    for row in np.argsort(
        hashing.derive_keys(sample_keys ^ hashing.mix(hashing.text_keys(identities)), "limit", seed)
    ).tolist():
        if identities[row] in kept and taken[runs[row]] < most_each:
            taken[runs[row]] += 1
            rows.append(row)
    return sorted(rows)

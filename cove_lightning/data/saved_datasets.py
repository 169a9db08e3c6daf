"""Data sets of the `datasets` library that are not on the Hub: in memory, in a `save_to_disk` folder, or as shards."""

import glob
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cove_lightning.core import batches
from cove_lightning.core.rows import SIDE_FLAGS, sides_from_flags
from cove_lightning.data.benchmarks.catalogue import POOLS
from cove_lightning.data.choices import Choices
from cove_lightning.data.schema import modality_of_file
from cove_lightning.data.source import Source
from cove_lightning.data.stored_labels import label_columns_of

_SHARD = re.compile(r"(.+?)-\d+-of-\d+.*")


def is_saved(path: Path) -> bool:
    """Whether a path is a folder that `save_to_disk` wrote, a folder of Parquet shards, or a pattern of those."""
    return _is_arrow_folder(path) or bool(_shards_at(path))


def read_saved(path: Path, choices: Choices) -> Source:
    """Read one split of what `is_saved` recognises."""
    if not _is_arrow_folder(path):
        return read_shards(_shards_at(path), choices, path)
    import datasets

    try:
        loaded = datasets.load_from_disk(str(path))
    except (OSError, ValueError, KeyError) as error:
        raise ValueError(f"The data set in {path} is damaged: {error}. Save it again.") from error
    return read_dataset(loaded, choices, path)


def read_shards(paths: Sequence[Path], choices: Choices, origin: object) -> Source:
    """Read Parquet files as one data set. Names such as train-00000-of-00002.parquet say which split each is of."""
    from cove_lightning.data.hub_datasets import from_parquet

    splits = defaultdict(list)
    for path in paths:
        shard = _SHARD.fullmatch(path.stem)
        splits[shard[1] if shard else path.stem if path.stem in ("train", "validation", "test") else ""].append(path)
    chosen = [path for split in chosen_splits(splits, choices, origin) for path in splits[split]]
    return _read_table(from_parquet(chosen), choices, origin)


def read_dataset(dataset: Any, choices: Choices, origin: object) -> Source:
    """Read a `Dataset`, or one split of a `DatasetDict`."""
    import datasets

    if not isinstance(dataset, Mapping):
        if choices.data_split is not None:
            raise ValueError(f"{origin} has no splits. Leave `data_split` out.")
        return _read_table(dataset, choices, origin)
    parts = [dataset[split] for split in chosen_splits(dataset, choices, origin)]
    return _read_table(datasets.concatenate_datasets(parts) if parts[1:] else parts[0], choices, origin)


def chosen_splits(
    splits: Mapping[str, Any], choices: Choices, origin: object, *, joins_pools: bool = True
) -> list[str]:
    """Return the split that was asked for or is the only one. A benchmark's two pools go together, as in a command."""
    if choices.data_split is None and (len(splits) == 1 or (joins_pools and set(splits) == set(POOLS))):
        return list(splits)
    if choices.data_split not in splits:
        raise ValueError(f"{origin} has the splits {list(splits)}. Choose one with `data_split`.")
    return [str(choices.data_split)]


def _read_table(table: Any, choices: Choices, origin: object) -> Source:
    """Read a data set whose columns of labels are found as the callback finds a batch's keys."""
    from cove_lightning.data.hub_datasets import in_schema

    table = table.with_format(None)
    if not len(table):
        raise ValueError(f"{origin} has no rows.")
    columns = label_columns_of(table)
    flags = {name: table.select_columns(name)[:][name] for name in SIDE_FLAGS if name in table.column_names}
    if flags and "side" not in columns and not choices.side_column and (sides := sides_from_flags(flags)):
        table = table.add_column("sides", sides)
    found: dict[str, Any] = {f"{name}_column": columns.get(name) for name in ("side", "session")}
    found["identity_column"] = batches.identity_key(table.features)
    defaults = {
        name: column for name, column in found.items() if column and getattr(choices, name) == getattr(Choices, name)
    }
    source = in_schema(table, replace(choices, **defaults), origin)
    split = {"split": choices.data_split} if choices.data_split else {}
    return Source(source.dataset, {"kind": "dataset", **split, **source.description})


def _is_arrow_folder(path: Path) -> bool:
    has_one = (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    return has_one or (path / "dataset_dict.json").is_file()


def _shards_at(path: Path) -> list[Path]:
    if not path.exists():
        matches = glob.glob(str(path)) if path.suffix == ".parquet" else []  # noqa: PTH207 (the pattern is absolute)
        return sorted(map(Path, matches))
    shards = [each for pattern in ("*.parquet", "data/*.parquet") for each in sorted(path.glob(pattern))]
    # A folder of identities may have a table beside its samples.
    samples = (each for each in path.rglob("*") if modality_of_file(each.name) and each.stem.upper() != "README")
    return [each for each in shards if not each.name.startswith(".")] if shards and not any(samples) else []

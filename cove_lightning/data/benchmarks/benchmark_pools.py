"""`load_benchmark`: a benchmark's two pools, from its Hub mirror or its official archive."""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from huggingface_hub import HfApi
from huggingface_hub.errors import LocalEntryNotFoundError

from cove_lightning.core import options
from cove_lightning.core.feedback import counted
from cove_lightning.core.rows import normalise_sides
from cove_lightning.core.warning_classes import InputWarning, warn
from cove_lightning.data import hub_datasets, schema
from cove_lightning.data.benchmarks import archives, catalogue
from cove_lightning.data.benchmarks.catalogue import BENCHMARKS, OFFICIAL_SPLITS, POOLS, Benchmark
from cove_lightning.data.choices import PROTOCOLS, Choices
from cove_lightning.data.source import Source
from cove_lightning.data.tables import parquet
from cove_lightning.hub.remote import outage_behind


@dataclass(frozen=True)
class _Images:
    """A benchmark's rows. `class_names` has the name of each label, which is a number from 0, if the data has any."""

    images: datasets.Dataset
    labels: list[str]
    splits: list[str]
    groups: list[str] | None
    class_names: list[str] | None
    origin: dict[str, Any]


@dataclass(frozen=True)
class _Access:
    """Where the mirror's files are kept, and the token that fetches them."""

    cache_dir: str | None = None
    token: str | bool | None = None


def load_benchmark(
    name: str,
    *,
    protocol: str = "cove",
    split: str | None = None,
    archive: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    token: str | bool | None = None,
    paper_identities: bool = False,
    check_counts: bool = True,
) -> datasets.DatasetDict | datasets.Dataset:
    """Load a benchmark as two splits that share no identity, with a row for each image.

    The columns are `image` and `identity`, with `group` where there is one. Where the data names its classes, `label`
    is a `ClassLabel` with those names. Each split's `info.license` states the terms.

    Args:
        name: `cub`, `cars`, `sop`, `inshop`, `landmarks` or `imagenet`.
        protocol: `cove` gives the paper's pools, `calibration` and `test`. `official` gives the `train` and `test` of
            the metric-learning papers, for `cub`, `cars`, `sop` and, from its archive, `inshop`. In-shop's `test` then
            has a column `side`, in which its queries are probes and its gallery is the references.
        split: The one split to return.
        archive: A folder with the official archive unpacked, or with a copy of the Hub repository.
        revision: Another revision of the mirror than the pinned one.
        cache_dir: Where to keep the downloaded files and their Arrow copies, in place of the Hugging Face cache.
        token: A Hub token, for a gated mirror. By default it is the one that you logged in with.
        paper_identities: For `inshop`, tell a product apart by category too, as the paper does.
        check_counts: Refuse data whose counts are not the known ones. Otherwise only warn.

    Returns:
        A `datasets.DatasetDict`, or with `split` a `datasets.Dataset`.

    Raises:
        ValueError: If the data cannot be fetched or read, or its counts are not the known ones.
    """
    choices = Choices(
        protocol=protocol,
        archive=None if archive is None else os.fspath(archive),
        data_revision=revision,
        paper_identities=paper_identities,
        check_counts=check_counts,
    )
    if split is not None:
        options.check_choice("split", split, _split_names(choices))
    access = _Access(None if cache_dir is None else str(Path(cache_dir).expanduser()), token)
    dataset, pools, _ = _load(name, choices, access)
    splits = datasets.DatasetDict(
        {
            pool: _without_idle_sides(dataset, [pool]).select(np.flatnonzero(pools == pool))
            for pool in _split_names(choices)
        }
    )
    return splits if split is None else splits[split]


def read_benchmark(name: str, choices: Choices) -> Source:
    """The chosen pool or both, with a `pool` column. Of the official splits the default is `test`."""
    names = _split_names(choices)
    pools = list(POOLS) if names == POOLS else ["test"]
    pools = pools if choices.pool is None else [options.check_choice("pool", choices.pool, names)]
    dataset, own_pools, origin = _load(name, choices, _Access())
    dataset = schema.with_sample_ids(_without_idle_sides(dataset, pools).add_column("pool", own_pools.tolist()))
    description = {"kind": "benchmark", **origin, "pools": pools, "terms": BENCHMARKS[name].terms}
    description |= {"paper_identities": True} if choices.paper_identities else {}
    description |= {"protocol": "official"} if names != POOLS else {}
    return Source(dataset.select(np.flatnonzero(np.isin(own_pools, pools))), description)


def _split_names(choices: Choices) -> tuple[str, str]:
    protocol = options.check_choice("protocol", choices.protocol or PROTOCOLS[0], PROTOCOLS)
    return OFFICIAL_SPLITS if protocol == "official" else POOLS


def _load(name: str, choices: Choices, access: _Access) -> tuple[datasets.Dataset, np.ndarray, dict[str, Any]]:
    """Return all of a benchmark's rows, the split of each, and where they came from."""
    benchmark, names = BENCHMARKS[options.check_choice("The benchmark", name, BENCHMARKS)], _split_names(choices)
    by_partition = names == OFFICIAL_SPLITS and not benchmark.is_official
    if by_partition and (name != "inshop" or choices.archive is None or _is_mirror(Path(choices.archive).expanduser())):
        raise ValueError(
            "The official splits are known for cub, cars and sop, and for inshop from its official `archive`, since "
            "its mirror lacks them. Leave `protocol` out for the paper's pools."
        )
    if choices.paper_identities and (name != "inshop" or by_partition):
        raise ValueError("paper_identities is for the paper's pools of inshop. Leave it out.")
    rows = _images(name, benchmark, choices, access)
    identities = [benchmark.identify(label, choices.paper_identities) for label in rows.labels]
    is_first = (
        np.array(rows.splits) == "train" if by_partition else np.array(benchmark.calibrates(identities, rows.splits))
    )
    _check(name, benchmark, choices, identities, is_first, is_archive="archive" in rows.origin)

    dataset = rows.images.add_column("identity", identities)
    if rows.groups is not None:
        # Some In-shop products are filed under two categories, and an identity has one group.
        first = dict(sorted(zip(identities, rows.groups, strict=True), reverse=True))
        dataset = dataset.add_column("group", [first[identity] for identity in identities])
    if rows.class_names:
        classes = datasets.ClassLabel(names=rows.class_names)
        dataset = dataset.add_column("label", list(map(int, rows.labels)), feature=classes)
    if by_partition:
        dataset = dataset.add_column("side", normalise_sides(rows.splits))
    dataset.info.license = benchmark.terms
    dataset.info.dataset_name = name
    return dataset, np.where(is_first, *names), rows.origin


def _without_idle_sides(dataset: datasets.Dataset, pools: list[str]) -> datasets.Dataset:
    """Drop In-shop's sides for its training split, which has none."""
    return dataset.remove_columns("side") if "side" in dataset.column_names and "train" in pools else dataset


def _is_mirror(folder: Path) -> bool:
    return any(folder.glob("data/*.parquet"))


def _images(name: str, benchmark: Benchmark, choices: Choices, access: _Access) -> _Images:
    if choices.archive is None:
        with hub_datasets.explained(benchmark.repository):
            folder = _snapshot(benchmark, choices.data_revision or benchmark.revision, access)
        return _mirror(benchmark, folder, access, {"repository": benchmark.repository, "revision": folder.name})
    root = Path(choices.archive).expanduser().resolve()
    if not root.is_dir():
        raise ValueError(
            f"`archive` must be a folder, and {root} is {'a file: unpack it' if root.exists() else 'missing'}."
        )
    if choices.data_revision is not None:
        warn("A revision has no effect on a local `archive`. Leave it out.")
    if _is_mirror(root):
        return _mirror(benchmark, root, access, {"copy_of": benchmark.repository})
    entries = archives.read_archive(name, root)
    paths, labels, splits, groups, names = (list(field) for field in zip(*entries, strict=True))
    images = schema.make_dataset("image", schema.from_files("image", paths), labels).select_columns("image")
    named = {int(label): name for label, name in zip(labels, names, strict=True) if name}
    class_names = [named.get(number, str(number)) for number in range(max(named) + 1)] if all(names) else None
    groups = groups if benchmark.group_column else []
    return _Images(images, labels, splits, groups or None, class_names, {"archive": "official"})


def _snapshot(benchmark: Benchmark, revision: str | None, access: _Access) -> Path:
    """The folder of the mirror's files, fetched or, during an outage, from the cache."""
    download = partial(
        HfApi().snapshot_download,
        benchmark.repository,
        repo_type="dataset",
        revision=revision,
        cache_dir=access.cache_dir,
        token=access.token,
        allow_patterns=[f"data/{split}-*.parquet" for split in benchmark.splits],
    )
    try:
        return Path(str(download()))
    except Exception as error:  # the client turns to its cache by itself, but not when it is sent a web page
        if outage_behind(error):
            with suppress(LocalEntryNotFoundError):
                return Path(str(download(local_files_only=True)))
        raise


def _mirror(benchmark: Benchmark, folder: Path, access: _Access, origin: dict[str, Any]) -> _Images:
    wanted = ["image", benchmark.identity_column, *([benchmark.group_column] if benchmark.group_column else [])]
    images, labels, splits, groups = [], [], [], []
    for split in benchmark.splits:
        shards = sorted(folder.glob(f"data/{split}-*.parquet"))
        if not shards:
            raise ValueError(
                f"{folder} should have files data/{split}-*.parquet of {benchmark.repository}, and has none."
            )
        for shard in shards:
            if not set(wanted) <= set(found := parquet.read_schema(shard).names):
                raise ValueError(
                    f"{shard} should have the columns {wanted} of {benchmark.repository}, and has {found}."
                )
        part = hub_datasets.from_parquet(shards, access.cache_dir)
        images.append(part.select_columns("image").cast_column("image", datasets.Image()))
        labels += schema.column(part, benchmark.identity_column)
        splits += [split] * len(part)
        groups += hub_datasets.named_labels(part, benchmark.group_column) if benchmark.group_column else []
    class_names = getattr(part.features[benchmark.identity_column], "names", None)
    return _Images(datasets.concatenate_datasets(images), labels, splits, groups or None, class_names, origin)


def _check(
    name: str,
    benchmark: Benchmark,
    choices: Choices,
    identities: list[str],
    calibrates: np.ndarray,
    *,
    is_archive: bool,
) -> None:
    pools = [
        {identity for identity, side in zip(identities, calibrates, strict=True) if side == each}
        for each in (True, False)
    ]
    if shared := pools[0] & pools[1]:
        raise ValueError(f"The pools of {name} share {counted(len(shared), 'identity')}, such as {min(shared)}.")
    expected = {"rows": benchmark.rows, "identities": benchmark.identities, "calibration rows": benchmark.pool_rows}
    if choices.paper_identities:
        expected["identities"] = catalogue.INSHOP_PAPER_IDENTITIES
    if name == "inshop" and is_archive:  # it has a few more images than the mirror
        train_rows = catalogue.INSHOP_OFFICIAL_TRAIN_ROWS if choices.protocol == "official" else None
        expected = {"rows": catalogue.INSHOP_ARCHIVE_ROWS, "calibration rows": train_rows}
    found = {"rows": len(identities), "identities": len(pools[0] | pools[1]), "calibration rows": int(calibrates.sum())}
    differences = [
        f"{found[key]:,} {key}, not {count:,}" for key, count in expected.items() if count not in (None, found[key])
    ]
    if differences:
        message = f"This copy of {name} has {'; '.join(differences)}."
        if choices.check_counts:
            raise ValueError(f"{message} Fetch it again, or set `check_counts=False` to use it as it is.")
        warn(message, InputWarning)

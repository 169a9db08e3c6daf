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
from cove_lightning.core.warning_classes import InputWarning, warn
from cove_lightning.data import hub_datasets, schema
from cove_lightning.data.benchmarks import archives, catalogue
from cove_lightning.data.benchmarks.catalogue import BENCHMARKS, Benchmark
from cove_lightning.data.choices import Choices
from cove_lightning.data.source import Source
from cove_lightning.data.tables import parquet
from cove_lightning.hub.remote import outage_behind

POOLS = ("calibration", "test")


@dataclass(frozen=True)
class _Images:
    images: datasets.Dataset
    labels: list[str]
    splits: list[str]
    groups: list[str] | None
    origin: dict[str, Any]


def load_benchmark(
    name: str,
    *,
    archive: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    paper_identities: bool = False,
    check_counts: bool = True,
) -> datasets.DatasetDict:
    """The identity-disjoint pools `calibration` and `test`, with `image`, `identity`, and `group` where there is one.

    Each pool's `info.license` states the terms.

    Args:
        name: `cub`, `cars`, `sop`, `inshop`, `landmarks` or `imagenet`.
        archive: A folder with the official archive unpacked, or with a copy of the Hub repository.
        revision: Another revision of the mirror than the pinned one.
        paper_identities: For `inshop`, tell a product apart by category too, as the paper does.
        check_counts: Refuse data whose counts are not the known ones. Otherwise only warn.

    Returns:
        A `datasets.DatasetDict` of the two pools, with a row for each image.

    Raises:
        ValueError: If the data cannot be fetched or read, or its counts are not the known ones.
    """
    choices = Choices(
        archive=None if archive is None else os.fspath(archive),
        data_revision=revision,
        paper_identities=paper_identities,
        check_counts=check_counts,
    )
    dataset, calibrates, _ = _load(name, choices)
    return datasets.DatasetDict(
        {
            pool: dataset.select(np.flatnonzero(rows))
            for pool, rows in zip(POOLS, (calibrates, ~calibrates), strict=True)
        }
    )


def read_benchmark(name: str, choices: Choices) -> Source:
    """The chosen pool or both, with a `pool` column."""
    pools = list(POOLS) if choices.pool is None else [options.check_choice("pool", choices.pool, POOLS)]
    dataset, calibrates, origin = _load(name, choices)
    names = np.where(calibrates, *POOLS)
    dataset = schema.with_sample_ids(dataset.add_column("pool", names.tolist()))
    description = {"kind": "benchmark", **origin, "pools": pools, "terms": BENCHMARKS[name].terms}
    if choices.paper_identities:
        description["paper_identities"] = True
    return Source(dataset.select(np.flatnonzero(np.isin(names, pools))), description)


def _load(name: str, choices: Choices) -> tuple[datasets.Dataset, np.ndarray, dict[str, Any]]:
    benchmark = BENCHMARKS[options.check_choice("The benchmark", name, BENCHMARKS)]
    if choices.paper_identities and name != "inshop":
        raise ValueError(f"paper_identities is for inshop. The paper's identities for {name} are the usual ones.")
    rows = _images(name, benchmark, choices)
    identities = [benchmark.identify(label, choices.paper_identities) for label in rows.labels]
    calibrates = np.array(benchmark.calibrates(identities, rows.splits))
    _check(name, benchmark, choices, identities, calibrates, official="archive" in rows.origin)

    dataset = rows.images.add_column("identity", identities)
    if rows.groups is not None:
        # Some In-shop products are filed under two categories, and an identity has one group.
        first = dict(sorted(zip(identities, rows.groups, strict=True), reverse=True))
        dataset = dataset.add_column("group", [first[identity] for identity in identities])
    dataset.info.license = benchmark.terms
    return dataset, calibrates, rows.origin


def _images(name: str, benchmark: Benchmark, choices: Choices) -> _Images:
    if choices.archive is None:
        with hub_datasets.explained(benchmark.repository):
            folder = _snapshot(benchmark, choices.data_revision or benchmark.revision)
        return _mirror(benchmark, folder, {"repository": benchmark.repository, "revision": folder.name})
    root = Path(choices.archive).expanduser().resolve()
    if not root.is_dir():
        raise ValueError(
            f"`archive` must be a folder, and {root} is {'a file: unpack it' if root.exists() else 'missing'}."
        )
    if choices.data_revision is not None:
        warn("A revision has no effect on a local `archive`. Leave it out.")
    if any(root.glob("data/*.parquet")):
        return _mirror(benchmark, root, {"copy_of": benchmark.repository})
    entries = archives.read_archive(name, root)
    paths, labels, splits, groups = (list(field) for field in zip(*entries, strict=True))
    images = schema.make_dataset("image", schema.from_files("image", paths), labels).select_columns("image")
    return _Images(images, labels, splits, groups if benchmark.group_column else None, {"archive": "official"})


def _snapshot(benchmark: Benchmark, revision: str | None) -> Path:
    """The folder of the mirror's files, fetched or, during an outage, from the cache."""
    download = partial(
        HfApi().snapshot_download,
        benchmark.repository,
        repo_type="dataset",
        revision=revision,
        allow_patterns=[f"data/{split}-*.parquet" for split in benchmark.splits],
    )
    try:
        return Path(str(download()))
    except Exception as error:  # the client turns to its cache by itself, but not when it is sent a web page
        if outage_behind(error):
            with suppress(LocalEntryNotFoundError):
                return Path(str(download(local_files_only=True)))
        raise


def _mirror(benchmark: Benchmark, folder: Path, origin: dict[str, Any]) -> _Images:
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
        part = hub_datasets.from_parquet(shards)
        images.append(part.select_columns("image").cast_column("image", datasets.Image()))
        labels += schema.column(part, benchmark.identity_column)
        splits += [split] * len(part)
        groups += hub_datasets.named_labels(part, benchmark.group_column) if benchmark.group_column else []
    return _Images(datasets.concatenate_datasets(images), labels, splits, groups or None, origin)


def _check(
    name: str, benchmark: Benchmark, choices: Choices, identities: list[str], calibrates: np.ndarray, *, official: bool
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
    if name == "inshop" and official:  # it has a few more images than the mirror
        expected = {"rows": catalogue.INSHOP_ARCHIVE_ROWS}
    found = {"rows": len(identities), "identities": len(pools[0] | pools[1]), "calibration rows": int(calibrates.sum())}
    differences = [
        f"{found[key]:,} {key}, not {count:,}" for key, count in expected.items() if count not in (None, found[key])
    ]
    if differences:
        message = f"This copy of {name} has {'; '.join(differences)}."
        if choices.check_counts:
            raise ValueError(f"{message} Fetch it again, or set `check_counts=False` to use it as it is.")
        warn(message, InputWarning)

"""A Hub data set from the cache of `datasets`, for when the Hub cannot be reached.

`datasets` files a split under a hash of its list of files, and without the Hub that list is not known. For the splits
whose files are read here, that list is noted beside them.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import datasets
from datasets.naming import camelcase_to_snakecase, filenames_for_dataset_split
from huggingface_hub import constants

from cove_lightning.core.warning_classes import warn
from cove_lightning.data import hub_files
from cove_lightning.data.choices import Choices
from cove_lightning.storage import files


class NotFetchedError(ValueError):
    """Neither the Hub nor the cache gave a data set."""


@dataclass(frozen=True)
class _Copy:
    commit: str
    config: str
    split: str
    rows: int
    files: list[str]
    snapshot: str | None = None  # the folder of `files`, if those are the repository's own and not Arrow files


def note_commit(repository: str, revision: str | None, commit: str) -> None:
    """Record which commit a branch or tag stands for, where the Hub's client keeps that."""
    if revision != commit:
        with suppress(OSError):  # the cache may be read-only
            (ref := _ref(repository, revision)).parent.mkdir(parents=True, exist_ok=True)
            if not ref.is_file() or ref.read_text() != commit:
                ref.write_text(commit)


def note_split(repository: str, config: str, split: str, rows: int, snapshot: Path, names: list[str]) -> None:
    """Record which of the files in a commit's folder make up a split."""
    copy = _Copy(snapshot.name, config, split, rows, names, str(snapshot))
    key = sha256(repr((copy.commit, config, split)).encode()).hexdigest()[:24]
    with suppress(OSError):  # the cache may be read-only
        files.write_files(_root(repository), {f"cove-{key}.json": json.dumps(vars(copy)).encode()})


def read_cached(repository: str, choices: Choices, outage: str) -> tuple[datasets.Dataset, str, str]:
    """The chosen split, its commit and its name. `outage` is a clause that says why it was not fetched."""
    copies = _copies(repository)
    try:
        commit = _ref(repository, choices.data_revision).read_text().strip()
    except OSError:
        commit = choices.data_revision or (copies[-1].commit if copies else "")
    fitting = [
        copy
        for copy in copies
        if copy.commit == commit
        and choices.data_config in (None, copy.config)
        and choices.data_split in (None, copy.split)
    ]
    if choices.data_config is None:
        fitting = [copy for copy in fitting if copy.config == "default"] or fitting
    if len({(copy.config, copy.split) for copy in fitting}) != 1:
        held = sorted({f"the split {copy.split} of {copy.config} at {copy.commit}" for copy in copies})
        raise NotFetchedError(
            f"{repository} is not a file or folder, and {outage}. "
            + (
                f"The cache holds {'; '.join(held)}. Choose one with `data_split`, `data_config` and `data_revision`."
                if held
                else "No such data set is in the cache. Try again later, with a connection and without HF_HUB_OFFLINE."
            )
        )
    copy = max(fitting, key=lambda each: each.rows)  # another program may have cached only some of the split's files
    if copy.snapshot is None:
        dataset = _from_arrow(repository, copy)
    elif all(Path(copy.snapshot, name).is_file() for name in copy.files):
        dataset = hub_files.read_files(repository, Path(copy.snapshot), copy.files, choices)
    else:
        raise ValueError(f"Some cached files of {repository} are gone, and {outage}. Run again with a connection.")
    warn(
        f"Since {outage}, {repository} is read from the cache: {copy.rows:,} rows of the split "
        f"{copy.split} of {copy.config}, at {copy.commit}."
    )
    return dataset, copy.commit, copy.split


def _from_arrow(repository: str, copy: _Copy) -> datasets.Dataset:
    try:
        dataset = datasets.concatenate_datasets([datasets.Dataset.from_file(file) for file in copy.files])
        if len(dataset) != copy.rows:
            raise ValueError(f"{len(dataset):,} rows of {copy.rows:,}")
    except (OSError, ValueError) as error:
        raise ValueError(
            f"The cached copy of {repository} is damaged ({error}). Delete {Path(copy.files[0]).parent}, and run again "
            "with a connection."
        ) from None
    return dataset


def _root(repository: str) -> Path:
    owner, name = repository.split("/")
    return Path(datasets.config.HF_DATASETS_CACHE).expanduser() / f"{owner}___{camelcase_to_snakecase(name)}"


def _ref(repository: str, revision: str | None) -> Path:
    return Path(constants.HF_HUB_CACHE, "--".join(["datasets", *repository.split("/")]), "refs", revision or "main")


def _copies(repository: str) -> list[_Copy]:
    """Every cached split, the latest last."""
    root, copies = _root(repository), []
    records = [*root.glob("*/*/*/dataset_info.json"), *root.glob("cove-*.json")]
    for record in sorted(records, key=lambda path: path.stat().st_mtime):
        folder = record.parent
        if folder == root:
            copies.append(_Copy(**json.loads(record.read_bytes())))
            continue
        if folder.suffix == ".incomplete":
            continue
        info = datasets.DatasetInfo.from_directory(str(folder))
        if info.builder_name in hub_files.TABLE_BUILDERS:  # its labels may have been taken for numbers
            continue
        for split, about in (info.splits or {}).items():
            shards = filenames_for_dataset_split(str(folder), info.dataset_name, split, "arrow", about.shard_lengths)
            copies.append(_Copy(folder.name, info.config_name, str(split), about.num_examples, shards))
    return copies

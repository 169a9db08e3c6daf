"""The tables and the folders of images or clips of a Hub data set, which `datasets` would misread.

It guesses the types of a table's columns, so that 007 becomes 7. It also guesses splits from any word in a path, so
that beside a folder `val_kilmer` all other folders vanish.
"""

import json
import shutil
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

import datasets
import fsspec
import pyarrow
from datasets.data_files import SPLIT_KEYWORDS

from cove_lightning.data import schema
from cove_lightning.data.choices import Choices
from cove_lightning.data.schema import modality_of_file
from cove_lightning.data.tables import table_files

# What `datasets` calls its readers of these.
TABLE_BUILDERS = ("csv", "json")
FOLDER_BUILDERS = {"imagefolder": "image", "audiofolder": "audio"}
_SPLIT_OF_FOLDER = {word: str(split) for split, words in SPLIT_KEYWORDS.items() for word in words}
_LISTINGS = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")


def are_unpacked(names: Sequence[str]) -> bool:
    """Whether all the files are images, clips or their listings, and so need no help from `datasets`."""
    return all(_is_media(name) or PurePosixPath(name).name in _LISTINGS for name in names)


def _is_media(name: str) -> bool:
    return modality_of_file(name) in FOLDER_BUILDERS.values()


def folder_splits(names: Sequence[str], modality: str, guessed: dict[str, list[str]]) -> dict[str, list[str]]:
    """The files of each split of a repository that declares none. No image or clip in a folder is left out."""
    paths = [path for path in map(PurePosixPath, names) if not any(part.startswith((".", "__")) for part in path.parts)]
    listings = [path for path in paths if path.name in _LISTINGS]
    samples = [path for path in paths if modality_of_file(path.name) == modality]
    # A picture beside the README has no label, unless a listing gives it one.
    samples = samples if listings else [path for path in samples if path.parent.name]
    samples += [path for path in paths if path.suffix == ".zip"]
    splits: dict[str, list[str]] = defaultdict(list)
    for path in samples + listings:
        # The innermost folder of a sample is its label, whatever it is called.
        folders = path.parts[: -2 if _is_media(path.name) and not listings else -1]
        split = next((_SPLIT_OF_FOLDER[each] for each in folders if each in _SPLIT_OF_FOLDER), "other")
        splits[split].append(str(path))
    if set(splits) - {"other"}:
        # A listing that several splits share belongs to each.
        shared = splits.pop("other") if set(splits.get("other", ".")) <= set(map(str, listings)) else []
        return {split: files + shared for split, files in splits.items()}
    # Names such as test.zip or test_images/ann mark splits too, if each file is in just one.
    in_guessed = sorted(name for files in guessed.values() for name in files if PurePosixPath(name) not in listings)
    return guessed if in_guessed == sorted(map(str, samples)) else {"train": splits["other"]}


def read_files(origin: str, root: Path, names: Sequence[str], choices: Choices) -> datasets.Dataset:
    """One split from its downloaded files, which are tables, or else images or clips and any listings of them."""
    if any(map(_is_media, names)):
        if listings := [name for name in names if not _is_media(name)]:
            return datasets.concatenate_datasets(
                [_from_listing(origin, root, each, names, choices) for each in listings]
            )
        return _from_folders(origin, root, names, choices)
    with TemporaryDirectory(prefix="cove-") as scratch:
        places = [Path(scratch, str(number)) for number in range(len(names))]
        paths = [path for name, place in zip(names, places, strict=True) for path in _plain(root / name, place)]
        if not paths:
            raise ValueError(f"The file {names[0]} of {origin} holds no table. Choose another `data_split`.")
        return _from_tables(paths, choices)


def _from_listing(origin: str, root: Path, listing: str, names: Sequence[str], choices: Choices) -> datasets.Dataset:
    """The rows of a listing, with the files of its column `file_name` or `<column>_file_name` in their place."""
    dataset, known = _from_tables([root / listing], choices), set(names)
    modality = str(modality_of_file(next(filter(_is_media, names))))
    for column in [name for name in dataset.column_names if name.endswith("file_name")]:
        cells = dataset.select_columns(column)[:][column]
        listed = [str(PurePosixPath(listing).parent / table_files.tidy_path(cell)) for cell in cells]
        if absent := [name for name in listed if name not in known]:
            raise ValueError(
                f"{listing} of {origin} lists files that are not in this split: {len(absent):,}, such as {absent[0]}. "
                "Download the data set, and read a table of the rows that you want."
            )
        own = column.removesuffix("file_name").rstrip("_") or modality
        dataset = dataset.remove_columns(column).add_column(own, [str(root / name) for name in listed])
        dataset = dataset.cast_column(own, schema.media_feature(modality, decode=True))
    return dataset


def _from_folders(origin: str, root: Path, names: Sequence[str], choices: Choices) -> datasets.Dataset:
    paths = list(map(PurePosixPath, names))
    folder_of: dict[str, PurePosixPath] = {}
    for path in paths:
        if (other := folder_of.setdefault(path.parent.name, path.parent)) != path.parent:
            raise ValueError(
                f"The innermost folders of {origin} are its labels, and {other} and {path.parent} would share one. "
                f"Read its download, {root}, as a folder, with the `identity_depth` that fits."
            )
    modality = str(modality_of_file(names[0]))
    files = schema.from_files(modality, [root / name for name in names])
    dataset = schema.make_dataset(modality, files, [path.parent.name for path in paths])
    # `datasets` and the Hub's pages call the column so.
    return dataset.rename_column("identity", "label") if choices.column_of("identity") else dataset


def _plain(path: Path, scratch: Path) -> list[Path]:
    """A file as tables that can be read from disk: unpacked, and with a JSON document as JSON Lines."""
    suffix = path.suffix.lower()
    if suffix in table_files.SUFFIXES:
        return [path]
    scratch.mkdir(parents=True)
    if suffix == ".json":
        content = path.read_bytes()
        with suppress(ValueError):  # JSON Lines often have this suffix too
            content = "\n".join(map(json.dumps, _records(json.loads(content)))).encode()
        (lines := scratch / f"{path.stem}.jsonl").write_bytes(content)
        return [lines]
    if suffix == ".zip":
        shutil.unpack_archive(path, scratch)
    else:
        with fsspec.open(str(path), compression="infer") as packed, (scratch / path.stem).open("wb") as target:
            shutil.copyfileobj(packed, target)
    found = [each for each in sorted(scratch.rglob("[!.]*")) if each.suffix.lower() in _TABLES]
    return [table for each in found for table in _plain(each, each.with_name(f"{each.name}-lines"))]


def _records(document: Any) -> list[Any]:
    """The rows of a JSON document: a list of objects, the one such list in an object, or the object itself."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    lists = [each for each in document.values() if isinstance(each, list) and each and isinstance(each[0], dict)]
    return lists[0] if len(lists) == 1 else [document]


def _from_tables(paths: Sequence[Path], choices: Choices) -> datasets.Dataset:
    """Every cell that is a text or an integer becomes a text, as it does in a table on disk."""
    parts = []
    for path in paths:
        needed = [table_files.identity_column(path, choices) or choices.identity_column]
        table = table_files.read_table(path, needed, "`identity_column`", choices.encoding)
        labels, columns = table.label_keys(choices).values(), {}
        for key, cells in table.columns.items():
            if key in labels or all(isinstance(cell, str | int | None) for cell in cells):
                cells = table.texts(key, required=False)
            with suppress(pyarrow.ArrowException):  # a column of mixed kinds holds nothing to embed
                columns[key] = pyarrow.array(cells)
        parts.append(pyarrow.table(columns))
    return datasets.Dataset(pyarrow.concat_tables(parts, promote_options="permissive"))

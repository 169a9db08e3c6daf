"""Embeddings that a file holds in one piece: npz, npy, safetensors, Parquet and Kaldi's, or the hub model."""

import json
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors

from cove_lightning.core.labels import as_labels
from cove_lightning.core.rows import HEADERS
from cove_lightning.core.scoring import exact
from cove_lightning.data.choices import Choices, Naming
from cove_lightning.data.embeddings import kaldi
from cove_lightning.data.source import Source, with_copies_counted_once
from cove_lightning.data.synthetic import hub_model
from cove_lightning.data.tables import label_columns, parquet, table_files, text_tables, vectors
from cove_lightning.data.tables.headers import column_key
from cove_lightning.storage.npz import COUNTED_IDS, DOUBTS, ENCODER

HUB_MODEL = "hub-model"
_LABELLED_APART = {".npy": "npy", ".ark": "Kaldi", ".scp": "Kaldi"}
SUFFIXES = (".npz", ".safetensors", *_LABELLED_APART)


def holds_arrays(path: Path, choices: Choices) -> bool:
    """Whether a file has its embeddings in one piece, and not as text."""
    if path.suffix.lower() == ".parquet" and path.is_file() and not (choices.input_column or choices.references):
        return any(name.lower() in vectors.COLUMNS for name in parquet.read_schema(path).names)
    return path.suffix.lower() in SUFFIXES and path.exists()


def kind_of(path: Path) -> str:
    """What a file of embeddings is read as, which decides the options that apply."""
    return _LABELLED_APART.get(path.suffix.lower(), "embeddings")


def read_arrays(name: str, choices: Choices, naming: Naming) -> Source:
    """The embeddings in a file, with the labels and the encoder that it records."""
    path, labelled = Path(name).expanduser(), naming is Naming.IDENTITIES
    if name == HUB_MODEL:
        arrays: dict[str, Any] = dict(zip(("embeddings", "identities"), hub_model(), strict=True))
    elif path.is_file() and not path.stat().st_size:
        raise ValueError(f"{name} is empty: it has 0 bytes. Save or copy it again.")
    elif path.suffix.lower() in _LABELLED_APART:
        arrays = read_with_labels(path, choices, labelled=labelled)
    else:
        arrays = _arrays(path, choices, labelled)
    if 0 in (shape := tuple(getattr(arrays["embeddings"], "shape", ()))):
        raise ValueError(f"{name} is empty: its embeddings have the shape {shape}. Save it again with some rows.")
    count = len(exact.as_matrix(arrays["embeddings"]))
    source = Source(description={"kind": "embeddings"}, embeddings=arrays["embeddings"], encoder=arrays.get(ENCODER))
    if path.suffix.lower() == ".parquet" and not labelled:
        keep = table_files.columns_to_keep(choices, naming)
        table = table_files.read_table(path, (), "`input_column`", choices.encoding, keep=keep, without=vectors.COLUMNS)
        return table_files.described(source, table, choices, naming)
    labels = {
        role: as_labels(arrays[role], role, count, allow_missing=role == "identities" or not labelled)
        for role in HEADERS
        if role in arrays
    }
    ids = labels.get("sample_ids", ())
    doubts = [each.split() for each in as_labels(arrays[DOUBTS], DOUBTS, count)] if DOUBTS in arrays else ()
    source = replace(source, labels=labels, ids=ids, names=ids or [f"row {row}" for row in range(count)], doubts=doubts)
    if COUNTED_IDS in arrays and ids and "identities" in labels and naming is not Naming.PROBES:
        return with_copies_counted_once(replace(source, name=name), as_labels(arrays[COUNTED_IDS], COUNTED_IDS, count))
    return source


def _arrays(path: Path, choices: Choices, labelled: bool) -> dict[str, Any]:
    def chosen(present: Sequence[str]) -> dict[str, str]:
        if not present:
            raise ValueError("it is empty, with no arrays at all. Save embeddings and identities in it")
        found = label_columns.find(present, choices)
        if path.suffix.lower() != ".parquet":  # unlike a table, these files hold little but embeddings and labels
            singular = {column_key(name): name for name in present if not choices.column_of(column_key(name))}
            found = singular | found
        names = {role: found[header] for role, header in HEADERS.items() if header in found}
        if matrices := [name for name in present if name.lower() in vectors.COLUMNS]:
            names["embeddings"] = matrices[-1]
        named = {role: name for role, header in HEADERS.items() if (name := choices.column_of(header))}
        for role in ("embeddings", *["identities"] * labelled, *named):
            if role not in names:
                raise ValueError(f"it has no {named.get(role, role)}, only {', '.join(present)}")
        if labelled:
            label_columns.warn_of_unused(path, present, names.values(), choices)
        return names

    if path.suffix.lower() == ".parquet":
        with parquet.opened(path) as file, _named_in_errors(path):
            names = chosen(file.schema_arrow.names)
            return _parquet_columns(file.read(list(dict.fromkeys(names.values()))), names)
    with _named_in_errors(path):
        if path.suffix.lower() == ".npz":
            if not zipfile.is_zipfile(path):
                raise ValueError("it is cut short, or is not an npz file")
            with np.load(path, allow_pickle=False) as stored:
                names = chosen(stored.files)
                with _advising_strings():
                    arrays = {role: stored[name] for role, name in names.items()}
                arrays |= {name: stored[name] for name in (COUNTED_IDS, DOUBTS, ENCODER) if name in stored}
            if ENCODER in arrays:
                arrays[ENCODER] = msgspec.json.decode(str(arrays[ENCODER]), type=dict)
            return arrays
        # The format has no text tensors, so labels may be JSON lists in its metadata.
        with safetensors.safe_open(path, "pt") as stored:
            texts = stored.metadata() or {}
            names = chosen([*stored.keys(), *texts])
            return {
                role: json.loads(texts[name]) if name in texts else stored.get_tensor(name)
                for role, name in names.items()
            }


@contextmanager
def _named_in_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        ValueError,
        EOFError,
        msgspec.DecodeError,
        zlib.error,
        zipfile.BadZipFile,
        safetensors.SafetensorError,
    ) as error:
        raise ValueError(f"Cannot read {path}: {str(error).rstrip('.')}.") from None


def _parquet_columns(table: Any, names: dict[str, str]) -> dict[str, Any]:
    import pyarrow.compute

    if not len(table):
        raise ValueError("it is empty, with no rows")
    column = table[names.pop("embeddings")]
    listed = hasattr(column.type, "value_type") and not column.null_count
    if not listed or len(pyarrow.compute.list_value_length(column).unique()) != 1:
        raise ValueError("each row's embedding must be a list of numbers, all of one length")
    matrix = pyarrow.compute.list_flatten(column).to_numpy().reshape(len(column), -1)
    return {"embeddings": matrix} | {role: table[name].to_pylist() for role, name in names.items()}


def read_with_labels(path: Path, choices: Choices, *, labelled: bool) -> dict[str, Any]:
    """`embeddings`, and the labels that are known. Identities must be, if `labelled`."""
    labels = None if choices.labels is None else Path(choices.labels).expanduser()
    if labels is not None and (labels.is_dir() or not labels.exists()):
        raise ValueError(f"`labels` is {choices.labels}, but must be a file that exists.")
    is_array, beside = path.suffix.lower() == ".npy", path.with_name(kaldi.SPEAKERS)
    labels = labels or (beside if not is_array and beside.is_file() else None)
    if labels is None and labelled:
        raise ValueError(
            f"{path} has no identities. Give {'a label for each row' if is_array else 'its utt2spk'} as `labels`. "
            "If it is a calibration pool or a cohort, first make it an npz file with its labels, by cove embed."
        )
    if is_array:
        embeddings = _array(path)
        return {"embeddings": embeddings} | (_row_labels(labels, len(embeddings), choices) if labels else {})
    keys, embeddings = kaldi.read_vectors(path, choices.encoding)
    speakers = {"identities": kaldi.read_speakers(labels, keys, choices.encoding)} if labels else {}
    return {"embeddings": embeddings, "sample_ids": keys, **speakers}


def _array(path: Path) -> np.ndarray:
    with _named_in_errors(path), _advising_strings(), path.open("rb") as stream:
        return np.atleast_1d(np.lib.format.read_array(stream, allow_pickle=False))


@contextmanager
def _advising_strings() -> Iterator[None]:
    """NumPy raises a plain ValueError both for damage and for an array that it would have to unpickle."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{error}. If it holds Python objects, save them with `.astype(str)`") from None


def _row_labels(path: Path, count: int, choices: Choices) -> dict[str, Any]:
    suffix, hint = path.suffix.lower(), ""
    named = any(map(choices.column_of, choices.label_columns))
    column = table_files.identity_column(path, choices)
    if suffix == ".npy":
        labels: dict[str, Any] = {"identities": _array(path)}
    elif named or column or (suffix in table_files.SUFFIXES and suffix != ".txt"):
        needed, keep = [column or choices.identity_column], choices.label_column_names
        table = table_files.read_table(path, needed, "`identity_column`", choices.encoding, keep=keep)
        table.warn_of_unused(choices)
        labels = table.labels(choices)
    else:
        labels = {"identities": _lines(path, choices.encoding)}
        hint = " If it has a header, name its column as `identity_column`."
    if (length := len(labels["identities"])) != count:
        raise ValueError(f"Found {count:,} embeddings, but {path} has {length:,} labels. Give one for each row.{hint}")
    return labels


def _lines(path: Path, encoding: str) -> list[str]:
    lines = text.split("\n") if (text := "\n".join(text_tables.plain_lines(path, encoding)).strip()) else []
    # Whole lines of "utterance speaker" would all differ, and pass for as many identities.
    last = [line.replace(",", " ").replace(";", " ").split()[1:][-1:] for line in lines]
    if lines and all(last) and len(set(lines)) == len(lines) >= 2 * len({word for (word,) in last}):
        raise ValueError(
            f"The lines of {path}, such as {lines[0]!r:.60}, seem to have several columns. Keep only the labels, or "
            "save it as a CSV file with the header identity."
        )
    return lines

"""Embeddings that are already computed: npz, npy, safetensors, Kaldi's files, tables, or the hub model."""

import json
import os
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import file_digest
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors

from cove_lightning.core import exact, hashing
from cove_lightning.core.labels import absent_labels, as_labels, ignored_labels, kept_rows
from cove_lightning.core.rows import HEADERS, Rows
from cove_lightning.data import splitting
from cove_lightning.data.choices import Choices
from cove_lightning.data.saved import Saved, select_rows
from cove_lightning.data.synthetic import hub_model

HUB_MODEL = "hub-model"
_VECTORS = ("embeddings", "embedding")
# As `metrics.saved_rows` writes them.
_ENCODER, _FLAGS = "cove_encoder", "cove_flags"
_LABELLED_APART = {".npy": "npy", ".ark": "Kaldi", ".scp": "Kaldi"}


@dataclass(frozen=True)
class Embedded:
    """Rows, with the descriptions that reports record and, for a benchmark, each row's pool.

    Attributes:
        flags: For each row, the signs that its embedding may not stand for its input, where those are known.
        unrounded: The embeddings as the encoder gave them, where they were asked for.
    """

    rows: Rows
    data: dict[str, Any]
    encoder: dict[str, Any] | None = None
    pools: list[str] | None = None
    warnings: Sequence[str] = ()
    flags: Sequence[Sequence[str]] = ()
    unrounded: Any = None


def load_embeddings(source: str | os.PathLike[str], **choices: Any) -> Saved:
    """Read saved embeddings as the commands do.

    Args:
        source: An npz, safetensors, npy, ark or scp file, or a table with an embedding in each row.
        choices: `labels`, `identity_column`, `ignore_identities` and the others of docs/data.md.

    Returns:
        A dictionary for `evaluate(**saved)`, with `embeddings`, `identities`, and those of `sample_ids`, `groups`,
        `sides` and `sessions` that are known. Its attribute `encoder` is the file's record of its encoder, or None.
    """
    name, chosen = os.fspath(source), Choices(**choices)
    if Path(name).expanduser().is_dir():
        raise ValueError(f"{name} is a folder, not a file of embeddings. Read samples with `load_data()`.")
    chosen.require_applicable(name, kind_of(Path(name)))
    return read_saved(name, chosen)


def holds_embeddings(source: str, choices: Choices) -> bool:
    """Whether a source needs no encoder."""
    path = Path(source).expanduser()
    if source == HUB_MODEL or holds_arrays(path, choices):
        return True
    from cove_lightning.data import vectors

    return vectors.holds_vectors(path, choices)


def holds_arrays(path: Path, choices: Choices) -> bool:
    """Whether a file has its embeddings in one piece, and not as text."""
    if path.suffix.lower() == ".parquet" and path.is_file() and not (choices.input_column or choices.references):
        from cove_lightning.data import parquet

        return any(name.lower() in _VECTORS for name in parquet.read_schema(path).names)
    return path.suffix.lower() in (".npz", ".safetensors", *_LABELLED_APART)


def kind_of(path: Path) -> str:
    """What a file of embeddings is read as, which decides the options that apply."""
    return _LABELLED_APART.get(path.suffix.lower(), "embeddings")


def read_embeddings(source: str, choices: Choices) -> Embedded:
    """The rows of `read_saved`, with their description."""
    description: dict[str, Any] = {"name": source, "local": source != HUB_MODEL, "kind": "embeddings"}
    saved = read_saved(source, choices)
    if source != HUB_MODEL:
        with Path(source).expanduser().open("rb") as stream:
            description["sha256"] = file_digest(stream, "sha256").hexdigest()
    description |= {"ignored": saved._ignored} if saved._ignored else {}
    return Embedded(Rows.among(saved), description | choices.limits, saved.encoder, flags=saved._flags)


def read_saved(source: str, choices: Choices, *, labelled: bool = True) -> Saved:
    """The array `embeddings`, and the labels that are there. Identities must be, if `labelled`."""
    path = Path(source).expanduser()
    if source == HUB_MODEL:
        arrays: dict[str, Any] = dict(zip(("embeddings", "identities"), hub_model(), strict=True))
    elif not path.exists():
        raise FileNotFoundError(f"There is no file {source}.")
    elif path.is_file() and not path.stat().st_size:
        raise ValueError(f"{source} is empty: it has 0 bytes. Save or copy it again.")
    elif path.suffix.lower() in _LABELLED_APART:
        from cove_lightning.data import label_files

        arrays = label_files.read_arrays(path, choices, labelled=labelled)
    elif holds_arrays(path, choices):
        arrays = _arrays(path, choices, labelled)
    else:
        from cove_lightning.data import vectors

        arrays = vectors.read_vectors(path, choices)
    if 0 in (shape := tuple(getattr(arrays["embeddings"], "shape", ()))):
        raise ValueError(f"{source} is empty: its embeddings have the shape {shape}. Save it again with some rows.")
    count = len(exact.as_matrix(arrays["embeddings"]))
    saved = Saved(embeddings=arrays["embeddings"])
    for name in filter(arrays.__contains__, HEADERS):
        saved[name] = as_labels(arrays[name], name, count, allow_missing=name == "identities" or not labelled)
    if _FLAGS in arrays:
        saved._flags = [each.split() for each in as_labels(arrays[_FLAGS], _FLAGS, count)]
    saved.encoder = arrays.get(_ENCODER)
    return _chosen_rows(saved, choices) if "identities" in saved else saved


def _chosen_rows(saved: Saved, choices: Choices) -> Saved:
    if ignored := ignored_labels(choices.ignore_identities):
        for warning in absent_labels(ignored, saved["identities"]):
            warnings.warn(warning, stacklevel=4)
        rows = kept_rows(saved["identities"], ignored)
        saved._ignored = len(saved["identities"]) - len(rows)
        saved = select_rows(saved, rows)
    if choices.limits:
        found = Rows.among(saved)
        keys = hashing.text_keys(found.sample_ids) if found.sample_ids else hashing.row_keys(found.vectors.numpy())
        limits = choices.max_identities, choices.max_per_identity
        saved = select_rows(saved, splitting.limited_rows(found.identities, keys, *limits, choices.seed, found.sides))
    return saved


def _arrays(path: Path, choices: Choices, labelled: bool) -> dict[str, Any]:
    def chosen(present: Sequence[str]) -> dict[str, str]:
        if not present:
            raise ValueError("it is empty, with no arrays at all. Save embeddings and identities in it")
        named = {role: (name.lower(),) for role, header in HEADERS.items() if (name := choices.column_of(header))}
        # A Parquet file is a table, whose sides and sessions are read only when they are named.
        plurals = {} if path.suffix.lower() == ".parquet" else {role: (role,) for role in HEADERS}
        usual = {role: (role, header) for role, header in HEADERS.items() if header in choices.label_columns}
        wanted = {"embeddings": _VECTORS} | plurals | usual | named
        names = {role: name for role, aliases in wanted.items() for name in present if name.lower() in aliases}
        for role in ("embeddings", *["identities"] * labelled, *named):
            if role not in names:
                raise ValueError(f"it has no {wanted[role][0]}, only {', '.join(present)}")
        return names

    if path.suffix.lower() == ".parquet":
        from cove_lightning.data import parquet

        with parquet.opened(path) as file, _named_in_errors(path):
            names = chosen(file.schema_arrow.names)
            return _parquet_columns(file.read(list(dict.fromkeys(names.values()))), names)
    with _named_in_errors(path):
        if path.suffix.lower() == ".npz":
            if not zipfile.is_zipfile(path):
                raise ValueError("it is cut short, or is not an npz file")
            with np.load(path, allow_pickle=False) as stored:
                arrays = {role: stored[name] for role, name in chosen(stored.files).items()}
                arrays |= {name: stored[name] for name in (_FLAGS, _ENCODER) if name in stored}
            if _ENCODER in arrays:
                arrays[_ENCODER] = msgspec.json.decode(str(arrays[_ENCODER]), type=dict)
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
        hint = " Save labels as strings, with `.astype(str)`." if "Object arrays" in str(error) else ""
        raise ValueError(f"Cannot read {path}: {str(error).rstrip('.')}.{hint}") from None


def _parquet_columns(table: Any, names: dict[str, str]) -> dict[str, Any]:
    import pyarrow.compute

    if not len(table):
        raise ValueError("it is empty, with no rows")
    vectors = table[names.pop("embeddings")]
    listed = hasattr(vectors.type, "value_type") and not vectors.null_count
    if not listed or len(pyarrow.compute.list_value_length(vectors).unique()) != 1:
        raise ValueError("each row's embedding must be a list of numbers, all of one length")
    matrix = pyarrow.compute.list_flatten(vectors).to_numpy().reshape(len(vectors), -1)
    return {"embeddings": matrix} | {role: table[name].to_pylist() for role, name in names.items()}

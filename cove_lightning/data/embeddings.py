"""Embeddings that are already computed: npz, safetensors, Parquet, or the hub model."""

import json
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import file_digest
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from cove_lightning.core import hashing
from cove_lightning.core.labels import ignored_labels
from cove_lightning.core.rows import HEADERS, Rows
from cove_lightning.data import splitting
from cove_lightning.data.choices import Choices
from cove_lightning.data.synthetic import hub_model

HUB_MODEL = "hub-model"
_VECTORS = ("embeddings", "embedding")


@dataclass(frozen=True)
class Embedded:
    """Rows, with the descriptions that reports record and, for a benchmark, each row's pool."""

    rows: Rows
    data: dict[str, Any]
    encoder: dict[str, Any] | None = None
    pools: list[str] | None = None
    warnings: Sequence[str] = ()


def holds_embeddings(source: str, choices: Choices) -> bool:
    """Whether a source needs no encoder."""
    path = Path(source).expanduser()
    if source == HUB_MODEL or _holds_arrays(path, choices):
        return True
    from cove_lightning.data import vectors

    return vectors.holds_vectors(path, choices)


def _holds_arrays(path: Path, choices: Choices) -> bool:
    if path.suffix.lower() == ".parquet" and path.is_file() and not (choices.input_column or choices.references):
        from cove_lightning.data import parquet

        return any(name.lower() in _VECTORS for name in parquet.read_schema(path).names)
    return path.suffix.lower() in (".npz", ".safetensors")


def read_embeddings(source: str, choices: Choices) -> Embedded:
    """The arrays `embeddings` and `identities`, and the other labels that are there."""
    description: dict[str, Any] = {"name": source, "local": source != HUB_MODEL, "kind": "embeddings"}
    if source == HUB_MODEL:
        arrays: dict[str, Any] = dict(zip(("embeddings", "identities"), hub_model(), strict=True))
    else:
        from cove_lightning.data import vectors

        path = Path(source).expanduser()
        with path.open("rb") as stream:
            description["sha256"] = file_digest(stream, "sha256").hexdigest()
        arrays = _arrays(path, choices) if _holds_arrays(path, choices) else vectors.read_vectors(path, choices)
    everyone = Rows.among(arrays)
    rows = everyone.without(ignored_labels(choices.ignore_identities))
    if len(rows) < len(everyone):
        description["ignored"] = len(everyone) - len(rows)
    if choices.limits:
        keys = hashing.text_keys(rows.sample_ids) if rows.sample_ids else hashing.row_keys(rows.vectors.numpy())
        limits = choices.max_identities, choices.max_per_identity
        rows = rows[splitting.limited_rows(rows.identities, keys, *limits, choices.seed, rows.sides)]
    return Embedded(rows, description | choices.limits)


def _arrays(path: Path, choices: Choices) -> dict[str, Any]:
    def chosen(present: Sequence[str]) -> dict[str, str]:
        named = {role: (name.lower(),) for role, header in HEADERS.items() if (name := choices.column_of(header))}
        # A Parquet file is a table, whose sides and sessions are read only when they are named.
        plurals = {} if path.suffix.lower() == ".parquet" else {role: (role,) for role in HEADERS}
        usual = {role: (role, header) for role, header in HEADERS.items() if header in choices.label_columns}
        wanted = {"embeddings": _VECTORS} | plurals | usual | named
        names = {role: name for role, aliases in wanted.items() for name in present if name.lower() in aliases}
        for role in ("embeddings", "identities", *named):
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
                return {role: stored[name] for role, name in chosen(stored.files).items()}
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
    except (ValueError, EOFError, zlib.error, zipfile.BadZipFile, safetensors.SafetensorError) as error:
        hint = " Save labels as strings, with `.astype(str)`." if "Object arrays" in str(error) else ""
        raise ValueError(f"Cannot read {path}: {str(error).rstrip('.')}.{hint}") from None


def _parquet_columns(table: Any, names: dict[str, str]) -> dict[str, Any]:
    import pyarrow.compute

    vectors = table[names.pop("embeddings")]
    listed = hasattr(vectors.type, "value_type") and not vectors.null_count
    if not listed or len(pyarrow.compute.list_value_length(vectors).unique()) != 1:
        raise ValueError("each row's embedding must be a list of numbers, all of one length")
    matrix = pyarrow.compute.list_flatten(vectors).to_numpy().reshape(len(vectors), -1)
    return {"embeddings": matrix} | {role: table[name].to_pylist() for role, name in names.items()}

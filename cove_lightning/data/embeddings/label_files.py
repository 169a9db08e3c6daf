"""Embeddings whose labels are in a file of their own: an npy file's, row by row, or Kaldi's, by key."""

from pathlib import Path
from typing import Any

import numpy as np

from cove_lightning.data.choices import Choices
from cove_lightning.data.embeddings import kaldi
from cove_lightning.data.tables import table_files, text_tables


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
    try:
        with path.open("rb") as stream:
            return np.atleast_1d(np.lib.format.read_array(stream, allow_pickle=False))
    except (ValueError, EOFError) as error:
        hint = " Save labels as strings, with `.astype(str)`." if "Object arrays" in str(error) else ""
        raise ValueError(f"Cannot read {path} as an npy file: {str(error).rstrip('.')}.{hint}") from None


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

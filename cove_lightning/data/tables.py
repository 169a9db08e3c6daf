"""CSV, TSV, JSON Lines and Parquet files, as people save them, read into columns of text."""

import csv
import io
import json
import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow.parquet

from cove_lightning.data import schema

SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".parquet")
DELIMITERS = ",;\t|"
HEADER_WITHIN = 30
FILE_COLUMNS = ("path", "file", "file_name", "filename", "file_path", "filepath", "image_path", "audio_path")
_ROUNDED_NUMBER = re.compile(r"\d[.,]\d+E\+\d+")


def column_key(name: str) -> str:
    """A header, however it is cased and spaced."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def tidy_label(text: str) -> str:
    """One spelling for texts that look the same, since two would make two identities."""
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")


def tidy_path(cell: str) -> str:
    """A path from a table, which may have been written on Windows."""
    return PurePosixPath(cell.replace("\\", "/")).as_posix()


@dataclass(frozen=True)
class Table:
    """Columns by `column_key`, and where in the file each row stands."""

    path: Path
    columns: dict[str, list[Any]]
    places: list[str]

    def find(self, *names: str) -> str | None:
        """The first of these columns that the table has."""
        return next((key for key in map(column_key, names) if key in self.columns), None)

    def require(self, *names: str) -> str:
        """The same, or an error."""
        key = self.find(*names)
        if key is None:
            raise ValueError(
                f"{self.path} has no column {' or '.join(names)}. Its columns are {', '.join(self.columns)}."
            )
        return key

    def texts(self, name: str, *, required: bool = True) -> list[str]:
        """A column as trimmed text. Nothing is read as a number or as missing: "007" and "NA" stay as they are."""
        texts = []
        for value, place in zip(self.columns[self.require(name)], self.places, strict=True):
            if not isinstance(value, str | int | None):
                raise ValueError(f"{self.path}, {place}: {name} is {value!r:.40}, and must be text or a whole number.")
            text = "" if value is None else str(value).replace("\r\n", "\n").strip()
            if required and not text:
                raise ValueError(f"{self.path}, {place}: {name} is empty. Fill it in, or delete the row.")
            texts.append(text)
        return texts

    def labels(self, name: str) -> list[str]:
        """A column of identities, groups or ids."""
        labels = list(map(tidy_label, self.texts(name)))
        for label, place in zip(labels, self.places, strict=True):
            if _ROUNDED_NUMBER.fullmatch(label):
                raise ValueError(
                    f"{self.path}, {place}: {name} is {label}, a long number that a spreadsheet has rounded, so "
                    "different ones may have merged. Export the column as text."
                )
        return labels

    def inputs(
        self, values: Sequence[str], name: str, modality: str | None
    ) -> tuple[str, list[str | None], list[str] | None]:
        """What some cells stand for: the modality, the input column and, if they are files, their tidied paths.

        Cells are files if their column is called so, or if most of them end like the names of files.
        """
        kinds = [schema.modality_of_file(value) for value in values]
        commonest = max(("image", "audio", "text"), key=kinds.count)
        mostly_files = 2 * kinds.count(commonest) > len(kinds)
        key = column_key(name)
        if key in ("image", "audio", "text"):
            modality = modality or key
        elif mostly_files or (key in FILE_COLUMNS and any(kinds)):
            modality = modality or commonest
        if modality is None and key in FILE_COLUMNS:
            raise ValueError(f"The suffixes in {name} of {self.path} do not say what the files hold. Give `modality`.")
        if modality == "text" != commonest and mostly_files and key != "text":
            raise ValueError(f"{name} of {self.path} lists {commonest} files, but text is wanted here.")
        if modality in (None, "text") and key not in FILE_COLUMNS and not (mostly_files and commonest == "text"):
            if all(value.isdigit() for value in values):
                warnings.warn(f"{name} of {self.path} holds only numbers, which are embedded as texts.", stacklevel=2)
            return "text", list(values), None
        paths = [tidy_path(value) for value in values]
        folder = self.path.parent.resolve()
        return str(modality), schema.from_files(str(modality), (folder / path for path in paths)), paths


def read_table(path: Path, needed: Sequence[str], named_by: str, encoding: str) -> Table:
    """A table that has the `needed` columns. In a CSV they mark the header, and so settle the delimiter too.

    `named_by` is the option that names other columns, for messages.
    """
    advice = f"Name the right ones with {named_by}."
    if path.suffix.lower() == ".parquet":
        stored = pyarrow.parquet.read_table(path)
        names, rows = (
            stored.column_names,
            [(f"row {index + 1}", list(row.values())) for index, row in enumerate(stored.to_pylist())],
        )
    else:
        try:
            text = path.read_bytes().decode(encoding)
        except (UnicodeDecodeError, LookupError) as error:
            raise ValueError(
                f"{path} is not {encoding.removesuffix('-sig')} text ({error}). Save it as UTF-8, or give "
                "its `encoding`: a Western European Excel writes cp1252."
            ) from None
        is_json = path.suffix.lower() in (".jsonl", ".ndjson")
        names, rows = (
            _json_lines(path, text)
            if is_json
            else _delimited(path, text, [column_key(name) for name in needed], advice)
        )
    keys = [column_key(name) for name in names]
    if repeated := [key for key in keys if key and keys.count(key) > 1]:
        raise ValueError(f"{path} has two columns called {repeated[0]}. Rename or delete one.")
    rows = [(place, row) for place, row in rows if any(cell is not None and str(cell).strip() for cell in row)]
    if not rows:
        raise ValueError(f"{path} has no rows.")
    columns = {key: [row[index] for _, row in rows] for index, key in enumerate(keys) if key}
    if absent := [name for name in needed if column_key(name) not in columns]:
        raise ValueError(f"{path} has no column {absent[0]}. Its columns are {', '.join(columns)}. {advice}")
    return Table(path, columns, [place for place, _ in rows])


def _json_lines(path: Path, text: str) -> tuple[list[str], list[tuple[str, list[Any]]]]:
    records = []
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            try:
                records.append((f"line {number}", {column_key(key): value for key, value in json.loads(line).items()}))
            except (json.JSONDecodeError, AttributeError):
                raise ValueError(f"{path}, line {number}: each line must be one whole JSON object.") from None
    names = list(dict.fromkeys(name for _, record in records for name in record))
    return names, [(place, [record.get(name) for name in names]) for place, record in records]


def _rows(text: str, delimiter: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row with the line that it starts on."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise ValueError(
                f"line {line}: {error}. A cell that holds a quote must be quoted, with its own quotes doubled."
            ) from None


def _delimited(path: Path, text: str, needed: list[str], advice: str) -> tuple[list[str], list[tuple[str, list[Any]]]]:
    openings = [
        (delimiter, *row)
        for delimiter in DELIMITERS
        for row in islice(_rows(text, delimiter, strict=False), HEADER_WITHIN)
    ]
    headers = [each for each in openings if len(each[2]) > 1 and set(needed) <= set(map(column_key, each[2]))]
    if not headers:
        by_line = (row for _, _, row in sorted(openings, key=lambda each: each[1]))
        widest = max(by_line, key=lambda row: sum(map(bool, row)), default=[])
        advice = "It looks like UTF-16: save it as UTF-8, or give its `encoding`." if "\0" in text else advice
        raise ValueError(f"{path} has no header with the columns {', '.join(needed)}; found {widest!r:.200}. {advice}")
    delimiter, start, names = min(headers, key=lambda each: each[1])
    while not names[-1].strip():
        names.pop()
    body = "\n" * start + "".join(islice(io.StringIO(text, newline=""), start, None))
    rows: list[tuple[str, list[Any]]] = []
    try:
        for line, row in _rows(body, delimiter, strict=True):
            if any(cell.strip() for cell in row[len(names) :]):
                raise ValueError(
                    f"line {line}: {len(row)} cells under {len(names)} headers. Quote cells that hold {delimiter!r}."
                )
            row = [*row, *[""] * len(names)][: len(names)]
            if list(map(column_key, row)) != list(map(column_key, names)):  # joined files repeat their header
                rows.append((f"line {line}", row))
    except ValueError as error:
        raise ValueError(f"{path}, {error}") from None
    return names, rows

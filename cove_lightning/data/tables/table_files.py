"""CSV, TSV, JSON Lines, Parquet and Excel files, as people save them, read into columns."""

import tempfile
import warnings
from array import array
from collections import Counter
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from hashlib import sha256
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from cove_lightning.core import labels as label_rules
from cove_lightning.core.labels import is_missing, tidy_label
from cove_lightning.core.rows import HEADERS
from cove_lightning.core.warning_classes import warn
from cove_lightning.data.choices import Choices, Naming
from cove_lightning.data.source import Source
from cove_lightning.data.tables import label_columns, parquet, text_tables, workbooks
from cove_lightning.data.tables.headers import Row, column_key, names_a_part

BINARY_SUFFIXES = (".parquet", ".xlsx")
_JSON_SUFFIXES = (".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", ".txt", *_JSON_SUFFIXES, *BINARY_SUFFIXES)
FILE_COLUMNS = ("path", "file", "file_name", "filename", "file_path", "filepath", "image_path", "audio_path")
INPUT_COLUMNS = (*FILE_COLUMNS, "image", "audio", "text")
MOST_ROWS = 10_000_000
_SHARED_CELLS = 2**17
_EMPTY = "empty. Fill it in, or delete the row."
MOST_SHOWN = 10


def tidy_path(cell: str) -> str:
    """A path from a table, which may have been written on Windows."""
    return PurePosixPath(cell.replace("\\", "/")).as_posix()


@dataclass(frozen=True)
class Places:
    """Where in its file each row stands, such as "line 7"."""

    unit: str
    numbers: Sequence[int]

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, row: int) -> str:
        return f"{self.unit} {self.numbers[row]}"


@dataclass(frozen=True)
class Table:
    """Columns by `column_key`. `headers` has each as it was written, also those that were not kept."""

    path: Path
    columns: dict[str, list[Any]]
    places: Places
    headers: dict[str, str]

    @property
    def names(self) -> list[str]:
        """The keys of all its columns."""
        return list(self.headers)

    def find(self, *names: str) -> str | None:
        """The first of these columns that the table has."""
        return next((key for key in map(column_key, names) if key in self.columns), None)

    def require(self, *names: str) -> str:
        """The first of these columns that the table has, or an error that lists its own."""
        key = self.find(*names)
        if key is None:
            raise ValueError(
                f"{self.path} has no column {' or '.join(names)}. Its columns are {', '.join(self.names)}."
            )
        return key

    def fault(self, row: int, name: str, cause: str) -> ValueError:
        """The error for one cell."""
        return ValueError(f"{self.path}, {self.places[row]}: {name} is {cause}")

    def _refuse(self, name: str, causes: dict[int, str]) -> None:
        """Raise one error for all the faulty cells of a column, if there are any."""
        if causes:
            lines = [str(self.fault(row, name, cause)) for row, cause in causes.items()]
            raise ValueError(summary(f"Rows whose {name} cannot be used", lines))

    def texts(self, name: str, *, required: bool = True) -> list[str]:
        """A column as trimmed text. Nothing is read as a number or as missing: "007" and "NA" stay as they are."""
        texts = []
        causes = {}
        for row, value in enumerate(self.columns[self.require(name)]):
            try:
                text = _as_text(value)
            except UnicodeError:
                causes[row] = f"{value!r:.40}, which is not whole UTF-8 text. Mend it."
                continue
            if text is None:
                causes[row] = f"{value!r:.40}, and must be text or an integer."
            elif required and not text:
                causes[row] = _EMPTY
            else:
                texts.append(text)
        self._refuse(name, causes)
        return texts

    def labels(self, choices: Choices) -> dict[str, list[str]]:
        """The labels that the table gives, named as in `evaluate`. Rows to be ignored are given, but not checked."""
        keys, found, unchecked = self.label_keys(choices), {}, set[int]()
        if of_identities := keys.pop("identity", None):
            ignored = label_rules.ignored_labels(choices.ignore_identities)
            found["identity"] = identities = self._tidied(of_identities)
            if damaged := label_rules.find_damage(set(identities) - ignored):
                rows = [row for row, identity in enumerate(identities) if identity == damaged[0]]
                self._refuse(of_identities, dict.fromkeys(rows, damaged[1]))
            unchecked = {row for row, identity in enumerate(identities) if identity in ignored}
        found |= {header: self.ids(key, unchecked) for header, key in keys.items()}
        return {name: found[header] for name, header in HEADERS.items() if header in found}

    def label_keys(self, choices: Choices) -> dict[str, str]:
        """The key of each kind of label that the table gives."""
        for named in filter(None, map(choices.column_of, choices.label_columns)):
            self.require(named)
        return label_columns.find(self.columns, choices)

    def warn_of_unused(self, choices: Choices) -> None:
        """Name the columns that are called like labels and are not read."""
        label_columns.warn_of_unused(self.path, self.names, self.label_keys(choices).values(), choices)

    def ids(self, name: str, unchecked: Collection[int] = ()) -> list[str]:
        """A column of tidy labels, none of them empty or rounded."""
        labels = self._tidied(name)
        causes = {}
        for row, label in enumerate(labels):
            cause = label_rules.rounding_of(label) if label else _EMPTY
            if cause and row not in unchecked:
                causes[row] = cause
        self._refuse(name, causes)
        return labels

    def _tidied(self, name: str) -> list[str]:
        return list(map(label_rules.tidy_label, self.texts(name, required=False)))


def _as_text(value: Any) -> str | None:
    if isinstance(value, bytes):
        value = value.decode()
    if isinstance(value, str):
        if not value.isascii():
            value.encode()  # JSON can hold half of a character, which nothing can store or embed
        return value.replace("\r\n", "\n").strip()
    return str(value) if isinstance(value, int) else "" if label_rules.is_missing(value) else None


def is_table(path: Path) -> bool:
    """Whether a path leads to a file of a kind that is read as a table."""
    return path.suffix.lower() in SUFFIXES and path.is_file()


def existing(option: str, given: str | None) -> Path:
    """The path of the table that an option names."""
    path = Path(str(given)).expanduser().absolute()
    if not path.exists():
        raise ValueError(f"`{option}` is {given}, but there is no file {path}.")
    if path.suffix.lower() not in SUFFIXES or path.is_dir():
        raise ValueError(f"`{option}` is {given}, but must be a table: {', '.join(SUFFIXES)}.")
    return path


def read_table(
    path: Path,
    needed: Sequence[str],
    named_by: str,
    encoding: str,
    *,
    keep: Collection[str] | None = None,
    without: Collection[str] = (),
) -> Table:
    """A table that has the `needed` columns, which mark the header of a CSV file or a sheet.

    `named_by` is the option that names other columns, for messages. With `keep`, only those columns are held, and
    any that name parts of files. `without` leaves out some columns of a Parquet file.
    """
    if without and keep is None:
        keep = [name for name in parquet.read_schema(path).names if column_key(name) not in without]
    with opened_rows(path, needed, named_by, encoding, keep=keep) as rows:
        return collect(path, rows, needed, named_by, keep=keep)


def first_column(path: Path, names: Sequence[str], choices: Choices) -> str | None:
    """One of these columns that a table has, by its first rows. The next reader gives the warnings and errors."""
    # Most tables start with their header, and are opened once.
    for needed in ([], *([name] for name in names)):
        with (
            suppress(ValueError),
            warnings.catch_warnings(action="ignore"),
            opened_rows(path, needed, "", choices.encoding, keep=()) as rows,
        ):
            keys = {key for _, own, _ in islice(rows, 1) for key in own}
            if found := next((name for name in names if column_key(name) in keys), None):
                return found
    return None


def identity_column(path: Path, choices: Choices) -> str | None:
    """The column of identities, if the table has one."""
    return first_column(path, choices.label_columns["identity"], choices) if is_table(path) else None


@contextmanager
def opened_rows(
    path: Path, needed: Sequence[str], named_by: str, encoding: str, *, keep: Collection[str] | None = None
) -> Iterator[Iterator[Row]]:
    """The rows that are not empty, read one at a time."""
    suffix, keys, advice = path.suffix.lower(), list(map(column_key, needed)), f"Name the right ones with {named_by}."
    warn_of_idle_encoding(path, encoding)
    rows: Generator[Row, None, None]
    if suffix == ".parquet":
        if parquet.count_rows(path) > MOST_ROWS:
            raise _too_long(path)
        rows = parquet.parquet_rows(path, None if keep is None else {*keys, *map(column_key, keep)})
    elif suffix == ".xlsx":
        rows = workbooks.workbook_rows(path, keys, advice)
    elif suffix in _JSON_SUFFIXES:
        rows = text_tables.json_rows(path, encoding)
    else:
        rows = text_tables.delimited_rows(path, keys, advice, encoding)
    with closing(rows):
        yield (row for row in rows if any(map(_is_filled, row[2])))


def warn_of_idle_encoding(path: Path, encoding: str) -> None:
    """Only a table that is text has an encoding to choose."""
    if path.suffix.lower() in BINARY_SUFFIXES and encoding != Choices.encoding:
        warn(f"`encoding` has no effect on {path}, which stores its own. Leave it out.")


def _is_filled(cell: Any) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else not label_rules.is_missing(cell)


def collect(
    path: Path, rows: Iterator[Row], needed: Sequence[str], named_by: str, *, keep: Collection[str] | None = None
) -> Table:
    """Rows as columns. A cell that a row lacks is None."""
    kept = None if keep is None else set(map(column_key, [*needed, *keep]))
    columns: dict[str, list[Any]] = {}
    names: dict[str, str] = {}
    numbers, header, sources = array("q"), None, []
    # Labels, and the samples of pairs, repeat over many rows, which then share one string.
    shared = lru_cache(_SHARED_CELLS)(lambda text: text)
    for number, keys, cells in rows:
        if keys != header:
            header, positions = keys, {key: index for index, key in enumerate(keys) if key}
            if repeated := [key for index, key in enumerate(keys) if key and positions[key] != index]:
                raise ValueError(f"{path} has two columns called {repeated[0]}. Rename or delete one.")
            names |= {key: keys.written[key] for key in positions if key not in names}
            wanted = [key for key in positions if kept is None or key in kept or names_a_part(key)]
            new = [key for key in wanted if key not in columns]
            columns |= {key: [None] * len(numbers) for key in new}
            sources = [(column, positions.get(key)) for key, column in columns.items()]
        if len(numbers) == MOST_ROWS:
            raise _too_long(path)
        numbers.append(number)
        for column, index in sources:
            cell = None if index is None else cells[index]
            column.append(shared(cell) if type(cell) is str else cell)
    if not numbers:
        raise ValueError(f"{path} has no rows.")
    if absent := [name for name in needed if column_key(name) not in columns]:
        raise ValueError(
            f"{path} has no column {absent[0]}. Its columns are {', '.join(names)}. "
            f"Name the right ones with {named_by}."
        )
    return Table(path, columns, Places(unit_of(path), numbers), names)


def unit_of(path: Path) -> str:
    """What the rows of a file are numbered by."""
    return "row" if path.suffix.lower() in BINARY_SUFFIXES else "line"


def _too_long(path: Path) -> ValueError:
    return ValueError(f"{path} has more than {MOST_ROWS:,} rows, the most that a table may have. Save a part of it.")


def summary(what: str, lines: Sequence[str], folder: Path | None = None) -> str:
    """The first few lines about some rows, and their number. Several are also written to a file, which it names.

    Args:
        what: What to call the rows, such as "Unreadable samples".
        lines: One for each row.
        folder: Where the file goes. By default that is a new temporary folder.
    """
    if len(lines) == 1:
        return lines[0]
    content = "".join(" ".join(line.splitlines()) + "\n" for line in lines).encode(errors="backslashreplace")
    try:
        folder = folder or Path(tempfile.mkdtemp(prefix="cove-"))
        folder.mkdir(parents=True, exist_ok=True)
        path = folder.absolute() / f"unusable-{sha256(content).hexdigest()[:12]}.txt"
        path.write_bytes(content)
        where = f"All are listed in {path}"
    except OSError as error:  # this must not hide the fault that is being told of
        where = f"Their list could not be written: {error}"
    return "\n".join([*lines[:MOST_SHOWN], f"{what}: {len(lines):,}. {where}"])


def columns_to_keep(choices: Choices, naming: Naming) -> list[str] | None:
    """The columns that `described` reads, or None for all."""
    ids = () if naming is Naming.IDENTITIES else choices.id_column
    return None if naming is Naming.PROBES else [*choices.label_column_names, *ids]


def described(source: Source, table: Table, choices: Choices, naming: Naming, paths: list[str] | None = None) -> Source:
    """A source of a table's inputs, with the rest of what the table gives. `paths` are the files that it lists."""
    places = [table.places[row] for row in range(len(table.places))]
    id_column = choices.id_column[0]
    has_ids = naming is not Naming.IDENTITIES and (table.find(id_column) or id_column not in Choices.id_column)
    if naming is Naming.PROBES:
        cells = table.columns[table.require(id_column)] if has_ids else [None] * len(places)
        columns = {table.headers[key]: column for key, column in table.columns.items()}
        return replace(source, names=_distinct_names(cells, places), columns=columns, files=paths or ())
    labels = table.labels(choices)
    if naming is Naming.IDENTITIES:
        table.warn_of_unused(choices)
    # An empty path is tidied to a dot, which would not lead to its row.
    listed = [place if path == "." else tidy_label(path) for path, place in zip(paths or (), places, strict=False)]
    samples = labels.get("sample_ids") or listed
    ids = table.ids(id_column) if has_ids else samples
    # Several rows may share an id, as the photos of one product do, and a name must not pass them off as one sample.
    names = samples or (ids if len(set(ids)) == len(places) else places)
    return replace(source, labels=labels | ({"sample_ids": names} if ids else {}), names=names, ids=ids)


def _distinct_names(cells: list[Any], places: list[str]) -> list[str]:
    """Each row's id. Every probe gets its answer, so a blank or repeated id is not refused, but gets its place."""
    ids = ["" if is_missing(cell) else str(cell).strip() for cell in cells]
    counts = Counter(ids)
    return [
        place if not own else own if counts[own] == 1 else f"{own} ({place})"
        for own, place in zip(ids, places, strict=True)
    ]

"""The rows of CSV, TSV and JSON Lines files."""

import codecs
import csv
import io
import json
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from pathlib import Path

from cove_lightning.core.warning_classes import InputWarning, warn
from cove_lightning.data.tables import headers
from cove_lightning.data.tables.headers import Row

DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_LONGEST_CELL = 2**31 - 1
_CELL_LIMIT_LOCK = threading.RLock()

# A row's last line, the delimiter that it was read with, and its cells.
_Record = tuple[int, str, list[str]]
_Lines = Callable[[], Iterator[str]]


class EncodingError(ValueError):
    """A file is not text in the encoding that it was read with."""


@contextmanager
def _opened(path: Path, encoding: str) -> Iterator[_Lines]:
    """A function that gives a file's lines from the first, as often as it is called."""

    def lines() -> Iterator[str]:
        text.seek(0)
        # Each of several joined files may bring a byte-order mark.
        return (line.lstrip("\ufeff") for line in iter(text.readline, ""))

    with path.open("rb") as stream:
        content = stream if stream.seekable() else io.BytesIO(stream.read())
        try:
            text = io.TextIOWrapper(content, encoding, newline="")
        except LookupError:
            raise ValueError(f"`encoding` is {encoding!r}, which is not one. Try utf-8, utf-16 or cp1252.") from None
        if content.read(3) == codecs.BOM_UTF8 and not codecs.lookup(encoding).name.startswith("utf-8"):
            warn(f"{path} is marked as UTF-8, and is read so. Leave `encoding` out.")
            text.reconfigure(encoding="utf-8")
        try:
            yield lines
        except UnicodeError as error:
            start = getattr(error, "start", 0)
            near = getattr(error, "object", b"")[max(start - 20, 0) : start + 20]
            raise EncodingError(
                f"{path} is not {encoding.removesuffix('-sig')} text, near {near!r}. Save it as UTF-8, or give its "
                "`encoding`: a Western European Excel writes cp1252, and its Unicode Text is utf-16."
            ) from None


def plain_lines(path: Path, encoding: str) -> list[str]:
    """Every line, trimmed."""
    with _opened(path, encoding) as lines:
        found = [line.strip() for line in lines()]
    _require_text(path, found[:2])
    return found


def _require_text(path: Path, lines: Iterable[str]) -> None:
    if any("\0" in line for line in lines):
        raise EncodingError(f"{path} looks like UTF-16, or is not text. Save it as UTF-8, or give its `encoding`.")


def json_rows(path: Path, encoding: str) -> Generator[Row, None, None]:
    """An object on each line."""
    # Of names that differ only in case or spacing, the last wins, as it does among equal names in JSON.
    distinct = lru_cache(lambda names: tuple({headers.column_key(name): name for name in names}.values()))
    keys_of = lru_cache(headers.Keys)
    with _opened(path, encoding) as lines:
        for number, line in enumerate(lines(), 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
                names = tuple(record.keys())
            except (ValueError, AttributeError, RecursionError):
                _require_text(path, [line])
                raise ValueError(
                    f"{path}, line {number}: each line must be one whole JSON object, found {line.strip()!r:.60}."
                ) from None
            names = distinct(names)
            yield number, keys_of(names), [record[name] for name in names]


@contextmanager
def _long_cells() -> Iterator[None]:
    """The csv module has one limit for the whole process, so it is put back."""
    with _CELL_LIMIT_LOCK:
        before = csv.field_size_limit(_LONGEST_CELL)
        try:
            yield
        finally:
            csv.field_size_limit(before)


def delimited_rows(path: Path, needed: Sequence[str], advice: str, encoding: str) -> Generator[Row, None, None]:
    """The rows under the first header with the `needed` keys, which settles the delimiter too."""
    with _opened(path, encoding) as lines, _long_cells():
        opening = list(islice(lines(), 10 * headers.HEADER_WITHIN))
        candidates = [
            (end, delimiter, cells)
            for delimiter in DELIMITERS
            for _, end, cells in islice(_records(opening, delimiter, strict=False), headers.HEADER_WITHIN)
        ]
        candidates.sort(key=lambda each: each[0])
        found = next((each for each in candidates if headers.is_header(each[2], needed)), None)
        if (found := _lone_header(path, candidates, found, needed) or found) is None:
            _require_text(path, opening)
            raise headers.no_header(path, (cells for _, _, cells in candidates), needed, advice)
        start, delimiter, header = found

        def body() -> Iterator[str]:
            return islice(lines(), start, None)

        quoted = delimiter != "\t" or '"' in opening[start - 1] or _is_quoted(path, body(), header, needed)
        records = _records(body(), delimiter, quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE, before=start)
        try:
            for number, keys, cells in headers.under_headers(((n, cells) for n, _, cells in records), header, needed):
                if len(cells) > len(keys) and any(cell.strip() for cell in cells[len(keys) :]):
                    raise csv.Error(
                        f"line {number}: {len(cells)} cells under {len(keys)} headers. Quote cells that hold "
                        f"{delimiter!r}."
                    )
                yield number, keys, cells
        except csv.Error as error:
            raise ValueError(f"{path}, {error}") from None


def _lone_header(path: Path, rows: Sequence[_Record], found: _Record | None, needed: Sequence[str]) -> _Record | None:
    """The header of a table of one column, in whose cells a comma is plain text.

    A row that was `found` to be a wider header is one of those cells, unless most rows under it are wider too.
    """
    lone = next((row for row in rows if row[1] == "\t" and headers.is_lone_header(row[2], needed)), None)
    under = [len(cells) > 1 for end, mark, cells in rows if found and end > found[0] and mark == found[1] and cells]
    if lone is None or (found and (found[0] <= lone[0] or 2 * sum(under) > len(under))):
        return None
    return lone[0], _NO_DELIMITER if path.suffix.lower() == ".csv" else "\t", lone[2]


def _records(
    lines: Iterable[str], delimiter: str, *, strict: bool = True, quoting: int = csv.QUOTE_MINIMAL, before: int = 0
) -> Iterator[tuple[int, int, list[str]]]:
    """Each row's first line, its last line and its cells."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict, quoting=quoting)  # type: ignore[arg-type]
    first = before + 1
    try:
        for cells in reader:
            yield first, before + reader.line_num, cells
            first = before + reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(
            f"line {first}: {error}. A cell that holds a quote must be quoted, with its own quotes doubled."
        ) from None


def _is_quoted(path: Path, body: Iterable[str], header: Sequence[str], needed: Sequence[str]) -> bool:
    """Whether quotes enclose cells, as Excel and pandas write a TSV, or are plain text, as in most corpora.

    They are text if, read the other way, they break on a whole row or join whole rows into one.
    """
    keys = headers.keys_of(header)
    ends: list[str] = []  # the first and the latest line of the row being read

    def watched() -> Iterator[str]:
        for line in body:
            if line.strip():
                ends[1:] = [line]
            yield line

    def whole_rows() -> bool:
        rows = [line.split("\t") for line in ends]
        return all(
            len(keys) <= len(cells)
            and not "".join(cells[len(keys) :]).strip()
            and all(cells[keys.index(key)].strip() for key in needed)
            for cells in rows
        )

    joined, enclosed = None, False
    try:
        for first, last, cells in _records(watched(), "\t"):
            if first != last or "\t" in "".join(cells):
                if whole_rows():
                    joined = joined or ends[0]
                else:
                    enclosed = True
            ends.clear()
    except csv.Error:
        return enclosed or not whole_rows()
    if joined is None or enclosed:
        return True
    warn(
        f"{path} is read with a row on each line, and its quotes as plain text, as in {joined.strip()!r:.60}. If a "
        "quoted cell there does hold tabs, save the table as CSV.",
        InputWarning,
    )
    return False

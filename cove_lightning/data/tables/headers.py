"""The header of a table whose rows are only cells, as in a CSV file or a sheet."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

HEADER_WITHIN = 30
_PART = re.compile(
    r"(?:^|[^a-z])(?:(?:start|begin|end|stop)(?:time|sec|ms)?|onset|offset|from|until|t[012]|seg(?:ment)?|frame|channel"
    r"|b?box(?:es)?|crop|roi|rect|region|left|top|c?[xy](?:min|max)?|t(?:min|max|start|end))(?:$|[^a-z])"
)


class Keys(tuple[str, ...]):
    """The keys of some headers, with each header as it was `written`."""

    written: dict[str, str]

    def __new__(cls, names: Sequence[str]) -> "Keys":
        keys = super().__new__(cls, map(column_key, names))
        keys.written = {key: name.replace("\ufeff", "").strip() for key, name in zip(keys, names, strict=True)}
        return keys


# A row's number in its file, the keys of its columns, and a cell for each.
Row = tuple[int, Keys, Sequence[Any]]


def column_key(name: str) -> str:
    """A header, however it is cased and spaced."""
    return re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip().casefold())


def names_a_part(key: str) -> bool:
    """Whether a column is called like the place of a stretch or a box within a file, as `start` or `x_min` are."""
    return _PART.search(key) is not None


def keys_of(names: Iterable[str]) -> Keys:
    """The keys of a header, up to its last name."""
    named = list(names)
    while named and not column_key(named[-1]):
        named.pop()
    return Keys(named)


def is_header(cells: Sequence[str], needed: Sequence[str]) -> bool:
    """Whether a row names the `needed` keys. Where none are known, any row with two names will do."""
    named = cells if needed else [cell for cell in cells if cell.strip()]
    return len(named) > 1 and set(needed) <= set(map(column_key, cells))


def is_lone_header(cells: Sequence[str], needed: Sequence[str]) -> bool:
    """Whether a row is just the one `needed` key. A title may be too, so look for any other header first."""
    return len(needed) == 1 and keys_of(cells) == tuple(needed)


def no_header(source: object, rows: Iterable[Sequence[str]], needed: Sequence[str], advice: str) -> ValueError:
    """The error for a table without them, which shows the row that is most like a header."""
    widest = max(rows, key=lambda row: (sum(cell.strip()[:1].isalpha() for cell in row), any(row)), default=[])
    if not any(widest):
        return ValueError(f"{source} is empty, or its first {HEADER_WITHIN} rows are. It must start with a header.")
    wanted = f"the columns {', '.join(needed)}" if needed else "two columns or more"
    return ValueError(f"{source} has no header with {wanted}; found {widest!r:.200}. {advice}")


def under_headers(rows: Iterable[tuple[int, list[str]]], header: Sequence[str], needed: Sequence[str]) -> Iterator[Row]:
    """Each row with its keys. Joined files bring a header each, perhaps with the columns in another order."""
    keys = keys_of(header)
    needed = needed or [key for key in keys if key]
    word = needed[0].partition("_")[0]  # a quick test that spares nearly every row the exact one
    for number, cells in rows:
        if word in "".join(cells).casefold() and is_header(cells, needed):
            shared = {key for key in keys_of(cells) if key in keys} - {""}
            if len(shared) > 1 and 2 * len(shared) > len(keys_of(cells)):
                keys = keys_of(cells)
                continue
        yield number, keys, cells + [""] * (len(keys) - len(cells))

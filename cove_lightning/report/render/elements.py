"""The parts of a page, whatever its format. They hold plain text only, and each format does its own escaping."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
MISSING = "-"


@dataclass(frozen=True)
class Text:
    """A paragraph or a heading."""

    text: str
    kind: Literal["title", "heading", "lead", "body", "note", "warning", "item"] = "body"


@dataclass(frozen=True)
class TableCell:
    """A table cell with a base64 PNG, for the formats that can show one."""

    text: str
    thumbnail: str | None = None


@dataclass(frozen=True)
class TableBlock:
    """The first `labels` columns hold words and the rest numbers. A page shows a table with a `summary` folded."""

    header: Sequence[str]
    rows: Sequence[Sequence[str | TableCell]]
    labels: int = 1
    summary: str | None = None

    def cells(self) -> list[list[TableCell]]:
        """The rows, every entry a `TableCell`."""
        return [[TableCell(entry) if isinstance(entry, str) else entry for entry in row] for row in self.rows]


@dataclass(frozen=True)
class Picture:
    """A plot, by its file name."""

    file: str
    caption: str


@dataclass(frozen=True)
class Links:
    """A line of links after a `label`. `targets` maps each link's text to an anchor or a relative path."""

    label: str
    targets: Mapping[str, str]


Block = Text | TableBlock | Picture | Links


def anchor(heading: str) -> str:
    """Return the name by which a link reaches a heading, as GitHub and the Hub make it from Markdown.

    >>> anchor("Look-alikes, in detail")
    'look-alikes-in-detail'
    """
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def printable(text: str) -> str:
    """Text with line breaks, terminal escapes and direction overrides spelled out."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def far_text(far: float) -> str:
    """A FAR as people write it.

    >>> far_text(0.001), far_text(1.5e-4), far_text(0.05)
    ('1e-3', '1.5e-4', '0.05')
    """
    if far >= 0.01:
        return f"{far:.12g}"
    digits, exponent = f"{far:.11e}".split("e")
    return f"{digits.rstrip('0').rstrip('.')}e{int(exponent)}"


def odds_text(far: float) -> str:
    """A FAR for a reader who does not think in powers of ten.

    >>> odds_text(1e-3), odds_text(0.05), odds_text(0.3), odds_text(1.5e-4)
    ('1 in 1,000', '1 in 20', '30%', '1.5e-4')
    """
    if far >= 1e-9 and math.isclose(1 / far, round(1 / far), rel_tol=1e-12):
        return f"1 in {round(1 / far):,}"
    return f"{100 * far:.10g}%" if far >= 0.01 else far_text(far)


def rate_text(rate: float | None) -> str:
    """A small rate, to three figures."""
    if rate is None:
        return MISSING
    return re.sub(r"e-0", "e-", f"{rate:.2e}") if 0 < rate < 0.009995 else f"{rate:.3g}"


def count_text(count: float | None) -> str:
    """An expected count, which may be a fraction.

    >>> count_text(0.01234), count_text(1000.0)
    ('0.0123', '1,000')
    """
    return number(count, ",.0f" if count and count >= 100 else ".3g")


def number(value: float | None, form: str) -> str:
    """A number that may be missing."""
    return MISSING if value is None else format(value, form)

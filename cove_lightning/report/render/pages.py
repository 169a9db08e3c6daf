"""Blocks as Markdown and as HTML, and rows as CSV."""

import csv
import html
import io
import re
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, PackageLoader

from cove_lightning.report.render.elements import Block, Links, Picture, TableBlock, Text, anchor, printable

_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]{}|#~$]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])|:(?=\S)")
_FORMULA_START = re.compile(r"[\t\r]|\s*[=+\-@]")
# A spreadsheet takes these as they are: a signed number in any country's spelling, and a mark for "none".
_NO_FORMULA = re.compile(r" *([+-][$€£¥]?[.,]?[0-9][0-9.,]*([eE][+-]?[0-9]+)? ?[%€]?|-+|[=+@]) *")
_MARKDOWN_FORMS = {
    "title": "# {}",
    "heading": "## {}",
    "lead": "**{}**",
    "warning": "> **Warning:** {}",
    "item": "- {}",
}


def _escaped(text: str) -> str:
    return html.escape(_MARKDOWN_SYNTAX.sub(r"\\\g<0>", printable(text)), quote=False)


def to_markdown(blocks: Iterable[Block], pictures_at: str = "") -> str:
    """A Markdown page, whose pictures are files under the relative path `pictures_at`."""
    parts = []
    for block in blocks:
        if isinstance(block, Text):
            parts.append(_MARKDOWN_FORMS.get(block.kind, "{}").format(_escaped(block.text)))
        elif isinstance(block, Picture):
            parts.append(f"![{_escaped(block.caption)}]({pictures_at}{block.file})\n\n{_escaped(block.caption)}")
        elif isinstance(block, Links):
            links = (f"[{_escaped(text)}]({quote(target, safe='/#')})" for text, target in block.targets.items())
            parts.append(f"{block.label}: {' · '.join(links)}")
        else:
            rule = ["---" if index < block.labels else "--:" for index in range(len(block.header))]
            rows = [
                map(_escaped, block.header),
                rule,
                *([_escaped(cell.text) for cell in row] for row in block.cells()),
            ]
            parts.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    return "\n\n".join(parts) + "\n"


def to_html(blocks: Sequence[Block], pictures: Mapping[str, bytes], *, whole_page: bool = True) -> str:
    """A self-contained page, or a fragment for a notebook."""
    encoded = {name: b64encode(content).decode() for name, content in pictures.items()}
    return filled("page.html", blocks=blocks, pictures=encoded, whole_page=whole_page)


def filled(template: str, **values: Any) -> str:
    """One of this folder's templates, with every value escaped."""
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    environment.filters |= {"printable": printable, "anchor": anchor, "url": partial(quote, safe="/#")}
    environment.tests |= {
        "table": lambda block: isinstance(block, TableBlock),
        "links": lambda block: isinstance(block, Links),
        "text": lambda block: isinstance(block, Text),
    }
    return environment.get_template(template).render(**values)


def to_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    """A table in which text that a spreadsheet would run as a formula has an apostrophe before it."""

    def guarded(value: object) -> object:
        would_run = isinstance(value, str) and _FORMULA_START.match(value) and not _NO_FORMULA.fullmatch(value)
        return f"'{value}" if would_run else value

    stream = io.StringIO()
    csv.writer(stream).writerows([guarded(value) for value in row] for row in (header, *rows))
    return stream.getvalue().encode("utf-8-sig")


def with_columns(ours: Mapping[str, list[Any]], theirs: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
    """Our columns and then the user's. One of theirs whose name is taken, in any case, gets `input_` before it."""
    columns = dict(ours)
    for name, values in theirs.items():
        free = name
        while free.lower() in map(str.lower, [*columns, *(theirs if free != name else ())]):
            free = f"input_{free}"
        columns[free] = values
    return columns

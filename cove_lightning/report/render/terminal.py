"""Blocks for a terminal."""

from collections.abc import Iterable

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text as RichText

from cove_lightning.report.render import pages
from cove_lightning.report.render.elements import Block, TableBlock, Text, printable

_STYLES = {"title": "bold", "heading": "bold", "lead": "bold", "warning": "bold yellow", "note": "dim"}
_PREFIXES = {"warning": "Warning: ", "item": "- ", "heading": "\n"}


def to_rich(blocks: Iterable[Block]) -> Group:
    """A renderable in which nothing is read as markup. Pictures are left out."""
    parts: list[RenderableType] = []
    for block in blocks:
        if isinstance(block, Text):
            parts.append(RichText(_PREFIXES.get(block.kind, "") + printable(block.text), _STYLES.get(block.kind, "")))
        elif isinstance(block, TableBlock):
            table = Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1), collapse_padding=True)
            for index, name in enumerate(block.header):
                table.add_column(RichText(name), justify="left" if index < block.labels else "right", overflow="fold")
            for row in block.cells():
                table.add_row(*(RichText(printable(cell.text)) for cell in row))
            parts.append(table)
    return Group(*parts)


class Printable:
    """A result that shows its `_blocks` as plain text, in a terminal and in a notebook."""

    def _blocks(self) -> list[Block]:
        raise NotImplementedError

    def __repr__(self) -> str:
        console = Console(width=110, color_system=None, force_jupyter=False)
        with console.capture() as capture:
            console.print(self)
        return "\n".join(line.rstrip() for line in capture.get().splitlines()).strip()

    def __rich__(self) -> Group:
        return to_rich(self._blocks())

    def _repr_html_(self) -> str:
        return pages.to_html(self._blocks(), {}, whole_page=False)

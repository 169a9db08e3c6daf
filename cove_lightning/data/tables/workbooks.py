"""The rows of Excel workbooks."""

from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from cove_lightning.core.warning_classes import InputWarning, warn
from cove_lightning.data.tables import headers
from cove_lightning.data.tables.headers import Row


def workbook_rows(path: Path, needed: Sequence[str], advice: str) -> Generator[Row, None, None]:
    """The rows of the first visible sheet that has a header with the `needed` keys."""
    openings, fitting = [], []
    try:
        with path.open("rb") as stream, CalamineWorkbook.from_filelike(stream) as book:
            for about in book.sheets_metadata:
                if about.typ == SheetTypeEnum.WorkSheet and about.visible == SheetVisibleEnum.Visible:
                    sheet = book.get_sheet_by_name(about.name, load_merged_cells=path.suffix.lower() != ".ods")
                    rows = sheet.to_python(skip_empty_area=False, nrows=headers.HEADER_WITHIN)
                    opening = [list(map(_as_text, row)) for row in rows]
                    openings += opening
                    starts = [number for number, row in enumerate(opening, 1) if headers.is_header(row, needed)]
                    starts += [number for number, row in enumerate(opening, 1) if headers.is_lone_header(row, needed)]
                    fitting += [(sheet, start, opening[start - 1]) for start in starts[:1]]
    except CalamineError as error:
        raise ValueError(
            f"Cannot read {path}: it is damaged, has a password, has a stray cell far from its table, or is not "
            f"an Excel workbook ({error}). Save the table again, as xlsx or CSV."
        ) from None
    if not fitting:
        raise headers.no_header(path, openings, needed, advice)
    sheet, start, header = fitting[0]
    if others := [repr(other.name) for other, _, _ in fitting[1:]]:
        warn(
            f"Only the sheet {sheet.name!r} of {path} is read, and not {', '.join(others)}. To read another, move it "
            "to the front; to read all, copy their rows into one.",
            InputWarning,
        )
    body = ((number, list(map(_as_text, row))) for number, row in enumerate(_cells(sheet)[start:], start + 1))
    yield from headers.under_headers(body, header, needed)


def _cells(sheet: CalamineSheet) -> list[list[Any]]:
    """A cell that is merged downwards, as an identity beside its samples, stands in each of its rows."""
    rows = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _as_text(cell: Any) -> str:
    """Every number is stored as a float. One too long to be exact shows its exponent, and so is refused as a label."""
    if isinstance(cell, int | float) and not isinstance(cell, bool) and cell % 1 == 0:
        return str(int(cell)) if abs(cell) < 2**53 else f"{cell:.14E}"
    return str(cell)

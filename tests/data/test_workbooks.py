"""Excel workbooks."""

import datetime
import zipfile
from pathlib import Path

import openpyxl
import pytest

from cove_lightning import load_data

HEADER = ["Text", "Identity"]


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


def read(book, **options):
    book.save("book.xlsx")
    data = load_data("book.xlsx", **options)
    return list(zip(data["text"], data["identity"], strict=True))


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_table_is_found_and_its_numbers_are_whole():
    rows = [
        ["a", 7],
        ["b", 7.0],
        [],
        ["c", "007", None, "a note"],
        [2.5, 111085122871],
        ["e", datetime.date(2024, 3, 1)],
    ]
    book = workbook(notes=[["About", "this file"]], old=[HEADER, ["x", 1]], data=[[], ["March"], [], HEADER, *rows])
    book["old"].sheet_state = "hidden"
    book["data"].insert_cols(1, 2)
    assert read(book) == [("a", "7"), ("b", "7"), ("c", "007"), ("2.5", "111085122871"), ("e", "2024-03-01")]


def test_an_identity_may_be_merged_beside_its_samples():
    book = workbook(data=[HEADER, ["a", "x"], ["b"], ["c", "y"]])
    book["data"].merge_cells("B2:B3")
    assert read(book) == [("a", "x"), ("b", "x"), ("c", "y")]


def test_sheets_that_are_not_read_are_named():
    with pytest.warns(UserWarning, match="Only the sheet 'one' of .* and not 'two'"):
        assert read(workbook(one=[HEADER, ["a", "x"]], two=[HEADER, ["b", "y"]])) == [("a", "x")]


def test_pairs_may_be_labelled_with_booleans():
    book = workbook(pairs=[["p", "q", "same"], ["a", "b", True], ["a", "c", 0]])
    assert dict(read(book, pair_columns=["p", "q", "same"])) == {"a": "a", "b": "a", "c": "c"}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[], HEADER, ["a", 1234567890123456789]], "row 3: identity is 1.23456789012346E.18, a long number"),
        ([HEADER, ["a", "x"], ["b"]], "row 3: identity is empty"),
        ([["text", "label"]], "no header with the columns identity; found.*label"),
    ],
)
def test_a_fault_is_named_by_its_row(rows, message):
    with pytest.raises(ValueError, match=message):
        read(workbook(data=rows))


def test_a_damaged_workbook_is_named():
    workbook(data=[HEADER, *[["a", "x"]] * 50]).save("whole.xlsx")
    Path("cut.xlsx").write_bytes(Path("whole.xlsx").read_bytes()[:2000])
    Path("renamed.xlsx").write_text("text,identity\na,x\n")
    with zipfile.ZipFile("whole.xlsx") as whole, zipfile.ZipFile("half.xlsx", "w") as half:
        for name in whole.namelist():
            half.writestr(name, whole.read(name)[: 2000 if name.endswith("sheet2.xml") else None])
    for name in ("cut.xlsx", "renamed.xlsx", "half.xlsx"):
        with pytest.raises(ValueError, match=f"{name}: it is damaged"):
            load_data(name)

"""`cove match`, from two tables through a person's answers to the lists."""

import csv
import itertools
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from support import HOSTILE, shared_file

from cove_lightning import Matching
from cove_lightning.core import options

THINGS = [
    " ".join(each)
    for each in itertools.product(("red", "café", "small", "oak"), ("mug", "lamp", "desk"), ("x100", "z27", "k9"))
]
PROPOSE = (
    "match",
    "--data",
    "ours.csv",
    "--references",
    "theirs.csv",
    "--output",
    "job",
    "--fdr",
    0.2,
    "--review-size",
    12,
)


def write(path, rows, encoding="utf-8", **dialect):
    with Path(path).open("w", newline="", encoding=encoding) as stream:
        csv.writer(stream, **dialect).writerows(rows)


def read(path):
    with Path(path).open(newline="", encoding="utf-8-sig") as stream:
        return list(csv.DictReader(stream))


def shops():
    ours = [[f"{row:03}", name, HOSTILE[row % len(HOSTILE)]] for row, name in enumerate(THINGS)]
    write(
        "ours.csv",
        [["id", "name", "note"], *ours, ["blank", "", ""], ["null", "NULL", ""], ["odd", "red mug x100 pro", ""]],
    )
    write(
        "theirs.csv",
        [["id", "title"], *([f"t{row:03}", name.upper()] for row, name in enumerate(THINGS)), ["t", "NULL"]],
    )


@pytest.fixture
def job(cove):
    """The rows of review.csv, with a header."""
    shops()
    assert 'of the answers must be "same"' in " ".join(cove(*PROPOSE, warns="never be proposed").err.split())
    rows = read("job/review.csv")
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def answered(job, *words):
    return [job[0], *([row[0], word, *row[2:]] for row, word in zip(job[1:], itertools.cycle(words)))]


def test_the_lists_keep_the_users_own_rows_and_need_no_input(cove, job):
    assert not [name for name in job[0] if "score" in name]
    write("job/review.csv", answered(job, "same"))
    for name in ("ours.csv", "theirs.csv"):
        Path(name).unlink()
    said = cove("match", "--output", "job", "--answers", "review.csv").out
    assert "at most 20% of the other 24" in " ".join(said.split())
    matches = sorted(read("job/matches.csv"), key=lambda row: row["probe_id"])
    expected = [(f"{n:03}", f"t{n:03}") for n in range(36)]
    assert [(row["probe_id"], row["reference_id"]) for row in matches] == expected
    assert [row["probe_note"].lstrip("'") for row in matches[:8]] == HOSTILE
    assert {row["probe_id"] for row in matches if row["confirmed"] == "yes"} == {row[4] for row in job[1:]}
    odd, blank, null = read("job/unsure.csv")
    assert (odd["id"], odd["text_1"], odd["already_matched_1"]) == ("odd", "RED MUG X100", "yes")
    assert [(row["id"], row["candidate_1"]) for row in (blank, null)] == [("blank", ""), ("null", "")]
    assert ("empty" in blank["reason"] or "blank" in blank["reason"], "missing value" in null["reason"]) == (True, True)
    assert Path("job/matches.png").read_bytes().startswith(b"\x89PNG")


def as_workbook(rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row[:5])
    book.save("saved.xlsx")


def test_answers_are_read_as_people_save_them(cove, job):
    write("clean.csv", answered(job, "same", "same", "different", "unsure"))
    assert "No part of the list passes" in cove("match", "--output", "job", "--answers", "clean.csv").out
    expected = Path("job/matches.csv").read_bytes()
    assert len(read("job/matches.csv")) == 6
    matched = {row["reference_id"] for row in read("job/matches.csv")}
    marks = {(row["candidate_2"] in matched, row["already_matched_2"]) for row in read("job/unsure.csv")}
    assert marks == {(True, "yes"), (False, "no"), (False, "")}
    header, *rows = answered(job, " Yes", "Y", "n", "?")
    altered = [
        [row[0].upper(), *row[1:4], f"{len(row[4]):.2E}", *row[5:]] for row in sorted(rows, key=lambda row: row[2])
    ]
    write("saved.csv", [["My review"], [], header, *altered, [], altered[0]], "cp1252", delimiter=";")
    write("saved.tsv", answered(job, "1.0", "TRUE", "0", "FALSE"), delimiter="\t")
    as_workbook(answered(job, True, 1, False, 0))
    for name in ("saved.csv", "saved.tsv", "saved.xlsx"):
        cove("match", "--output", "job", "--answers", name)
        assert Path("job/matches.csv").read_bytes() == expected


def test_missing_unclear_and_foreign_answers_are_refused_by_row(cove, job):
    rows = answered(job, "yes")

    def refusal(table, output="job"):
        write("answers.csv", table)
        return cove("match", "--output", output, "--answers", "answers.csv", code=2).err

    assert f"no row for {job[3][0]}" in refusal(rows[:3] + rows[4:])
    assert f"answer is missing for {job[12][0]}" in refusal(rows[:-1] + job[-1:])
    assert "answer is 'ja'" in refusal(answered(job, "ja"))
    assert "answer is no, but an earlier row" in refusal(rows + answered(job, "no")[1:2])
    cove(*PROPOSE[:5], "--output", "other", "--fdr", 0.3, "--review-size", 12, warns="never be proposed")
    assert "not of this job's sample" in refusal(rows, "other")
    assert "there is no file" in cove("match", "--output", "job", "--answers", "lost.csv", code=2).err
    assert not Path("job/matches.csv").exists()


@pytest.mark.parametrize(
    "flag",
    [
        "--fdr 0.2",
        "--confidence 0.5",
        "--score cosine",
        "--min-score 0.5",
        "--review-size 5",
        "--seed 1",
        "--data ours.csv",
    ],
)
def test_the_second_step_cannot_change_the_promise(cove, job, flag):
    assert (
        "would break the promise" in cove("match", "--output", "job", "--answers", "x.csv", *flag.split(), code=2).err
    )


def test_a_second_run_never_overwrites_answers_and_a_changed_input_is_told(cove, job):
    cove(*PROPOSE, warns="never be proposed")
    write("job/review.csv", answered(job, "same"))
    before = Path("job/review.csv").read_bytes()
    write("ours.csv", [["id", "name"], ["1", "something else"]])
    assert "holds a job with answers" in cove(*PROPOSE, code=2).err
    cove("match", "--output", "job", "--answers", "job/review.csv", warns="ours.csv has changed")
    assert len(read("job/matches.csv")) == 36
    write("job/unsure.csv", [["my own notes"]])
    assert (
        "changed since" in cove("match", "--output", "job", "--answers", "review.csv", code=2, warns="has changed").err
    )
    assert Path("job/review.csv").read_bytes() == before


def test_an_empty_table_is_refused(cove):
    write("empty.csv", [["id", "text"]])
    assert "has no rows" in cove("match", "--data", "empty.csv", code=2).err


def test_duplicates_among_saved_embeddings_with_a_table_of_pairs_for_the_person(cove):
    np.savez("rows.npz", embeddings=np.eye(9)[[0, 1, 0, 2, 0, 1]] + 0.01 * np.eye(6, 9), sample_ids=list("abcdef"))
    write("pairs.csv", [["one", "other"], ["a", "c"], ["e", "c"], ["b", "f"]])
    cove("match", "--data", "rows.npz", "--matches", "pairs.csv", "--output", "job", warns="only their ids")
    assert [(row["id"], row["group"]) for row in read("job/groups.csv")] == list(zip("abcdef", "121312", strict=True))
    assert [row["id"] for row in read("job/unsure.csv")] == ["d"]
    assert len(Matching.from_pretrained("job").proposals) == 7


@pytest.mark.slow
@pytest.mark.long
def test_two_shops_list_most_of_their_matches(cove):
    folder = shared_file("abt-buy")
    tables = "--data", folder / "Buy.csv", "--references", folder / "Abt.csv", "--encoding", "cp1252"
    cove("match", *tables, "--confidence", 0.95, "--matches", folder / "abt_buy_perfectMapping.csv", "--output", "job")
    true = {(row["idBuy"], row["idAbt"]) for row in read(folder / "abt_buy_perfectMapping.csv")}
    listed = {(row["probe_id"], row["reference_id"]) for row in read("job/matches.csv")}
    assert len(listed & true) >= 0.84 * len(true)
    assert len(listed - true) <= 0.05 * len(listed)


def test_the_users_ids_and_headers_come_back_as_written(cove):
    ids = ["A7", "", "A7", *(f"0{row}" for row in range(3, 36))]
    rows = [[each, name, "x"] for each, name in zip([*ids, "c1", "c2"], [*THINGS, *THINGS[:2]], strict=True)]
    write("rows.csv", [["ID", "Product Name", "Group"], *rows])
    said = cove("match", "--data", "rows.csv", "--input-column", "product name", "--min-score", 0.99, "--output", "job")
    assert "2 pairs in 2 groups" in " ".join(said.err.split())
    write("answers.csv", [["pair", "answer"], *([row["pair"], "same"] for row in read("job/review.csv"))])
    cove("match", "--output", "job", "--answers", "answers.csv")
    groups = read("job/groups.csv")
    assert list(groups[0]) == ["group", "group_size", "row", "ID", "Product Name", "input_Group"]
    assert [row["ID"] for row in groups] == [*ids, "c1", "c2"]
    assert [row["row"] for row in groups[:4]] == ["A7 (line 2)", "line 3", "A7 (line 4)", "03"]
    assert {(row["first_ID"], row["second_ID"]) for row in read("job/matches.csv")} == {("A7", "c1"), ("", "c2")}
    page = Path("job/matches.html").read_text()
    for words in ("Duplicates in rows.csv (38 rows)", "Groups: 2, with 4 rows", THINGS[0], "groups.csv"):
        assert words in page


def test_a_job_with_the_same_names_and_other_columns_takes_no_answers_of_the_first(cove, job):
    write("answers.csv", answered(job, "same"))
    Path("ours.csv").write_text(Path("ours.csv").read_text().replace("\n0", "\n9"))
    cove(*PROPOSE[:6], "other", *PROPOSE[7:], warns="never be proposed")
    assert Path("other/matching.json").read_bytes() == Path("job/matching.json").read_bytes()
    assert "not of this job's" in cove("match", "--output", "other", "--answers", "answers.csv", code=2).err


@pytest.mark.parametrize("name", ["review.ods", "review.xls", "mine.txt", "saved.xlsx"])
def test_answers_in_any_kind_of_file_keep_their_job(cove, job, name):
    as_workbook(answered(job, "same"))
    write("mine.txt", answered(job, "same"), "utf-16", delimiter="\t")
    Path("job", name).write_bytes(Path(name).read_bytes() if Path(name).exists() else b"a spreadsheet")
    assert f"such as {name}" in cove(*PROPOSE, code=2).err


def test_a_job_may_lie_beside_its_tables(cove):
    shops()
    for _ in range(2):
        said = cove(*PROPOSE[:6], ".", *PROPOSE[7:], warns="never be proposed").err
    assert "every column of the sampled rows" in " ".join(said.split())
    write("answers.csv", [["pair", "answer"], *([row["pair"], "same"] for row in read("review.csv"))])
    cove("match", "--output", ".", "--answers", "answers.csv")
    assert len(read("matches.csv")) == 36


def test_faults_are_found_before_an_encoder_is_loaded(cove, monkeypatch):
    shops()
    command = *PROPOSE, "--encoder", "never/loaded/"
    assert "there is no file" in cove(*command, "--matches", "lost.csv", code=2).err
    write("matches.csv", [["ours", "theirs"], ["000", "t000"], ["001", "t999"]])
    assert "t999" in cove(*command, "--matches", "matches.csv", code=2).err
    monkeypatch.setattr(options, "MAX_MATCHED_ROWS", 38)
    assert "ours.csv must be at most 38" in cove(*command, code=2).err


@pytest.mark.slow
def test_a_damaged_image_has_its_own_reason(cove, photos):
    Path("photos/item0/1.png").write_text("no picture")
    cove("match", *photos, "--output", "job", warns="1 row will never be proposed")
    assert "data:image" in Path("job/review.html").read_text("utf-8")
    write("answers.csv", [["pair", "answer"], *([row["pair"], "no"] for row in read("job/review.csv"))])
    cove("match", "--output", "job", "--answers", "answers.csv")
    ((name, reason),) = [(row["id"], row["reason"]) for row in read("job/unsure.csv") if row["reason"]]
    assert name == "item0/1.png"
    assert "image" in reason

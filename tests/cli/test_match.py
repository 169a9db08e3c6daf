"""`cove match`, from two tables through a person's answers to the lists."""

import csv
import itertools
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import soundfile
from support import HOSTILE, shared_file

from cove_lightning import Matching
from cove_lightning.data.previews import media_of
from cove_lightning.data.schema import make_dataset
from cove_lightning.data.source import Source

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
    0.1,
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
    assert "takes at least 9 answers" in cove(*PROPOSE, warns="never proposed").err
    rows = read("job/review.csv")
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def answered(job, *words):
    return [job[0], *([row[0], word, *row[2:]] for row, word in zip(job[1:], itertools.cycle(words)))]


def test_the_lists_keep_the_users_own_rows_and_need_no_input(cove, job):
    assert not [name for name in job[0] if "score" in name]
    write("job/review.csv", answered(job, "same"))
    for name in ("ours.csv", "theirs.csv"):
        Path(name).unlink()
    assert "at most 10% of the other 24" in " ".join(
        cove("match", "--output", "job", "--answers", "review.csv").out.split()
    )
    matches = sorted(read("job/matches.csv"), key=lambda row: row["probe_id"])
    assert [(row["probe_id"], row["reference_id"]) for row in matches] == [(f"{n:03}", f"t{n:03}") for n in range(36)]
    assert [row["probe_note"].lstrip("'") for row in matches[:8]] == HOSTILE
    assert {row["probe_id"] for row in matches if row["confirmed"] == "yes"} == {row[4] for row in job[1:]}
    odd, *unusable = read("job/unsure.csv")
    assert (odd["id"], odd["text_1"], odd["already_matched_1"]) == ("odd", "RED MUG X100", "yes")
    assert [(row["id"], row["candidate_1"], bool(row["reason"])) for row in unusable] == [
        ("blank", "", True),
        ("null", "", True),
    ]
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
        [row[0].upper(), *row[1:4], f"{int(row[4]):.2E}", *row[5:]] for row in sorted(rows, key=lambda row: row[2])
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
    cove(*PROPOSE[:5], "--output", "other", "--fdr", 0.2, "--review-size", 12, warns="never proposed")
    assert "not of this job's sample" in refusal(rows, "other")
    assert "there is no file" in cove("match", "--output", "job", "--answers", "lost.csv", code=2).err
    assert not Path("job/matches.csv").exists()


@pytest.mark.parametrize("flag", ["--fdr 0.2", "--confidence 0.5", "--review-size 5", "--seed 1", "--data ours.csv"])
def test_the_second_step_cannot_change_the_promise(cove, job, flag):
    assert (
        "would break the promise" in cove("match", "--output", "job", "--answers", "x.csv", *flag.split(), code=2).err
    )


def test_a_second_run_never_overwrites_answers_and_a_changed_input_is_told(cove, job):
    cove(*PROPOSE, warns="never proposed")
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
    assert len(Matching.from_pretrained("job").proposals) == 5


@pytest.mark.slow
def test_two_shops_list_most_of_their_matches(cove):
    folder = shared_file("abt-buy")
    tables = "--data", folder / "Buy.csv", "--references", folder / "Abt.csv", "--encoding", "cp1252"
    cove("match", *tables, "--confidence", 0.95, "--matches", folder / "abt_buy_perfectMapping.csv", "--output", "job")
    true = {(row["idBuy"], row["idAbt"]) for row in read(folder / "abt_buy_perfectMapping.csv")}
    listed = {(row["probe_id"], row["reference_id"]) for row in read("job/matches.csv")}
    assert len(listed & true) >= 0.84 * len(true)
    assert len(listed - true) <= 0.05 * len(listed)


@pytest.fixture
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


def opened(browser, width):
    page, faults = browser.new_page(viewport={"width": width, "height": 700}, offline=True), []
    for event in ("pageerror", "dialog"):
        page.on(event, lambda fault: faults.append(fault))
    page.goto(Path("job/review.html").absolute().as_uri())
    return page, faults


@pytest.mark.slow
@pytest.mark.parametrize("width", [1200, 340])
def test_the_page_by_keyboard_alone(cove, job, browser, width):
    page, faults = opened(browser, width)
    notes = {row["id"]: row["note"] for row in read("ours.csv")}
    for place, row in enumerate(job[1:]):
        shown = page.locator("dd").all_text_contents()
        assert shown == [row[4], row[2], notes[row[4]], row[7], row[3]]
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        if place == 3:
            page.keyboard.press("d")
            page.keyboard.press("ArrowLeft")
            assert page.locator("[aria-pressed=true]").inner_text().startswith("Different")
        page.keyboard.press("u" if place == 7 else "s")
        if place == 5:
            page.reload()
    assert "All are answered" in page.locator("#status").inner_text()
    with page.expect_download() as download:
        page.keyboard.press("Enter")
    download.value.save_as("answers.csv")
    assert [row["answer"] for row in read("answers.csv")] == ["same"] * 7 + ["unsure"] + ["same"] * 4
    cove("match", "--output", "job", "--answers", "answers.csv")
    assert sum(row["confirmed"] == "yes" for row in read("job/matches.csv")) == 11
    assert not faults


@pytest.mark.slow
def test_the_page_shows_pictures_and_can_play_clips(cove, photos, browser):
    cove("match", *photos, "--output", "job")
    page, faults = opened(browser, 800)
    page.wait_for_load_state()
    assert page.evaluate("[...document.images].map((each) => each.naturalWidth)") == [32, 32]
    page.click("text=Same (S)")
    assert page.locator("#status").inner_text() == "Pair 2 of 89. Answered: 1."
    soundfile.write("clip.wav", np.sin(np.arange(88_200) / 9), 44_100)
    (clip,) = media_of(Source(make_dataset("audio", ["clip.wav"], None)), [0]).values()
    seconds = "(url) => new Promise((done) => new Audio(url).oncanplay = (event) => done(event.target.duration))"
    assert page.evaluate(seconds, clip) == pytest.approx(2, abs=0.2)
    assert not faults

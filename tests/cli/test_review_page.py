"""The review page of `cove match` in real browsers. It must never store an answer that nobody gave."""

import csv
import itertools
import json
import re
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from support import HOSTILE

from cove_lightning.cli.main import main
from cove_lightning.data.previews import media_of
from cove_lightning.data.schema import make_dataset
from cove_lightning.data.source import Source
from cove_lightning.report.render import pages

pytestmark = pytest.mark.slow

NAMES = list(map(" ".join, itertools.product(("red", "café", "oak"), ("mug", "lamp"), ("x100", "z27"))))
CONTACT = {"street": "1200 West Harrison Street, Suite 410", "city": "Chicago", "phone": "312 555 0100"}
DESKTOP, PHONE = {"width": 1200, "height": 700}, {"width": 390, "height": 664}
BLOCK_STORAGE = "Object.defineProperty(window, 'localStorage', {get() { throw new DOMException('Denied'); }})"
FILL_STORAGE = "localStorage.full = 'x'.repeat(5 * 2 ** 20 - 10)"
SAME, DIFFERENT = "[data-answer=same]", "[data-answer=different]"


def read(path):
    with Path(path).open(newline="", encoding="utf-8-sig") as stream:
        return [{name.lower(): cell for name, cell in row.items()} for row in csv.DictReader(stream)]


def installed(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"{names[0]} is not installed.")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The folder of a job for two tables whose rows match one to one."""
    folder = tmp_path_factory.mktemp("review")
    for table, spell in (("ours", str.lower), ("theirs", str.upper)):
        rows = [
            [f"{table}{row}", spell(name), HOSTILE[row % len(HOSTILE)], *CONTACT.values()]
            for row, name in enumerate(NAMES)
        ]
        with (folder / f"{table}.csv").open("w", newline="", encoding="utf-8") as stream:
            csv.writer(stream).writerows([["id", "name", "note", *CONTACT], *rows])
    command = "match --data ours.csv --references theirs.csv --output job --cache-dir cache"
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.chdir(folder)
        assert main(command.split()) == 0
    return folder / "job"


@pytest.fixture(scope="module")
def pairs(job):
    """What the job's page shows."""
    return json.loads(re.search("const pairs = (.*);", (job / "review.html").read_text("utf-8"))[1])


@pytest.fixture(scope="module")
def tab():
    """One tab of Chromium. Its clock moves only when a test moves it, however busy the machine is."""
    program = installed("chromium")
    with sync_playwright() as playwright:
        context = playwright.chromium.launch(executable_path=program).new_context(offline=True, has_touch=True)
        context.clock.install(time=0)
        context.clock.pause_at(3600)
        yield context.new_page()


@pytest.fixture
def open_page(tab, job):
    """A function that opens the job's page, or another, with no answers stored."""

    def opened(path=job / "review.html", screen=DESKTOP):
        tab.set_viewport_size(screen)
        tab.goto(path.as_uri())
        return tab

    yield opened
    errors = tab.page_errors()
    opened().evaluate("localStorage.clear()")
    assert not errors


def page_of(pairs, **changes):
    """Writes the page of some pairs, with other values in each row."""
    changed = [pair | {"rows": [row | changes for row in pair["rows"]]} for pair in pairs]
    Path("review.html").write_text(pages.filled("review.html", pairs=changed), "utf-8")
    return Path("review.html").absolute()


def press(page, keys, gap=200):
    for key in keys:
        page.clock.run_for(gap)
        page.keyboard.press(key)


def saved(page):
    """The first letter of each answer that the page saves, or a dash for a gap before the last answer."""
    with page.expect_download() as download:
        page.click("#save")
    return "".join(row["answer"][:1] or "-" for row in read(download.value.path())).rstrip("-")


def test_a_whole_review_by_keyboard_shows_the_rows_as_text_and_is_read_by_the_command(open_page, job, cove):
    page = open_page()
    rows = {row["id"]: list(row.values()) for name in ("ours.csv", "theirs.csv") for row in read(job.parent / name)}
    review = read(job / "review.csv")
    for place, row in enumerate(review):
        assert page.locator("dd").all_text_contents() == rows[row["probe_id"]] + rows[row["reference_id"]]
        if place == 3:
            press(page, ["d", "ArrowLeft"])
            assert page.inner_text("[aria-pressed=true]").startswith("Different")
        press(page, "u" if place == 7 else "s")
        if place == 5:
            page.reload()
    assert "All are answered" in page.inner_text("#status")
    with page.expect_download() as download:
        page.keyboard.press("Enter")
    download.value.save_as(download.value.suggested_filename)
    assert [row["answer"] for row in read("answers.csv")] == ["same"] * 7 + ["unsure"] + ["same"] * (len(review) - 8)
    shutil.copytree(job, "job")
    cove("match", "--output", "job", "--answers", "answers.csv")
    confirmed = {row["probe_id"] for row in read("job/matches.csv") if row["confirmed"] == "yes"}
    assert confirmed == {row["probe_id"] for row in review if row is not review[7]}


@pytest.mark.parametrize(("action", "screen"), [("click", DESKTOP), ("tap", PHONE)])
def test_a_double_click_or_tap_is_one_answer(open_page, action, screen):
    page = open_page(screen=screen)
    hit = getattr(page, action)
    for button, gaps in ((SAME, [700, 0]), (DIFFERENT, [700, 550]), (SAME, [700, 400, 400])):
        for gap in gaps:
            page.clock.run_for(gap)
            hit(button)
    assert page.inner_text("#last") == "Last answer: same, for pair 3."
    assert "Ignored at pair 4" in page.inner_text("#notice")
    assert saved(page) == "sds"


def test_after_a_click_or_a_letter_space_scrolls_and_enter_does_nothing(open_page, pairs):
    page = open_page(page_of(pairs, cells=[["text", "a long text\n" * 200]]))
    press(page, ["Tab", "u", "Enter"])
    page.focus(SAME)
    page.click(DIFFERENT)
    press(page, ["Enter", "Space"], gap=1000)
    expect(page.locator("h2").first).not_to_be_in_viewport()
    assert saved(page) == "ud"


def test_tab_and_enter_answer_and_a_held_key_answers_once(open_page):
    page = open_page()
    press(page, ["Tab", "Enter", "Enter", "Tab"])
    for key in ("Enter", "Space", "u"):
        for _ in range(3):
            page.clock.run_for(700)
            page.keyboard.down(key)
        page.keyboard.up(key)
    assert "held down" in page.inner_text("#notice")
    assert saved(page) == "ssddu"


def test_fast_keys_all_count_but_a_bounce_or_a_finger_on_two_keys_is_visibly_ignored(open_page):
    page = open_page()
    press(page, "sds", gap=20)
    press(page, "ss")
    assert not page.inner_text("#notice")
    press(page, "s", gap=40)
    press(page, "u")
    assert "Ignored at pair 6" in page.inner_text("#notice")
    page.keyboard.down("d")
    press(page, "s", gap=10)
    page.keyboard.up("d")
    assert "Ignored at pair 8" in page.inner_text("#notice")
    assert saved(page) == "sdsssud"


def test_a_job_is_known_by_all_that_it_shows(open_page, pairs):
    page = open_page(page_of(pairs))
    press(page, "sd")
    other = json.loads(json.dumps(pairs))
    other[-1]["rows"][1]["cells"][-1][1] += "1"
    for shown, answers in ((other, ""), (pairs, "sd")):
        page.goto(page_of(shown).as_uri())
        assert saved(page) == answers


def test_two_tabs_share_their_answers_and_clearing_needs_a_confirmation(open_page):
    older = open_page()
    press(older, "ss")
    newer = older.context.new_page()
    newer.goto(older.url)
    press(newer, ["ArrowLeft", "d", "u"])
    expect(older.locator("#status")).to_contain_text("Answered: 3")
    older.once("dialog", lambda dialog: dialog.dismiss())
    older.click("#clear")
    assert saved(older) == "sdu"
    older.once("dialog", lambda dialog: dialog.accept())
    older.click("#clear")
    expect(newer.locator("#status")).to_contain_text("Answered: 0")
    press(newer, "d")
    assert saved(newer) == "---d"
    newer.close()


def test_gaps_are_told_and_one_key_too_many_meets_a_closing_screen(open_page, pairs):
    page = open_page(page_of(pairs[:5]))
    press(page, ["s", "ArrowRight", "s", "ArrowRight", "s", "d"])
    assert "unanswered: 2 of 5" in page.inner_text("#closing")
    assert saved(page) == "s-s-s"
    assert "answers-unfinished.csv, with 2 unanswered" in page.inner_text("#notice")
    assert page.inner_text("#status").startswith("Pair 2 of 5")
    press(page, ["d", "ArrowLeft"])
    assert page.inner_text("#status").startswith("Pair 2 of 5")
    assert saved(page) == "sds-s"
    press(page, "ud")
    assert page.is_visible("#closing")
    assert not page.is_visible("main")
    assert "Ignored" in page.inner_text("#notice")
    assert saved(page) == "sdsus"


@pytest.mark.parametrize("script", [BLOCK_STORAGE, FILL_STORAGE], ids=["blocked", "full"])
def test_without_storage_the_page_says_so_and_asks_before_it_closes(open_page, pairs, script):
    path = page_of(pairs)
    path.write_text(path.read_text("utf-8").replace("<body>", f"<body><script>{script}</script>"), "utf-8")
    page = open_page(path, PHONE)
    page.tap(SAME)
    press(page, "d")
    expect(page.locator("#unkept")).to_be_in_viewport()
    assert saved(page) == "sd"
    press(page, "u")
    page.once("dialog", lambda dialog: dialog.dismiss())
    with page.expect_event("dialog"):
        page.evaluate("location.reload()")
    assert saved(page) == "sdu"


def test_a_phone_has_both_rows_in_view_for_texts_and_for_pictures(open_page, pairs):
    Image.effect_noise((600, 900), 50).save("tall.png")
    (picture,) = media_of(Source(make_dataset("image", ["tall.png"], None)), [0]).values()
    page = open_page(screen=PHONE)
    for changes in ({}, {"media": picture, "cells": [["id", "photos/a_long_name_without_any_space/0001.png"]]}):
        page.goto(page_of(pairs, **changes).as_uri())
        page.tap(SAME)
        for part in (*page.locator("section").all(), page.locator("nav")):
            expect(part).to_be_in_viewport(ratio=1)
        assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.evaluate("[...document.images].map((each) => each.naturalHeight)") == [480, 480]


def test_a_clip_plays_and_its_controls_keep_their_keys(open_page, pairs):
    soundfile.write("clip.wav", np.sin(np.arange(441_000) / 9), 44_100)
    (clip,) = media_of(Source(make_dataset("audio", ["clip.wav"], None)), [0]).values()
    page = open_page(page_of(pairs[:3], media=clip))
    audio = page.locator("audio").first
    expect(audio).to_have_js_property("readyState", 4)
    assert audio.evaluate("(audio) => audio.duration") == pytest.approx(10, abs=0.2)
    audio.focus()
    press(page, ["Space", "ArrowRight"])
    expect(audio).to_have_js_property("paused", False)
    press(page, "d")
    expect(audio).to_have_js_property("readyState", 4)
    audio.click(position={"x": 25, "y": 27})
    expect(audio).to_have_js_property("paused", False)
    press(page, "s")
    assert saved(page) == "ds"


@pytest.fixture
def firefox(tmp_path):
    """Playwright cannot drive a stock Firefox, so this is Mozilla's own driver."""
    from marionette_driver.marionette import Marionette

    downloads = {"browser.download.folderList": 2, "browser.download.dir": str(tmp_path)}
    program = installed("firefox-esr", "firefox")
    driver = Marionette(bin=program, port=0, headless=True, prefs=downloads, workspace=str(tmp_path))
    driver.start_session()
    yield driver
    driver.cleanup()


@pytest.mark.filterwarnings("ignore:'telnetlib' is deprecated")
def test_firefox_keeps_and_saves_answers_from_a_file(firefox, job, pairs):
    from marionette_driver import By, Wait

    def type_keys(keys):
        firefox.actions.sequence("key", "keyboard").send_keys(keys).perform()

    firefox.navigate((job / "review.html").as_uri())
    mouse = firefox.actions.sequence("pointer", "mouse", {"pointerType": "mouse"})
    mouse.click(firefox.find_element(By.CSS_SELECTOR, DIFFERENT)).click().perform()
    type_keys(" u")
    firefox.refresh()
    assert firefox.find_element(By.ID, "status").text == f"Pair 3 of {len(pairs)}. Answered: 2."
    keys = ("sd" * len(pairs))[: len(pairs) - 2]
    type_keys(keys + "u")
    firefox.find_element(By.ID, "save").click()
    rows = Wait(firefox, timeout=30, ignored_exceptions=FileNotFoundError).until(lambda _: read("answers.csv"))
    assert [row["pair"] for row in rows] == [pair["label"] for pair in pairs]
    assert "".join(row["answer"][0] for row in rows) == "du" + keys

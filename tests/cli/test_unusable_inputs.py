"""Inputs that say nothing, cannot be read, or change during a run."""

import csv
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import small_models as small

from cove_lightning import load_data
from cove_lightning.core.doubts import Doubt
from cove_lightning.data import computing
from cove_lightning.encoders.inputs.texts import decode_text

QUICK = "--cache-dir", "cache", "--num-workers", 0
TEXTS = [f"{first} {second}" for first in "abcde" for second in "fghi"]


def write(name, texts):
    Path(name).write_text("id,text\n" + "".join(f"p{row},{text}\n" for row, text in enumerate(texts)))


def rows_of(name):
    return list(csv.DictReader(Path(name).read_text("utf-8-sig").splitlines()))


def listed(message):
    return Path(re.search(r"listed in (\S+)", message)[1]).read_text().splitlines()


def test_only_a_text_that_is_all_marks_is_missing():
    for text in ("nan", " NULL ", "N/A", "n / a", "None", "<NA>", "#N/A", "\\N", "nan nan", "[null]", "-"):
        assert decode_text(text).doubts == [Doubt.MISSING], text
    for text in ("Nancy", "nan bread", "None of these", "0", "kettle nan"):
        assert decode_text(text).doubts == [], text


def test_a_mark_is_never_matched_though_it_was_cached_without_its_flag(cove):
    small.save_bert("model")
    write("ours.csv", [*TEXTS, "nan"])
    cove("enroll", "--data", "ours.csv", "--encoder", "model", "--fpir", 0.2, *QUICK, warns="missing value")
    for path in Path("cache").glob("*/*.flags"):
        path.unlink()
    cove("search", "--gallery", "cove-gallery", "--data", "ours.csv", *QUICK, warns="missing value")
    last = rows_of("cove-matches.csv")[-1]
    assert (last["match"], last["reason"]) == ("", "not searched: it is blank but for a mark of a missing value")


def test_every_empty_row_is_counted_and_listed(cove):
    small.save_bert("model")
    write("ours.csv", TEXTS + [""] * 13)
    enroll = "enroll", "--data", "ours.csv", "--encoder", "model", "--fpir", 0.2, *QUICK
    for printed in (cove(*enroll, code=2), cove(*enroll, "--skip-unreadable")):
        said = printed.out + printed.err
        assert "ours.csv: 13." in said
        assert [line.split()[2] for line in listed(said)] == [f"p{row}:" for row in range(20, 33)]


def test_every_empty_identity_is_counted_and_listed():
    Path("rows.csv").write_text("text,identity\nlost,a\n" + "card,\n" * 12)
    with pytest.raises(ValueError, match="cannot be used: 12") as refusal:
        load_data("rows.csv")
    assert "line 14" in listed(str(refusal.value))[-1]


def test_missing_and_damaged_files_are_counted_together(cove, photos):
    for name in ("item1/0.png", "item2/0.png"):
        Path("photos", name).write_text("not a picture")
    Path("photos/item4/gone.png").symlink_to("nowhere")
    assert len(listed(cove("embed", *photos, code=2).err)) == 3


def test_a_file_that_is_edited_after_hashing_is_not_cached_under_its_old_content(cove, photos, monkeypatch):
    edited = Path("photos/item0/0.png")
    original = edited.read_bytes()
    fill_cache = computing.fill_cache

    def after_an_edit(*arguments):
        shutil.copyfile("photos/item9/0.png", edited)
        return fill_cache(*arguments)

    def embedded():
        cove("embed", *photos)
        with np.load("cove-embeddings.npz") as saved:
            by_name = dict(zip(saved["sample_ids"], saved["embeddings"], strict=True))
        return by_name["item0/0.png"], by_name["item9/0.png"]

    with monkeypatch.context() as patch:
        patch.setattr(computing, "fill_cache", after_an_edit)
        assert np.array_equal(*embedded())
    edited.write_bytes(original)
    assert not np.allclose(*embedded(), atol=1e-4)


def test_verifying_counts_every_unreadable_file(cove, photos):
    cove("calibrate", *photos, "--far", 0.1)
    Path("pairs.csv").write_text("probe,reference\na.png,b.png\nphotos/item0/0.png,a.png\n")
    assert "Unreadable samples: 2" in cove("verify", "--verifier", "cove-verifier", "--pairs", "pairs.csv", code=2).err


def test_an_evaluation_tells_of_cut_texts_once(cove):
    small.save_bert("model")
    rows = [f"{text}{end},{number}" for number, text in enumerate(TEXTS) for end in ("", " a")]
    Path("rows.csv").write_text("\n".join(["text,identity", *rows, "a " * 100 + ",0"]))
    printed = cove("evaluate", "--data", "rows.csv", "--encoder", "model", "--far", 0.2, *QUICK)
    said = " ".join((printed.out + printed.err).split())
    assert (said.count("length limit: 1"), said.count("and so cut")) == (1, 0)

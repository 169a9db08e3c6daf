import csv
import multiprocessing
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
import small_models
from PIL import Image
from support import HOSTILE, write_photos

from cove_lightning import Gallery, Verifier, load_data, load_encoder
from cove_lightning.cli.main import main
from cove_lightning.data.choices import Choices, Naming
from cove_lightning.data.reading import open_source
from cove_lightning.storage import locks

RANDOM = np.random.default_rng(0)
CENTRES = RANDOM.normal(size=(80, 24)).astype(np.float32)
PROBES = (CENTRES + 0.3 * RANDOM.normal(size=CENTRES.shape)).astype(np.float32)
NAMES = [f"{row:03}" for row in range(60)]
MACHINE = ["--cache-dir", "cache", "--num-workers", 0]


def write(name, header, rows):
    with Path(name).open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([header, *rows])


def read(name="cove-matches.csv"):
    with Path(name).open(newline="", encoding="utf-8-sig") as stream:
        return list(csv.DictReader(stream))


def vector_table(name, ids, vectors):
    write(name, ["id", "embedding"], zip(ids, vectors.tolist(), strict=True))


def saved():
    return Gallery.from_pretrained("cove-gallery")


def stored():
    return {path.name: path.read_bytes() for path in Path("cove-gallery").iterdir()}


@pytest.fixture
def gallery(cove):
    vector_table("ours.csv", NAMES, CENTRES[:60])
    printed = cove("enroll", "--data", "ours.csv", "--fpir", 0.1).out
    expected = Gallery(CENTRES[:60], NAMES, fpir=0.1)
    assert expected.assumption[:60] in printed
    assert all(f"{pair.score:.4f}" in printed for pair in expected.threshold_pairs())
    return expected


@pytest.mark.parametrize("kind", ["npy", "npz", "csv", "parquet"])
def test_probes_without_labels_get_the_answers_of_python(gallery, cove, kind):
    np.save("new.npy", PROBES)
    np.savez("new.npz", embeddings=PROBES)
    write("new.csv", ["embedding"], [[each] for each in PROBES.tolist()])
    pyarrow.parquet.write_table(pyarrow.table({"embedding": PROBES.tolist(), "shop": range(80)}), "new.parquet")
    cove("search", "--gallery", "cove-gallery", "--data", f"new.{kind}", "--top-k", 2)
    found, rows = gallery.search(PROBES, top_k=2), read()
    assert found.identities[:60] == NAMES
    assert [row["match"] or None for row in rows] == found.identities
    assert [float(row["p_value"]) for row in rows] == found.p_values.tolist()
    assert [row["candidate_2"] for row in rows] == [each[1].identity for each in found.candidates]
    assert [float(row["score_1"]) for row in rows] == pytest.approx(found.scores.tolist(), abs=1e-6)
    assert [bool(row["reason"]) for row in rows] == [each is None for each in found.identities]
    assert kind != "parquet" or [row["shop"] for row in rows] == list(map(str, range(80)))


def test_every_row_is_answered_and_keeps_its_columns(gallery, cove):
    cells = [PROBES[0].tolist(), "", [0.0] * 24, *PROBES[3:8].tolist()]
    write("new.csv", ["match", "embedding", "identity"], [(*each, "") for each in zip(HOSTILE, cells, strict=True)])
    assert "not searched: 2" in cove("search", "--gallery", "cove-gallery", "--data", "new.csv").err
    rows = read()
    assert [row["match"] for row in rows] == ["000", "", "", *NAMES[3:8]]
    assert ["not searched" in row["reason"] for row in rows] == [False, True, True, *[False] * 5]
    assert [row["input_match"] for row in rows] == [f"'{each}" if each == "=1+1" else each for each in HOSTILE]


def test_an_unreachable_fpir_says_how_many_identities_it_needs(cove):
    vector_table("ours.csv", NAMES, CENTRES[:60])
    assert "needs 199 enrolled identities" in cove("enroll", "--data", "ours.csv").out
    cove("search", "--gallery", "cove-gallery", "--data", "ours.csv", warns="needs 199")
    assert {(row["match"], row["reason"]) for row in read()} == {("", "the gallery's FPIR is unreachable")}


def test_a_change_equals_a_new_gallery_and_a_failed_one_changes_nothing(gallery, cove):
    vector_table("more.csv", ["a", "b"], CENTRES[60:62])
    vector_table("narrow.csv", ["c"], CENTRES[62:63, :5])
    before = stored()
    assert "no identity 'nobody'" in cove("enroll", "--add", "more.csv", "--remove", "nobody", code=2).err
    assert "width 5" in cove("enroll", "--add", "narrow.csv", "--remove", "000", code=2).err
    assert "--fpir belongs to a new" in cove("enroll", "--add", "more.csv", "--fpir", 0.2, code=2).err
    assert stored() == before
    cove("enroll", "--add", "more.csv", "--remove", "000", "001")
    fresh = Gallery(CENTRES[2:62], [*NAMES[2:], "a", "b"], fpir=0.1)
    assert (saved().identities, saved().threshold_pairs()) == (fresh.identities, fresh.threshold_pairs())


def test_merged_names_equal_a_new_gallery(gallery, cove):
    assert "without --merge" in cove("enroll", "--into", "one", code=2).err
    assert "Names merged: 2" in cove("enroll", "--merge", "000", "001", "--into", "one").err
    fresh = Gallery(CENTRES[:60], ["one", "one", *NAMES[2:]], fpir=0.1)
    assert (saved().identities, saved().threshold_pairs()) == (fresh.identities, fresh.threshold_pairs())


def add_one_by_one(barrier, names):
    barrier.wait()
    sys.exit(max(main(["enroll", "--add", f"{name}.csv", "--unsearched"]) for name in names))


@pytest.mark.skipif(sys.platform != "linux", reason="A fork spares each process its imports.")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_two_processes_that_change_a_gallery_at_once_lose_nothing(gallery):
    names, context = [f"new{row}" for row in range(60, 68)], multiprocessing.get_context("fork")
    for row, name in enumerate(names, 60):
        vector_table(f"{name}.csv", [name], CENTRES[row : row + 1])
    barrier = context.Barrier(2)
    workers = [context.Process(target=add_one_by_one, args=(barrier, names[at::2]), daemon=True) for at in (0, 1)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(120)
    assert [worker.exitcode for worker in workers] == [0, 0]
    assert saved().identities == NAMES + names


@pytest.mark.parametrize("strangers", [False, True])
def test_known_matches_calibrate_and_a_chain_to_two_enrolled_rows_does_not(cove, strangers):
    enrolled = np.r_[CENTRES[:60], CENTRES[:1] + 0.1]
    vector_table("ours.csv", [*NAMES, "twin"], enrolled)
    vector_table("theirs.csv", [f"p{row}" for row in range(81)], np.r_[PROBES, PROBES[:1] + 0.1])
    known = [*((NAMES[row], f"p{row}") for row in range(60)), ("twin", "p0"), ("000", "p80")]
    write("known.csv", ["ours", "theirs"], known)
    flags = ["--calibration", "theirs.csv", "--matches", "known.csv", *["--unmatched-are-strangers"] * strangers]
    told = cove("enroll", "--data", "ours.csv", "--fpir", 0.1, *flags).err
    assert "several enrolled identities: 2" in told
    assert "no match names: 20" in told
    given = (PROBES[60:], range(100, 120)) if strangers else (PROBES[1:60], NAMES[1:])
    expected = Gallery(enrolled, [*NAMES, "twin"], fpir=0.1, calibration=given)
    assert (saved().calibrated_on, saved().num_calibration) == (("enrolled", 59), ("strangers", 20))[strangers]
    assert saved().threshold_pairs()[-1].score == expected.threshold_pairs()[-1].score < 0.8


def test_a_cohort_score_equals_that_of_python(cove):
    np.savez("ours.npz", embeddings=CENTRES[:60], identities=NAMES)
    np.save("cohort.npy", CENTRES[60:])
    cove("enroll", "--data", "ours.npz", "--fpir", 0.1, "--score", "snorm", "--cohort", "cohort.npy")
    expected = Gallery(CENTRES[:60], NAMES, fpir=0.1, score="snorm", cohort=CENTRES[60:])
    assert saved().search(PROBES).scores.tolist() == pytest.approx(expected.search(PROBES).scores.tolist())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data texts.csv --confidence 0.9", "only for strangers"),
        ("--data texts.csv --calibration bare.csv", "--unmatched-are-strangers"),
        ("--data texts.csv --calibration ./texts.csv", "given twice"),
        ("--data texts.csv --matches bare.csv", "without --calibration"),
        ("--data texts.csv --score csls", "--cohort"),
        ("--data bare.csv", "has no names"),
        ("--data rounded.csv", "a spreadsheet has rounded"),
        ("--add texts.csv", "no gallery in cove-gallery"),
    ],
)
def test_what_labels_decide_is_refused_before_an_encoder_is_loaded(cove, flags, message):
    write("texts.csv", ["id", "text"], [["a", "one"], ["b", "two"]])
    write("rounded.csv", ["id", "text"], [["1.11E+17", "one"]])
    write("bare.csv", ["text"], [["three"]])
    assert message in cove("enroll", *flags.split(), "--encoder", "./absent", code=2).err
    assert not Path("cove-gallery").exists()


def test_no_input_is_written_over(gallery, cove):
    Path("link.csv").symlink_to("ours.csv")
    before = stored(), Path("ours.csv").read_bytes()
    for output in ("link.csv", "cove-gallery/gallery.json"):
        flags = ["--gallery", "cove-gallery", "--data", "ours.csv", "--output", output]
        assert "would overwrite" in cove("search", *flags, code=2).err
    assert (stored(), Path("ours.csv").read_bytes()) == before


def test_a_gallery_is_pushed_only_when_told_to(gallery, cove, hub):
    assert "--gallery" in cove("push", "cove-gallery", "me/catalogue", code=2).err
    cove("push", "cove-gallery", "me/catalogue", "--gallery")
    assert Gallery.from_pretrained("me/catalogue").identities == NAMES


def test_photos_in_a_flat_folder(photos, cove, monkeypatch):
    cove("enroll", *photos, "--fpir", 0.3)
    write_photos(Path("more"), ["late"], seed=1)
    Path("new").mkdir()
    Path("new/a.png").write_bytes(Path("photos/item7/0.png").read_bytes())
    Path("new/b.png").write_text("not a picture")
    Image.new("RGB", (32, 32), "white").save("new/c.png")
    Path("new/d.png").write_bytes(Path("more/late/1.png").read_bytes())

    def without_the_lock(*arguments):
        assert not locks._held
        return fill_cache(*arguments)

    from cove_lightning.data.computing import fill_cache

    monkeypatch.setattr("cove_lightning.data.computing.fill_cache", without_the_lock)
    cove("enroll", "--add", "more", *MACHINE)
    search = ["search", "--gallery", "cove-gallery", "--data", "new", *MACHINE]
    cove(*search, warns="blank")
    assert [(row["probe"], row["match"], row["reason"]) for row in read()] == [
        ("a.png", "item7", ""),
        ("b.png", "", "not searched: it is empty or cannot be read"),
        ("c.png", "", "not searched: it is blank or silent"),
        ("d.png", "late", ""),
    ]
    assert "would overwrite" in cove(*search, "--output", "new/a.png", code=2).err


def test_texts_with_only_ids_and_probes_in_one_column(cove):
    small_models.save_bert(Path("model"))
    texts = [f"{first} {second}" for first in "abcde" for second in "fghi"]
    write("ours.csv", ["ID", "text"], zip(NAMES, texts, strict=False))
    cove("enroll", "--data", "ours.csv", "--encoder", "model", "--fpir", 0.2, *MACHINE)
    probes = [texts[3], "a, f", "ᚠᚢᚦ ᚨᚱᚲ"]
    Path("new.csv").write_text("Text\n" + "\n".join(probes), encoding="utf-8")
    book = openpyxl.Workbook()
    for cell in ("Text", *probes):
        book.active.append([cell])
    book.save("new.xlsx")
    cove("embed", "--data", "new.csv", "--encoder", "model", "--output", "new.npz", *MACHINE, warns="unknown")
    expected = saved().search(load_encoder("model").embed(probes[:2]))
    for name in ("new.npz", "new.csv", "new.xlsx"):
        cove("search", "--gallery", "cove-gallery", "--data", name, *MACHINE, warns="unknown")
        rows = read()
        assert [float(row["score_1"]) for row in rows[:2]] == pytest.approx(expected.scores.tolist(), abs=1e-3)
        assert (rows[0]["match"], rows[2]["match"], "script" in rows[2]["reason"]) == ("003", "", True)
    assert [row["Text"] for row in rows] == probes

    write("new.csv", ["id", "text"], [["1", ""], ["2", texts[3]]])
    cove("search", "--gallery", "cove-gallery", "--data", "new.csv", *MACHINE)
    assert [(row["match"], "empty" in row["reason"]) for row in read()] == [("", True), ("003", False)]


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ('text\n"two\nlines"\na\ttab\n"a ""b"", c"\n', ["two\nlines", "a\ttab", 'a "b", c']),
        ("text\nfirst\ntext, or call\nlast\n", ["first", "text, or call", "last"]),
        ("Text\n\nid,text\n1,first\n", ["first"]),
    ],
)
def test_one_column_is_told_from_a_title_and_loses_no_row(content, texts):
    Path("new.csv").write_text(content)
    assert open_source("new.csv", Choices(), Naming.PROBES).dataset[:]["text"] == texts


def test_a_labelled_table_is_saved_under_the_ids_that_an_evaluation_gives_it():
    write("all.csv", ["id", "text", "identity"], [[1, "a", "x"], [2, "b", "x"]])
    assert open_source("all.csv", Choices(), Naming.ANY).labels["sample_ids"] == load_data("all.csv")[:]["sample_id"]


@pytest.mark.parametrize("column", ["id", "SKU"])
def test_probes_and_threshold_pairs_are_named_by_their_ids_and_a_tie_is_told(cove, column):
    flags = [] if column == "id" else ["--id-column", column]
    write("ours.csv", [column, "embedding"], zip([*NAMES, "twin"], CENTRES[[*range(60), 0]].tolist(), strict=True))
    write("theirs.csv", [column, "embedding"], [(f"p{row}", PROBES[row].tolist()) for row in range(60, 80)])
    cove(
        "enroll",
        "--data",
        "ours.csv",
        "--calibration",
        "theirs.csv",
        "--unmatched-are-strangers",
        "--fpir",
        0.1,
        *flags,
    )
    assert all(pair.identity.startswith(("p6", "p7")) for pair in saved().threshold_pairs())
    for ids, names in (
        (["007", "b"], ["007", "b"]),
        (["a", "a"], ["a (line 2)", "a (line 3)"]),
        (["a", ""], ["a", "line 3"]),
    ):
        write("new.csv", [column, "embedding"], zip(ids, PROBES[:2].tolist(), strict=True))
        cove("search", "--gallery", "cove-gallery", "--data", "new.csv", *flags)
        assert [row["probe"] for row in read()] == names
    assert [row["reason"] for row in read()] == ["another identity has the same score", ""]


@pytest.mark.parametrize("name", ["bare.npy", "bare.npz", "bare.csv"])
def test_unlabelled_rows_are_offered_an_identity_each(cove, name):
    np.save("bare.npy", CENTRES)
    np.savez("bare.npz", embeddings=CENTRES)
    write("bare.csv", ["embedding"], [[each] for each in CENTRES.tolist()])
    for command in ("calibrate", "enroll"):
        refusal = cove(command, "--data", name, code=2).err
        assert "--identity-per-row" in refusal
        assert "assumes that no two are of one identity" in refusal
        cove(command, "--data", name, "--identity-per-row")
    trials = PROBES[:-1], PROBES[1:]
    assert Verifier.from_pretrained("cove-verifier").rank(*trials).tolist() == Verifier(CENTRES).rank(*trials).tolist()
    np.save("more.npy", -CENTRES[:2])
    cove("enroll", "--add", "more.npy", "--identity-per-row")
    assert len(saved()) == 82


def test_new_data_replaces_a_gallery_only_when_told_to(gallery, cove):
    before = stored()
    write("new.csv", ["id", "text"], [["a", "lost card"]])
    assert "--add" in cove("enroll", "--data", "new.csv", "--encoder", "never-loaded/", code=2).err
    assert stored() == before
    vector_table("new.csv", NAMES[:30], CENTRES[:30])
    cove("enroll", "--data", "new.csv", "--fpir", 0.1, "--replace")
    assert saved().identities == NAMES[:30]


def test_rows_of_a_file_whose_name_was_used_before_are_new_identities(cove):
    def enroll(rows, *flags, code=0):
        np.save("batch.npy", CENTRES[rows])
        return cove("enroll", *flags, "--identity-per-row", code=code)

    Path("other").mkdir()
    np.save("other/batch.npy", CENTRES[75:])
    strangers = ["--calibration", "other/batch.npy", "--unmatched-are-strangers"]
    enroll(slice(40), "--data", "batch.npy", "--fpir", 0.2, *strangers, "--output", "apart")
    assert Gallery.from_pretrained("apart").calibrated_on == "strangers"

    enroll(slice(40), "--data", "batch.npy", "--fpir", 0.1)
    assert "--unsearched" in enroll(slice(40, 60), "--add", "batch.npy", code=2).err
    enroll(slice(40, 60), "--add", "batch.npy", "--unsearched")
    enroll(slice(40, 70), "--add", "batch.npy", "--unsearched")  # the file has grown
    assert len(saved()) == len({each[0].identity for each in saved().search(CENTRES[:70]).candidates}) == 70


def test_a_search_replaces_only_its_own_unchanged_table(gallery, cove):
    vector_table("probes.csv", NAMES[:5], PROBES[:5])
    search, table = ["search", "--gallery", "cove-gallery", "--data", "probes.csv"], Path("cove-matches.csv")
    cove(*search)
    cove(*search, "--top-k", 1)
    assert "candidate_2" not in read()[0]
    for content in (table.read_bytes() + b"my note\n", b"my,own\n"):
        table.write_bytes(content)
        assert "did not write, or that was changed" in cove(*search, code=2).err
        assert table.read_bytes() == content


@pytest.mark.slow
def test_probes_stay_out_of_the_cache_and_a_rehearsal_refuses_no_honest_data(cove, photos, tmp_path):
    write_photos(tmp_path / "others", [f"other{index}" for index in range(12)], each=1, seed=1)
    write_photos(tmp_path / "new", "ab", seed=2)
    cove("enroll", *photos, "--fpir", 0.1, "--score", "csls", "--cohort", "others")
    cove("calibrate", *photos, "--far", 0.1, "--score", "csls", "--cohort", "others")
    cached = set(Path("cache").rglob("*"))
    cove("search", "--gallery", "cove-gallery", "--data", "new", *MACHINE)
    verify = ["verify", "--verifier", "cove-verifier", "new/a/0.png", "new/b/0.png"]
    cove(*verify, code=1)
    assert set(Path("cache").rglob("*")) == cached
    assert not Path("assets").exists()
    assert "did not write" in cove(*verify, "--output", "others/other0/0.png", code=2).err
    cove("enroll", "--add", "new", *MACHINE)
    assert len(saved()) == 32

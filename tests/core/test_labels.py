"""Labels get one treatment, whatever they were read from."""

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from support import write_photos

from cove_lightning import load_data
from cove_lightning.core.labels import as_labels, check_identities

SPELLINGS = ["café 1", " café 1 ", "cafe\u0301 1", "café\u00a01\u200b", "\ufeffcafé 1\t"]


@pytest.mark.parametrize("container", [list, np.array, lambda labels: [label.encode() for label in labels]])
def test_spellings_of_one_label_are_one(container):
    assert as_labels(container([*SPELLINGS, "café 1\0", "007", "NA"]), "labels") == ["café 1"] * 6 + ["007", "NA"]


def test_as_labels_judges_only_types():
    assert as_labels([" ", "1.11E+11", -1, "7.0", 7], "labels") == ["", "1.11E+11", "-1", "7.0", "7"]
    assert as_labels(["a", None, float("nan")], "labels", allow_missing=True) == ["a", "", ""]
    for wrong in (None, 7.0):
        with pytest.raises(ValueError, match="row 1 holds"):
            as_labels(["a", wrong], "labels")


@pytest.fixture(params=["csv", "jsonl", "parquet", "parquet with images", "hub", "folder"])
def load(request, tmp_path):
    """Stores some identities in one of the ways, and loads them."""

    def stored(labels):
        rows = datasets.Dataset.from_dict({"text": [f"t{row}" for row in range(len(labels))], "identity": labels})
        if request.param == "folder":
            return write_photos(tmp_path / "photos", [label or " " for label in labels], each=1)
        if request.param == "parquet with images":
            rows = rows.add_column("image", [{"bytes": b"x", "path": None}] * len(rows))
            rows = rows.cast_column("image", datasets.Image())
        path = tmp_path / f"rows.{request.param.replace('hub', 'parquet').split()[0]}"
        {".csv": rows.to_csv, ".jsonl": rows.to_json, ".parquet": rows.to_parquet}[path.suffix](path)
        if request.param != "hub":
            return path
        request.getfixturevalue("hub").add("me/rows", {"data/test-0.parquet": path.read_bytes()})
        return "me/rows"

    def loader(labels):
        source = stored(labels)
        return lambda **options: sorted(load_data(source, **options)["identity"])

    return loader


@pytest.mark.filterwarnings("error::UserWarning")
def test_every_source_tidies_refuses_and_ignores_alike(load):
    read = load([*SPELLINGS[:4], None, "-1", "7", "7.0"])
    with pytest.raises(ValueError, match=r"is empty.*`ignore_identities`"):
        read()
    with pytest.raises(ValueError, match=r"is 7\.0 and another is 7,"):
        read(ignore_identities=[""])
    assert read(ignore_identities=["", "7.0"]) == ["-1", "7", *["café 1"] * 4]
    assert read(ignore_identities=["", "7.0", -1, 7], max_identities=1) == ["café 1"] * 4


def test_ignoring_an_absent_label_or_all_says_so(tmp_path):
    (tmp_path / "rows.csv").write_text("text,identity,group\na,-1,\nb,x,g\n")
    with pytest.warns(UserWarning, match=r"rows.csv: .* names \['y'\], which no row has"):
        assert list(load_data("rows.csv", ignore_identities=["y", "-1"])["text"]) == ["b"]
    assert list(load_data("rows.csv", ignore_identities="-1")["text"]) == ["b"]
    with pytest.raises(ValueError, match="names every identity"):
        load_data("rows.csv", ignore_identities=["x", "-1"])


def test_rows_without_a_class_keep_their_mark():
    features = datasets.Features(image=datasets.Image(), identity=datasets.ClassLabel(names=[" cat", "dog"]))
    rows = datasets.Dataset.from_dict({"image": [{"bytes": b"x"}] * 3, "identity": [0, -1, 1]}, features)
    rows.to_parquet("some [1].parquet")
    assert list(load_data("some [1].parquet")["identity"]) == ["cat", "-1", "dog"]
    pyarrow.parquet.write_table(rows.data.table.slice(1, 1), "none.parquet")
    with pytest.raises(ValueError, match="Choose a split that has labels"):
        load_data("none.parquet")


@pytest.mark.parametrize("label", ["-1", "#N/A", "NaN", "None", "null", "<NA>", "N/A", "unknown", "#REF!", "\\N"])
def test_a_label_that_names_nobody_is_named(label):
    (warning,) = check_identities(["ann", "1", label, label])
    assert f"add {label!r} to `ignore_identities`" in warning


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", "1.11E+11"], "rounded"),
        (["1,11085E+11"], "rounded"),
        (["1E+12"], "rounded"),
        (["1.2345678901234568e+17"], "rounded"),
        (["7", "8", "7.0"], "split in two"),
        (["-3", "-3,00"], "split in two"),
    ],
)
def test_damaged_ids_are_refused(labels, message):
    with pytest.raises(ValueError, match=message):
        check_identities(labels)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["250", "250.0", "250.1"], "split in two"),
        (["Ann Lee", "ann  lee"], "'Ann Lee' and 'ann  lee'"),
        (["1001", "1 001", "1,001", "1.001E+03", "\uff11001"], "notation: 4"),
    ],
)
def test_ids_that_may_be_right_get_a_warning(labels, message):
    (warning,) = check_identities(labels)
    assert message in warning


@pytest.mark.parametrize(
    "labels",
    [
        ["7", "007", "a", "A", "2E10", "1e+05", "Nancy", "-12", "-²"],
        ["7.0", "8.0"],
        [str(10**15 + each) for each in range(1000)],
        [str(each) for each in np.random.default_rng(0).integers(10**15, 10**18, 5000)],
    ],
)
def test_sound_ids_pass_in_silence(labels):
    assert check_identities(labels) == []

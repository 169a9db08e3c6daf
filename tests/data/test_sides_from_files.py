"""Sides, sessions and joined texts from tables, data sets, saved embeddings and folders."""

from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import pyarrow
import pyarrow.csv
import pyarrow.parquet
import pytest
import safetensors.numpy
from support import NOISY, noisy

from cove_lightning import InputWarning, Report, evaluate, load_data, load_embeddings, split_by_identity
from cove_lightning.core.rows import HEADERS, Rows
from cove_lightning.data.choices import Choices
from cove_lightning.data.hub_datasets import in_schema

COLUMNS = {
    "text": ["a", "b", "c", "d", "e", "f"],
    "more": ["1 x", "", None, " y ", "", "z"],
    "identity": ["p", "p", "p", "p", "q", "q"],
    "side": ["Query", "probe", "query", "GALLERY", "probe", "reference"],
    "session": [1, 2, 1, 2, 1, 2],
}
SIDES = ["probe", "probe", "probe", "reference", "probe", "reference"]
NAMED = {"side_column": "Side", "session_column": "session"}


def write(name, columns=COLUMNS):
    (pyarrow.csv.write_csv if name.endswith("csv") else pyarrow.parquet.write_table)(pyarrow.table(columns), name)
    return name


def test_a_table_can_give_every_kind_of_label():
    assert set(Choices(**NAMED).label_columns) == set(HEADERS.values())


@pytest.mark.parametrize("name", ["rows.csv", "rows.parquet"])
def test_a_column_side_or_session_is_named_until_an_option_reads_it(name):
    with pytest.warns(InputWarning) as caught:
        assert load_data(write(name)).column_names == ["text", "identity", "sample_id"]
    assert [str(each.message).split()[2] for each in caught] == ["side", "session"]
    data = load_data(name, **NAMED)
    assert (data[:]["side"], data[:]["session"]) == (SIDES, list("121212"))
    assert all(part.features == data.features for part in split_by_identity(data, {"a": 0.5, "b": 0.5}).values())


def test_a_hub_data_set_gives_them_too():
    rows = datasets.Dataset.from_dict(COLUMNS).class_encode_column("side")
    with pytest.warns(InputWarning, match="The column (side|session) of it is not read"):
        assert in_schema(rows, Choices(), "it").dataset.column_names == ["text", "identity"]
    found = in_schema(rows, Choices(**NAMED, input_column=["text", "more"]), "it").dataset[:]
    assert (found["side"], found["session"]) == (COLUMNS["side"], list("121212"))
    assert found["text"] == ["a 1 x", "b", "c", "d y", "e", "f z"]


def test_every_label_is_read_under_its_plural():
    labels = {"identities": list("ppppqq"), "sample_ids": list("uvwxyz"), "groups": list("gggghh"), "sides": SIDES}
    labels["sessions"] = list("121212")
    columns = {"text": COLUMNS["text"], **labels}
    hub = in_schema(datasets.Dataset.from_dict(columns), Choices(), "it").dataset
    for data in (load_data(write("rows.csv", columns)), load_data(write("rows.parquet", columns)), hub):
        assert {name: data[:][header] for name, header in HEADERS.items()} == labels
    np.save("rows.npy", np.eye(6))
    with_vectors = write("vectors.csv", labels | {"embedding": list(map(str, np.eye(6).tolist()))})
    for saved in (load_embeddings("rows.npy", labels="rows.csv"), load_embeddings(with_vectors)):
        assert {name: saved[name] for name in HEADERS} == labels


@pytest.mark.filterwarnings("ignore:The column (side|session) of")
def test_several_columns_of_text_are_joined():
    assert load_data(write("rows.csv"), input_column=["more", "text"])[:]["text"] == [
        "1 x a",
        "b",
        "c",
        "y d",
        "e",
        "z f",
    ]
    with pytest.raises(ValueError, match=r"Only texts can be joined.*column more"):
        load_data(write("rows.csv", COLUMNS | {"more": ["a.jpg"] * 6}), input_column=["text", "more"])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"side": ["train", *SIDES[1:]]}, "holds 'train', but a side is probe or reference"),
        ({"session": ["1", "", *"1212"]}, "line 3: session is empty"),
    ],
)
def test_bad_sides_and_sessions_are_refused(change, cause):
    with pytest.raises(ValueError, match=cause):
        load_data(write("rows.csv", COLUMNS | change), **NAMED)


def test_a_limit_counts_within_each_side():
    expected = Counter((identity, side) for identity in "pq" for side in ("probe", "reference"))
    kept = load_data(write("rows.csv"), **NAMED, max_per_identity=1)[:]
    assert Counter(zip(kept["identity"], kept["side"], strict=True)) == expected
    np.savez("rows.npz", embeddings=np.eye(6), identities=COLUMNS["identity"], sides=COLUMNS["side"])
    rows = load_embeddings("rows.npz", max_per_identity=1)
    assert Counter(zip(rows["identities"], rows["sides"], strict=True)) == expected


def test_equal_texts_on_two_sides_have_ids_that_ignore_row_order():
    def ids(step):
        columns = {"text": ["a", "a"], "identity": ["p", "p"], "side": ["probe", "reference"][::step]}
        return load_data(write("rows.csv", columns), side_column="side")[:]["sample_id"][::step]

    assert ids(1) == ids(-1)


def test_saved_embeddings_give_them_by_name():
    def read(name, **options):
        rows = Rows.from_mapping(load_embeddings(name, **options))
        return rows.sides, rows.sessions

    labels = {"identity": COLUMNS["identity"], "sides": COLUMNS["side"], "sessions": COLUMNS["session"]}
    np.savez("rows.npz", embeddings=np.eye(6), **labels)
    assert read("rows.npz") == (SIDES, list("121212"))
    arrays = {"embeddings": np.eye(6), "identities": np.arange(6), "session": np.array(COLUMNS["session"])}
    safetensors.numpy.save_file(arrays, "rows.safetensors")
    assert read("rows.safetensors") == (None, list("121212"))
    vectors = np.eye(6).tolist()
    for name, cells in (("rows.parquet", vectors), ("rows.csv", list(map(str, vectors)))):
        assert read(write(name, {"embedding": cells} | labels)) == (SIDES, list("121212"))
        assert read(name, side_column="sides", session_column="sessions") == (SIDES, list("121212"))


def test_the_command_reads_them(cove):
    (embeddings, identities), sides, sessions = noisy(60, each=4), ["probe", "reference"] * 120, [0, 0, 1] * 80
    write(
        "rows.parquet", {"embedding": embeddings.tolist(), "identity": identities.tolist(), "s": sides, "c": sessions}
    )
    flags = "--data rows.parquet --side-column s --session-column c --far 0.05 --num-calibration 20"
    cove("evaluate", *flags.split())
    expected = evaluate(embeddings, identities, sides=sides, sessions=sessions, **NOISY)
    assert Report.load("cove-output").results == expected.results


def test_folders_name_sessions():
    for name in ("ann/one/1.txt", "ann/one/part/2.txt", "ann/two/1.txt", "bo/one/1.txt"):
        Path("talks", name).parent.mkdir(parents=True, exist_ok=True)
        Path("talks", name).write_text(name)
    data = load_data("talks", session_depth=2)[:]
    assert data["identity"] == ["ann", "ann", "ann", "bo"]
    assert data["session"] == ["ann/one", "ann/one", "ann/two", "bo/one"]
    for options, cause in (
        ({"session_depth": 1}, "`session_depth=2`"),
        ({"session_depth": 3}, "3, such as ann/one/1.txt"),
        ({"session_depth": 2, "side_column": "side"}, "`side_column` does not apply"),
    ):
        with pytest.raises(ValueError, match=cause):
            load_data("talks", **options)

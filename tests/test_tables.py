import json

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import safetensors.torch
from support import noisy, write_photos

from cove_lightning import Report, evaluate, load_data

ROWS = [("zèbre, 1; 2", "007"), ("NA", "7"), ("null", "NA")]
CLEAN = 'text,identity\n"zèbre, 1; 2",007\nNA,7\nnull,NA\n'


def read(tmp_path, content, name="table.csv", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    data = load_data(name, **options)
    return list(zip(data["text"], data["identity"], strict=True))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        'Text; IDENTITY \n"zèbre, 1; 2";007\nNA;7\nnull;NA',
        "text\tidentity\nzèbre, 1; 2\t007\nNA\t7\nnull\tNA\n",
        "Support questions, March\n\n" + CLEAN.replace("NA,7\n", "\n,\nNA,7\n") + ",\n",
        "sep=,\n" + CLEAN.replace("\n", ",,\n"),
        ',text,identity\n0,"zèbre, 1; 2",007\n1,NA,7\n2,null,NA\n',
        CLEAN.replace("NA,7", "text,identity\nNA, 7 "),
    ],
)
def test_a_table_as_people_save_it_gives_the_clean_result(tmp_path, content):
    assert read(tmp_path, content) == ROWS


def test_other_formats_and_encodings(tmp_path):
    records = [{"Text": text, "identity": identity} for text, identity in ROWS]
    assert read(tmp_path, "\n\n".join(map(json.dumps, records)), "table.jsonl") == ROWS
    assert read(tmp_path, CLEAN.encode("cp1252"), encoding="cp1252") == ROWS
    assert (
        read(
            tmp_path,
            CLEAN.replace("text,identity", "Question,Intent Name"),
            input_column="question",
            identity_column="intent_name",
        )
        == ROWS
    )
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a"], "identity": [111085122871]}), "table.parquet")
    assert list(load_data("table.parquet")["identity"]) == ["111085122871"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("cp1252"), "not utf-8 text.*encoding"),
        (CLEAN.encode("utf-16"), "not utf-8 text"),
        (CLEAN.replace("identity", "label"), "no header with the columns identity.*label.*`identity_column`"),
        (CLEAN.replace("text", "question"), "Name one of question, identity as `input_column`"),
        (CLEAN.replace("NA,7", "NA,"), "line 3: identity is empty"),
        (CLEAN.replace("NA,7", "one, two,7"), "line 3: 3 cells under 2 headers"),
        (CLEAN.replace("NA,7", '"open,7'), "line 3.*quote"),
        (CLEAN.replace("NA,7", "NA,1.11085E+11"), "line 3.*spreadsheet has rounded"),
        ("text,identity,Identity\na,b,c\n", "two columns called identity"),
        ("text,identity\n", "no rows"),
    ],
)
def test_an_ambiguous_table_names_the_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


def test_paths_are_relative_to_the_table_and_may_come_from_windows(tmp_path):
    write_photos(tmp_path / "set" / "photos", ["a"])
    (tmp_path / "set" / "list.csv").write_text("File Name,identity,Kind\nphotos\\a\\0.png,x,k\n./photos/a/1.png,y,k\n")
    data = load_data("set/list.csv", group_column="kind")
    assert [(row["sample_id"], row["group"], row["image"].size) for row in data] == [
        (f"photos/a/{each}.png", "k", (32, 32)) for each in (0, 1)
    ]


def test_text_files_are_read_under_any_header(tmp_path):
    (tmp_path / "a.txt").write_text("The content")
    assert read(tmp_path, "document,identity\na.txt,x\n", input_column="document") == [("The content", "x")]


def test_pairs_join_into_identities_and_contradictions_are_counted(tmp_path):
    table = "q1,q2,same\nb,a,1\nb,c,TRUE\na,c,0\nc,d,no\ne,f,yes\n"
    options = {"pair_columns": ["q1", "q2", "same"]}
    with pytest.warns(UserWarning, match="chain of matches: 1, the first on line 4"):
        assert dict(read(tmp_path, table, **options)) == dict(zip("abcdef", "aaadee", strict=True))
    with pytest.raises(ValueError, match="line 5: same is 'maybe'"):
        read(tmp_path, table.replace("no", "maybe"), **options)


def test_labels_that_look_alike_are_one(tmp_path):
    one, other = "caf\u00e9 noir", "cafe\u0301\u00a0noir"
    assert read(tmp_path, f"text,identity\na,{one}\nb,{other}\n") == [("a", one), ("b", one)]
    pairs = f"x;y;same\na;{one};1,00\nb;{other};1.0E+00\n"
    assert [identity for _, identity in read(tmp_path, pairs, pair_columns=["x", "y", "same"])] == ["a"] * 3


def test_a_parquet_file_may_hold_its_images(tmp_path):
    images = [{"bytes": path.read_bytes()} for path in sorted(write_photos(tmp_path / "photos", "ab").glob("*/*"))]
    features = datasets.Features(photo=datasets.Image(), label=datasets.ClassLabel(names=["cat", "dog"]))
    datasets.Dataset.from_dict({"photo": images, "label": [0, 0, 1, 1]}, features).to_parquet("held.parquet")
    data = load_data("held.parquet", identity_column="label")
    assert (list(data["identity"]), data[0]["image"].size) == (["cat", "cat", "dog", "dog"], (32, 32))


@pytest.mark.parametrize("name", ["saved.npz", "saved.safetensors", "saved.parquet"])
def test_saved_embeddings_give_the_result_of_evaluate(cove, name):
    embeddings, identities = noisy()
    names = [f"{each:03}" for each in identities.tolist()]
    np.savez("saved.npz", embeddings=embeddings, identities=names)
    safetensors.torch.save_file({"embeddings": embeddings}, "saved.safetensors", {"identities": json.dumps(names)})
    pyarrow.parquet.write_table(pyarrow.table({"Embedding": embeddings.tolist(), "identity": names}), "saved.parquet")
    cove("evaluate", "--data", name, "--far", 0.05, "--draws", 5, "--output", "out")
    assert Report.load("out").results == evaluate(embeddings, names, far=0.05, draws=5).results


def test_unusable_embeddings_files_name_the_cause(cove, tmp_path):
    np.savez("other.npz", vectors=np.eye(3), identities=np.arange(3))
    np.savez("pickled.npz", embeddings=np.eye(3), identities=np.array(list("abc"), dtype=object))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "other.npz").read_bytes()[:200])
    pyarrow.parquet.write_table(
        pyarrow.table({"embedding": [[1.0], [1.0, 2.0]], "identity": ["a", "b"]}), "ragged.parquet"
    )
    for name, cause in {
        "other.npz": "only vectors",
        "pickled.npz": "astype(str)",
        "cut.npz": "cut short",
        "ragged.parquet": "one length",
    }.items():
        assert cause in cove("evaluate", "--data", name, code=2).err

import csv
import io
import json
import os
import threading
import tracemalloc
import warnings

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import safetensors.torch
from support import noisy, write_photos

from cove_lightning import Report, evaluate, load_data
from cove_lightning.data.choices import Choices
from cove_lightning.data.reading import read_source
from cove_lightning.data.tables import table_files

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
        ("\n", "is empty"),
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


@pytest.mark.filterwarnings("ignore:The matches in")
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
@pytest.mark.slow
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


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-8", "UTF8", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("second", ['"group",text,identity\nh,two,b\n', "Identity,group,text\nb,h,two\n"])
def test_joined_files_may_each_have_a_mark_and_a_header(tmp_path, encoding, second):
    content = f"\ufeffgroup,text,identity\ng,one,a\n\ufeff{second}".encode(encoding)
    assert read(tmp_path, content, encoding=encoding) == [("one", "a"), ("two", "b")]
    assert list(load_data("table.csv", encoding=encoding)["group"]) == ["g", "h"]


def test_marks_in_json_lines_and_under_another_encoding(tmp_path):
    line = '{"text": "é", "identity": 1}\n'.encode("utf-8-sig")
    assert read(tmp_path, line * 2, "table.jsonl", encoding="utf-8") == [("é", "1")] * 2
    with pytest.warns(UserWarning, match="marked as UTF-8"):
        assert read(tmp_path, CLEAN.encode("utf-8-sig"), encoding="cp1252") == ROWS


@pytest.mark.filterwarnings("ignore:.*a row on each line")
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "texts",
    [['"Wait," she said.', "b", "c"], ['"Retro mug', "b", 'screen 27"'], ["a", '"never closed', "c"], ['"', '"', "c"]],
)
def test_a_tsv_without_quoting_has_a_row_on_each_line(tmp_path, texts, order):
    rows = list(zip(texts, "xyz", strict=True))
    content = "".join("\t".join(row[::order]) + "\n" for row in [("text", "identity"), *rows])
    assert read(tmp_path, content, "table.tsv") == rows


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("text", ['"Wait," she said.', "two\nlines", "a\ttab", "def f():\n\treturn 1"])
def test_a_tsv_with_quoting_keeps_its_cells(tmp_path, text, order):
    rows, stream = [(text, "x"), ("b", "y")], io.StringIO()
    csv.writer(stream, delimiter="\t").writerows(row[::order] for row in [("text", "identity"), *rows])
    assert read(tmp_path, stream.getvalue(), "table.tsv") == rows


def test_a_tsv_that_can_be_read_both_ways_or_neither_says_so(tmp_path):
    with pytest.warns(UserWarning, match="a row on each line.*Retro"):
        read(tmp_path, 'identity\ttext\na\t"Retro\nb\t27"\n', "table.tsv")
    with pytest.raises(ValueError, match=r"line 2.*quote"):
        read(tmp_path, 'identity\ttext\na\t"two\nlin', "table.tsv")


def test_a_long_cell_is_read_and_the_limit_of_csv_is_left_alone(tmp_path):
    limit, text = csv.field_size_limit(), "word," * 30_000
    assert read(tmp_path, f'text,identity\n"{text}",a\n') == [(text, "a")]
    with pytest.raises(ValueError, match="two columns"):
        read(tmp_path, "text,text,identity\na,b,c\n")
    assert csv.field_size_limit() == limit < len(text)


def test_a_table_may_come_through_a_pipe(tmp_path):
    os.mkfifo("piped.csv")
    threading.Thread(target=(tmp_path / "piped.csv").write_text, args=(CLEAN,), daemon=True).start()
    assert list(load_data("piped.csv")["identity"]) == ["007", "7", "NA"]


def test_two_columns_of_inputs_are_both_named(tmp_path):
    (tmp_path / "faq.md").write_text("the whole")
    table = "text,identity,file_name\na part,x,faq.md\n"
    with pytest.warns(UserWarning, match="columns file_name and text, and only file_name is read"):
        assert read(tmp_path, table) == [("the whole", "x")]
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert read(tmp_path, table, input_column="text") == [("a part", "x")]


def test_identities_from_pairs_are_only_assumed_to_be_distinct(tmp_path):
    choices, table = Choices(pair_columns=["p", "q", "same"]), "p,q,same\na,b,1\nc,d,1\ne,f,1\na,c,0\nd,b,0\n"
    (tmp_path / "pairs.csv").write_text(table)
    with pytest.warns(UserWarning, match="3 identities, which may not be distinct: no row tells 2 of their 3"):
        assert read_source("pairs.csv", choices).description["assumed_distinct"] == 2
    (tmp_path / "pairs.csv").write_text(table + "e,a,0\nc,f,0\n")
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert read_source("pairs.csv", choices).description["assumed_distinct"] == 0


def test_memory_follows_the_texts_and_not_the_pairs(tmp_path):
    rows = "".join(f"{'question ' * 50}{row % 100},{'answer ' * 50}{row % 99},0\n" for row in range(20_000))
    (tmp_path / "pairs.csv").write_text("p,q,same\n" + rows)
    tracemalloc.start()
    try:
        with pytest.warns(UserWarning, match="may not be distinct"):
            assert len(read_source("pairs.csv", Choices(pair_columns=["p", "q", "same"])).dataset) == 199
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < len(rows) / 3


@pytest.mark.parametrize("name", ["table.csv", "table.parquet"])
def test_the_limit_on_rows(tmp_path, monkeypatch, name):
    (tmp_path / "table.csv").write_text(CLEAN)
    pyarrow.parquet.write_table(pyarrow.table({"text": list("abc"), "identity": list("xyz")}), "table.parquet")
    monkeypatch.setattr(table_files, "MOST_ROWS", 3)
    assert len(load_data(name)) == 3
    monkeypatch.setattr(table_files, "MOST_ROWS", 2)
    with pytest.raises(ValueError, match=f"{name} has more than 2 rows"):
        load_data(name)


@pytest.mark.parametrize("inputs", [{"text": ["a"]}, {"image": [{"bytes": b"x", "path": "a.png"}]}])
def test_a_damaged_parquet_file_is_named(tmp_path, inputs):
    pyarrow.parquet.write_table(pyarrow.table({**inputs, "identity": ["x"]}), "whole.parquet")
    whole = (tmp_path / "whole.parquet").read_bytes()
    for name, content in {"cut": whole[:-20], "empty": b"", "inside": whole[:4] + b"\xff" * 20 + whole[24:]}.items():
        (tmp_path / f"{name}.parquet").write_bytes(content)
        with pytest.raises(ValueError, match=rf"{name}\.parquet: it is cut short, damaged"):
            load_data(f"{name}.parquet")


def test_other_unusable_files_and_idle_options_are_explained(tmp_path):
    np.save("array.npy", np.eye(2))
    with pytest.raises(ValueError, match=r"array\.npy holds embeddings.*load_embeddings"):
        load_data("array.npy")
    with pytest.raises(ValueError, match=r"line 1: text is .* not whole UTF-8"):
        read(tmp_path, '{"text": "\\ud83d", "identity": 1}', "table.jsonl")
    with pytest.raises(ValueError, match="`encoding` is 'ansi-ish'"):
        read(tmp_path, CLEAN, encoding="ansi-ish")
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a"], "identity": ["x"]}), "table.parquet")
    with pytest.warns(UserWarning, match="`encoding` has no effect on .*table.parquet"):
        load_data("table.parquet", encoding="cp1252")


@pytest.mark.parametrize("command", [["evaluate"], ["compare", "--score", "cosine", "csls"]])
def test_a_command_tells_each_doubt_about_pairs_once(cove, tmp_path, command):
    rows = [f"thing {number} red,thing {number} blue,1" for number in range(30)]
    (tmp_path / "pairs.csv").write_text("\n".join(["a,b,same", *rows, "thing 0 blue,thing 0 red,0"]))
    flags = ["--data", "pairs.csv", "--pair-columns", "a", "b", "same", "--encoder", "trigrams", "--far", 0.1]
    printed = cove(*command, *flags)
    said = " ".join((printed.out + printed.err).split())
    assert (said.count("no row tells"), said.count("joined by a chain")) == (1, 1)

"""Tables with an embedding in each row."""

import csv
import json

import numpy as np
import openpyxl
import pytest
import torch
from support import ROOT, run_python

from cove_lightning import load_data, load_embeddings
from cove_lightning.data.choices import Choices
from cove_lightning.data.tables.vectors import holds_vectors

VECTORS = (np.random.default_rng(0).integers(-40, 40, (3, 24)) / 8).astype(np.float32)


def write(path, cells, name="Embedding", **others):
    columns = {name: cells, "identity": [" a", "a", "007"], **others}
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in rows[1:]))
    else:
        with path.open("w", newline="") as stream:
            csv.writer(stream, delimiter="\t" if path.suffix == ".tsv" else ",").writerows(rows)
    return path


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "xlsx"])
@pytest.mark.parametrize(
    "printed",
    [
        lambda vector: json.dumps(vector.tolist()),
        str,
        repr,
        lambda vector: str(vector[None]),
        lambda vector: str(list(vector)),
        lambda vector: str(tuple(vector.tolist())),
        lambda vector: str(torch.tensor(vector, requires_grad=True)),
        lambda vector: "{" + ",".join(map(str, vector)) + "}",
        lambda vector: " ".join(map(str, vector)),
    ],
)
def test_printed_vectors_are_embeddings_and_never_text(tmp_path, suffix, printed):
    path = write(tmp_path / f"rows.{suffix}", [printed(vector) for vector in VECTORS], "features")
    choices = Choices(input_column="Features")
    assert (holds_vectors(path, choices), holds_vectors(path, Choices())) == (True, False)
    found = load_embeddings(path, input_column="Features")
    assert np.array_equal(found.pop("embeddings"), VECTORS)
    assert found == {"identities": ["a", "a", "007"]}
    with pytest.raises(ValueError, match=r"features of .* holds embeddings"):
        load_data(path, input_column="features")


def test_the_usual_name_is_enough_and_all_labels_come_along(tmp_path):
    exact = np.random.default_rng(1).normal(size=(3, 9000)).astype(np.float32)
    for suffix in ("csv", "jsonl"):
        path = write(tmp_path / f"rows.{suffix}", exact.tolist(), group=[1, 1, 2], sample_id=list("xyz"))
        assert holds_vectors(path, Choices())
        found = load_embeddings(path)
        assert np.array_equal(found["embeddings"], exact)
        assert (found["groups"], found["sample_ids"]) == (["1", "1", "2"], list("xyz"))
        with pytest.raises(ValueError, match="holds embeddings"):
            load_data(path)


def test_samples_beside_embeddings_are_read_unless_those_are_named(tmp_path):
    texts = ["[1, 2]", "555 123 4567", "12.5, 13.5"]
    path = write(tmp_path / "rows.csv", VECTORS.tolist(), text=texts)
    held = [holds_vectors(path, Choices(input_column=name)) for name in (None, "text", "embedding")]
    assert held == [False, False, True]
    with pytest.warns(UserWarning, match="columns text and embedding, and only text is read"):
        assert list(load_data(path)["text"]) == texts


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (str(np.linspace(0, 1, 1536)), "printed with '...'"),
        ("[1.0, 2.0, 3.0]", "has 3 numbers, but the first has 2"),
        ("[1.0, 2.", "must be a whole list"),
        ("[1,5 2,5]", "must be a whole list"),
        ("[1.0, NaN]", "missing or infinite"),
        ("", "is empty"),
    ],
)
def test_a_damaged_vector_is_named_by_its_line(tmp_path, cell, message):
    with pytest.raises(ValueError, match=f"rows.csv, line 3: embedding .*{message}"):
        load_embeddings(write(tmp_path / "rows.csv", ["[1, 2]", cell, "[3, 4]"]))


@pytest.mark.parametrize("cell", [str(np.linspace(0, 1, 1536)), str(VECTORS[0].tolist())[:-9]])
def test_vectors_that_were_cut_are_not_text_either(tmp_path, cell):
    with pytest.raises(ValueError, match="holds embeddings"):
        load_data(write(tmp_path / "rows.csv", [cell] * 3, "text"))


@pytest.mark.slow
def test_datasets_is_not_needed(tmp_path):
    path = write(tmp_path / "rows.csv", VECTORS.tolist())
    program = (
        "import sys; sys.modules['datasets'] = None; from cove_lightning import load_embeddings; "
        "print(load_embeddings(sys.argv[1])['embeddings'].shape)"
    )
    assert run_python("-c", program, path, cwd=ROOT).stdout == "(3, 24)\n"

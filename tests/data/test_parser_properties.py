"""Tables, trial lists and answers: any file is read or refused by name, and a file that is written reads back."""

import csv
import io
import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import assume, event, example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from strategies import damaged, encoded, texts, words

from cove_lightning.data.choices import Choices, Naming
from cove_lightning.data.reading import open_source
from cove_lightning.data.tables.answers import Answer, read_answers
from cove_lightning.data.tables.table_files import read_table
from cove_lightning.data.trial_lists import read_trials
from cove_lightning.report.render.pages import to_csv

UTF8 = Choices.encoding
LABELS = [f"job-0123abcd-{number}" for number in (1, 2, 3)]
IDS = words("a", "b", "c", "1", "2")
CELLS = {
    "identity": words("Ann", "ann", "Bo", "7", "007", "-1", "1.0", "1e+17", "NA", ""),
    "text": words("red mug", "blue, tall", 'a 5" nail', "two\nlines", "12", ""),
    "path": words("a.jpg", "b/c.png", "d\\e.wav", "..", "f.txt", ""),
    "embedding": words("[1, 2]", "[0.5 -1e3]", "tensor([1., 2.])", "{1,2}", "[[1, 2]]", "[1, ...]", "[nan, 1]", "[]"),
    "side": words("probe", "reference"),
    "same": words("1", "0", "yes", "1.0", "False"),
    "start": words("0", "1.5", ""),
    "pair": words(*LABELS[:2], LABELS[0].upper()),
    "answer": words("same", "S", "1.0", "Yes", "not sure"),
    **dict.fromkeys(("id", "first", "second", "group", "session", "sample_id"), IDS),
}
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.just("\ud800") | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["bytes", "path"]), inner),
    max_leaves=3,
)
ARROW_COLUMNS = [
    (pyarrow.int64(), st.integers(-(2**63), 2**63 - 1)),
    (pyarrow.float64(), st.floats()),
    (pyarrow.binary(), st.binary(max_size=3)),
    (pyarrow.timestamp("ms"), st.integers(-(2**62), 2**62)),
    (pyarrow.date32(), st.integers(-(2**31), 2**31 - 1)),
    (pyarrow.list_(pyarrow.float32()), st.lists(st.none() | st.floats(width=32), max_size=2)),
]


@pytest.fixture(autouse=True)
def lists_of_faults_stay_in_the_tests_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@contextmanager
def read_or_refused(name, content):
    """Writes a file. An error must be a ValueError that names it, which one that leaks from a library does not."""
    path = Path(name).absolute()
    path.write_bytes(content)
    try:
        yield path
    except ValueError as error:
        if name not in str(error):
            raise
        event("refused")
    else:
        event("read")


def as_delimited(rows, **dialect):
    stream = io.StringIO()
    csv.writer(stream, **dialect).writerows(rows)
    return stream.getvalue()


def as_json_lines(header, rows):
    return "".join(json.dumps(dict(zip(header, row, strict=True))) + "\n" for row in rows)


def as_parquet(header, columns):
    stream = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(list(columns), names=header), stream)
    return stream.getvalue()


def as_workbook(rows):
    book, stream = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append([openpyxl.cell.cell.ILLEGAL_CHARACTERS_RE.sub("", cell) for cell in row])
    book.save(stream)
    return stream.getvalue()


@st.composite
def table_files(draw, *needed):
    """The name and the bytes of a table in any format, which has the needed columns unless it is damaged."""
    header = draw(st.permutations([*needed, *draw(st.lists(st.sampled_from(sorted(CELLS)), max_size=2))]))
    rows = draw(st.lists(st.tuples(*map(CELLS.get, header)).map(list), min_size=1, max_size=5))
    suffix = draw(st.sampled_from([".csv", ".csv", ".tsv", ".jsonl", ".parquet", ".xlsx"]))
    odd = draw(st.integers(0, len(header)))  # a column that may hold other things than text
    if suffix == ".parquet":
        columns = list(map(pyarrow.array, zip(*rows, strict=True)))
        if odd < len(header):
            kind, values = draw(st.sampled_from(ARROW_COLUMNS))
            columns[odd] = pyarrow.array([draw(st.none() | values) for _ in rows], kind)
        return f"table{suffix}", draw(damaged(st.just(as_parquet(header, columns))))
    if suffix == ".jsonl":
        if odd < len(header):
            draw(st.sampled_from(rows))[odd] = draw(json_values)
        return f"table{suffix}", draw(encoded(damaged(st.just(as_json_lines(header, rows)))))
    # A title may stand above the header, and joined files repeat theirs.
    lines = [*draw(st.lists(st.lists(texts, max_size=2), max_size=1)), header, *rows]
    lines += draw(st.sampled_from([[], [], [header[::-1], rows[0][::-1]]]))
    if suffix == ".xlsx":
        return f"table{suffix}", draw(damaged(st.just(as_workbook(lines))))
    delimiter = "\t" if suffix == ".tsv" else draw(st.sampled_from(",;|"))
    unquoted = "\n".join(map(delimiter.join, lines))
    text = st.sampled_from([as_delimited(lines, delimiter=delimiter), unquoted])
    return f"table{suffix}", draw(encoded(damaged(text)))


def with_endless_date(header, row):
    """A Parquet file whose last column has the date that a database exports for "infinity"."""
    return "table.parquet", as_parquet(
        header, [*([cell] for cell in row), pyarrow.array([2**31 - 1], pyarrow.date32())]
    )


def test_a_date_that_python_cannot_hold_is_no_fault_in_a_column_that_is_not_read():
    name, content = with_endless_date(["identity", "text", "expires"], ["Ann", "a mug"])
    Path(name).write_bytes(content)
    assert open_source(name, Choices()).labels["identities"] == ["Ann"]


@pytest.mark.filterwarnings("ignore::cove_lightning.COVEWarning")
class TestAnyFileIsReadOrRefused:
    @given(
        st.sampled_from(["text", "path", "embedding"]).flatmap(lambda inputs: table_files("identity", inputs)),
        st.sampled_from(Naming),
    )
    def test_samples(self, file, naming):
        with read_or_refused(*file) as path:
            source = open_source(path, Choices(), naming)
            assert len(source) > 0
            assert all(len(column) == len(source) for column in source.labels.values())

    @given(table_files("first", "second", "same"))
    @example(with_endless_date(["first", "second", "same"], ["a", "b"]))
    def test_pairs(self, file):
        with read_or_refused(*file) as path:
            source = open_source(path, Choices(pair_columns=("first", "second", "same")))
            assert 0 < len(source) <= 2 * source.description["pairs"]

    @given(table_files("first", "second"), st.sampled_from([None, ("first", "second")]))
    @example(with_endless_date(["first", "second", "expires"], ["a", "c"]), None)
    def test_matches(self, file, columns):
        Path("probes.csv").write_text("id,text\na,x\nb,y\nc,z\n1,w\n")
        Path("references.csv").write_text("id,text\nc,z\n1,x\n2,y\n")
        with read_or_refused(*file) as path:
            choices = Choices(references="references.csv", matches=str(path), match_columns=columns)
            assert len(set(open_source("probes.csv", choices).labels["identities"])) < 7

    @given(table_files("pair", "answer"), st.integers(1, 2))
    @example(with_endless_date(["pair", "answer"], LABELS[:1]), 1)
    def test_answers(self, file, count):
        with read_or_refused(*file) as path:
            assert [type(answer) for answer in read_answers(path, LABELS[:count], UTF8)] == [Answer] * count

    @given(encoded(damaged(st.deferred(lambda: trial_lists().map(lambda drawn: drawn[0])))))
    def test_trial_lists(self, content):
        with read_or_refused("trials.txt", content) as path:
            listed = read_trials(path, UTF8)
            assert listed.pairs.shape == (len(listed.same), 2)
            assert set(listed.pairs.ravel()) == set(range(len(listed.names)))
            assert listed.folds is None or len(listed.folds) == len(listed.same)


WRITERS = {
    "ours.csv": to_csv,
    "semicolons.csv": lambda header, rows: as_delimited([header, *rows], delimiter=";").encode(),
    "quoted.tsv": lambda header, rows: as_delimited([header, *rows], delimiter="\t", quoting=csv.QUOTE_ALL).encode(),
    "table.jsonl": lambda header, rows: as_json_lines(header, rows).encode(),
    "table.parquet": lambda header, rows: as_parquet(header, map(list, zip(*rows, strict=True))),
}
# A byte-order mark at the start of a line is dropped, since each of several joined files may bring one.
unmarked = texts.map(lambda text: text.replace("\ufeff", ""))


@given(st.sampled_from(sorted(WRITERS)), st.lists(st.tuples(unmarked, unmarked), min_size=1, max_size=5))
def test_a_written_table_reads_back(name, cells):
    """Cells are trimmed, and we write an apostrophe before one that a spreadsheet would run."""
    rows = [(text, str(number), note) for number, (text, note) in enumerate(cells)]
    Path(name).write_bytes(WRITERS[name](["text", "id", "note"], rows))
    table = read_table(Path(name), ["id"], "", UTF8)
    for key, written in zip(("text", "id", "note"), zip(*rows, strict=True), strict=True):
        for cell, found in zip(written, table.texts(key, required=False), strict=True):
            forms = [cell, f"'{cell}"] if name == "ours.csv" else [cell]
            assert found in [form.replace("\r\n", "\n").strip() for form in forms]


PRINTERS = {
    "JSON": lambda row: json.dumps(row.tolist()),
    "tuple": lambda row: str(tuple(row.tolist())),
    "NumPy scalars": lambda row: str(list(row)),
    "NumPy": lambda row: np.array2string(row, floatmode="unique", max_line_width=30),
    "database": lambda row: "{" + ",".join(map(str, row)) + "}",
}
finite = st.floats(width=32, allow_nan=False, allow_infinity=False)


@pytest.mark.filterwarnings("ignore::cove_lightning.InputWarning")
@given(
    arrays(np.float32, array_shapes(min_dims=2, max_dims=2, min_side=2), elements=finite),
    st.sampled_from(sorted(PRINTERS)),
)
def test_printed_embeddings_read_back(matrix, form):
    Path("table.csv").write_bytes(to_csv(["identity", "embedding"], enumerate(map(PRINTERS[form], matrix))))
    assert np.array_equal(open_source("table.csv", Choices()).embeddings, matrix)


@given(
    st.lists(st.tuples(st.sampled_from(Answer), texts), min_size=3, max_size=3), st.permutations(range(3)), st.data()
)
def test_written_answers_read_back_in_any_order_and_beside_any_text(answers, order, data):
    name = data.draw(st.sampled_from(sorted(WRITERS)))
    rows = [(LABELS[row], answers[row][1], answers[row][0].value) for row in order]
    Path(name).write_bytes(WRITERS[name](["pair", "text", "answer"], rows))
    assert read_answers(Path(name), LABELS, UTF8) == [answer for answer, _ in answers]


@st.composite
def trial_lists(draw):
    """The text of a list in one of the three forms, and the probe, reference and label of each of its trials."""
    form, gap = draw(st.sampled_from(["VoxCeleb", "Kaldi", "LFW"])), draw(st.sampled_from([" ", "\t", "  "]))
    names = st.lists(st.sampled_from("ab01/.-é"), min_size=1, max_size=3).map("".join)
    folds, each = draw(st.integers(1, 2)), draw(st.integers(1, 2))
    lines, trials = [[folds, each]] if form == "LFW" else [], []
    yes, no = draw(st.sampled_from([("target", "nontarget"), ("TGT", "IMP"), (1, 0)]))
    for same in ([True] * each + [False] * each) * folds:
        probe, reference = draw(names), draw(names)
        if form == "LFW":
            one, other = draw(st.integers(1, 12)), draw(st.integers(1, 12))
            lines.append([probe, one, other] if same else [probe, one, reference, other])
            probe, reference = f"{probe}_{one:04}", f"{probe if same else reference}_{other:04}"
        else:
            lines.append(
                [int(same), probe, reference] if form == "VoxCeleb" else [reference, probe, yes if same else no]
            )
        trials.append((probe, reference, same))
    ending = draw(st.sampled_from(["\n", "\r\n", "\n\n"]))
    return "".join(gap.join(map(str, line)) + ending for line in lines), trials


@given(trial_lists())
def test_a_written_trial_list_reads_back(drawn):
    text, trials = drawn
    # Where both ends of every line could be the label, the list is refused.
    assume(not all({line.split()[0], line.split()[-1]} <= {"0", "1"} for line in text.splitlines() if line))
    Path("trials.txt").write_bytes(text.encode())
    listed = read_trials(Path("trials.txt"), UTF8)
    assert [
        (*(listed.names[each] for each in pair), same) for pair, same in zip(listed.pairs, listed.same, strict=True)
    ] == trials

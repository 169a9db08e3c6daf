"""A table of probes, one of references, and their matches."""

import json
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet
import pytest
import small_models
from support import shared_file

from cove_lightning import IdentityDataModule, Report, load_data, load_embeddings, load_encoder
from cove_lightning.data.choices import Choices
from cove_lightning.data.reading import read_source
from cove_lightning.hub.remote import without_local_names

PROBES = "id,name,about\np1,mug,blue\np2,cup,\np3,pan,steel\np4,pot,clay\n"
REFERENCES = "id,name,about\nr1,café mug,\nr2,wok,iron\nr3,frying pan,\nr4,lid,\n"
MATCHES = "theirs,ours\nr1,p1\nr1,p2\nr2,p3\nr3,p3\n"
IDENTITIES = [{"probe:p1", "probe:p2", "reference:r1"}, {"probe:p3", "reference:r2", "reference:r3"}]
NUMBERED = "id,name\n0,a\n1,b\n2,c\n"
OPTIONS = {"references": Path("references.csv"), "matches": "matches.csv", "input_column": "name"}


def read(probes=PROBES, references=REFERENCES, matches=MATCHES, **options):
    for name, text in (("probes", probes), ("references", references), ("matches", matches)):
        Path(f"{name}.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_data("probes.csv", **OPTIONS | options)[:]


def joined(data):
    members = {}
    for identity, sample in zip(data["identity"], data["sample_id"], strict=True):
        members.setdefault(identity, set()).add(sample)
    return [each for each in members.values() if len(each) > 1]


def test_chains_of_matches_are_identities_and_other_rows_stand_alone():
    data = read(input_column=["name", "about"])
    assert data["text"] == ["mug blue", "cup", "pan steel", "pot clay", "café mug", "wok iron", "frying pan", "lid"]
    assert (joined(data), len(set(data["identity"]))) == (IDENTITIES, 4)
    assert data["side"] == ["probe"] * 4 + ["reference"] * 4
    assert data["matched"] == [True, True, True, False] * 2


@pytest.mark.parametrize(
    ("matches", "options"),
    [
        ("Known matches,,\n\nA;B\np3;r3\np3;r2\nA;B\np2;r1\np1;r1\np1;r1\n", {}),
        (",ours,theirs,Label\n0,p1,r1,1\n1,p2,r1,1.0\n2,p3,r2,yes\n3,p3,r3,1\n4,p4,r4,0\n", {}),
        ("a,b,ok\np1,r1,1\np2,r1,1\np3,r2,1\np3,r3,1\np4,r4,0\n", {"match_columns": ["a", "b", "ok"]}),
        ("a,b,fold\np1,r1,1\np2,r1,0\np3,r2,1\np3,r3,1\n", {"match_columns": ["a", "b"]}),
    ],
)
def test_match_tables_as_people_keep_them(matches, options):
    assert read(matches=matches, **options) == read()


def test_tables_that_are_both_numbered_from_0_need_their_columns_named():
    tables = NUMBERED, NUMBERED, "left,right,label\n0,1,1\n1,2,1\n2,0,0\n"
    with pytest.raises(ValueError, match=r"left and right, or right and left.*`match_columns`"):
        read(*tables)
    assert joined(read(*tables, match_columns=["right", "left"])) == [
        {"probe:1", "reference:0"},
        {"probe:2", "reference:1"},
    ]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"matches": MATCHES + "r9,p4\n"}, r"theirs .*references.csv lacks: 1, such as 'r9', the first on line 6"),
        ({"matches": MATCHES + ",p4\n"}, "line 6: theirs is empty"),
        ({"matches": "a,b\nx,y\n"}, r"such as 'p1'.*a \('x'\).*`id_column`"),
        ({"matches": MATCHES.partition("\n")[2]}, "Put a header above"),
        ({"matches": "a,b,ok\np1,r1,1\np4,r4,0\n"}, "ok may say which rows"),
        ({"matches": "a,b,label\np1,r1,0.7\n"}, "line 2: label is '0.7'"),
        ({"matches": "a,b,label\np1,r1,0\n"}, "No row"),
        ({"match_columns": ["theirs", "ours"]}, "They are ids of .*references.csv"),
        ({"match_columns": "ours"}, "`match_columns` names"),
        ({"probes": PROBES + "p1,jar,\n"}, "line 6: id is 'p1', as on line 2"),
        ({"probes": PROBES.replace("id,", "sku,")}, "`id_column`"),
        ({"input_column": ["name", "abut"]}, "Neither .* has the column abut"),
        ({"references": "id,name\nr1,a.jpg\n"}, "one encoder must embed both"),
    ],
)
def test_what_cannot_be_trusted_is_refused(given, cause):
    with pytest.raises(ValueError, match=cause):
        read(**given)


def test_the_tables_may_differ_in_names_encoding_and_format():
    clean, renamed = read(), REFERENCES.replace("id,name", "sku,title")
    with pytest.warns(UserWarning, match="only the other table's is read"):
        assert read(references=renamed, id_column=["id", "sku"], input_column=["name", "title"]) == clean
    western = REFERENCES.encode("cp1252")
    with pytest.raises(ValueError, match="this table alone, that option is `reference_encoding`"):
        read(references=western)
    assert read(references=western, encoding="cp1252") == read(references=western, reference_encoding="cp1252") == clean
    pyarrow.parquet.write_table(pyarrow.csv.read_csv("matches.csv"), "matches.parquet")
    assert load_data("probes.csv", **OPTIONS | {"matches": "matches.parquet"}, encoding="cp1252")[:] == clean


def test_a_row_with_no_text_is_refused_when_it_is_embedded():
    assert joined(read(probes=PROBES + "Total,,\n")) == IDENTITIES
    with pytest.raises(ValueError, match="probe:Total"):
        load_embeddings("probes.csv", encoder=load_encoder("trigrams"), **OPTIONS)


def test_the_options_belong_to_the_data_and_its_files_stay_private():
    read()
    choices = Choices(**OPTIONS)
    assert choices.for_other_sources == Choices(input_column="name")
    assert ".csv" not in json.dumps(without_local_names(read_source("probes.csv", choices).description))
    with pytest.raises(ValueError, match="go together"):
        load_data("probes.csv", references="references.csv")
    with pytest.raises(ValueError, match="its own impostor"):
        load_data("references.csv", **OPTIONS)


@pytest.mark.download
@pytest.mark.slow
@pytest.mark.long
def test_two_shops_as_published(cove):
    folder = shared_file("abt-buy")
    files = {"data": "Buy.csv", "references": "Abt.csv", "matches": "abt_buy_perfectMapping.csv"}
    command = ["evaluate", *(f"--{flag}={folder / name}" for flag, name in files.items()), "--input-column", "name"]
    command += ["--far", "1e-3", "--encoder", "sentence-transformers/all-MiniLM-L6-v2", "--cache-dir", "cache"]
    assert "--encoding" in cove(*command, code=2).err
    cove(*command, "--encoding", "cp1252", "--num-workers", "0")
    report = Report.load("cove-output")
    assert (report.counts.samples, report.settings.num_calibration) == (2173, 538)
    assert report.result(1e-3).tar == pytest.approx(0.56, abs=0.02)


def test_training_data_is_read_without_the_match_table():
    read()
    small_models.save_bert("model")
    Path("train.csv").write_text("name,identity\nfork,x\nspoon,y\n")
    data = IdentityDataModule("probes.csv", train="train.csv", encoder=load_encoder("model"), data_options=OPTIONS)
    assert sorted(next(iter(data.train_dataloader()))["identities"]) == ["x", "y"]
    assert len(data.val_dataloader().dataset) == 8

"""What `cove verify` takes for a text, and what it says and writes."""

import csv
import json
import re
from pathlib import Path

import pytest
import small_models
from PIL import Image
from record_release import verify_arguments
from support import ROOT, run_python

from cove_lightning.cli import console
from cove_lightning.cli.main import main
from cove_lightning.cli.parser import command_parsers
from cove_lightning.deploy.verifier import trials
from cove_lightning.deploy.verifier.pair_inputs import SHARED

STORED = ROOT / "tests/stored/releases/0.1.0/text"
VERIFY = list(map(str, verify_arguments(STORED)))


@pytest.fixture(autouse=True)
def some_files(isolated):
    Path("t").mkdir()
    for name in ("t/a.txt", "t/b", "notes"):
        Path(name).write_text("lost card")


def write_pairs(*pairs):
    with Path("p.csv").open("w", newline="") as table:
        csv.writer(table).writerows([("probe", "reference"), *pairs])
    return *VERIFY, "--pairs", "p.csv"


@pytest.mark.parametrize(
    "pair",
    [
        *((name, "lost card") for name in ("t/a.txt", "t/b", "t\\b", '"t/b"', "notes", "missing.TXT", "call.wav")),
        ("lost card", "https://example.com/1.jpg"),
        ("meeting notes.txt", "meeting note.txt"),
    ],
)
def test_a_file_that_exists_or_has_a_media_suffix_is_refused_as_a_text(cove, pair):
    assert "names a file" in cove(*write_pairs(("a", "b"), pair), code=2).err


def test_ordinary_texts_pass(cove):
    texts = ["and/or", "/help", "t", "Node.js", "www.example.com/index.html", "open photo.jpg", "a " * 20]
    printed = cove(*write_pairs(*((text, "lost card") for text in texts)), "--json", code=1)
    assert len(printed.out.splitlines()) == len(texts)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b" \n", "is empty"), (b"caf\xe9", "not UTF-8"), ("card".encode("utf-16-le"), "not UTF-8"), (None, "No such")],
)
def test_a_text_file_that_cannot_be_read_is_named(cove, content, cause):
    if content:
        Path("bad.txt").write_bytes(content)
    assert re.search(f"bad.txt: .*{cause}", cove(*VERIFY, "--text-files", "t/a.txt", "bad.txt", code=2).err)


def test_no_column_and_no_input_is_lost(cove):
    Path("p.csv").write_text("a,b,score,input_score,probe\nt\\a.txt,t/b,1,2,3\n")
    table = *VERIFY, "--pairs", "p.csv", "--pair-columns", "a", "b"
    assert "--text-files" in cove(*table, code=2).err
    for output in ("p.csv", "t/b"):
        assert "would overwrite" in cove(*table, "--text-files", "--output", output, code=2).err
    cove(*table, "--text-files", "--output", "d.csv")
    (row,) = csv.DictReader(Path("d.csv").read_text("utf-8-sig").splitlines())
    assert [row[key] for key in ("decision", "input_input_score", "input_score", "input_probe")] == ["accept", *"123"]


def test_a_pair_that_the_encoder_cannot_tell_apart_is_rejected_with_a_reason(cove):
    small_models.save_bert("model")
    Path("texts.csv").write_text("text,identity\n" + "".join(f"{each},{each}\n" for each in "abcdefghij"))
    cove("calibrate", "--data", "texts.csv", "--encoder", "model", "--far", 0.1, "--num-workers", 0)
    reasons = {
        "Lost  card,lost card": "",
        "lost cárd,lost card": "",
        "бета гиря a,бета гиря a": "",
        "бета,бета": "the probe has no token that the encoder knows",
        "lost card,\u200b": "the reference is blank or silent",
        "lost card бета,lost card гиря": SHARED,
        f"{'a ' * 70}b,{'a ' * 70}c": SHARED,
        f"{'a ' * 70}b,{'a ' * 70}b": "",
    }
    Path("p.csv").write_text("\n".join(["probe,reference", *reasons]), encoding="utf-8")
    verify = "verify", "--verifier", "cove-verifier", "--pairs", "p.csv"
    rows = map(json.loads, cove(*verify, "--json", code=1, warns="'бета'").out.splitlines())
    assert [(row["decision"], row["reason"]) for row in rows] == [
        ("reject" if reason else "accept", reason) for reason in reasons.values()
    ]


def test_blank_images_are_rejected_whatever_their_p_value(cove, photos):
    cove("calibrate", *photos, "--far", 0.1)
    for name, size in (("small.png", 40), ("large.png", 90)):
        Image.new("RGB", (size, size), "white").save(name)
    verify = "verify", "--verifier", "cove-verifier", "small.png", "large.png"
    row = json.loads(cove(*verify, "--json", code=1, warns="blank").out)
    assert (row["decision"], row["reason"], row["p_value"] < 0.1) == ("reject", "the probe is blank or silent", True)
    assert "blank" in cove(*verify, code=1, warns="blank").out


def test_chunks_change_no_decision(capsys, monkeypatch):
    found = []
    for values in (trials.CHUNK_VALUES, 48):
        monkeypatch.setattr(trials, "CHUNK_VALUES", values)
        assert main([*VERIFY, "--pairs", str(STORED / "pairs.csv")]) == 1
        found.append(list(map(json.loads, capsys.readouterr().out.splitlines())))
    assert (len(found[0]), found[0]) == (8, found[1])


def test_options_that_do_nothing_say_so(cove, hub):
    said = cove(*VERIFY, "card", "card", "--gallery-size", 5, "--encoding", "cp1252").err
    assert re.findall(r"(\S+) has no effect", said) == ["--gallery-size", "--encoding"]
    threshold = ["--far", 0.3, "--threshold", "--batch-size", 2]
    said = cove("verify", "--verifier", STORED / "verifier", *threshold, warns="depends on only 3").err
    assert re.findall(r"(\S+) has no effect", said) == ["--batch-size"]
    said = cove("push", STORED / "verifier", "me/model", "--verifier", "--name", "x").err
    assert re.findall(r"(\S+) has no effect", said) == ["--name"]


@pytest.mark.parametrize("command", command_parsers())
def test_no_message_names_a_flag_that_the_command_lacks(command, monkeypatch):
    monkeypatch.setattr(console, "RUNNING", console.Running(command))
    source = "\n".join(path.read_text() for path in (ROOT / "cove_lightning").rglob("*.py"))
    spelled = console.as_flags(" ".join(re.findall(r"`[a-z_]+(?:=[^`]+)?`", source)))
    flags = set(re.findall(r"--[a-z-]+", spelled))
    assert flags
    assert flags <= set(re.findall(r"--[a-z-]+", command_parsers()[command].format_help()))


@pytest.mark.slow
def test_verifying_texts_needs_no_library_of_images_or_data(cove):
    small_models.save_bert(Path("model"))
    Path("texts.csv").write_text("text\n" + "".join(f"{first} {second}\n" for first in "abcd" for second in "efgh"))
    cove("calibrate", "--data", "texts.csv", "--identity-per-row", "--encoder", "model", "--far", 0.1)
    program = "import sys, cove_lightning.cli.main as cli; sys.modules.update(timm=None, datasets=None); cli.main()"
    printed = run_python("-c", program, "verify", "--verifier", "cove-verifier", "lost card", "lost card").stdout
    assert "accept" in printed

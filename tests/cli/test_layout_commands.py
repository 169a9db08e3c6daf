"""`cove calibrate`, `verify` and `audit` with a stored promise, templates and groups."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from support import write_photos

from cove_lightning import Verifier, hub_model, load_encoder

VERIFY = "verify", "--verifier", "cove-verifier"


def test_a_single_far_is_remembered_with_its_confidence(cove, photos, tmp_path):
    assert "promise of FAR 0.2 at confidence 0.6" in cove("calibrate", *photos, "--far", 0.2, "--confidence", 0.6).err
    write_photos(tmp_path / "new", "ab", seed=1)
    verifier, pair = Verifier.from_pretrained("cove-verifier"), ("new/a/0.png", "new/a/1.png")
    expected = verifier.explain(*load_encoder(verifier.encoder).embed(pair).chunk(2))
    found = json.loads(cove(*VERIFY, *pair, "--json", code=int(not expected.accepted)).out)
    assert (found["p_value"], bool(found["reason"])) == (expected.p_value.item(), expected.over_cap.item())
    cove(*VERIFY, *pair, "--far", 0.5, warns="Leave --far and --confidence out")
    printed = cove(*VERIFY, "--threshold", warns="depends on only 3 calibration pairs").out
    with pytest.warns(UserWarning, match="depends on only 3"):
        assert float(printed) == pytest.approx(verifier.cosine_threshold(), abs=1e-6)
    cove("calibrate", *photos, "--far", 0.2, 0.1)
    assert "Give the FAR to keep as --far" in cove(*VERIFY, *pair, code=2).err


def test_templates_are_pooled_from_the_samples_given(cove, photos, tmp_path):
    cove("calibrate", *photos, "--far", 0.1, "--template-size", 2)
    write_photos(tmp_path / "new", "a", each=3, seed=1)
    verifier, samples = Verifier.from_pretrained("cove-verifier"), [f"new/a/{index}.png" for index in range(3)]
    embeddings = load_encoder(verifier.encoder).embed(samples)
    score = verifier.explain(embeddings[:1], verifier.template(embeddings[1:])).score.item()
    Path("pairs.csv").write_text(f"probe,reference,reference_2\n{','.join(samples)}\n")
    for given in (samples, ["--pairs", "pairs.csv"]):
        assert json.loads(cove(*VERIFY, *given, "--json").out)["score"] == score
    assert "the 2 samples of a template" in cove(*VERIFY, *samples[:2], code=2).err


def test_each_group_is_decided_in_its_own_cell(cove, photos, tmp_path):
    rows = [f"photos/item{index}/0.png,{index},{'ab'[index > 25]}\n" for index in range(30)]
    Path("data.csv").write_text("path,identity,group\n" + "".join(rows))
    assert "needs 5" in cove("calibrate", *photos, "--data", "data.csv", "--per-group", "--far", 0.05).out
    write_photos(tmp_path / "new", "x", seed=1)
    pair = "new/x/0.png", "new/x/0.png"
    cove(*VERIFY, *pair, "--groups", "a", "a")
    assert "within the group 'b'" in cove(*VERIFY, *pair, "--groups", "b", "b", code=2).err
    assert "--groups" in cove(*VERIFY, *pair, code=2).err
    Path("pairs.csv").write_text(
        "probe,reference,probe_group,reference_group\n" + "".join(f"{','.join(pair)},{each},{each}\n" for each in "ab")
    )
    cove(*VERIFY, "--pairs", "pairs.csv", "--output", "out.csv", code=1, warns="Nothing is accepted there")
    assert [row["decision"] for row in csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines())] == [
        "accept",
        "reject",
    ]


def test_an_audit_says_by_its_exit_code_whether_the_promise_is_broken(cove):
    for name, share, seed in (("own", 0, 0), ("like", 0, 1), ("unlike", 0.3, 2)):
        data = hub_model(num_identities=200, hub_share=share, seed=seed)
        np.savez(f"{name}.npz", embeddings=data[0], identities=data[1])
    cove("calibrate", "--data", "own.npz", "--far", 0.01)
    found = json.loads(cove("audit", "--verifier", "cove-verifier", "--data", "like.npz", "--json").out)
    assert (
        found["measured_far"]
        == Verifier.from_pretrained("cove-verifier").audit(**np.load("like.npz")).measured_far
        < 0.02
    )
    assert "is over 0.01" in cove("audit", "--verifier", "cove-verifier", "--data", "unlike.npz", code=1).out


def test_an_audit_embeds_with_the_recorded_encoder(cove, photos, tmp_path):
    cove("calibrate", *photos, "--far", 0.1)
    write_photos(tmp_path / "new", "abcdef", seed=1)
    assert "6 new identities" in cove("audit", "--verifier", "cove-verifier", "--data", "new", "--num-workers", 0).out


@pytest.mark.parametrize(
    ("command", "message"),
    [("evaluate --num-calibration 29", "--num-calibration 28"), ("calibrate --per-group", "--group-column")],
)
def test_what_the_labels_decide_is_refused_before_anything_is_embedded(cove, photos, command, message):
    said = cove(*command.split(), *photos, code=2).err
    assert (message in said, "Embedding" in said) == (True, False)


def test_a_confidence_is_remembered_beside_several_fars_and_the_worst_group_is_named(cove):
    groups = np.array(["wide", "tight", "broad", "loose"])[np.arange(400) % 4]
    rows = np.random.default_rng(0).normal(size=(400, 24))
    rows[groups == "tight", 0] += 5
    np.savez(
        "rows.npz",
        embeddings=rows.repeat(2, 0) + 0.1 * np.eye(24)[np.arange(800) % 24],
        identities=np.arange(400).repeat(2),
        groups=groups.repeat(2),
    )
    printed = cove("calibrate", "--data", "rows.npz", "--far", 0.05, 0.01, "--confidence", 0.9)
    assert "The worst group is tight" in " ".join(printed.out.split())
    assert "Warning" not in printed.out + printed.err
    assert Verifier.from_pretrained("cove-verifier").reach(far=0.01).confidence == 0.9

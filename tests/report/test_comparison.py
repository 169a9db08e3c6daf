"""The gate, and rankings of reports that were made apart."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml
from support import ROOT, noisy

from cove_lightning import Comparison, COVEWarning, Report, compare, evaluate
from cove_lightning.hub import card

EMBEDDINGS, IDENTITIES = noisy(120)
CONTENDERS = {"whole": EMBEDDINGS, "cut": EMBEDDINGS[:, :12]}
QUICK = {"far": 0.05, "draws": 5}


def test_the_gate_turns_at_the_lower_end_of_the_paired_interval():
    def gate(baseline, **options):
        return compare(CONTENDERS, IDENTITIES, baseline=baseline, **QUICK | options).gate

    (gap,) = compare(CONTENDERS, IDENTITIES, **QUICK).differences
    assert gap.low > 0
    assert gate("cut").checks[0].low == gap.low
    assert (gate("whole", max_drop=gap.high).passed, gate("whole", max_drop=gap.high - 1e-9).passed) == (True, False)
    assert (gate("cut", far=(0.05, 1e-6)).passed, gate("cut", draws=1).passed) == (None, None)
    assert compare({"a": EMBEDDINGS, "b": EMBEDDINGS}, IDENTITIES, baseline="a", **QUICK).gate


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ("", 0),
        ("--baseline cut.npz --far 0.05", 0),
        ("--baseline whole.npz --max-drop 0.02", 1),
        ("--baseline cut.npz --far 0.05 1e-6", 2),
    ],
)
def test_the_gates_exit_code_and_json(cove, flags, code):
    for name, embeddings in CONTENDERS.items():
        np.savez(name, embeddings=embeddings, identities=IDENTITIES)
    command = "compare", "--data", "whole.npz", "cut.npz", "--draws", 5, "--json", *flags.split()
    gate = json.loads(cove(*command, code=code).out)["gate"]
    assert (gate and gate["passed"]) == ([True, False, None][code] if flags else None)


@pytest.mark.parametrize("options", [{"baseline": "other"}, {"max_drop": 0.1}, {"baseline": "cut", "max_drop": 2}])
def test_a_gate_that_means_nothing_is_refused(options):
    with pytest.raises(ValueError, match=r"baseline|max_drop"):
        compare(CONTENDERS, IDENTITIES, **options)


def test_a_fingerprint_follows_the_labels_and_the_protocol_alone():
    def fingerprint(embeddings=EMBEDDINGS, identities=IDENTITIES, **options):
        return evaluate(embeddings, identities, **QUICK | options).fingerprint

    plain = fingerprint()
    assert fingerprint(EMBEDDINGS.flip(0)[:, :9], IDENTITIES.flip(0), far=0.1, seed=3, sample_ids=range(360)) == plain
    assert fingerprint(EMBEDDINGS[1:], IDENTITIES[1:]).labels != plain.labels
    for options in ({"score": "csls"}, {"confidence": 0.9}, {"num_calibration": 30}, {"template_size": 2}):
        assert (fingerprint(**options).labels, fingerprint(**options).protocol != plain.protocol) == (
            plain.labels,
            True,
        )


@pytest.mark.slow
def test_reports_are_ranked_from_folders_and_the_hub_and_pushed_as_a_leaderboard(cove, hub, tmp_path):
    evaluate(CONTENDERS["cut"], IDENTITIES, **QUICK).save(tmp_path / "private" / "cut")
    evaluate(EMBEDDINGS, IDENTITIES, far=(0.05, 0.01), draws=5).push_to_hub("me/whole")
    evaluate(EMBEDDINGS, IDENTITIES, **QUICK, num_calibration=30).save("smaller")
    evaluate(EMBEDDINGS, IDENTITIES + 1, **QUICK).save("others")
    old = ROOT / "tests/stored/releases/0.1.0"
    printed = cove("compare", "--reports", "smaller", tmp_path / "private" / "cut", "me/whole", "others", old).out
    ranking = Comparison.load("cove-output")
    assert ranking.ranking(0.05) == ["me/whole", str(tmp_path / "private" / "cut")]
    for reason in ("num_calibration 30, not 60", "other labels", "recorded no fingerprint"):
        assert reason in " ".join(printed.split())
    paired = compare(CONTENDERS, IDENTITIES, **QUICK).differences[0]
    assert ranking.differences[0].low < paired.difference < ranking.differences[0].high
    cove("push", "cove-output", "me/board")
    files = hub.repositories["me/board"].files
    assert re.search(r"me/whole.*best.*\n.*\| cut \|", files["README.md"].decode())
    assert not [name for name, content in files.items() if b"private" in content]
    assert "needs two reports" in cove("compare", "--reports", "smaller", "others", code=2).err
    assert "leave out the options" in cove("compare", "--reports", "smaller", "others", "--far", 0.1, code=2).err


@pytest.mark.slow
def test_a_card_is_short_names_its_data_and_keeps_protocols_apart(hub):
    released = card.with_section("Theirs\n", "report:shop", "Old words")
    repository = hub.add("me/model", {"README.md": card.with_result(released, "model", "shop", {}, "url").encode()})
    report = evaluate(EMBEDDINGS, IDENTITIES, **QUICK, metrics="all", fpir=0.1, confidence=0.95, template_size=2)
    replace(report, picked_checkpoint=True, data_warnings=["doubt"]).push_to_hub("me/model", name="shop")
    text = repository.files["README.md"].decode().split("---\n")[2]
    assert len(text.split()) < 150
    assert (text.count("!["), "Old words" in text, "The data is shop: 360 samples of 120" in text) == (1, False, True)
    for name, options in {"plain": {}, "csls": {"score": "csls"}, "few": {"num_calibration": 20}}.items():
        public = {"name": "me/data", "repository": "me/data"}
        replace(evaluate(EMBEDDINGS, IDENTITIES, **QUICK, **options), data=public).push_to_hub("me/model", name=name)
    index = yaml.safe_load(repository.files["README.md"].decode().split("---\n")[1])["model-index"]
    types = {(each["dataset"]["type"], each["metrics"][0]["type"]) for entry in index for each in entry["results"]}
    assert (len(types), sum(dataset == "me/data" for dataset, _ in types)) == (4, 3)


@pytest.mark.slow
def test_a_push_over_the_results_of_other_data_says_so(hub):
    stored = Path(ROOT / "tests/stored/releases/0.1.0/report.json")
    hub.add("me/model", {"cove/default/report.json": stored.read_bytes()})
    Report.load(stored).push_to_hub("me/model")
    with pytest.warns(COVEWarning, match="from other data"):
        evaluate(EMBEDDINGS, IDENTITIES, **QUICK).push_to_hub("me/model")
    evaluate(CONTENDERS["cut"], IDENTITIES, **QUICK, score="csls").push_to_hub("me/model")
    with pytest.warns(COVEWarning, match="from other data: 360 samples of 120 identities"):
        evaluate(EMBEDDINGS, IDENTITIES + 1, **QUICK).push_to_hub("me/model", dry_run=True)

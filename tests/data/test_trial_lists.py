import json
from pathlib import Path

import numpy as np
import pytest
from support import NOISY, noisy

from cove_lightning import Report, evaluate, load_encoder
from cove_lightning.data.trial_lists import read_trials

EMBEDDINGS, NUMBERS = (each.numpy() for each in noisy(44))
PEOPLE = [f"P_{each}" for each in NUMBERS]
FILES = [f"wav/{name}/{name}_{row % 3 + 1:04}.wav" for row, name in enumerate(PEOPLE)]
# Two folds, each of 20 matches and then 20 other pairs, among the first 40 identities.
PAIRS = [
    (3 * each, 3 * each + 1 if same else 3 * ((each + 7) % 40) + 2)
    for fold in (range(20), range(20, 40))
    for same in (True, False)
    for each in fold
]
SAME = [PEOPLE[one] == PEOPLE[other] for one, other in PAIRS]
LISTS = {
    "voxceleb": [f"{same:d} {FILES[a][4:]} {FILES[b][4:]}" for (a, b), same in zip(PAIRS, SAME, strict=True)],
    "kaldi": [
        f"{FILES[b][4:-4]} {FILES[a][4:-4]} {'non' * (not same)}target".replace("/", "-")
        for (a, b), same in zip(PAIRS, SAME, strict=True)
    ],
    "lfw": [
        "2\t20",
        *("\t".join([PEOPLE[a], "1", *[PEOPLE[b]] * (PEOPLE[a] != PEOPLE[b]), str(b % 3 + 1)]) for a, b in PAIRS),
    ],
}
FLAGS = ["--trials", "list.txt", "--far", 0.05, "--draws", 3]


def write(lines, name="x.npz", embeddings=EMBEDDINGS, **labels):
    Path("list.txt").write_text("\r\n".join(lines) + "\r\n\r\n", encoding="utf-8-sig")
    np.savez(name, embeddings=embeddings, **{"sample_ids": FILES} | labels)


@pytest.mark.parametrize(("form", "known"), [("voxceleb", True), ("kaldi", False), ("lfw", True)])
@pytest.mark.slow
def test_a_list_gives_its_figures_and_its_identities_give_coves(cove, form, known):
    write(LISTS[form], **{"identities": PEOPLE} if known else {})
    cove("evaluate", "--data", "x.npz", *FLAGS)
    trials = (*zip(*PAIRS, strict=True), SAME, np.arange(80) // 40 if form == "lfw" else None)
    expected = evaluate(
        EMBEDDINGS[:120], PEOPLE[:120] if known else None, sample_ids=FILES[:120], trials=trials, **NOISY, draws=3
    )
    report = Report.load("cove-output")
    assert (report.trials, report.results) == (expected.trials, expected.results)
    assert (report.counts.identities, bool(report.results)) == (40 * known, known)
    assert 0 < report.trials.metrics["eer"] < 0.5


@pytest.mark.parametrize(
    ("lines", "labels", "message"),
    [
        ([*LISTS["voxceleb"], "1 P_0/P_0_0001.wav nobody.wav"], {}, "'nobody.wav' on line 81"),
        ([*LISTS["voxceleb"], LISTS["kaldi"][0]], {}, "line 81: found"),
        (LISTS["lfw"][:-1], {}, "promises 80 pairs"),
        (LISTS["kaldi"][:20], {}, "20 of its 20"),
        (LISTS["kaldi"], {"identities": ["wav"] * 132}, "contradict the identities of x.npz: 40 of 80"),
        (LISTS["lfw"], {"sample_ids": [*FILES[:-1], f"copy/{FILES[0]}"]}, "may be"),
    ],
)
def test_a_list_that_does_not_fit_is_refused(cove, lines, labels, message):
    write(lines, **labels)
    assert message in cove("evaluate", "--data", "x.npz", *FLAGS, code=2).err


def trials_of(lines):
    Path("list.txt").write_text("\n".join(lines))
    listed = read_trials(Path("list.txt"), "utf-8")
    return [(listed.names[a], listed.names[b], same) for (a, b), same in zip(listed.pairs, listed.same, strict=True)]


@pytest.mark.parametrize(("match", "other"), [("tgt", "imp"), ("TGT", "Imp"), ("1", "0")])
def test_a_last_column_has_other_words_for_target(match, other):
    lines = [line.replace("nontarget", other).replace("target", match) for line in LISTS["kaldi"]]
    assert trials_of(lines) == trials_of(LISTS["kaldi"])


def test_the_whole_list_tells_a_label_from_a_sample_called_0_or_1():
    assert trials_of(["0 5 1", "7 5 0"]) == [("5", "0", True), ("5", "7", False)]
    assert trials_of(["0 5 1", "1 5 7"]) == [("5", "1", False), ("5", "7", True)]
    assert trials_of(["0 5 tgt", "1 5 imp"]) == [("5", "0", True), ("5", "1", False)]
    with pytest.raises(ValueError, match="either may be the label"):
        trials_of(["0 5 1", "1 5 0"])


def test_two_files_are_compared_on_one_list(cove):
    write(LISTS["kaldi"])
    write(LISTS["kaldi"], "y.npz", EMBEDDINGS[::-1, :4], sample_ids=FILES[::-1])
    cove("compare", "--data", "x.npz", "y.npz", *FLAGS)
    reports = json.loads(Path("cove-output/comparison.json").read_text())["reports"]
    for name, width in (("x.npz", 16), ("y.npz", 4)):
        expected = evaluate(EMBEDDINGS[:, :width], None, trials=(*zip(*PAIRS, strict=True), SAME), far=0.05)
        assert reports[name]["trials"]["metrics"] == expected.trials.metrics


@pytest.mark.slow
def test_only_the_listed_identities_of_a_folder_are_embedded(photos, cove):
    names = [f"item{item}/{at}.png" for item in range(12) for at in (0, 1)]
    pairs = [(row, (row + 1) % 24, row % 2 == 0) for row in range(24)]
    Path("list.txt").write_text("".join(f"{same:d} {names[a]} {names[b]}\n" for a, b, same in pairs))
    assert "36 image samples of 12 identities" in cove("evaluate", *photos, *FLAGS).err
    embeddings = load_encoder("model", image_size=32).embed([f"photos/{name}" for name in names])
    expected = evaluate(embeddings, None, trials=tuple(zip(*pairs, strict=True)), far=0.05).trials.metrics
    assert Report.load("cove-output").trials.metrics == pytest.approx(expected)

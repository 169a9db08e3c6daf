"""Evaluating a search: each draw must be what a `Gallery` would do."""

import numpy as np
import pytest
from support import labelled, noisy, shared_file

from cove_lightning import Gallery, Report, compare, evaluate, plan
from cove_lightning.evaluation.engine import graph
from cove_lightning.evaluation.inputs import read_inputs
from cove_lightning.evaluation.protocol import Protocol
from cove_lightning.evaluation.search import identification
from cove_lightning.evaluation.settings import Settings


def mean_over_identities(identities, outcomes):
    return np.mean([np.mean(outcomes[identities == each]) for each in set(identities)])


@pytest.mark.parametrize(
    ("columns", "options", "basis"),
    [
        ([], {}, "gallery"),
        (["sessions"], {"score": "csls", "gallery_size": 20}, "gallery"),
        ([], {"score": "whitened", "gallery_size": 20}, "gallery"),
        (["sides"], {}, "enrolled"),
        (["sides", "sessions"], {"confidence": 0.6}, "strangers"),
        (["groups"], {"split": "group"}, "strangers"),
    ],
)
@pytest.mark.parametrize("shallow", [False, True])
@pytest.mark.filterwarnings("ignore:Near-identical samples|.*cohort rows equal")
def test_each_draw_is_what_a_gallery_does(columns, options, basis, shallow, monkeypatch):
    if shallow:
        monkeypatch.setattr(graph, "MOST_EDGE_BUDGET", 20)
    data, options = labelled(7, 80, *columns, width=5), options | {"far": 0.5, "fpir": 0.25, "draws": 4}
    row, protocol = (
        evaluate(**data, **options).search(0.25),
        Protocol(read_inputs(Settings(), **data).rows, Settings.from_arguments(options)),
    )
    embeddings, identities, rows = data["embeddings"], data["identities"], protocol.population.rows
    probes = np.flatnonzero(data["sides"] == "probe") if "sides" in data else np.arange(len(identities))
    wrong = []
    for index, draw in enumerate(protocol.search.draws):
        enrolled, calibrating = rows[draw.enrolled], rows[draw.calibrating]
        gallery = Gallery(
            embeddings[enrolled],
            identities[enrolled],
            fpir=0.25,
            calibration=None if basis == "gallery" else (embeddings[calibrating], identities[calibrating]),
            confidence=options.get("confidence"),
            **({"score": options["score"], "cohort": embeddings[rows[protocol.cohort]]} if "score" in options else {}),
        )
        assert (gallery.calibrated_on, len(gallery)) == (row.calibrated_on, row.gallery_size)
        found = np.array([-1 if each is None else int(each) for each in gallery.search(embeddings).identities])
        reference, sessions = (
            dict(zip(identities[enrolled], enrolled, strict=True)),
            data.get("sessions", np.arange(len(found))),
        )
        known = [each for each in probes if sessions[reference.get(identities[each], each)] != sessions[each]]
        strangers = probes[
            np.isin(identities[probes], [int(protocol.population.names[each]) for each in draw.strangers])
        ]
        assert not set(identities[strangers]) & {*identities[enrolled], *identities[calibrating]}
        right = found[known] == identities[known]
        assert row.dir_by_draw[index] == pytest.approx(mean_over_identities(identities[known], right))
        assert row.measured_fpir_by_draw[index] == pytest.approx(
            mean_over_identities(identities[strangers], found[strangers] >= 0)
        )
        wrong.append(mean_over_identities(identities[known], ~right & (found[known] >= 0)))
    assert (row.calibrated_on, row.wrong_match, row.dir > 0) == (basis, pytest.approx(np.mean(wrong)), True)


@pytest.mark.slow
def test_a_search_changes_no_tar_and_no_dir_depends_on_the_others():
    plain, one, two = (evaluate(*noisy(80), far=0.05, draws=9, fpir=fpir) for fpir in (None, 0.1, (0.5, 0.1, 1e-3)))
    assert (plain.results, one.search(0.1)) == (two.results, two.search(0.1))
    assert (two.search(1e-3).reachable, two.search(1e-3).dir) == (False, None)
    assert "needs 1,999 enrolled identities, and a draw has 40" in two.notes[0]
    folder = two.save("out")
    assert (Report.load(folder), (folder / "search.png").exists()) == (two, True)
    assert f"{two.search(0.5).dir:.1%} of their probes" in " ".join(str(two).split())
    assert not (plain.save("out") / "search.png").exists()
    with pytest.raises(ValueError, match="Evaluate with `fpir`"):
        plain.search(0.1)


def test_sampled_probes_give_the_same_figures_within_their_errors(monkeypatch):
    options = {"far": 0.05, "fpir": 0.1, "draws": 20, "rules": "cove"}
    whole = evaluate(*noisy(300, each=4), **options).search(0.1)
    monkeypatch.setattr(identification, "LEAST_PROBES", 500)
    monkeypatch.setattr(identification, "MOST_PAIRS", 1)
    part = evaluate(*noisy(300, each=4), **options).search(0.1)
    assert (whole.sampled, part.sampled) == (False, True)
    assert 0 < abs(part.dir - whole.dir) < 3 * part.dir_error


def test_strangers_unlike_the_calibration_are_warned_of():
    (embeddings, identities), (others, more) = noisy(300), noisy(300, seed=1)
    with pytest.warns(UserWarning, match="measured FPIR is|heavier|over it") as caught:
        evaluate(
            embeddings + 1, identities, split="fixed", calibration=(others, more + 300), far=0.1, fpir=0.05, draws=3
        )
    assert any("calibrate on strangers like them" in str(each.message) for each in caught)


@pytest.mark.slow
def test_a_comparisons_interval_covers_the_true_gap_in_dir():
    def views(count, seed):
        embeddings, identities = noisy(count, seed=seed)
        return {"a": embeddings, "b": embeddings[:, :13]}, identities

    options = {"far": 1e-9, "fpir": 0.1, "gallery_size": 50, "draws": 20}
    outcomes = [compare(*views(100, seed), **options) for seed in range(40)]
    gaps = [each.search_differences[0] for each in outcomes]
    truth = np.mean([each.difference * (1 if each.better == "a" else -1) for each in gaps])
    assert np.mean([each.low <= truth <= each.high for each in gaps]) >= 0.9
    assert np.median([each.high - each.low for each in gaps]) < 8 * np.std([each.difference for each in gaps])
    assert "DIR" in str(outcomes[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"probe_in_calibration": True}, "no proof"),
        ({"per_group": True, "groups": [0] * 120}, "no proof"),
        ({"gallery_size": 40}, "gallery_size=39"),
        ({"gallery_size": 4, "fpir": None}, "no effect without `fpir`"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(*noisy(), **{"fpir": 0.1} | options)


def test_a_plan():
    assert [(row.rule, row.identities_needed, row.reachable) for row in plan(fpir=0.01, num_calibration=200)] == [
        ("search_strangers", 99, True),
        ("search_gallery", 199, True),
        ("search_enrolled", 199, True),
        ("search_strangers", 299, False),
    ]


@pytest.mark.slow
def test_the_reference_values(omniglot):
    shops = evaluate(**np.load(shared_file("abt_buy_minilm.npz")), far=1e-9, fpir=0.05, gallery_size=538).search(0.05)
    letters = evaluate(**omniglot, far=1e-9, fpir=0.1, gallery_size=800).search(0.1)
    for row, fpir, rate, error in ((shops, 0.037, 0.208, 0.001), (letters, 0.100, 0.0342, 0.0004)):
        assert abs(row.measured_fpir - fpir) < 3 * np.hypot(row.measured_fpir_error, 0.001)
        assert abs(row.dir - rate) < 3 * np.hypot(row.dir_error, error)

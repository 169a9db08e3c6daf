"""A verifier's audit: its figures, its verdict in each group, and whom it leaves out."""

import json
import warnings

import brute_force_layouts as brute
import numpy as np
import pytest
from support import labelled

from cove_lightning import Verifier, hub_model
from cove_lightning.core.rules import Capped
from cove_lightning.deploy.verifier import accepted_pairs, cells


@pytest.mark.parametrize("small_group", [0, 128], ids=["cell by cell", "in bands"])
@pytest.mark.parametrize("columns", [["sessions"], ["sides"], ["groups"], ["sides", "groups", "sessions"]])
def test_an_audit_equals_deciding_every_pair(columns, small_group, monkeypatch):
    monkeypatch.setattr(accepted_pairs, "SMALL_GROUP", small_group)
    monkeypatch.setattr(accepted_pairs, "SCORES_AT_ONCE", 500)
    monkeypatch.setattr(accepted_pairs, "DENSE_BLOCK", small_group)
    data, new = labelled(0, 120, *columns, width=9), labelled(1, 40, *columns, width=9)
    data.pop("sessions", None)
    verifier = Verifier.from_samples(**data, per_group="groups" in columns, far=0.1, confidence=0.6)
    audit = verifier.audit(**new)
    assert [audit.tar, audit.measured_far] == pytest.approx(by_every_pair(verifier, new))
    assert audit.tar_interval[0] < audit.tar < audit.tar_interval[1]
    assert (audit.rule, audit.identities, audit.sampled, audit.exceeded) == ("cove_capped", 40, False, False)


@pytest.mark.parametrize("sided", [False, True])
@pytest.mark.parametrize("promise", [{"far": 0.3}, {"far": 0.95}, {"far": 0.4, "confidence": 0.3}])
def test_many_unequal_groups_on_tied_scores_equal_deciding_every_pair(promise, sided, monkeypatch):
    monkeypatch.setattr(Capped, "cap", lambda rule, shape: shape.size // 3)
    data, new = (labelled(seed, count, *["sides"] * sided, width=5) for seed, count in ((2, 70), (3, 45)))
    new["embeddings"] = new["embeddings"] + [0.5, 0, 0, 0, 0]  # off the grid, so that none is a calibration unit
    for rows, groups in ((data, 9), (new, 11)):
        rows["groups"] = np.sqrt(rows["identities"] * 7 % groups**2).astype(int)
    verifier = Verifier.from_samples(**data, per_group=True, **promise)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "FAR .* is unreachable")
        audit = verifier.audit(**new)
        assert [audit.tar, audit.measured_far] == pytest.approx(by_every_pair(verifier, new))
    assert audit.measured_far > 0


def by_every_pair(verifier, new):
    """The TAR and the FAR, from a decision on each pair."""
    count = len(new["identities"])
    a, b = np.divmod(np.arange(count**2), count)
    groups = (new["groups"][a], new["groups"][b]) if "groups" in new else None
    decisions = verifier.verify(new["embeddings"][a], new["embeddings"][b], groups=groups).tolist()
    sides = new["sides"] == "reference" if "sides" in new else None
    sessions = [{each} for each in new["sessions"]] if "sessions" in new else None
    lists = brute.trials(range(count), new["identities"], sides, sessions)
    return [brute.rate(lambda one, other: decisions[one * count + other], each) for each in lists]


def test_an_audit_sets_up_a_cell_for_each_group_and_none_for_their_pairs(monkeypatch):
    rows, identities = np.random.default_rng(0).normal(size=(800, 16)), np.arange(400)
    verifier = Verifier.from_samples(rows[:400], identities, groups=identities // 10, per_group=True, far=0.05)
    made, make = [], cells.CalibrationSet
    monkeypatch.setattr(cells, "CalibrationSet", lambda units: made.append(units) or make(units))
    verifier.audit(rows[400:], identities // 2, groups=identities // 10)
    assert len(made) == 40


def in_groups(seed, count=600, drawn_to=None):
    """Six groups around their own axes. `drawn_to` pulls some groups towards one more axis."""
    groups = np.arange(count) % 6
    rows = np.random.default_rng(seed).normal(scale=0.25, size=(count, 24)) + np.eye(24)[groups]
    for group, (axis, pull) in (drawn_to or {}).items():
        rows[groups == group, axis] += pull
    return {"embeddings": rows, "identities": np.arange(count) + seed * count, "groups": groups}


@pytest.mark.parametrize(
    ("drawn_to", "failing", "words"),
    [
        ({2: (2, 0.7)}, ("2", "2"), "within the group '2'"),
        ({1: (7, 1.0), 4: (7, 1.0)}, ("1", "4"), "groups '1' and '4'"),
    ],
)
def test_a_cell_over_its_far_fails_the_audit_and_is_named(drawn_to, failing, words, cove):
    verifier = Verifier.from_samples(**in_groups(0), per_group=True, far=0.02, confidence=0.95)
    new = in_groups(1, drawn_to=drawn_to)
    audit = verifier.audit(**new)
    assert audit.exceeded
    assert audit.measured_far_interval[0] < 0.02
    cells = {cell.groups: cell for cell in audit.exceeded_cells}
    assert {name for pair in cells for name in pair} == set(failing)
    first, second = (np.flatnonzero(new["groups"] == int(name)) for name in failing)
    a, b = np.array([(a, b) for a in first for b in second if a != b]).T
    alone = verifier.verify(new["embeddings"][a], new["embeddings"][b], groups=failing)
    assert cells[failing].measured_far == pytest.approx(alone.double().mean().item())

    np.savez("new.npz", **new)
    arguments = ["audit", "--verifier", verifier.save_pretrained("verifier"), "--data", "new.npz"]
    assert words in " ".join(cove(*arguments, code=1).out.split())
    printed = json.loads(cove(*arguments, "--json", code=1).out)
    assert [tuple(cell["groups"]) for cell in printed["exceeded_cells"]] == list(cells)


def test_cells_at_their_far_seldom_fail_however_many_they_are():
    """With one sample each and the same law in all groups, 150 calibration units put every cell near its FAR."""

    def sample(seed, count):
        embeddings, identities = hub_model(num_identities=count, samples_per_identity=1, hub_share=0.02, seed=seed)
        return {"embeddings": embeddings, "identities": identities + seed * 10_000, "groups": identities % 8}

    verifier = Verifier.from_samples(**sample(0, 2400), per_group=True, far=0.1)
    assert np.mean([bool(verifier.audit(**sample(seed, 100)).exceeded_cells) for seed in range(1, 41)]) <= 0.05


def test_an_exceeded_average_points_to_a_confidence_and_an_exceeded_confidence_to_a_shift(cove):
    own, new = hub_model(num_identities=300, hub_share=0), hub_model(num_identities=200, hub_share=0.2, seed=1)
    on_average, confident = (Verifier.from_samples(*own, far=1e-3, confidence=each) for each in (None, 0.95))
    advice = on_average.audit(*new).advice
    assert "`confidence=0.95`" in advice
    assert "unlike" not in advice
    assert "unlike those of calibration" in confident.audit(*new).advice
    assert confident.audit(*hub_model(num_identities=200, hub_share=0, seed=2)).advice == ""
    np.savez("new.npz", embeddings=new[0], identities=new[1])
    printed = cove("audit", "--verifier", on_average.save_pretrained("verifier"), "--data", "new.npz", code=1)
    assert "--confidence 0.95" in " ".join(printed.out.split())


@pytest.mark.parametrize("renamed", [0, 5000])
@pytest.mark.parametrize("layout", ["plain", "sides", "templates", "templates and sides", "cohort"])
def test_calibration_identities_are_left_out_under_any_layout_and_seed(layout, renamed):
    embeddings, identities = hub_model(num_identities=100, samples_per_identity=8, hub_share=0.05)
    sides = np.where(np.arange(800) % 8 < 2, "probe", "reference") if "sides" in layout else None
    own = slice(0, 320 if layout == "cohort" else 480)
    options = {"template_size": 3} if "templates" in layout else {}
    if layout == "cohort":
        options = {"score": "csls", "cohort": (embeddings[320:480], identities[320:480])}

    def given(rows):
        return {"embeddings": embeddings[rows], "sides": None if sides is None else sides[rows]}

    verifier = Verifier.from_samples(**given(own), identities=identities[own], far=0.05, seed=3, **options)
    verifier = Verifier.from_pretrained(verifier.save_pretrained("saved"))
    alone = verifier.audit(**given(slice(480, None)), identities=identities[480:] + renamed)
    if renamed and "templates" in layout:
        with pytest.raises(ValueError, match="recognised only by name"):
            verifier.audit(**given(slice(None)), identities=identities + renamed)
        return
    with pytest.warns(UserWarning, match="leaves out 60 identities"):
        audit = verifier.audit(**given(slice(None)), identities=identities + renamed)
    assert (audit.identities, audit.tar, audit.measured_far) == pytest.approx((40, alone.tar, alone.measured_far))


def test_other_samples_of_calibration_identities_are_known_by_name_unless_names_agree_by_chance(hub):
    embeddings, identities = hub_model(num_identities=300, samples_per_identity=2)
    verifier = Verifier.from_samples(embeddings[:400:2], identities[:400:2], far=0.01)
    with pytest.warns(UserWarning, match="leaves out 3 identities"):
        assert verifier.audit(embeddings[395::2], identities[395::2]).identities == 100
    assert verifier.audit(embeddings[400:], identities[400:] - 200).identities == 100
    assert json.loads(verifier.push_to_hub("me/verifier", dry_run=True).files["verifier.json"])["label_hashes"] == []


def test_identities_that_are_only_numbered_alike_stay_in_though_their_groups_make_them_alike():
    own, new = in_groups(0), in_groups(1)
    verifier = Verifier.from_samples(**own, per_group=True, far=0.1)
    assert verifier.audit(**new | {"identities": own["identities"]}).identities == 600


def test_numbered_names_that_a_weak_encoder_cannot_confirm_are_warned_of():
    centres, *noise = np.random.default_rng(0).normal(size=(3, 400, 16))
    verifier = Verifier.from_samples(centres + noise[0], range(400), far=0.1)
    with pytest.warns(UserWarning, match="400 identities have the names of calibration identities.* are kept"):
        assert verifier.audit(centres + noise[1], range(400)).identities == 400


def test_a_few_namesakes_and_those_of_the_cohort_are_left_out_however_weak_the_encoder():
    rows = np.random.default_rng(0).normal(size=(400, 16))
    verifier = Verifier.from_samples(
        rows[:200], range(200), far=0.1, score="csls", cohort=(rows[200:220], range(-40, -20))
    )
    with pytest.warns(UserWarning, match="leaves out 3 identities"):
        assert verifier.audit(rows[297:], [-30, *range(198, 300)]).identities == 100


def test_equal_rows_are_decided_once(monkeypatch):
    counts, decided = [], accepted_pairs.decided
    monkeypatch.setattr(accepted_pairs, "decided", lambda *given: counts.append(len(given[3])) or decided(*given))
    verifier = Verifier(np.random.default_rng(0).normal(size=(300, 16)))
    assert verifier.audit(np.ones((1000, 16)), range(1000), far=0.01).measured_far == 1
    assert set(counts) == {1}


def test_groups_that_a_verifier_does_not_have_are_warned_of_but_not_a_column_of_them(cove):
    own, new = in_groups(0), in_groups(1)
    verifier = Verifier.from_samples(own["embeddings"], own["identities"], far=0.1, confidence=0.95)
    with pytest.warns(UserWarning, match="`groups` has no effect"):
        assert verifier.audit(**new).exceeded_cells == ()
    np.savez("new.npz", **new)
    assert "600 new" in cove("audit", "--verifier", verifier.save_pretrained("verifier"), "--data", "new.npz").out


@pytest.mark.slow
def test_an_audits_intervals_cover_the_truth():
    def population(count, seed):
        embeddings, identities = hub_model(num_identities=count, samples_per_identity=2, hub_share=0.03, seed=seed)
        return embeddings + np.random.default_rng([seed, 1]).normal(0, 0.1, embeddings.shape), identities

    verifier = Verifier.from_samples(*population(100, 0), far=0.01)
    truth = verifier.audit(*population(6000, 1))
    audits = [verifier.audit(*population(200, seed)) for seed in range(2, 202)]
    for name in ("measured_far", "tar"):
        low, high = np.array([getattr(each, f"{name}_interval") for each in audits]).T
        assert np.mean((low <= getattr(truth, name)) & (getattr(truth, name) <= high)) >= 0.9
        assert np.median(high - low) < 6 * np.std([getattr(each, name) for each in audits])

"""The verifier on two sides, templates and groups, with the capped rule and a stored promise; and its audit."""

import copy
import json
import math
import pickle
from itertools import combinations, permutations, product
from pathlib import Path

import brute_force_layouts as brute
import numpy as np
import pytest
import torch
from support import labelled, noisy, on_a_line

from cove_lightning import GuaranteeWarning, Verifier, hub_model
from cove_lightning.core.budgets import Shape, eligible_pairs
from cove_lightning.core.rules import Capped


def units_of(verifier, data):
    """Which rows a verifier took. The rows are made distinct for this."""
    rows = np.flatnonzero(verifier.explain(*[data["embeddings"]] * 2, **any_groups(verifier, data)).identical)
    assert len(set(data["identities"][rows])) == len(rows) == verifier.num_calibration
    return rows.tolist()


def any_groups(verifier, data, *rows):
    first, second = rows or (slice(None),) * 2
    return {"groups": (data["groups"][first], data["groups"][second])} if "groups" in data else {}


def test_the_worked_examples(monkeypatch):
    assert Verifier(on_a_line(0, 10), on_a_line(1, 14)).p_value(on_a_line(5, 2), on_a_line(7, 4)).tolist() == [
        2 / 9,
        3 / 9,
    ]
    monkeypatch.setattr(Capped, "budget", lambda rule, shape: 1)
    monkeypatch.setattr(Capped, "cap", lambda rule, shape: 1)
    found = Verifier(on_a_line(0, 4, 20), far=0.5, confidence=0.5).explain(on_a_line(6, 10), on_a_line(7, 11))
    assert (found.rank.tolist(), found.accepted.tolist(), found.over_cap.tolist()) == (
        [1, 1],
        [False, True],
        [True, False],
    )


def test_exactly_k_of_the_cells_of_a_two_sided_table_are_accepted():
    probes, references = np.split(np.random.default_rng(0).normal(size=(9, 5)), [4])
    tables = [
        (Verifier(np.delete(probes, a, axis=0), np.delete(references, b, axis=0)), probes[[a]], references[[b]])
        for a, b in product(range(4), range(5))
    ]
    for k in (1, 2, 7, 19):
        assert sum(verifier.verify(*trial, far=k / 20).item() for verifier, *trial in tables) == k


@pytest.mark.parametrize("sizes", [(3,), (4,), (2, 2), (1, 3)])
def test_the_moment_bounds_by_counting(sizes):
    """On a fixed graph, the ordered pairs of disjoint trials that are both accepted number at most q1 q2."""
    random, total, closest = np.random.default_rng(len(sizes)), sum(sizes) + 4, 0
    sides = None if len(sizes) == 1 else np.arange(total) >= sizes[0] + 2
    pairs = [pair for pair in combinations(range(total), 2) if sides is None or sides[pair[0]] != sides[pair[1]]]
    shape = Shape(sum(sizes), None if sides is None else sizes[0])
    for graph in range(8):
        raw = random.integers(0, 4 if graph % 3 == 0 else 10**6, (total, total))
        raw[0] += graph % 2 * 10**6
        outcomes = []
        for both in (each for each in permutations(pairs, 2) if len({*each[0], *each[1]}) == 4):
            cell = brute.cell_of(raw + raw.T, sorted(set(range(total)).difference(*both)), sides)
            loads = [max((cell.loads(*trial) > brute.kth(cell.pairs, k)).sum() for trial in both) for k in (1, 2)]
            outcomes.append((max(cell.rank(*trial) for trial in both), loads))
        assert len(outcomes) == shape.pairs(1) * shape.pairs(2)
        for k, cap in product((1, 2), (0, 1)):
            assert sum(rank <= k for rank, _ in outcomes) <= math.prod(list(eligible_pairs(k, shape))[:2])
            capped = sum(rank <= k and loads[k - 1] <= cap for rank, loads in outcomes)
            closest = max(closest, capped / (k * (k + cap + 1 + shape.pairs_between_trials(2))))
    assert 0.1 < closest <= 1


@pytest.mark.parametrize("columns", [[], ["sides"], ["groups"], ["sides", "groups"]])
@pytest.mark.parametrize("score", ["cosine", "csls", "snorm", "whitened"])
@pytest.mark.slow
def test_ranks_and_decisions_equal_the_brute_force_before_and_after_saving(columns, score):
    data, new, cohort = (labelled(seed, count, *columns, width=9) for seed, count in ((0, 150), (1, 25), (2, 20)))
    cohort["identities"] = cohort["identities"] + 1000
    options = {"score": score, "cohort": None if score == "cosine" else cohort, "per_group": "groups" in columns}
    verifier = Verifier.from_samples(**data, **options)
    both = {key: np.concatenate([data[key], new[key]]) for key in data}
    sides, cohort_sides = (each["sides"] == "reference" if "sides" in columns else None for each in (both, cohort))
    scores = brute.score_matrix(both["embeddings"], sides, score, cohort["embeddings"], cohort_sides)
    rows = range(len(data["identities"]), len(scores))
    pairs = [(a, b) for a, b in product(rows, rows) if a != b and (sides is None or sides[a] < sides[b])]
    a, b = np.array(sorted(pairs, key=lambda pair: -scores[pair])[:150]).T
    units, groups = units_of(verifier, data), both.get("groups")
    cells = [
        brute.cell_of(scores, units, sides, groups, *(() if groups is None else groups[[*pair]]))
        for pair in zip(a, b, strict=True)
    ]
    ranks = [cell.rank(*pair) for cell, *pair in zip(cells, a, b, strict=True)]

    trials, how = (both["embeddings"][a], both["embeddings"][b]), any_groups(verifier, both, a, b)
    for each in (
        verifier,
        Verifier.from_pretrained(verifier.save_pretrained("saved")),
        pickle.loads(pickle.dumps(verifier)),
    ):
        assert each.rank(*trials, **how).tolist() == ranks
        assert each.p_value(*trials, **how).tolist() == [
            rank / cell.array for rank, cell in zip(ranks, cells, strict=True)
        ]
    for rule, confidence in (("cove", None), ("cove", 0.6), ("cove_capped", 0.6)):
        expected = [cell.decision(rule, 0.1, confidence)(*pair) for cell, *pair in zip(cells, a, b, strict=True)]
        assert verifier.verify(*trials, far=0.1, confidence=confidence, rule=rule, **how).tolist() == expected
        assert verifier.explain(*trials, far=0.1, confidence=confidence, rule=rule, **how).accepted.tolist() == expected
        for row in range(0, 150, 10):
            few = [side[row : row + 2] for side in trials]
            own = any_groups(verifier, both, a[row : row + 2], b[row : row + 2])
            assert (
                verifier.verify(*few, far=0.1, confidence=confidence, rule=rule, **own).tolist()
                == expected[row : row + 2]
            )
        assert any(expected)
    version = 3 if score == "whitened" else 2 if columns else 1
    assert json.loads(Path("saved/verifier.json").read_text())["format_version"] == version


def test_an_identity_that_lacks_its_side_gives_nothing():
    identities = np.r_[np.arange(200), np.arange(100)]
    sides = np.where(np.arange(300) < 200, "reference", "probe")
    verifier = Verifier.from_samples(noisy(100)[0], identities, sides=sides)
    probes = verifier.num_calibration - 100
    assert 35 < probes < 65
    assert verifier.p_value(torch.ones(1, 16), torch.ones(1, 16)).item() == 1 / ((probes + 1) * 101)


def test_a_template_is_pooled_as_in_calibration():
    embeddings, identities = noisy(each=4)
    verifier = Verifier.from_pretrained(
        Verifier.from_samples(embeddings, identities, template_size=3).save_pretrained("v")
    )
    pooled = verifier.template(embeddings.reshape(40, 4, 16)[:, list(combinations(range(4), 3))].reshape(160, 3, 16))
    assert verifier.explain(pooled, pooled).identical.sum() == 20
    assert torch.equal(verifier.template(7 * embeddings[:3].flip(0)), pooled[:1])
    assert torch.allclose(pooled[0], torch.nn.functional.normalize(embeddings[:3]).mean(dim=0), atol=2e-4)
    with pytest.raises(ValueError, match="exactly 3 samples"):
        verifier.template(embeddings[:2])
    with pytest.raises(ValueError, match="not calibrated on templates"):
        Verifier(embeddings).template(embeddings[:3])


def test_a_group_that_calibration_lacks_accepts_nothing():
    embeddings, identities = noisy(90)
    verifier = Verifier.from_samples(embeddings, identities, groups=identities // 80, per_group=True)
    same = [torch.ones(4, 16)] * 2
    with pytest.warns(UserWarning, match="within the group '1': it needs 13 .* has 10 of '1'.*0 of 'new'"):
        accepted = verifier.verify(*same, far=0.01, groups=([0, 1, 0, 0], [0, 1, "new", 1]))
    assert accepted.tolist() == [True, False, False, True]
    with pytest.warns(UserWarning, match="depends on only [45] calibration pairs"):
        assert verifier.cosine_threshold(far=0.1, groups=(0, 0)) > verifier.cosine_threshold(far=0.5, groups=(0, 1))
    for refused, message in (
        (lambda: verifier.verify(*same, far=0.01), "Give `groups` as a pair"),
        (lambda: verifier.verify(*same, far=0.01, groups=(0, 0), probe_in_calibration=True), "no proof"),
        (lambda: verifier.shift_test(embeddings, identities), "Use its audit"),
    ):
        with pytest.raises(ValueError, match=message):
            refused()


def test_a_stored_promise_stays_wherever_a_call_gives_nothing_else():
    embeddings = noisy(600, noise=1.1)[0]
    trials, plain = (embeddings[900:-1], embeddings[901:]), Verifier(embeddings[:900:3])
    verifier = Verifier.from_pretrained(Verifier(embeddings[:900:3], far=0.01, confidence=0.95).save_pretrained("v"))
    assert (vars(verifier.promise), plain.promise) == ({"far": 0.01, "confidence": 0.95, "rule": "cove_capped"}, None)
    assert json.loads(Path("v/verifier.json").read_text())["format_version"] == 2
    capped, uncapped = (plain.verify(*trials, far=0.01, confidence=0.95, rule=rule) for rule in (None, "cove"))
    assert torch.equal(copy.deepcopy(verifier).verify(*trials), capped)
    assert capped.sum() > uncapped.sum()
    for asked in ({"far": 0.01}, {"confidence": 0.95}, {"far": 0.01, "confidence": 0.95}):
        assert torch.equal(verifier.verify(*trials, **asked), capped)
        assert torch.equal(verifier.explain(*trials, **asked).accepted, capped)
        assert verifier.reach(**asked) == verifier.reach()
    assert torch.equal(verifier.verify(*trials, rule="cove"), uncapped)
    assert torch.equal(Verifier(embeddings[:900:3], far=0.01).verify(*trials, confidence=0.95), capped)
    assert Verifier(embeddings[:900:3], far=0.01, confidence=0.95, rule="cove").reach(far=0.005).rule == "cove"
    audit = verifier.audit(embeddings[900:1200], range(300), far=0.005)
    assert (audit.far, audit.confidence, audit.rule) == (0.005, 0.95, "cove_capped")
    with pytest.warns(GuaranteeWarning, match="and was asked for FAR 0.3 at confidence 0.95, which is weaker"):
        assert verifier.cosine_threshold(far=0.3) == plain.cosine_threshold(far=0.3, confidence=0.95)

    confident = Verifier.from_pretrained(Verifier(embeddings[:900:3], confidence=0.95).save_pretrained("v"))
    assert json.loads(Path("v/verifier.json").read_text())["format_version"] == 4
    assert torch.equal(confident.verify(*trials, far=0.01), capped)
    assert confident.explain(*trials).accepted is None
    for refused, message in (
        (lambda: plain.verify(*trials), "stores no FAR"),
        (lambda: confident.verify(*trials), "stores no FAR"),
        (lambda: verifier.verify(*trials, probe_in_calibration=True), "calibrate without `confidence`"),
        (lambda: Verifier(embeddings, far=0.1, rule="quantile"), "one of cove, cove_capped"),
        (
            lambda: Verifier(embeddings[:9], embeddings[9:18], score="csls", cohort=embeddings[20:]),
            "cohort needs them too",
        ),
    ):
        with pytest.raises(ValueError, match=message):
            refused()


def test_the_two_sided_shift_test_and_fixed_threshold():
    def sample(seed, hub_share):
        embeddings, identities = hub_model(num_identities=120, samples_per_identity=2, hub_share=hub_share, seed=seed)
        embeddings[1::2, 0] += 1  # references lean one way, and so score highly among themselves
        return {"embeddings": embeddings, "identities": identities, "sides": ["probe", "reference"] * 120}

    verifiers = [Verifier.from_samples(**sample(seed, 0)) for seed in range(40)]
    assert 0.3 < np.mean([each.shift_test(**sample(100 + seed, 0)) for seed, each in enumerate(verifiers)]) < 0.7
    assert verifiers[0].shift_test(**sample(99, 0.3)) < 0.01
    fresh = torch.nn.functional.normalize(torch.tensor(sample(98, 0)["embeddings"]))
    cosines = fresh[:120:2] @ fresh[121::2].T
    with pytest.warns(UserWarning, match="depends on only 6"):
        thresholds = [each.cosine_threshold(far=0.1) for each in verifiers]
    assert 0.05 < np.mean([(cosines > each).double().mean() for each in thresholds]) < 0.11

"""The figures of large inputs, whose draws rank only a sample of their trials."""

import brute_force_layouts as brute
import numpy as np
import pytest
import torch
from modules import Passthrough, trainer
from support import labelled
from test_layouts import Layout
from torch.utils.data import DataLoader

from cove_lightning import COVEFAR, COVECallback, compare, evaluate
from cove_lightning.evaluation.calibration_cells import Cell
from cove_lightning.evaluation.engine import ladder, sampled_loads, scored_trials

pytestmark = pytest.mark.slow
LARGE = {"far": 1e-3, "num_calibration": 400, "draws": 20}


def with_look_alikes(identities, each=3, strength=2.0, share=0.1, width=12):
    """A share of the identities lean towards one direction."""
    random = np.random.default_rng(0)
    centres = random.normal(size=(identities, width)) / width**0.5
    centres[:, 0] += strength * random.random(identities) * (random.random(identities) < share)
    labels = np.repeat(np.arange(identities), each)
    noise = 0.6 * random.normal(size=(len(labels), width)) / width**0.5
    return {"embeddings": centres[labels] + noise, "identities": labels, "sample_ids": np.arange(len(labels))}


CASES = {
    "look-alikes": (with_look_alikes(90), {"far": 0.05}),
    "ties": (labelled(0, 90), {"far": 0.2}),
    "two sides": (labelled(1, 110, "sides"), {"far": 0.2}),
    "templates": (with_look_alikes(90, 4), {"far": 0.05, "template_size": 2}),
    "csls": (labelled(2, 110), {"far": 0.2, "score": "csls"}),
    "capped": (
        with_look_alikes(130, 2, 6, 0.25),
        {"far": 0.03, "confidence": 0.95, "rules": "cove_capped", "num_calibration": 80},
    ),
}


def rank_only(monkeypatch, count):
    """Take the way of large inputs on data that is small enough for the brute force."""
    monkeypatch.setattr(Cell, "samples_loads", True)
    monkeypatch.setattr(sampled_loads, "RANKED_TRIALS", count)
    monkeypatch.setattr(sampled_loads, "RANKED_FOR_A_CAP", count)


@pytest.mark.parametrize("case", CASES)
def test_the_sampled_rates_are_unbiased(case, monkeypatch):
    data, options = CASES[case]
    options = {"num_calibration": 20, "draws": 2, "rules": "cove"} | options
    layout, far, rule = Layout(data, options), options["far"], options["rules"]
    exact, above_the_threshold = [], []
    for units, drawn in zip(layout.draws, layout.drawn, strict=True):
        calibration = brute.cell_of(layout.scores, units, layout.sides)
        budget, cap = calibration.budget_and_cap(rule, far, options.get("confidence"))
        assert (cap is not None) == (case == "capped")
        bar, accepts = sorted(calibration.pairs)[-budget], calibration.decision(rule, far, options.get("confidence"))
        for kind in layout.trials(drawn):
            exact.append(brute.rate(lambda a, b: layout.scores[a, b] > bar and accepts(a, b), kind))  # noqa: B023
            above_the_threshold.append(brute.rate(lambda a, b: layout.scores[a, b] > bar, kind))  # noqa: B023

    def rates():
        row = evaluate(**data, **options).result(far, rule)
        assert row.sampled
        return np.c_[row.tar_by_draw, row.measured_far_by_draw].ravel()

    rank_only(monkeypatch, 10**9)
    assert rates() == pytest.approx(exact, abs=1e-12)

    # Each trial gets a ticket from each fortieth of the range once, which makes the mean a precise one.
    rank_only(monkeypatch, 30)
    random, found = np.random.default_rng(0), []

    def tickets(trials, count, draw):
        return ((trials._ticket_keys[:count] % 40 + len(found)) % 40 + random.random(count)) / 40

    monkeypatch.setattr(scored_trials.ScoredTrials, "tickets", tickets)
    while len(found) < 40:
        found.append(rates())
    bias, overturned = np.mean(found, axis=0) - exact, np.subtract(above_the_threshold, exact)
    assert np.ptp(found, axis=0).max() > 0
    for kind in (slice(0, None, 2), slice(1, None, 2)):
        assert abs(bias[kind].sum()) < 0.2 * overturned[kind].sum()


def test_the_real_tickets_leave_no_bias(monkeypatch):
    data, options = (
        with_look_alikes(300),
        {"far": 0.01, "num_calibration": 30, "draws": 1000, "rules": "pair_conformal"},
    )
    exact = evaluate(**data, **options)
    rank_only(monkeypatch, 16)
    errors = np.subtract(evaluate(**data, **options).result(0.01).tar_by_draw, exact.result(0.01).tar_by_draw)
    standard_error = errors.std() / len(errors) ** 0.5
    assert abs(errors.mean()) < 3 * standard_error
    assert exact.result(0.01, "pair_conformal").tar - exact.result(0.01).tar > 6 * standard_error


def test_a_probe_in_calibration_is_decided_as_without_sampling(monkeypatch):
    data, options = labelled(3, 60), {"far": 0.2, "num_calibration": 12, "draws": 6, "probe_in_calibration": True}
    exact = evaluate(**data, **options).result(0.2)
    rank_only(monkeypatch, 10**9)
    assert evaluate(**data, **options).result(0.2).tar_by_draw == pytest.approx(exact.tar_by_draw, abs=1e-12)


@pytest.fixture(scope="module")
def large():
    return with_look_alikes(6667, strength=1)


def test_sampling_starts_past_20_000_samples_and_gives_one_tar_everywhere(large):
    assert (
        not evaluate(**{key: each[:20_000] for key, each in large.items()}, **LARGE | {"far": 1e-4})
        .result(1e-4)
        .sampled
    )
    report = evaluate(**large, **LARGE)
    row = report.result(1e-3)
    assert row.sampled
    assert "hub loads of about 64 trials" in " ".join(report.notes)

    order = np.random.default_rng(0).permutation(20_001)
    more = LARGE | {"far": (1e-2, 1e-3), "rules": "quantile", "metrics": "rank1", "diagnostics": True}
    other = evaluate(**{key: each[order] for key, each in large.items()}, **more)
    assert other.result(1e-3).tar_by_draw == row.tar_by_draw
    assert (report.mistakes.samples_searched, other.mistakes.samples_searched) == (10_000, 20_001)

    metric = COVEFAR(**LARGE)
    metric.update(**{key: torch.from_numpy(each) for key, each in large.items()})
    assert metric.compute().item() == pytest.approx(row.tar, abs=1e-7)
    callback = COVECallback(**LARGE)
    batches = DataLoader(
        [{key: each[start : start + 5000] for key, each in large.items()} for start in range(0, 20_001, 5000)],
        batch_size=None,
    )
    trainer(callback, max_epochs=1, enable_checkpointing=False).fit(Passthrough(), batches, batches)
    assert callback.report.result(1e-3) == row
    contenders = {"all": large["embeddings"], "half": large["embeddings"][:, :6]}
    compared = compare(contenders, large["identities"], sample_ids=large["sample_ids"], **LARGE)
    assert compared.reports["all"].result(1e-3) == row


def test_each_groups_figures_rest_on_every_decision(large):
    report = evaluate(**large, groups=large["identities"] % 50, **LARGE | {"far": 1e-4, "draws": 2})
    assert "hub loads" not in " ".join(report.notes)


def test_a_misfiled_sample_is_found_where_the_impostor_trials_hold_one_sample_of_each_identity():
    random, identities = np.random.default_rng(0), np.repeat(np.arange(7000), 3)
    centres = random.normal(size=(7000, 32))
    embeddings = centres[identities] + 0.3 * random.normal(size=(21_000, 32))
    embeddings[3 * 17] = centres[4242]
    found = evaluate(embeddings, identities, sample_ids=range(21_000), far=1e-2, draws=2, num_calibration=50).mistakes
    assert found.samples_searched < 7000
    assert [(pair.samples[0], pair.identities[1]) for pair in found.misfiled] == [("51", "4242")]


def test_the_oracles_error_counts_which_samples_set_its_threshold(monkeypatch):
    data, options = with_look_alikes(7000, share=0.02), LARGE | {"far": 1e-4, "draws": 4}
    monkeypatch.setattr(ladder, "MOST_EXACT_UNITS", 4000)
    reports = [evaluate(**data, **options, seed=seed) for seed in range(4)]
    monkeypatch.setattr(Cell, "samples_loads", False)
    exact = evaluate(**data, **options).result(1e-4, "oracle")
    rows = [report.result(1e-4, "oracle") for report in reports]
    assert max(abs(row.tar - exact.tar) for row in rows) > 10 * exact.tar_error
    assert all(abs(row.tar - exact.tar) < 3 * row.tar_error for row in rows)
    assert "threshold for a sample of the pairs" in " ".join(str(reports[0]).split())


def test_equal_draws_whose_samples_hold_no_rejection_still_have_an_error(monkeypatch):
    pool = with_look_alikes(100, each=1)
    options = {"split": "fixed", "calibration": (pool["embeddings"], pool["identities"] + 1000), "draws": 2}
    data = with_look_alikes(400)
    exact = evaluate(**data, **options, far=1e-2).result(1e-2).tar
    rank_only(monkeypatch, 8)
    rows = [evaluate(**data, **options, far=1e-2, seed=seed).result(1e-2) for seed in range(8)]
    unvaried = [row for row in rows if not row.tar_spread]
    assert unvaried
    assert all(0 < abs(row.tar - exact) < 3 * row.tar_error for row in unvaried)


@pytest.mark.parametrize("rule", ["cove", "cove_capped"])
def test_the_tar_of_nearly_equal_epochs_moves_little_more_than_the_exact_one(rule, monkeypatch):
    data, random = with_look_alikes(2000, strength=1), np.random.default_rng(1)
    options = LARGE | {"far": 3e-3, "rule": rule} | ({"confidence": 0.95} if rule == "cove_capped" else {})
    epochs = [data["embeddings"] + 0.002 * random.normal(size=data["embeddings"].shape) for _ in range(10)]

    def tar(embeddings):
        metric = COVEFAR(**options)
        metric.update(embeddings, data["identities"], sample_ids=data["sample_ids"])
        return metric.compute().item()

    def movement():
        return np.std(list(map(tar, epochs)))

    exact = movement()
    monkeypatch.setattr(Cell, "samples_loads", True)
    assert 0 < movement() < 2 * exact

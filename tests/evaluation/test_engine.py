import math
from fractions import Fraction
from functools import cache

import brute_force
import numpy as np
import pytest
from support import lay_out, noisy, tied

from cove_lightning import evaluate, hub_model
from cove_lightning.core import trial_pairs
from cove_lightning.core.budgets import Shape
from cove_lightning.core.rules import RULES
from cove_lightning.core.scoring import blocks, exact, pairs
from cove_lightning.evaluation.engine import bootstrap, graph, ladder, loop, scored_trials


def assert_equals_brute_force(embeddings, identities, groups=None, **options):
    report = evaluate(embeddings, identities, groups=groups, **options)
    draws, pool, cohort = lay_out(embeddings, identities, groups, **options)
    scores = brute_force.score_matrix(
        embeddings, report.settings.score, embeddings[cohort], options.get("cohort_top_k")
    )
    m, variant = report.settings.num_calibration, options.get("probe_in_calibration")
    array_pairs = math.comb(m + (1 if variant else 2), 2)
    for index, calibration in enumerate(draws):
        assert len(set(identities[calibration])) == m
        rows = [row for row in pool if identities[row] not in identities[calibration]]

        @cache
        def rank(a, b, calibration=calibration):
            relief = brute_force.lightest_load(scores, calibration, a, b) if variant else 0
            return brute_force.rank(scores, calibration, a, b) - relief

        for row in report.results:
            confidence = options.get("confidence")
            if row.rule == "cove_capped":
                continue  # test_layouts.py holds it to the brute force
            budget = (
                brute_force.confident_budget(row.far, m, confidence)
                if confidence
                else brute_force.budget(row.far, array_pairs)
            )
            assert (row.budget, row.sampled) == (budget, False)
            if row.rule == "cove":
                expected = brute_force.rates(lambda a, b, budget=budget: rank(a, b) <= budget, identities, rows)
            else:
                if row.rule == "oracle":
                    bar = brute_force.oracle(scores, identities, pool, Fraction(budget, array_pairs))
                else:
                    bar = brute_force.threshold(
                        row.rule, row.far, scores, calibration, bootstrap.resampled_counts(Shape(m), 0, index)
                    )
                expected = brute_force.rates(lambda a, b, bar=bar: scores[a, b] > bar, identities, rows)
            assert (row.tar_by_draw[index], row.measured_far_by_draw[index]) == pytest.approx(expected, abs=1e-12), row
    return report


@pytest.mark.parametrize(
    ("score", "top_k"), [("cosine", None), ("whitened", None), ("csls", None), ("snorm", None), ("snorm", 6)]
)
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_every_rule_and_score_equals_the_brute_force(score, top_k, seed):
    options = {"score": score, "cohort_top_k": top_k, "num_calibration": 14, "rules": "all", "draws": 3}
    report = assert_equals_brute_force(*tied(seed, 36), far=(0.5, 0.3, 0.05, 0.01), **options)
    assert all(report.result(0.5, rule).tar > 0 for rule in RULES if not RULES[rule].needs_confidence)


@pytest.mark.parametrize("m", [1, 2, 3, 9])
@pytest.mark.parametrize("variant", [False, True])
@pytest.mark.slow
def test_small_sets_and_budgets_past_the_calibration_pairs(m, variant):
    options = {"num_calibration": m, "rules": "oracle", "probe_in_calibration": variant, "draws": 6}
    if variant and m == 1:
        assert not evaluate(*tied(m, 22), far=0.99, **options).result(0.99).reachable
    else:
        assert_equals_brute_force(*tied(m, 22), far=(0.99, 0.7, 0.4), **options)


@pytest.mark.slow
def test_confidence_and_the_group_split_equal_the_brute_force():
    embeddings, identities = tied(5, 50)
    assert_equals_brute_force(embeddings, identities, far=0.3, confidence=0.9, draws=3)
    assert_equals_brute_force(
        embeddings, identities, identities % 4, far=(0.2, 0.02), split="group", num_calibration=12, draws=3
    )


@pytest.mark.parametrize("way", ["no graph", "shallow graph", "rectangular graph"])
def test_the_graph_only_saves_time(way, monkeypatch):
    embeddings, identities = hub_model(num_identities=300, hub_share=0.03)
    options = {"far": (0.1, 1e-2, 2e-3), "num_calibration": 40 if way == "rectangular graph" else 150, "draws": 12}
    if way == "rectangular graph":  # few trial units, as in a very large data set
        monkeypatch.setattr(scored_trials, "MOST_UNITS", 60)
        monkeypatch.setattr(ladder, "MOST_UNITS", 60)
    graphs = []
    monkeypatch.setattr(loop, "build_graph", lambda *given: graphs.append(graph.build_graph(*given)) or graphs[-1])
    expected = evaluate(embeddings, identities, **options)
    assert graphs[0].square == (way != "rectangular graph")

    def shallow(protocol, orders, *rest):
        return graph.build_graph(protocol, [min(orders)], *rest)

    monkeypatch.setattr(loop, "build_graph", shallow if way == "shallow graph" else lambda *given: None)
    assert evaluate(embeddings, identities, **options) == expected


@pytest.mark.parametrize("score", ["cosine", "csls", "whitened"])
@pytest.mark.parametrize("budget", [300, 10**6])
@pytest.mark.parametrize("data", [tied(3, 120), hub_model(num_identities=120, hub_share=0.03)], ids=["tied", "hubs"])
@pytest.mark.filterwarnings("ignore::cove_lightning.COVEWarning")
def test_sharing_the_pass_of_the_standard_metrics_only_saves_time(data, budget, score, monkeypatch):
    options = {"far": (0.1, 1e-2), "fpir": 0.1, "draws": 6, "score": score, "rules": "all", "metrics": "all"}
    monkeypatch.setattr(blocks, "BLOCK", 64)
    monkeypatch.setattr(graph, "tail_collector", lambda *given: None)
    expected = evaluate(*data, **options)
    collector = pairs.Collector(-np.inf, budget)  # the small budget leaves it too shallow for most draws
    monkeypatch.setattr(graph, "tail_collector", lambda *given: collector)
    assert evaluate(*data, **options) == expected
    assert (collector.floor > -np.inf) == (budget == 300)


def test_the_draws_and_the_search_make_no_pass_of_their_own_beside_the_standard_metrics(monkeypatch):
    data, options = hub_model(num_identities=1200), {"far": 1e-3, "fpir": 0.01, "draws": 20, "score": "csls"}
    scanned, scan = [], pairs.scan
    monkeypatch.setattr(
        pairs, "scan", lambda rows, *rest, **given: scanned.append(len(rows)) or scan(rows, *rest, **given)
    )
    expected = evaluate(*data, **options)
    assert max(scanned) > 2500
    scanned.clear()
    found = evaluate(*data, metrics="all", **options)
    assert max(scanned) < 2500
    assert (found.results, found.searches) == (expected.results, expected.searches)


def test_draws_are_uniform_over_identities_and_their_samples():
    identities = np.repeat(np.arange(6), [1, 1, 2, 2, 4, 10])
    embeddings = np.random.default_rng(0).normal(size=(20, 8))
    draws, _, _ = lay_out(embeddings, identities, num_calibration=3, draws=4000)
    expected = 4000 * 0.5 / np.bincount(identities)[identities]
    assert np.all(np.abs(np.bincount(draws.ravel()) - expected) < 4 * np.sqrt(expected))


@pytest.mark.slow
@pytest.mark.long
def test_sampled_trials_are_unbiased_and_their_errors_count_the_sampling(monkeypatch):
    embeddings, identities = (each.numpy() for each in noisy(150, each=8))
    options = {"far": 0.05, "num_calibration": 40, "draws": 40, "rules": "cove"}
    whole = [evaluate(embeddings, identities, seed=seed, **options).result(0.05) for seed in range(25)]
    monkeypatch.setattr(ladder, "RUNG_EDGES", 600)
    monkeypatch.setattr(trial_pairs, "MOST_PAIRS", 150)
    reports = [evaluate(embeddings, identities, seed=seed, **options) for seed in range(25)]
    assert "at most 2 of each" in reports[0].notes[0]
    for figure in ("tar", "measured_far"):
        sampled = [report.result(0.05) for report in reports]
        assert all(row.sampled for row in sampled)
        gaps = np.array(
            [getattr(one, figure) - getattr(other, figure) for one, other in zip(sampled, whole, strict=True)]
        )
        assert abs(gaps.mean()) < 3 * gaps.std() / math.sqrt(len(gaps))
        claimed = np.mean([getattr(row, f"{figure}_error") for row in sampled])
        assert 0.7 < claimed / np.std([getattr(row, figure) for row in sampled]) < 2


def test_one_huge_identity_does_not_swamp_the_rest():
    identities = np.r_[np.zeros(20_000, int), np.repeat(np.arange(1, 60), 2)]
    embeddings = np.eye(60)[identities] + np.random.default_rng(0).normal(0, 0.01, (len(identities), 60))
    result = evaluate(embeddings, identities, far=0.01, draws=10).result(0.01)
    assert (result.tar, result.sampled) == (1, True)


@pytest.mark.slow
def test_a_large_set_needs_no_whole_matrix_and_no_particular_block(monkeypatch):
    embeddings, identities = noisy(15_000, each=4, width=64)
    options = {"far": 1e-3, "num_calibration": 300, "draws": 5}
    largest, products = [0], exact.products

    def watched(*arguments):
        largest[0] = max(largest[0], (found := products(*arguments)).numel())
        return found

    monkeypatch.setattr(exact, "products", watched)
    expected = evaluate(embeddings, identities, **options)
    assert largest[0] == 1024**2
    monkeypatch.setattr(blocks, "BLOCK", 777)
    assert evaluate(embeddings, identities, **options) == expected
    assert 0 < expected.result(1e-3).tar < 1

"""The figures without a guarantee, against scikit-learn and pytorch-metric-learning."""

import brute_force
import numpy as np
import pytest
import torch
from pytorch_metric_learning.distances import CosineSimilarity, DotProductSimilarity
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
from pytorch_metric_learning.utils.inference import CustomKNN
from scipy.optimize import brentq
from sklearn.metrics import average_precision_score, roc_curve
from support import labelled, noisy, tied

from cove_lightning import Report, compare, evaluate
from cove_lightning.core.scoring import blocks, exact
from cove_lightning.core.scoring.scores import make_score
from cove_lightning.evaluation.standard import all_pairs, curves, ranks
from cove_lightning.evaluation.standard.curves import Tally

FARS = {"tar_far_3e_1": 0.3, "tar_far_1e_2": 0.01, "tar_far_1e_3": 1e-3}
QUICK = {"far": tuple(FARS.values()), "draws": 1, "rules": "cove"}


def pair_figures(scores, same, prior=0.01, miss=1, false_accept=1):
    fars, tars, _ = roc_curve(same, scores, drop_intermediate=False)
    costs = prior * miss * (1 - tars) + (1 - prior) * false_accept * fars
    return {key: tars[fars <= far].max() for key, far in FARS.items()} | {
        "eer": brentq(lambda far: 1 - far - np.interp(far, fars, tars), 0, 1),
        "min_dcf": costs.min() / min(prior * miss, (1 - prior) * false_accept),
    }


def all_figures(scores, identities, sides=None, sessions=None, **costs):
    same = identities[:, None] == identities
    counted = ~np.eye(len(same), dtype=bool)
    if sides is not None:
        counted &= (sides == "probe")[:, None] & (sides == "reference")
    if sessions is not None:
        counted &= ~(same & (sessions[:, None] == sessions))
    rows = [(own[kept], match[kept]) for own, match, kept in zip(scores, same, counted, strict=True)]
    rows = [(own, match) for own, match in rows if match.any()]
    return pair_figures(scores[counted], same[counted], **costs) | {
        "rank1": np.mean([match[own == own.max()].all() for own, match in rows]),
        "map": np.mean([average_precision_score(match, own) for own, match in rows]),
    }


def scores_of(embeddings, score="cosine", cohort=None):
    cohort = cohort and exact.quantise(cohort[0])
    units = make_score(score, cohort).units(exact.quantise(torch.as_tensor(embeddings)))
    return units.score_matrix(units).numpy()


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", 48)
    monkeypatch.setattr(all_pairs, "FEW_PAIRS", 0)
    monkeypatch.setattr(curves, "PILOT_PAIRS", 1 << 14)
    monkeypatch.setattr(ranks, "VALUES_AT_ONCE", 200)
    monkeypatch.setattr(Tally, "HELD", 500)


@pytest.mark.parametrize("columns", [(), ("sides",), ("sessions",), ("sides", "sessions")])
@pytest.mark.parametrize("large", [False, True])
def test_tied_scores_give_the_figures_of_scikit_learn(columns, large, request):
    if large:
        request.getfixturevalue("as_if_large")
    data = labelled(len(columns), 60, *columns)
    found = evaluate(**data, metrics="all", **QUICK).metrics
    assert found == pytest.approx(all_figures(brute_force.score_matrix(data.pop("embeddings")), **data), abs=1e-9)


@pytest.mark.parametrize(
    ("score", "identities", "each"), [("cosine", 6, 30), ("csls", 50, 3), ("whitened", 30, 4), ("snorm", 20, 8)]
)
def test_every_score_and_size_of_identity_with_other_costs(score, identities, each, as_if_large):
    (embeddings, labels), cohort = noisy(identities, each, noise=1.3), (noisy(10, seed=1)[0], ["cohort"] * 30)
    costs = {"target_prior": 0.2, "miss_cost": 10, "false_accept_cost": 2}
    found = evaluate(embeddings, labels, score=score, cohort=cohort, metrics="all", **costs, **QUICK).metrics
    expected = all_figures(scores_of(embeddings, score, cohort), labels.numpy(), prior=0.2, miss=10, false_accept=2)
    assert found == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("name", ["tar", "eer", "min_dcf", "rank1", "map"])
def test_a_figure_is_the_same_alone_in_any_row_order_and_after_a_misleading_pilot(name, as_if_large, monkeypatch):
    embeddings, identities = noisy(60, noise=0.8)
    together = evaluate(embeddings, identities, metrics="all", **QUICK).metrics
    honest = curves.pilot_scores
    monkeypatch.setattr(curves, "pilot_scores", lambda *arguments: honest(*arguments) + 8e6)
    alone = evaluate(embeddings.flip(0), identities.flip(0), metrics=name, **QUICK).metrics
    assert alone == {key: value for key, value in together.items() if key.startswith(name)}


@pytest.mark.parametrize("two_sided", [False, True])
def test_retrieval_equals_pytorch_metric_learning(two_sided):
    embeddings, identities = noisy(30, 5)
    query = torch.arange(150) % 5 < 2
    sides = np.where(query, "query", "gallery") if two_sided else None
    found = evaluate(embeddings, identities, sides=sides, metrics=("rank1", "map"), **QUICK).metrics
    calculator = AccuracyCalculator(
        ("precision_at_1", "mean_average_precision"), knn_func=CustomKNN(CosineSimilarity()), device=embeddings.device
    )
    parts = [each[side] for side in (query, ~query) for each in (embeddings, identities)]
    theirs = calculator.get_accuracy(*(parts if two_sided else (embeddings, identities)))
    assert found == pytest.approx(
        {"rank1": theirs["precision_at_1"], "map": theirs["mean_average_precision"]}, abs=1e-3
    )


def test_templates_are_the_references():
    embeddings, identities = noisy(30, 4)
    sides = np.tile(["probe", "probe", "reference", "reference"], 30)
    report = evaluate(embeddings, identities, sides=sides, template_size=2, metrics="all", **QUICK)
    samples = torch.nn.functional.normalize(embeddings).reshape(30, 4, -1)
    pooled = torch.cat([samples[:, :2], samples[:, 2:].mean(dim=1, keepdim=True)], dim=1).flatten(0, 1)
    expected = all_figures(scores_of(pooled), np.arange(90) // 3, np.tile(["probe", "probe", "reference"], 30))
    assert report.metrics == pytest.approx(expected, abs=1e-3)
    assert (report.metric_counts.queries, report.metric_counts.references) == (60, 30)


def test_a_collapsed_model_earns_nothing_from_its_ties(as_if_large):
    found = evaluate(np.ones((60, 4)), np.arange(60) // 2, metrics="all", **QUICK).metrics
    assert found == pytest.approx(dict.fromkeys([*FARS, "rank1"], 0) | {"eer": 0.5, "min_dcf": 1, "map": 1 / 59})


def test_too_many_matches_give_estimates_that_say_so(monkeypatch):
    data = noisy(10, 40)
    whole = evaluate(*data, metrics="all", **QUICK)
    monkeypatch.setattr(all_pairs, "MOST_MATCHES", 8000)
    part = evaluate(*data, metrics="all", **QUICK)
    assert (part.metric_counts.queries, part.metric_counts.references) == (200, 400)
    assert part.metrics != whole.metrics
    assert part.metrics == pytest.approx(whole.metrics, abs=0.04)
    assert "They are exact" in " ".join(str(whole).split())
    assert "estimates from a random 50.0% of the queries" in " ".join(str(part).split())


def test_they_come_on_request_or_where_no_far_is_in_reach():
    plain, asked = evaluate(*noisy(), target_prior=0.05, **QUICK), evaluate(*noisy(), metrics="all", **QUICK)
    assert (plain.metrics, plain.results) == ({}, asked.results)
    assert "`target_prior` has no effect" in plain.notes[-1]
    unreachable = evaluate(*noisy(), far=1e-6, draws=1)
    assert unreachable.metrics["eer"] == asked.metrics["eer"]
    assert "that with no false accept" in unreachable.notes[-1]


def a_list(identities, count=600):
    first, second = np.triu_indices(len(identities), 1)
    same, random = identities[first] == identities[second], np.random.default_rng(0)
    chosen = random.permutation(np.r_[np.flatnonzero(same), random.choice(np.flatnonzero(~same), count)])
    return first[chosen], second[chosen], same[chosen]


def test_a_list_has_its_own_figures_and_changes_no_others():
    embeddings, identities = tied(0, 60)
    probes, references, same = trials = a_list(identities)
    options = QUICK | {"metrics": "eer", "ignore_identities": [0]}
    without, report = (
        evaluate(embeddings, identities, **options),
        evaluate(embeddings, identities, trials=trials, **options),
    )
    scores = brute_force.score_matrix(embeddings)[probes, references]
    assert report.trials.metrics == pytest.approx(pair_figures(scores, same), abs=1e-9)
    assert (report.results, report.metrics) == (without.results, without.metrics)


def test_folds_give_the_accuracy_at_the_other_folds_threshold():
    embeddings, identities = tied(1, 60)
    probes, references, same = a_list(identities, 150)
    folds, scores = np.arange(len(same)) % 10, brute_force.score_matrix(embeddings)[probes, references]
    accuracies = []
    for own in (folds == fold for fold in range(10)):
        steps = np.unique(scores[~own])
        bars = [-np.inf, *(steps[1:] + steps[:-1]) / 2, np.inf]
        best = max(bars, key=lambda bar: np.sum((scores[~own] > bar) == same[~own]))
        accuracies.append(np.mean((scores[own] > best) == same[own]))
    listed = evaluate(embeddings, None, trials=(probes, references, same, folds)).trials
    assert listed.metrics["accuracy"] == pytest.approx(np.mean(accuracies))
    assert listed.accuracy_error == pytest.approx(np.std(accuracies, ddof=1) / 10**0.5)


def test_a_list_without_identities_says_why_nothing_is_promised():
    (embeddings, identities), cohort = noisy(), (noisy(10, seed=1)[0], ["cohort"] * 30)
    options = {"trials": a_list(identities.numpy()), "score": "snorm", "cohort": cohort, "far": 0.1}
    report = evaluate(embeddings, None, confidence=0.9, **options)
    assert report.trials == evaluate(embeddings, identities, draws=1, **options).trials
    assert (report.results, report.metrics, report.format_version) == ([], {}, 2)
    assert "identities behind the trials are not known" in report.notes[0]
    assert "`confidence`" in report.notes[1]
    assert Report.load(report.save("out")) == report
    with pytest.raises(ValueError, match=r"report\.trials"):
        report.result(0.1)
    with pytest.raises(ValueError, match="none can be held out"):
        evaluate(embeddings, None, **options | {"cohort": None})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": ([0], [1])}, "found 2 parts"),
        ({"trials": ([0, 1], [1], [1, 0])}, "one value for each trial"),
        ({"trials": ([0, 1], [1, 120], [1, 0])}, "row 120.*0 to 119"),
        ({"trials": ([0, -1], [1, 2], [1, 0])}, "row -1"),
        ({"trials": (["a", "b"], [1, 2], [1, 0])}, "whole numbers"),
        ({"trials": ([0, 1], [1, 5], ["target", "nontarget"])}, "found 'target'"),
        ({"trials": ([0, 1], [1, 5], [1, -1])}, "found -1"),
        ({"trials": ([0, 1], [1, 2], [1, 1])}, "2 of its 2 trials are matches"),
        ({"trials": ([0, 1], [1, 5], [1, 0], [3, 3])}, "one fold"),
        ({"metrics": "auc"}, "one of tar, eer"),
        ({"miss_cost": 0}, "positive number"),
        ({"target_prior": 1}, "between 0 and 1"),
    ],
)
def test_bad_lists_and_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(*noisy(), **options)


@pytest.mark.parametrize("known", [True, False])
def test_a_comparison_shows_each_contenders_figures(known):
    embeddings, identities = noisy()
    options = {"trials": a_list(identities.numpy()), "metrics": "eer", **QUICK}
    views, identities = {"whole": embeddings, "cut": embeddings[:, :6]}, identities if known else None
    comparison = compare(views, identities, **options)
    for name, view in views.items():
        alone, own = evaluate(view, identities, **options), comparison.reports[name]
        assert (own.metrics, own.trials) == (alone.metrics, alone.trials)
        assert f"{own.trials.metrics['eer']:.2%}" in (comparison.save("out") / "comparison.md").read_text()


@pytest.mark.parametrize(("name", "ranks_queries"), [("eer", False), ("rank1", True), ("map", True)])
def test_the_page_speaks_of_ranked_queries_only_beside_a_ranking_figure(name, ranks_queries):
    printed = " ".join(str(evaluate(*noisy(), metrics=name, draws=1)).split())
    assert "pairs of different identities" in printed
    assert ("references for each of" in printed) == ranks_queries


def test_the_command_takes_them(cove):
    embeddings, identities = noisy()
    np.savez("rows.npz", embeddings=embeddings, identities=identities)
    flags = "--metrics eer min_dcf --target-prior 0.05 --miss-cost 10 --draws 1 --output out"
    assert "with no guarantee" in cove("evaluate", "--data", "rows.npz", *flags.split()).out
    expected = evaluate(*noisy(), metrics=("eer", "min_dcf"), target_prior=0.05, miss_cost=10, draws=1)
    assert Report.load("out").metrics == expected.metrics


@pytest.mark.parametrize("names", [("rank5", "rank10"), ("rank1", "rank5", "rank10", "map_at_r")])
@pytest.mark.parametrize("columns", [(), ("sides",)])
def test_any_rank_and_the_cmc_curve_count_ties_against(names, columns, as_if_large):
    data = labelled(3, 60, *columns)
    report, identities = evaluate(**data, metrics=names, **QUICK), data["identities"]
    scores, same = brute_force.score_matrix(data["embeddings"]), identities[:, None] == identities
    counted = ~np.eye(len(same), dtype=bool)
    if columns:
        counted &= (data["sides"] == "probe")[:, None] & (data["sides"] == "reference")
    firsts = np.array(
        [
            1 + np.sum(own[kept & ~match] >= own[kept & match].max())
            for own, match, kept in zip(scores, same, counted, strict=True)
            if (kept & match).any()
        ]
    )
    assert (report.metrics["rank5"], report.metrics["rank10"]) == (np.mean(firsts <= 5), np.mean(firsts <= 10))
    assert report.cmc[:10] == [(rank, np.mean(firsts <= rank)) for rank in range(1, 11)]
    assert "report-cmc.png" in (report.save("out") / "report.md").read_text()


def test_map_at_r_equals_that_of_pytorch_metric_learning(as_if_large):
    embeddings, identities = (each[:-3] for each in noisy(30, 7, noise=1.2))
    rounded = exact.quantise(embeddings).double()
    knn = CustomKNN(DotProductSimilarity(normalize_embeddings=False))
    calculator = AccuracyCalculator(include=("mean_average_precision_at_r",), k="max_bin_count", knn_func=knn)
    (expected,) = calculator.get_accuracy(rounded, identities).values()
    assert 0.1 < expected < 0.9
    assert evaluate(embeddings, identities, metrics="map_at_r", **QUICK).metrics == pytest.approx(
        {"map_at_r": expected}
    )


@pytest.mark.parametrize("name", ["rank0", "rank", "rank01", "rank<k>", "recall"])
def test_an_unknown_metric_is_refused(name):
    with pytest.raises(ValueError, match="rank<k>"):
        evaluate(*noisy(), metrics=name)

"""Seeded simulations of what the rules promise."""

import warnings

import numpy as np
import pytest

from cove_lightning import Verifier, compare, evaluate, hub_model

pytestmark = pytest.mark.slow
POPULATION = hub_model(num_identities=1400, samples_per_identity=2, hub_share=0.03)


def singles(count, seed, hub_share=0.03):
    return hub_model(num_identities=count, samples_per_identity=1, hub_share=hub_share, seed=seed)[0]


@pytest.mark.parametrize("score", ["cosine", "csls", "snorm", "whitened"])
def test_cove_holds_its_level(score):
    row = evaluate(*POPULATION, far=1e-2, num_calibration=40, draws=1500, score=score, rules="cove").result(1e-2)
    assert abs(row.measured_far - row.level) < 3 * row.measured_far_error < 0.15 * row.level


def test_pair_based_rules_break_their_targets():
    rules = ("quantile", "binomial", "pair_conformal")
    report = evaluate(*POPULATION, far=(1e-3, 1e-2), num_calibration=60, draws=1000, rules=rules)
    for rule in ("quantile", "pair_conformal"):
        row = report.result(1e-3, rule)
        assert row.measured_far - 4 * row.measured_far_error > report.result(1e-3).level
    assert report.result(1e-3, "quantile").measured_far > 1.5e-3
    assert report.result(1e-2, "binomial").share_over_far > 0.15


def test_the_valid_threshold_rules_hold():
    report = evaluate(
        *POPULATION, far=0.05, num_calibration=200, draws=400, rules=("u_conformal", "disjoint", "disjoint_pac")
    )
    for rule in ("u_conformal", "disjoint"):
        row = report.result(0.05, rule)
        assert 0.02 < row.measured_far < 0.05 + 3 * row.measured_far_error
    assert 0 < report.result(0.05, "disjoint_pac").share_over_far <= 0.05 + 0.03


def test_confidence_keeps_single_sets_within_the_far():
    plain, confident = (
        evaluate(*POPULATION, far=1e-2, num_calibration=150, draws=400, rules="cove", confidence=confidence).result(
            1e-2
        )
        for confidence in (None, 0.95)
    )
    assert confident.share_over_far <= 0.05 < 0.3 < plain.share_over_far
    assert confident.tar > 0


def test_the_variant_holds_with_the_probe_in_calibration():
    """Each probe is a fresh sample of a calibration identity, and each reference is a stranger."""
    m, far, rates = 20, 0.05, []
    for seed in range(400):
        embeddings = hub_model(num_identities=m + 100, samples_per_identity=6, hub_share=0.03, seed=seed)[0].reshape(
            -1, 6, 64
        )
        trials = embeddings[:m, 1:].reshape(-1, 64), embeddings[m:, 0]
        rates.append(Verifier(embeddings[:m, 0]).verify(*trials, far=far, probe_in_calibration=True).double().mean())
    assert far / 2 < np.mean(rates) < far + 2 * np.std(rates) / np.sqrt(len(rates))


@pytest.mark.parametrize(("m", "far"), [(30, 0.1), (150, 0.05)])
@pytest.mark.filterwarnings("ignore:This threshold depends on")
def test_a_fixed_threshold_holds_on_unrounded_cosines(m, far):
    rates = []
    for seed in range(200):
        units = singles(m + 100, seed)
        fresh = units[m:] / np.linalg.norm(units[m:], axis=1, keepdims=True)
        rates.append(
            np.mean((fresh @ fresh.T)[np.triu_indices(100, 1)] > Verifier(units[:m]).cosine_threshold(far=far))
        )
    assert far / 4 < np.mean(rates) < far


def test_the_shift_test_keeps_its_size_and_finds_hubs():
    def p_values(hub_share, count):
        return np.array(
            [
                Verifier(singles(60, seed, 0.01)).shift_test(singles(40, 1000 + seed, hub_share), range(40), seed=seed)
                for seed in range(count)
            ]
        )

    same = p_values(0.01, 200)
    assert 0.01 < np.mean(same <= 0.05) < 0.09
    assert 0.4 < np.mean(same <= 0.5) < 0.6
    assert np.mean(p_values(0.25, 30) <= 0.05) > 0.9


def test_like_pools_are_rarely_flagged_however_many_draws():
    flagged = 0
    for seed in range(40):
        embeddings, identities = hub_model(num_identities=120, samples_per_identity=2, hub_share=0.03, seed=seed)
        with warnings.catch_warnings(action="ignore"):
            pool = embeddings[120:], identities[120:]
            report = evaluate(
                embeddings[:120], identities[:120], far=1e-2, split="fixed", calibration=pool, draws=60, rules="cove"
            )
        flagged += any("significantly" in warning for warning in report.warnings)
    assert flagged <= 2


def two_encoders(identities, seed):
    """Two noisy views of one population, whose identities differ in how hard they are."""
    random = np.random.default_rng(seed)
    labels = np.repeat(np.arange(identities), 3)
    centres, hardness = random.normal(size=(identities, 16))[labels], random.uniform(0.5, 1.5, identities)[labels, None]
    shared = random.normal(size=centres.shape)
    views = {
        name: centres + hardness * noise * (shared + random.normal(size=centres.shape))
        for name, noise in (("a", 0.6), ("b", 0.7))
    }
    return views, labels


@pytest.mark.long
def test_the_interval_of_a_comparison_covers_the_truth_at_about_its_rate():
    options = {"far": 0.02, "num_calibration": 40, "rules": "cove"}
    views, labels = two_encoders(6000, 0)
    tars = [
        evaluate(view, labels, sample_ids=range(len(labels)), draws=300, **options).result(0.02).tar
        for view in views.values()
    ]
    covered = by_draws_alone = 0
    for seed in range(1, 91):
        comparison = compare(*two_encoders(100, seed), draws=30, seed=seed, **options)
        (gap,) = comparison.differences
        truth = (tars[0] - tars[1]) * (1 if gap.better == "a" else -1)
        covered += gap.low <= truth <= gap.high
        by_draw = np.subtract(*(report.result(0.02).tar_by_draw for report in comparison.reports.values()))
        by_draws_alone += abs(gap.difference - truth) <= 1.96 * by_draw.std(ddof=1) / np.sqrt(30)
    assert 0.9 <= covered / 90 < 1
    assert by_draws_alone / 90 < 0.7


def unlike_sides(seed):
    """A population whose references are cleaner than its probes, and lean one way."""
    embeddings, identities = hub_model(num_identities=1400, samples_per_identity=2, hub_share=0.03, seed=seed)
    embeddings[::2] += np.random.default_rng(seed).normal(0, 0.1, embeddings[::2].shape)
    embeddings[1::2, 0] += 0.5
    return {"embeddings": embeddings, "identities": identities, "sides": ["probe", "reference"] * 1400}


def test_two_sides_hold_their_level():
    row = evaluate(**unlike_sides(0), far=1e-2, num_calibration=60, draws=500, rules="cove").result(1e-2)
    assert abs(row.measured_far - row.level) < 3 * row.measured_far_error < 0.25 * row.level


@pytest.mark.parametrize("sides", [None, ["probe", "reference"] * 1400])
def test_the_capped_rule_keeps_single_sets_within_the_far_with_a_larger_budget(sides):
    data = unlike_sides(1) | {"sides": sides}
    report = evaluate(**data, far=1e-2, num_calibration=300, draws=300, rules="cove", confidence=0.95)
    capped, plain = report.result(1e-2, "cove_capped"), report.result(1e-2)
    assert capped.share_over_far <= 0.05
    assert capped.budget > 2 * plain.budget

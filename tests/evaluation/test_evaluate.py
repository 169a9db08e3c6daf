import random

import numpy as np
import pytest
import torch
from support import NOISY, noisy, one_hot

from cove_lightning import evaluate, hub_model, sweep


def test_separable_data():
    result = evaluate(*one_hot(), far=0.01, num_calibration=13).result(0.01)
    assert (result.tar, result.measured_far, result.level, result.tar_spread) == (1, 0, 1 / 105, 0)


@pytest.mark.parametrize("score", ["cosine", "csls", "snorm"])
def test_a_collapsed_model_accepts_nothing(score):
    report = evaluate(
        torch.ones(60, 8),
        one_hot()[1],
        far=0.01,
        num_calibration=13,
        rules="all",
        score=score,
        draws=3,
        diagnostics=True,
    )
    assert {(row.tar, row.measured_far) for row in report.results} == {(0, 0)}
    assert "ties" in report.notes[0]


def test_three_kinds_of_too_little_data():
    embeddings, identities = noisy(86)
    with pytest.raises(ValueError, match="Too few identities: found 1"):
        evaluate(embeddings, identities * 0)
    with pytest.raises(ValueError, match="single sample"):
        evaluate(embeddings, range(len(embeddings)))
    report = evaluate(embeddings, identities, far=1e-3)
    assert "44 calibration identities: 88 in all with these settings, or set `num_calibration=44`" in report.notes[0]
    assert {(row.reachable, row.tar, row.measured_far, row.level) for row in report.results} == {(False, None, None, 0)}


@pytest.mark.parametrize(("options", "total"), [({}, 88), ({"score": "csls"}, 110), ({"confidence": 0.95}, 292)])
def test_the_total_named_is_the_least_that_reaches(options, total):
    short, enough = (evaluate(*noisy(count), far=1e-3, draws=1, **options) for count in (total - 1, total))
    assert f": {total} in all" in short.notes[0]
    assert enough.result(1e-3).reachable


def test_default_fars_and_size():
    report = evaluate(*noisy(101), draws=2)
    assert (report.settings.num_calibration, sorted({row.far for row in report.results})) == (50, [1e-3, 1e-2, 1e-1])
    assert evaluate(*noisy(4100, each=2), far=1e-6, draws=1).settings.num_calibration == 2000
    assert "unreachable" in evaluate(*noisy(3)).notes[0]


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 0.0])
def test_a_row_without_a_direction_is_named(value):
    embeddings, identities = noisy()
    embeddings[5] = value
    with pytest.raises(ValueError, match=r"row 5 \(identity '1'\)"):
        evaluate(embeddings, identities)


def test_row_order_label_type_and_array_type_change_nothing():
    embeddings, identities = noisy()
    options = {**NOISY, "rules": "all", "draws": 5}
    expected = evaluate(embeddings, identities, **options)
    assert 0 < expected.result(0.05).tar < 1
    order = np.random.default_rng(0).permutation(120)
    assert evaluate(embeddings[order], identities[order], **options) == expected
    frozen = embeddings.numpy().astype(">f8")
    frozen.flags.writeable = False
    assert evaluate(frozen, [str(each) for each in identities.tolist()], **options) == expected
    assert evaluate(embeddings.numpy()[::-1], identities.numpy()[::-1], **options) == expected
    assert evaluate(embeddings.clone().requires_grad_(), list(identities), **options) == expected
    assert evaluate(embeddings, identities, **options, seed=1).results != expected.results


@pytest.mark.slow
def test_a_result_does_not_depend_on_what_else_is_asked():
    data = hub_model(num_identities=900)
    together = evaluate(*data, far=(0.1, 1e-2, 1e-4), rules=("oracle", "disjoint", "quantile"), draws=5)
    for far, rule in [(0.1, "cove"), (0.1, "oracle"), (1e-2, "disjoint"), (1e-4, "cove")]:
        assert evaluate(*data, far=far, rules=rule, draws=5).result(far, rule) == together.result(far, rule)


def test_sample_ids_fix_the_draws_and_count_repeats_once():
    embeddings, identities = noisy()
    ids = torch.arange(120)
    expected = evaluate(embeddings, identities, sample_ids=ids, **NOISY)
    assert evaluate(-embeddings, identities, sample_ids=ids, **NOISY) == expected
    assert evaluate(-embeddings, identities, **NOISY) != evaluate(embeddings, identities, **NOISY)
    padded = [*range(120), 0, 7]
    assert evaluate(embeddings[padded], identities[padded], sample_ids=ids[padded], **NOISY) == expected
    with pytest.warns(UserWarning, match="40 rows repeat an identity and sample id"):
        evaluate(embeddings, identities, sample_ids=ids % 3 // 2, **NOISY)


def test_the_global_random_state_is_untouched():
    def state():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()  # noqa: NPY002

    embeddings, identities = noisy(60)
    before = state()
    evaluate(
        embeddings,
        identities,
        rules="all",
        score="snorm",
        diagnostics=True,
        split="group",
        groups=identities % 2,
        draws=2,
    )
    assert state() == before


def test_a_cohort_is_held_out_whatever_the_score():
    embeddings, identities = noisy(100)
    counts = [evaluate(embeddings, identities, score=score, cohort=0.3, draws=1).counts for score in ("cosine", "csls")]
    assert counts[0] == counts[1]
    assert (counts[0].cohort_identities, counts[0].cohort_units, counts[0].trial_identities) == (30, 90, 70)
    assert evaluate(embeddings, identities, score="snorm", draws=1).settings.num_calibration == 40
    given = evaluate(
        embeddings[:240], identities[:240], score="csls", cohort=(embeddings[240:], identities[240:]), draws=1
    )
    assert (given.counts.cohort_units, given.settings.num_calibration) == (60, 40)


def test_a_shifted_pool_is_flagged_and_a_like_one_is_not():
    embeddings, identities = noisy(160)
    options = {"split": "fixed", "calibration": (embeddings[240:], identities[240:]), "far": 0.01, "draws": 30}
    assert evaluate(embeddings[:240], identities[:240], **options).warnings == []
    with pytest.warns(UserWarning, match="significantly over|heavier"):
        report = evaluate(embeddings[:240] + 1.5, identities[:240], **options)
    assert report.result(0.01).measured_far > 10 * report.result(0.01).level
    assert "significantly over" in report.warnings[0]
    assert report.shift_p_value == 0.001


def test_a_sweep_equals_single_reports():
    reports = sweep(*noisy(), num_calibration=[10, 20], far=0.05, draws=5)
    assert reports == [evaluate(*noisy(), num_calibration=size, far=0.05, draws=5) for size in (10, 20)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"far": 1}, "between 0 and 1"),
        ({"far": []}, "far is empty"),
        ({"far": "often"}, "must be a number"),
        ({"draws": 0}, "at least 1"),
        ({"draws": 10**9}, "at most 100,000"),
        ({"num_calibration": 10**6}, "at most 20,000"),
        ({"num_calibration": 39}, "takes 41 identities; found 40"),
        ({"score": "dot"}, "cosine, csls, snorm"),
        ({"rules": ["best"]}, "Each rule must be"),
        ({"cohort_top_k": 5}, "belongs to the snorm"),
        ({"confidence": 0.9, "probe_in_calibration": True}, "one or the other"),
        ({"split": "fixed"}, "give `calibration`"),
        ({"split": "group"}, "two groups"),
        ({"calibration": noisy()}, "belongs to the fixed split"),
        ({"calibration": noisy(), "split": "fixed"}, "share 40 identities"),
        ({"cohort": noisy(5)}, "share 5 identities"),
        ({"cohort": (torch.ones(10, 3), ["z"] * 10)}, "3 and 16"),
        ({"groups": range(120)}, "in two groups"),
        ({"identities": np.arange(120) / 3}, "integers or strings"),
        ({"identities": [None] * 120}, "An identity is empty"),
        ({"identities": [1, 2]}, "120 embeddings but 2 identities"),
        ({"embeddings": torch.ones(120)}, r"shape \(samples, width\)"),
        ({"embeddings": torch.ones(1, 70_000).expand(120, -1)}, "at most 65,536"),
        ({"embeddings": torch.ones(0, 4), "identities": []}, "no samples"),
    ],
)
def test_bad_input_is_refused(options, message):
    data = dict(zip(("embeddings", "identities"), noisy(), strict=True))
    with pytest.raises(ValueError, match=message):
        evaluate(**data | options)


@pytest.mark.parametrize(
    ("far", "budget", "tar", "tar_error", "oracle", "ratio", "ratio_error"),
    [
        (1e-3, 321, 0.0974, 4e-4, 0.0970, 1.01, 0.01),
        (1e-4, 32, 0.0269, 2e-4, 0.0273, 1.01, 0.02),
        (1e-5, 3, 0.0059, 1e-4, 0.0057, 1.04, 0.03),
    ],
)
@pytest.mark.slow
def test_omniglot_reference_values(omniglot, far, budget, tar, tar_error, oracle, ratio, ratio_error):
    report = evaluate(omniglot["embeddings"], omniglot["identities"], far=far, num_calibration=800, draws=400)
    row = report.result(far)
    assert (row.budget, row.sampled) == (budget, False)
    assert abs(row.tar - tar) < 4 * np.hypot(row.tar_error, tar_error)
    assert abs(row.measured_far / row.level - ratio) < 4 * np.hypot(row.measured_far_error / row.level, ratio_error)
    assert abs(report.result(far, "oracle").tar - oracle) < 0.001


@pytest.mark.parametrize(
    ("options", "budget", "tar", "oracle"),
    [
        ({"num_calibration": 800, "confidence": 0.95}, 46, 0.035, None),
        ({"num_calibration": 600, "score": "csls"}, 180, 0.157, 0.158),
        ({"num_calibration": 600, "score": "snorm"}, 180, 0.089, 0.091),
    ],
)
@pytest.mark.slow
@pytest.mark.long
def test_omniglot_approximate_reference_values(omniglot, options, budget, tar, oracle):
    # Cohort scores vary with the cohort, which the seed picks.
    data = omniglot["embeddings"], omniglot["identities"]
    reports = [evaluate(*data, far=1e-3, draws=20, seed=seed, **options) for seed in range(3)]
    assert reports[0].result(1e-3).budget == budget
    for rule, expected in (("cove", tar), ("oracle", oracle)):
        mean = np.mean([report.result(1e-3, rule).tar for report in reports])
        assert expected is None or mean == pytest.approx(expected, rel=0.07)


def test_a_column_of_labels_is_taken_and_repeated_rows_are_noted():
    embeddings, identities = noisy()
    plain = evaluate(embeddings, identities, **NOISY)
    assert (evaluate(embeddings, identities[:, None], **NOISY), plain.notes) == (plain, [])
    (note,) = evaluate(embeddings.repeat(2, 1), identities.repeat(2), **NOISY).notes
    assert "of their identity: 120." in note

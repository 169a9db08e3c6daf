"""The whitened score: its map, its guarantee, and the advice to use it."""

import json
from dataclasses import replace

import brute_force
import numpy as np
import pytest
import torch
from support import noisy, shared_file

from cove_lightning import COVEFAR, Gallery, GuaranteeWarning, InputWarning, Verifier, compare, evaluate
from cove_lightning.core.scoring import exact, whitening
from cove_lightning.core.scoring.whitening import Whitening
from cove_lightning.evaluation import reporting


def lopsided(identities, each=3, seed=0, width=24):
    """Samples that share a direction, and whose noise lies mostly along three axes, as real embeddings' does."""
    random = np.random.default_rng(seed)
    labels = np.repeat(np.arange(identities), each)
    noise = random.normal(size=(len(labels), width)) * np.r_[[3.0] * 3, [0.5] * (width - 3)]
    return random.normal(size=(identities, width))[labels] + noise + 2, labels


def quantised(rows):
    return exact.quantise(exact.as_matrix(rows))


@pytest.mark.parametrize("count", [10, 23, 24, 25, 300])
@pytest.mark.parametrize("oddity", ["none", "equal rows", "a zero column"])
def test_units_follow_the_definition_for_any_shape_of_cohort(count, oddity):
    cohort, rows = lopsided(count, 1)[0], lopsided(50, seed=1)[0]
    if oddity == "equal rows":
        cohort[2:] = cohort[2]
    if oddity == "a zero column":
        cohort[:, 5] = 0
    units = Whitening.fit(quantised(cohort)).apply(quantised(rows))
    assert np.array_equal(units, brute_force.whitened(rows, cohort))


def test_one_embedding_gets_one_unit_in_any_batch_thread_count_or_autocast():
    cohort, rows = (quantised(lopsided(400, seed=seed, width=200)[0]) for seed in (0, 1))
    fitted = Whitening.fit(cohort)
    whole, threads = fitted.apply(rows), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with torch.autocast("cpu", dtype=torch.bfloat16):
            again = Whitening.fit(cohort.flip(0))
            assert torch.equal(torch.cat([again.apply(part) for part in rows.split(7)]), whole)
    finally:
        torch.set_num_threads(threads)


def test_a_cohort_of_equal_rows_only_centres_and_its_mean_has_no_direction():
    rows, identities = lopsided(40)
    cohort = np.tile(rows[:1] + 1, (12, 1))
    with pytest.warns(InputWarning, match="cohort's embeddings are equal"):
        verifier = Verifier(rows[::3], score="whitened", cohort=cohort)
    units = brute_force.whitened(rows[1:3], cohort)
    cosine = units[0] @ units[1] / exact.scale(24) ** 2
    assert verifier.explain(rows[1:2], rows[2:3]).score.item() == pytest.approx(cosine, abs=1e-12)
    with pytest.raises(ValueError, match="probes: row 0 equals the mean"):
        verifier.verify(cohort[:1], rows[:1], far=0.1)
    with pytest.warns(InputWarning, match="are equal"):
        gallery = Gallery(rows, identities, fpir=0.2, score="whitened", cohort=cohort)
    assert gallery.search({"embeddings": cohort[:1]}).reasons[0].startswith("not searched")
    with pytest.warns(InputWarning, match="are equal"):
        assert evaluate(rows, identities, far=0.1, draws=2, score="whitened", cohort=cohort).result(0.1).tar > 0


def test_a_collapsed_model_gives_the_metric_zero_and_no_error():
    metric = COVEFAR(far=0.1, score="whitened")
    metric.update(torch.ones(120, 8), torch.arange(120) // 2)
    with pytest.warns(InputWarning, match="are equal"), pytest.warns(GuaranteeWarning, match="equals the mean"):
        assert metric.compute() == 0


def test_too_wide_a_map_is_refused():
    with pytest.raises(ValueError, match="at most 4,096, and these embeddings have 4,097"):
        evaluate(*noisy(width=4097), score="whitened")


def test_what_is_saved_keeps_its_map_and_never_fits_it_again(monkeypatch):
    (rows, identities), cohort, new = lopsided(60), lopsided(40, seed=1)[0], lopsided(30, seed=2)[0]
    verifier = Verifier.from_samples(rows, identities, score="whitened", cohort=cohort)
    gallery = Gallery(rows, identities, fpir=0.1, score="whitened", cohort=cohort)
    folders = verifier.save_pretrained("verifier"), gallery.save_pretrained("gallery")
    assert [json.loads((each / f"{each.name}.json").read_text())["format_version"] for each in folders] == [3, 2]
    monkeypatch.delattr(whitening.Whitening, "fit")
    assert torch.equal(Verifier.from_pretrained("verifier").rank(new[1:], new[:-1]), verifier.rank(new[1:], new[:-1]))
    loaded = Gallery.from_pretrained("gallery")
    for each in (gallery, loaded):
        each.add(new[:3], ["new"] * 3)
    assert loaded.search(new, top_k=2).candidates == gallery.search(new, top_k=2).candidates
    for each in (gallery.cosine_threshold, lambda: verifier.cosine_threshold(far=0.3)):
        with pytest.raises(ValueError, match="No cosine threshold can replace the whitened score"):
            each()


def test_an_audit_knows_its_own_identities_and_counts_what_verify_accepts():
    rows, identities = lopsided(140)
    verifier = Verifier.from_samples(rows[:300], identities[:300], score="whitened", far=0.05)
    with pytest.warns(InputWarning, match="leaves out 100 identities"):
        audit = verifier.audit(rows, [f"renamed {each}" for each in identities])
    first, second = np.array(np.triu_indices(120, 1)) + 300
    accepted, same = verifier.verify(rows[first], rows[second]).numpy(), identities[first] == identities[second]
    assert (audit.tar, audit.measured_far) == pytest.approx((accepted[same].mean(), accepted[~same].mean()))
    assert verifier.shift_test(rows[300:], identities[300:]) > 0.01
    assert verifier.shift_test(rows[300:] + 9 * np.eye(24)[10], identities[300:]) < 0.01


@pytest.mark.slow
def test_the_far_and_the_fpir_hold_on_fresh_identities():
    fars, fpirs = [], []
    for seed in range(300):
        cohort, calibration, enrolled, fresh = np.split(lopsided(260, 1, seed)[0], [15, 54, 100])
        verifier = Verifier(calibration, score="whitened", cohort=cohort)
        fars.append(verifier.verify(fresh[::2], fresh[1::2], far=0.05).double().mean().item())
        strangers = calibration, range(100, 139)
        gallery = Gallery(enrolled, range(46), fpir=0.1, calibration=strangers, score="whitened", cohort=cohort)
        fpirs.append(np.mean([each is not None for each in gallery.search(fresh).identities]))
    for rates, level in ((fars, 0.05), (fpirs, 0.1)):
        assert abs(np.mean(rates) - level) < 3 * np.std(rates) / 300**0.5 < 0.15 * level


def test_the_advice_gives_the_tars_of_a_comparison_and_changes_no_other_figure(monkeypatch):
    data, options = lopsided(200), {"far": 0.01, "draws": 10}
    report = evaluate(*data, **options)
    compared = compare(*data, score=["cosine", "whitened"], **options).reports
    trial = report.score_trial
    assert [trial.cosine, trial.whitened] == [each.result(0.01).tar for each in compared.values()]
    said = " ".join(repr(report).split())
    assert f"whitened accepted {trial.whitened:.1%} of true matches and cosine {trial.cosine:.1%}" in said
    assert "--score whitened" in said
    assert "no part in this choice" in said
    monkeypatch.setattr(reporting, "compare_scores", lambda protocol, row: None)
    assert evaluate(*data, **options) == replace(report, score_trial=None)


def test_whitening_is_not_advised_where_it_gains_nothing_or_the_far_would_be_out_of_reach():
    assert "--score whitened" not in repr(evaluate(*noisy(100, noise=0.1), far=0.01, draws=3))
    assert evaluate(*lopsided(28), far=0.01, draws=3).score_trial is None
    assert evaluate(*lopsided(100), far=0.01, draws=3, score="csls").score_trial is None


def test_large_data_is_tried_on_a_part_that_ignores_row_order():
    rows, identities = lopsided(900, each=4)
    first, second = (evaluate(rows[::step], identities[::step], far=0.01, draws=2).score_trial for step in (1, -1))
    assert first == second
    assert first.samples == 2499


@pytest.mark.slow
@pytest.mark.parametrize(("name", "least"), [("omniglot_resnet18.npz", 0.19), ("abt_buy_minilm.npz", 0.67)])
def test_whitening_gains_on_real_data(name, least):
    with np.load(shared_file(name)) as saved:
        assert evaluate(**saved, far=1e-3, score="whitened", rules="cove", draws=20).result(1e-3).tar >= least

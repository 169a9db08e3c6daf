import math
from collections import Counter
from fractions import Fraction
from itertools import combinations, permutations

import brute_force
import numpy as np
import pytest
from support import lay_out, noisy, tied

from cove_lightning import compare, evaluate, hub_model


def test_diagnostics_are_on_request_and_change_no_result():
    plain, diagnosed = (evaluate(*noisy(), draws=5, diagnostics=flag) for flag in (False, True))
    assert plain.diagnostics is None
    assert diagnosed.results == plain.results


def test_the_tail_equals_the_brute_force():
    embeddings, identities = tied(3, 40)
    options = {"far": 0.1, "num_calibration": 15, "draws": 4}
    (tail,) = evaluate(embeddings, identities, diagnostics=True, **options).diagnostics.tails
    scores, rows, sizes = brute_force.score_matrix(embeddings), range(len(identities)), np.bincount(identities)
    bar = brute_force.oracle(scores, identities, rows, Fraction(13, 136))
    shares = [
        [np.mean(scores[row, identities == other] > bar) for other in range(40) if other != identities[row]]
        for row in rows
    ]
    rate = np.average(np.mean(shares, axis=1), weights=1 / sizes[identities])
    square = np.average(
        [np.mean([x * y for x, y in permutations(each, 2)]) for each in shares], weights=1 / sizes[identities]
    )
    assert tail.zoo_index == pytest.approx(max(0, square / rate**2 - 1))
    assert tail.hubs[0].rate == pytest.approx(np.mean(shares, axis=1).max())
    assert tail.oracle_threshold == pytest.approx(bar / 4094**2)

    met, taken = Counter(), Counter()
    for calibration in lay_out(embeddings, identities, **options)[0]:
        for a, b in combinations(rows, 2):
            if identities[a] == identities[b] not in identities[calibration] and scores[a, b] > bar:
                load = min(3, int((scores[np.ix_([a, b], calibration)] >= scores[a, b]).sum()))
                met[load] += 1 / math.comb(sizes[identities[a]], 2)
                taken[load] += (brute_force.rank(scores, calibration, a, b) <= 13) / math.comb(sizes[identities[a]], 2)
    assert {row.load: row.accepted for row in tail.acceptance_by_load} == pytest.approx(
        {load: taken[load] / met[load] for load in met}
    )


def test_the_zoo_index_finds_hubs_and_predicts_the_spread():
    random = np.random.default_rng(0)
    even = evaluate(random.normal(size=(1400, 32)), np.arange(1400) // 2, far=0.01, draws=2, diagnostics=True)
    assert even.diagnostics.tails[0].zoo_index < 0.02
    assert even.diagnostics.tails[0].effective_pairs > 0.85 * even.diagnostics.tails[0].pairs

    embeddings, identities = hub_model(num_identities=1400, samples_per_identity=2, hub_share=0.03)
    report = evaluate(embeddings, identities, far=0.01, num_calibration=200, draws=150, diagnostics=True)
    (tail,), row = report.diagnostics.tails, report.result(0.01)
    assert tail.zoo_index > 3
    assert all(embeddings[identities == int(hub.identity), 0].mean() > 0.8 for hub in tail.hubs)
    assert row.measured_far_spread == pytest.approx(math.sqrt(row.level / tail.effective_pairs), rel=0.35)


@pytest.mark.parametrize("score", ["cosine", "csls"])
def test_one_photo_under_two_identities_is_found(score):
    embeddings, identities = noisy()
    embeddings[50] = embeddings[4] + 1e-3
    cohort = noisy(10, seed=1)[0], ["cohort"] * 30
    ids = [f"photo {row}" for row in range(120)]
    found = evaluate(
        embeddings, identities, sample_ids=ids, score=score, cohort=cohort, draws=2, diagnostics=True
    ).diagnostics
    assert found.near_identical_count == 1
    assert set(found.near_identical[0].samples) == set(found.worst_pairs[0].samples) == {"photo 4", "photo 50"}
    assert set(found.near_identical[0].identities) == {"1", "16"}


def test_groups_equal_the_brute_force():
    embeddings, identities = tied(4, 40)
    groups, options = identities % 3, {"far": 0.2, "num_calibration": 10, "draws": 1}
    report, scores = evaluate(embeddings, identities, groups=groups, **options), brute_force.score_matrix(embeddings)
    (calibration,) = lay_out(embeddings, identities, **options)[0]
    tried = [row for row in range(len(identities)) if identities[row] not in identities[calibration]]

    def accepts(a, b):
        return brute_force.rank(scores, calibration, a, b) <= 13

    sizes = np.bincount(identities)[identities]
    assert [row.group for row in report.groups] == ["0", "1", "2"]
    for row in report.groups:
        members = [each for each in tried if groups[each] == int(row.group)]
        assert (row.tar, row.within_far) == pytest.approx(brute_force.rates(accepts, identities, members))
        anyone = [(a, b) for a in members for b in tried if identities[a] != identities[b]]
        weights = [1 / (sizes[a] * sizes[b]) for a, b in anyone]
        assert row.measured_far == pytest.approx(np.average([accepts(a, b) for a, b in anyone], weights=weights))


def test_a_comparison_shares_its_draws_even_without_ids():
    embeddings, identities = noisy(60)
    comparison = compare(
        {"same": embeddings, "mirrored": -embeddings, "cut": embeddings[:, :4]}, identities, far=0.05, draws=10
    )
    assert comparison.reports["same"] == comparison.reports["mirrored"]
    assert comparison.ranking(0.05)[-1] == "cut"
    gaps = {(gap.better, gap.worse): gap for gap in comparison.differences}
    assert (gaps["same", "mirrored"].low, gaps["same", "mirrored"].high) == (0, 0)
    assert gaps["same", "cut"].low > 0


def test_compared_scores_share_a_cohort():
    comparison = compare(*noisy(100), score=["cosine", "csls", "snorm"], cohort_top_k=10, far=0.05, draws=5)
    assert comparison.reports["cosine"] == evaluate(*noisy(100), cohort=0.2, far=0.05, draws=5)
    assert comparison.reports["snorm"] == evaluate(*noisy(100), score="snorm", cohort_top_k=10, far=0.05, draws=5)
    with pytest.raises(ValueError, match="at least two"):
        compare(*noisy())


def test_a_comparison_on_a_fixed_split():
    embeddings, identities = noisy(120)
    views = {"whole": embeddings, "cut": embeddings[:, :4]}
    pool = {name: view[180:] for name, view in views.items()}, identities[180:]
    comparison = compare(
        {name: view[:180] for name, view in views.items()}, identities[:180], split="fixed", calibration=pool, far=0.05
    )
    assert (comparison.differences[0].better, comparison.differences[0].low > 0) == ("whole", True)

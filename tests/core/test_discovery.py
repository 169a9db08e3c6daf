"""The rule of a matching, against its definition and against every sample of small cases."""

from fractions import Fraction
from functools import cache
from itertools import combinations, pairwise, product
from math import comb

import numpy as np
import pytest

from cove_lightning.core.rules.discovery import DiscoveryRule


@cache
def u(proposals, n, a, risk):
    for v in range(1, proposals - n + 1):
        ways = sum(comb(v + a, seen) * comb(proposals - v - a, n - seen) for seen in range(a + 1))
        if Fraction(ways, comb(proposals, n)) <= risk:
            return v - 1
    return proposals - n


def sure(proposals, n, found, unreviewed, share, risk):
    most = 0
    while most < n - 1 and u(proposals, n, most + 1, risk / (most + 2)) <= share * (proposals - n):
        most += 1
    return found <= most and u(proposals, n, found, risk / (most + 1)) <= share * unreviewed


def passes(proposals, n, found, unreviewed, fdr, confidence):
    fdr = Fraction(str(fdr))
    if confidence:
        return sure(proposals, n, found, unreviewed, fdr, 1 - Fraction(str(confidence)))
    on_average = (1 + found) * (proposals - n) <= fdr * unreviewed * (n + 1)
    return on_average and sure(proposals, n, found, unreviewed, 2 * fdr, Fraction(1, 20))


def by_definition(wrong, sample, fdr, confidence, joins=None):
    ends = [0, *(joins or range(1, len(wrong) + 1))]
    for start, k in reversed(list(pairwise(ends))):
        found, unreviewed = sum(wrong[each] for each in sample if each < k), k - sum(each < k for each in sample)
        is_confirmed = any(start <= each < k and not wrong[each] for each in sample)
        room = Fraction(9, 10) if joins else 1
        if (is_confirmed or not found) and passes(len(wrong), len(sample), found, room * unreviewed, fdr, confidence):
            return k
    return 0


def wrong_share(wrong, sample, cut):
    unreviewed = np.delete(np.arange(len(wrong)), sample)
    listed = np.asarray(wrong)[unreviewed[unreviewed < cut]]
    return Fraction(int(listed.sum()), max(len(listed), 1))


@pytest.mark.parametrize(
    ("n", "fdr", "confidence", "joins"),
    [
        (4, 0.45, None, None),
        (5, 0.4, None, None),
        (4, 0.5, None, (1, 2, 5, 6, 9)),
        (4, 0.5, 0.5, None),
        (5, 0.7, 0.75, (3, 4, 7, 9)),
    ],
)
def test_every_pattern_and_sample_follows_the_definition_and_keeps_the_promise(n, fdr, confidence, joins):
    rule, cuts = DiscoveryRule(fdr, confidence, 9, n, bool(joins)), set()

    @cache
    def cut_of(sample, answers):
        cut = rule.cut(np.array(sample), np.array(answers), joins and np.array(joins))
        assert cut == by_definition(
            dict.fromkeys(range(9)) | dict(zip(sample, answers, strict=True)), sample, fdr, confidence, joins
        )
        cuts.add(cut)
        return [place for place in range(cut) if place not in sample]

    bound = Fraction(str(fdr))
    for wrong in product([False, True], repeat=9):
        lists = [cut_of(sample, tuple(wrong[each] for each in sample)) for sample in combinations(range(9), n)]
        shares = [Fraction(sum(wrong[place] for place in listed), len(listed) or 1) for listed in lists]
        if confidence is None:
            assert sum(shares) / len(shares) <= bound
            assert np.mean([share > 2 * bound for share in shares]) <= 0.05
        else:
            assert np.mean([share > bound for share in shares]) <= 1 - confidence
    assert len(cuts) > 2


@pytest.mark.parametrize("confidence", [None, 0.9])
def test_larger_cases_follow_the_definition(confidence):
    random, rule, cuts = np.random.default_rng(0), DiscoveryRule(0.1, confidence, 150, 50), set()
    for _ in range(40):
        wrong, sample = random.random(150) < np.arange(150) / 600, random.permutation(150)[:50]
        cuts.add(cut := rule.cut(sample, wrong[sample]))
        assert cut == by_definition(wrong.tolist(), sample.tolist(), 0.1, confidence)
    assert len(cuts) > 3


PLACES = np.arange(1000)
HURTFUL = {
    "just over the FDR everywhere": PLACES % 16 == 0,
    "just over twice the FDR everywhere": PLACES % 9 == 0,
    "at the very top": PLACES < 48,
    "a clean start, and then all wrong": PLACES >= 300,
    "ever more": np.random.default_rng(0).random(1000) < PLACES / 4000,
}


@pytest.mark.slow
@pytest.mark.parametrize("placed", HURTFUL)
def test_the_promise_holds_with_the_wrong_pairs_placed_to_hurt(placed):
    wrong, random = HURTFUL[placed], np.random.default_rng(1)
    samples = [random.permutation(1000)[:200] for _ in range(400)]
    average, confident = (
        np.array([float(wrong_share(wrong, each, rule.cut(each, wrong[each]))) for each in samples])
        for rule in (DiscoveryRule(0.05, None, 1000, 200), DiscoveryRule(0.05, 0.9, 1000, 200))
    )
    assert 0 < average.mean() <= 0.05 + 3 * average.std() / 20
    assert np.mean(average > 0.1) <= 0.05
    assert np.mean(confident > 0.05) <= 0.1 + 3 * 0.3 / 20


def test_the_bounds_of_a_worked_example():
    rule = DiscoveryRule(0.05, 0.95, 958, 200)
    least = [next((count for count in range(759) if rule.passes(wrong, count)), None) for wrong in range(4)]
    assert least == [17 * 20, 25 * 20, 31 * 20, None]


@pytest.mark.parametrize("confidence", [None, 0.95])
def test_the_answers_needed_are_the_fewest_with_which_anything_passes(confidence):
    needed = DiscoveryRule(0.05, confidence, 965, 5).answers_needed()
    for count, cut in ((needed - 1, 0), (needed, 965)):
        assert by_definition([False] * 965, range(count), 0.05, confidence) == cut


def test_the_shares_needed_are_those_at_which_a_list_first_passes():
    shortest, longest = DiscoveryRule(0.05, None, 1200, 200).shares_needed()
    fewest, most_wrong = round(1000 * shortest), round(200 * (1 - longest))
    assert [passes(1200, 200, 0, count, 0.05, None) for count in (fewest - 1, fewest)] == [False, True]
    assert [passes(1200, 200, count, 1000, 0.05, None) for count in (most_wrong, most_wrong + 1)] == [True, False]

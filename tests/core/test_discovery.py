"""Both rules of a matching, against their definitions and against every sample of small cases."""

from fractions import Fraction
from functools import cache
from itertools import combinations, product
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


def by_definition(wrong, sample, fdr, confidence):
    proposals, n, fdr = len(wrong), len(sample), Fraction(str(fdr))
    risk, most = 1 - Fraction(str(confidence or 0)), 0
    while most < n - 1 and u(proposals, n, most + 1, risk / (most + 2)) <= fdr * (proposals - n):
        most += 1
    for k in range(proposals, 0, -1):
        found, unreviewed = sum(wrong[each] for each in sample if each < k), k - sum(each < k for each in sample)
        if confidence is None and (1 + found) * (proposals - n) <= fdr * unreviewed * (n + 1):
            return k
        if confidence and found <= most and u(proposals, n, found, risk / (most + 1)) <= fdr * unreviewed:
            return k
    return 0


def wrong_share(wrong, sample, cut):
    unreviewed = np.delete(np.arange(len(wrong)), sample)
    listed = np.asarray(wrong)[unreviewed[unreviewed < cut]]
    return Fraction(int(listed.sum()), max(len(listed), 1))


@pytest.mark.parametrize(("n", "fdr", "confidence"), [(3, 0.5, None), (4, 0.4, None), (4, 0.5, 0.5), (5, 0.7, 0.75)])
def test_every_pattern_and_sample_follows_the_definition_and_keeps_the_promise(n, fdr, confidence):
    rule, cuts = DiscoveryRule(fdr, confidence, 8, n), set()

    @cache
    def cut_of(sample, answers):
        return rule.cut(np.array(sample), np.array(answers))

    for wrong in product([False, True], repeat=8):
        shares = []
        for sample in combinations(range(8), n):
            cut = cut_of(sample, tuple(wrong[each] for each in sample))
            assert cut == by_definition(wrong, sample, fdr, confidence)
            shares.append(wrong_share(wrong, sample, cut))
            cuts.add(cut)
        if confidence is None:
            assert sum(shares) / len(shares) <= Fraction(str(fdr))
        else:
            assert np.mean([share > Fraction(str(fdr)) for share in shares]) <= 1 - confidence
    assert len(cuts) > 2


PLACES = np.arange(1000)
HURTFUL = {
    "just over the FDR everywhere": PLACES % 16 == 0,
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
    assert np.mean(confident > 0.05) <= 0.1 + 3 * 0.3 / 20


def test_the_bounds_of_a_worked_example():
    rule = DiscoveryRule(0.05, 0.95, 958, 200)
    assert (rule._most_wrong, [rule._hidden(wrong, 3) for wrong in range(3)]) == (2, [17, 25, 31])


@pytest.mark.parametrize(("confidence", "needed"), [(None, 19), (0.95, 60)])
def test_the_answers_needed_are_the_fewest_with_which_anything_passes(confidence, needed):
    assert DiscoveryRule(0.05, confidence, 965, 5).answers_needed() == needed
    for count, cut in ((needed - 1, 0), (needed, 965)):
        assert by_definition([False] * 965, range(count), 0.05, confidence) == cut

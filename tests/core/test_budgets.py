import math
from fractions import Fraction
from itertools import combinations, permutations

import brute_force
import numpy as np
import pytest

from cove_lightning import plan
from cove_lightning.core.budgets import Guarantee, Shape, eligible_pairs, rarely_exceeds
from cove_lightning.core.rules import RULES, Cove


def test_fewest_identities():
    assert [Cove(Guarantee(10.0**-power)).identities_needed() for power in range(2, 7)] == [13, 44, 140, 446, 1413]


def test_budget_is_the_largest_whose_float_level_is_within_the_far():
    for m in range(1, 40):
        pairs = math.comb(m + 2, 2)
        for far in (0.3, 0.07, 0.01, 1 / pairs, 2 / pairs, math.nextafter(2 / pairs, 0)):
            assert Cove(Guarantee(far)).budget(Shape(m)) == brute_force.budget(far, pairs)


@pytest.mark.parametrize(("m", "far", "budget"), [(300, 1e-3, 5), (800, 1e-3, 46), (1000, 1e-4, 6), (3000, 1e-4, 66)])
def test_budgets_at_95_percent(m, far, budget):
    assert Cove(Guarantee(far, 0.95)).budget(Shape(m)) == budget


@pytest.mark.parametrize("confidence", [0.5, 0.9, 0.99])
def test_confident_budgets_equal_a_search(confidence):
    for m in (10, 25, 45):
        assert Cove(Guarantee(0.1, confidence)).budget(Shape(m)) == brute_force.confident_budget(0.1, m, confidence)


@pytest.mark.parametrize(("m", "trials"), [(2, 2), (3, 2), (4, 2), (2, 3)])
@pytest.mark.slow
def test_the_moment_inequality_by_counting(m, trials):
    """On a fixed graph, the sequences of disjoint trials that are all accepted number at most the product of the q."""
    random, size, closest = np.random.default_rng(m), m + 2 * trials, 0
    for graph in range(12):
        raw = random.integers(0, 4 if graph % 3 == 0 else 10**6, (size, size))
        raw[0] += graph % 2 * 10**6  # a hub
        scores = raw + raw.T
        worst = []
        for sequence in permutations(combinations(range(size), 2), trials):
            rest = sorted(set(range(size)).difference(*sequence))
            if len(rest) == m:
                worst.append(max(brute_force.rank(scores, rest, *trial) for trial in sequence))
        for k in (1, 2, 3):
            bound = math.prod(k + (i - 1) * (2 * k + 4 * i - 5) for i in range(1, trials + 1))
            accepted = sum(rank <= k for rank in worst)
            assert accepted <= bound
            eligible = list(eligible_pairs(k, Shape(m)))[:trials]
            assert math.prod(eligible) == bound
            risk = Fraction(bound, len(worst)) / Fraction(0.9) ** trials
            assert risk >= 1 or rarely_exceeds(eligible, Shape(m), 0.9, 1 - risk)
            closest = max(closest, accepted / bound)
    assert closest > 0.1


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("far", [0.3, 0.1, 0.013])
def test_identities_needed_by_a_rule_is_the_least(name, far):
    rule = RULES[name](Guarantee(far, 0.9 if RULES[name].needs_confidence else None))
    assert rule.budget(Shape(rule.identities_needed())) >= 1
    assert all(rule.budget(Shape(size)) < 1 for size in range(1, rule.identities_needed()))


@pytest.mark.slow
def test_a_high_confidence_is_reached_only_by_the_later_moments():
    assert Cove(Guarantee(0.2, 1 - 1e-9)).budget(Shape(120)) == brute_force.confident_budget(0.2, 120, 1 - 1e-9) > 0


def test_plan_from_identities_zoo_index_and_gallery():
    rows = {
        (row.rule, row.confidence, row.far): row for row in plan(num_calibration=800, zoo_index=4, gallery_size=5000)
    }
    assert [
        far for (rule, confidence, far), row in rows.items() if (rule, confidence) == ("cove", None) and row.reachable
    ] == [1e-1, 1e-2, 1e-3, 1e-4, 1e-5]
    row, t = rows["cove", None, 1e-3], 321 / math.comb(802, 2)
    assert row.level == t
    assert row.false_accepts == pytest.approx(5000 * t)
    assert row.far_spread == pytest.approx(math.sqrt((4 * 798 * 4 * t * t + 2 * t * (1 - t)) / (800 * 799)))
    assert (rows["disjoint_pac", None, 1e-3].reachable, rows["disjoint_pac", None, 1e-3].false_accepts) == (False, None)


def test_plan_for_a_probe_in_calibration_needs_one_more():
    assert [row.identities_needed for row in plan(far=1e-3, probe_in_calibration=True)] == [45]


@pytest.mark.parametrize(
    "options", [{"far": 0}, {"far": 1e-30}, {"zoo_index": -1}, {"gallery_size": 0}, {"confidence": 95}]
)
def test_plan_refuses(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        plan(**options)

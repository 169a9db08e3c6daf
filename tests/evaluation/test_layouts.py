"""The engine on two sides, templates, sessions and groups, and the capped rule, each against the brute force."""

from functools import cache
from statistics import median_low

import brute_force_layouts as brute
import numpy as np
import pytest
from support import labelled, noisy

from cove_lightning import COVEFAR, Report, Verifier, compare, evaluate, plan
from cove_lightning.core.budgets import Guarantee, Shape
from cove_lightning.core.rules import Capped, Cove
from cove_lightning.evaluation import grouping
from cove_lightning.evaluation.engine import bootstrap, loop
from cove_lightning.evaluation.inputs import read_inputs
from cove_lightning.evaluation.protocol import Protocol
from cove_lightning.evaluation.settings import Settings


class Layout:
    """The data as the brute force sees it. Only who is drawn, and which samples are pooled, comes from the package."""

    def __init__(self, data, options):
        protocol = Protocol(read_inputs(Settings(), **data).rows, Settings.from_arguments(options))
        population, rows = protocol.population, protocol.population.rows
        self.identities, self.groups = data["identities"], data.get("groups") if options.get("per_group") else None
        embeddings = data["embeddings"].astype(float)
        self.sides = np.isin(data["sides"], ["reference", "gallery"]) if "sides" in data else None
        self.sessions = [{each} for each in data["sessions"]] if "sessions" in data else None
        if size := options.get("template_size"):
            pooled = np.setdiff1d(range(len(embeddings)), rows[~population.is_reference])
            self.sides = np.isin(range(len(embeddings)), pooled)
            for row in rows[population.is_reference]:
                members = pooled[self.identities[pooled] == self.identities[row]]
                assert len(members) == size
                embeddings[row] = brute.template(data["embeddings"][members])
                if self.sessions:
                    self.sessions[row] = set(data["sessions"][members])
        cohort = rows[protocol.cohort]
        cohort_sides = None if self.sides is None else self.sides[cohort]
        self.scores = brute.score_matrix(
            embeddings, self.sides, options.get("score", "cosine"), embeddings[cohort], cohort_sides
        )
        self.pool = rows[np.isin(population.identity, protocol.tried)]
        self.draws = [rows[units].tolist() for units in protocol.whole.draws]
        self.drawn = [[int(population.names[each]) for each in drawn] for drawn in protocol.whole.drawn]

    def trials(self, left_out=()):
        rows = [row for row in self.pool if self.identities[row] not in left_out]
        return brute.trials(rows, self.identities, self.sides, self.sessions)

    def pair_of(self, a, b):
        return (None, None) if self.groups is None else (self.groups[a], self.groups[b])


def assert_equals_brute_force(data, **options):
    report, layout = evaluate(**data, **options), Layout(data, options)
    confidence, draws = options.get("confidence"), range(len(layout.draws))
    cell = cache(
        lambda draw, *pair: brute.cell_of(layout.scores, layout.draws[draw], layout.sides, layout.groups, *pair)
    )
    trials, everyone = [layout.trials(drawn) for drawn in layout.drawn], layout.trials()[1]

    def level(row, draw, pair):
        return cell(draw, *pair).budget_and_cap(row.rule, row.far, confidence)[0] / cell(draw, *pair).array

    @cache
    def decision(rule, far, draw, pair):
        own = cell(draw, *pair)
        if rule == "oracle":
            like = set if layout.sides is None else tuple
            impostors = [each for each in everyone if like(layout.pair_of(*each[0])) == like(pair)]
            bar = brute.oracle(
                layout.scores, impostors, np.mean([level(report.result(far), each, pair) for each in draws])
            )
            return lambda a, b: layout.scores[a, b] > bar
        shape = Shape(sum(own.sizes), None if own.references is None else own.sizes[0])
        return own.decision(
            rule, far, confidence, bootstrap.resampled_counts(shape, 0, draw) if rule == "bootstrap" else None
        )

    for row in report.results:
        assert row.reachable
        assert not row.sampled
        within = {}
        for draw, (genuine, impostors) in enumerate(trials):

            def accepts(a, b, row=row, draw=draw):
                return decision(row.rule, row.far, draw, layout.pair_of(a, b))(a, b)

            expected = brute.rate(accepts, genuine), brute.rate(accepts, impostors)
            assert (row.tar_by_draw[draw], row.measured_far_by_draw[draw]) == pytest.approx(expected, abs=1e-12), row
            for group in set(layout.groups) if layout.groups is not None else ():
                own = ([each for each in kind if layout.pair_of(*each[0]) == (group, group)] for kind in trials[draw])
                within.setdefault(group, []).append([brute.rate(accepts, each) for each in own])
        for group, rates in within.items():
            found = report.result(row.far, row.rule, group=group)
            assert [found.tar, found.measured_far] == pytest.approx(np.nanmean(np.array(rates, float), axis=0))
        levels = [np.mean([level(row, draw, layout.pair_of(*each[0])) for each in trials[draw][1]]) for draw in draws]
        assert row.level == pytest.approx(np.mean(levels))
        if layout.groups is None:
            assert row.budget == median_low(
                cell(draw).budget_and_cap(row.rule, row.far, confidence)[0] for draw in draws
            )
    return report


@pytest.mark.parametrize("score", ["cosine", "csls", "snorm", "whitened"])
@pytest.mark.slow
def test_two_sides_with_every_rule(score):
    data = labelled(1, 60, "sides")
    report = assert_equals_brute_force(data, far=(0.5, 0.06), score=score, num_calibration=24, rules="all", draws=3)
    assert all(row.tar > 0 for row in report.results if row.far == 0.5)
    assert (report.settings.two_sided, report.format_version) == (True, 2)


@pytest.mark.parametrize("columns", [["sessions"], ["sides", "sessions"]])
def test_sessions(columns):
    report = assert_equals_brute_force(labelled(2, 36, *columns), far=0.2, num_calibration=14, draws=3)
    assert "of unlike sessions, and so count towards the FAR alone" in report.notes[0]


@pytest.mark.parametrize("columns", [[], ["sessions"], ["sides", "sessions"]])
@pytest.mark.parametrize("score", ["cosine", "csls", "whitened"])
def test_templates(columns, score):
    data = labelled(3, 70, *columns, width=6)
    if "sides" in columns:  # no identity has a reference to spare, so the brute force knows which are pooled
        turn = np.arange(len(data["identities"])) - np.searchsorted(data["identities"], data["identities"])
        data["sides"] = np.where(turn < 2, "gallery", "Query")
    assert_equals_brute_force(data, far=0.2, template_size=2, score=score, num_calibration=20, draws=2)


@pytest.mark.parametrize("columns", [[], ["sides"]])
@pytest.mark.parametrize("graph", [True, False])
@pytest.mark.slow
def test_the_capped_rule(columns, graph, monkeypatch):
    if not graph:
        monkeypatch.setattr(loop, "build_graph", lambda *given: None)
    data = labelled(4, 110, *columns, width=5)
    data["embeddings"][::7] = data["embeddings"][0] + np.eye(5)[np.arange(len(data["embeddings"][::7])) % 5] / 4
    report = assert_equals_brute_force(data, far=0.1, confidence=0.8, num_calibration=80, rules="cove", draws=2)
    assert report.result(0.1, "cove_capped").budget > report.result(0.1).budget > 0


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ([], {"rules": ("oracle", "quantile", "u_conformal")}),
        (["sides", "sessions"], {"score": "csls", "rules": ("oracle", "disjoint")}),
        ([], {"confidence": 0.5, "score": "snorm", "rules": "cove"}),
        ([], {"template_size": 2, "rules": "cove"}),
    ],
)
@pytest.mark.slow
def test_each_group_alone(columns, options):
    data = labelled(5, 75, "groups", *columns, width=6)
    report = assert_equals_brute_force(data, far=0.25, per_group=True, num_calibration=30, draws=3, **options)
    assert 0 < report.result(0.25).tar < 1


def test_a_group_that_is_too_small_accepts_nothing_and_says_what_it_needs():
    identities = np.arange(70).repeat(2)
    groups = np.select([identities < 60, identities < 69], ["large", "small"], "single")
    report = evaluate(np.eye(70)[identities], identities, groups=groups, per_group=True, far=(0.01, 1e-4), draws=20)
    large, small = (report.result(0.01, group=name) for name in ("large", "small"))
    assert (large.tar, small.tar, small.reachable, small.identities_needed) == (1, 0, False, 13)
    assert 0.8 < report.result(0.01).tar < 0.9
    assert "2 of 3 groups are too small" in report.notes[1]
    assert "needs 140 calibration identities of one group" in report.notes[0]
    assert Report.load(report.save("out")) == report
    with pytest.raises(ValueError, match="Its groups are large, single, small"):
        report.result(0.01, group="other")


@pytest.mark.slow
def test_sampled_pairs_of_groups_give_the_far_of_all_of_them(monkeypatch):
    embeddings, identities = noisy(240, each=2)
    options = {"groups": identities.sqrt().long() // 2, "per_group": True, "far": 0.1, "draws": 4, "rules": "cove"}
    monkeypatch.setattr(grouping, "MOST_CROSS_CELLS", 28)
    whole = [evaluate(embeddings, identities, seed=seed, **options).result(0.1) for seed in range(8)]
    monkeypatch.setattr(grouping, "MOST_CROSS_CELLS", 6)
    reports = [evaluate(embeddings, identities, seed=seed, **options) for seed in range(8)]
    assert [report.result(0.1).tar for report in reports] == [row.tar for row in whole]
    gaps = [report.result(0.1).measured_far - row.measured_far for report, row in zip(reports, whole, strict=True)]
    assert abs(np.mean(gaps)) < 3 * np.std(gaps) / 8**0.5 < 0.02
    assert "pairs of groups" in reports[0].notes[-1]


@pytest.mark.parametrize("options", [{}, {"template_size": 2}, {"per_group": True, "confidence": 0.5}])
@pytest.mark.filterwarnings("ignore:COVEFAR. Samples with the same embedding")
def test_row_order_batching_and_the_way_in_change_nothing(options):
    data, options = labelled(6, 90, "sides", "sessions", "groups"), options | {"far": 0.2, "draws": 4}
    report, order = evaluate(**data, **options), np.random.default_rng(0).permutation(len(data["identities"]))
    assert evaluate(**{key: each[order] for key, each in data.items()}, **options) == report
    rule = "cove_capped" if "confidence" in options else "cove"
    metric = COVEFAR(rule=rule, **options)
    for rows in np.array_split(order, 7):
        metric(**{key: each[rows] for key, each in data.items()})
    assert metric.compute().item() == pytest.approx(report.result(0.2, rule).tar)
    assert metric.report().results == report.results
    comparison = compare(
        **data | {"embeddings": {"a": data["embeddings"], "b": data["embeddings"] + [0, 0, 0, 9]}}, **options
    )
    (gap,) = comparison.differences
    assert (gap.low < gap.difference < gap.high, comparison.format_version) == (True, 2)


def test_sample_ids_need_only_be_unique_within_a_side():
    identities, sides = np.tile(np.arange(30), 2), np.repeat(["probe", "reference"], 30)
    embeddings = np.c_[np.eye(30)[identities], 0.2 * (sides == "probe")]
    report = evaluate(embeddings, identities, sample_ids=identities, sides=sides, far=0.1)
    assert (report.counts.samples, report.result(0.1).tar) == (60, 1)


def test_a_pool_and_a_cohort_carry_sides_in_a_mapping():
    main, pool, cohort = (labelled(seed, 40, "sides", width=10) for seed in range(3))
    pool["identities"], cohort["identities"] = pool["identities"] + 100, cohort["identities"] + 200
    options = {"far": 0.2, "draws": 3, "split": "fixed", "score": "csls", "diagnostics": True}
    report = evaluate(**main, calibration=pool, cohort=cohort, **options)
    assert (report.counts.cohort_identities, 0 < report.shift_p_value <= 1) == (40, True)
    with pytest.raises(ValueError, match="those of cohort do not"):
        evaluate(**main, calibration=pool, cohort=(cohort["embeddings"], cohort["identities"]), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sides": ["probe", "reference", "probe"] * 40, "probe_in_calibration": True}, "no proof.*sides"),
        ({"template_size": 2, "probe_in_calibration": True}, "no proof.*template_size"),
        ({"groups": [0] * 120, "per_group": True, "probe_in_calibration": True}, "no proof.*per_group"),
        ({"groups": [0] * 120, "per_group": True, "split": "group"}, "group split"),
        ({"per_group": True}, "Give `groups`"),
        ({"rules": "cove_capped"}, "confidence=0.95"),
        ({"sides": ["left", "right"] * 60}, "has 'left'"),
        ({"sides": "probe"}, "one side only"),
        ({"sessions": [1] * 120}, "within one session"),
        ({"template_size": 3}, "lacks a probe or a template"),
        ({"template_size": 4}, "No identity has the 4 samples"),
    ],
)
def test_what_has_no_proof_or_no_trial_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(*noisy(), **options)


def test_the_advice_on_an_unreachable_far_allows_for_missing_sides():
    def data(count):
        identities = np.r_[np.arange(count), np.arange(0, count, 2)]
        sides = np.where(np.arange(len(identities)) < count, "reference", "probe")
        return {"embeddings": noisy(count, each=2)[0][: len(identities)], "identities": identities, "sides": sides}

    (note, _) = evaluate(**data(20), far=0.01, draws=2).notes
    assert "needs 18 calibration identities, or about 27 drawn" in note
    assert "54 in all" in note
    assert evaluate(**data(54), far=0.01).result(0.01).budget == 1


@pytest.mark.parametrize(
    ("m", "far", "expected"),
    [
        (300, 1e-3, [5, 5, 8, 3, 3]),
        (800, 1e-3, [46, 12, 148, 8, 68]),
        (1000, 1e-3, [73, 16, 256, 10, 120]),
        (1000, 1e-4, [6, 4, 10, 3, 4]),
        (800, 1e-2, [480, 61, 2169, 37, 1045]),
    ],
)
def test_capped_budgets(m, far, expected):
    rule, shapes = Capped(Guarantee(far, 0.95)), (Shape(m), Shape(m, m // 2))
    found = [figure for shape in shapes for figure in (rule.cap(shape), rule.budget(shape))]
    assert [Cove(rule.guarantee).budget(Shape(m)), *found] == expected


def test_plans():
    def needed(**options):
        return [row.identities_needed for row in plan(**options) if row.rule == "cove" and not row.confidence]

    assert needed(two_sided=True)[1:] == [18, 62, 198, 631, 1998]
    assert needed(far=1e-3, num_groups=10) == [440]
    rows = plan(far=1e-3, confidence=0.95, num_calibration=800, two_sided=True)
    assert [(row.rule, round(row.level * 401**2)) for row in rows if row.confidence] == [
        ("cove", 23),
        ("cove_capped", 68),
    ]


def test_the_capped_rule_at_its_cap_and_one_over(monkeypatch):
    embeddings, identities = (each.numpy() for each in noisy(50, each=2, width=4, noise=0.3))
    budget, cap = 60, 5
    monkeypatch.setattr(Capped, "budget", lambda rule, shape: budget)
    monkeypatch.setattr(Capped, "cap", lambda rule, shape: cap)
    data = {"embeddings": embeddings, "identities": identities}
    options = {"far": 0.3, "confidence": 0.6, "num_calibration": 24, "rules": "cove", "draws": 1}
    layout = Layout(data, options)
    cell = brute.Calibration(layout.scores, layout.draws[0])
    genuine, impostors = layout.trials(layout.drawn[0])
    ranked = [pair for each in genuine + impostors for pair in each if cell.rank(*pair) <= budget]
    loads = {pair: (cell.loads(*pair) > brute.kth(cell.pairs, budget)).sum() for pair in ranked}
    assert {cap, cap + 1} <= set(loads.values())
    row = evaluate(**data, **options).result(0.3, "cove_capped")
    expected = [brute.rate(lambda *pair: loads.get(pair, np.inf) <= cap, each) for each in (genuine, impostors)]
    assert [row.tar, row.measured_far] == pytest.approx(expected)
    verifier = Verifier(embeddings[layout.draws[0]], far=0.3, confidence=0.6, rule="cove_capped")
    assert verifier.verify(*embeddings[np.array(ranked).T]).tolist() == [loads[pair] <= cap for pair in ranked]

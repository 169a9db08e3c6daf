"""No sentence of a report, a comparison or a ranking claims more than was measured."""

import json
from dataclasses import replace
from itertools import combinations, permutations

import numpy as np
import pytest
from support import noisy

from cove_lightning import Comparison, GuaranteeWarning, Report, compare, evaluate, hub_model

QUICK = {"far": 0.05, "draws": 5}


def text_of(result):
    return " ".join(repr(result).split())


def pools(shift):
    """Identities to try, which lean one way by `shift`, and others to calibrate on."""
    (tried, identities), (pool, others) = (hub_model(num_identities=150, hub_share=0, seed=seed) for seed in (1, 2))
    tried[:, 0] += shift
    return tried, identities, pool, others + 1000


def test_a_rate_that_ran_over_is_told_even_where_that_may_be_chance():
    tried, identities, *pool = pools(0)
    report = evaluate(tried, identities, split="fixed", calibration=pool, fpir=0.1, **QUICK)

    def measuring(times):
        results = [replace(row, measured_far=times * row.far) for row in report.results]
        return text_of(
            replace(report, results=results, searches=[replace(report.searches[0], measured_fpir=times / 10)])
        )

    for words in ("it exceeded that, at 7.5%", "but exceeded that, at 15.0%", "measured 1.50 times that"):
        assert words in measuring(1.5)
    assert "exceeded" not in measuring(1)
    assert "guaranteed on average" not in text_of(replace(report, warnings=["Some."], warning_codes=["overlap"]))


@pytest.fixture
def shifted_leader():
    """The contender that accepts more does so by breaking the FAR."""
    (fair, identities, pool, others), shifted = pools(0), pools(0.15)[0]
    calibration = {"fair": pool[:, :8], "shifted": pool}, others
    with pytest.warns(GuaranteeWarning, match="For shifted"):
        return compare(
            {"fair": fair[:, :8], "shifted": shifted},
            identities,
            split="fixed",
            calibration=calibration,
            baseline="fair",
            **QUICK,
        )


def test_a_contender_that_broke_the_far_neither_wins_nor_passes_a_gate(shifted_leader):
    assert shifted_leader.ranking(0.05)[0] == "shifted"
    assert shifted_leader.gate.checks[0].low > 0
    assert shifted_leader.gate.passed is None
    text = text_of(shifted_leader)
    assert ("No winner is named" in text, "over the FAR" in text, "gap is clear." in text) == (True, True, False)


def test_a_report_of_an_older_comparison_is_migrated(shifted_leader):
    file = shifted_leader.save("saved") / "comparison.json"
    stored = json.loads(file.read_text())
    for report in stored["reports"].values():
        del report["warning_codes"]
    file.write_text(json.dumps(stored))
    assert Comparison.load("saved").reports["shifted"].warning_codes == shifted_leader.reports["shifted"].warning_codes


def test_the_headline_gives_the_share_of_exact_copies():
    embeddings, identities = (each.numpy() for each in noisy())
    rows = np.r_[np.arange(120), np.arange(0, 60, 2)]
    report = evaluate(embeddings[rows], identities[rows], **QUICK)
    shares = [np.mean([a == b for a, b in combinations(rows[identities[rows] == each], 2)]) for each in range(40)]
    assert report.copy_share == pytest.approx(np.mean(shares))
    assert f"{np.mean(shares):.1%} are exact copies" in text_of(Report.load(report.save("saved")))
    assert "exact copies" not in text_of(evaluate(embeddings, identities, **QUICK))


def test_a_ranking_is_of_the_largest_set_that_agrees_in_any_order(hub):
    plain = evaluate(*noisy(), **QUICK)

    def of_inputs(digest, report=plain):
        return replace(report, data={"modality": "text", "sha256": digest})

    reports = {
        "unknown": plain,
        "easy": of_inputs("e"),
        "hard": of_inputs("h"),
        "hard too": of_inputs("h"),
        "other FAR": of_inputs("h", evaluate(*noisy(), far=0.1, draws=2)),
    }
    for order in permutations(reports):
        ranking = Comparison.of_reports({name: reports[name] for name in order})
        assert set(ranking.left_out) == {"easy", "other FAR"}
    assert "Only the labels were checked for unknown:" in text_of(ranking)
    hub.add("me/bare", {"README.md": b""})
    assert "cannot be read" in Comparison.of_reports(reports | {"bare": "me/bare"}).left_out["bare"]


def test_a_report_says_that_a_model_of_the_dot_product_was_scored_by_the_cosine():
    report = evaluate(*noisy(), encoder={"name": "ours", "similarity": "dot"}, **QUICK)
    assert "declares the dot product, but was scored by the cosine" in text_of(report)
    assert "declares" not in text_of(evaluate(*noisy(), encoder={"name": "ours"}, **QUICK))

"""What a report tells someone who has not read the paper, and whether that is true."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import brute_force
import numpy as np
import pytest
from datasets import Dataset
from matplotlib import pyplot
from small_models import save_timm
from support import ROOT, labelled, noisy, write_photos

from cove_lightning import GuaranteeWarning, InputWarning, Report, compare, evaluate, hub_model, sweep
from cove_lightning.core.scoring import exact
from cove_lightning.data.previews import previews
from cove_lightning.data.source import Source
from cove_lightning.evaluation.engine import ladder
from cove_lightning.report.render import headline, pages
from cove_lightning.report.render.outline import page_blocks
from cove_lightning.report.sharing import public

pytestmark = pytest.mark.slow
QUICK = {"far": 0.1, "draws": 3, "rules": "cove"}


def lead(report):
    return headline.lead(report).text


def page(report):
    return pages.to_markdown(page_blocks(report)).replace("\\", "")


@pytest.mark.parametrize(
    ("columns", "options", "words"),
    [
        ((), {}, "at most 1 in 10, a rate that is guaranteed on average for new identities like these."),
        ((), {"confidence": 0.8}, "guaranteed with 80% confidence"),
        (("groups",), {"per_group": True}, "on average within each group, taken alone,"),
        (("sides",), {}, "between a probe and a reference at"),
        ((), {"template_size": 2}, "between a probe and a template at"),
        ((), {"fpir": 0.2}, "single pairs (not a search)"),
        (("groups",), {"split": "group"}, "like the calibration identities."),
    ],
)
def test_the_first_sentence_names_what_changes_the_promise(columns, options, words):
    report = evaluate(**labelled(0, 80, *columns), **QUICK, **options)
    assert lead(report).startswith(f"COVE accepts {report.result(0.1).tar:.1%} of true matches")
    assert words in lead(report)


def test_chained_identities_make_every_promise_conditional():
    report = replace(evaluate(*noisy(), fpir=0.2, **QUICK), data={"assumed_distinct": True})
    assert lead(report).endswith("only if the identities chained together from labelled pairs are all distinct.")
    assert "at most 1 in 5, guaranteed on average, but only if" in page(report)


def test_under_a_shift_nothing_is_called_guaranteed():
    with pytest.warns(GuaranteeWarning, match="heavier|significantly over"):
        report = evaluate(**shifted(), **QUICK)
    for each in (report, replace(report, shift_p_value=0.5), replace(report, warnings=[], warning_codes=[])):
        assert "not promised here" in lead(each)
        assert f"it measured {report.result(0.1).measured_far:.1%}" in lead(each)
        assert "guaranteed" not in lead(each)


def shifted():
    (embeddings, identities), (pool, labels) = noisy(80), noisy(80, seed=1)
    return {
        "embeddings": embeddings + 1,
        "identities": identities,
        "split": "fixed",
        "calibration": (pool, labels + 100),
    }


@pytest.mark.parametrize(
    ("code", "words"), [("over_level", "that rate is not promised here"), ("over_fpir", "but is not promised here")]
)
def test_a_page_decides_by_the_code_of_a_warning_and_not_by_its_words(code, words):
    report = evaluate(*noisy(), fpir=0.2, **QUICK)
    reworded = replace(report, warnings=["Other words."], warning_codes=[code])
    Path("report.json").write_text(json.dumps(reworded.to_dict()))
    assert words in page(Report.load("."))
    old_words = ["The guarantee does not carry over. These strangers are unlike others."]
    assert words not in page(replace(report, warnings=old_words, warning_codes=["repeats"]))


def test_a_report_that_was_stored_without_codes_gets_them_back():
    with pytest.warns(UserWarning, match="heavier|significantly over|rows repeat"):
        report = evaluate(**shifted(), sample_ids=[0, 0, *range(2, 240)], fpir=0.1, **QUICK)
    assert report.warning_codes == ["over_level", "over_fpir", "shift", "repeats"]
    stored = report.to_dict()
    del stored["warning_codes"]
    Path("report.json").write_text(json.dumps(stored))
    assert Report.load(".") == report


@pytest.mark.parametrize(
    ("function", "options"),
    [(evaluate, {}), (sweep, {"num_calibration": [60]}), (compare, {"score": ["cosine", "csls"]})],
)
def test_each_remark_is_given_as_its_class_at_the_callers_line(function, options):
    with pytest.warns(UserWarning, match="heavier|significantly over|rows repeat|no row has") as caught:
        function(**shifted(), sample_ids=[0, 0, *range(2, 240)], ignore_identities=[-1], **QUICK, **options)
    expected = {"carry over": GuaranteeWarning, "rows repeat": InputWarning, "no row has": InputWarning}
    for words, category in expected.items():
        assert {each.category for each in caught if words in str(each.message)} == {category}
    assert {each.filename for each in caught} == {__file__}


def test_terms_come_late_and_are_explained_where_they_first_stand():
    text = page(evaluate(*hub_model(num_identities=150, hub_share=0.05), far=0.01, draws=3, diagnostics=True))
    explanations = {
        "draw": "draw picks one",
        "level": "level is COVE's",
        "zoo index": ("zoo index, which is 0", "zoo index is 0"),
    }
    for term, explanation in (explanations | {"oracle": "oracle is the", "hub load": "hub load is the"}).items():
        first = re.search(rf"\b{term}s?\b(?! 0 /)", text).start()
        assert text[first:].startswith(explanation)


@pytest.mark.parametrize("sides", [None, ["probe", "reference"] * 80])
def test_the_interval_holds_the_tar_of_the_population_and_the_draws_alone_do_not(sides):
    options = {"sides": sides, "far": 0.05, "draws": 10, "rules": "cove"}
    rows = [evaluate(*noisy(80, 2, seed=seed), **options).result(0.05) for seed in range(80)]
    tars = np.array([row.tar for row in rows])
    assert np.mean([row.tar_low <= tars.mean() <= row.tar_high for row in rows]) >= 0.9
    assert np.mean([row.tar_population_error for row in rows]) == pytest.approx(tars.std(), rel=0.25)
    assert np.mean([abs(row.tar - tars.mean()) <= 2 * row.tar_error for row in rows]) < 0.8


def test_a_perfect_tar_still_has_an_interval_and_one_draw_has_none():
    embeddings, identities = np.eye(30).repeat(2, axis=0), np.arange(60) // 2
    row = evaluate(embeddings, identities, far=0.1).result(0.1)
    assert (row.tar, row.tar_high, row.tar_low) == (1, 1, pytest.approx(0.88, abs=0.01))
    assert evaluate(embeddings, identities, far=0.1, draws=1).result(0.1).tar_low is None


@pytest.mark.parametrize("edges", [1 << 20, 1 << 10])
def test_the_plots_and_the_worst_pairs_equal_the_brute_force(edges, monkeypatch):
    monkeypatch.setattr(ladder, "RUNG_EDGES", edges)
    embeddings, identities = (each.numpy() for each in noisy())
    report = evaluate(embeddings, identities, sample_ids=range(120), **QUICK | {"far": 0.01})
    first, second = np.triu_indices(120, 1)
    scores = brute_force.score_matrix(embeddings)[first, second] / exact.scale(16) ** 2
    same, found = identities[first] == identities[second], report.separation
    for shares, own in ((found.genuine, scores[same]), (found.impostors, scores[~same])):
        assert shares == pytest.approx(np.histogram(own, 40, (scores.min(), scores.max()))[0] / len(own), abs=1e-3)
    for far in (1e-3, 1e-2, 0.1, 0.5):
        bar = np.sort(scores[~same])[::-1][int(far * (~same).sum())]
        assert found.tars[found.fars.index(far)] == pytest.approx(np.mean(scores[same] > bar), abs=1e-5)
    worst = np.where(same, -2, scores).argmax(), np.where(same, scores, 2).argmin()
    for pairs, at in zip((report.mistakes.false_accepts, report.mistakes.missed_matches), worst, strict=True):
        assert (set(pairs[0].samples), pairs[0].score) == ({str(first[at]), str(second[at])}, pytest.approx(scores[at]))
        assert len({frozenset(pair.identities) for pair in pairs}) == 5


def test_label_errors_are_found_on_a_default_run_and_never_pushed():
    embeddings, identities = noisy(40, 4, width=32, noise=0.4)
    ids = [f"secret {row}" for row in range(160)]
    assert "Likely label errors" not in page(evaluate(embeddings, identities, sample_ids=ids, **QUICK))
    embeddings[8] = embeddings[100:104].mean(dim=0)
    report = evaluate(embeddings, [f"secret{each}" for each in identities.tolist()], sample_ids=ids, **QUICK)
    assert [(pair.samples[0], pair.identities[1]) for pair in report.mistakes.misfiled] == [("secret 8", "secret25")]
    assert "Check the likely label errors" in page(report)
    pushed = public(report)
    assert "secret" not in json.dumps(pushed.to_dict())
    assert "left out of this copy" in pages.to_markdown(page_blocks(pushed))
    embeddings[8] = embeddings[100]
    assert set(evaluate(embeddings, identities, **QUICK).mistakes.near_identical[0].identities) == {"2", "25"}


def test_a_weak_encoder_is_not_taken_for_wrong_labels():
    report = evaluate(*noisy(60, 4, noise=1.6), **QUICK)
    assert not report.mistakes.misfiled
    assert "Try another encoder" in page(report)


@pytest.mark.parametrize(("gap", "words"), [(0.02, "accepts only about"), (-0.02, "no more true matches than COVE")])
def test_the_best_threshold_is_called_a_limit_only_where_cove_is_under_it(gap, words):
    report = evaluate(*noisy(noise=3), **QUICK)
    tars = [report.result(0.1).tar + gap] * len(report.separation.fars)
    assert words in page(replace(report, separation=replace(report.separation, tars=tars)))


def test_one_input_under_two_identities_asks_for_a_check_of_the_labels():
    report = evaluate(*noisy(noise=0.2), **QUICK)
    assert "Check the labels" not in page(report)
    shared = page(replace(report, data={"shared_inputs": 2}))
    assert "Check the labels" in shared
    assert "Diagnostics (--diagnostics) show them" in shared


def test_each_piece_of_advice_works_when_followed():
    hubs, even = hub_model(num_identities=300, hub_share=0.25), noisy(100, noise=0.2)
    options = {"far": 0.01, "draws": 10, "rules": "cove"}
    plain, easy = evaluate(*hubs, **options), page(evaluate(*even, **options))
    assert "Try another score" in page(replace(plain, score_trial=None))
    assert evaluate(*hubs, score="csls", **options).result(0.01).tar > plain.result(0.01).tar + 0.02
    assert "Try another" not in easy

    few, more = (evaluate(*noisy(200), num_calibration=size, **options) for size in (18, 150))
    assert "Calibrate on more identities" in page(few)
    assert more.result(0.01).tar > few.result(0.01).tar + 0.02
    needed = int(re.search(r"1 in 1,000, calibrate on at least (\d+)", page(few))[1])
    reached = [
        evaluate(*even, far=1e-3, num_calibration=needed + step, draws=1).results[0].reachable for step in (-1, 0)
    ]
    assert reached == [False, True]


def test_with_no_far_in_reach_there_are_figures_and_no_empty_plot():
    report = evaluate(*noisy(), far=1e-6, draws=1)
    assert "1 in 1,000,000 needs 1,413 identities to calibrate on, and this run set aside 20 of its 40" in lead(report)
    assert f"{report.metrics['eer']:.2%}" in page(report)
    plots = {path.name for path in report.save("out").glob("*.png")}
    assert plots == {"report-scores.png", "report-det.png", "report-cmc.png"}
    assert [bool(axes.has_data()) for axes in report.plot().axes] == [True, True]
    pyplot.close("all")


@pytest.mark.parametrize("far", [0.1, 1e-6])
def test_a_comparison_has_a_plot_that_the_next_one_replaces(far):
    embeddings, identities = noisy()
    comparison = compare({"_cut": embeddings[:, :3], "全部": embeddings}, identities, far=far, draws=5)
    text = (comparison.save(comparison.save("out")) / "comparison.html").read_text()
    assert (text.count("<figure>"), "2. 全部" in text, "That gap is clear" in text) == (1, True, far == 0.1)
    assert comparison.reports["_cut"].mistakes.false_accepts[0].samples == ("", "")
    Path("out/comparison-plot.png").write_bytes(b"mine")
    with pytest.raises(FileExistsError):
        comparison.save("out")


def test_tiny_and_tied_data_of_every_layout_gives_a_page_and_an_ordered_interval():
    made = 0
    for seed in range(60):
        columns = [("groups",), ("sides",), ("sessions",)][seed % 3]
        data = labelled(seed, 4 + seed % 7, *columns, width=1 + seed % 2)
        with suppress(ValueError):  # some have no genuine trial
            report, made = evaluate(**data, far=(0.9, 0.3), draws=5, per_group="groups" in data), made + 1
        assert page(report).startswith("# COVE report")
        assert all(
            0 <= row.tar_low <= row.tar <= row.tar_high <= 1 for row in report.results if row.tar_low is not None
        )
    assert made > 50


def test_a_report_of_the_release_says_that_it_has_no_interval():
    text = page(Report.load(ROOT / "tests" / "stored" / "releases" / "0.1.0"))
    assert "This report has no interval" in text
    assert "left out" not in text


def test_the_command_shows_thumbnails_without_being_asked(cove, tmp_path):
    save_timm(tmp_path / "model", "test_resnet")
    write_photos(tmp_path / "photos", map(str, range(12)))
    flags = "--data photos --encoder model --image-size 32 --num-workers 0 --draws 2 --output out"
    cove("evaluate", *flags.split())
    assert Path("out/report.html").read_text().count('<img alt="" src="data:image/png') >= 20


def test_two_sides_that_share_an_id_keep_their_own_previews():
    labels = {"identities": ["a", "a"], "sample_ids": ["7", "7"], "sides": ["reference", "probe"]}
    source = Source(Dataset.from_dict({"text": ["ours", "theirs"]}), labels=labels, names=["7", "7"])
    shown = previews(source, {("a", "7")})
    assert shown == {"a\n7": {"text": "theirs"}, "a\n7\nreference": {"text": "ours"}}


def test_the_page_opens_with_its_contents_and_its_advice():
    text = page(evaluate(*noisy(), **QUICK))
    headings = re.findall(r"^## (.*)", text, re.MULTILINE)
    assert headings[0] == "What would help"
    assert re.findall(r"\[([^]]*)\]\(#", text.partition("## ")[0]) == headings


def test_a_group_far_over_the_far_is_in_the_advice():
    embeddings, identities = hub_model(num_identities=400, hub_share=0)
    groups = np.where(identities < 40, "twins", "others")
    plain = evaluate(embeddings, identities, groups=groups, far=0.01, draws=3)
    embeddings[identities < 40, 0] += 1
    report = evaluate(embeddings, identities, groups=groups, far=0.01, draws=3)
    times = max(row.within_far for row in report.groups) / 0.01
    said = f"Within twins, which has 40 identities, the FAR measured {times:.0f} times the 1 in 100"
    assert said in page(report).partition("## What is promised")[0]
    assert "the FAR measured" not in page(plain)


def test_the_sentence_on_a_search_gives_the_wrong_matches_too():
    report = evaluate(*noisy(), fpir=0.2, **QUICK)
    assert f"(the DIR), and {report.search(0.2).wrong_match:.1%} get a wrong identity" in page(report)


def test_the_options_on_the_page_give_the_same_figures_again(cove):
    embeddings, identities = noisy()
    np.savez("saved.npz", embeddings=embeddings, identities=identities)
    options = {
        "far": (0.1, 0.015),
        "fpir": 0.2,
        "gallery_size": 9,
        "metrics": ("tar", "eer", "rank5"),
        "rules": "binomial",
    }
    report = evaluate(embeddings, identities, draws=3, **options)
    asked = re.search(r"\| asked for \| (.*) \|", page(report))[1]
    cove("evaluate", "--data", "saved.npz", "--draws", 3, *asked.split())
    again = Report.load("cove-output")
    assert (again.results, again.searches, again.metrics) == (report.results, report.searches, report.metrics)


def test_numbered_samples_have_a_legend():
    embeddings, identities = noisy()
    assert "identity in brackets" in page(evaluate(embeddings, identities, sample_ids=range(len(identities)), **QUICK))

"""What would help, from a report's own figures. It names no sample, so it can be published."""

from collections.abc import Iterator

from cove_lightning.core.budgets import Guarantee
from cove_lightning.core.options import SMALLEST_RATE
from cove_lightning.core.rules import Cove
from cove_lightning.report.figures import cove_rows, leading_row, promised_rows, ranking_rows
from cove_lightning.report.records import Findings, Result
from cove_lightning.report.render import headline, search_section
from cove_lightning.report.render.elements import Block, Text, odds_text
from cove_lightning.report.render.headline import share_text

GOOD_TAR = 0.95
WORTHWHILE_GAIN = 0.02
WIDE_INTERVAL = 0.05
HIGH_ZOO_INDEX = 1.0
HIGH_GROUP_FAR = 2.0
_UNDER_SHIFT = "Calibrate on identities like those in deployment. Until then, no rate is promised for those."
_CHOSEN = "Then calibrate on identities that played no part in this choice."


def advice_blocks(report: Findings) -> list[Block]:
    """Return the section of advice, with each step that this report's figures support."""
    if not report.results:
        return []
    row = leading_row(report.results)
    steps = [
        *_shift_advice(report),
        *(_group_advice(report, row) if row else ()),
        *_label_advice(report),
        *_score_advice(report, row),
        *(_tar_advice(report, row) if row else ()),
        *_reach_advice(report),
    ]
    return [Text("What would help", "heading"), *(Text(step, "item") for step in steps)] if steps else []


def _shift_advice(report: Findings) -> Iterator[str]:
    excesses = [
        ((row.measured_far or 0) / row.far, f"a FAR of {odds_text(row.far)}")
        for row in cove_rows(report.results)
        if headline.ran_over(report, row)
    ]
    excesses += [
        ((row.measured_fpir or 0) / row.fpir, f"an FPIR of {odds_text(row.fpir)}")
        for row in report.searches
        if search_section.ran_over(report, row)
    ]
    if excesses:
        times, asked = max(excesses)
        yield f"{_UNDER_SHIFT} Asked for {asked}, the test identities measured {times:.2f} times that."
    elif headline.is_shifted(report):
        yield _UNDER_SHIFT


def _group_advice(report: Findings, row: Result) -> Iterator[str]:
    groups = [each for each in report.groups if each.far == row.far]
    worst = max(groups, key=lambda each: each.within_far or 0, default=None)
    if worst and (times := (worst.within_far or 0) / row.far) >= HIGH_GROUP_FAR:
        yield (
            f"If impostors can come from the same group, calibrate each group by itself with per_group (--per-group), "
            f"at some cost in TAR. Within {worst.group}, which has {worst.identities:,} identities, the FAR measured "
            f"{times:,.0f} times the {odds_text(row.far)} that is promised for the whole population."
        )


def _label_advice(report: Findings) -> Iterator[str]:
    found = report.mistakes
    near_identical = (found and found.near_identical) or (
        report.diagnostics and report.diagnostics.near_identical_count
    )
    if near_identical or (report.data or {}).get("shared_inputs"):
        yield (
            "Check the labels. Some near-identical samples are labelled as different identities. If those are one "
            "identity, merge them: such pairs outscore true matches, and so lower the TAR at strict FARs."
        )
    elif found and found.misfiled:
        yield "Check the likely label errors: samples that fit another identity better than their own."


def _score_advice(report: Findings, row: Result | None) -> Iterator[str]:
    if trial := report.score_trial:
        measured = (
            f"In a small separate run at a FAR of {odds_text(trial.far)}, whitened accepted "
            f"{share_text(trial.whitened)} of true matches and cosine {share_text(trial.cosine)}."
        )
        if trial.whitened - trial.cosine >= WORTHWHILE_GAIN:
            yield f"Use the whitened score (--score whitened), which needs no training. {measured} {_CHOSEN}"
        else:
            yield f"The cosine score (--score cosine) is good enough. {measured}"
        return
    zoo_index = (report.mistakes.zoo_index if report.mistakes else None) or 0
    if row and zoo_index >= HIGH_ZOO_INDEX and report.settings.score == "cosine" and (row.tar or 0) < GOOD_TAR:
        yield (
            f"Try another score. Some samples resemble many identities: the zoo index, which is 0 when all samples "
            f"cause false accepts equally, is {zoo_index:.1f}. Other scores discount such samples, and compare (cove "
            f"compare --score cosine whitened csls) shows whether they help. {_CHOSEN}"
        )


def _tar_advice(report: Findings, row: Result) -> Iterator[str]:
    at = f"at a FAR of {odds_text(row.far)}"
    curve, settings = report.separation, report.settings
    reached = max(each.tar or 0 for each in promised_rows(report.results) if each.far == row.far)
    ceiling = curve.tars[curve.fars.index(row.far)] if curve and row.far in curve.fars else None
    # A few look-alikes can decide the best threshold at a strict FAR, and a sample may hold more or fewer of them.
    single = "single threshold for a sample of the pairs" if row.sampled else "single threshold for this data"
    if ceiling is not None and ceiling < GOOD_TAR:
        # COVE is no single threshold, so it can pass the best one, which must then not be called a limit.
        best = f"Even the best {single} accepts only about {ceiling:.0%} of true matches"
        if reached >= ceiling:
            best = f"The best {single} accepts no more true matches than COVE"
        yield f"Try another encoder, or fine-tune this one. {best} {at}, because genuine and impostor scores overlap."
    # Under a shift, the gap to the best threshold is not caused by too few identities.
    if ceiling is not None and ceiling - reached >= WORTHWHILE_GAIN and settings.split == "random":
        gap = f"COVE accepts {share_text(reached)} {at}, and the best {single} about {ceiling:.0%}"
        if settings.per_group:
            yield f"Add identities to small groups, or merge groups. {gap}, but it bounds no FAR within a group."
        else:
            more = " A confidence lowers the TAR too, but less with more identities." if settings.confidence else ""
            yield f"Calibrate on more identities, with num_calibration (--num-calibration) or more data. {gap}.{more}"
    if row.tar_low is not None and row.tar_high is not None and row.tar_high - row.tar_low > WIDE_INTERVAL:
        yield (
            f"Evaluate on more identities for a more precise TAR. The TAR {at} is only known to lie from "
            f"{headline.interval_text(row)}, and four times as many identities would about halve that range."
        )


def _reach_advice(report: Findings) -> Iterator[str]:
    settings = report.settings
    rows = ranking_rows(report.results)
    reached = {row.far for row in rows if row.reachable}
    where = " in each group" if settings.per_group else ""
    if missed := [row for row in rows if row.far not in reached]:
        row = min(missed, key=lambda row: row.identities_needed)
        far, needed = row.far, row.identities_needed
    elif (far := float(f"{min(reached) / 10:.12g}")) >= SMALLEST_RATE:
        guarantee = Guarantee(far, settings.confidence, settings.probe_in_calibration)
        needed = Cove(guarantee).identities_needed(settings.two_sided)
    else:
        return
    if needed > settings.num_calibration or (missed and where):
        yield (
            f"For a FAR of {odds_text(far)}, calibrate on at least {needed:,} identities{where}. This run calibrated "
            f"on {settings.num_calibration:,} in all, which num_calibration (--num-calibration) sets."
        )

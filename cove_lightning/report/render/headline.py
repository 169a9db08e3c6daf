"""The sentence that a report opens with, which must stay true when it is quoted alone."""

from cove_lightning.core.rules import get_rule
from cove_lightning.report.figures import COVERAGE, SIGNIFICANCE, cove_rows, leading_row, promised_rows, ranking_rows
from cove_lightning.report.records import Code, Findings, Result
from cove_lightning.report.render.elements import MISSING, Block, TableBlock, Text, odds_text, rate_text

FEW_IDENTITIES = 30
ROUGH_BUDGET = 20


def is_shifted(report: Findings) -> bool:
    """Return whether the test identities clearly differ from the calibration identities."""
    p_value = report.shift_p_value
    return (p_value is not None and p_value <= SIGNIFICANCE) or Code.OVER_LEVEL in report.warning_codes


def is_promised(report: Findings) -> bool:
    """Return whether the guarantee applies to the test identities: no shift and no overlap with training was found."""
    return not is_shifted(report) and Code.OVERLAP not in report.warning_codes


def ran_over(report: Findings, row: Result) -> bool:
    """Return whether a split with separate test identities measured a higher FAR than was asked for."""
    return report.settings.split != "random" and (row.measured_far or 0) > row.far


def lead(report: Findings) -> Text:
    """Return the opening sentence: the TAR at one FAR, and whether that FAR is promised."""
    if (row := leading_row(report.results)) is None:
        return Text(_without_a_tar(report), "lead")
    copies = f" Of the true matches, {share_text(report.copy_share)} are exact copies." if report.copy_share else ""
    return Text(_with_a_tar(report, row) + copies, "lead")


def _with_a_tar(report: Findings, row: Result) -> str:
    settings = report.settings
    who = "COVE" if get_rule(row.rule).is_default else f"COVE's rule {row.rule}"
    between = ""
    if settings.two_sided:
        between = f" between a probe and a {'template' if settings.template_size else 'reference'}"
    accepts = f"{who} accepts {share_text(row.tar)} of true matches{between}"
    far = odds_text(row.far)
    unpromised = f"{accepts} when asked for a false-accept rate of {far}, but that rate is not promised here"
    if Code.OVERLAP in report.warning_codes:
        return f"{unpromised}: some of these identities trained or chose the encoder."
    if is_shifted(report):
        measured = "" if row.measured_far is None else f", and on them it measured {measured_text(row.measured_far)}"
        return f"{unpromised}: the test identities differ from the calibration identities{measured}."
    promised = f"{accepts} at a false-accept rate of at most {far}, a rate that is {_promise(report)}."
    if ran_over(report, row):
        return f"{promised} On the test identities it exceeded that, at {measured_text(row.measured_far or 0)}."
    return promised


def sense(report: Findings) -> str:
    """Return the words for how a rate is guaranteed: on average, or with a confidence."""
    confidence = report.settings.confidence
    return "on average" if confidence is None else f"with {100 * confidence:g}% confidence"


def only_if(report: Findings) -> str:
    """Return the proviso for identities that were chained together from labelled pairs, or an empty string."""
    chained = (report.data or {}).get("assumed_distinct")
    return ", but only if the identities chained together from labelled pairs are all distinct" if chained else ""


def _promise(report: Findings) -> str:
    where = " within each group, taken alone," if report.settings.per_group else ""
    like = "these" if report.settings.split == "random" else "the calibration identities"
    pairs = "single pairs (not a search) of " if report.searches else ""
    return f"guaranteed {sense(report)}{where} for {pairs}new identities like {like}{only_if(report)}"


def measured_text(rate: float) -> str:
    """A measured rate, as odds where it is small."""
    return f"1 in {1 / rate:,.0f}" if 0 < rate < 0.02 else f"{rate:.1%}"


def _without_a_tar(report: Findings) -> str:
    settings = report.settings
    rows = ranking_rows(report.results)
    if report.trials and not rows:
        eer = report.trials.metrics["eer"]
        return (
            f"The listed trials have an equal error rate of {eer:.2%}. No false-accept rate is promised, because the "
            "identities behind them are not known."
        )
    if any(row.reachable for row in rows):
        return "No true match was left to test, so the share that is accepted is not known."
    row = min(rows, key=lambda row: row.identities_needed)
    needs = f"{odds_text(row.far)} needs {row.identities_needed:,} identities to calibrate on"
    has = f"this run set aside {settings.num_calibration:,} of its {report.counts.identities:,}"
    if settings.per_group:
        has = "no group has that many"
    elif row.identities_needed <= settings.num_calibration:
        has = "too few of those set aside have a sample of the side, probe or reference, that they must give"
    return f"No false-accept rate that was asked for can be promised on this data: {needs}, and {has}."


def share_text(share: float | None) -> str:
    """A percentage that never rounds to all or nothing.

    >>> share_text(0.4567), share_text(0.9999), share_text(1)
    ('45.7%', 'over 99.9%', '100.0%')
    """
    if share is None:
        return MISSING
    return "over 99.9%" if 0.9995 <= share < 1 else "under 0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def interval_text(row: Result) -> str:
    """The ends of a row's interval."""
    return MISSING if row.tar_low is None else f"{row.tar_low:.1%} to {row.tar_high:.1%}"


def at_a_glance(report: Findings) -> list[Block]:
    """The TAR at each FAR, with its uncertainty about new identities."""
    if not (rows := promised_rows(report.results)):
        return []
    by_rule = rows != cove_rows(report.results)
    apart = report.settings.split != "random"
    known = any(row.tar_low is not None for row in rows)
    columns = {
        "FAR": [odds_text(row.far) for row in rows],
        **({"rule": [row.rule for row in rows]} if by_rule else {}),
        "TAR": [share_text(row.tar) for row in rows],
        **({f"{COVERAGE:.0%} interval": list(map(interval_text, rows))} if known else {}),
        **({"measured FAR": [rate_text(row.measured_far) for row in rows]} if apart else {}),
    }
    text = (
        "The false-accept rate (FAR) is the share of impostor pairs, those of different identities, that are accepted. "
        "The true-accept rate (TAR) is the share of true matches that are. The TAR is measured, not promised. "
    )
    if not known:
        text += "This report has no interval for it on new identities. Evaluating with the default options gives one."
    else:
        text += "Its interval says where the mean TAR of new identities like these is likely to lie."
        if report.counts.trial_identities < FEW_IDENTITIES:
            text += f" With fewer than {FEW_IDENTITIES} identities it is rough."
        elif few := [row.far for row in rows if row.budget < ROUGH_BUDGET]:
            text += f" At {odds_text(max(few))} and stricter it rests on few impostor pairs, and may be a bit narrow."
    if by_rule:
        text += " The rule cove_capped keeps the same promise as cove, most often with more matches."
    return [Text(text), TableBlock(list(columns), list(zip(*columns.values(), strict=True)), labels=1 + by_rule)]

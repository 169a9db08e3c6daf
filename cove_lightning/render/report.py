"""What a report says, as blocks. The report arrives as the plain data of its JSON."""

from collections.abc import Iterator
from typing import Any

from cove_lightning.core.rules import rule_named
from cove_lightning.core.rules.compared import Oracle, Quantile
from cove_lightning.render import groups, guarantee, headline, mistakes
from cove_lightning.render.advice import advice_blocks
from cove_lightning.render.blocks import MISSING, Block, Picture, Table, Text, far_text, number, rate_text
from cove_lightning.render.diagnostics import PAGE_ROWS, diagnostics_blocks
from cove_lightning.render.search import PICTURE as SEARCH_PICTURE
from cove_lightning.render.search import search_blocks
from cove_lightning.render.usual import usual_blocks

Plain = dict[str, Any]

PICTURES = [
    Picture("tar.png", "The TAR of each rule. Dashed lines are rules with no valid promise, or the oracle."),
    Picture(
        "far.png", "Measured FAR over COVE's level, with two standard errors. A valid rule keeps to the FAR asked."
    ),
    Picture("spread.png", "COVE in each draw: one dot for each calibration set."),
]
_SHIFTED = "calibration and trials use different {}, so the measured FAR shows the shift between them"
_SPLITS = {
    "random": "the measured FAR estimates the level by construction, so it checks the arithmetic and says nothing of "
    "deployment",
    "fixed": _SHIFTED.format("pools"),
    "group": _SHIFTED.format("groups"),
}
_COMPARED = {
    Oracle.name: "The oracle is a threshold that has seen the answers.",
    Quantile.name: "The rule quantile is common practice, and promises nothing.",
}
_ASSUMED_DISTINCT = (
    "The identities were chained together from labelled pairs, and some that no row tells apart may be the same. The "
    "FAR is guaranteed only if they are all distinct."
)
_DATA_NOTES = {
    "ignored": "Samples left out by their label: {}.",
    "unmatched": "Rows that no match names, each taken for an identity of its own: {}.",
    "cut": "Samples longer than the encoder reads, and so cut: {}.",
    "skipped": "Unreadable samples skipped: {}.",
    "shared_inputs": "Inputs that stand under more than one identity: {}. Diagnostics (--diagnostics) show them.",
    "contradictions": "Pairs labelled different but joined by a chain of matches: {}.",
    "nested": "Every identity's folder holds only further folders. If those are the identities, raise the identity "
    "depth.",
}


def title(report: Plain) -> str:
    """Which encoder on which data, where that is known."""
    encoder, data = ((report[part] or {}).get("name") for part in ("encoder", "data"))
    return "COVE report" + (f": {encoder}" if encoder else "") + (f" on {data}" if data else "")


def cove_rows(report: Plain) -> list[Plain]:
    """COVE's rows that have figures, from the largest FAR down."""
    rows = [row for row in report["results"] if rule_named(row["rule"]).is_default and row["tar"] is not None]
    return sorted(rows, key=lambda row: -row["far"])


def pictures_of(report: Plain) -> list[Picture]:
    """The plots that the report has something for."""
    search = [SEARCH_PICTURE] if report["search_curve"] else []
    return [*mistakes.pictures_of(report), *(PICTURES if cove_rows(report) else []), *search]


def summary_blocks(report: Plain) -> list[Block]:
    """The answer, the tables and the next steps: what a terminal shows."""
    return [
        Text(title(report), "title"),
        *_answer(report),
        *usual_blocks(report),
        *search_blocks(report, brief=True),
        *groups.in_brief(report),
        *_details(report),
        *diagnostics_blocks(report, brief=True),
        *advice_blocks(report),
    ]


def card_blocks(report: Plain) -> list[Block]:
    """The section of a model card."""
    return [
        Text(title(report), "heading"),
        *_answer(report),
        *_conditions(report),
        *([Text(f"Checkpoint: {report['checkpoint']}")] if report["checkpoint"] else []),
        *_figures(report),
        *(PICTURES[:1] if cove_rows(report) else []),
        *usual_blocks(report),
        *search_blocks(report, brief=True),
        guarantee.CREDIT,
    ]


def page_blocks(report: Plain) -> list[Block]:
    """The whole report, from what any reader can use to what a statistician checks."""
    scores = mistakes.pictures_of(report)
    return [
        Text(title(report), "title"),
        *_answer(report),
        *_conditions(report),
        *usual_blocks(report),
        *search_blocks(report, brief=False),
        *([Text("How well the scores separate", "heading")] if scores else []),
        *scores,
        *mistakes.mistake_blocks(report, PAGE_ROWS),
        *mistakes.left_out(report),
        *advice_blocks(report),
        *_details(report),
        *(PICTURES if cove_rows(report) else []),
        *_spread(report),
        *diagnostics_blocks(report, brief=False),
        *groups.in_full(report),
        Text("To run it again", "heading"),
        Table(["setting", "value"], list(_settings(report)), labels=2),
        guarantee.CREDIT,
    ]


def _answer(report: Plain) -> list[Block]:
    settings, chained = report["settings"], (report["data"] or {}).get("assumed_distinct")
    warnings = [Text(warning, "warning") for warning in (*report["data_warnings"], *report["warnings"])]
    if not headline.promised_rows(report):
        return [headline.lead(report), *warnings]
    promise = guarantee.promise(
        settings["num_calibration"],
        settings["confidence"],
        settings["probe_in_calibration"],
        per_group=settings["per_group"],
    )
    return [
        headline.lead(report),
        *([Text(_ASSUMED_DISTINCT, "warning")] if chained else []),
        *warnings,
        *headline.at_a_glance(report),
        Text(f"COVE decides a pair by comparing it with a calibration set of other identities. {promise.text}"),
        *guarantee.layout(**{key: settings[key] for key in ("two_sided", "template_size", "across_sessions")}),
    ]


def _conditions(report: Plain) -> list[Block]:
    return [Text("That holds on these conditions:"), *guarantee.CONDITIONS] if headline.promised_rows(report) else []


def _details(report: Plain) -> list[Block]:
    return [Text("In detail", "heading"), *_figures(report)]


def _figures(report: Plain) -> list[Block]:
    settings, counts = report["settings"], report["counts"]
    if not any(row["reachable"] for row in report["results"]):
        return [Text(note, "note") for note in (*report["notes"], *_data_notes(report))]
    rows: list[list[str]] = []
    idle: dict[str, list[str]] = {}
    for row in report["results"]:
        label, ranks = [far_text(row["far"]), row["rule"], row["promise"]], rule_named(row["rule"]).ranks
        if not row["reachable"]:
            rows += [[*label[:2], "unreachable", *[MISSING] * 4]] if ranks else []
            continue
        if row["identities_needed"] > settings["num_calibration"]:
            idle.setdefault(row["rule"], []).append(f"{row['identities_needed']:,} at {far_text(row['far'])}")
        error = row["measured_far_error"] if row["level"] else None
        ratio = number(
            None if row["measured_far"] is None or not row["level"] else row["measured_far"] / row["level"], ".2f"
        )
        rows.append(
            [
                *label,
                number(row["tar"], ".4f"),
                rate_text(row["level"]) if ranks else "",
                ratio + ("" if error is None else f"±{error / row['level']:.2f}"),
                number(row["share_over_far"], ".0%"),
            ]
        )
    capped = ", and for cove_capped a bound on it" if settings["confidence"] else ""
    compared = "".join(f" {text}" for rule, text in _COMPARED.items() if any(row[1] == rule for row in rows))
    method = (
        f"{counts['samples']:,} samples of {counts['identities']:,} identities, {settings['score']} score. A draw "
        f"picks one calibration set of m = {settings['num_calibration']:,} identities and tries it on the others. "
        f"Figures are means of {settings['draws']:,} draws. The level is COVE's exact mean FAR{capped}.{compared}"
    )
    notes = [
        "The ± is one standard error from the draws, on these same identities. Under the "
        f"{settings['split']} split {_SPLITS.get(settings['split'], 'the measured FAR is as shown')}.",
        *report["notes"],
    ]
    notes += [
        f"{rule} accepts nothing without more calibration identities: {', '.join(needs)}."
        for rule, needs in idle.items()
    ]
    if report["shift_p_value"] is not None:
        notes.append(f"Shift test: p = {report['shift_p_value']:.3f}. A large p certifies nothing.")
    header = ["FAR", "rule", "promise", "TAR", "level", "measured FAR / level", "draws over FAR"]
    return [Text(method), Table(header, rows, labels=3), *(Text(note, "note") for note in notes + _data_notes(report))]


def _data_notes(report: Plain) -> list[str]:
    data = report["data"] or {}
    notes = [text.format(value) for key, text in _DATA_NOTES.items() if (value := data.get(key))]
    if left_out := data.get("left_out"):
        counts = ", ".join(f"{count:,} ({reason.replace('_', ' ')})" for reason, count in left_out.items())
        notes.append(f"Files left out: {counts}.")
    return notes


def _spread(report: Plain) -> list[Block]:
    rows = [
        [
            far_text(row["far"]),
            row["rule"],
            *(number(row[key], ".4f") for key in ("tar_spread", "tar_error", "tar_population_error")),
            *(rate_text(row[key]) for key in ("measured_far", "measured_far_error", "measured_far_spread")),
            number(row["share_over_level"], ".0%") + (" (approximate)" if row["sampled"] else ""),
        ]
        for row in report["results"]
        if row["reachable"]
    ]
    tar = ["TAR spread", "TAR error from the draws alone", "TAR error for new identities"]
    header = ["FAR", "rule", *tar, "measured FAR", "its error from the draws", "its spread", "draws over the level"]
    return [Table(header, rows, 2, "Standard errors, and standard deviations between draws")] if rows else []


def _settings(report: Plain) -> Iterator[list[str]]:
    def flat(value: Any) -> str:
        return (
            ", ".join(f"{key} {flat(each)}" for key, each in value.items() if each not in (None, []))
            if isinstance(value, dict)
            else str(value)
        )

    if not report["results"]:  # a list alone has no draws and no identities to count
        used = ("score", "cohort_top_k", "target_prior", "miss_cost", "false_accept_cost")
        report = report | {"settings": {key: report["settings"][key] for key in used}, "counts": None}
    for part in ("encoder", "data"):
        yield from (
            [f"{part} {key}", flat(value)]
            for key, value in (report[part] or {}).items()
            if value is not None and key not in ("local", "fingerprint")
        )
    yield from ([part, flat(report[part])] for part in ("checkpoint", "settings", "counts", "versions") if report[part])

"""What a report says, as blocks. The report arrives as the plain data of its JSON."""

from collections.abc import Iterator
from typing import Any

from cove_lightning.core.rules import Cove, rule_named
from cove_lightning.render import groups, guarantee
from cove_lightning.render.blocks import MISSING, Block, Picture, Table, Text, far_text, number, rate_text
from cove_lightning.render.diagnostics import diagnostics_blocks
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
_ASSUMED_DISTINCT = (
    "The identities were chained together from labelled pairs, and some that no row tells apart may be the same. The "
    "FAR is guaranteed only if they are all distinct."
)
_DATA_NOTES = {
    "ignored": "Samples left out by their label: {}.",
    "unmatched": "Rows that no match names, each taken for an identity of its own: {}.",
    "cut": "Samples longer than the encoder reads, and so cut: {}.",
    "skipped": "Unreadable samples skipped: {}.",
    "shared_inputs": "Inputs that stand under more than one identity: {}. Diagnostics show them.",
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
    rows = [row for row in report["results"] if row["rule"] == Cove.name and row["tar"] is not None]
    return sorted(rows, key=lambda row: -row["far"])


def summary_blocks(report: Plain) -> list[Block]:
    """The answer, the table and the remarks: what a terminal shows."""
    opening = [Text(title(report), "title"), *_answer(report), *_figures(report)]
    return [
        *opening,
        *usual_blocks(report),
        *search_blocks(report, brief=True),
        *groups.in_brief(report),
        *diagnostics_blocks(report, brief=True),
    ]


def card_blocks(report: Plain) -> list[Block]:
    """The section of a model card."""
    pictures = PICTURES[:1] if cove_rows(report) else []
    checkpoint = [Text(f"Checkpoint: {report['checkpoint']}")] if report["checkpoint"] else []
    opening = [Text(title(report), "heading"), *_answer(report), *_conditions(), *checkpoint]
    return [
        *opening,
        *_figures(report),
        *usual_blocks(report),
        *search_blocks(report, brief=True),
        *pictures,
        guarantee.CREDIT,
    ]


def page_blocks(report: Plain) -> list[Block]:
    """The whole report."""
    return [
        Text(title(report), "title"),
        *_answer(report),
        *_conditions(),
        Text("Results", "heading"),
        Text(
            "TAR is the share of same-identity pairs accepted, and FAR the share of impostor pairs. Each draw is one "
            "calibration set. The oracle is a threshold that has seen the answers, and quantile is common practice."
        ),
        *_figures(report),
        *(PICTURES if cove_rows(report) else []),
        *_spread(report),
        *usual_blocks(report),
        *search_blocks(report, brief=False),
        *diagnostics_blocks(report, brief=False),
        *groups.in_full(report),
        Text("To run it again", "heading"),
        Table(["setting", "value"], list(_settings(report)), labels=2),
        guarantee.CREDIT,
    ]


def _answer(report: Plain) -> list[Block]:
    rows, settings = cove_rows(report), report["settings"]
    if not report["results"]:
        return [Text("These are a trial list's figures, and no false-accept rate is promised.", "lead")]
    if not rows:
        return [Text("There is no TAR at any FAR asked for. The notes below say why.", "lead")]
    sure = not (report["data"] or {}).get("assumed_distinct")
    capped = [row for row in report["results"] if rule_named(row["rule"]).needs_confidence and row["tar"] is not None]
    return [
        Text(f"COVE accepts {_tars(rows, 'a guaranteed FAR' if sure else 'a FAR')}.", "lead"),
        *([Text(f"With the same promise, {capped[0]['rule']} accepts {_tars(capped, 'a FAR')}.")] if capped else []),
        *([] if sure else [Text(_ASSUMED_DISTINCT, "warning")]),
        guarantee.promise(
            settings["num_calibration"],
            settings["confidence"],
            settings["probe_in_calibration"],
            per_group=settings["per_group"],
        ),
        *guarantee.layout(**{key: settings[key] for key in ("two_sided", "template_size", "across_sessions")}),
        *(Text(warning, "warning") for warning in (*report["data_warnings"], *report["warnings"])),
    ]


def _tars(rows: list[Plain], what: str) -> str:
    first, *rest = sorted(rows, key=lambda row: -row["far"])
    others = "".join(f"{' and' if row is rest[-1] else ','} {row['tar']:.1%} at {far_text(row['far'])}" for row in rest)
    return f"{first['tar']:.1%} of genuine pairs at {what} of {far_text(first['far'])}{others}"


def _conditions() -> list[Block]:
    return [Text("That holds on these conditions:"), *guarantee.CONDITIONS]


def _figures(report: Plain) -> list[Block]:
    settings, counts = report["settings"], report["counts"]
    if not report["results"]:
        return [Text(note, "note") for note in report["notes"]]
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
                number(row["tar"], ".4f") + ("" if row["tar_error"] is None else f"±{row['tar_error']:.4f}"),
                rate_text(row["level"]) if ranks else "",
                ratio + ("" if error is None else f"±{error / row['level']:.2f}"),
                number(row["share_over_far"], ".0%"),
            ]
        )
    capped = ", and for cove_capped a bound on it" if settings["confidence"] else ""
    method = (
        f"{counts['samples']:,} samples of {counts['identities']:,} identities, {settings['score']} score. Means of "
        f"{settings['draws']:,} draws ± one standard error. The level is COVE's exact mean FAR{capped}. Under the "
        f"{settings['split']} split {_SPLITS.get(settings['split'], 'the measured FAR is as shown')}."
    )
    notes = [method, *report["notes"]]
    notes += [
        f"{rule} accepts nothing without more calibration identities: {', '.join(needs)}."
        for rule, needs in idle.items()
    ]
    if report["shift_p_value"] is not None:
        notes.append(f"Shift test: p = {report['shift_p_value']:.3f}. A large p certifies nothing.")
    notes += [text.format(value) for key, text in _DATA_NOTES.items() if (value := (report["data"] or {}).get(key))]
    if left_out := (report["data"] or {}).get("left_out"):
        notes.append(
            f"Files left out: {', '.join(f'{count:,} ({reason})' for reason, count in left_out.items())}.".replace(
                "_", " "
            )
        )
    header = ["FAR", "rule", "promise", "TAR", "level", "measured FAR / level", "draws over FAR"]
    return [Table(header, rows, labels=3), *(Text(note, "note") for note in notes)]


def _spread(report: Plain) -> list[Block]:
    rows = [
        [
            far_text(row["far"]),
            row["rule"],
            number(row["tar_spread"], ".4f"),
            *(rate_text(row[key]) for key in ("measured_far", "measured_far_error", "measured_far_spread")),
            number(row["share_over_level"], ".0%") + (" (approximate)" if row["sampled"] else ""),
        ]
        for row in report["results"]
        if row["reachable"]
    ]
    header = ["FAR", "rule", "TAR spread", "measured FAR", "its error", "its spread", "draws over the level"]
    return [Table(header, rows, 2, "The spread over draws, as standard deviations")] if rows else []


def _settings(report: Plain) -> Iterator[list[str]]:
    def flat(value: Any) -> str:
        return (
            ", ".join(f"{key} {flat(each)}" for key, each in value.items() if each not in (None, []))
            if isinstance(value, dict)
            else str(value)
        )

    for part in ("encoder", "data"):
        yield from (
            [f"{part} {key}", flat(value)]
            for key, value in (report[part] or {}).items()
            if value is not None and key not in ("local", "fingerprint")
        )
    yield from ([part, flat(report[part])] for part in ("checkpoint", "settings", "counts", "versions") if report[part])

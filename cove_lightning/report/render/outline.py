"""What a report says, as blocks."""

from collections.abc import Iterator
from dataclasses import asdict

from cove_lightning.core.rules import get_rule
from cove_lightning.core.rules.compared import Oracle, Quantile
from cove_lightning.report.figures import cove_rows, promised_rows
from cove_lightning.report.records import Code, Findings, Result
from cove_lightning.report.render import group_section, guarantee, headline, mistakes
from cove_lightning.report.render.advice import advice_blocks
from cove_lightning.report.render.elements import (
    MISSING,
    Block,
    Links,
    Picture,
    TableBlock,
    Text,
    anchor,
    far_text,
    number,
    rate_text,
)
from cove_lightning.report.render.metric_section import CMC, metric_blocks, name_of, value_text
from cove_lightning.report.render.search_section import PICTURE as SEARCH_PICTURE
from cove_lightning.report.render.search_section import search_blocks

PICTURES = [
    Picture("tar.png", "The TAR of each rule. Dashed lines are rules with no valid promise, or the oracle."),
    Picture(
        "far.png",
        "Measured FAR over COVE's level, with two standard errors. A valid rule stays within the FAR asked for.",
    ),
    Picture("spread.png", "COVE in each draw: one dot for each calibration set."),
]
_SHIFTED = "calibration and trials use different {}, so the measured FAR shows the shift between them"
_SPLITS = {
    "random": "the measured FAR estimates the level by construction, so it checks the arithmetic and says nothing "
    "about deployment",
    "fixed": _SHIFTED.format("pools"),
    "group": _SHIFTED.format("groups"),
}
_COMPARED = {
    Oracle: "The oracle is the best threshold, chosen from the labels of the test pairs.",
    Quantile: "The rule quantile is common practice, and promises nothing.",
}
_SAMPLES: dict[str | None, str] = {"image": "images", "text": "texts", "audio": "audio clips"}
_PICKED = {
    True: "These identities picked the checkpoint, so the figures may be optimistic.",
    False: "By their labels, these identities did not pick the checkpoint.",
}
_ASSUMED_DISTINCT = (
    "The identities were chained together from labelled pairs, so two that no row tells apart may be the same. The "
    "FAR is guaranteed only if they are all distinct."
)
_DATA_NOTES = {
    "ignored": "Samples left out by their label: {}.",
    "unmatched": "Rows in no listed match, each treated as its own identity: {}.",
    "cut": "Samples longer than the encoder reads, and so cut: {}.",
    "skipped": "Unreadable samples skipped: {}.",
    "shared_inputs": "Inputs labelled with more than one identity: {}. Diagnostics (--diagnostics) show them.",
    "contradictions": "Pairs labelled different but joined by a chain of matches: {}.",
    "nested": "Every identity's folder holds only further folders. If those are the identities, raise the identity "
    "depth.",
}


def title(report: Findings) -> str:
    """Which encoder on which data, where that is known."""
    encoder, data = ((part or {}).get("name") for part in (report.encoder, report.data))
    if encoder and (report.encoder or {}).keys() & {"checkpoint", "tuned"}:
        encoder += " (trained further)"
    return "COVE report" + (f": {encoder}" if encoder else "") + (f" on {data}" if data else "")


def pictures_of(report: Findings) -> list[Picture]:
    """The plots that the report has something for."""
    search = [SEARCH_PICTURE] if report.search_curve else []
    return [*mistakes.pictures_of(report), *(PICTURES if cove_rows(report.results) else []), *search, *_cmc(report)]


def _cmc(report: Findings) -> list[Picture]:
    return [CMC] if report.cmc else []


def screen_blocks(report: Findings) -> list[Block]:
    """The sentence, the TARs and the next steps, which fit one screen, and any further figures that were asked for."""
    return [
        Text(title(report), "title"),
        headline.lead(report),
        *_cautions(report),
        *(block for block in headline.at_a_glance(report) if isinstance(block, TableBlock)),
        *(Text(note, "note") for note in _data_notes(report)),
        *metric_blocks({"value": report}),
        *search_blocks(report, brief=True),
        *group_section.in_brief(report),
        *mistakes.diagnostics_blocks(report, brief=True),
        *advice_blocks(report),
    ]


def summary_blocks(report: Findings) -> list[Block]:
    """The answer, the tables of every rule and the next steps: what a printed report shows."""
    return [
        Text(title(report), "title"),
        *_answer(report),
        *_promise(report),
        *metric_blocks({"value": report}),
        *search_blocks(report, brief=True),
        *group_section.in_brief(report),
        *_details(report),
        *mistakes.diagnostics_blocks(report, brief=True),
        *advice_blocks(report),
    ]


def card_blocks(report: Findings, data_name: str, measured: str) -> list[Block]:
    """The section of a model card: the promise in a few words, and one plot. `measured` says of which encoder."""
    counts, settings = report.counts, report.settings
    modality = (report.data or {}).get("modality") or (report.encoder or {}).get("modality")
    whose = f" of {counts.identities:,} identities" if counts.identities else ""
    sentences = [measured, f"The data is {data_name}: {counts.samples:,} {_SAMPLES.get(modality, 'samples')}{whose}."]
    if promised_rows(report.results):
        sentences += [
            f"The evaluation uses the {settings.score} score and {settings.num_calibration:,} calibration identities.",
            "To keep the promise, calibrate on identities like your own that neither trained nor chose this model.",
        ]
    else:
        sentences.append(f"The evaluation uses the {settings.score} score.")
    sentences += [_PICKED[report.picked_checkpoint]] if report.picked_checkpoint is not None else []
    if report.metrics:
        figures = ", ".join(f"{name_of(key)} {value_text(key, value)}" for key, value in report.metrics.items())
        sentences.append(f"With no guarantee: {figures}.")
    sentences += _other_similarity(report)
    sentences += ["The full report has warnings."] if report.warnings or report.data_warnings else []
    return [
        Text("Verification with COVE", "heading"),
        headline.lead(report),
        Text(" ".join(sentences)),
        *(
            [Picture(PICTURES[0].file, "True matches accepted")]
            if cove_rows(report.results)
            else pictures_of(report)[:1]
        ),
    ]


def page_blocks(report: Findings) -> list[Block]:
    """The whole report, from what any reader can use to what a statistician checks."""
    scores, promise = mistakes.pictures_of(report), _promise(report)
    sections = [
        *advice_blocks(report),
        *([Text("What is promised", "heading")] if promise else []),
        *promise,
        *_conditions(report),
        *metric_blocks({"value": report}),
        *_cmc(report),
        *search_blocks(report, brief=False),
        *([Text("How well the scores separate", "heading")] if scores else []),
        *scores,
        *mistakes.mistake_blocks(report, mistakes.PAGE_ROWS),
        *mistakes.left_out(report),
        *_details(report),
        *(PICTURES if cove_rows(report.results) else []),
        *_spread(report),
        *mistakes.diagnostics_blocks(report, brief=False),
        *group_section.in_full(report),
        Text("To run it again", "heading"),
        TableBlock(["setting", "value"], list(_settings(report)), labels=2),
        guarantee.CREDIT,
    ]
    headings = [block.text for block in sections if isinstance(block, Text) and block.kind == "heading"]
    contents = Links("On this page", {text: f"#{anchor(text)}" for text in headings})
    return [Text(title(report), "title"), *_answer(report), contents, *sections]


def _cautions(report: Findings) -> list[Block]:
    chained = (report.data or {}).get("assumed_distinct") and promised_rows(report.results)
    warnings = [*([_ASSUMED_DISTINCT] if chained else []), *report.data_warnings, *report.warnings]
    picked = [] if report.picked_checkpoint is None else [Text(_PICKED[report.picked_checkpoint])]
    return [*(Text(warning, "warning") for warning in warnings), *picked, *map(Text, _other_similarity(report))]


def _other_similarity(report: Findings) -> list[str]:
    """Return a sentence if the model was made for another score than the cosine."""
    if (declared := (report.encoder or {}).get("similarity")) is None:
        return []
    name = "dot product" if declared == "dot" else f"{declared} distance"
    score = "the cosine" if report.settings.score == "cosine" else f"{report.settings.score}, which rests on the cosine"
    return [f"This model declares the {name}, but was scored by {score}. Its makers' figures may differ."]


def _answer(report: Findings) -> list[Block]:
    return [headline.lead(report), *_cautions(report), *headline.at_a_glance(report)]


def _promise(report: Findings) -> list[Block]:
    settings = report.settings
    if not promised_rows(report.results):
        return []
    promise = guarantee.promise(
        settings.num_calibration, settings.confidence, settings.probe_in_calibration, per_group=settings.per_group
    )
    kept = f" {promise.text}" if _states_the_promise(report) else ""
    return [
        Text(f"COVE decides a pair by comparing it with a calibration set of other identities.{kept}"),
        *guarantee.layout(
            two_sided=settings.two_sided, template_size=settings.template_size, across_sessions=settings.across_sessions
        ),
    ]


def _conditions(report: Findings) -> list[Block]:
    return [Text("That holds on these conditions:"), *guarantee.CONDITIONS] if _states_the_promise(report) else []


def _states_the_promise(report: Findings) -> bool:
    """Return whether the page states the guarantee. It does not if these identities trained the encoder."""
    return bool(promised_rows(report.results)) and Code.OVERLAP not in report.warning_codes


def _details(report: Findings) -> list[Block]:
    return [Text("In detail", "heading"), *_figures(report)]


def _figures(report: Findings) -> list[Block]:
    settings, counts = report.settings, report.counts
    if not any(row.reachable for row in report.results):
        return [Text(note, "note") for note in (*report.notes, *_data_notes(report))]
    rows: list[list[str]] = []
    idle: dict[str, list[str]] = {}
    for row in report.results:
        label = [far_text(row.far), row.rule]
        ranks = get_rule(row.rule).ranks
        if not row.reachable:
            rows += [[*label, "unreachable", *[MISSING] * 4]] if ranks else []
            continue
        if row.identities_needed > settings.num_calibration:
            idle.setdefault(row.rule, []).append(f"{row.identities_needed:,} at {far_text(row.far)}")
        level = rate_text(row.level) if ranks else ""
        tar = number(row.tar, ".4f")
        rows.append([*label, row.promise, tar, level, _over_level(row), number(row.share_over_far, ".0%")])
    capped = ", and for cove_capped a bound on it" if settings.confidence else ""
    shown = {get_rule(row.rule) for row in report.results if row.reachable}
    compared = "".join(f" {text}" for rule, text in _COMPARED.items() if rule in shown)
    method = (
        f"{counts.samples:,} samples of {counts.identities:,} identities, {settings.score} score. A draw "
        f"picks one calibration set of m = {settings.num_calibration:,} identities and tests it on the others. "
        f"Figures are means of {settings.draws:,} draws. The level is COVE's exact mean FAR{capped}.{compared}"
    )
    notes = [
        "The ± is one standard error from the draws and any sampling, on these same identities. Under the "
        f"{settings.split} split {_SPLITS.get(settings.split, 'the measured FAR is as shown')}.",
        *report.notes,
    ]
    notes += [
        f"{rule} accepts nothing without more calibration identities: {', '.join(needs)}."
        for rule, needs in idle.items()
    ]
    if report.shift_p_value is not None:
        notes.append(f"Shift test: p = {report.shift_p_value:.3f}. A large p does not prove that there is no shift.")
    header = ["FAR", "rule", "promise", "TAR", "level", "measured FAR / level", "draws over FAR"]
    return [
        Text(method),
        TableBlock(header, rows, labels=3),
        *(Text(note, "note") for note in notes + _data_notes(report)),
    ]


def _over_level(row: Result) -> str:
    """The measured FAR as a multiple of the level, with its standard error."""
    if row.measured_far is None or not row.level:
        return MISSING
    error = "" if row.measured_far_error is None else f"±{row.measured_far_error / row.level:.2f}"
    return f"{row.measured_far / row.level:.2f}{error}"


def _data_notes(report: Findings) -> list[str]:
    # The warnings about the data count the cut samples too, and name them.
    data = {key: value for key, value in (report.data or {}).items() if key != "cut" or not report.data_warnings}
    notes = [text.format(value) for key, text in _DATA_NOTES.items() if (value := data.get(key))]
    if left_out := data.get("left_out"):
        counts = ", ".join(f"{count:,} ({reason.replace('_', ' ')})" for reason, count in left_out.items())
        notes.append(f"Files left out: {counts}.")
    return notes


def _spread(report: Findings) -> list[Block]:
    rows = [
        [
            far_text(row.far),
            row.rule,
            *(number(each, ".4f") for each in (row.tar_spread, row.tar_error, row.tar_population_error)),
            *(rate_text(each) for each in (row.measured_far, row.measured_far_error, row.measured_far_spread)),
            number(row.share_over_level, ".0%") + (" (approximate)" if row.sampled else ""),
        ]
        for row in report.results
        if row.reachable
    ]
    tar = ["TAR spread", "TAR error on these identities", "TAR error for new identities"]
    header = ["FAR", "rule", *tar, "measured FAR", "its error", "its spread", "draws over the level"]
    return [TableBlock(header, rows, 2, "Standard errors, and standard deviations between draws")] if rows else []


def _settings(report: Findings) -> Iterator[list[str]]:
    for part, description in (("encoder", report.encoder), ("data", report.data)):
        for key, value in (description or {}).items():
            if value is not None and key not in ("local", "fingerprint"):
                yield [f"{part} {key}", _flat(value)]
    if asked := _asked_for(report):
        yield ["asked for", asked]
    parts = {"checkpoint": report.checkpoint, "settings": asdict(report.settings), "counts": asdict(report.counts)}
    if not report.results:  # a list alone has no draws and no identities to count
        used = ("score", "cohort_top_k", "target_prior", "miss_cost", "false_accept_cost")
        parts |= {"settings": {key: getattr(report.settings, key) for key in used}, "counts": None}
    yield from ([part, _flat(value)] for part, value in (parts | {"versions": report.versions}).items() if value)


def _asked_for(report: Findings) -> str:
    """Return the options that chose the report's figures, as a command takes them."""
    metrics = ("tar" if key.startswith("tar_") else key for key in report.metrics)
    values = {
        "--far": [far_text(row.far) for row in report.results],
        "--rules": [row.rule for row in report.results],
        "--fpir": [far_text(row.fpir) for row in report.searches],
        "--gallery-size": [str(row.gallery_size) for row in report.searches],
        "--metrics": list(metrics),
    }
    words = [word for flag, own in values.items() if own for word in (flag, *dict.fromkeys(own))]
    return " ".join([*words, *(["--diagnostics"] if report.diagnostics else [])])


def _flat(value: object) -> str:
    if not isinstance(value, dict):
        return str(list(value) if isinstance(value, tuple) else value)  # as it reads once saved and loaded
    return ", ".join(f"{key} {_flat(each)}" for key, each in value.items() if each not in (None, [], ()))

"""`cove compare`: runs that differ in their encoder or their file of embeddings, each under several scores."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from cove_lightning.cli import console
from cove_lightning.cli.parser import Comparing, parse
from cove_lightning.cli.requests import Model, Run
from cove_lightning.cli.runs import LoadedRun, PreparedRun, check, folder_name
from cove_lightning.core.launch import is_first_rank
from cove_lightning.evaluation.contenders import compare_inputs, name_contenders, settings_by_score
from cove_lightning.report.comparison import Comparison, files_of_comparison
from cove_lightning.report.figures import cove_rows
from cove_lightning.report.gaps import allowed_drop
from cove_lightning.report.report import files_of_report
from cove_lightning.storage import folders
from cove_lightning.storage.reports import COMPARISON, Layout, with_list

PASSED, FAILED, UNJUDGED = 0, 1, 2


def run(options: Comparing) -> int:
    """Save a comparison and show it. The exit code is that of its gate, if it has one."""
    output = Path(options.output).expanduser()
    comparison = _of_reports(options, output) if options.reports else _of_runs(options, output)
    if comparison is None:
        return PASSED
    if options.json:
        print(json.dumps(_in_brief(comparison)))
    else:
        console.show(comparison)
    beside = "" if options.reports else ", and each report in a folder beside it"
    console.say(f"Saved {output / 'comparison.html'}{beside}.")
    return PASSED if comparison.gate is None else {True: PASSED, False: FAILED, None: UNJUDGED}[comparison.gate.passed]


def _in_brief(comparison: Comparison) -> dict[str, Any]:
    """comparison.json, with each report's TARs and warnings in its place."""
    reports = {
        name: {
            "tars": [{"far": row.far, "tar": row.tar} for row in cove_rows(report.results)],
            "warnings": report.warnings,
        }
        for name, report in comparison.reports.items()
    }
    return asdict(replace(comparison, reports={})) | {"reports": reports}


def _of_reports(options: Comparing, output: Path) -> Comparison | None:
    if options.baseline is not None or options.max_drop is not None:
        raise ValueError("A gate needs paired intervals, which `reports` lack. Compare the encoders on `data` instead.")
    plain = parse("compare", [])
    if (options.planned, options.scores, options.top_k) != (plain.planned, plain.scores, plain.top_k):
        raise ValueError("`reports` are ranked as they were made, so leave out the options of data and evaluation.")
    if not is_first_rank():
        return None
    comparison = Comparison.of_reports(options.reports or (), name=options.report_name)
    comparison.save(output)
    return comparison


def _of_runs(options: Comparing, output: Path) -> Comparison | None:
    """Run the contenders, and save each one's report beside their comparison. Only the first rank gets that."""
    console.warn_of_idle(options, ["report_name"], "without `reports`")
    runs, scores = list(options.planned), options.scores
    if len({run.name for run in runs}) < len(runs):
        raise ValueError("Two contenders have the same name. In a config, give each run its own.")
    if len(runs) * len(set(scores)) < 2:
        raise ValueError("Give at least two of `encoder`, of `score`, or of `data` files that hold embeddings.")
    shared = {settings for run in runs for settings in run.sweep}
    if len(shared) > 1:
        raise ValueError(
            "A comparison shares its draws, so it takes one `num_calibration`, and runs may differ only in "
            "their encoder."
        )
    if len({run.trials for run in runs}) > 1:
        raise ValueError("A comparison shares its trials. Give every run the same `trials`.")
    settings = settings_by_score(shared.pop(), scores, options.top_k)
    # Every contender gives up the cohort that any of the scores needs.
    runs = [replace(run, cohort=run.cohort or settings[0].cohort) for run in runs]
    for run in runs:
        check(run)
    contenders = name_contenders([str(run.name) for run in runs], settings)
    allowed_drop(options.baseline, options.max_drop, list(contenders))
    places = {label: f"{index}-{folder_name(label)}" for index, label in enumerate(contenders, 1)}
    layout = Layout(COMPARISON, list(places.values()))
    folders.require_free(output, layout.names, layout.earlier)
    prepared = _prepared(runs)
    if not is_first_rank():
        return None

    loaded = {name: each.load(for_comparison=True) for name, each in prepared.items()}
    _require_same_samples(loaded)
    have_ids = all("sample_ids" in each.source.labels for each in list(loaded.values())[1:])
    if runs[0].preparation.reading.max_per_identity and not have_ids:
        raise ValueError("Without sample ids, `max_per_identity` would keep other samples of each file. Leave it out.")
    inputs = {name: each.inputs for name, each in loaded.items()}
    comparison = compare_inputs(inputs, settings, baseline=options.baseline, max_drop=options.max_drop)
    reports = {label: loaded[name].for_display(comparison.reports[label]) for label, (name, _) in contenders.items()}
    comparison = replace(comparison, reports=reports)
    inner: dict[str, bytes] = {}
    for label, report in reports.items():
        inner |= files_of_report(report, places[label])
    contents = with_list(COMPARISON.listing, files_of_comparison(comparison, places), inner)
    folders.save(output, contents, layout.earlier, layout.unsure)
    return comparison


def _prepared(runs: list[Run]) -> dict[str, PreparedRun]:
    """Embed each run's data, once it is known that every contender can take its options."""
    prepared = {str(run.name): PreparedRun(run) for run in runs}
    for name, each in prepared.items() if runs[1:] else ():
        try:
            each.check_encoder()
        except ValueError as error:
            raise ValueError(f"The contender {name}: {error}{_advice_on_shared_options(runs)}") from error
    return {name: each.embed() for name, each in prepared.items()}


def _advice_on_shared_options(runs: list[Run]) -> str:
    first, *others = (asdict(run.preparation.model) for run in runs)
    shared = [
        key
        for key, value in first.items()
        if value != getattr(Model, key) and all(each[key] == value for each in others)
    ]
    if not shared:
        return ""
    flag = shared[0].replace("_", "-")
    return f' Every contender gets --{flag}. For one alone, put it in quotes with that one: "ENCODER --{flag} ...".'


def _require_same_samples(loaded: Mapping[str, LoadedRun]) -> None:
    def samples(run: LoadedRun) -> list[Any]:
        if run.inputs.rows is None:
            return sorted(run.source.names)
        return [
            sorted(zip(rows.identities, rows.sample_ids, strict=True)) if rows.sample_ids else rows.identities
            for rows in run.inputs.rows.present().values()
        ]

    (first, expected), *others = ((name, samples(run)) for name, run in loaded.items())
    for name, found in others:
        if found != expected:
            raise ValueError(f"{first} and {name} must hold the same samples, with the same ids or in the same order.")

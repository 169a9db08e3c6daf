"""`cove compare`: runs that differ in their encoder or their file of embeddings, each under several scores."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from cove_lightning.cli import console
from cove_lightning.cli.parser import Comparing
from cove_lightning.cli.runs import PreparedRun, check, folder_name
from cove_lightning.core.launch import is_first_rank
from cove_lightning.evaluation.contenders import by_score, compare_rows, contender_name
from cove_lightning.evaluation.protocol import RowsByRole
from cove_lightning.report.comparison import files_of_comparison
from cove_lightning.report.report import files_of_report
from cove_lightning.storage import folders
from cove_lightning.storage.reports import COMPARISON, Layout, with_list


def run(options: Comparing) -> int:
    """Save the comparison and each of its reports, and show it."""
    runs, scores, output = list(options.planned), options.scores, Path(options.output).expanduser()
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
    settings = by_score(shared.pop(), scores, options.top_k)
    # Every contender gives up the cohort that any of the scores needs.
    runs = [replace(run, cohort=run.cohort or settings[0].cohort) for run in runs]
    for run in runs:
        check(run)
    labels = [contender_name(str(run.name), each.score, len(runs), len(settings)) for run in runs for each in settings]
    places = {label: f"{index}-{folder_name(label)}" for index, label in enumerate(labels, 1)}
    layout = Layout(COMPARISON, list(places.values()))
    folders.require_free(output, layout.names, layout.earlier)
    prepared = {str(run.name): PreparedRun(run) for run in runs}
    if not is_first_rank():
        return 0

    loaded = {name: each.load() for name, each in prepared.items()}
    data = {name: each.data for name, each in loaded.items()}
    _require_same_samples(data)
    others = list(data.values())[1:]
    if runs[0].preparation.reading.max_per_identity and not all(own.embeddings.sample_ids for own in others):
        raise ValueError("Without sample ids, `max_per_identity` would keep other samples of each file. Leave it out.")
    trials = {name: each.trials for name, each in loaded.items() if each.trials}
    comparison = compare_rows(
        data if all(each.is_labelled for each in loaded.values()) else {}, settings, trials=trials
    )
    reports = {
        label: own.finish(comparison.reports[label])
        for name, own in loaded.items()
        for label in (contender_name(name, each.score, len(data), len(settings)) for each in settings)
    }
    comparison = replace(comparison, reports=reports)
    inner: dict[str, bytes] = {}
    for label, report in reports.items():
        inner |= files_of_report(report, places[label])
    contents = with_list(COMPARISON.listing, files_of_comparison(comparison), inner)
    folders.save(output, contents, layout.earlier, layout.unsure)
    console.show(comparison)
    console.say(f"Saved {output / 'comparison.html'}, and each report in a folder beside it.")
    return 0


def _require_same_samples(data: Mapping[str, RowsByRole]) -> None:
    def samples(own: RowsByRole) -> list[Any]:
        return [
            sorted(zip(rows.identities, rows.sample_ids, strict=True)) if rows.sample_ids else rows.identities
            for rows in own.present().values()
        ]

    (first, expected), *others = ((name, samples(own)) for name, own in data.items())
    for name, found in others:
        if found != expected:
            raise ValueError(f"{first} and {name} must hold the same samples, with the same ids or in the same order.")

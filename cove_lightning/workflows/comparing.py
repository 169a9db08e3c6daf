"""Comparing runs that differ in their encoder or their file of embeddings, each under several scores."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cove_lightning.evaluation.contenders import by_score, compare_rows, contender_name
from cove_lightning.evaluation.protocol import RowsByRole
from cove_lightning.report.comparison import Comparison, files_of_comparison
from cove_lightning.report.report import files_of_report
from cove_lightning.storage import folders
from cove_lightning.storage.reports import COMPARISON, Layout, with_list
from cove_lightning.workflows.feedback import SILENT, Feedback, is_first_rank
from cove_lightning.workflows.requests import Run
from cove_lightning.workflows.runs import PreparedRun, check, folder_name


def compare_runs(
    runs: Sequence[Run], scores: Sequence[str], cohort_top_k: int | None, output: Path, feedback: Feedback = SILENT
) -> Comparison | None:
    """Compare named runs and save the outcome, which only the first rank gets."""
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
    settings = by_score(shared.pop(), scores, cohort_top_k)
    # Every contender gives up the cohort that any of the scores needs.
    runs = [replace(run, cohort=run.cohort or settings[0].cohort) for run in runs]
    for run in runs:
        check(run)
    labels = [contender_name(str(run.name), each.score, len(runs), len(settings)) for run in runs for each in settings]
    places = {label: f"{index}-{folder_name(label)}" for index, label in enumerate(labels, 1)}
    layout = Layout(COMPARISON, list(places.values()))
    folders.require_free(output, layout.names, layout.earlier)
    prepared = {str(run.name): PreparedRun.of(run, feedback) for run in runs}
    if not is_first_rank():
        return None

    loaded = {name: each.load() for name, each in prepared.items()}
    data = {name: rows for name, (rows, _) in loaded.items()}
    _require_same_samples(data)
    if runs[0].embedding.reading.max_per_identity and any(
        not own.embeddings.sample_ids for own in [*data.values()][1:]
    ):
        raise ValueError("Without sample ids, `max_per_identity` would keep other samples of each file. Leave it out.")
    trials = {name: found for name, (_, sources) in loaded.items() if (found := prepared[name].trials(sources))}
    labelled = data if all(each.has_identities for each in prepared.values()) else {}
    comparison = compare_rows(labelled, settings, trials=trials)
    reports = {
        label: prepared[name].finish(comparison.reports[label], sources)
        for name, (_, sources) in loaded.items()
        for label in (contender_name(name, each.score, len(data), len(settings)) for each in settings)
    }
    comparison = replace(comparison, reports=reports)
    inner: dict[str, bytes] = {}
    for label, report in reports.items():
        inner |= files_of_report(report, places[label])
    contents = with_list(COMPARISON.listing, files_of_comparison(comparison), inner)
    folders.save(output, contents, layout.earlier, layout.unsure)
    return comparison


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

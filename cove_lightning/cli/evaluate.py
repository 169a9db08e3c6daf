"""`cove evaluate`: one run or several, each saved in a folder of its own, with one table of them all."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from cove_lightning.cli import console
from cove_lightning.cli.parser import Evaluating
from cove_lightning.cli.requests import Run
from cove_lightning.cli.runs import PreparedRun, check, folder_name
from cove_lightning.core.launch import is_first_rank
from cove_lightning.core.rules import Cove, get_rule
from cove_lightning.core.rules.compared import Oracle, Quantile
from cove_lightning.report.render import outline, pages
from cove_lightning.report.render.elements import MISSING, Block, TableBlock, Text, far_text, number
from cove_lightning.report.report import Report, files_of_report
from cove_lightning.storage import folders
from cove_lightning.storage.reports import REPORT, SUMMARY, Layout, listed, with_list

# The figures of the paper's Table 1, by their keys in a run's `published`.
_FIGURES = {
    "far_over_level": ("FAR / level", ".2f"),
    "tar": ("COVE TAR", ".3f"),
    "oracle_tar": ("oracle TAR", ".3f"),
    "quantile_far_over_far": ("quantile FAR / far", ".1f"),
    "share_over_level": ("draws over level", ".0%"),
}


@dataclass(frozen=True)
class SavedReport:
    """One report of a run, and where it is. A run that is the only one has no name."""

    name: str
    run: Run
    report: Report
    folder: Path


def run(options: Evaluating) -> int:
    """Save each run's report at each calibration size in the place of an earlier result, and show them."""
    runs, output = options.planned, Path(options.output).expanduser()
    names = [str(run.name or f"run {index}") for index, run in enumerate(runs, 1)] if runs[1:] else [""]
    if len(set(map(folder_name, names))) < len(names):
        raise ValueError("Two runs would write to one folder. Give each its own name.")
    for run in runs:
        check(run)
        if unknown := [key for key in run.published or () if key not in _FIGURES]:
            raise ValueError(f"A run's published values are among {', '.join(_FIGURES)}; found {unknown[0]}.")
    places = [
        Path(name and folder_name(name), f"m{settings.num_calibration}" if run.sweep[1:] else "").as_posix()
        for name, run in zip(names, runs, strict=True)
        for settings in run.sweep
    ]
    has_summary = len(places) > 1 or any(run.published for run in runs)
    # Several runs also replace one report, and one report replaces several runs.
    layout = Layout(SUMMARY, ["", *places]) if has_summary else Layout(REPORT)

    def earlier(folder: Path) -> list[str]:
        return layout.earlier(folder) + listed(folder, SUMMARY.listing)

    folders.require_free(output, (Layout(SUMMARY, places) if has_summary else layout).names, earlier)
    prepared = [PreparedRun(each) for each in runs]
    if not is_first_rank():
        return 0
    made = (
        (name, each, report)
        for name, each, ready in zip(names, runs, prepared, strict=True)
        for report in ready.load().reports()
    )
    saved: list[SavedReport] = []
    contents: dict[str, bytes] = {}
    for place, (name, run, report) in zip(places, made, strict=True):
        saved.append(SavedReport(name, run, report, output / place))
        contents |= files_of_report(report, place)
    if has_summary:
        summary = {"summary.md": pages.to_markdown(_summary_of(saved)).encode()}
        contents = with_list(SUMMARY.listing, summary, contents)
    folders.save(output, contents, earlier, layout.unsure)
    for done in saved:
        console.show(done.report if options.details else outline.screen_blocks(done.report))
        console.say(f"Saved {done.folder / 'report.html'}, with report.json and the plots.")
    if has_summary:
        console.show(_summary_of(saved))
    return 0


def _summary_of(saved: Sequence[SavedReport]) -> list[Block]:
    """One table of all the reports."""
    header = ["run", "m", "FAR", *(label for label, _ in _FIGURES.values())]
    blocks: list[Block] = [
        Text("All runs", "title"),
        TableBlock(header, [row for each in saved for row in _rows(each)]),
    ]
    if any(each.run.published for each in saved):
        blocks.append(Text("Published values are in brackets.", "note"))
    return blocks


def _rows(saved: SavedReport) -> Iterator[list[str]]:
    report, published = saved.report, saved.run.published or {}
    by_rule = {(row.rule, row.far): row for row in report.results if row.measured_far is not None}
    run = [saved.name or MISSING, f"{report.settings.num_calibration:,}"]
    if not any(get_rule(rule).is_default for rule, _ in by_rule):
        yield [*run, *[MISSING] * (1 + len(_FIGURES))]
    for far in dict.fromkeys(far for _, far in by_rule):
        cove, oracle, quantile = (by_rule.get((rule.name, far)) for rule in (Cove, Oracle, Quantile))
        if cove is None:
            continue
        values = (
            (cove.measured_far or 0) / cove.level if cove.level else None,
            cove.tar,
            oracle.tar if oracle else None,
            (quantile.measured_far or 0) / far if quantile else None,
            cove.share_over_level,
        )
        cells = [
            number(value, form) + (f" ({float(published[key]):{form}})" if key in published else "")
            for value, (key, (_, form)) in zip(values, _FIGURES.items(), strict=True)
        ]
        yield [*run, far_text(far), *cells]

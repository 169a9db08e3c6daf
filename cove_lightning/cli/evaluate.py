"""`cove evaluate`: one run or several, each saved in a folder of its own, with one table of them all."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from cove_lightning.cli import console
from cove_lightning.cli.parser import Evaluating
from cove_lightning.cli.requests import Run
from cove_lightning.cli.runs import PreparedRun, check, folder_name
from cove_lightning.core.launch import is_first_rank
from cove_lightning.core.processes import process_count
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
    """One report of a run, and its folder within the output. A run that is the only one has no name."""

    name: str
    run: Run
    report: Report
    place: str


def run(options: Evaluating) -> int:
    """Save each run's report at each calibration size in the place of an earlier result, and show them.

    Of several runs, one that fails stops no other. The exit code is then that of an error.
    """
    output, runs = Path(options.output).expanduser(), _named_runs(options)
    places = [place for name, run in runs.items() for place in _places(name, run)]
    has_summary = len(places) > 1 or any(run.published for run in runs.values())
    # Several runs also replace one report, and one report replaces several runs.
    layout = Layout(SUMMARY, ["", *places]) if has_summary else Layout(REPORT)
    failures: dict[str, str] = {}

    def earlier(folder: Path) -> list[str]:
        kept = tuple(f"{folder_name(name)}/" for name in failures)
        return [name for name in layout.earlier(folder) + listed(folder, SUMMARY.listing) if not name.startswith(kept)]

    if options.only:
        for place in places:
            folders.require_free(output / place, Layout(REPORT).names, Layout(REPORT).earlier)
    else:
        folders.require_free(output, (Layout(SUMMARY, places) if has_summary else layout).names, earlier)
    saved = _evaluated(runs, failures)
    if not is_first_rank():
        return 0
    if options.only:  # the other runs' reports and their summary stay as they are
        for each in saved:
            each.report.save(output / each.place)
    elif saved:
        contents = {name: file for each in saved for name, file in files_of_report(each.report, each.place).items()}
        if has_summary:
            summary = {"summary.md": pages.to_markdown(_summary_of(saved, failures)).encode()}
            contents = with_list(SUMMARY.listing, summary, contents)
        folders.save(output, contents, earlier, layout.unsure)
    for each in saved:
        console.show(each.report if options.details else outline.screen_blocks(each.report))
        console.say(f"Saved {output / each.place / 'report.html'}, with report.json and the plots.")
    if has_summary and saved:
        console.show(_summary_of(saved, failures))
    if failures:
        raise ValueError(f"Of {len(runs)} runs, these failed: {'; '.join(failures)}. Repeat one with `only`.")
    return 0


def _named_runs(options: Evaluating) -> dict[str, Run]:
    """Return the checked runs that are to be done. A run that is the only one of its config has no name."""
    runs = options.planned
    names = [str(run.name or f"run {index}") for index, run in enumerate(runs, 1)] if runs[1:] else [""]
    if len(set(map(folder_name, names))) < len(names):
        raise ValueError("Two runs would write to one folder. Give each its own name.")
    if unknown := [name for name in options.only or () if name not in names]:
        known = f"The runs are: {'; '.join(names)}." if runs[1:] else "It picks among the `runs` of a config."
        raise ValueError(f"`only` names {unknown[0]!r}, which is no run. {known}")
    chosen = {name: run for name, run in zip(names, runs, strict=True) if name in (options.only or names)}
    for run in chosen.values():
        check(run)
        if unknown := [key for key in run.published or () if key not in _FIGURES]:
            raise ValueError(f"A run's published values are among {', '.join(_FIGURES)}; found {unknown[0]}.")
    return chosen


def _places(name: str, run: Run) -> list[str]:
    """Return the folder of each of a run's reports, within the output."""
    sizes = [f"m{settings.num_calibration}" for settings in run.sweep] if run.sweep[1:] else [""]
    return [Path(name and folder_name(name), size).as_posix() for size in sizes]


def _evaluated(runs: Mapping[str, Run], failures: dict[str, str]) -> list[SavedReport]:
    """Return the reports of the runs that work, and add the others to `failures`. All ranks embed, and one scores."""
    prepared, saved = {}, []
    for name, run in runs.items():
        with _noting_failure(name, failures if len(runs) > 1 else None):
            prepared[name] = PreparedRun(run).embed()
    for name, ready in prepared.items() if is_first_rank() else ():
        with _noting_failure(name, failures if len(runs) > 1 else None):
            reports = zip(ready.load().reports(), _places(name, runs[name]), strict=True)
            saved += [SavedReport(name, runs[name], report, place) for report, place in reports]
    return saved


@contextmanager
def _noting_failure(name: str, failures: dict[str, str] | None) -> Iterator[None]:
    """Tell of a run's error and go on, unless there is no list of `failures`."""
    try:
        yield
    except Exception as error:
        console.RUNNING.raise_if_stopped()
        # A refusal comes on every rank alike. Any other error may have left the other ranks waiting.
        if (
            failures is None
            or os.environ.get("COVE_DEBUG")
            or not (isinstance(error, ValueError) or process_count() < 2)
        ):
            raise
        failures[name] = console.as_flags(str(error) if isinstance(error, ValueError | OSError) else repr(error))
        console.say(f"The run {name} failed: {failures[name]}")


def _summary_of(saved: Sequence[SavedReport], failures: Mapping[str, str]) -> list[Block]:
    """One table of all the reports, and why any run has none."""
    header = ["run", "m", "FAR", *(label for label, _ in _FIGURES.values())]
    blocks: list[Block] = [
        Text("All runs", "title"),
        TableBlock(header, [row for each in saved for row in _rows(each)]),
    ]
    if any(each.run.published for each in saved):
        blocks.append(Text("Published values are in brackets.", "note"))
    return blocks + [Text(f"The run {name} failed: {reason}") for name, reason in failures.items()]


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

"""`cove evaluate`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cove_lightning.cli import console, runs
from cove_lightning.evaluation import api
from cove_lightning.hub import files
from cove_lightning.render import pages
from cove_lightning.render.blocks import MISSING, Block, Table, Text, far_text, number
from cove_lightning.report.report import Report

# The figures of the paper's Table 1, by their keys in a config's `published`.
_FIGURES = {
    "far_over_level": ("FAR / level", ".2f"),
    "tar": ("COVE TAR", ".3f"),
    "oracle_tar": ("oracle TAR", ".3f"),
    "quantile_far_over_far": ("quantile FAR / far", ".1f"),
    "share_over_level": ("draws over level", ".0%"),
}


def run(chosen: Mapping[str, Any]) -> int:
    """Evaluate each run at each calibration size, and write a folder for each."""
    planned = [(each, runs.settings_of(each)) for each in runs.expand(chosen)]
    names = [str(each["name"] or f"run {index}") for index, (each, _) in enumerate(planned, 1)]
    if len(set(map(runs.folder_name, names))) < len(names):
        raise ValueError("Two runs would write to one folder. Give each its own name.")
    if unknown := [key for each, _ in planned for key in each["published"] or () if key not in _FIGURES]:
        raise ValueError(f"A run's published values are among {', '.join(_FIGURES)}; found {unknown[0]}.")
    output = Path(chosen["output"]).expanduser()
    files.require_folder(output)
    prepared = [runs.Run.prepare(each) for each, _ in planned]
    if not console.is_first_rank():
        return 0

    rows: list[list[str]] = []
    for name, each, (_, sizes) in zip(names, prepared, planned, strict=True):
        pools, provenance = each.load()
        for settings in sizes:
            report = each.finish(api.run(pools, settings, console.track_draws), provenance)
            folder = output / (runs.folder_name(name) if len(planned) > 1 else "")
            folder = report.save(folder / (f"m{settings.num_calibration}" if len(sizes) > 1 else ""))
            console.show(report)
            console.say(f"Saved {folder / 'report.html'}, with report.json and the plots.")
            rows += _rows(name if len(planned) > 1 else "", report, each.chosen["published"] or {})
    if len(planned) > 1 or len(planned[0][1]) > 1 or planned[0][0]["published"]:
        blocks: list[Block] = [
            Text("All runs", "title"),
            Table(["run", "m", "FAR", *(label for label, _ in _FIGURES.values())], rows),
        ]
        if any(each["published"] for each, _ in planned):
            blocks.append(Text("Published values are in brackets.", "note"))
        files.write_files(output, {"summary.md": pages.to_markdown(blocks).encode()})
        console.show(blocks)
    return 0


def _rows(name: str, report: Report, published: Mapping[str, float]) -> list[list[str]]:
    by_rule = {(row.rule, row.far): row for row in report.results if row.measured_far is not None}
    rows = []
    for (rule, far), cove in by_rule.items():
        if rule == "cove":
            oracle, quantile = by_rule.get(("oracle", far)), by_rule.get(("quantile", far))
            values = (
                (cove.measured_far or 0) / cove.level,
                cove.tar,
                oracle.tar if oracle else None,
                (quantile.measured_far or 0) / far if quantile else None,
                cove.share_over_level,
            )
            cells = [
                number(value, form) + (f" ({float(published[key]):{form}})" if key in published else "")
                for value, (key, (_, form)) in zip(values, _FIGURES.items(), strict=True)
            ]
            rows.append([name or MISSING, f"{report.settings.num_calibration:,}", far_text(far), *cells])
    return rows

"""What a report says of its groups, whether they share one calibration set or each has its own."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from cove_lightning.core.rules import get_rule
from cove_lightning.report.records import CellResult, Findings, GroupResult
from cove_lightning.report.render.elements import MISSING, Block, TableBlock, Text, far_text, number, rate_text

Row = TypeVar("Row", GroupResult, CellResult)


def _worst(report: Findings) -> str:
    pooled = _by_far(report.groups, lambda row: row.within_far or 0)
    rates = ", ".join(f"{rate_text(rows[0].within_far or 0)} at {far_text(far)}" for far, rows in pooled.items())
    name = max(report.groups, key=lambda row: (row.within_far or 0) / row.far).group
    return (
        f"For impostors within one group the FAR is up to {rates}. The worst group is {name}. To keep the FAR within "
        "each group, at some cost in TAR, set per_group (--per-group)."
    )


def in_brief(report: Findings) -> Iterator[Block]:
    """The worst group, and what to do about it."""
    if report.groups:
        yield Text(f"{_worst(report)} The saved page has each group.")
    if report.cells:
        count = len({row.group for row in report.cells})
        yield Text(f"Each of the {count:,} groups is calibrated by itself. The saved page has their figures.")


def in_full(report: Findings) -> Iterator[Block]:
    """A table of the groups at each FAR."""
    if report.groups:
        yield Text("Groups", "heading")
        yield Text(f"The guarantee is for impostors from the whole population. {_worst(report)}")
    for far, rows in _by_far(report.groups, lambda row: row.within_far or 0).items():
        cells = [
            [
                row.group,
                f"{row.identities:,}",
                number(row.tar, ".3f"),
                rate_text(row.measured_far),
                rate_text(row.within_far),
            ]
            for row in rows
        ]
        header = ["group", "identities", f"TAR at {far_text(far)}", "FAR against anyone", "FAR within the group"]
        summary = f"COVE at {far_text(far)}: within a group the FAR is up to {rate_text(rows[0].within_far)}"
        yield TableBlock(header, cells, summary=summary)
    if report.cells:
        yield Text("Groups", "heading")
        yield Text("Each group is calibrated by itself. One that is too small for a FAR accepts nothing at it.")
    ranked = [row for row in report.cells if get_rule(row.rule).ranks]
    for far, own in _by_far(ranked, lambda row: row.identities).items():
        cells = [[row.group, row.rule, f"{row.identities:,}", *_cell_figures(row)] for row in own]
        header = ["group", "rule", "identities", "calibrating", "TAR", "level", "FAR within the group"]
        yield TableBlock(header, cells, labels=2, summary=f"Each group at {far_text(far)}")


def _by_far(rows: list[Row], highest_first: Callable[[Row], float]) -> dict[float, list[Row]]:
    ordered = sorted(rows, key=highest_first, reverse=True)
    return {far: [row for row in ordered if row.far == far] for far in dict.fromkeys(row.far for row in rows)}


def _cell_figures(row: CellResult) -> list[str]:
    size = f"{row.num_calibration:,}" + ("" if row.budget else f", needs {row.identities_needed:,}")
    if not row.reachable:
        return [size, *[MISSING] * 3]
    return [size, number(row.tar, ".3f"), rate_text(row.level), rate_text(row.measured_far)]

"""What a report says of a search."""

from collections.abc import Iterator

from cove_lightning.core.rules.best_score import SEARCH_RULES
from cove_lightning.report.records import Code, Findings, SearchResult
from cove_lightning.report.render import headline
from cove_lightning.report.render.elements import (
    MISSING,
    Block,
    Picture,
    TableBlock,
    Text,
    far_text,
    number,
    odds_text,
    rate_text,
)

PICTURE = Picture("search.png", "The share of enrolled probes that are identified correctly, at each guaranteed FPIR.")


def search_blocks(report: Findings, *, brief: bool) -> Iterator[Block]:
    """The DIR at each FPIR and what is promised of it, or nothing if no search was asked for."""
    if not (rows := report.searches):
        return
    yield Text("Searching a gallery", "heading")
    if found := [row for row in rows if row.dir is not None]:
        best = max(found, key=lambda row: row.fpir)
        yield Text(
            f"With {best.gallery_size:,} identities enrolled, {headline.share_text(best.dir)} of their probes are "
            f"identified correctly (the DIR), and {headline.share_text(best.wrong_match)} get a wrong identity. The "
            f"share of strangers that get a match (the FPIR) is {_promise(report, best)}."
        )
    header = ["FPIR", "promise", "DIR", "wrong identity", "level", "measured FPIR"]
    yield TableBlock(header, [[far_text(row.fpir), *_figures(row)] for row in rows], labels=2)
    if rule := SEARCH_RULES.get(rows[0].calibrated_on):
        yield Text(
            f"Each gallery calibrates on about {rows[0].num_calibration:,} {rule.calibrates_on}. It assumes this: "
            f"{rule.assumption} An enrolled probe's match to the wrong identity is measured, not promised. The "
            "level is the most that the FPIR is on average. The ± is the standard error from choosing galleries among "
            "these identities, and the DIR of new identities can differ by more.",
            "note",
        )
    if report.search_curve and not brief:
        yield PICTURE


def _promise(report: Findings, row: SearchResult) -> str:
    rate = odds_text(row.fpir)
    measured = headline.measured_text(row.measured_fpir or 0)
    if not headline.is_promised(report) or Code.OVER_FPIR in report.warning_codes:
        return f"meant to be at most {rate}, but is not promised here: it measured {measured}"
    if ran_over(report, row):
        return (
            f"promised to be at most {rate} for strangers like those in calibration, but exceeded that, at {measured}"
        )
    return f"at most {rate}, guaranteed {headline.sense(report)}{headline.only_if(report)}"


def ran_over(report: Findings, row: SearchResult) -> bool:
    """Return whether a split with separate strangers measured a higher FPIR than was asked for."""
    return report.settings.split != "random" and (row.measured_fpir or 0) > row.fpir


def _figures(row: SearchResult) -> list[str]:
    if not row.reachable:
        return [f"needs {row.identities_needed:,} calibration identities", *[MISSING] * 4]
    error = "" if row.dir_error is None else f"±{row.dir_error:.4f}"
    rates = map(rate_text, (row.wrong_match, row.level, row.measured_fpir))
    return [row.promise, number(row.dir, ".4f") + error, *rates]

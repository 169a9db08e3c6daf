"""The outcome of `compare`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field
from pathlib import Path

from cove_lightning.report.render import headline, metric_section, mistakes, pages, terminal
from cove_lightning.report.render.elements import Block, Picture, TableBlock, Text, far_text, odds_text
from cove_lightning.report.render.mistakes import DET
from cove_lightning.report.report import Report
from cove_lightning.storage import files, folders
from cove_lightning.storage.reports import COMPARISON, COMPARISON_PLOT, Layout, with_list

FEW_IDENTITIES = 100
_TAR_CAPTION = (
    "Each TAR with its own 95% interval for new identities. All were tried on the same identities, so a gap can be "
    "clear even where these overlap: the table says which are."
)


@dataclass(frozen=True)
class Difference:
    """How much higher one TAR is than another, and the interval's ends. With one draw there is no interval."""

    far: float
    better: str
    worse: str
    difference: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class SearchDifference:
    """How much higher one DIR is than another at an FPIR, and the interval's ends. With one draw there is none."""

    fpir: float
    better: str
    worse: str
    difference: float
    low: float | None
    high: float | None


@dataclass(frozen=True, kw_only=True, repr=False)
class Comparison(terminal.Printable):
    """Reports on the same draws, by name, and every pair's difference at each FAR.

    Attributes:
        coverage: The share of data sets on which each interval, taken alone, is meant to hold the true difference.
    """

    format_version: int = 1
    coverage: float
    differences: list[Difference]
    search_differences: list[SearchDifference] = field(default_factory=list)
    reports: dict[str, Report]

    def ranking(self, far: float) -> list[str]:
        """The contenders' names, from the highest TAR at a FAR down. It raises `ValueError` for a FAR not compared."""
        return sorted(self.reports, key=lambda name: -(self.reports[name].result(far).tar or 0))

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write comparison.json, which holds every report, comparison.md, .html, .csv and a plot; return the folder."""
        layout = Layout(COMPARISON)
        return folders.save(
            folder, with_list(COMPARISON.listing, files_of_comparison(self)), layout.earlier, layout.unsure
        )

    def _blocks(self, pictures: Sequence[Picture] = ()) -> list[Block]:
        reports = self.reports.items()
        tars = {each.far: {name: own.result(each.far).tar for name, own in reports} for each in self.differences}
        dirs = {
            each.fpir: {name: own.search(each.fpir).dir for name, own in reports} for each in self.search_differences
        }
        tables: list[Block] = [self._table("FAR", "TAR", tars, self.differences)] if tars else []
        if dirs:
            tables.append(self._table("FPIR", "DIR", dirs, self.search_differences))
        first = next(iter(self.reports.values()))
        method = (
            "The TAR is the share of true matches that COVE accepts, and the FAR that of impostor pairs. All share the "
            f"same {first.settings.draws:,} draws, each a calibration set of {first.settings.num_calibration:,} "
            "identities. Each interval counts the draws and the sampling of identities, and is not widened for the "
            "other comparisons. "
            "A gap is clear if its interval leaves out zero. "
            "Identities that choose an encoder must not calibrate its verifier."
        )
        if first.counts.trial_identities < FEW_IDENTITIES:
            method += f" With fewer than {FEW_IDENTITIES} identities the intervals are rough, and may be too narrow."
        notes = dict.fromkeys(note for report in self.reports.values() for note in report.notes)
        return [
            Text("COVE comparison" + (f" on {first.data['name']}" if first.data else ""), "title"),
            Text(self._lead(first), "lead"),
            *(
                Text(f"For {name}: {text}", "warning")
                for name, report in self.reports.items()
                for text in report.warnings
            ),
            *(Text(text, "warning") for text in first.data_warnings),
            *tables,
            *([Text(method, "note")] if tables else []),
            *pictures,
            *metric_section.metric_blocks(self.reports),
            *(Text(note, "note") for note in notes),
        ]

    def _lead(self, first: Report) -> str:
        row = headline.leading_row(first)
        gaps = [each for each in self.differences if row and each.far == row.far]
        if not gaps:
            return "No false-accept rate can be promised on this data, so no guaranteed TAR is compared."
        far = gaps[0].far
        best, second, *_ = self.ranking(far)
        gap = next(each for each in gaps if {each.better, each.worse} == {best, second})
        high, low = (headline.share_text(self.reports[name].result(far).tar) for name in (best, second))
        verdict = "is clear" if gap.low is not None and gap.low > 0 else "may be chance"
        ending = f"That gap {verdict}." if gap.difference else "They are tied."
        asked = f"Asked for a false-accept rate of {odds_text(far)}"
        return f"{asked}, COVE accepts {high} of true matches with {best}, and {low} with {second}. {ending}"

    def _table(
        self,
        asked: str,
        figure: str,
        rates: Mapping[float, Mapping[str, float | None]],
        differences: Sequence[Difference | SearchDifference],
    ) -> TableBlock:
        """The contenders at each FAR or FPIR, from the best down."""
        gaps = {astuple(each)[:3]: each for each in differences}  # by the rate, the better and the worse
        rows = []
        for at, own in rates.items():
            best, *_ = ranking = sorted(own, key=lambda name: -(own[name] or 0))
            for name in ranking:
                behind = ("best", "", "") if name == best else _gap(gaps[at, best, name])
                rows.append([far_text(at), name, f"{own[name]:.4f}", *behind])
        return TableBlock(
            [asked, "name", figure, "behind by", f"{self.coverage:.0%} interval", "clear"], rows, labels=2
        )


def _gap(each: Difference | SearchDifference) -> tuple[str, str, str]:
    if each.low is None:
        return f"{each.difference:.4f}", "needs two draws", ""
    return f"{each.difference:.4f}", f"{each.low:z.4f} to {each.high:z.4f}", "yes" if each.low > 0 else "no"


def files_of_comparison(comparison: Comparison) -> dict[str, bytes]:
    """A comparison's own files by name, without the list of them."""
    from cove_lightning.report.render import plots

    reports = comparison.reports
    key = "; ".join(f"{index}. {name}" for index, name in enumerate(reports, 1))
    shown = []
    if comparison.differences or all(DET in mistakes.pictures_of(report) for report in reports.values()):
        shown = [Picture(COMPARISON_PLOT, f"{_TAR_CAPTION if comparison.differences else DET.caption} Shown: {key}.")]
    blocks = comparison._blocks(shown)
    pictures = {each.file: plots.contenders(reports) for each in shown}
    rows = [list(vars(difference).values()) for difference in comparison.differences]
    return pictures | {
        "comparison.md": pages.to_markdown(blocks).encode(),
        "comparison.html": pages.to_html(blocks, pictures).encode(),
        "comparison.csv": pages.to_csv(list(Difference.__annotations__), rows),
        "comparison.json": files.to_json(comparison),
    }

"""A report's plots. They use no pyplot state, so they are safe inside a training loop."""

import io
from collections.abc import Callable, Mapping
from itertools import cycle
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from cove_lightning.core.budgets import Guarantee, Shape, least_passing
from cove_lightning.core.rules import RULES, Cove, get_rule
from cove_lightning.report.figures import cove_rows
from cove_lightning.report.records import Findings, Result
from cove_lightning.report.render import headline, mistakes, score_plots
from cove_lightning.report.render.elements import far_text
from cove_lightning.report.render.metric_section import CMC
from cove_lightning.report.render.outline import PICTURES, pictures_of

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = (
    "#0072B2",
    "#000000",
    "#009E73",
    "#56B4E9",
    "#8C6D31",
    "#D55E00",
    "#CC79A7",
    "#E69F00",
    "#777777",
    "#5D3A9B",
)
_LOOKS = dict(zip(RULES, zip(cycle(_COLOURS), cycle("o_s^vxD+*P")), strict=False))
_APART = tuple(_COLOURS[index] for index in (0, 5, 2, 6, 7, 1, 3, 9))
# Fewer inches make larger letters, which stay legible on a phone.
WIDE, SINGLE = (16, 5), (5, 3.1)
DOTS_PER_INCH = 200


def _rules(report: Findings) -> dict[str, tuple[list[Result], dict[str, Any]]]:
    rules = {}
    for rule in dict.fromkeys(row.rule for row in report.results):
        rows = [row for row in report.results if row.rule == rule and row.tar is not None]
        if rows:
            colour, marker = _LOOKS.get(rule, ("#777777", "."))
            style = {
                "color": colour,
                "marker": marker,
                "linestyle": "-" if get_rule(rule).valid else "--",
                "linewidth": 2.5 if get_rule(rule).ranks else 1.2,
                "label": f"{rule} ({rows[0].promise})",
            }
            rules[rule] = sorted(rows, key=lambda row: row.far), style
    return rules


def _far_axis(axes: Axes, fars: list[float], least: float) -> None:
    axes.set_xscale("log")
    axes.set_xlim(least / 2, min(1, max(fars) * 2))
    axes.set_xticks(fars, [far_text(far) for far in fars], rotation=45 if len(fars) > 7 else 0)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel("FAR asked for")


def _finish(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left")
    score_plots.lighten(axes)
    score_plots.legend_below(axes)


def draw_tar(axes: Axes, report: Findings) -> None:
    """TAR against FAR for each rule, with the unreachable range shaded."""
    for rows, style in _rules(report).values():
        axes.plot([row.far for row in rows], np.array([row.tar for row in rows]), clip_on=False, **style)
    settings = report.settings
    fars = sorted({row.far for row in report.results})
    size = max((row.num_calibration for row in report.cells), default=settings.num_calibration)

    def out_of_reach(step: int) -> bool:
        promised = Guarantee(10 ** (-step / 50), settings.confidence, settings.probe_in_calibration)
        return not Cove(promised).reaches(Shape.balanced(size, settings.two_sided))

    limit = min([10 ** (-(least_passing(out_of_reach) - 1) / 50), *(row.far for row in cove_rows(report.results))])
    _far_axis(axes, fars, min(limit, fars[0]))
    axes.axvspan(axes.get_xlim()[0], limit, color="0.88", label=f"unreachable at m = {size:,}")
    axes.set_ylim(0, min(1.0, axes.get_ylim()[1] * 1.05) if axes.get_ylim()[1] > 0 else 1)
    axes.set_ylabel("TAR")
    _finish(axes, "True matches accepted")


def draw_far(axes: Axes, report: Findings) -> None:
    """Measured FAR over the level for each rule."""
    rules = _rules(report)
    for index, (rows, style) in enumerate(rules.values()):
        rows = [row for row in rows if row.measured_far is not None and row.level]
        nudge = 1.9 ** ((index + 0.5) / len(rules) - 0.5)
        ratios = [(row.measured_far or 0) / row.level for row in rows]
        errors = [2 * (row.measured_far_error or 0) / row.level for row in rows]
        style["linestyle"] = "none"
        axes.errorbar([row.far * nudge for row in rows], ratios, errors, **style)
    axes.axhline(1, color="0.4", linewidth=1, label="the level")
    if rows := [row for row in cove_rows(report.results) if row.level]:
        fars = [row.far for row in rows]
        asked = [row.far / row.level for row in rows]
        axes.hlines(asked, np.divide(fars, 1.4), np.multiply(fars, 1.4), "#B00020", ":", label="the FAR asked for")
        _far_axis(axes, fars, min(fars))
    axes.set_ylim(0, max(1.3, axes.get_ylim()[1]))
    axes.set_ylabel("measured FAR / level")
    _finish(axes, "Impostor pairs accepted")


def draw_spread(axes: Axes, report: Findings) -> None:
    """COVE's FAR and TAR in each draw."""
    for row in (row for row in cove_rows(report.results) if row.level):
        fars, tars = (np.array(each, dtype=float) for each in (row.measured_far_by_draw, row.tar_by_draw))
        axes.scatter(fars / row.level, tars, s=12, alpha=0.55, linewidths=0, label=f"FAR {far_text(row.far)}")
    axes.axvline(1, color="0.4", linewidth=1, label="the level")
    axes.set_xlim(left=0)
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda ratio, _: f"{ratio:g}"))
    axes.set(xlabel="one calibration set's FAR / level", ylabel="its TAR")
    _finish(axes, "Single calibration sets")


def draw_search(axes: Axes, report: Findings) -> None:
    """DIR against FPIR, with the FPIRs that were asked for marked."""
    fpirs, dirs = map(list, zip(*report.search_curve, strict=True))
    axes.plot(fpirs, dirs, color=_COLOURS[0], marker=".")
    asked = [row for row in report.searches if row.dir is not None]
    axes.scatter([row.fpir for row in asked], np.array([row.dir for row in asked]), 70, _COLOURS[0], label="asked for")
    _far_axis(axes, fpirs, min(fpirs))
    axes.set_ylim(bottom=0)
    axes.set(xlabel="FPIR: strangers that may get a match", ylabel="DIR")
    _finish(axes, "Enrolled probes identified correctly")


def draw_cmc(axes: Axes, report: Findings) -> None:
    """The cumulative match characteristic."""
    axes.plot(*zip(*report.cmc, strict=True), color=_COLOURS[0], marker=".", clip_on=False)
    ticks = [rank for rank, _ in report.cmc if rank in (1, 2, 5, 10, 20, 50, 100)]
    axes.set(xscale="log", xlabel="k", ylabel="Rank-k", ylim=(0, 1))
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.xaxis.set_minor_locator(NullLocator())
    _finish(axes, "Queries with a true match among their first k")


_PLOTS: dict[str, Callable[[Axes, Findings], None]] = {
    "tar.png": draw_tar,
    "far.png": draw_far,
    "spread.png": draw_spread,
    "search.png": draw_search,
    CMC.file: draw_cmc,
    mistakes.SCORES.file: score_plots.draw_scores,
    mistakes.DET.file: score_plots.draw_det,
}


def overview(report: Findings, figure: Figure | None = None) -> Figure:
    """COVE's plots side by side or, where it has no TAR, those of the scores under the reason."""
    figure = figure or Figure(WIDE, layout="constrained")
    shown = PICTURES if cove_rows(report.results) else mistakes.pictures_of(report)
    if not cove_rows(report.results):
        figure.suptitle(fill(headline.lead(report).text, 160))
    for index, picture in enumerate(shown, 1):
        _PLOTS[picture.file](figure.add_subplot(1, len(shown), index), report)
    return figure


def pictures(report: Findings) -> dict[str, bytes]:
    """Each plot that the page shows as a PNG, by file name."""
    files = {}
    for picture in pictures_of(report):
        figure = Figure(SINGLE, layout="constrained")
        _PLOTS[picture.file](figure.subplots(), report)
        files[picture.file] = _png(figure)
    return files


def contenders(reports: Mapping[str, Findings]) -> bytes:
    """Each report's TAR with its interval or, where no FAR is in reach, its DET curve."""
    figure = Figure(SINGLE, layout="constrained")
    axes = figure.subplots()
    fars = sorted({row.far for report in reports.values() for row in cove_rows(report.results)})
    for index, ((name, report), colour, marker) in enumerate(zip(reports.items(), cycle(_APART), cycle("os^vDP*"))):
        # The font lacks many scripts, so the caption gives every name by its number.
        label = f"{index + 1}. {name:.36}" if name.isascii() and name.isprintable() else f"{index + 1}."
        if not fars:
            score_plots.det_line(axes, report.separation, color=colour, label=label)
            continue
        points = [(row.far, row.tar, row.tar_low, row.tar_high) for row in cove_rows(report.results)]
        at, tars, lows, highs = np.array(points, dtype=float).reshape(-1, 4).T
        nudged = at * 1.4 ** ((index + 0.5) / len(reports) - 0.5)
        axes.plot(nudged, tars, color=colour, marker=marker, markersize=4, linewidth=1, label=label, clip_on=False)
        axes.vlines(nudged, lows, highs, colour, linewidth=3, alpha=0.4)
    if not fars:
        score_plots.det_axes(axes)
        return _png(figure)
    _far_axis(axes, fars, min(fars))
    axes.set(ylabel="true matches accepted (TAR)", ylim=(0, min(1, axes.get_ylim()[1])))
    score_plots.lighten(axes)
    score_plots.legend_below(axes)
    return _png(figure)


def review(places: np.ndarray, right: np.ndarray, listed: np.ndarray, shaded: int, title: str, count: int) -> bytes:
    """The answers of a matching at their places among `count` proposals, the first few of which are `shaded`.

    Args:
        right, listed: For each answer, whether it said "same", and whether its pair is in the list.
    """
    figure = Figure((5.6, 2.3), layout="constrained")
    axes = figure.subplots()
    if shaded:
        axes.axvspan(0.5, shaded + 0.5, color="0.9")
    rows = [("different or unsure", ~right, "x", score_plots.IMPOSTOR)]
    if (right & ~listed).any():
        rows.append(("same, not listed", right & ~listed, "|", "0.4"))
    rows.append(("same, listed", listed, "|", score_plots.GENUINE))
    for height, (_, chosen, marker, colour) in enumerate(rows):
        axes.plot(places[chosen] + 1, np.full(chosen.sum(), height), marker, color=colour, markersize=9)
    axes.set_yticks(range(len(rows)), [f"{name}: {chosen.sum():,}" for name, chosen, _, _ in rows])
    axes.set(xlim=(-0.01 * count, 1.01 * count + 1), ylim=(-0.6, len(rows) - 0.4), xlabel="proposals, best first")
    figure.suptitle(title)
    axes.spines[["top", "right"]].set_visible(False)
    return _png(figure)


def _png(figure: Figure) -> bytes:
    """Return a figure of one plot as a PNG. Its legend hangs below, so the picture grows with the legend's length."""
    if legend := figure.axes[0].get_legend():
        legend.set_in_layout(False)
    stream = io.BytesIO()
    shown = [*figure.get_default_bbox_extra_artists(), *([legend] if legend else [])]
    figure.savefig(stream, format="png", dpi=DOTS_PER_INCH, bbox_inches="tight", bbox_extra_artists=shown)
    return stream.getvalue()

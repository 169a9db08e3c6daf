"""The histograms of the scores, and the DET curve."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri

from cove_lightning.report.figures import leading_row, promised_rows
from cove_lightning.report.records import Findings, Separation
from cove_lightning.report.render.elements import far_text

GENUINE, IMPOSTOR = "#0072B2", "#D55E00"
LONGEST_IN_TWO_COLUMNS = 28
_FAR_TICKS = (0.5, 0.1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
_MISS_TICKS = (1e-5, 1e-4, 1e-3, 0.01, 0.05, 0.2, 0.5, 0.8, 0.95, 0.99, 0.999, 0.9999, 0.99999)


def draw_scores(axes: Axes, report: Findings) -> None:
    """Both histograms, with the threshold of the FAR that the report leads with."""
    found = report.separation
    assert found is not None
    row = leading_row(report.results)
    low, high = found.span
    edges = np.linspace(low - 0.01 * (low == high), high, len(found.genuine) + 1)
    axes.stairs(found.impostors, edges, fill=True, alpha=0.55, color=IMPOSTOR, label="impostor pairs")
    axes.stairs(found.genuine, edges, fill=True, alpha=0.55, color=GENUINE, label="true matches")
    if row and row.far in found.fars:
        threshold = found.thresholds[found.fars.index(row.far)]
        axes.axvline(threshold, color="black", linestyle="--", label=f"threshold for FAR {far_text(row.far)}")
    axes.locator_params(axis="y", steps=[1, 2, 5, 10])
    axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    axes.set(xlabel=f"{report.settings.score} score", ylabel="share of each kind")
    axes.set_ylim(0, 1.05 * max(*found.genuine, *found.impostors))
    axes.spines[["top", "right"]].set_visible(False)
    legend_below(axes)


def draw_det(axes: Axes, report: Findings) -> None:
    """The miss rate against the FAR, with COVE's own figures."""
    det_line(axes, report.separation, color="black", label="one threshold, on this data")
    rows = [row for row in promised_rows(report.results) if row.tar and row.tar < 1]
    for rule, marker in zip(dict.fromkeys(row.rule for row in rows), "os", strict=False):
        fars, tars = zip(*((row.far, row.tar) for row in rows if row.rule == rule), strict=True)
        axes.plot(ndtri(fars), -ndtri(tars), marker, color=GENUINE, label=f"{rule}, at the FAR asked for")
    det_axes(axes)


def det_line(axes: Axes, separation: Separation | None, **style: Any) -> None:
    """One curve on normal-deviate scales, which have no place for a rate of 0 or 1."""
    assert separation is not None
    fars, tars = np.array(separation.fars), np.array(separation.tars)
    shown = (tars > 0) & (tars < 1)
    axes.plot(ndtri(fars[shown]), -ndtri(tars[shown]), marker=".", markersize=4, **style)


def _spaced(rates: tuple[float, ...], gap: float) -> list[float]:
    """Return those of the ordered rates that lie at least `gap` apart on the normal-deviate scale."""
    kept = [rates[0]]
    for rate in rates[1:]:
        if abs(ndtri(rate) - ndtri(kept[-1])) >= gap:
            kept.append(rate)
    return kept


def det_axes(axes: Axes) -> None:
    """The ticks and labels of those scales, once the curves are drawn."""
    across, up = ((low - 0.3, high + 0.3) for low, high in (axes.get_xlim(), axes.get_ylim()))
    fars = _spaced(_FAR_TICKS, (across[1] - across[0]) / 9)
    misses = _spaced(_MISS_TICKS, (up[1] - up[0]) / 13)
    axes.set_xticks(ndtri(fars), list(map(far_text, fars)))
    axes.set_yticks(ndtri(misses), [f"{100 * miss:g}%" for miss in misses])
    axes.set(xlim=across, ylim=up, xlabel="false-accept rate (FAR)", ylabel="true matches missed")
    lighten(axes)
    legend_below(axes)


def legend_below(axes: Axes) -> None:
    """Put the legend under the axis's label, where it hides no data and leaves a phone the plot's whole width."""
    if labels := axes.get_legend_handles_labels()[1]:
        columns = 1 if max(map(len, labels)) > LONGEST_IN_TWO_COLUMNS else 2
        place: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.45, 0), "borderaxespad": 3.8}
        for text in axes.legend(frameon=False, ncols=columns, columnspacing=1, **place).get_texts():
            text.set_parse_math(False)


def lighten(axes: Axes) -> None:
    """Give the axes a faint grid and an open frame."""
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)

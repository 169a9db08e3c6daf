"""Tells the files of a saved report or comparison from a user's own files of the same names."""

import struct
from base64 import b64encode
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from cove_lightning.storage.folders import content_of, has_keys, is_our_page

PLOTS = ("tar.png", "far.png", "spread.png", "search.png", "report-scores.png", "report-det.png")
REPORT_FILES = (*PLOTS, "report.md", "report.html", "report.json")
COMPARISON_PLOT = "comparison-plot.png"
COMPARISON_FILES = (COMPARISON_PLOT, "comparison.md", "comparison.html", "comparison.csv", "comparison.json")
_STYLE = b".cove .lead {"
_PLOT_SIZE = struct.pack(">II", 1050, 532)


def report_files(folder: Path, inside: Iterable[str] = ("",)) -> list[str]:
    """The files of the report in a folder, or of those in the sub-folders `inside` it."""
    return [Path(each, name).as_posix() for each in inside for name in _report_files(folder / each)]


def _report_files(folder: Path) -> list[str]:
    page, has_json = content_of(folder / "report.html"), has_keys(folder / "report.json", "settings", "num_calibration")
    has_page = _STYLE in page

    def is_plot(content: bytes) -> bool:
        # The page holds a copy of each plot, except 0.1.0's with no FAR in reach. Then only a plot's size tells.
        if content[16:24] == _PLOT_SIZE and b64encode(content[:24]) not in page:
            return has_json or has_page
        return has_page and bool(content) and b64encode(content) in page

    found = {
        "report.json": has_json,
        "report.html": has_page,
        "report.md": (has_json or has_page) and is_our_page(folder / "report.md", "# COVE report"),
        **{name: is_plot(content_of(folder / name)) for name in PLOTS},
    }
    return [name for name, ours in found.items() if ours]


class _Compared(msgspec.Struct):
    reports: dict[str, object]


def comparison_files(folder: Path) -> list[str]:
    """The files of the comparison in a folder, with the sub-folders that hold its reports."""
    header = b"far,better,worse,difference,low,high"
    found = {
        "comparison.json": has_keys(folder / "comparison.json", "coverage", "differences"),
        "comparison.html": _STYLE in content_of(folder / "comparison.html"),
        "comparison.csv": content_of(folder / "comparison.csv").splitlines()[:1] == [b"\xef\xbb\xbf" + header],
    }
    found["comparison.md"] = any(found.values()) and is_our_page(folder / "comparison.md", "# COVE comparison")
    plot = content_of(folder / COMPARISON_PLOT)
    found[COMPARISON_PLOT] = bool(plot) and b64encode(plot) in content_of(folder / "comparison.html")
    inside = []
    with suppress(msgspec.DecodeError):
        compared = msgspec.json.decode(content_of(folder / "comparison.json"), type=_Compared)
        for index, report in enumerate(compared.reports.values(), 1):
            for path in folder.glob(f"{index}-*/report.json"):
                with suppress(msgspec.DecodeError):
                    if msgspec.json.decode(content_of(path)) == report:
                        inside.append(path.parent.name)
    return [name for name, ours in found.items() if ours] + report_files(folder, inside)

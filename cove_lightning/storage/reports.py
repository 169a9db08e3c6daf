"""Which files of a folder belong to a saved report, a comparison or the summary of several runs.

Each is saved with a list of its files. Releases wrote none: where their JSON file has no list beside it, the files that
have the result's names are taken for it, and are named as unsure so that a copy is kept.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cove_lightning.storage import folders

PLOTS = ("tar.png", "far.png", "spread.png", "search.png", "report-scores.png", "report-det.png")
COMPARISON_PLOT = "comparison-plot.png"


@dataclass(frozen=True)
class Kind:
    """One kind of result.

    Attributes:
        names: Every file that it may have.
        markers: Glob patterns for the JSON files that show such a result in a folder without a list.
        keys: What those files hold.
    """

    listing: str
    names: tuple[str, ...]
    markers: tuple[str, ...]
    keys: tuple[str, ...] = ("settings", "num_calibration")

    def is_unlisted_in(self, folder: Path) -> bool:
        """Whether a folder holds such a result without its list."""
        markers = (path for pattern in self.markers for path in folder.glob(pattern))
        return not folders.listed(folder, self.listing) and any(
            folders.has_keys(path, *self.keys) and not folders.listed(path.parent, f".{path.stem}.files")
            for path in markers
        )


REPORT = Kind(".report.files", (*PLOTS, "report.md", "report.html", "report.json"), ("report.json",))
COMPARISON = Kind(
    ".comparison.files",
    (COMPARISON_PLOT, "comparison.md", "comparison.html", "comparison.csv", "comparison.json"),
    ("comparison.json",),
    ("coverage", "differences"),
)
SUMMARY = Kind(".summary.files", ("summary.md",), ("report.json", "*/report.json", "*/*/report.json"))


@dataclass(frozen=True)
class Layout:
    """The results that one save writes: a `kind` in the folder itself, and a report in each sub-folder of `places`."""

    kind: Kind
    places: Sequence[str] = ()

    @property
    def names(self) -> list[str]:
        """Every file that the save may write."""
        return [Path(place, name).as_posix() for place, kind in self._parts for name in (*kind.names, kind.listing)]

    def earlier(self, folder: Path) -> list[str]:
        """The files in a folder that the save replaces."""
        listed = [
            Path(place, name).as_posix()
            for place, kind in self._parts
            for name in folders.listed(folder / place, kind.listing)
        ]
        return listed + self.unsure(folder)

    def unsure(self, folder: Path) -> list[str]:
        """Those of the earlier files that have no list to show whether the user changed them."""
        return [
            Path(place, name).as_posix()
            for place, kind in self._parts
            if kind.is_unlisted_in(folder / place)
            for name in (*kind.names, kind.listing)
        ]

    @property
    def _parts(self) -> list[tuple[str, Kind]]:
        return [("", self.kind), *((place, REPORT) for place in self.places)]

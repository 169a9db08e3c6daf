"""Which files of a folder belong to a saved report, a comparison or the summary of several runs.

Each is saved with a list of its files. Releases wrote none: where their JSON file has no list beside it, the files that
have the result's names are taken for it, and are named as unsure so that a copy is kept.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import msgspec

from cove_lightning.storage import files, folders, switch

PLOTS = ("tar.png", "far.png", "spread.png", "search.png", "report-scores.png", "report-det.png", "report-cmc.png")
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
        return not listed(folder, self.listing) and any(
            folders.has_keys(path, *self.keys) and not listed(path.parent, f".{path.stem}.files") for path in markers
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
        return self._files(lambda place, kind: (*kind.names, kind.listing))

    def earlier(self, folder: Path) -> list[str]:
        """The files in a folder that the save replaces."""
        return self._files(lambda place, kind: listed(folder / place, kind.listing)) + self.unsure(folder)

    def unsure(self, folder: Path) -> list[str]:
        """The earlier files in a folder that have no list to show whether the user changed them."""
        return self._files(
            lambda place, kind: (*kind.names, kind.listing) if kind.is_unlisted_in(folder / place) else ()
        )

    def _files(self, names_in: Callable[[str, Kind], Sequence[str]]) -> list[str]:
        parts = [("", self.kind), *((place, REPORT) for place in self.places)]
        return [Path(place, name).as_posix() for place, kind in parts for name in names_in(place, kind)]


def with_list(listing: str, own: Mapping[str, bytes], inner: Mapping[str, bytes] | None = None) -> dict[str, bytes]:
    """A result's `own` files, those of the `inner` results that it holds, and last a list with their hashes.

    An inner result is named by its list alone. Once it has been saved by itself, no part of it belongs to this one.
    """
    inner = inner or {}
    named = {**own, **{name: content for name, content in inner.items() if switch.is_listing(name)}}
    return {**inner, **own, listing: files.to_json({name: _digest(content) for name, content in named.items()})}


def listed(folder: Path, listing: str) -> list[str]:
    """A list that `with_list` made, and those of its files that are unchanged. Nothing if it is missing or damaged."""
    try:
        digests = msgspec.json.decode(folders.content_of(folder / listing), type=dict[str, str])
    except (msgspec.DecodeError, UnicodeDecodeError):
        return []
    names = [listing]
    for name in folders.names_inside(folder, digests):
        if _digest(folders.content_of(folder / name)) == digests[name]:
            path = Path(name)
            found = listed(folder / path.parent, path.name) if switch.is_listing(name) else [path.name]
            names += [(path.parent / each).as_posix() for each in found]
    return names


def _digest(content: bytes) -> str:
    return sha256(b" ".join(content.split())).hexdigest()[:16]  # git may change the ends of lines


def require_replaceable(path: Path) -> None:
    """Refuse a file that COVE did not write, or that was changed since."""
    place = path.resolve()
    if _is_plain_file(path) and place.stat().st_size and place.name not in listed(place.parent, _listing(place)):
        raise FileExistsError(
            f"{path} is a file that COVE did not write, or that was changed since, and saving would replace it. Move "
            "or rename it, or choose another `output`."
        )


def write_table(path: Path, content: bytes) -> None:
    """Write the file and, beside a plain one, the hidden hash by which a later run knows it."""
    require_replaceable(path)
    if path.exists() and not _is_plain_file(path):
        files.write_file(path, content)
    else:
        place = path.resolve()
        files.write_files(place.parent, with_list(_listing(place), {place.name: content}))


def _is_plain_file(path: Path) -> bool:
    """A name such as /dev/stdout may lead to a file too, which the shell has opened for us."""
    if path.absolute().parent.resolve().match("/proc/*/fd") or path.absolute().parent == Path("/dev/fd"):
        return False
    return path.is_file() and (not path.is_symlink() or _is_plain_file(path.parent / path.readlink()))


def _listing(path: Path) -> str:
    return f".{path.name}.files"

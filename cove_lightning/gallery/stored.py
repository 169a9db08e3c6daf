"""A gallery as gallery.json and one file of units."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from cove_lightning.core import hashing
from cove_lightning.core.nearest import NOBODY, Nearest
from cove_lightning.gallery.calibration import Calibrated
from cove_lightning.gallery.roster import Roster
from cove_lightning.verifier.storage import Format, Manifest


@dataclass(frozen=True, kw_only=True)
class GalleryManifest(Manifest):
    """The content of gallery.json.

    Attributes:
        identities: The name of each enrolled sample, in the order of the tensors `gallery`, `gallery.1` and so on.
        calibration: The name of each row of the tensor `calibration`, if samples were given to calibrate on.
        nearest, best_scores: For each calibrating sample, by its identity's key, its best identity and raw score.
    """

    fpir: float
    confidence: float | None
    seed: int
    cohort_probes: int | None
    identities: list[str]
    calibration: list[str] | None
    nearest: list[str | None]
    best_scores: list[float | None]

    def format_needed(self) -> int:
        return 1

    def best(self) -> Nearest:
        """The stored calibration scores, which spare a pass over the gallery."""
        keys = hashing.identity_keys((name or "" for name in self.nearest), self.seed)
        scores = np.array([-np.inf if each is None else each for each in self.best_scores], dtype=np.float64)
        return Nearest(np.where(scores > -np.inf, keys, np.uint64(NOBODY))[:, None], scores[:, None])


GALLERY = Format("gallery", GalleryManifest, newest=1, required="gallery")


def names_by_sample(roster: Roster) -> list[str]:
    """The name of each sample, part by part."""
    return [name for part in roster.parts for name in roster.names_of(part.owners)]


def best_as_lists(calibrated: Calibrated, enrolled: Roster) -> tuple[list[str | None], list[float | None]]:
    """The manifest's `nearest` and `best_scores`."""
    owners, scores = calibrated.best.owners[:, 0], calibrated.best.scores[:, 0]
    found, names = scores > -np.inf, np.full(len(owners), None, dtype=object)
    names[found] = enrolled.names_of(owners[found])
    return names.tolist(), [score if score > -np.inf else None for score in scores.tolist()]


def part_tensors(roster: Roster) -> dict[str, Tensor]:
    """The enrolled samples. Joining the parts would take a second copy of them."""
    return {_part_name(index): part.units.vectors for index, part in enumerate(roster.parts)}


def parts_in(tensors: Mapping[str, Tensor]) -> list[Tensor]:
    """The same, in order."""
    return [tensors[name] for index in range(len(tensors)) if (name := _part_name(index)) in tensors]


def _part_name(index: int) -> str:
    return f"gallery.{index}" if index else "gallery"

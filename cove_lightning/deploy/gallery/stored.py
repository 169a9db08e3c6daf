"""A gallery as gallery.json and one file of samples, and the check that a save undoes no change made by others."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from cove_lightning.core import hashing
from cove_lightning.core.scoring.nearest import NOBODY, Nearest
from cove_lightning.core.scoring.scores import Score
from cove_lightning.deploy.cohort import Cohort, tensors_of
from cove_lightning.deploy.gallery.contents import Contents
from cove_lightning.deploy.gallery.roster import Part, Roster
from cove_lightning.deploy.saved_units import Format, Manifest, version_in
from cove_lightning.storage import folders

_REDO = "Load it again and repeat your changes"


@dataclass(frozen=True, kw_only=True)
class GalleryManifest(Manifest):
    """The content of gallery.json. Under the whitened score it is format 2, and the stored samples are whitened.

    Attributes:
        identities: The name of each enrolled sample, in the order of the tensors `gallery`, `gallery.1` and so on.
        calibration: The name of each row of the tensor `calibration`, if samples were given to calibrate on.
        nearest, best_scores: For each calibrating sample, by its identity's key, its best identity and raw score.
        cohort_identities: The cohort's names, and none if it came without. Release 0.2.0 did not write this field.
        searched: The enrolled names that are not part of its base, since a search may have picked them.
    """

    fpir: float
    confidence: float | None
    seed: int
    cohort_probes: int | None
    identities: list[str]
    calibration: list[str] | None
    nearest: list[str | None]
    best_scores: list[float | None]
    cohort_identities: list[str] | None = None
    searched: tuple[str, ...] = ()

    def format_needed(self) -> int:
        return 2 if self.is_whitened else 1

    def cohort(self, tensors: Mapping[str, Tensor]) -> Cohort | None:
        """The cohort among the stored tensors, if the score has one."""
        names = None if self.cohort_identities is None else frozenset(self.cohort_identities)
        return Cohort.stored_in(tensors, self.cohort_probes, names)

    def best(self) -> Nearest:
        """The stored calibration scores, which spare a pass over the gallery."""
        keys = hashing.identity_keys((name or "" for name in self.nearest), self.seed)
        scores = np.array([-np.inf if each is None else each for each in self.best_scores], dtype=np.float64)
        return Nearest(np.where(scores > -np.inf, keys, np.uint64(NOBODY))[:, None], scores[:, None])


GALLERY = Format("gallery", GalleryManifest, newest=2, required="gallery")


def as_stored(
    contents: Contents, cohort: Cohort | None, score: Score, encoder: dict[str, Any] | None
) -> tuple[GalleryManifest, dict[str, Tensor]]:
    """The manifest and the tensors of a gallery."""
    enrolled, given, calibrated = contents.enrolled, contents.given, contents.calibrated
    owners, scores = calibrated.best.owners[:, 0], calibrated.best.scores[:, 0]
    nearest = np.full(len(owners), None, dtype=object)
    nearest[scores > -np.inf] = enrolled.names_of(owners[scores > -np.inf])
    manifest = GalleryManifest(
        score=score.name,
        cohort_top_k=score.top_k,
        encoder=encoder,
        fpir=calibrated.rule.fpir,
        confidence=calibrated.rule.confidence,
        seed=contents.seed,
        cohort_probes=cohort.probes if cohort else None,
        cohort_identities=None if cohort is None or cohort.identities is None else sorted(cohort.identities),
        searched=tuple(sorted(contents.searched)),
        identities=_names_by_sample(enrolled),
        calibration=None if given is None else _names_by_sample(given),
        nearest=nearest.tolist(),
        best_scores=[each if each > -np.inf else None for each in scores.tolist()],
    )
    # Joining the parts would take a second copy of the enrolled samples.
    tensors = {_part_name(index): part.units.vectors for index, part in enumerate(enrolled.parts)}
    tensors |= tensors_of(score)
    if given is not None:
        tensors["calibration"] = Part.joined(given.parts).units.vectors
    return manifest, tensors


def _names_by_sample(roster: Roster) -> list[str]:
    return [name for part in roster.parts for name in roster.names_of(part.owners)]


def parts_in(tensors: Mapping[str, Tensor]) -> list[Tensor]:
    """The parts of the enrolled samples among the stored tensors, in order."""
    return [tensors[name] for index in range(len(tensors)) if (name := _part_name(index)) in tensors]


def _part_name(index: int) -> str:
    return f"gallery.{index}" if index else "gallery"


@dataclass
class VersionsSeen:
    """The checksum that each folder or Hub repository had when the gallery was last read from it or written to it."""

    by_place: dict[Path | str, str] = field(default_factory=dict)

    def note(self, source: str | os.PathLike[str], version: str, *, is_repository: bool = False) -> None:
        """Record the version that a place holds."""
        folder = Path(source).expanduser()
        self.by_place[folder.resolve() if folder.is_dir() and not is_repository else str(source)] = version

    def require_in_folder(self, folder: str | os.PathLike[str], new_version: str) -> None:
        """Refuse a folder that holds a gallery which is neither an earlier version of this one, nor the new one."""
        place = Path(folder).expanduser().resolve()
        if not holds_gallery(place):
            return
        present = version_in(folders.content_of(place / GALLERY.manifest_file))
        if present == new_version:
            return
        if place in self.by_place and present != self.by_place[place]:
            raise ValueError(
                f"The gallery in {folder} was changed since this one was loaded or saved, and saving would undo that. "
                f"{_REDO}, preferably inside `Gallery.editing`, which makes other processes wait."
            )
        if present not in list(self.by_place.values()):  # the folder may be a copy of one that is known
            raise ValueError(
                f"{folder} holds another gallery, whose identities would be lost. Save in another folder, change that "
                "gallery inside `Gallery.editing`, or set `replace=True`."
            )

    def require_in_repository(self, repo_id: str, manifest: bytes) -> None:
        """Refuse the manifest of a known repository if it has changed."""
        if version_in(manifest) != self.by_place[repo_id]:
            raise ValueError(
                f"The gallery in {repo_id} was changed since this one was loaded or pushed, and a push would undo "
                f"that. {_REDO}."
            )


def holds_gallery(folder: Path) -> bool:
    """Whether a folder holds a saved gallery, be it damaged."""
    return GALLERY.manifest_file in GALLERY.files_in(folder)

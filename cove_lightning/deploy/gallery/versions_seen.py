"""Which saved versions a gallery has been, so that saving it never undoes a change that it has not seen."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from cove_lightning.deploy.gallery.stored import GALLERY
from cove_lightning.deploy.saved_units import version_in
from cove_lightning.storage import folders

_REDO = "Load it again and repeat your changes"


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
                f"{_REDO}, best inside `Gallery.editing`, which makes other processes wait."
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

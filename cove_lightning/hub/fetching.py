"""Reading files from a folder or from the Hub alike."""

import os
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from cove_lightning.core.warning_classes import warn
from cove_lightning.hub.remote import REPOSITORY


@dataclass(frozen=True)
class FolderReader:
    """Reads a folder as `client.Reader` reads a repository."""

    folder: Path

    def read(self, name: str) -> bytes:
        """Return a file's content."""
        return (self.folder / name).read_bytes()

    @property
    def place(self) -> dict[str, Any]:
        """Where the files came from, as an encoder's description names a place."""
        return {"name": str(self.folder.resolve()), "local": True, "commit": None}


def reader(
    source: str | os.PathLike[str], revision: str | None, token: str | None, *, must_be_latest: bool = False
) -> Any:
    """Return a reader of files, in a folder or in one commit of a repository.

    Args:
        must_be_latest: During an outage, refuse a cached copy unless `revision` or offline mode asks for it.
    """
    folder = Path(source).expanduser()
    if folder.is_dir():
        if revision is not None:
            warn(f"{source} is a folder, so `revision` has no effect.")
        return FolderReader(folder)
    if folder.is_file():
        raise NotADirectoryError(f"{source} is a file. Give the folder that holds it.")
    if not isinstance(source, str) or not REPOSITORY.fullmatch(source):
        raise FileNotFoundError(f"{source} is not a folder, nor the owner/name of a Hub repository.")
    from cove_lightning.hub import client

    similar = similar_path(folder)
    not_here = f"{source} is not a folder" + (f" (but {similar} is)" if similar else "")
    return client.Reader(source, revision, token, must_be_latest, not_here)


def similar_path(missing: Path, *, folders_only: bool = True) -> Path | None:
    """Return what may have been meant beside a path that does not exist, if anything is named alike."""
    beside = [each.name for each in missing.parent.glob("*") if each.is_dir() or not folders_only]
    return next(map(missing.with_name, get_close_matches(missing.name, beside, 1, 0.75)), None)

"""Reading files from a folder or from the Hub alike."""

import os
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path

from cove_lightning.core.warning_classes import warn
from cove_lightning.hub.remote import REPOSITORY


def reader(
    source: str | os.PathLike[str],
    prefix: str,
    revision: str | None,
    token: str | None,
    *,
    must_be_latest: bool = False,
) -> Callable[[str], bytes]:
    """A function that reads files by name from under `prefix`, in a folder or in one commit of a repository.

    Args:
        must_be_latest: During an outage, refuse a cached copy unless `revision` or offline mode asks for it.
    """
    folder = Path(source).expanduser()
    if folder.is_dir():
        if revision is not None:
            warn(f"{source} is a folder, so `revision` has no effect.")
        return lambda name: (folder / prefix / name).read_bytes()
    if folder.is_file():
        raise NotADirectoryError(f"{source} is a file. Give the folder that holds it.")
    if not isinstance(source, str) or not REPOSITORY.fullmatch(source):
        raise FileNotFoundError(f"{source} is not a folder, nor the owner/name of a Hub repository.")
    from cove_lightning.hub import client

    similar = similar_path(folder)
    not_here = f"{source} is not a folder" + (f" (but {similar} is)" if similar else "")
    return client.reader(source, prefix, revision, token, must_be_latest=must_be_latest, not_here=not_here)


def similar_path(missing: Path, *, folders_only: bool = True) -> Path | None:
    """Return what may have been meant beside a path that does not exist, if anything is named alike."""
    beside = [each.name for each in missing.parent.glob("*") if each.is_dir() or not folders_only]
    return next(map(missing.with_name, get_close_matches(missing.name, beside, 1, 0.75)), None)

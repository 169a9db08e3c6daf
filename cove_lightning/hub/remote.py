"""Names of repositories, what may be sent to them, and reading from a folder or the Hub alike."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cove_lightning.core.warning_classes import warn

CARD = "README.md"
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Push:
    """The files of a push, by their path in the repository, and its commit or pull request. A dry run has no `url`."""

    url: str | None
    files: dict[str, bytes] = field(repr=False)


def check_repository(repo_id: str) -> str:
    """`repo_id`, if it has the form of one."""
    if not isinstance(repo_id, str) or not _REPOSITORY.fullmatch(repo_id):
        raise ValueError(f"A Hub repository is named owner/name, found {repo_id!r}.")
    return repo_id


def without_local_names(source: Any) -> Any:
    """A description of an encoder or of data, in which whatever lies on the user's disk has no name."""
    if not isinstance(source, dict):
        return source
    return {key: without_local_names(value) for key, value in source.items()} | (
        {"name": None} if source.get("local") else {}
    )


def reader(
    source: str | os.PathLike[str], prefix: str, revision: str | None, token: str | None
) -> Callable[[str], bytes]:
    """A function that reads files by name from under `prefix`, in a folder or in one commit of a repository."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        if revision is not None:
            warn(f"{source} is a folder, so `revision` has no effect.")
        return lambda name: (folder / prefix / name).read_bytes()
    if folder.is_file():
        raise NotADirectoryError(f"{source} is a file. Give the folder that holds it.")
    if not isinstance(source, str) or not _REPOSITORY.fullmatch(source):
        raise FileNotFoundError(f"{source} is not a folder, nor the owner/name of a Hub repository.")
    from cove_lightning.hub import client

    return client.reader(source, prefix, revision, token)

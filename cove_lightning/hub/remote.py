"""Names of repositories, and what may be sent to them."""

import re
from dataclasses import dataclass, field
from typing import Any

from cove_lightning.overlap.record import ENTRIES

CARD = "README.md"
REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Push:
    """The files of a push, by their path in the repository, and its commit or pull request. A dry run has no `url`."""

    url: str | None
    files: dict[str, bytes] = field(repr=False)


def check_repository(repo_id: str) -> str:
    """`repo_id`, if it has the form of one."""
    if not isinstance(repo_id, str) or not REPOSITORY.fullmatch(repo_id):
        raise ValueError(f"A Hub repository is named owner/name, found {repo_id!r}.")
    return repo_id


def without_local_names(source: Any) -> Any:
    """A description of an encoder or of data, in which whatever lies on the user's disk has no name.

    The hashes of the identities that trained an encoder are left out too.
    """
    if not isinstance(source, dict):
        return source
    return {key: without_local_names(value) for key, value in source.items() if key not in ENTRIES} | (
        {"name": None} if source.get("local") else {}
    )

"""A commit as it is put together: what the repository holds, and what each part of a push adds to it or removes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

# Our files lie here, where tools that load every weights file in a repository's root do not meet them.
OUR_FOLDER = "cove/"


@dataclass
class Draft:
    """One commit to a model repository. Each part of a push is a function that changes the draft.

    Attributes:
        present: The files that the repository has now.
        card: The model card, with the edits so far.
        fetch: Reads one of the present files.
        files: What to write: a file's content, or a large file's path on this machine.
        deleted: The present files to remove.
    """

    repo_id: str
    url: str
    is_public: bool
    present: list[str]
    card: str
    fetch: Callable[[str], bytes]
    files: dict[str, bytes | Path] = field(default_factory=dict)
    deleted: set[str] = field(default_factory=set)

    def matching(self, *patterns: str) -> list[str]:
        """Return the present files that match a glob pattern from the root, in which `*` crosses no folder."""
        return [name for name in self.present if any(PurePosixPath("/", name).match(f"/{each}") for each in patterns)]

    def read(self, *names: str) -> bytes | None:
        """Return the first of these files that the repository will hold after the commit so far, or None."""
        for name in names:
            if isinstance(content := self.files.get(name), bytes):
                return content
            if name in self.present and name not in self.deleted:
                return self.fetch(name)
        return None

    def replace(self, patterns: list[str], files: Mapping[str, bytes | Path]) -> None:
        """Write files in the place of all the present ones that match the patterns."""
        self.files |= files
        self.deleted = self.deleted.union(self.matching(*patterns)).difference(self.files)

    def require_private(self) -> None:
        """Refuse to put embeddings in a repository that is public already."""
        if self.is_public:
            raise ValueError(
                f"{self.repo_id} is public, so anyone could read the embeddings and names in this push. Push to a "
                "private repository or, to publish them, set private=False (--public)."
            )


Part = Callable[[Draft], None]


class SentFiles(Mapping[str, bytes]):
    """The content of each file of a push. A large one stays on disk until it is asked for."""

    def __init__(self, files: Mapping[str, bytes | Path]) -> None:
        self._files = files

    def __getitem__(self, name: str) -> bytes:
        content = self._files[name]
        return content if isinstance(content, bytes) else content.read_bytes()

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def sizes(self) -> dict[str, int]:
        """Return each file's size in bytes."""
        return {
            name: len(each) if isinstance(each, bytes) else each.stat().st_size for name, each in self._files.items()
        }

"""All that a matching fixes before any answer, which is the content of matching.json."""

import os
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path

import msgspec

from cove_lightning.core.rules.discovery import DiscoveryRule
from cove_lightning.storage import files, locks

FILE = "matching.json"
FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Commitment:
    """The promise, the proposals and the sample. A checksum covers them, and names the job in its answers.

    Attributes:
        rows: The number of rows of each table, of which there are one or two.
        content: A hash of their embeddings.
        proposals, scores: Pairs of rows, best first, and the score of each.
        sample: The places among the proposals of those to review, in the order in which they are shown.
        candidates, candidate_scores: A list for each rank, with the nearest row of that rank for each row of the
            first table, or -1 for one that is left out.
        left_out: For each table, why some rows are never proposed, by row.
    """

    format_version: int = FORMAT_VERSION
    sha256: str = ""
    fdr: float
    confidence: float | None
    seed: int
    rows: list[int]
    content: str
    proposals: list[tuple[int, int]]
    scores: list[float]
    sample: list[int]
    candidates: list[list[int]]
    candidate_scores: list[list[float]]
    left_out: list[dict[int, str]]

    @property
    def rule(self) -> DiscoveryRule:
        """The rule that cuts its list."""
        return DiscoveryRule(self.fdr, self.confidence, len(self.proposals), len(self.sample))

    @property
    def labels(self) -> list[str]:
        """What a table of answers calls each pair of the sample. No spreadsheet takes these for numbers or dates."""
        digits = len(str(len(self.sample)))
        return [f"job-{self.sha256[:8]}-{number:0{digits}}" for number in range(1, len(self.sample) + 1)]

    def sealed(self) -> "Commitment":
        """The same, with the checksum of all its other fields."""
        return replace(self, sha256=sha256(replace(self, sha256="").to_json()).hexdigest())

    def to_json(self) -> bytes:
        """The file. It is not indented, since it may hold millions of numbers."""
        return msgspec.json.encode(self)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Commitment":
        """The commitment in a folder, if it is as it was written."""
        path = Path(folder).expanduser() / FILE
        with locks.reading(path.parent):
            if not path.is_file():
                raise FileNotFoundError(f"{folder} holds no {FILE}. Give the folder that the matching was saved in.")
            found = files.from_json(path.read_bytes(), cls, FORMAT_VERSION, path)
        if found.sealed() != found:
            raise ValueError(
                f"{path} fails its checksum: it was edited, and the promise holds only for what was fixed before the "
                "review. Restore that file, or start a new matching."
            )
        return found

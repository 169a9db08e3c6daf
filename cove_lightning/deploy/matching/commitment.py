"""All that a matching fixes before any answer, which is the content of matching.json."""

import os
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType

from cove_lightning.core.chains import label_components
from cove_lightning.core.rules.discovery import DiscoveryRule
from cove_lightning.storage import files, locks

FILE = "matching.json"
FORMAT_VERSION = 2


@dataclass(frozen=True, kw_only=True)
class Commitment:
    """The promise, the proposals and the sample. A checksum covers them.

    What format 1 lacks stays unset, and so out of its checksum.

    Attributes:
        rows: The number of rows of each table, of which there are one or two.
        content: A hash of their embeddings.
        proposals, scores: Pairs of rows, best first, and the score of each.
        sample: The places among the proposals of those to review, in the order in which they are shown.
        candidates, candidate_scores: A list for each rank, with the nearest row of that rank for each row of the
            first table, or -1 for one that is left out.
        left_out: For each table, the rows that are never proposed, each with the reason.
        score, floor: The score's name, and the least score that is proposed.
        next_score: The highest score that the floor kept out, if it kept any out.
        join_ends: For one table, the number of proposals up to the end of each join.
        capped_at: The least size of a group that the limit on proposals left unmade, if it left any.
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
    score: str | UnsetType = UNSET
    floor: float | UnsetType = UNSET
    next_score: float | UnsetType | None = UNSET
    join_ends: list[int] | UnsetType | None = UNSET
    capped_at: int | UnsetType | None = UNSET

    @property
    def rule(self) -> DiscoveryRule:
        """The rule that cuts its list."""
        of_groups = isinstance(self.join_ends, list)
        return DiscoveryRule(self.fdr, self.confidence, len(self.proposals), len(self.sample), of_groups)

    @property
    def pairs(self) -> np.ndarray:
        """The proposals as an array of shape `(proposals, 2)`."""
        return np.array(self.proposals, dtype=np.int64).reshape(-1, 2)

    @property
    def places(self) -> np.ndarray:
        """The sample as an array."""
        return np.array(self.sample, dtype=np.int64)

    def groups_of(self, pairs: np.ndarray) -> np.ndarray:
        """Return a number for each row of each table in turn, shared by the rows that these pairs chain together."""
        offset = self.rows[0] if self.rows[1:] else 0
        return label_components(pairs[:, 0], pairs[:, 1] + offset, sum(self.rows))

    def sealed(self) -> "Commitment":
        """Return a copy whose `sha256` is the checksum of all the other fields."""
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

"""`Source`: the rows of a data set, as samples or as embeddings, with their labels and origin."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from cove_lightning.core import feedback, hashing
from cove_lightning.core.rows import REFERENCE

STAND_IN_WIDTH = 8


@dataclass(frozen=True)
class Source:
    """What every reader returns, and what embedding returns again. It need not have identities.

    Attributes:
        dataset: The samples, in a `datasets.Dataset`. It is None for data that came as embeddings.
        description: What reports record of the data.
        cautions: Doubts about its identities, which a report tells from `description`.
        name: What the user called it.
        labels: The identities and other labels that it has, named as the arguments of `evaluate`.
        names: For each row, what leads the user to it: its id or path, or else its place in the file.
        ids: For each row, what a table of matches or a trial list calls it, if anything does.
        counted_ids: Sample ids in which copies of an image or clip share one id. It is empty without copies.
        columns, files: For a table of probes, the user's own columns and the files that it lists.
        embeddings, encoder, doubts: Once it is embedded, the matrix, the encoder's description and each row's doubts.
        has_warned: Whether the doubts have been given as warnings.
        origins: If rows were left out, each one's place among those that were read.
        unreadable: Why each row that embedding left out could not be read, by that place.
        trials: The trial list that goes with it, if one does.
    """

    dataset: Any = None
    description: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    cautions: Sequence[str] = ()
    labels: dict[str, list[str]] = field(default_factory=dict)
    names: Sequence[str] = ()
    ids: Sequence[str] = ()
    counted_ids: Sequence[str] = ()
    columns: dict[str, list[Any]] = field(default_factory=dict)
    files: Sequence[str] = ()
    embeddings: Any = None
    encoder: dict[str, Any] | None = None
    doubts: Sequence[Sequence[str]] = ()
    has_warned: bool = False
    origins: Sequence[int] = ()
    unreadable: dict[int, str] = field(default_factory=dict)
    trials: Any = None

    def __len__(self) -> int:
        return len(self.names)

    @property
    def is_embedded(self) -> bool:
        """Whether it needs no encoder."""
        return self.embeddings is not None

    @property
    def counted_labels(self) -> dict[str, list[str]]:
        """The labels to evaluate and calibrate with, in which copies share a sample id."""
        return self.labels | ({"sample_ids": list(self.counted_ids)} if self.counted_ids else {})

    def take(self, rows: Sequence[int]) -> "Source":
        """Return a source with only these rows, which are given in ascending order."""
        if len(rows) == len(self):
            return self
        by_row = ("names", "ids", "counted_ids", "doubts", "embeddings")
        return replace(
            self,
            dataset=None if self.dataset is None else self.dataset.select(rows),
            labels={name: take_rows(column, rows) for name, column in self.labels.items()},
            origins=take_rows(self.origins or range(len(self)), rows),
            **{name: take_rows(getattr(self, name), rows) for name in by_row},
        )

    def with_labels(self, **labels: Sequence[str]) -> "Source":
        """Return a copy with these columns of labels added or replaced."""
        return replace(self, labels=self.labels | {name: list(column) for name, column in labels.items()})

    def with_identity_per_row(self) -> "Source":
        """Return a copy in which each row is an identity, named after this source. Rows that share an id stay one."""
        return self.with_labels(identities=[f"{name} in {Path(self.name).name}" for name in self.ids or self.names])

    def without_references(self) -> "Source":
        """Return only the probes, or all the rows if there are no sides."""
        sides = self.labels.get("sides")
        return self.take([row for row in range(len(self)) if not sides or sides[row] != REFERENCE])

    def embedded_as(self, readable: "Source") -> "Source":
        """Return all rows with the embeddings of the `readable` ones. Others get zeros, and the cause as a doubt."""
        if len(readable) == len(self):
            return readable
        embeddings = readable.embeddings.new_zeros((len(self), readable.embeddings.shape[1]))
        embeddings[list(readable.origins)] = readable.embeddings
        doubts: dict[int, Sequence[str]] = {row: [reason] for row, reason in readable.unreadable.items()}
        doubts |= zip(readable.origins, readable.doubts, strict=True)
        own = [doubts.get(row, ()) for row in range(len(self))]
        return replace(self, embeddings=embeddings, encoder=readable.encoder, doubts=own)

    def with_stand_ins(self, width: int = STAND_IN_WIDTH) -> "Source":
        """Return a copy with made-up embeddings, so that faults in the labels show before any long work."""
        made_up = hashing.generator("stand-ins", self.name).random((len(self), width), dtype=np.float32) + 1
        return replace(self, embeddings=made_up, encoder=None, doubts=())


def take_rows(column: Any, rows: Sequence[int]) -> Any:
    """Select rows of a matrix or a list. A column that is None or empty is returned as it is."""
    if isinstance(column, np.ndarray | Tensor):
        return column[list(rows)]
    return [column[row] for row in rows] if column is not None and len(column) else column


def counted_ids(identities: Sequence[str], sample_ids: Sequence[str], contents: Sequence[Hashable]) -> list[str]:
    """Return each row's sample id, with one id for the rows of an identity that have equal content.

    A copy is an easy true match, and would raise the TAR. No row is dropped, since a trial list or a search may need
    it. A shared id counts once on each side, and never matches itself across sides. A content of None equals nothing.
    """
    ids_of: dict[tuple[str, Hashable], set[str]] = defaultdict(set)
    contents_of: dict[tuple[str, str], set[Hashable]] = defaultdict(set)
    rows = list(zip(identities, sample_ids, contents, strict=True))
    for identity, sample_id, content in rows:
        ids_of[identity, content].add(sample_id)
        contents_of[identity, sample_id].add(content)
    shared = {}
    for (identity, content), ids in ids_of.items():
        if content is not None and len(ids) > 1:
            # The shortest is most often the original, and does not depend on the order of the rows.
            chosen = min(ids, key=lambda each: (len(each), each))
            # An id need only be unique within its side, so on the other side it may name another sample.
            is_free = len(contents_of[identity, chosen]) == 1
            shared[identity, content] = chosen if is_free else " = ".join(sorted(ids))
    return [shared.get((identity, content), sample_id) for identity, sample_id, content in rows]


def count_copies(identities: Sequence[str], sample_ids: Sequence[str], counted: Sequence[str]) -> int:
    """How many samples are copies of another one."""
    return len(set(zip(identities, sample_ids, counted, strict=True))) - len(set(zip(identities, counted, strict=True)))


def with_copies_counted_once(source: Source, contents: Sequence[Hashable]) -> Source:
    """A source with identities and sample ids, with the `counted_ids` and the number of its copies if it has any."""
    identities, sample_ids = source.labels["identities"], source.labels["sample_ids"]
    counted = counted_ids(identities, sample_ids, contents)
    if not (count := count_copies(identities, sample_ids, counted)):
        return source
    feedback.say(
        f"Samples of {source.name} that are copies of another of their identity: {count:,}. An evaluation or a "
        "verifier counts each set of copies once."
    )
    return replace(source, counted_ids=counted, description=source.description | {"copies": count})

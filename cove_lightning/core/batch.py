"""Checked, quantised embeddings with their labels, in the caller's row order."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from cove_lightning.core import exact
from cove_lightning.core.labels import as_labels

MERGED_AT_ONCE = 64
SMALL_BYTES = 1 << 22


@dataclass(frozen=True)
class Batch:
    """Rows of a data set. A row without a direction is all zeros here, and is refused when it is scored."""

    vectors: Tensor
    identities: list[str]
    sample_ids: list[str] | None = None
    groups: list[str] | None = None

    @classmethod
    def of(cls, embeddings: Any, identities: Any, sample_ids: Any = None, groups: Any = None) -> "Batch":
        """Check and convert what a user gave."""
        matrix = exact.as_matrix(embeddings)
        count = len(matrix)
        return cls(
            identities=as_labels(identities, "identities", count),
            sample_ids=None if sample_ids is None else as_labels(sample_ids, "sample_ids", count),
            groups=None if groups is None else as_labels(groups, "groups", count),
            vectors=exact.quantise(matrix),
        )

    @classmethod
    def joined(cls, batches: Sequence["Batch"]) -> "Batch":
        """All the rows of several batches."""
        batches = [batch for batch in batches if len(batch)]
        if not batches:
            raise ValueError("Found no samples.")
        require_same_width([batch.vectors for batch in batches])

        def labels(name: str) -> list[str] | None:
            parts = [getattr(batch, name) for batch in batches]
            if all(part is None for part in parts):
                return None
            if any(part is None for part in parts):
                raise ValueError(f"Some batches have {name} and some do not. Give them always or never.")
            return list(chain.from_iterable(parts))

        device = batches[0].vectors.device
        vectors = torch.cat([batch.vectors.to(device) for batch in batches])
        return cls(vectors, labels("identities") or [], labels("sample_ids"), labels("groups"))

    def __len__(self) -> int:
        return len(self.vectors)

    def __getitem__(self, rows: Sequence[int]) -> "Batch":
        def pick(labels: list[str] | None) -> list[str] | None:
            return None if labels is None else [labels[row] for row in rows]

        return Batch(self.vectors[list(rows)], pick(self.identities) or [], pick(self.sample_ids), pick(self.groups))

    def append_to(self, batches: list["Batch"]) -> None:
        """Add these rows to a list, whose small batches are joined now and then."""
        batches.append(self)
        if ends_in_small_pieces([batch.vectors for batch in batches[-MERGED_AT_ONCE:]]):
            with suppress(ValueError):  # batches that do not fit together are reported when they are scored
                batches[-MERGED_AT_ONCE:] = [Batch.joined(batches[-MERGED_AT_ONCE:])]

    def describe(self, row: int) -> str:
        """A row's number and labels, for messages."""
        sample = f", sample {self.sample_ids[row]!r}" if self.sample_ids else ""
        return f"{row} (identity {self.identities[row]!r}{sample})"

    def to(self, device: torch.device | str) -> "Batch":
        """The same rows on another device."""
        return replace(self, vectors=self.vectors.to(device))


def ends_in_small_pieces(matrices: Sequence[Tensor]) -> bool:
    """Whether to join the last `MERGED_AT_ONCE`. Kept apart, they fragment the heap to several times their size."""
    tail = matrices[-MERGED_AT_ONCE:]
    return len(tail) == MERGED_AT_ONCE and all(matrix.nbytes < SMALL_BYTES for matrix in tail)


def require_same_width(matrices: Sequence[Tensor]) -> None:
    """Refuse embeddings that cannot come from one encoder."""
    widths = sorted({matrix.shape[1] for matrix in matrices})
    if len(widths) > 1:
        raise ValueError(f"Embeddings must all have one width, found {' and '.join(map(str, widths))}.")

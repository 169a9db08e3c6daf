"""The inputs of some pairs: embedded once for each side, with the pairs that the encoder cannot decide."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from cove_lightning.core.doubts import Doubt, Gravity, warn_of
from cove_lightning.core.rows import PROBE, REFERENCE
from cove_lightning.data import row_lists
from cove_lightning.encoders.alike import same_embedding
from cove_lightning.encoders.encoder import embed_with_doubts
from cove_lightning.encoders.inputs import name_of
from cove_lightning.encoders.preprocessor import UnreadableError

SHARED = "the inputs differ, but the encoder gives them one embedding"


class PairInputs:
    """`columns` holds the probes, and then the references or each sample of a template.

    Attributes:
        rows: For each column and pair, its row of `embeddings`.
    """

    def __init__(self, encoder: Any, columns: Sequence[Sequence[Any]], batch_size: int) -> None:
        self._encoder, self._batch_size = encoder, batch_size
        self._columns = columns
        self.embeddings = torch.empty(0, device=encoder._weights_device)
        self._names: list[object] = []
        self._flags: list[list[Doubt]] = []
        self._contents: list[Hashable] = []
        self._faults: list[str | None] = []
        two_prompts = bool(encoder.preprocessor.sides)
        if two_prompts:
            self.rows = torch.cat([self._embed(columns[:1], PROBE), self._embed(columns[1:], REFERENCE)])
        else:
            self.rows = self._embed(columns, None)
        warn_of(self._names, self._flags)

        # Two prompts give even equal tokens two embeddings, so a doubtful pair is compared under one of them.
        self._like_references = self.rows[0].clone()
        doubtful = torch.tensor(list(map(bool, self._flags)))[self.rows].any(dim=0).nonzero().flatten().tolist()
        if two_prompts and doubtful:
            self._like_references[doubtful] = self._embed([[columns[0][pair] for pair in doubtful]], REFERENCE)[0]

    def objections(self, pairs: slice) -> list[str]:
        """For each of some pairs, why its score says nothing of its inputs, or else the empty text."""
        rows, probes = self.rows[:, pairs], self._like_references[pairs]
        alike = same_embedding(self.embeddings[probes], self.embeddings[rows[1:]])
        return list(map(self._objection, rows.T.tolist(), alike.T.tolist()))

    def _objection(self, rows: list[int], alike: list[bool]) -> str:
        for place, row in enumerate(rows):
            if fault := self._faults[row]:
                return f"the {REFERENCE if place else PROBE} {fault}"
        probe, *references = (self._contents[row] for row in rows)
        return SHARED if any(same and each != probe for each, same in zip(references, alike, strict=True)) else ""

    def _embed(self, columns: Sequence[Sequence[Any]], side: str | None) -> Tensor:
        distinct = dict.fromkeys(source for column in columns for source in column)
        rows = {source: row for row, source in enumerate(distinct, len(self._names))}
        try:
            embeddings, known = embed_with_doubts(self._encoder, list(rows), self._batch_size, side)
        except UnreadableError as first:
            raise ValueError(row_lists.summary("Unreadable samples", self._unreadable() or [str(first)])) from first
        self.embeddings = torch.cat([self.embeddings, embeddings]) if self._names else embeddings
        self._names += known.names
        self._flags += known.doubts
        self._contents += known.contents
        self._faults += map(self._fault, rows, known.doubts)
        return torch.tensor([[rows[source] for source in column] for column in columns])

    def _unreadable(self) -> list[str]:
        """A message for each distinct input that cannot be read."""
        preprocessor = self._encoder.preprocessor
        found = []
        for row, source in enumerate(dict.fromkeys(source for column in self._columns for source in column)):
            try:
                preprocessor.read(source, name_of(source, row, self._encoder.modality))
            except UnreadableError as error:
                found.append(str(error))
        return found

    def _fault(self, source: Any, found: list[Doubt]) -> str | None:
        # A text is flagged once half of it is unknown, and the other half can still decide a pair.
        if Doubt.UNKNOWN in found and self._encoder.preprocessor.steps.check_tokens.knows_part_of(source):
            found = [flag for flag in found if flag is not Doubt.UNKNOWN]
        return next((flag.in_pair for flag in Doubt if flag in found and flag.gravity is Gravity.EMPTY), None)

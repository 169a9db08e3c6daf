"""Embeds the raw inputs of pairs, each only once, and finds the pairs that the encoder cannot decide."""

import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cove_lightning.core import doubts
from cove_lightning.core.doubts import Doubt, Severity
from cove_lightning.core.rows import PROBE, REFERENCE
from cove_lightning.deploy.verifier.trials import require_pairs
from cove_lightning.encoders.alike import same_embedding
from cove_lightning.encoders.encoder import Encoder, embed_with_doubts
from cove_lightning.encoders.inputs.decoded import name_of, require_list
from cove_lightning.encoders.inputs.texts import is_empty
from cove_lightning.encoders.preprocessor import Batch

SHARED = "the inputs differ, but the encoder gives them one embedding"
PAIRS_AT_ONCE = 1024
# An empty text has no embedding, but its pair needs a score. That pair is rejected whatever the score is.
_STAND_IN = "empty"


@dataclass(frozen=True)
class Gathered:
    """Stands for the matrix of one side, whose rows are made when they are asked for. Many pairs share few inputs.

    Attributes:
        rows: Of shape `(pairs, samples)`, each sample's row of `embeddings`.
        pool: From `(pairs, samples, width)` to one embedding for each pair.
    """

    embeddings: Tensor
    rows: Tensor
    pool: Callable[[Tensor], Tensor] = lambda samples: samples[:, 0]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, pairs: slice | Tensor) -> Tensor:
        return self.pool(self.embeddings[self.rows[pairs]])


class PairInputs:
    """Embeds probes and their references, each of which is a list of samples if there are templates.

    Attributes:
        rows: For each pair, the row of `embeddings` of its probe, and then those of its reference's samples.
    """

    def __init__(
        self, encoder: Encoder, probes: Any, references: Any, template_size: int | None, batch_size: int
    ) -> None:
        self._encoder, self._batch_size = encoder, batch_size
        self._known = Batch()
        self._faults: list[str | None] = []
        self._keys: list[set[Hashable]] = []
        self._matrices: list[Tensor] = []
        columns = _columns(probes, references, template_size)
        if two_prompts := bool(encoder.preprocessor.sides):
            self.rows = torch.cat([self._embed(columns[:1], PROBE), self._embed(columns[1:], REFERENCE)], dim=1)
        else:
            self.rows = self._embed(columns, None)
        doubts.warn_about(self._known.names, self._known.doubts)

        # Two prompts give even equal texts two embeddings, so a doubtful pair is compared under one of them.
        self._like_references = self.rows[:, 0].clone()
        doubtful = [
            pair for pair, rows in enumerate(self.rows.tolist()) if any(self._known.doubts[row] for row in rows)
        ]
        if two_prompts and doubtful:
            self._like_references[doubtful] = self._embed([[columns[0][pair] for pair in doubtful]], REFERENCE)[:, 0]
        self.embeddings = torch.cat(self._matrices)

    def objections(self) -> list[str]:
        """For each pair, why its score says nothing of its inputs, or else the empty string."""
        found: list[str] = []
        for rows, probes in zip(
            self.rows.split(PAIRS_AT_ONCE), self._like_references.split(PAIRS_AT_ONCE), strict=True
        ):
            alike = same_embedding(self.embeddings[probes, None], self.embeddings[rows[:, 1:]])
            found += map(self._objection, rows.tolist(), alike.tolist())
        return found

    def _objection(self, rows: list[int], alike: list[bool]) -> str:
        for place, row in enumerate(rows):
            if fault := self._faults[row]:
                return f"the {REFERENCE if place else PROBE} {fault}"
        probe, contents = rows[0], self._known.contents
        for reference, same in zip(rows[1:], alike, strict=True):
            if contents[reference] != contents[probe] and (same or self._keys[reference] & self._keys[probe]):
                return SHARED
        return ""

    def _embed(self, columns: Sequence[Sequence[Any]], side: str | None) -> Tensor:
        """Embed the distinct samples of the columns. Return each sample's row of `embeddings`, by pair and column."""
        distinct = {_key(sample): sample for column in columns for sample in column}
        rows = {key: row for row, key in enumerate(distinct, len(self._faults))}
        given, modality = list(distinct.values()), self._encoder.modality
        empty = {place for place, sample in enumerate(given) if modality == "text" and is_empty(sample)}
        samples = [_STAND_IN if place in empty else sample for place, sample in enumerate(given)]
        embeddings, known = embed_with_doubts(self._encoder, samples, self._batch_size, side)
        for place in empty:
            known.names[place], known.doubts[place] = name_of(given[place], place, modality), [Doubt.BLANK]
        self._matrices.append(embeddings)
        self._keys += self._keys_of(samples, known)
        self._known.names += known.names
        self._known.doubts += known.doubts
        self._known.contents += known.contents
        self._faults += map(self._fault, samples, known.doubts)
        return torch.tensor([[rows[_key(sample)] for sample in column] for column in columns], device="cpu").T

    def _keys_of(self, samples: Sequence[Any], known: Batch) -> list[set[Hashable]]:
        """For each sample, the keys of what the model is given: one, or with two prompts one under each."""
        if sides := self._encoder.preprocessor.sides.values():
            return [{each.key_of(each.steps.transform(text)) for each in sides} for text in samples]
        return [{key} for key in known.keys] or [set() for _ in samples]

    def _fault(self, sample: Any, found: list[Doubt]) -> str | None:
        # A text is doubted once half of it is unknown, and the other half can still decide a pair.
        if Doubt.UNKNOWN in found and self._encoder.preprocessor.steps.check_tokens.knows_part_of(sample):
            found = [doubt for doubt in found if doubt is not Doubt.UNKNOWN]
        return next((doubt.in_pair for doubt in Doubt if doubt in found and doubt.severity is Severity.EMPTY), None)


def _columns(probes: Any, references: Any, template_size: int | None) -> list[list[Any]]:
    """The probes, and then the references or each sample of their templates."""
    require_list(probes, "probes")
    require_list(references, "references")
    require_pairs(probes, references)
    if template_size is None:
        return [list(probes), list(references)]
    if any(not isinstance(each, list | tuple) or len(each) != template_size for each in references):
        raise ValueError(
            f"A template here is the mean of exactly {template_size} samples, and another number would void the "
            "guarantee. Give each reference as a list of so many."
        )
    return [list(probes), *map(list, zip(*references, strict=True))]


def _key(sample: Any) -> object:
    """What is the same for repeats of an input. An image or an array is known only by the object that it is."""
    return sample if isinstance(sample, str | bytes | os.PathLike) else id(sample)

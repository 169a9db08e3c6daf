"""From rows of a data set to what an encoder takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cove_lightning.core import encoder_match
from cove_lightning.core.doubts import warn_of
from cove_lightning.core.rows import HEADERS


@dataclass(frozen=True)
class Collator:
    """From rows of a data set to a batch, with one warning for each kind of input that could pass for others.

    With `skip` it neither raises nor warns: the batch has the identity and the reason of each row that was left out
    under `unreadable`, and each kept row's `doubts`.
    """

    preprocessor: Any
    modality: str
    skip: bool = False
    _told: set[str] = field(default_factory=set, compare=False)

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        named = [(row[self.modality], row["sample_id"]) for row in rows]
        if self.preprocessor.sides:
            read = self.preprocessor.batch_by_side(named, [row["side"] for row in rows], skip=self.skip)
        else:
            read = self.preprocessor.batch(named, skip=self.skip)
        labels = {plural: [rows[row][name] for row in read.rows] for plural, name in HEADERS.items() if name in rows[0]}
        if self.skip:
            unreadable = [(rows[row]["identity"], reason) for row, reason in read.unreadable.items()]
            return {"inputs": read.inputs, **labels, "unreadable": unreadable, "doubts": read.doubts}
        warn_of(read.names, [[each for each in own if each not in self._told] for own in read.doubts])
        self._told.update(*read.doubts)
        return {"inputs": read.inputs, **labels}


def require_fit(encoder: Any, modality: str, has_sides: bool) -> None:
    """Refuse data of another modality than the encoder's, or without sides if it has a prompt for each."""
    if encoder.modality != modality:
        raise ValueError(
            f"The data is {modality}, but the encoder embeds {encoder.modality}. Choose an encoder for {modality}."
        )
    if encoder.preprocessor.sides and not has_sides:
        raise ValueError(encoder_match.NEEDS_SIDES)

"""The encoder and the doubts that loaded embeddings record, whether they are given whole or unpacked.

`evaluate(**saved)` passes on only the matrix, so the record is kept for that very object. The matrix stays a plain
array or tensor, and a slice, a copy or the result of arithmetic has no record.
"""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cove_lightning.core import doubts


@dataclass(frozen=True)
class Provenance:
    """What is known of how a matrix of embeddings was made.

    Attributes:
        encoder: The description of the encoder, if that is known.
        names, doubts: What messages call each row, and its doubts. Both may be empty.
        has_warned: Whether the doubts were given as warnings when the samples were embedded.
        listed_ids: If copies of an image or a clip were given one sample id, each row's own id.
        data: What a report records of the samples, if these are the embeddings of all of them.
    """

    encoder: dict[str, Any] | None = None
    names: Sequence[str] = ()
    doubts: Sequence[Sequence[str]] = ()
    has_warned: bool = False
    listed_ids: Sequence[str] = ()
    data: dict[str, Any] | None = None

    def messages(self) -> list[str]:
        """Return one sentence for each kind of doubt that any row has."""
        return doubts.warning_messages(self.names, self.doubts) if any(self.doubts) else []

    def warn(self) -> None:
        """Give each kind of doubt as a warning, unless that was done when the samples were embedded."""
        if any(self.doubts) and not self.has_warned:
            doubts.warn_about(self.names, self.doubts)


_BY_OBJECT: dict[int, Provenance] = {}


def record(holder: Any, provenance: Provenance) -> None:
    """Remember the provenance of a matrix or a mapping for as long as that object lives."""
    if id(holder) not in _BY_OBJECT:
        weakref.finalize(holder, _BY_OBJECT.pop, id(holder), None)
    _BY_OBJECT[id(holder)] = provenance


def provenance_of(embeddings: Any) -> Provenance:
    """Return the provenance of a matrix, of a mapping with `embeddings`, or of a pair `(embeddings, identities)`."""
    matrix = embeddings
    if isinstance(embeddings, Mapping):
        matrix = embeddings.get("embeddings")
    elif isinstance(embeddings, tuple | list) and embeddings:
        matrix = embeddings[0]
    return _BY_OBJECT.get(id(embeddings)) or _BY_OBJECT.get(id(matrix)) or Provenance()


def recorded_encoder(embeddings: Any) -> dict[str, Any] | None:
    """Return the description of the encoder that made loaded embeddings, or None if it is not known."""
    return provenance_of(embeddings).encoder

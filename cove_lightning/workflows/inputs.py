"""From a source of data to rows, whether it needs an encoder or not."""

import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from cove_lightning.data.choices import Choices
from cove_lightning.data.embeddings import Embedded, holds_embeddings, read_embeddings
from cove_lightning.workflows.feedback import Feedback
from cove_lightning.workflows.requests import Embedding


class Source:
    """Data that has been opened. Every rank calls `embed`, and then only the first calls `load`."""

    def labels_only(self) -> Embedded | None:
        """Its labels on stand-in embeddings, so that what they alone decide is refused before any long work."""
        return None

    def embed(self, feedback: Feedback) -> None:
        """Embed whatever of it the cache lacks."""

    def load(self) -> Embedded:
        """The embeddings and labels of every readable sample."""
        raise NotImplementedError

    def previews(self, named: set[tuple[str, str]]) -> dict[str, dict[str, str]]:
        """Thumbnails or texts of some samples, by identity and id, as a report keeps them."""
        return {}


@dataclass(frozen=True)
class _Saved(Source):
    name: str
    choices: Choices

    def load(self) -> Embedded:
        return read_embeddings(self.name, self.choices)


def loaded_rows(source: Source) -> Embedded:
    """A source's rows, where no report will tell of doubtful inputs and so warnings must."""
    found = source.load()
    for warning in found.warnings:
        warnings.warn(warning, stacklevel=2)
    return found


def open_source(name: str, embedding: Embedding, get_encoder: Callable[[], Any] | None = None) -> Source:
    """Saved embeddings, or samples to embed. `get_encoder` gives the encoder where that is settled already."""
    if not holds_embeddings(name, embedding.reading):
        from cove_lightning.workflows.samples import Samples

        return Samples(name, embedding, get_encoder)
    if given := [key for key, value in asdict(embedding.model).items() if value and key != "precision"]:
        raise ValueError(f"{name} holds embeddings already. Leave `{given[0]}` out.")
    embedding.reading.require_applicable(name, "embeddings")
    return _Saved(name, embedding.reading)

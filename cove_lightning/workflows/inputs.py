"""From a source of data to rows, whether it needs an encoder or not."""

from dataclasses import asdict, dataclass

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


def open_source(name: str, embedding: Embedding) -> Source:
    """Saved embeddings, or samples to embed."""
    if not holds_embeddings(name, embedding.reading):
        from cove_lightning.workflows.samples import Samples

        return Samples(name, embedding)
    if given := [key for key, value in asdict(embedding.model).items() if value and key != "precision"]:
        raise ValueError(f"{name} holds embeddings already. Leave `{given[0]}` out.")
    embedding.reading.require_applicable(name, "embeddings")
    return _Saved(name, embedding.reading)

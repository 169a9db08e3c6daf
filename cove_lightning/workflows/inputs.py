"""From a source of data to rows, whether it needs an encoder or not."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from cove_lightning.core import encoder_match
from cove_lightning.data.choices import Choices
from cove_lightning.data.embeddings import Embedded, holds_embeddings, kind_of, read_embeddings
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
    recorded: Mapping[str, Any] | None

    def load(self) -> Embedded:
        found = read_embeddings(self.name, self.choices)
        require_same_encoder(self.recorded, found.encoder, self.name)
        return replace(found, warnings=flag_warnings(found.rows.sample_ids or found.rows.identities, found.flags))


def flag_warnings(names: Sequence[str], flags: Sequence[Sequence[str]]) -> list[str]:
    """A warning for each flag that some rows have."""
    if not any(flags):
        return []
    from cove_lightning.core.doubts import messages

    return messages(names, flags)


def require_same_encoder(recorded: Mapping[str, Any] | None, given: Mapping[str, Any] | None, name: object) -> None:
    """Refuse a source that another encoder embedded, where both are known."""
    if recorded and given and (found := encoder_match.differences(recorded, given)):
        raise ValueError(
            f"{name} was embedded with {given.get('name')}, and cannot be scored against embeddings of "
            f"{recorded.get('name')}: it has {'; '.join(found)}. Embed both with one encoder."
        )


def loaded_rows(source: Source) -> Embedded:
    """A source's rows, where no report will tell of doubtful inputs and so warnings must."""
    found = source.load()
    for warning in found.warnings:
        warnings.warn(warning, stacklevel=2)
    return found


def open_source(
    name: str,
    embedding: Embedding,
    get_encoder: Callable[[], Any] | None = None,
    recorded: Mapping[str, Any] | None = None,
) -> Source:
    """Saved embeddings, or samples to embed.

    Where the encoder is settled already, `get_encoder` gives it, and saved embeddings are held to what is `recorded`.
    """
    if not holds_embeddings(name, embedding.reading):
        from cove_lightning.workflows.samples import Samples

        return Samples(name, embedding, get_encoder)
    require_no_model(name, embedding)
    embedding.reading.require_applicable(name, kind_of(Path(name)))
    return _Saved(name, embedding.reading, recorded)


def require_no_model(name: str, embedding: Embedding) -> None:
    """Refuse an encoder's options where there is nothing to embed."""
    if given := [key for key, value in asdict(embedding.model).items() if value and key != "precision"]:
        raise ValueError(f"{name} holds embeddings already. Leave `{given[0]}` out.")

"""Embedding more data for a saved verifier or gallery, with the encoder that it records."""

from collections.abc import Callable, Mapping
from typing import Any

from cove_lightning.core import versions
from cove_lightning.workflows.inputs import Source, open_source
from cove_lightning.workflows.requests import Embedding, Model, Verifying


def recorded_encoder(description: Mapping[str, Any] | None, named: Model | Verifying) -> Any:
    """The recorded encoder, checked. `named` says where it and its checkpoint are now, and whether its code may run."""
    if description is None:
        raise ValueError(
            "It was made from saved embeddings, so it has no encoder. Give embeddings, or use it from Python."
        )
    from cove_lightning.encoders.loading import load_recorded

    versions.hide_loading_bars()
    return load_recorded(
        description, moved_to=named.encoder, checkpoint=named.checkpoint, trust_remote_code=named.trust_remote_code
    )


def encoder_for(description: Mapping[str, Any] | None, embedding: Embedding) -> Callable[[], Any]:
    """A function that loads the recorded encoder, since saved embeddings need none."""
    return lambda: recorded_encoder(description, embedding.model)


def open_for(description: Mapping[str, Any] | None, name: str, embedding: Embedding) -> Source:
    """A source whose samples the recorded encoder will embed, or did."""
    return open_source(name, embedding, encoder_for(description, embedding), description)

"""A command's work on made-up embeddings, so that what labels decide is refused before any embedding."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from cove_lightning.cli.preparing import silently
from cove_lightning.data.loaded import Embeddings
from cove_lightning.data.source import STAND_IN_WIDTH, Source
from cove_lightning.deploy.deployed import Deployed


def rehearse(work: Callable[..., object], sources: Mapping[str, Source], stored: Deployed | None = None) -> None:
    """Call `work` with stand-ins for the embeddings of each role, unless all are embedded already.

    Args:
        stored: The verifier or gallery for whose encoder's embeddings they must pass.
    """
    encoder, width = (None, STAND_IN_WIDTH) if stored is None else (stored.encoder, stored.width)
    if all(source.is_embedded for source in sources.values()) or (stored is not None and encoder is None):
        return
    stand_ins = {
        role: Embeddings(replace(source.with_stand_ins(width), encoder=encoder)) for role, source in sources.items()
    }
    with silently():
        work(**stand_ins)

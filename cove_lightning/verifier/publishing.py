"""Stored units on the Hub, with a section of the model card that says what they are."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from cove_lightning.hub import card, remote
from cove_lightning.report.render import guarantee, pages
from cove_lightning.report.render.elements import Block, Text
from cove_lightning.verifier.storage import AnyManifest, Format


def push(
    kind: Format[AnyManifest],
    manifest: AnyManifest,
    tensors: Mapping[str, Tensor],
    about: Sequence[Block],
    repo_id: str,
    **how: Any,
) -> remote.Push:
    """Upload units in one commit, without the name of an encoder that lies on the user's disk."""
    from cove_lightning.hub import client

    public = replace(manifest, encoder=remote.without_local_names(manifest.encoder))
    made_by = Text(f"Its embeddings come from {(public.encoder or {}).get('name') or 'its own encoder'}.")
    section = pages.to_markdown([Text(f"COVE {kind.noun}", "heading"), made_by, *about, guarantee.CREDIT])
    return client.push(
        repo_id,
        kind.pack(public, tensors),
        lambda text, _: card.with_section(text, kind.noun, section),
        replaces=kind.units_pattern,
        message=f"Add a COVE {kind.noun}",
        **how,
    )

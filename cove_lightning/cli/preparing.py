"""From the sources that a command has read to their embeddings, under the one encoder that they all need."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from cove_lightning.cli.requests import DEFAULT_DATA, RECORDED, Model, Preparation, Verifying, with_own_checkpoint
from cove_lightning.core import feedback, versions
from cove_lightning.core.feedback import counted
from cove_lightning.core.launch import is_first_rank
from cove_lightning.data.loaded import Embeddings
from cove_lightning.data.source import STAND_IN_WIDTH, Source
from cove_lightning.deploy.deployed import Deployed

DEFAULT_DATA_SIZE = 112
DEFAULT_ENCODERS = {
    "image": "timm/resnet18.a1_in1k",
    "text": "sentence-transformers/all-MiniLM-L6-v2",
    "audio": "microsoft/wavlm-base-plus-sv",
}
IDENTITY_PER_ROW = (
    "Or set `identity_per_row=True` to take each row or file as an identity of its own. That assumes that no two are "
    "of one identity: a duplicate counts as a very close impostor, and a few of them can prevent every match."
)


def fill_caches(
    sources: Mapping[str, Source], options: Preparation, stored: Deployed | None = None, **sides: str | None
) -> dict[str, Callable[[], Source]]:
    """Embed what the cache lacks, on every rank. Return, by role, a function that loads the embedded source.

    Args:
        stored: The verifier or gallery whose encoder must be used.
        sides: By role, the side of all its samples, where that is known.
    """
    loaders: dict[str, Callable[[], Source]] = {role: partial(copy, source) for role, source in sources.items()}
    raw = {role: source for role, source in sources.items() if not source.is_embedded}
    for source in raw.values():
        _announce(source)
    if (encoder := encoder_for(sources, options, stored)) is None:
        return loaders
    from cove_lightning.data.computing import embed

    for role, source in raw.items():
        loaders[role] = embed(source, encoder, options.machine, side=sides.get(role), skip=options.skip_unreadable)
    return loaders


def encoder_for(sources: Mapping[str, Source], options: Preparation, stored: Deployed | None = None) -> Any:
    """Load the one encoder that the sources need, or return None if all hold embeddings already."""
    raw = [source for source in sources.values() if not source.is_embedded]
    if not raw:
        if given := [key for key, value in asdict(options.model).items() if value and key != "precision"]:
            raise ValueError(f"{next(iter(sources.values())).name} holds embeddings already. Leave `{given[0]}` out.")
        return None
    recorded = next((source.encoder for source in sources.values() if source.encoder), None)
    if stored is None and (recorded is None or chosen_options(options.model)):
        return named_encoder(raw[0], options.model)
    return recorded_encoder(recorded if stored is None else stored.encoder, options.model)


def embedded(
    sources: Mapping[str, Source], options: Preparation, stored: Deployed | None = None, **sides: str | None
) -> dict[str, Any]:
    """`fill_caches`, and then on the first rank each role's embeddings. The other ranks get none."""
    loaders = fill_caches(sources, options, stored, **sides)
    return {role: Embeddings(load()) for role, load in loaders.items()} if is_first_rank() else {}


@contextmanager
def silently() -> Iterator[None]:
    """Hide the warnings and the progress of work that is done again in earnest, or whose outcome is told otherwise."""
    with warnings.catch_warnings(action="ignore"), feedback.use_listener(feedback.Feedback()):
        yield


def recorded_encoder(description: Mapping[str, Any] | None, named: Model | Verifying) -> Any:
    """The recorded encoder, checked. `named` says where it and its checkpoint are now, and whether its code may run."""
    if description is None:
        raise ValueError(
            "This verifier or gallery was made from saved embeddings, so it has no encoder. Give embeddings, or use it "
            "from Python."
        )
    from cove_lightning.encoders.loading import load_recorded

    versions.hide_loading_bars()
    name, checkpoint = with_own_checkpoint(named.encoder, named.checkpoint)
    return load_recorded(
        description,
        moved_to=name,
        checkpoint=checkpoint,
        prefix=named.prefix,
        transform=named.transform,
        trust_remote_code=named.trust_remote_code,
    )


def chosen_options(model: Model) -> list[str]:
    """Return the options that were given although a recorded encoder fixes them."""
    return [name for name in RECORDED if getattr(model, name) != getattr(Model, name)]


def _announce(source: Source) -> None:
    from cove_lightning.data.schema import modality_of

    name = " and ".join(filter(None, (source.name, source.description.get("references", {}).get("name"))))
    identities = source.labels.get("identities")
    whose = f" of {counted(len(set(identities)), 'identity')}" if identities else ""
    feedback.say(f"{name}: {counted(len(source), modality_of(source.dataset) + ' sample')}{whose}.")
    if "terms" in source.description:
        feedback.say(source.description["terms"])


def named_encoder(source: Source, model: Model) -> Any:
    """The encoder that the options name, or else the default for the samples of a source."""
    from cove_lightning.data.schema import modality_of
    from cove_lightning.encoders.loading import load_encoder

    settings, modality = asdict(model), modality_of(source.dataset)
    if source.name == DEFAULT_DATA and model.encoder is None:
        settings["image_size"] = model.image_size or DEFAULT_DATA_SIZE
    name = settings.pop("encoder") or DEFAULT_ENCODERS[modality]
    feedback.say(f"Encoder: {name}.")
    versions.hide_loading_bars()
    return load_encoder(name, modality=modality, **settings)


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

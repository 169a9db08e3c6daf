"""An encoder from the user's own function, named as `my_package.models:build`, or from their own module."""

import inspect
import pkgutil
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn

from cove_lightning.core.feedback import counted
from cove_lightning.encoders import preprocessed
from cove_lightning.encoders.backbone import Backbone
from cove_lightning.encoders.checkpoints import Checkpoint
from cove_lightning.encoders.encoder import Encoder
from cove_lightning.encoders.families.dispatch import differing_weights
from cove_lightning.encoders.live import library_of

_NAME = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")
_IMAGENET_CLASSES = (1_000, 11_821, 21_841, 21_843)


class _Holder(Backbone):
    """A module whose `forward` takes what the `Encoder` inside it takes."""

    def forward(self, inputs: Any) -> torch.Tensor:
        embeddings: torch.Tensor = self.model(inputs)
        return embeddings


def is_function(name: object) -> bool:
    """Whether a name is `module:function`. One that starts with `hf-hub:` has a hyphen, and so never is."""
    return isinstance(name, str) and bool(_NAME.fullmatch(name)) and not Path(name).exists()


def load(name: str, checkpoint: Checkpoint | None, transform: Any = None, modality: str | None = None) -> Encoder:
    """Call the function, and load the checkpoint into what it returns."""
    build, state = _function(name), torch.get_rng_state()
    built = build()
    encoder = of_module(built, name, checkpoint, transform, modality)
    if (
        not checkpoint
        and not torch.equal(state, torch.get_rng_state())
        and (random := differing_weights(built, build()))
    ):
        raise ValueError(
            f"{name} leaves {counted(len(random), 'weight')} random, such as {random[0]}. Give the trained ones as "
            "`checkpoint`."
        )
    # An edit that is too slight for the fingerprint must still not be served from the cache.
    with suppress(OSError, TypeError):
        recipe, source = encoder.backbone.recipe, Path(inspect.getfile(build)).read_bytes()
        encoder.backbone.recipe = replace(recipe, configuration=recipe.configuration + sha256(source).hexdigest())
    return encoder


def of_module(module: Any, name: str, checkpoint: Checkpoint | None, transform: Any, modality: str | None) -> Encoder:
    """Return the encoder of a module that we may change, with the checkpoint's weights. Messages call it `name`."""
    if isinstance(transform, str):
        transform = _imported(transform)
    if transform is None:
        encoder = _encoder_of(module, name)
    elif encoders_in(module) or not isinstance(module, nn.Module):
        raise ValueError(f"`transform` is for a torch module that holds no Encoder, which {name} is not. Leave it out.")
    else:
        encoder = Encoder(module, transform=transform, modality=modality or "image")
        _require_embeddings(encoder, name)
    if modality not in (None, encoder.modality):
        raise ValueError(
            f"{name} embeds {encoder.modality}, not {modality}. Give its Encoder that modality, or choose another."
        )
    if checkpoint:
        checkpoint.load_into([module, module.backbone.model] if module is encoder else [module])
    return encoder.eval()


def _require_embeddings(encoder: Encoder, name: str) -> None:
    """Refuse a module and a transform that are still set up for training."""
    module = encoder.backbone.model
    if library_of(module) == "sentence-transformers":
        raise ValueError(f"{name} has its own preprocessing. Leave `transform` out.")
    classes = getattr(module.get_classifier(), "out_features", 0) if library_of(module) == "timm" else 0
    if classes in _IMAGENET_CLASSES:
        raise ValueError(
            f"{name} ends in a classifier, so its output is {classes:,} class scores and no embedding. Create it with "
            "`num_classes=0`, or leave `transform` out."
        )
    if preprocessed.is_random(encoder.backbone):
        raise ValueError("The `transform` is random, so one input would get many embeddings. Give that of evaluation.")


def _imported(name: str) -> Any:
    # `python` looks in the working directory and an installed script does not. Loader workers need it there too.
    if not {"", str(Path.cwd())} & set(sys.path):
        sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"{name} cannot be imported: {error}. Name a module that is installed or in the working directory, without "
            ".py, and then a function in it."
        ) from error


def _function(name: str) -> Callable[[], Any]:
    build: Callable[[], Any] = _imported(name)
    try:
        inspect.signature(build).bind()
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a function or class that can be called with no arguments: {error}.") from None
    return build


def encoders_in(module: Any) -> list[Encoder]:
    """Return the encoders among a module and its submodules."""
    return [each for each in module.modules() if isinstance(each, Encoder)] if isinstance(module, nn.Module) else []


def _encoder_of(built: Any, name: str) -> Encoder:
    if isinstance(built, Encoder):
        return built
    held = encoders_in(built)
    if len(held) != 1:
        raise ValueError(
            f"{name} must give an Encoder, or a module that holds one; found a {type(built).__name__} with "
            f"{len(held)}. For a module of your own, give `transform`, which prepares one input for it."
        )
    inner = held[0].backbone
    if type(built).forward not in (nn.Module.forward, LightningModule.forward):
        recipe = replace(inner.recipe, library="torch", library_version=None, architecture=type(built).__name__)
        return Encoder(_Holder(built, inner.side_steps or inner.steps, recipe))
    used = set(inner.parameters())
    if spare := [weight for weight, each in built.named_parameters() if each not in used]:
        raise ValueError(
            f"{name} has weights outside its Encoder, such as {spare[0]}, which may or may not be part of the "
            f"embedding. Give {type(built).__name__} a forward method, from a batch's inputs to its embeddings."
        )
    return held[0]

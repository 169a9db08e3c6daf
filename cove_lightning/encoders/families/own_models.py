"""An encoder from the user's own function, named as `my_package.models:build`."""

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
from cove_lightning.encoders import checkpoints
from cove_lightning.encoders.backbone import Backbone
from cove_lightning.encoders.encoder import Encoder
from cove_lightning.encoders.families.dispatch import differing_weights

_NAME = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")


class _Holder(Backbone):
    """A module whose `forward` takes what the `Encoder` inside it takes."""

    def forward(self, inputs: Any) -> torch.Tensor:
        embeddings: torch.Tensor = self.model(inputs)
        return embeddings


def is_function(name: object) -> bool:
    """Whether a name is `module:function`. One that starts with `hf-hub:` has a hyphen, and so never is."""
    return isinstance(name, str) and bool(_NAME.fullmatch(name)) and not Path(name).exists()


def load(name: str, checkpoint: Path | None) -> Encoder:
    """Call the function, and load the checkpoint into what it returns."""
    build, state = _function(name), torch.get_rng_state()
    built = build()
    encoder = _encoder_of(built, name)
    if checkpoint:
        modules = [built, built.backbone.model] if built is encoder else [built]
        checkpoints.load_into(modules, checkpoint)
    elif not torch.equal(state, torch.get_rng_state()) and (random := differing_weights(built, build())):
        raise ValueError(
            f"{name} leaves {counted(len(random), 'weight')} random, such as {random[0]}. Give the trained ones as "
            "`checkpoint`."
        )
    # An edit that is too slight for the fingerprint must still not be served from the cache.
    with suppress(OSError, TypeError):
        recipe, source = encoder.backbone.recipe, Path(inspect.getfile(build)).read_bytes()
        encoder.backbone.recipe = replace(recipe, configuration=recipe.configuration + sha256(source).hexdigest())
    return encoder.eval()


def _function(name: str) -> Callable[[], Any]:
    # `python` looks in the working directory and an installed script does not. Loader workers need it there too.
    if not {"", str(Path.cwd())} & set(sys.path):
        sys.path.append(str(Path.cwd()))
    try:
        build: Callable[[], Any] = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"{name} cannot be imported: {error}. Name a module that is installed or in the working directory, without "
            ".py, and then a function in it."
        ) from error
    try:
        inspect.signature(build).bind()
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a function or class that can be called with no arguments: {error}.") from None
    return build


def _encoder_of(built: Any, name: str) -> Encoder:
    if isinstance(built, Encoder):
        return built
    held = [each for each in built.modules() if isinstance(each, Encoder)] if isinstance(built, nn.Module) else []
    if len(held) != 1:
        raise ValueError(
            f"{name} must return an Encoder, or a module that holds one; found a {type(built).__name__} with "
            f"{len(held)}. Return Encoder(model, transform=...), which says how inputs are prepared."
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

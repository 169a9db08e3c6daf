"""Copies of models that are in memory. The user's own model is never changed, and later training changes no copy."""

from copy import copy, deepcopy
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cove_lightning.core.encoder_match import MAKE_ENCODER
from cove_lightning.encoders.modes import evaluating, without_autocast
from cove_lightning.overlap.weights import record_of, remember

_AS_OWN_MODULE = "Give its `transform`, and its own output is taken as the embedding."


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside the wrappers of torch.compile, DDP and Fabric."""
    wrappers = ("OptimizedModule", "DistributedDataParallel", "DataParallel", "_FabricModule")
    while type(model).__name__ in wrappers:
        model = model._orig_mod if type(model).__name__ == wrappers[0] else model.module  # type: ignore[assignment]
    return model


def library_of(model: nn.Module) -> str | None:
    """Return the library whose folder layout a model can be saved in, or None for the user's own module."""
    packages = [kind.__module__.partition(".")[0] for kind in type(model).__mro__]
    if packages[0] == "timm" and hasattr(model, "pretrained_cfg") and hasattr(model, "forward_head"):
        return "timm"
    if "sentence_transformers" in packages and hasattr(model, "encode"):
        return "sentence-transformers"
    return "transformers" if {"transformers", "peft"} & set(packages) and hasattr(model, "save_pretrained") else None


def copy_of(model: nn.Module) -> nn.Module:
    """Return a copy of the user's own module, with the record of the identities that trained it."""
    try:
        twin = deepcopy(model)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"This {type(model).__name__} cannot be copied: {error!s:.200}. Use `Encoder(model, transform=...)`, which "
            "holds the module itself and puts it in evaluation mode."
        ) from error
    remember(twin, record_of(model))
    return twin


def save(model: Any, processor: Any, folder: Path) -> None:
    """Write a library's model as that library does."""
    library = library_of(model)
    if library is None:
        raise ValueError(f"A {type(model).__name__} with no `transform` is no encoder. {MAKE_ENCODER}")
    if library == "transformers" and not hasattr(processor, "save_pretrained"):
        raise ValueError(
            f"A transformers model needs its tokenizer, image processor or feature extractor as `processor`, found "
            f"{processor!r:.60}."
        )
    if library != "transformers" and processor is not None:
        raise ValueError(f"A {library} model has its own preprocessing. Leave `processor` out.")
    if library == "timm":
        _save_timm(model, folder)
        return
    # Saving writes to a model's config, so a twin is saved. It shares the weights, and the card with its trainer.
    shared = chain(model.parameters(), model.buffers(), [getattr(model, "model_card_data", None)])
    twin = deepcopy(model, {id(each): each for each in shared})
    if library == "transformers":
        twin.save_pretrained(str(folder))
        processor.save_pretrained(str(folder))
    else:
        twin.save_pretrained(str(folder), create_model_card=False)


def _save_timm(model: Any, folder: Path) -> None:
    """Save a timm model, and refuse one that timm would not build again from those files."""
    import timm

    if isinstance(model.get_classifier(), nn.Identity):  # people remove it by hand, which leaves `num_classes` stale
        model = copy(model)
        model.num_classes = 0
    try:
        timm.models.save_for_hf(model, str(folder), safe_serialization=True)
        weights = {"source": "", "file": str(folder / "model.safetensors"), "custom_load": False}
        again = timm.create_model(f"local-dir:{folder}", pretrained=True, pretrained_cfg_overlay=weights)
        is_same = _gives_same_features(model, again, timm.data.resolve_model_data_config(again)["input_size"])
    except (AssertionError, RuntimeError, ValueError) as error:
        raise ValueError(f"timm cannot build this model again: {error!s:.200}. {_AS_OWN_MODULE}") from error
    if not is_same:
        raise ValueError(f"This model was changed after timm made it, so its files give another. {_AS_OWN_MODULE}")


def _gives_same_features(model: Any, again: Any, size: tuple[int, ...]) -> bool:
    weight = next(model.parameters())
    image = torch.randn(1, *size, generator=torch.Generator().manual_seed(0), device="cpu").to(weight)
    found = []
    for each in (model, again.to(weight)):
        with evaluating(each), torch.no_grad(), without_autocast(weight.device):
            features = each.forward_features(image)
            found.append(
                torch.cat([features.flatten(), each.forward_head(features, pre_logits=True).flatten()]).float()
            )
    return found[0].shape == found[1].shape and torch.allclose(found[0], found[1], rtol=1e-3, atol=1e-4)

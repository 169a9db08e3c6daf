"""From a repository's files to the family that knows the model."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import torch

from cove_lightning.core.feedback import counted
from cove_lightning.encoders.backbone import Backbone
from cove_lightning.encoders.families import vetting
from cove_lightning.encoders.modes import PrivateRandomness
from cove_lightning.encoders.request import Request

Load = Callable[[Request, dict[str, Any]], Backbone]
_TRANSFORMERS = {"image": "transformers_images", "text": "transformers_texts", "audio": "transformers_audio"}


def build(request: Request) -> Backbone:
    """The model of a request, with every weight trained."""
    repository = request.repository
    if request.timm_name:
        return _without_random_weights(partial(_family("timm_models").load, request, {}), request)
    if repository.find("adapter_config.json") and not repository.find("modules.json"):
        return _without_random_weights(partial(_family("adapters").load, request, _without_adapter), request)
    return _without_adapter(request)


def _without_adapter(request: Request) -> Backbone:
    repository = request.repository
    config, modules = repository.settings("config.json"), repository.settings("modules.json", list)
    if not all(isinstance(module, dict) for module in modules):
        raise ValueError(f"modules.json in {request.location} is damaged. Save or download the model again.")
    if modules and (request.loading_1_record or {}).get("library") == "transformers":
        request.applies_correction(f"The modules.json of {request.location}, which says how it pools, is ignored.")
    elif modules:
        vetting.fetch_settings(request, modules, is_text=True)
        return _without_random_weights(partial(_family("sentence_models").load, request, config), request)
    if "architecture" in config and not (request.modality == "text" and repository.find("open_clip_config.json")):
        return _without_random_weights(partial(_family("timm_models").load, request, config), request)
    if strict := _strict_family(request, config):
        with PrivateRandomness():
            return strict(request, config)
    if not config:
        raise _no_model(request)
    return _transformers_model(request, config, modules)


def _strict_family(request: Request, config: dict[str, Any]) -> Load | None:
    """The families that refuse a checkpoint which does not fit, and so need no second load."""
    repository = request.repository
    if request.loading_1_record:
        return None
    # Many CLIP repositories serve both libraries, and transformers needs no extra.
    stock = config.get("model_type") in ("clip", "siglip") and not config.get("auto_map")
    converted = repository.names is None or repository.listed(r"(model|pytorch_model).*\.(safetensors|bin)")
    for file, family, wanted in (
        ("open_clip_config.json", "open_clip_models", not (stock and converted)),
        ("hyperparams.yaml", "speechbrain_models", "model_type" not in config),
    ):
        if wanted and repository.find(file):
            load: Load = _family(family).load
            return load
    return None


def _transformers_model(request: Request, config: dict[str, Any], modules: list[Any]) -> Backbone:
    families = {modality: _family(name) for modality, name in _TRANSFORMERS.items()}
    model_type = config.get("model_type")
    offered = [modality for modality, family in families.items() if model_type in family.POOLINGS]
    if not offered and not (model_type and request.modality and request.pooling):
        known = ", ".join(dict.fromkeys(kind for family in families.values() for kind in family.POOLINGS))
        raise ValueError(
            f"{request.location} has the model type {model_type}, whose embedding output is not known to COVE. The "
            f"known types are {known}. Give `modality` and `pooling` to choose an output yourself, or wrap your own "
            "module in `Encoder`."
        )
    modality = request.choose_modality(*offered or families)
    # A two-tower model has only its projection to give, whatever a modules.json would say.
    vetting.fetch_settings(request, modules, is_text=modality == "text" and "image" not in offered)
    own_code = vetting.require_trust(request)
    backbone = _without_random_weights(partial(families[modality].load, request, config), request)
    backbone.recipe = replace(backbone.recipe, own_code=own_code)
    return backbone


def _no_model(request: Request) -> ValueError:
    repository = request.repository
    if not repository.is_folder and (repository.commit is None or repository.unknown):
        return repository.not_found()
    graphs = [name for name in repository.names or () if name.endswith(".onnx")]
    return ValueError(
        f"{request.location} has no config.json, open_clip_config.json, hyperparams.yaml or adapter_config.json, so it "
        "is not a model of a known library."
        + (f" Name its ONNX file: {request.location}/{graphs[0]}" if graphs else "")
    )


def _family(name: str) -> Any:
    """Each imports its own library, which takes seconds and may not be installed."""
    return import_module(f"{__package__}.{name}")


def _without_random_weights(load: Callable[[], Backbone], request: Request) -> Backbone:
    """Load a model, and refuse it if a library filled in weights at random. Those differ between two loads."""
    with PrivateRandomness() as private:
        state, backbone = private.generator.get_state(), load()
        # The global generator shows any draw that the private one could not take over.
        if torch.equal(state, private.generator.get_state()) and torch.equal(state, torch.get_rng_state()):
            return backbone
        with warnings.catch_warnings(action="ignore"):
            random = differing_weights(backbone.model, load().model)
    if random:
        raise ValueError(
            f"{request.location} has no trained values for {counted(len(random), 'weight')}, such as {random[0]}, so "
            "its embeddings would be random. Check that its weights file belongs to its config, and that their names "
            "have no prefix."
        )
    return backbone


def differing_weights(first: torch.nn.Module, second: torch.nn.Module) -> list[str]:
    """The names of the parameters that two loads of one model disagree on."""
    again = dict(second.named_parameters())
    return [name for name, each in first.named_parameters() if not each.allclose(again[name], 0, 0, True)]

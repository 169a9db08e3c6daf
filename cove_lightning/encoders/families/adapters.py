"""PEFT adapters, merged into the model that they were trained on."""

import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from cove_lightning.core.feedback import counted
from cove_lightning.encoders.backbone import Backbone, describe_tokenizer
from cove_lightning.encoders.families import vetting
from cove_lightning.encoders.repository import Repository
from cove_lightning.encoders.request import Request

_WRAPPER = "base_model.model."
_TASK_HEADS = ("classifier", "pre_classifier", "score", "qa_outputs")
# PEFT derives some weights of these kinds, so they cannot be told from weights that the file lacks.
_PARTLY_STORED = ("ADALORA", "VERA")
_BASE_FILES = r"(?!adapter_)(.*\.(json|txt|model|py)|model.*\.safetensors)"


class _WithoutHead(nn.Module):
    """Holds a model under the name that a task's model gives it, which an adapter's weights and patterns then use."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.add_module(model.base_model_prefix, model)
        self.config = model.config
        self.is_gradient_checkpointing = False  # or PEFT leaves a hook in the model
        self.get_input_embeddings = model.get_input_embeddings
        self.get_output_embeddings = model.get_output_embeddings


def load(request: Request, load_base: Callable[[Request], Backbone]) -> Backbone:
    """The model that an `adapter_config.json` names, or that lies beside it, with the adapter merged in."""
    adapter = request.repository
    if request.loading_1_record:
        return _under_loading_1(request, load_base)
    request.require_library("peft", "peft", "peft")
    if not (weights := adapter.first("adapter_model.safetensors", "adapter_model.bin")):
        raise ValueError(f"{request.location} has an adapter_config.json, but no adapter_model.safetensors.")
    vetting.fetch_settings(request, [], is_text=False)
    vetting.require_trust(request)
    backbone = _adapted(request, load_base, weights.parent, full_names=True)
    if request.recorded and backbone.weights_hash() != request.recorded.get("weights"):
        with suppress(ValueError):
            earlier = _adapted(request, load_base, weights.parent, full_names=False)
            if earlier.weights_hash() == request.recorded.get("weights"):
                request.warnings.append(
                    f"The adapter in {request.location} is merged without the patterns that name its layers in full, "
                    "as when the verifier was calibrated, so that its decisions stay the same. Calibrate again."
                )
                return earlier
    return backbone


def _adapted(request: Request, load_base: Callable[[Request], Backbone], folder: Path, *, full_names: bool) -> Backbone:
    """The base model with the adapter merged in. Release 0.2 did that without `full_names`."""
    adapter = request.repository
    with _base(request) as base:
        backbone = load_base(replace(request, repository=base, adapter=adapter))
    model = backbone.model
    if backbone.recipe.library == "sentence-transformers":
        model = getattr(model[0], "auto_model", None)
        _require_same_tokenizer(request, backbone)
    if not isinstance(model, transformers.PreTrainedModel):
        raise ValueError(f"{request.location} adapts a {backbone.recipe.library} model. Merge and save it with PEFT.")
    _merge(request, model, folder, full_names=full_names)
    return backbone


def _merge(request: Request, model: Any, folder: Path, *, full_names: bool) -> None:
    import peft

    config = peft.PeftConfig.from_pretrained(str(folder))
    if config.is_prompt_learning:
        raise ValueError(
            f"{request.location} is an adapter of learnt prompts, which cannot be merged into its model. Build it in a "
            "function, and name that as `encoder`."
        )
    config.task_type = None
    # An adapter that was trained under a task's head has the model's own name before each of its weights.
    inner = "" if hasattr(model, model.base_model_prefix) else f"{model.base_model_prefix}."
    stored = peft.load_peft_weights(str(folder), device="cpu")
    under_head = full_names and inner and any(name.startswith(_WRAPPER + inner) for name in stored)
    dropped = "" if under_head else inner
    weights = {_WRAPPER + name.removeprefix(_WRAPPER).removeprefix(dropped): each for name, each in stored.items()}
    kind = peft.PeftType(config.peft_type).value
    merge_it = "Merge it with PEFT's merge_and_unload, and save the model."
    trainable = {name for name, each in model.named_parameters() if each.requires_grad}
    with warnings.catch_warnings(action="ignore"):  # of weights that do not fit, which are refused below
        try:
            wrapped = peft.PeftModel(_WithoutHead(model) if under_head else model, config)
            outcome = peft.set_peft_model_state_dict(wrapped, weights)
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(
                f"The {kind} adapter {request.location} does not fit its base model: {error!s:.300} {merge_it}"
            ) from error
    spare = [name.removeprefix(_WRAPPER).removeprefix(inner) for name in outcome.unexpected_keys]
    vetting.check_unused_weights(request, spare, chosen=False, task_heads=_TASK_HEADS)
    if lacking := [name for name in outcome.missing_keys if "default" in name.split(".")]:
        if kind in _PARTLY_STORED:
            raise ValueError(
                f"{request.location} is an adapter of the kind {kind}, which cannot be checked. {merge_it}"
            )
        raise ValueError(
            f"The adapter {request.location} has no trained values for {counted(len(lacking), 'weight')}, such as "
            f"{lacking[0]}. Check that its weights file belongs to its adapter_config.json."
        )
    wrapped.merge_and_unload()
    for name, each in model.named_parameters():
        each.requires_grad_(name in trainable)


@contextmanager
def _base(request: Request) -> Iterator[Repository]:
    """The model under the adapter. transformers would apply an adapter in the same folder, without checking it."""
    adapter = request.repository
    if not adapter.listed(r"(model|pytorch_model).*\.(safetensors|bin)"):
        settings = adapter.settings("adapter_config.json")
        if not (name := settings.get("base_model_name_or_path")):
            raise ValueError(f"adapter_config.json in {request.location} has no base_model_name_or_path. Add it.")
        yield Repository.open(name, settings.get("revision"))
        return
    pickled = [] if adapter.listed(r"model.*\.safetensors") else adapter.listed(r"pytorch_model.*\.bin")
    with tempfile.TemporaryDirectory(suffix=f"-{Path(request.location).name}") as folder:
        for path in filter(None, map(adapter.find, adapter.listed(_BASE_FILES) + pickled)):
            Path(folder, path.name).symlink_to(path)
        yield Repository.open(folder)


def _under_loading_1(request: Request, load_base: Callable[[Request], Backbone]) -> Backbone:
    """Loading 1 leaves the adapter to transformers, which applies it only if PEFT happens to be installed."""
    with _base(request) as base:
        backbone = load_base(replace(request, repository=base))
    if backbone.weights_hash() != (request.loading_1_record or {}).get("weights"):
        return load_base(request)
    request.applies_correction(f"The adapter in {request.location} is not applied.")
    return backbone


def _require_same_tokenizer(request: Request, backbone: Backbone) -> None:
    if path := request.repository.find("tokenizer_config.json"):
        own = transformers.AutoTokenizer.from_pretrained(
            request.location, revision=request.commit, trust_remote_code=request.trust_remote_code
        )
        if describe_tokenizer(own, 0)["tokenizer"] != backbone.recipe.preprocessing.get("tokenizer"):
            raise ValueError(
                f"{path.name} in {request.location} describes another tokenizer than its base model's. Save the "
                "adapter with sentence-transformers, which then keeps both."
            )

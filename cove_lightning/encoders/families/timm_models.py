"""timm's image models."""

import re
import traceback
from pathlib import Path
from typing import Any

import timm
from torch import Tensor

from cove_lightning.encoders.backbone import Backbone, Recipe, Steps, channels_last, pool_tokens, stack_by_shape
from cove_lightning.encoders.families import vetting
from cove_lightning.encoders.request import Request


class TimmBackbone(Backbone):
    """`pooled` is the model's own output without its classifier, and `projection` keeps CLIP's last layer."""

    # What the config changes of the registered architecture. timm 1.0.19 forgets it once the model is built.
    model_args: dict[str, Any] | None = None

    def forward(self, inputs: Tensor) -> Tensor:
        pooling, inputs = self.recipe.pooling or "", channels_last(inputs)
        if pooling in ("pooled", "projection"):
            return super().forward(inputs)
        features = self.model.forward_features(inputs)
        if features.ndim == 4:
            last = str(getattr(self.model, "output_fmt", "")).endswith("NHWC")
            return pool_tokens(features.flatten(1, 2) if last else features.flatten(2).mT, pooling)
        return pool_tokens(
            features if pooling == "cls" else features[:, getattr(self.model, "num_prefix_tokens", 0) :], pooling
        )

    def save(self, folder: Path) -> None:
        timm.models.save_for_hf(self.model, str(folder), model_args=self.model_args, safe_serialization=True)


def load(request: Request, config: dict[str, Any]) -> Backbone:
    """The model that a timm `config.json` describes, or else timm's own registry."""
    modality = request.choose_modality("image")
    if request.timm_name:
        known = timm.get_pretrained_cfg(request.timm_name)
        config = {
            "architecture": known.architecture,
            "num_classes": known.num_classes,
            "pretrained_cfg": known.to_dict(),
        }
    pretrained, stored = config.get("pretrained_cfg", config), config["architecture"].split(".")[0]
    tag = pretrained.get("tag", "")
    pooling = _pooling(request, stored, tag, config)
    architecture = _architecture(request, stored, tag, config)

    arguments: dict[str, Any] = {} if pooling == "projection" else {"num_classes": 0}
    if request.image_size and pretrained.get("fixed_input_size"):
        own = (config.get("model_args") or {}).get("img_size") or pretrained["input_size"][1:]
        request.require_resizable(own)
        arguments["img_size"] = request.image_size
    if architecture != stored:
        arguments["act_layer"] = "quick_gelu"
    model = _create(request, arguments)
    model.pretrained_cfg["architecture"] = architecture
    if pooling == "cls" and getattr(model, "cls_token", None) is None:
        raise ValueError(f"{request.location} has no class token. Choose the pooling pooled, mean or max.")
    if not request.timm_name:
        spare = vetting.foreign_to(model, vetting.stored_names(request.repository))
        vetting.check_unused_weights(request, spare, chosen=request.pooling is not None, task_heads=("AuxLogits",))

    data = timm.data.resolve_model_data_config(model)
    if request.height_and_width:
        data["input_size"] = (data["input_size"][0], *request.height_and_width)
    data["crop_pct"] = request.crop or data["crop_pct"]
    if request.keeps_whole_image:
        data |= {"crop_pct": 1.0, "crop_mode": "squash"}
    recipe = Recipe(
        library="timm",
        architecture=architecture,
        modality=modality,
        pooling=pooling,
        image_size=request.image_size,
        crop=request.crop,
        preprocessing={
            key: data[key] for key in ("input_size", "interpolation", "mean", "std", "crop_pct", "crop_mode")
        },
        configuration=repr(model) + str(getattr(model, "global_pool", "")),
    )
    backbone = TimmBackbone(model, Steps(timm.data.create_transform(**data), stack_by_shape), recipe)
    backbone.model_args = {key: arguments.get(key, own) for key, own in (config.get("model_args") or {}).items()}
    return backbone


def _create(request: Request, arguments: dict[str, Any]) -> Any:
    pinned = f"{request.location}@{request.commit}" if request.commit else None
    if request.timm_name and pinned:
        arguments = arguments | {"pretrained_cfg_overlay": {"hf_hub_id": pinned}}
    elif not pinned and (weights := request.repository.find("model.safetensors")):
        # timm 1.0.19 takes any weights in a folder for a pickle, but reads a file that is named by its suffix.
        arguments = arguments | {"pretrained_cfg_overlay": {"source": "", "file": str(weights), "custom_load": False}}
    name = request.timm_name or (f"hf-hub:{pinned}" if pinned else f"local-dir:{request.location}")
    try:
        return timm.create_model(name, pretrained=True, **arguments)
    except RuntimeError as error:
        if all(frame.name != "load_state_dict" for frame in traceback.extract_tb(error.__traceback__)):
            raise
        raise ValueError(f"The weights of {request.location} do not fit its config.json: {error!s:.300}") from error


def _pooling(request: Request, architecture: str, tag: str, config: dict[str, Any]) -> str:
    """The pooling asked for, by default the one that gives the makers' own output."""
    name, outputs = f"{architecture}.{tag}", config.get("num_classes")
    # A model that was trained against texts keeps its projection where a classifier would be.
    projects = re.search("clip|_pe_core_", name) and "_in1" not in tag and _has_published_head(name, outputs)
    # timm averages DINOv3's patches, where its makers take the class token. A tuned one keeps what it was tuned with.
    by_token = "dinov3" in architecture and not outputs
    own = "projection" if projects else "cls" if by_token else "pooled"
    offered = dict.fromkeys((own, "pooled", "cls", "mean", "max"))
    overlooked = own == "cls" or (own == "projection" and ("clip" not in name or "ft_" in tag))
    # A description names its pooling even where that was the default.
    by_default = request.pooling is None or (request.loading_1_record and request.pooling == "pooled")
    fault = f"The makers of {request.location} embed with the pooling {own}, and not with pooled."
    if overlooked and by_default and not request.applies_correction(fault):
        return "pooled"
    return request.choose_pooling(*offered)


def _architecture(request: Request, stored: str, tag: str, config: dict[str, Any]) -> str:
    """Return the architecture to build. For CLIP weights that were trained with QuickGELU, that is timm's twin."""
    twin = stored.replace("_clip_", "_clip_quickgelu_")
    # A model that was tuned from those weights was tuned with GELU.
    if twin == stored or not _has_published_head(f"{twin}.{tag}", config.get("num_classes")):
        return stored
    fault = f"{request.location} is built with GELU, but these weights were trained with QuickGELU."
    if tag == "openai" and request.pooling == "pooled":
        request.warnings.append(f"{fault} That is how the paper ran them. The timm name {twin}.{tag} matches them.")
        return stored
    return twin if request.applies_correction(fault) else stored


def _has_published_head(name: str, outputs: int | None) -> bool:
    """A model that was tuned from a published one keeps its tag, but not the size of its last layer."""
    return bool(outputs) and name in timm.list_pretrained() and outputs == timm.get_pretrained_cfg(name).num_classes

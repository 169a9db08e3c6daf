"""timm's image models."""

import warnings
from pathlib import Path
from typing import Any

import timm
from torch import Tensor

from cove_lightning.encoders.backbone import (
    Backbone,
    Recipe,
    Request,
    Steps,
    channels_last,
    pool_tokens,
    stack_by_shape,
)


class TimmBackbone(Backbone):
    """`pooled` is the model's own output without its classifier, and `projection` keeps CLIP's last layer."""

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
        timm.models.save_for_hf(self.model, str(folder), safe_serialization=True)


def load(request: Request, config: dict[str, Any]) -> Backbone:
    """The model that a timm `config.json` describes."""
    modality = request.modality_among("image")
    pretrained, architecture = (
        config.get("pretrained_cfg", config),
        (request.timm_name or config["architecture"]).split(".")[0],
    )
    tag = pretrained.get("tag", "")
    # An untuned CLIP keeps its projection where a classifier would be.
    projects = "clip" in f"{architecture}.{tag}" and "ft_" not in tag and "_in1" not in tag
    projects = projects and _has_published_head(f"{architecture}.{tag}", config.get("num_classes"))
    pooling = request.pooling_among(*(["projection"] if projects else []), "pooled", "cls", "mean", "max")
    if projects and tag.startswith("openai") and architecture.startswith("vit") and "quickgelu" not in architecture:
        warnings.warn(
            f"{request.location} is built with GELU, but OpenAI trained these weights with QuickGELU. The timm name "
            f"with `_clip_quickgelu_` in it matches them.",
            stacklevel=3,
        )

    arguments: dict[str, Any] = {} if pooling == "projection" else {"num_classes": 0}
    if request.image_size and pretrained.get("fixed_input_size"):
        arguments["img_size"] = request.image_size
    place = f"hf-hub:{request.location}@{request.commit}" if request.commit else f"local-dir:{request.location}"
    if request.timm_name:
        arguments["pretrained_cfg_overlay"] = {"hf_hub_id": place.removeprefix("hf-hub:")}
    model = timm.create_model(request.timm_name or place, pretrained=True, **arguments)
    if pooling == "cls" and getattr(model, "cls_token", None) is None:
        raise ValueError(f"{request.location} has no class token. Choose the pooling pooled, mean or max.")

    data = timm.data.resolve_model_data_config(model)
    if request.image_size:
        data["input_size"] = (data["input_size"][0], request.image_size, request.image_size)
    data["crop_pct"] = request.crop or data["crop_pct"]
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
    return TimmBackbone(model, Steps(timm.data.create_transform(**data), stack_by_shape), recipe)


def _has_published_head(name: str, outputs: int | None) -> bool:
    """A model that was tuned from a published one keeps its tag, but not the size of its last layer."""
    return bool(outputs) and name in timm.list_pretrained() and outputs == timm.get_pretrained_cfg(name).num_classes

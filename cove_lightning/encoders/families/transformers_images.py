"""transformers' image models."""

import inspect
import re
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor

from cove_lightning.encoders.backbone import Backbone, Steps, channels_last, pool_tokens, stack_by_shape
from cove_lightning.encoders.families import transformers_base as base
from cove_lightning.encoders.request import Request

_TOKENS, _MAPS, _TOWERS = ("cls", "mean", "max", "pooled"), ("pooled", "max"), ("projection", "pooled")
# The poolings of each model type, its default first.
POOLINGS = {
    **dict.fromkeys(("vit", "deit", "dinov2", "dinov2_with_registers", "dinov3_vit"), _TOKENS),
    "ijepa": ("mean", "max", "cls", "pooled"),
    "swinv2": (*_MAPS, "mean", "cls"),
    "vit_mae": _TOKENS[:3],
    **dict.fromkeys(("resnet", "regnet", "convnext", "convnextv2", "swin"), _MAPS),
    **dict.fromkeys(("clip", "siglip"), _TOWERS),
}
ANY_POOLING = _TOKENS
_CLASS_TOKEN = re.compile(r"(.*\.)?(cls|class)_?(token|emb)\w*")
_OTHER_TOKENS = re.compile(r"(.*\.)?(dist|distillation|reg|register|storage)_tokens?")
_SETTINGS = ("size", "crop_size", "crop_pct", "resample", "image_mean", "image_std", "rescale_factor")
_STEPS = ("do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_pad")


@dataclass(frozen=True)
class Pixels:
    """An image through its processor. With `whole`, it is resized to that height and width in place of any crop."""

    processor: Any
    whole: tuple[int, int] | None = None

    def __call__(self, image: Any) -> Tensor:
        left_out = {}
        if self.whole:  # some processors, such as ResNet's, take no height and width
            image = image.resize(self.whole[::-1], Image.Resampling(self.processor.resample))
            left_out = {step: False for step in ("do_resize", "do_center_crop") if getattr(self.processor, step, None)}
        pixels: Tensor = self.processor(images=[image], return_tensors="pt", **left_out)["pixel_values"][0]
        return pixels


class ImageBackbone(base.TransformersBackbone):
    """`pooled` is the library's `pooler_output`. `mean` and `max` are over patches."""

    leading_tokens = 0

    def forward(self, inputs: Tensor) -> Tensor:
        pooling = self.recipe.pooling or ""
        tower = getattr(self.model, "vision_model", self.model)
        run = self.model.get_image_features if pooling == "projection" else tower
        resizable = self.recipe.image_size and (
            tower is not self.model or "interpolate_pos_encoding" in inspect.signature(tower.forward).parameters
        )
        output = run(pixel_values=channels_last(inputs), **({"interpolate_pos_encoding": True} if resizable else {}))
        if pooling in _TOWERS:
            return base.features(output).flatten(1)
        states = output.last_hidden_state
        if states.ndim == 4:
            return pool_tokens(states.flatten(2).mT, pooling)
        return pool_tokens(states if pooling == "cls" else states[:, self.leading_tokens :], pooling)


def load(request: Request, config: dict[str, Any]) -> Backbone:
    """An image model, or the image tower of a CLIP-like one."""
    model_type = config["model_type"]
    pooling = request.choose_pooling(*POOLINGS.get(model_type, ANY_POOLING))
    request.refuse_options("crop", because="keeps its image processor's own, and only timm models take one")
    # MAE hides most patches even in evaluation mode.
    model = base.load_model(request, pooling, POOLINGS, **({"mask_ratio": 0.0} if model_type == "vit_mae" else {}))
    processor = base.pretrained(transformers.AutoImageProcessor, request)
    at_own_size = Pixels(processor)
    if isinstance(request.image_size, int):
        processor = base.pretrained(
            transformers.AutoImageProcessor, request, **_resized(processor.to_dict(), request.image_size)
        )
    settings = processor.to_dict()
    if whole := request.height_and_width if request.keeps_whole_image else None:
        size = {"height": whole[0], "width": whole[1]}
        settings |= {"size": size, "do_resize": True, "do_center_crop": False, "crop_size": None, "crop_pct": None}
    preprocessing = {key: settings[key] for key in (*_SETTINGS, *_STEPS) if settings.get(key) is not None}
    leading = _leading_tokens(request, model, at_own_size, pooling, preprocessing)
    recipe = base.recipe(
        model, processor, modality="image", pooling=pooling, image_size=request.image_size, preprocessing=preprocessing
    )
    backbone = ImageBackbone(model, Steps(Pixels(processor, whole), stack_by_shape), recipe)
    backbone.leading_tokens = leading
    return backbone


def _leading_tokens(request: Request, model: Any, pixels: Pixels, pooling: str, preprocessing: dict[str, Any]) -> int:
    """How many learnt tokens come before the patches. Where loading 1 miscounts them, `preprocessing` is told."""
    tower, config = getattr(model, "vision_model", model), model.config
    weights = dict(tower.named_parameters())
    class_tokens, others = (
        sum(each.numel() // max(each.shape[-1], 1) for name, each in weights.items() if kind.fullmatch(name))
        for kind in (_CLASS_TOKEN, _OTHER_TOKENS)
    )
    if pooling == "cls" and not class_tokens:
        request.refuse(
            f"{request.location} has no class token, so cls is only its first patch.", 'Set `pooling="mean"`.'
        )
    assumed = {"swin": 0, "deit": 2}.get(config.model_type, 1 + getattr(config, "num_register_tokens", 0))
    if pooling not in ("mean", "max") or class_tokens + others == assumed:
        return assumed
    with torch.no_grad():
        states = tower(pixel_values=pixels(Image.new("RGB", (64, 64)))[None]).last_hidden_state
    # A convolutional network gives a map, from which nothing is cut.
    if states.ndim == 4 or not request.applies_correction(
        f"The {pooling} of {request.location} is not over exactly its patches."
    ):
        return assumed
    preprocessing["leading_tokens"] = class_tokens + others
    return class_tokens + others


def _resized(settings: dict[str, Any], side: int) -> dict[str, Any]:
    """Processor settings that end at `side` pixels and crop the same share."""
    if not settings.get("do_center_crop"):
        return {"size": dict.fromkeys(settings["size"], side)}
    factor = side / settings["crop_size"]["height"]
    size = {key: round(value * factor) for key, value in settings["size"].items()}
    return {"size": size, "crop_size": {"height": side, "width": side}}

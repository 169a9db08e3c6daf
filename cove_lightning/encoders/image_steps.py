"""An image transform of torchvision or timm as plain data, and the transform that such data stands for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import torch


class _Step(msgspec.Struct, tag_field="step", frozen=True, omit_defaults=True):
    """One step. `functional` is torchvision's module of that name."""


class Resize(_Step, tag="resize", frozen=True):
    """To a height and a width, or with one number the short side to that."""

    size: list[int]
    interpolation: Literal["nearest", "nearest-exact", "bilinear", "bicubic", "box", "hamming", "lanczos"]
    max_size: int | None = None
    antialias: bool = True

    def apply(self, functional: Any, image: Any) -> Any:
        mode = functional.InterpolationMode(self.interpolation)
        return functional.resize(image, self.size, mode, self.max_size, self.antialias)


class CenterCrop(_Step, tag="center_crop", frozen=True):
    size: list[int]

    def apply(self, functional: Any, image: Any) -> Any:
        return functional.center_crop(image, self.size)


class Grayscale(_Step, tag="grayscale", frozen=True):
    channels: Literal[1, 3]

    def apply(self, functional: Any, image: Any) -> Any:
        return functional.rgb_to_grayscale(image, self.channels)


class ToTensor(_Step, tag="to_tensor", frozen=True):
    """To channels, rows and columns: as bytes, or as floats from 0 to 255 or to 1."""

    values: Literal["bytes", "0 to 255", "0 to 1"]

    def apply(self, functional: Any, image: Any) -> Any:
        pixels = image if isinstance(image, torch.Tensor) else functional.pil_to_tensor(image)
        if self.values == "0 to 1" and not pixels.is_floating_point():
            return pixels.float().div(255)
        return pixels if self.values == "bytes" else pixels.float()


class Normalize(_Step, tag="normalize", frozen=True):
    mean: list[float]
    std: list[float]

    def apply(self, functional: Any, image: Any) -> Any:
        return functional.normalize(image, self.mean, self.std)


Step = Resize | CenterCrop | Grayscale | ToTensor | Normalize
_LIBRARIES = ("torchvision", "timm", "open_clip")
_TO_TENSOR: dict[str, Any] = {
    **dict.fromkeys(("ToTensor", "MaybeToTensor", "to_tensor", "ConvertImageDtype"), "0 to 1"),
    **dict.fromkeys(("PILToTensor", "MaybePILToTensor", "pil_to_tensor", "ToImage"), "bytes"),
}
# Every image is RGB by the time that a transform gets it.
_IDLE = ("RGB", "MaybeConvertMode", "_convert_to_rgb", "ToPureTensor")


@dataclass(frozen=True)
class ImageSteps:
    """The transform that applies steps in order."""

    steps: list[Step]

    def __call__(self, image: Any) -> torch.Tensor:
        from torchvision.transforms import functional

        for step in self.steps:
            image = step.apply(functional, image)
        return torch.as_tensor(image)


def steps_of(transform: Callable[[Any], Any]) -> list[Step]:
    """Translate one of the usual evaluation transforms, or raise a `ValueError` that names the step in the way."""
    given: Any = transform
    owner = given if hasattr(given, "__qualname__") else type(given)
    name = owner.__name__ if owner.__module__.startswith((*_LIBRARIES, "torch.nn")) else None
    if isinstance(given, ImageSteps):
        return given.steps
    if name in ("Compose", "Sequential"):
        return [step for each in getattr(given, "transforms", given) for step in steps_of(each)]
    if name == "ImageClassification":  # what torchvision's weights.transforms() returns
        resize = Resize(given.resize_size, given.interpolation.value, None, bool(given.antialias))
        return [resize, CenterCrop(given.crop_size), ToTensor("0 to 1"), Normalize(given.mean, given.std)]
    if name == "Resize" and given.size is not None:
        return [Resize(_listed(given.size), _mode_name(given.interpolation), given.max_size, bool(given.antialias))]
    if name == "CenterCrop":
        return [CenterCrop(_listed(given.size))]
    if name == "Grayscale":
        return [Grayscale(given.num_output_channels)]
    if name == "Normalize":
        return [Normalize(_listed(given.mean), _listed(given.std))]
    if name == "ToDtype" and given.dtype in (torch.float32, torch.uint8):
        return [ToTensor("bytes" if given.dtype == torch.uint8 else "0 to 1" if given.scale else "0 to 255")]
    if name in _TO_TENSOR:
        return [ToTensor(_TO_TENSOR[name])]
    if name in _IDLE:
        return []
    raise ValueError(
        f"its transform has the step {owner.__name__}, which cannot be written down. Make the transform a Compose of "
        "torchvision's Resize, CenterCrop, Grayscale, ToTensor and Normalize, and move any other work into the "
        "module's forward"
    )


def _listed(values: Any) -> list[Any]:
    return list(torch.as_tensor(values, dtype=None if isinstance(values, int) else _kind(values)).flatten().tolist())


def _kind(values: Any) -> torch.dtype:
    return torch.float64 if torch.as_tensor(values).is_floating_point() else torch.int64


def _mode_name(interpolation: Any) -> Any:
    """Return the name of torchvision's or Pillow's interpolation."""
    names = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
    return names[interpolation] if isinstance(interpolation, int) else getattr(interpolation, "value", interpolation)

"""Noticing that a model has changed: a quick snapshot of its tensors, and its embeddings of a few fixed inputs.

Stored verifiers are compared on those inputs, so the inputs must stay as they are.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from PIL import Image
from torch import Tensor, nn

from cove_lightning.core import versions
from cove_lightning.core.devices import CPU
from cove_lightning.core.encoder_match import fixed_bytes, same_fingerprint, sketch
from cove_lightning.encoders.backbone import Backbone, Recipe
from cove_lightning.encoders.modes import PrivateRandomness, new_tensors_on, without_autocast
from cove_lightning.encoders.preprocessor import is_out_of_memory

# How far a unit embedding may move between machines. Processors round a resized image's pixels differently, and
# accelerators multiply float32 with fewer bits.
_TOLERANCE = {"text": 0.001, "audio": 0.001, "image": 0.015}
_ACCELERATOR_TOLERANCE = 0.03
_LOWERED_TOLERANCE = 0.15
_REPEATS = 3
_TEXTS = (
    "where is the parcel that i sent",
    "  Zoë's CAFÉ, No. 42:\tthe Quick brown fox paid $1,305.79 (twice)?! Привет 水 ",
    " ".join(f"Line {line} of a long letter." for line in range(80)),
)


def fingerprint(backbone: Backbone, device: torch.device) -> dict[str, Any]:
    """The fingerprint of a model in evaluation mode. Each input is embedded alone, and without mixed precision."""
    recipe = backbone.recipe
    tolerance = _TOLERANCE[recipe.modality] if device.type == "cpu" else _ACCELERATOR_TOLERANCE
    if backbone.weights_dtype in (torch.float16, torch.bfloat16) or versions.matmul_precision(cuda=False) == "bf16":
        tolerance = _LOWERED_TOLERANCE
    # Libraries add and drop index buffers between releases, so only a user's own are held to the bit.
    exact = {"tolerance": tolerance, "buffers": backbone.buffers_hash() if recipe.is_own else None}
    sides = [backbone.of_side(side) for side in backbone.side_steps] or [backbone]

    def measure() -> dict[str, Any]:
        return {"sketches": [_sketch(side, each, device) for side in sides for each in fixed_inputs(recipe)], **exact}

    found = measure()
    # A transform that augments at random gives nothing that can be compared.
    if recipe.is_own and not all(same_fingerprint(found, measure()) for _ in range(_REPEATS)):
        found["sketches"] = [None] * len(found["sketches"])
    return found


def _sketch(backbone: Backbone, item: Any, device: torch.device) -> str | None:
    """A sketch of the embedding, or of the transform's output where a user's own model cannot take this input."""
    output, _ = try_embedding(backbone, item, device)
    parts = output.values() if isinstance(output, Mapping) else [output]
    values = [each.cpu().double().flatten() for each in parts if isinstance(each, Tensor) and not each.is_meta]
    return sketch(torch.cat(values).numpy()) if values else None


def try_embedding(backbone: Backbone, item: Any, device: torch.device) -> tuple[Any, bool]:
    """The output of the last step that could take a decoded input, and whether that step was the model."""
    output = None
    try:
        with torch.no_grad(), without_autocast(device), PrivateRandomness(seed=0):
            with new_tensors_on(CPU):
                output = backbone.steps.collate([backbone.steps.transform(item)])
            with new_tensors_on(device):
                output = backbone(move_data_to_device(backbone.cast(output), device))
    except Exception as error:  # a user's own code may take only the inputs that it was written for
        if is_out_of_memory(error):
            raise
        return output, False
    return output, True


def fixed_inputs(recipe: Recipe) -> Iterator[Any]:
    """Three unrelated inputs of a model's modality."""
    if recipe.modality == "text":
        yield from _TEXTS
    elif recipe.modality == "image":
        # Wide, tall and square, so that any resizing, crop or flip shows. The grain is there because models
        # magnify a rounding error in an area of one colour.
        for width, height, cell in ((331, 250, 23), (190, 281, 11), (224, 224, 45)):
            grain = fixed_bytes(f"image {cell}", height * width * 3).reshape(height, width, 3)
            colours = grain[np.arange(height) // cell][:, np.arange(width) // cell]
            yield Image.fromarray(colours // 2 + grain // 2)
    else:
        for seconds, pitch, loudness in ((1, 140, 0.5), (2, 410, 0.05), (3, 95, 0.2)):
            time = np.arange(max(seconds * recipe.sampling_rate, recipe.shortest_clip)) / recipe.sampling_rate
            noise = fixed_bytes(f"clip {pitch}", len(time)) / 255 - 0.5
            sweep = np.sin(2 * np.pi * pitch * time * (1 + time)) * np.sin(7 * time)
            yield (loudness * (sweep + 0.3 * noise)).astype(np.float32)


class Snapshot:
    """Which modules and tensors a model has, and how often each tensor has been written to.

    Fused optimisers and edits of `.data` write without counting, so the first value of each tensor is watched too.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        # torch's own iterators build every name, at many times the cost of reading these.
        self._registries = [
            registry.values()
            for each in model.modules()
            for registry in (each._modules, each._parameters, each._buffers)
        ]
        self._members = list(chain.from_iterable(self._registries))  # held, so that no new object takes one's id
        self._tensors = [each for each in self._members if isinstance(each, Tensor)]
        self._marks = self._read_marks() if all(map(_can_be_watched, self._tensors)) else None
        views = defaultdict(list)
        for tensor in filter(Tensor.numel, self._tensors if self._marks else ()):
            views[tensor.device, tensor.dtype].append(tensor.detach().as_strided((1,), (1,)))
        self._first_values = [(group, torch.cat(group)) for group in views.values()]

    def is_current(self, model: nn.Module) -> bool:
        """Whether the model is as it was. Never so for tensors that cannot be watched, such as inference tensors."""
        if model is not self._model or self._marks is None or self._marks != self._read_marks():
            return False
        return all(torch.equal(torch.cat(group), values) for group, values in self._first_values)

    def _read_marks(self) -> list[int]:
        members = map(id, chain.from_iterable(self._registries))
        return [*members, *map(Tensor.data_ptr, self._tensors), *map(attrgetter("_version"), self._tensors)]


def _can_be_watched(tensor: Tensor) -> bool:
    """Inference tensors count no writes, and sparse, sharded or meta ones have no plain memory to point at."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not (tensor.is_inference() or tensor.is_meta or tensor.is_quantized)

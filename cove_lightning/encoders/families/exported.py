"""A user's own module that was saved as ONNX: writing its preprocessing down, and loading both without its code."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from cove_lightning.core.encoder_match import OPTIONS
from cove_lightning.encoders import image_steps
from cove_lightning.encoders.backbone import Recipe, Steps, stack_by_shape
from cove_lightning.encoders.families import onnx_texts
from cove_lightning.encoders.families.onnx_graphs import FILE, Graph, OnnxBackbone, SavedOnnx
from cove_lightning.encoders.fingerprint import fixed_inputs
from cove_lightning.encoders.request import Request, steps_for

OUTPUT = "embeddings"


class ExportedBackbone(OnnxBackbone):
    """It has the description of the module that it was exported from, so a verifier of either takes the other."""

    saved: SavedOnnx

    def forward(self, inputs: Any) -> Tensor:
        embeddings: Tensor = self.model(inputs, OUTPUT)
        return embeddings

    def weights_hash(self) -> str:
        assert self.saved.module is not None
        return self.saved.module.weights

    def buffers_hash(self) -> str:
        assert self.saved.module is not None
        return self.saved.module.buffers

    def described(self, folder: Path) -> SavedOnnx:
        write_preprocessing(self.steps, self.recipe, folder)
        return self.saved


def write_preprocessing(steps: Steps, recipe: Recipe, folder: Path) -> dict[str, Any]:
    """Return a module's preprocessing as plain data, and write the files of any tokenizer or processor.

    Raises:
        ValueError: With a clause that says why it cannot be written down, and what to do.
    """
    transform: Any = steps.transform
    if check := steps.check_tokens if hasattr(steps.check_tokens, "tokenizer") else None:
        check.tokenizer.save_pretrained(folder)
        return {"max_tokens": check.most, "lower_case": check.cleaned("A") == "a"}
    if hasattr(transform, "processor"):  # of a transformers model inside the module
        transform.processor.save_pretrained(folder)
        return {"processor": {name: value for name, value in vars(transform).items() if name != "processor"}}
    if recipe.modality == "image":
        return {"steps": msgspec.to_builtins(image_steps.steps_of(transform))}
    if recipe.modality == "audio" and _keeps_the_samples(transform, recipe):
        return {}
    way_on = {
        "text": "Let the module hold an Encoder from load_encoder, whose tokenizer is then saved",
        "audio": "Make the transform `torch.from_numpy`, and compute any features in the module's forward",
    }
    raise ValueError(f"its transform is code, which cannot be written down. {way_on[recipe.modality]}")


def _keeps_the_samples(transform: Callable[[Any], Any], recipe: Recipe) -> bool:
    return all(
        isinstance(found := transform(clip), Tensor | np.ndarray) and np.array_equal(found, clip)
        for clip in fixed_inputs(recipe)
    )


def load(request: Request, graph: Graph, version: str) -> ExportedBackbone:
    """The exported module of a request, whose options are those that it was saved with."""
    saved = request.saved_onnx
    assert saved is not None
    assert saved.module is not None
    recipe = Recipe(
        library="onnxruntime",
        library_version=version,
        architecture=saved.module.architecture,
        preprocessing=saved.module.preprocessing,
        sampling_rate=saved.module.sampling_rate,
        configuration=f"{saved.digest} {saved.preprocessing}",
        is_exported=True,
        **{key: getattr(request, key) for key in OPTIONS},
    )
    backbone = ExportedBackbone(graph, _steps(request, saved.preprocessing), recipe)
    backbone.saved = saved
    return backbone


def _steps(request: Request, stated: dict[str, Any]) -> Steps | dict[str, Steps]:
    if request.modality == "text":
        cleaned: Callable[[str], str] = str.lower if stated.get("lower_case") else str
        tokens = onnx_texts.Tokens(onnx_texts.tokenizer_of(request, FILE), "", stated["max_tokens"], cleaned)
        return steps_for(request.prompts(), lambda prompt: replace(tokens, prompt=prompt).steps())
    if "processor" in stated:
        return Steps(_with_processor(request, stated["processor"]), stack_by_shape)
    if request.modality == "audio":
        return Steps(torch.tensor, stack_by_shape)
    try:
        return Steps(image_steps.ImageSteps(msgspec.convert(stated["steps"], list[image_steps.Step])), stack_by_shape)
    except (msgspec.ValidationError, KeyError) as error:
        raise ValueError(
            f"The preprocessing of {request.location} is damaged, or of a later release: {error}."
        ) from None


def _with_processor(request: Request, settings: dict[str, Any]) -> Any:
    import transformers

    from cove_lightning.encoders.families import transformers_audio, transformers_base, transformers_images

    if request.modality == "audio":
        extractor = transformers_base.pretrained(transformers.AutoFeatureExtractor, request)
        return transformers_audio.Features(extractor, settings["fixed_length"])
    processor = transformers_base.pretrained(transformers.AutoImageProcessor, request)
    return transformers_images.Pixels(processor, settings["whole"] and tuple(settings["whole"]))

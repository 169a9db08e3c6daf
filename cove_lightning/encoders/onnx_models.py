"""ONNX files of image and speaker models, run by ONNX Runtime on the CPU."""

from dataclasses import asdict
from functools import cached_property
from hashlib import file_digest, sha256
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cove_lightning.encoders import onnx_inputs
from cove_lightning.encoders.backbone import Backbone, Recipe, Steps, stack_by_shape
from cove_lightning.encoders.request import Request

_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}


class _Graph(nn.Module):
    """An ONNX file with one input. Its session cannot be pickled, so each process opens its own."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "session"}

    @cached_property
    def session(self) -> Any:
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = torch.get_num_threads(), 3
        return onnxruntime.InferenceSession(str(self.path), settings, providers=["CPUExecutionProvider"])

    @property
    def shape(self) -> list[int | None]:
        """Of the input, with None where any length will do."""
        return [each if isinstance(each, int) and each > 0 else None for each in self.session.get_inputs()[0].shape]

    def forward(self, inputs: Tensor, output: str) -> Tensor:
        (entry,), shape = self.session.get_inputs(), self.shape
        if inputs.ndim == 2 and len(shape) == 3:  # some models take a waveform as one channel
            inputs = inputs[:, None]
        if inputs.ndim != len(shape) or any(
            own not in (None, given) for own, given in zip(shape[1:], inputs.shape[1:], strict=True)
        ):
            raise ValueError(
                f"{self.path.name} takes the shape {tuple(entry.shape)}, and the stated `preprocessing` gives "
                f"{tuple(inputs.shape)}."
            )
        arrays, size, parts = inputs.float().cpu().numpy().astype(_TYPES[entry.type]), shape[0] or len(inputs), []
        for start in range(0, len(arrays), size):
            part = arrays[start : start + size]
            # A model with a fixed batch is given repeats to fill it.
            (found,) = self.session.run([output], {entry.name: np.resize(part, (size, *part.shape[1:]))})
            parts.append(torch.tensor(found[: len(part)]))
        embeddings = torch.cat(parts).to(inputs.device)
        return embeddings.flatten(1) if sum(each > 1 for each in embeddings.shape[1:]) == 1 else embeddings


class OnnxBackbone(Backbone):
    """`pooling` is the name of one of the model's outputs."""

    digest: str

    def forward(self, inputs: Tensor) -> Tensor:
        last = self.recipe.preprocessing.get("layout") == "nhwc"
        embeddings: Tensor = self.model(inputs.permute(0, 2, 3, 1) if last else inputs, self.recipe.pooling)
        return embeddings

    def weights_hash(self) -> str:
        return self.digest

    def save(self, folder: Path) -> None:
        raise ValueError(f"An ONNX model cannot change, so there is nothing to save. Copy {self.model.path}.")


def load(request: Request, name: str) -> Backbone:
    """The model in one file of a repository."""
    for module in ("onnxruntime", "onnx"):
        request.require(module, "onnx", "onnxruntime onnx kaldi-native-fbank")
    import onnxruntime

    request.leave_out("crop", because="is given whole images")
    if not (path := request.repository.find(name)):
        raise ValueError(f"{request.location} has no file {name}.")
    graph = _Graph(path)
    try:
        digest, inputs = _digest(request, name, path), graph.session.get_inputs()
    except Exception as error:  # protobuf and ONNX Runtime have error classes of their own
        raise ValueError(f"{name} cannot be read as an ONNX model: {error!s:.300}") from error
    if len(inputs) != 1 or inputs[0].type not in _TYPES:
        found = ", ".join(f"{each.name} ({each.type})" for each in inputs)
        raise ValueError(f"{name} takes {found}. Only models with one input of floats, an image or a clip, can be run.")
    outputs = [each.name for each in graph.session.get_outputs()]
    if len(outputs) > 1 and request.pooling is None:
        raise ValueError(f"{name} has the outputs {', '.join(outputs)}. Name the embedding as `pooling`.")
    transform = onnx_inputs.stated(request.preprocessing, graph.shape, request.image_size)
    if isinstance(transform, onnx_inputs.Filterbanks):
        request.require("kaldi_native_fbank", "onnx", "kaldi-native-fbank")
    rate = getattr(transform, "rate", 16_000)
    recipe = Recipe(
        library="onnxruntime",
        library_version=onnxruntime.__version__,  # its builds are packages of different names
        architecture="onnx",
        modality=request.modality_among("image" if isinstance(transform, onnx_inputs.Pixels) else "audio"),
        pooling=request.pooling_among(*outputs),
        preprocessing=asdict(transform),
        sampling_rate=rate,
        shortest_clip=rate // 10,
    )
    backbone = OnnxBackbone(graph, Steps(transform, stack_by_shape), recipe)
    backbone.digest = digest
    return backbone


def _digest(request: Request, name: str, path: Path) -> str:
    """Of the file and of those that hold its weights, which this also fetches."""
    import onnx

    weights = onnx.load(path, load_external_data=False).graph.initializer
    others = sorted({entry.value for each in weights for entry in each.external_data if entry.key == "location"})
    digest = sha256()
    for file in (name, *(str(PurePosixPath(name).with_name(other)) for other in others)):
        if not (found := request.repository.find(file)):
            raise ValueError(f"its weights are in {file}, which is not there")
        with found.open("rb") as stream:
            digest.update(file_digest(stream, "sha256").digest())
    return digest.hexdigest()

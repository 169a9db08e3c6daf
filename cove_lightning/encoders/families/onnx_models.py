"""ONNX files of image and speaker models, run by ONNX Runtime on the CPU."""

from dataclasses import asdict
from functools import cached_property
from hashlib import file_digest, sha256
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cove_lightning.encoders.backbone import Backbone, Recipe, Steps, stack_by_shape
from cove_lightning.encoders.families import onnx_inputs
from cove_lightning.encoders.request import Request

_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}
_REARRANGING = ("Identity", "Cast", "Transpose", "Reshape")
# A shift or a divisor of at least this is meant for pixels of 0 to 255.
_OF_BYTES = 16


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
            parts.append(torch.from_numpy(found[: len(part)]))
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
    transform = onnx_inputs.stated(request.preprocessing, graph.shape, request.height_and_width)
    if isinstance(transform, onnx_inputs.Filterbanks):
        request.require("kaldi_native_fbank", "onnx", "kaldi-native-fbank")
    if isinstance(transform, onnx_inputs.Pixels):
        _require_one_scaling(request, name, path, inputs[0].name, transform)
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


def _require_one_scaling(request: Request, name: str, path: Path, entry: str, stated: onnx_inputs.Pixels) -> None:
    """Refuse to centre or scale pixels for a model that does so itself, as those converted from MXNet do."""
    shifts, divides = _own_scaling(path, entry)
    is_divided = np.max(stated.std) >= _OF_BYTES
    if not ((shifts and np.max(stated.mean) >= _OF_BYTES) or ((shifts or divides) and is_divided)):
        return
    fault = f"{name} scales its own pixels, so the stated `preprocessing` scales them twice."
    if request.recorded is None:
        raise ValueError(f'{fault} Give `preprocessing="mean=0,std=1,channels={stated.channels}"`.')
    request.warnings.append(f"{fault} It is kept, so that decisions stay the same. Calibrate again with mean=0,std=1.")


def _own_scaling(path: Path, entry: str) -> tuple[bool, bool]:
    """Whether a graph's first steps subtract a mean from its input, and whether they divide it, as bytes need."""
    import onnx

    graph = onnx.load(path, load_external_data=False).graph
    constants = {each.name: each for each in graph.initializer if not each.external_data}
    shifts = divides = False
    for node in graph.node:  # each comes after those that it reads
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = node.attribute[0].t
        if entry not in node.input:
            continue
        operands = [constants[each] for each in node.input if each in constants and not constants[each].external_data]
        if node.op_type in ("Add", "Sub", "Mul", "Div") and operands:
            size = float(np.abs(onnx.numpy_helper.to_array(operands[0])).mean())
            shifts |= node.op_type in ("Add", "Sub") and size >= _OF_BYTES
            divides |= size >= _OF_BYTES if node.op_type == "Div" else node.op_type == "Mul" and size <= 1 / _OF_BYTES
            if size > 1 and node.op_type == "Mul":  # it makes bytes of inputs that are scaled already
                break
        elif node.op_type not in _REARRANGING:
            continue
        entry = node.output[0]
    return shifts, divides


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

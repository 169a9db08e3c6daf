"""Running an ONNX file on the CPU, and saving it again."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import file_digest, sha256
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cove_lightning.encoders.backbone import Backbone
from cove_lightning.encoders.repository import Repository

FILE = "model.onnx"
FLOATS = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}
_TYPES = FLOATS | {"tensor(int64)": np.int64, "tensor(int32)": np.int32, "tensor(uint8)": np.uint8}


class Graph(nn.Module):
    """An ONNX file. Its session cannot be pickled, so each process opens its own.

    Attributes:
        paths: The file, and then those that hold its weights.
        digest: A hash of them all.
    """

    def __init__(self, repository: Repository, name: str) -> None:
        super().__init__()
        if not (path := repository.find(name)):
            raise ValueError(f"{repository.location} has no file {name}.")
        try:
            self.paths = [path, *_weights_files(repository, name, path)]
            self.inputs = {each.name: each.type for each in self.session.get_inputs()}
        except Exception as error:  # protobuf and ONNX Runtime have error classes of their own
            raise ValueError(f"{name} cannot be read as an ONNX model: {error!s:.300}") from error
        self.outputs = {each.name: len(each.shape) for each in self.session.get_outputs()}
        digest = sha256()
        for each in self.paths:
            with each.open("rb") as stream:
                digest.update(file_digest(stream, "sha256").digest())
        self.digest = digest.hexdigest()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "session"}

    @cached_property
    def session(self) -> Any:
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = torch.get_num_threads()
        settings.log_severity_level = 3
        return onnxruntime.InferenceSession(str(self.paths[0]), settings, providers=["CPUExecutionProvider"])

    @property
    def shape(self) -> list[int | None]:
        """The shape of the first input, with None where any length will do."""
        return [each if isinstance(each, int) and each > 0 else None for each in self.session.get_inputs()[0].shape]

    def forward(self, inputs: Tensor | Mapping[str, Tensor], output: str) -> Tensor:
        given = inputs if isinstance(inputs, Mapping) else {next(iter(self.inputs)): self._fitted(inputs)}
        arrays = {name: _as_array(given[name], _TYPES[kind]) for name, kind in self.inputs.items()}
        first = next(iter(given.values()))
        size, parts = self.shape[0] or len(first), []
        for start in range(0, len(first), size):
            # A model with a fixed batch is given repeats to fill it.
            feed = {
                name: np.resize(each[start : start + size], (size, *each.shape[1:])) for name, each in arrays.items()
            }
            parts.append(torch.from_numpy(self.session.run([output], feed)[0][: len(first) - start]))
        return torch.cat(parts).to(first.device)

    def _fitted(self, inputs: Tensor) -> Tensor:
        shape = self.shape
        if inputs.ndim == 2 and len(shape) == 3:  # some models take a waveform as one channel
            inputs = inputs[:, None]
        if inputs.ndim != len(shape) or any(
            own not in (None, given) for own, given in zip(shape[1:], inputs.shape[1:], strict=True)
        ):
            raise ValueError(
                f"{self.paths[0].name} takes the shape {tuple(self.session.get_inputs()[0].shape)}, and the stated "
                f"`preprocessing` gives {tuple(inputs.shape)}."
            )
        return inputs


class OnnxBackbone(Backbone):
    """`pooling` is the name of one of the model's outputs."""

    def forward(self, inputs: Any) -> Tensor:
        last = self.recipe.preprocessing.get("layout") == "nhwc"
        embeddings: Tensor = self.model(inputs.permute(0, 2, 3, 1) if last else inputs, self.recipe.pooling)
        return embeddings.flatten(1) if sum(each > 1 for each in embeddings.shape[1:]) == 1 else embeddings

    def weights_hash(self) -> str:
        return str(self.model.digest)

    def save(self, folder: Path) -> "SavedOnnx":
        graph, *weights = self.model.paths
        for path, name in ((graph, FILE), *((each, each.name) for each in weights)):
            shutil.copyfile(path, folder / name)
        return self.described(folder)

    def described(self, folder: Path) -> "SavedOnnx":
        """Return what cove_encoder.json says of the model, and write any files of its preprocessing."""
        return SavedOnnx(self.model.digest, self.save_preprocessing(folder))

    def save_preprocessing(self, folder: Path) -> dict[str, Any]:
        """Return the preprocessing as plain data, and write any files that it needs."""
        return self.recipe.preprocessing


@dataclass(frozen=True)
class Module:
    """What the description of a user's own module holds. Its export goes on answering to that."""

    architecture: str
    weights: str
    buffers: str
    preprocessing: dict[str, Any]
    sampling_rate: int


@dataclass(frozen=True)
class SavedOnnx:
    """What cove_encoder.json holds of an encoder that is saved as model.onnx.

    Attributes:
        digest: The hash of the ONNX file and of its weights' files.
        module: The module that it was exported from, if we exported it.
    """

    digest: str
    preprocessing: dict[str, Any] = field(default_factory=dict)
    module: Module | None = None


def _as_array(values: Tensor, kind: Any) -> np.ndarray:
    return (values.float() if values.is_floating_point() else values).cpu().numpy().astype(kind)


def _weights_files(repository: Repository, name: str, path: Path) -> list[Path]:
    """Return the files that hold an ONNX file's weights, which this also fetches."""
    import onnx

    weights = onnx.load(path, load_external_data=False).graph.initializer
    paths = []
    for other in sorted({entry.value for each in weights for entry in each.external_data if entry.key == "location"}):
        file = str(PurePosixPath(name).with_name(other))
        if not (found := repository.find(file)):
            raise ValueError(f"its weights are in {file}, which is not there")
        paths.append(found)
    return paths

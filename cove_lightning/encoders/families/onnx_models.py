"""Loading an ONNX file, and the preprocessing that the user states for an image or speaker model."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np
import torch
from torch import Tensor

from cove_lightning.encoders.backbone import Backbone, Recipe, Steps, stack_by_shape
from cove_lightning.encoders.families import exported, onnx_texts
from cove_lightning.encoders.families.onnx_graphs import FLOATS, Graph, OnnxBackbone
from cove_lightning.encoders.request import Request

_REARRANGING = ("Identity", "Cast", "Transpose", "Reshape")
# A shift or a divisor of at least this is meant for pixels of 0 to 255.
_OF_BYTES = 16
_EXAMPLES = (
    'For ArcFace it is `preprocessing="mean=127.5,std=127.5,channels=rgb"`, with mean=0,std=1 if the model scales its '
    "own pixels, and for WeSpeaker "
    '`preprocessing="features=fbank,window=hamming"`.'
)
_Kind = TypeVar("_Kind")
_Colour = float | tuple[float, float, float]
_Rate = Annotated[int, msgspec.Meta(ge=1000, le=768_000)]


@dataclass(frozen=True)
class Pixels:
    """An image, stretched to `size` as OpenCV's `resize` does. `mean` and `std` are in the order of `channels`."""

    mean: _Colour
    std: _Colour
    channels: Literal["rgb", "bgr"]
    layout: Literal["nchw", "nhwc"]
    size: tuple[int, int]

    def __post_init__(self) -> None:
        if not (np.isfinite([*np.ravel(self.mean), *np.ravel(self.std)]).all() and np.min(self.std) >= 1):
            raise ValueError("mean and std are for pixels of 0 to 255, so multiply those for 0 to 1 by 255")

    def __call__(self, image: Any) -> Tensor:
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].float()
        pixels = torch.nn.functional.interpolate(pixels, self.size, mode="bilinear")[0].round()
        pixels = pixels.flip(0) if self.channels == "bgr" else pixels
        return (pixels - torch.tensor(self.mean).view(-1, 1, 1)) / torch.tensor(self.std).view(-1, 1, 1)


@dataclass(frozen=True)
class Waveform:
    """A clip's samples, between -1 and 1 before they are multiplied by `scale`."""

    features: Literal["waveform"]
    rate: _Rate = 16_000
    scale: float = 1.0

    def __call__(self, clip: np.ndarray) -> Tensor:
        return torch.tensor(clip) * self.scale


@dataclass(frozen=True)
class Filterbanks:
    """Kaldi's log mel filterbanks, of 25 ms in every 10 ms and without dither."""

    features: Literal["fbank"]
    window: Literal["hamming", "povey", "hanning"]
    bins: Annotated[int, msgspec.Meta(ge=3, le=512)]
    rate: _Rate = 16_000
    scale: float = 32_768.0
    subtract_mean: bool = True

    def __call__(self, clip: np.ndarray) -> Tensor:
        import kaldi_native_fbank

        settings = kaldi_native_fbank.FbankOptions()
        settings.frame_opts.samp_freq, settings.frame_opts.window_type = self.rate, self.window
        settings.frame_opts.dither, settings.mel_opts.num_bins = 0, self.bins
        bank = kaldi_native_fbank.OnlineFbank(settings)
        bank.accept_waveform(self.rate, (clip * self.scale).tolist())
        bank.input_finished()
        frames = torch.from_numpy(np.stack([bank.get_frame(frame) for frame in range(bank.num_frames_ready)]))
        return frames - frames.mean(dim=0) if self.subtract_mean else frames


def parse_preprocessing(
    given: str | Mapping[str, Any] | None, shape: Sequence[int | None], image_size: tuple[int, int] | None
) -> Pixels | Waveform | Filterbanks:
    """The preprocessing from the user's words, and from what the shape of the model's input leaves no doubt of."""
    if not given:
        raise ValueError(f"An ONNX file does not say how its inputs are prepared, so state that. {_EXAMPLES}")
    values = dict(given) if isinstance(given, Mapping) else _parsed(given)
    if values.get("features") == "waveform":
        return _checked(Waveform, values)
    if "features" in values:
        return _checked(Filterbanks, {"bins": shape[-1]} | values)
    if len(shape) != 4:
        raise ValueError(f"The model's input has {len(shape)} axes, and a batch of images has 4. {_EXAMPLES}")
    layout = values.get("layout") or {(True, False): "nchw", (False, True): "nhwc"}.get((shape[1] == 3, shape[3] == 3))
    size = image_size or tuple(shape[1:3] if layout == "nhwc" else shape[2:])
    if layout and None in size and "size" not in values:
        raise ValueError("The model takes images of any size, so give the one that it was trained on as `image_size`.")
    return _checked(Pixels, {"layout": layout, "size": size} | values)


def _parsed(text: str) -> dict[str, Any]:
    """From `name=value` pairs, between commas or spaces. A word without a name is one more value of the last name."""
    values: dict[str, list[str]] = {}
    name = ""
    for word in text.lower().replace(",", " ").split():
        if "=" in word:
            name, word = word.split("=", 1)
        values.setdefault(name or word, []).append(word)
    return {name: words[0] if len(words) == 1 else words for name, words in values.items()}


def _checked(kind: type[_Kind], values: dict[str, Any]) -> _Kind:
    known = list(kind.__annotations__)
    try:
        if extra := [name for name in values if name not in known]:
            raise ValueError(f"{extra[0]} is not one of {', '.join(known)}")
        return msgspec.convert({name: each for name, each in values.items() if each is not None}, kind, strict=False)
    except (msgspec.ValidationError, ValueError) as error:
        reason = str(error).replace("`", "").replace("$.", "")
        raise ValueError(f"`preprocessing` cannot be used: {reason}. {_EXAMPLES}") from None


def load(request: Request, name: str) -> Backbone:
    """The model in one file of a repository."""
    for module in ("onnxruntime", "onnx"):
        request.require_library(module, "onnx", "onnxruntime onnx kaldi-native-fbank")
    import onnxruntime

    graph, saved = Graph(request.repository, name), request.saved_onnx
    version = onnxruntime.__version__  # its builds are packages of different names
    if saved and saved.digest != graph.digest:
        raise ValueError(f"{name} in {request.location} is not the file that was saved there. Save or copy it again.")
    if saved and saved.module:
        return exported.load(request, graph, version)
    request.refuse_options("crop", because="is given whole images")
    if "input_ids" in graph.inputs:
        return onnx_texts.load(request, name, graph, version)
    if len(graph.inputs) != 1 or not set(graph.inputs.values()) <= set(FLOATS):
        found = ", ".join(f"{entry} ({kind})" for entry, kind in graph.inputs.items())
        raise ValueError(
            f"{name} takes {found}. Only models with one input of floats, an image or a clip, or with a tokenizer's "
            "input_ids, can be run."
        )
    if len(graph.outputs) > 1 and request.pooling is None:
        raise ValueError(f"{name} has the outputs {', '.join(graph.outputs)}. Name the embedding as `pooling`.")
    stated = request.preprocessing or (saved and saved.preprocessing) or None
    transform = parse_preprocessing(stated, graph.shape, request.height_and_width)
    if isinstance(transform, Filterbanks):
        request.require_library("kaldi_native_fbank", "onnx", "kaldi-native-fbank")
    if isinstance(transform, Pixels):
        _require_one_scaling(request, name, graph.paths[0], next(iter(graph.inputs)), transform)
    rate = getattr(transform, "rate", 16_000)
    recipe = Recipe(
        library="onnxruntime",
        library_version=version,
        architecture="onnx",
        modality=request.choose_modality("image" if isinstance(transform, Pixels) else "audio"),
        pooling=request.choose_pooling(*graph.outputs),
        preprocessing=asdict(transform),
        sampling_rate=rate,
        shortest_clip=rate // 10,
    )
    return OnnxBackbone(graph, Steps(transform, stack_by_shape), recipe)


def _require_one_scaling(request: Request, name: str, path: Path, entry: str, stated: Pixels) -> None:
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

"""Saving a user's own module as ONNX, and checking that the file embeds as the module does."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cove_lightning.core.encoder_match import OPTIONS
from cove_lightning.encoders.backbone import Backbone
from cove_lightning.encoders.families import exported, onnx_models
from cove_lightning.encoders.families.onnx_graphs import FILE, Graph, Module, SavedOnnx
from cove_lightning.encoders.fingerprint import fixed_inputs
from cove_lightning.encoders.modes import PrivateRandomness
from cove_lightning.encoders.repository import Repository
from cove_lightning.encoders.request import Request

# How far an embedding may move, as a share of its length. The fingerprint of a text model allows no more.
TOLERANCE = {"text": 0.001, "audio": 0.001, "image": 0.005}
_MOST_BYTES_IN_ONE_FILE = 1_500_000_000


class _ByName(nn.Module):
    """A backbone that takes its tensors one by one, as ONNX gives them. `constants` are its batch's other values."""

    def __init__(self, backbone: Backbone, names: Sequence[str] | None, constants: Mapping[str, Any]) -> None:
        super().__init__()
        self.backbone = backbone
        self.names = names
        self.constants = constants

    def forward(self, *tensors: Tensor) -> Tensor:
        inputs = tensors[0] if self.names is None else dict(zip(self.names, tensors, strict=True), **self.constants)
        embeddings: Tensor = self.backbone(inputs)
        return embeddings


def export(backbone: Backbone, folder: Path, samples: Sequence[Any]) -> SavedOnnx:
    """Write model.onnx and the files of its preprocessing, and return what cove_encoder.json says of them.

    Args:
        samples: Decoded inputs on which to check the file, beside a few fixed ones.
    """
    recipe = backbone.recipe
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise ValueError(
            "Your own module is saved as ONNX, which needs the onnx extra: `pip install onnxscript onnxruntime`."
        )
    try:
        preprocessing = exported.write_preprocessing(backbone.steps, recipe, folder)
        module = deepcopy(backbone).cpu().float().eval()
        inputs = [*fixed_inputs(recipe), *_photo(recipe.modality), *samples]
        with PrivateRandomness(seed=0):
            batches = [module.steps.collate([module.steps.transform(each)] * 2) for each in inputs]
        _write_graph(module, batches, folder / FILE)
        own = Module(
            recipe.architecture,
            backbone.weights_hash(),
            backbone.buffers_hash(),
            recipe.preprocessing,
            recipe.sampling_rate,
        )
        repository = Repository.open(str(folder))
        saved = SavedOnnx(Graph(repository, FILE).digest, preprocessing, own)
        options = {key: getattr(recipe, key) for key in OPTIONS}
        _require_same(module, onnx_models.load(Request(repository, saved_onnx=saved, **options), FILE), inputs)
    except ValueError as error:
        raise ValueError(f"{recipe.architecture} cannot be saved as ONNX: {str(error).rstrip('.')}.") from error
    return saved


def _photo(modality: str) -> list[Any]:
    """Return a real photograph for an image model, since the fixed images are only patches of noise."""
    from matplotlib import cbook
    from PIL import Image

    path = Path(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))
    return [Image.open(path).convert("RGB")] if modality == "image" and path.is_file() else []


def _write_graph(module: Backbone, batches: Sequence[Any], path: Path) -> None:
    """Export with a free batch size, and with every other axis free on which the example batches differ."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    first = batches[0]
    names = [key for key, each in first.items() if isinstance(each, Tensor)] if isinstance(first, Mapping) else None
    constants = {key: each for key, each in first.items() if key not in names} if names else {}
    examples = [[batch] if names is None else [batch[name] for name in names] for batch in batches]
    free = tuple(
        {
            axis: torch.export.Dim.DYNAMIC
            for axis in range(alike[0].ndim)
            if axis == 0 or len({each.shape[axis] for each in alike}) > 1
        }
        for alike in zip(*examples, strict=True)
    )
    try:
        with _quietly():
            program = torch.onnx.export(
                _ByName(module, names, constants).eval(),
                tuple(examples[0]),
                input_names=names or ["inputs"],
                output_names=[exported.OUTPUT],
                dynamic_shapes=(free,),
                dynamo=True,
                verbose=False,
            )
    except Exception as error:  # the exporter has many errors of its own, and passes on the module's
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ValueError(
            f"torch cannot export it: {cause:.300}. Keep Python branches on values, and NumPy, out of its forward. Or "
            "publish without `encoder`, and share the module's code and checkpoint yourself"
        ) from error
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # each node has a stack trace, with this machine's paths
    is_large = sum(each.nbytes for each in module.parameters()) > _MOST_BYTES_IN_ONE_FILE
    program.save(path, external_data=is_large)


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide the exporter's advice, which is about our call and not the user's."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _require_same(module: Backbone, loaded: Backbone, inputs: Sequence[Any]) -> None:
    """Refuse a file whose embeddings are not the module's, alone or in a batch of three."""
    sides = [(module.of_side(side), loaded.of_side(side)) for side in module.side_steps] or [(module, loaded)]
    for own, other in sides:
        for number, item in enumerate(inputs):
            count = 1 + 2 * (number % 2)
            with torch.no_grad():
                expected = own(own.steps.collate([own.steps.transform(item)]))
                try:
                    found = other(other.steps.collate([other.steps.transform(item)] * count))
                except Exception as error:  # ONNX Runtime has error classes of its own
                    raise ValueError(
                        f"the file fails on an input that the module takes ({error!s:.200}). If inputs differ in size, "
                        "bring them to one in the transform"
                    ) from error
            moved = float((found - expected).norm(dim=1).max() / expected.norm())
            if not moved <= TOLERANCE[module.recipe.modality]:
                raise ValueError(
                    f"the file's embeddings differ from the module's by {moved:.1%} of their length. Check that the "
                    "module and its transform do nothing at random, and keep no state between calls"
                )

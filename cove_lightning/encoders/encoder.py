"""`Encoder`: any model, as a LightningModule whose steps feed `COVECallback`."""

import json
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from cove_lightning.core import options
from cove_lightning.encoders import inputs as reading
from cove_lightning.encoders.backbone import Backbone, EachAlone, Recipe

OPTIONS_FILE = "cove_encoder.json"
SAVED_OPTIONS = ("modality", "pooling", "image_size", "crop", "prompt")
_AUTOCAST = {"32-true": None, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


@dataclass(frozen=True)
class Preprocessor:
    """The steps before the model. Loader workers get this, and not the encoder."""

    decode: Callable[[Any], Any]
    collate: Callable[[list[Any]], Any]

    def read(self, source: Any, name: object) -> Any:
        """One decoded input, or a ValueError that names it."""
        try:
            return self.decode(source)
        except Exception as error:  # decoders raise all sorts on damaged files
            raise ValueError(f"Cannot read {name}: {str(error).rstrip('.')}.") from error


class Encoder(LightningModule):
    """A model with its preprocessing. `load_encoder` makes one from a name; this constructor wraps your own module.

    It starts in evaluation mode. To fine-tune it, hold it in your own LightningModule and call `train()`.

    Args:
        model: From a batch of preprocessed inputs to `(batch, width)` embeddings.
        transform: From one RGB `PIL` image, text or float32 mono clip to a tensor, or a mapping of keyword tensors.
        modality: `image`, `text` or `audio`.
        sampling_rate: The rate to which clips are resampled.
        precision: `32-true`, `bf16-mixed` or `16-mixed`.
        name: What reports call it.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        transform: Callable[[Any], Any] | None = None,
        modality: str = "image",
        sampling_rate: int = 16_000,
        precision: str = "32-true",
        name: str | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(model, Backbone):
            if transform is None:
                raise ValueError("Your own module needs a `transform`, from one input to its tensor.")
            modality = options.choice("modality", modality, options.MODALITIES)
            recipe = Recipe(
                library="torch", architecture=type(model).__name__, modality=modality, sampling_rate=sampling_rate
            )
            model = Backbone(model, EachAlone(transform), recipe)
        self.backbone = model
        self.modality = model.recipe.modality
        self._precision = options.precision(precision)
        self._origin: dict[str, Any] = {"name": name or model.recipe.architecture, "local": False}
        self.eval()

    @property
    def preprocessor(self) -> Preprocessor:
        """Decoding and batching."""
        recipe = self.backbone.recipe
        audio = partial(reading.read_audio, rate=recipe.sampling_rate, shortest=recipe.shortest_clip)
        decoders: dict[str, Callable[[Any], Any]] = {
            "image": reading.read_image,
            "text": reading.read_text,
            "audio": audio,
        }
        return Preprocessor(decoders[self.modality], self.backbone.preprocess)

    @property
    def _weights_device(self) -> torch.device:
        """`device` goes stale when the model is moved on its own, or by a parent that is not Lightning's."""
        return next((each.device for each in self.parameters()), self.device)

    def preprocess(self, samples: Sequence[Any]) -> Any:
        """What `forward` takes, from paths, bytes, `PIL` images or texts."""
        steps = self.preprocessor
        names = [
            each if isinstance(each, os.PathLike | str) and self.modality != "text" else f"sample {row}"
            for row, each in enumerate(samples)
        ]
        return steps.collate([steps.read(each, name) for each, name in zip(samples, names, strict=True)])

    def forward(self, inputs: Any) -> Tensor:
        """Embeddings of shape `(batch, width)`."""
        if isinstance(inputs, list) and isinstance(inputs[0], Mapping) and "rows" in inputs[0]:
            order = torch.cat([part["rows"] for part in inputs]).argsort()
            return torch.cat([self(part["inputs"]) for part in inputs])[order]
        lowered = _AUTOCAST[self._precision]
        with nullcontext() if lowered is None else torch.autocast(self._weights_device.type, dtype=lowered):
            embeddings = self.backbone(inputs)
        if not isinstance(embeddings, Tensor) or embeddings.ndim != 2:
            found = tuple(embeddings.shape) if isinstance(embeddings, Tensor) else type(embeddings).__name__
            raise ValueError(f"The model must return a tensor of shape (batch, width), found {found}. Pool its output.")
        return embeddings

    def embed(self, samples: Sequence[Any], *, batch_size: int = 32) -> Tensor:
        """Float32 embeddings of paths, bytes, `PIL` images or texts, in evaluation mode and without gradients."""
        if isinstance(samples, str | bytes | os.PathLike) or not len(samples):
            raise ValueError("embed takes a list with at least one sample.")
        samples, modes = list(samples), {module: module.training for module in self.modules()}
        self.eval()
        try:
            # Some models draw random numbers even in evaluation mode.
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                batches = (
                    self.preprocess(samples[start : start + batch_size]) for start in range(0, len(samples), batch_size)
                )
                return torch.cat(
                    [self(self.transfer_batch_to_device(each, self._weights_device, 0)).float() for each in batches]
                )
        finally:
            for module, training in modes.items():
                module.training = training

    def validation_step(self, batch: Mapping[str, Any], batch_idx: int = 0, dataloader_idx: int = 0) -> dict[str, Any]:
        """The mapping that `COVECallback` reads, from a batch of `IdentityDataModule`."""
        labels = {key: value for key, value in batch.items() if key != "inputs"}
        return labels | {"embeddings": torch.empty(0, 1) if batch["inputs"] is None else self(batch["inputs"])}

    test_step = validation_step

    @property
    def description(self) -> dict[str, Any]:
        """What reports and verifiers record: the model's origin, how it embeds, and a hash of its weights now."""
        recipe = self.backbone.recipe
        fields = {key: getattr(recipe, key) for key in ("library", "architecture", *SAVED_OPTIONS, "preprocessing")}
        extra = {
            "library_version": version(recipe.library),
            "precision": self._precision,
            "weights": _weights_hash(self.backbone),
        }
        description: dict[str, Any] = json.loads(json.dumps(self._origin | fields | extra))
        return description

    def save_pretrained(self, folder: str | os.PathLike[str]) -> Path:
        """Write the model and its options to a folder that `load_encoder` reads back, and return the folder."""
        folder = Path(folder).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        chosen = {key: getattr(self.backbone.recipe, key) for key in SAVED_OPTIONS}
        # Written aside first, so that a failure cannot leave half a file where a whole one was.
        with tempfile.TemporaryDirectory(dir=folder, prefix=".partial") as aside:
            self.backbone.save(Path(aside))
            Path(aside, OPTIONS_FILE).write_text(json.dumps({"format_version": 1, **chosen}, indent=1))
            for draft in sorted(path for path in Path(aside).rglob("*") if path.is_file()):
                target = folder / draft.relative_to(aside)
                target.parent.mkdir(parents=True, exist_ok=True)
                draft.replace(target)
        return folder


def _weights_hash(module: nn.Module) -> str:
    """A hash of the values alone, because libraries rename and reorder weights between releases."""
    tensors = (each for each in module.state_dict().values() if isinstance(each, Tensor) and each.is_floating_point())
    digests = sorted(
        sha256(each.detach().float().cpu().contiguous().numpy().data).digest() for each in tensors if each.numel()
    )
    return sha256(b"".join(digests)).hexdigest()

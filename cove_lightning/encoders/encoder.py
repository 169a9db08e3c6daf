"""`Encoder`: any model, as a LightningModule whose steps feed `COVECallback`."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from huggingface_hub import try_to_load_from_cache
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from cove_lightning.core import encoder_match, options
from cove_lightning.core.doubts import warn_about
from cove_lightning.core.encoder_match import OPTIONS, SIDE_PROMPTS, EncoderDescription
from cove_lightning.core.rows import check_side
from cove_lightning.core.warning_classes import GuaranteeWarning, warn
from cove_lightning.encoders import alike, preprocessed
from cove_lightning.encoders.backbone import Backbone, Recipe, Steps, stack_by_shape
from cove_lightning.encoders.fingerprint import Snapshot, fingerprint
from cove_lightning.encoders.inputs.decoded import NEWEST_DECODING, name_of, require_list
from cove_lightning.encoders.modes import PrivateRandomness, evaluating, new_tensors_on, without_autocast
from cove_lightning.encoders.preprocessor import Batch, Preprocessor, UnreadableError, naming
from cove_lightning.hub import stored_model
from cove_lightning.hub.stored_model import OPTIONS_FILE
from cove_lightning.overlap.weights import record_of, sampled_values
from cove_lightning.storage import files, folders

# What a saved encoder that has no list of its files may hold. Left beside another model, these would be read as its.
_MODEL_FILES = ("model*.safetensors*", "modules.json", "*config*.json", "tokenizer.json", "[0-9]_*/*")
_CHEAP_BATCH = 1024
_AUTOCAST = {"32-true": None, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_FAULTS_OF_DECODING_1 = {
    "image": "It loses white artwork on a transparent ground, and the detail of 12-bit images.",
    "audio": "It loses stereo with an inverted channel, and cuts long clips or needs much memory for them.",
}
# The description with which each encoder last passed a check. It is kept outside, so that no copy or pickle has it.
_CHECKED: "WeakKeyDictionary[Encoder, tuple[Snapshot, EncoderDescription]]" = WeakKeyDictionary()


class Encoder(LightningModule):
    """A model with its preprocessing. `load_encoder` makes one; this constructor wraps your own module, with no copy.

    It starts in evaluation mode. To fine-tune it, hold it in your own LightningModule and call `train()`.

    Args:
        model: From a batch of preprocessed inputs to `(batch, width)` embeddings.
        transform: From one RGB `PIL` image, text or float32 mono clip to a tensor, or a mapping of keyword tensors.
            It may refuse a sample by raising a `ValueError` or returning None. That sample is then unreadable.
        modality: `image`, `text` or `audio`.
        sampling_rate: The rate to which clips are resampled.
        precision: `32-true`, `bf16-mixed` or `16-mixed`.
        name: What reports call it.

    Attributes:
        modality: `image`, `text` or `audio`.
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
        if not isinstance(model, nn.Module):
            raise ValueError(
                f"`model` must be a torch module, found {type(model).__name__}. For a name, use load_encoder."
            )
        if not isinstance(model, Backbone):
            if not callable(transform):
                raise ValueError("Your own module needs a `transform`: a function from one input to its tensor.")
            modality = options.check_choice("modality", modality, options.MODALITIES)
            recipe = Recipe(
                library="torch", architecture=type(model).__name__, modality=modality, sampling_rate=sampling_rate
            )
            model = Backbone(model, Steps(transform, stack_by_shape), recipe)
        self.backbone = model
        self.modality = model.recipe.modality
        self._precision = options.check_precision(precision)
        self._decoding = NEWEST_DECODING[self.modality]
        self._origin: dict[str, Any] = {"name": name or model.recipe.architecture, "local": False}
        self._differs_from_loading_1 = False
        self._loaded_values: list[Tensor] | None = None
        self.eval()

    @property
    def preprocessor(self) -> Preprocessor:
        """The steps from sources to a batch, without the weights, for the workers of a data loader."""
        return Preprocessor.of(self.backbone, self._decoding)

    @property
    def _weights_device(self) -> torch.device:
        """`device` goes stale when the model is moved on its own, or by a parent that is not Lightning's."""
        return next((each.device for each in self.parameters()), self.device)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        _CHECKED.pop(self, None)  # a snapshot would keep the weights alive on the device that they are leaving
        return super()._apply(*args, **kwargs)

    def preprocess(self, samples: Sequence[Any], *, side: str | None = None) -> Any:
        """Decode and transform samples into one batch for `forward`, and warn of blank or cut inputs.

        Args:
            samples: A list or a column of paths, bytes, `PIL` images or texts.
            side: `probe` or `reference`. It is needed only where each has its own prompt.

        Raises:
            ValueError: If a sample cannot be read.
        """
        require_list(samples, "samples")
        batch = of_side(self, side).preprocessor.batch(self._named(samples))
        warn_about(batch.names, batch.doubts)
        return batch.inputs

    def forward(self, inputs: Any) -> Tensor:
        """Return embeddings of shape `(batch, width)`, with gradients.

        Args:
            inputs: A batch, as `preprocess` returns it.
        """
        if preprocessed.is_in_parts(inputs):
            order = torch.cat([part["rows"] for part in inputs]).argsort()
            return torch.cat([self._embed_part(part) for part in inputs])[order]
        lowered = _AUTOCAST[self._precision]
        with nullcontext() if lowered is None else torch.autocast(self._weights_device.type, dtype=lowered):
            embeddings = self.backbone(self.backbone.cast(inputs))
        if not isinstance(embeddings, Tensor) or embeddings.ndim != 2:
            found = tuple(embeddings.shape) if isinstance(embeddings, Tensor) else type(embeddings).__name__
            raise ValueError(f"The model must return a tensor of shape (batch, width), found {found}. Pool its output.")
        return embeddings

    def _embed_part(self, part: Mapping[str, Any]) -> Tensor:
        if "windows" not in part:
            return self.forward(part["inputs"])
        windows = torch.cat([self.forward(self._on_device(each)) for each in part["windows"]()])
        return (torch.amax if self.backbone.recipe.pooling == "max" else torch.mean)(windows, dim=0, keepdim=True)

    def _named(self, samples: Sequence[Any]) -> Iterator[tuple[Any, str]]:
        return ((each, name_of(each, row, self.modality)) for row, each in enumerate(samples))

    def _on_device(self, inputs: Any) -> Any:
        return self.transfer_batch_to_device(inputs, self._weights_device, 0)

    def embed(self, samples: Any, *, batch_size: int = 32, side: str | None = None) -> Tensor:
        """Embed samples in evaluation mode, in the encoder's own precision, and without gradients.

        Inputs that could be accepted as others, such as blank images and cut texts, give an `InputWarning`.

        Args:
            samples: A list or a column of paths, bytes, `PIL` images or texts. Or a batch that is preprocessed
                already, as a tensor or a mapping of tensors, in which blank and cut inputs go unnoticed.
            batch_size: How many go through the model at once.
            side: `probe` or `reference`. It is needed only where each has its own prompt.

        Returns:
            Float32 embeddings of shape `(samples, width)`, on the device of the weights.

        Raises:
            ValueError: If the samples are a whole table, a mapping or a set, or there are none, or any is unreadable.
                Also if a preprocessed batch has another shape or type than the encoder's own preprocessing gives.
        """
        if preprocessed.is_preprocessed(samples):
            if side is not None and check_side(side, "`side`") and self.backbone.side_steps:
                raise ValueError("No prompt can be put before tokens. Give the texts, or leave `side` out.")
            inputs = preprocessed.checked(samples, preprocessed.examples_of(self.backbone))
            return embed_preprocessed(self, inputs, batch_size)
        embeddings, known = embed_with_doubts(self, samples, batch_size, side)
        warn_about(known.names, known.doubts)
        return embeddings

    def validation_step(self, batch: Mapping[str, Any], batch_idx: int = 0, dataloader_idx: int = 0) -> dict[str, Any]:
        """Return the mapping that `COVECallback` reads: the batch's labels, and `embeddings`. `test_step` is the same.

        Args:
            batch: A batch of `IdentityDataModule`, with `inputs` and the labels.
            batch_idx: Given by Lightning, and not used.
            dataloader_idx: Given by Lightning, and not used.
        """
        labels = {key: value for key, value in batch.items() if key != "inputs"}
        return labels | {"embeddings": torch.empty(0, 1) if batch["inputs"] is None else self(batch["inputs"])}

    test_step = validation_step

    @property
    def origin(self) -> dict[str, Any]:
        """The part of `description` that says which model this is. It costs nothing, since it hashes no weights."""
        recipe = self.backbone.recipe
        known = {key: value for key in ("architecture", *OPTIONS) if (value := getattr(recipe, key)) is not None}
        origin: dict[str, Any] = json.loads(json.dumps(self._origin | self._training_marks() | known))
        return origin

    def _training_marks(self) -> dict[str, Any]:
        """Return the key `tuned` if the weights are no longer those that the encoder's name leads to."""
        if self._loaded_values is None or self.backbone.is_sharded or not (now := sampled_values(self)):
            return {}
        pairs = zip(now, self._loaded_values, strict=False)
        are_kept = all(torch.equal(values, loaded.to(values.dtype)) for values, loaded in pairs)
        return {} if are_kept and len(now) == len(self._loaded_values) else {"tuned": True}

    @property
    def description(self) -> EncoderDescription:
        """What reports and verifiers record: the model's origin, how it embeds, and what its weights are now.

        Weights that are sharded over several processes have no hash and no fingerprint. Those would take every
        process, and only the first describes the encoder.
        """
        recipe = self.backbone.recipe
        sharded = self.backbone.is_sharded
        fields = {key: getattr(recipe, key) for key in ("library", "architecture", *OPTIONS, "preprocessing")}
        # These name the cache's folder, which must stay the same for an encoder with one prompt.
        fields = {key: value for key, value in fields.items() if value is not None or key not in SIDE_PROMPTS}
        extra = {
            "library_version": recipe.library_version or version(recipe.library),
            "precision": self._precision,
            "weights": None if sharded else self.backbone.weights_hash(),
            "loading": 1 if self.backbone.faults else encoder_match.NEWEST_LOADING,
            **({"own_code": True} if recipe.own_code else {}),
            **({"similarity": recipe.similarity} if recipe.similarity else {}),
        }
        behaviour: dict[str, Any] = {"decoding": self._decoding, **record_of(self.backbone).entry()}
        if not sharded:
            with evaluating(self):
                behaviour["fingerprint"] = fingerprint(self.backbone, self._weights_device)
        description: EncoderDescription = json.loads(
            json.dumps(self._origin | self._training_marks() | fields | extra | behaviour)
        )
        return description

    def save_pretrained(self, folder: str | os.PathLike[str], *, samples: Sequence[Any] = ()) -> Path:
        """Write the model and its options to a folder that `load_encoder` reads back, and return the folder.

        A library's model is saved in that library's layout. Your own module is saved as ONNX with its preprocessing, so
        that loading it runs none of your code, and a verifier that was calibrated with the module takes it.

        Args:
            folder: Where to write. It is created if it does not exist.
            samples: A few real inputs, on which the export of your own module is checked too.

        Raises:
            ValueError: If your own module or its transform cannot be exported, or the export embeds otherwise.
        """
        with folders.filling(folder, OPTIONS_FILE, unlisted=_MODEL_FILES) as draft:
            (draft / OPTIONS_FILE).write_bytes(files.to_json(write_model(self, draft, samples)))
        return Path(folder).expanduser()


def write_model(encoder: Encoder, folder: Path, samples: Sequence[Any]) -> dict[str, Any]:
    """Write an encoder's model into an empty folder, and return the content of its cove_encoder.json."""
    backbone, recipe = encoder.backbone, encoder.backbone.recipe
    if recipe.library == "torch":
        from cove_lightning.encoders.exporting import export

        require_list(samples, "samples")
        onnx = export(backbone, folder, [encoder.preprocessor.read(*each).value for each in encoder._named(samples)])
    else:
        onnx = backbone.save(folder)
    # A reader of format 1 would drop the prompts, or build the model by loading 1. One of format 2 knows no height.
    is_newer = backbone.side_steps or recipe.own_code or encoder._differs_from_loading_1
    format_version = 4 if onnx else 3 if isinstance(recipe.image_size, tuple) else 2 if is_newer else 1
    known = {"weights": backbone.weights_hash(), "base_model": base_model_of(encoder), "onnx": onnx}
    options = {"format_version": format_version} | {key: getattr(recipe, key) for key in OPTIONS}
    return options | {key: value for key, value in known.items() if value} | record_of(backbone).entry()


def base_model_of(model: nn.Module) -> str | None:
    """Return the one Hub repository that a model was loaded from or built on, as far as it or its parts remember."""
    names: set[Any] = set()
    waiting = [model]
    while waiting:
        part = waiting.pop()
        name = stored_model.base_model_in(part._origin) if isinstance(part, Encoder) else _hub_name_of(part)
        names.add(name)
        waiting += [] if name else part.children()
    names.discard(None)
    return names.pop() if len(names) == 1 else None


def _hub_name_of(model: nn.Module) -> str | None:
    """Return the repository that a timm or transformers model remembers. A relative path can look like one."""
    if isinstance(config := getattr(model, "pretrained_cfg", None), Mapping):
        return stored_model.base_model_in({"name": config.get("hf_hub_id")})
    name = stored_model.base_model_in({"name": vars(model).get("name_or_path")})
    is_downloaded = name and not Path(name).exists() and isinstance(try_to_load_from_cache(name, "config.json"), str)
    return name if is_downloaded else None


def require_encoder(encoder: Any) -> Encoder:
    """Return the argument `encoder`, or refuse it unless it is an `Encoder`."""
    if not isinstance(encoder, Encoder):
        raise ValueError(f"`encoder` must be an Encoder, found {type(encoder).__name__}. {encoder_match.MAKE_ENCODER}")
    return encoder


def of_side(encoder: Encoder, side: str | None) -> Encoder:
    """An encoder that shares the weights, and embeds every sample as one side's. With one prompt it is the same."""
    side = side if side is None else check_side(side, "`side`")
    if not encoder.backbone.side_steps:
        return encoder
    if side is None:
        raise ValueError('This encoder has a prompt for each side. Give side="probe" or side="reference".')
    with evaluating(encoder):  # a new encoder puts the shared model into evaluation mode
        view = Encoder(encoder.backbone.of_side(side), precision=encoder._precision)
    view._origin = encoder._origin
    view._loaded_values = encoder._loaded_values
    return view


def embed_preprocessed(encoder: Encoder, inputs: Any, batch_size: int) -> Tensor:
    """Embed a batch that is in the form that the model takes."""
    slices = preprocessed.in_slices(inputs, options.check_integer("batch_size", batch_size, 1))
    device = encoder._weights_device
    with evaluating(encoder), torch.no_grad(), without_autocast(device), PrivateRandomness(), new_tensors_on(device):
        return torch.cat([encoder(encoder._on_device(each)).float() for each in slices])


def embed_with_doubts(
    encoder: Encoder, samples: Sequence[Any], batch_size: int, side: str | None, *, skip: bool = False
) -> tuple[Tensor, Batch]:
    """Embed samples as `Encoder.embed` does, and return the doubts about them in place of a warning.

    Returns:
        The embeddings of the samples that could be read, of shape `(0, 0)` if none could. And a `Batch` without
        inputs: their places among the samples, what is known of them, and the reason for each other place.

    Raises:
        UnreadableError: Unless `skip` is set, for all the samples that cannot be read.
    """
    require_encoder(encoder)
    require_list(samples, "samples")
    if not len(samples):
        raise ValueError("embed takes a list with at least one sample.")
    size = max(options.check_integer("batch_size", batch_size, 1), _CHEAP_BATCH * encoder.backbone.is_cheap)
    preprocessor = of_side(encoder, side).preprocessor
    # A data set's column decodes as it is read, so it is never listed whole.
    named = encoder._named(samples)
    parts = []
    known = Batch()
    device = encoder._weights_device
    tells_apart = not preprocessor.steps.alike_by_design
    # Some models draw random numbers even in evaluation mode.
    with evaluating(encoder), torch.no_grad(), without_autocast(device), PrivateRandomness():
        for start in range(0, len(samples), size):
            try:
                batch = preprocessor.batch(islice(named, size), skip=skip, with_keys=tells_apart)
            except UnreadableError as first:
                lines = [*first.lines, *preprocessor.unreadable_among(named)]
                raise UnreadableError.of(lines, first.reason) from first.__cause__
            if batch.rows:
                with naming(batch.names), new_tensors_on(device):
                    parts.append(encoder(encoder._on_device(batch.inputs)).float())
            known.rows += [start + row for row in batch.rows]
            known.names += batch.names
            known.doubts += batch.doubts
            known.contents += batch.contents
            known.keys += batch.keys
            known.unreadable |= {start + row: reason for row, reason in batch.unreadable.items()}
    if not parts:
        return torch.empty(0, 0, device=device), known
    embeddings = torch.cat(parts)
    if tells_apart:
        shown = alike.doubts_of(embeddings, known.contents, known.keys)
        known.doubts = [before + after for before, after in zip(known.doubts, shown, strict=True)]
    return embeddings, known


def differences_from(encoder: Encoder, recorded: Mapping[str, Any]) -> list[str]:
    """A phrase for each way in which an encoder differs from a recorded one, to follow "it has".

    If only its decoding differs, the encoder switches to the recorded decoding and warns. After a check that
    passes, the model is neither hashed nor run again until its weights or buffers are touched.
    """
    checked = _CHECKED.get(encoder)
    if checked is None or not checked[0].is_current(encoder.backbone):
        checked = Snapshot(encoder.backbone), encoder.description
    decoding = encoder_match.decoding_of(recorded)
    if found := encoder_match.differences(recorded, {**checked[1], "decoding": decoding}):
        _CHECKED.pop(encoder, None)
        return found
    _CHECKED[encoder] = checked
    if encoder.backbone.recipe.own_code and "fingerprint" not in recorded:
        warn(
            "The verifier does not record whether its encoder ran the repository's own code, as this one does. If "
            "it was calibrated without `trust_remote_code`, load its encoder from its description, without that.",
            GuaranteeWarning,
        )
    _take_up_decoding(encoder, decoding)
    return []


def _take_up_decoding(encoder: Encoder, decoding: int) -> None:
    newest = NEWEST_DECODING[encoder.modality]
    if decoding not in range(1, newest + 1):
        raise ValueError(
            f"The encoder was recorded with decoding {decoding!r}, and this release knows 1 to {newest}. "
            "Upgrade cove-lightning."
        )
    if decoding != encoder._decoding:
        advice = (
            f"{_FAULTS_OF_DECODING_1[encoder.modality]} To correct that, calibrate again with a newly loaded encoder."
            if decoding < newest
            else "Load a separate encoder for each verifier."
        )
        warn(
            f"This encoder is switched from decoding {encoder._decoding} to decoding {decoding}, with which the "
            f"verifier was calibrated, so that its decisions stay the same. {advice}"
        )
        encoder._decoding = decoding

"""`load_encoder`: from a name, a recorded description or a model in memory to an `Encoder`."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import torch
from PIL import Image
from torch import nn

from cove_lightning.core import encoder_match, options
from cove_lightning.core.devices import CPU
from cove_lightning.core.encoder_match import OPTIONS, EncoderOptions
from cove_lightning.core.warning_classes import warn
from cove_lightning.encoders import alike, live, own_models, request
from cove_lightning.encoders.backbone import Backbone
from cove_lightning.encoders.checkpoints import Checkpoint
from cove_lightning.encoders.encoder import Encoder, base_model_of, differences_from
from cove_lightning.encoders.families import dispatch, onnx_models, trigrams
from cove_lightning.encoders.families.onnx_graphs import FILE as ONNX_FILE
from cove_lightning.encoders.families.onnx_graphs import SavedOnnx
from cove_lightning.encoders.modes import PrivateRandomness, evaluating, new_tensors_on
from cove_lightning.encoders.preprocessor import is_out_of_memory
from cove_lightning.encoders.request import Request
from cove_lightning.hub.remote import REPOSITORY
from cove_lightning.hub.stored_model import OPTIONS_FILE, OPTIONS_FILES
from cove_lightning.overlap.record import TrainingRecord
from cove_lightning.overlap.weights import record_of, remember, sampled_values
from cove_lightning.storage import files, locks

MOST_PIXELS_A_SIDE = 4096
NEWEST_FORMAT = 4
_USUAL_ONNX = (f"onnx/{ONNX_FILE}", ONNX_FILE)


@dataclass(frozen=True, kw_only=True)
class _Saved(EncoderOptions):
    """The part of cove_encoder.json that decides how a saved encoder embeds."""

    onnx: SavedOnnx | None = None


def load_encoder(
    name: str | os.PathLike[str] | Mapping[str, Any] | nn.Module,
    *,
    transform: Callable[[Any], Any] | str | None = None,
    processor: Any = None,
    modality: str | None = None,
    pooling: str | None = None,
    image_size: int | tuple[int, int] | None = None,
    crop: float | None = None,
    prompt: str | None = None,
    probe_prompt: str | None = None,
    reference_prompt: str | None = None,
    preprocessing: str | Mapping[str, Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    prefix: str | None = None,
    revision: str | None = None,
    precision: str = "32-true",
    trust_remote_code: bool = False,
) -> Encoder:
    """Load a model with its own preprocessing. It gives the embedding that the model's makers give, or is refused.

    Args:
        name: A Hub repository, a timm name such as `resnet50.a1_in1k`, a folder, an ONNX file, or your own function as
            `my_package.models:build`. Or `trigrams`, which embeds names and codes with no model. Or a recorded
            description, such as `verifier.encoder`, whose commit, options and decoding are restored and checked. Or
            a model in memory: a `SentenceTransformer`, a timm model, a transformers model or your own module. That is
            copied, so the encoder does not change it, and does not follow its later training.
        transform: For your own module, a function from one RGB image, text or clip to its tensor, or that function's
            name as `module:name`. The module's own output is then the embedding, whatever library it is of.
        processor: For a transformers model in memory, its tokenizer, image processor or feature extractor.
        modality: `image`, `text` or `audio`. It picks the tower of CLIP and SigLIP, by default the image one.
        pooling: Another output than the family's default. docs/models.md lists them.
        image_size: The side in pixels that images are brought to, with the model's own crop. Or `(height, width)`, to
            which the whole image is resized with no crop.
        crop: For timm models, the share of the resized image that the centre crop keeps.
        prompt: Text to put before each text, or the name of one of the model's own prompts.
        probe_prompt: The prompt of probes, where it differs from that of references.
        reference_prompt: The prompt of references, where it differs from that of probes.
        preprocessing: For an ONNX file, how its inputs are prepared, such as `mean=127.5,std=127.5,channels=rgb`.
        checkpoint: A Lightning checkpoint or a state dict, whose keys must all fit. It is read as weights only.
        prefix: The model's name within the checkpoint, such as `"net."`. Other weights, such as a loss's, are left.
        revision: A branch, tag or commit. The commit that it resolves to is recorded.
        precision: `32-true`, `bf16-mixed` or `16-mixed`. Under `32-true`, a description or function keeps its own.
        trust_remote_code: Allow the repository's own code to run.

    Returns:
        An `Encoder` in evaluation mode. A library's model has float32 weights. It is on the CPU, or on the device of
        the model that it is a copy of.

    Raises:
        ValueError: If the model cannot be found, is not supported, would embed otherwise than its makers intend, or
            is not the one that was recorded.
    """
    choices: dict[str, Any] = {
        "modality": None if modality is None else options.check_choice("modality", modality, options.MODALITIES),
        "pooling": pooling,
        "image_size": _checked_size(image_size),
        "crop": crop if crop in (None, 1) else options.check_share("crop", crop),
        "prompt": prompt,
        "probe_prompt": probe_prompt,
        "reference_prompt": reference_prompt,
        "preprocessing": preprocessing,
    }
    precision = options.check_precision(precision)
    lowered = None if precision == "32-true" else precision
    given = [key for key, value in (choices | {"revision": revision}).items() if value is not None]
    if processor is not None and (transform is not None or not isinstance(name, nn.Module)):
        raise ValueError("`processor` is for a transformers model in memory, with no `transform`. Leave it out.")
    if isinstance(name, Mapping):
        if given := given + ["transform"] * (transform is not None):
            raise ValueError(f"A recorded description decides the encoder's options. Leave `{given[0]}` out.")
        return load_recorded(
            {**name, "precision": lowered} if lowered else name,
            checkpoint=checkpoint,
            prefix=prefix,
            trust_remote_code=trust_remote_code,
            if_moved='Give its new path, as in load_encoder({**verifier.encoder, "name": path}), or load it by its new '
            "name and pass it to the verifier's check_encoder.",
        )
    if name is None:
        raise ValueError("The encoder's name is None. A verifier records one only if it was calibrated with `encoder`.")
    if not isinstance(name, str | os.PathLike | nn.Module):
        raise ValueError(f"A {type(name).__name__} is no encoder. {encoder_match.MAKE_ENCODER}")
    model = live.unwrapped(name) if isinstance(name, nn.Module) else name
    if _is_own(model, transform) and (extra := [key for key in given if key != "modality"]):
        owner = model if isinstance(model, str) else f"Your own {type(model).__name__}"
        raise ValueError(f"{owner} decides the encoder's options. Leave `{extra[0]}` out, or set it in that code.")
    if revision is not None and isinstance(model, nn.Module):
        raise ValueError("A model in memory has no revisions. Leave `revision` out.")
    source = _Model(model, revision, Checkpoint.of(checkpoint, prefix), transform, processor)
    return _load(source, lowered, trust_remote_code=trust_remote_code, **choices)


@dataclass(frozen=True)
class _Model:
    """A model's name or the model itself, with the arguments of `load_encoder` that complete it."""

    given: str | os.PathLike[str] | nn.Module
    revision: str | None
    checkpoint: Checkpoint | None
    transform: Any = None
    processor: Any = None

    @property
    def name(self) -> str:
        """What messages call it."""
        return f"This {type(self.given).__name__}" if isinstance(self.given, nn.Module) else str(self.given)


def _is_own(model: Any, transform: Any) -> bool:
    """Whether the user's own code decides how a model embeds."""
    if isinstance(model, nn.Module):
        return transform is not None or bool(own_models.encoders_in(model))
    return own_models.is_function(model)


def load_recorded(
    recorded: Mapping[str, Any],
    *,
    moved_to: str | os.PathLike[str] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    prefix: str | None = None,
    transform: str | None = None,
    commit: str | None = None,
    trust_remote_code: bool = False,
    if_moved: str = "Say where it is now with `encoder`.",
) -> Encoder:
    """The encoder of a description, from its recorded place or from `moved_to`. `if_moved` is the caller's advice.

    A description is data from anywhere, so a function is imported only if it is named in `moved_to`.
    """
    beside = None if moved_to or checkpoint or transform else recorded.get("beside")
    if isinstance(beside, Mapping) and beside.get("name"):
        rest = {key: value for key, value in recorded.items() if key != "beside"}
        try:
            return _load_beside(rest, beside, trust_remote_code)
        except ValueError:
            if not rest.get("name"):
                raise
    name = moved_to or recorded.get("name")
    known_as = recorded.get("name") or "a local encoder"
    is_own = recorded.get("library") == "torch" or recorded.get("function") or own_models.is_function(name)
    if is_own and not moved_to:
        raise ValueError(
            f"The recorded encoder, {known_as}, is your own module, which a stored file never imports by itself. Name "
            "the function that builds it as `encoder`, in the form module:function, with its `checkpoint` and its "
            "`transform` if it has those. In Python, pass the Encoder to the verifier's check_encoder."
        )
    if not name or (not moved_to and recorded.get("local") and not Path(name).exists()):
        raise ValueError(
            f"The verifier's encoder was a file or folder that is not here ({name or 'unnamed, or in memory'}). "
            + if_moved
        )
    choices = {key: recorded.get(key) for key in OPTIONS}
    choices["image_size"] = _checked_size(recorded.get("image_size"))
    checkpoint = checkpoint or _recorded_checkpoint(recorded, name)
    if checkpoint and prefix is None and isinstance(recorded.get("checkpoint"), Mapping):
        prefix = recorded["checkpoint"].get("prefix")
    choices["preprocessing"] = recorded.get("preprocessing") if recorded.get("library") == "onnxruntime" else None
    choices["recorded"] = recorded
    choices["loading_1_record"] = recorded if encoder_match.loading_of(recorded) == 1 else None
    # A Trainer has precisions that an encoder lacks.
    precision = recorded.get("precision") if recorded.get("precision") in options.PRECISIONS else None
    precision = None if is_own and not own_models.is_function(name) else precision  # its export runs in float32
    commit = commit or (recorded.get("commit") if name == recorded.get("name") else None)
    try:
        model = _Model(name, commit, Checkpoint.of(checkpoint, prefix), transform)
        encoder = _load(model, precision, trust_remote_code=trust_remote_code, **choices)
    except ValueError as error:
        raise ValueError(f"This verifier was calibrated with {known_as}. {error}") from error
    if found := differences_from(encoder, recorded):
        raise ValueError(
            f"This verifier was calibrated with {known_as}, and cannot be used with what {encoder._origin['name']} "
            f"holds: it has {'; '.join(found)}. Use the same encoder, or calibrate again."
        )
    if commit:
        encoder._origin["revision"] = recorded.get("revision")
    return encoder


def _load_beside(recorded: Mapping[str, Any], place: Mapping[str, Any], trust_remote_code: bool) -> Encoder:
    """Load a described encoder from the folder or the commit that its verifier came from, which holds it whole."""
    name = str(place["name"])
    if not (Path(name).is_dir() if place.get("local") else REPOSITORY.fullmatch(name)):  # never a function to import
        raise ValueError(f"The verifier's encoder was in {name}, which is not here. Load the verifier again.")
    whole = {key: value for key, value in recorded.items() if key != "checkpoint"}
    return load_recorded(whole, moved_to=name, commit=place.get("commit"), trust_remote_code=trust_remote_code)


def _checked_size(image_size: Any) -> int | tuple[int, int] | None:
    """One side, or a height and a width. Flags and stored files give those as a list."""
    if image_size is None:
        return None
    sides = [options.check_integer("image_size", each, 1, MOST_PIXELS_A_SIDE) for each in options.as_list(image_size)]
    if len(sides) not in (1, 2):
        raise ValueError(f"`image_size` is one side, or a height and a width. Found {len(sides)} numbers.")
    return sides[0] if len(sides) == 1 else (sides[0], sides[1])


def _recorded_checkpoint(recorded: Mapping[str, Any], name: str | os.PathLike[str]) -> str | None:
    stored = recorded.get("checkpoint")
    # A folder that an encoder was saved to since then holds the trained weights itself.
    is_saved = any(Path(name, each).is_file() for each in OPTIONS_FILES)
    if not isinstance(stored, Mapping) or (name != recorded.get("name") and is_saved):
        return None
    if not Path(path := stored.get("name") or "").is_file():
        raise ValueError(f"The encoder's checkpoint is not here ({path or 'unnamed'}). Give `checkpoint`.")
    return str(path)


# Inference tensors count no writes, so every check of the encoder would have to hash them again.
@torch.inference_mode(False)
def _load(model: _Model, precision: str | None, **choices: Any) -> Encoder:
    given, name, checkpoint = model.given, model.name, model.checkpoint
    if isinstance(given, nn.Module):
        encoder = _copy_of(given, model, choices)
    elif own_models.is_function(given):
        encoder = own_models.load(name, checkpoint, model.transform, choices["modality"])
        encoder._origin = {"name": name, "local": True, "function": True}
    elif model.transform is not None:
        raise ValueError(f"{name} has its own preprocessing. Leave `transform` out, or give the module itself.")
    elif given == trigrams.NAME:
        encoder = _trigrams(choices | {"revision": model.revision, "checkpoint": checkpoint, "precision": precision})
    else:
        # Importing timm takes seconds, and a text model that was recorded under this name is not in its registry.
        recorded = choices.get("recorded", {})
        ask_timm = not (recorded.get("modality") == "text" and recorded.get("name") == given)
        with locks.reading(given), new_tensors_on(CPU):  # a save at the same time would leave files of two models
            encoder = _published(replace(request.find(given, model.revision, ask_timm=ask_timm), **choices), checkpoint)
    if checkpoint:
        encoder._origin["checkpoint"] = checkpoint.description
    if encoder.backbone.recipe.library == "onnxruntime" and precision not in (None, "32-true"):
        raise ValueError(f"{name} runs in the precision that it was exported in. Leave `precision` out.")
    encoder._precision = precision or encoder._precision
    with evaluating(encoder):
        alike.check_encoder(encoder.backbone, encoder._weights_device, name, is_recorded="recorded" in choices)
    return encoder


def _copy_of(module: nn.Module, model: _Model, choices: Mapping[str, Any]) -> Encoder:
    """Copy a model in memory. A library's goes through its folder, so that it embeds exactly as it would from there."""
    if _is_own(module, model.transform):
        copy = live.copy_of(module)
        return own_models.of_module(copy, model.name, model.checkpoint, model.transform, choices["modality"])
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder, new_tensors_on(CPU):
        with PrivateRandomness():
            live.save(module, model.processor, Path(folder))
        found = replace(request.find(folder, None), **choices)
        try:
            encoder = _published(found, model.checkpoint)
        except ValueError as error:
            error.args = (str(error).replace(found.location, f"this {type(module).__name__}"),)
            raise
    if not model.checkpoint:
        remember(encoder.backbone, record_of(module))
    encoder._origin = {"name": None, "local": True} | ({"base_model": base} if (base := base_model_of(module)) else {})
    return encoder.to(next(module.parameters()).device)


def _trigrams(choices: Mapping[str, Any]) -> Encoder:
    if choices["modality"] not in (None, "text"):
        raise ValueError(f"{trigrams.NAME} embeds text. Choose an encoder for {choices['modality']}.")
    for key in (*OPTIONS, "preprocessing", "revision", "checkpoint", "precision"):
        if key != "modality" and choices[key] not in (None, "32-true"):
            raise ValueError(f"{trigrams.NAME} has no model and no options. Leave `{key}` out.")
    return Encoder(trigrams.Trigrams())


def _published(request: Request, checkpoint: Checkpoint | None) -> Encoder:
    saved = {} if request.onnx_file or request.timm_name else _saved_options(request)
    request = _with_saved_options(request, saved) if saved else _with_only_onnx(request)
    if request.onnx_file:
        if checkpoint:
            raise ValueError("An ONNX file holds its own weights. Leave `checkpoint` out.")
        encoder = Encoder(onnx_models.load(request, request.onnx_file))
    else:
        request.refuse_options("preprocessing", because="has its own preprocessing. Only an ONNX file needs it stated")
        if request.keeps_whole_image:
            request.refuse_options("crop", because="is given whole images when `image_size` has a height and a width")
        with _refusing_size(request):
            encoder = Encoder(_backbone(request, checkpoint))
    if request.keeps_whole_image:
        with _refusing_size(request, ValueError), torch.no_grad(), PrivateRandomness():
            steps = encoder.backbone.steps
            encoder(steps.collate([steps.transform(Image.new("RGB", (64, 64)))]))
    if OPTIONS_FILE in request.repository.unknown:
        request.warnings.append(
            f"The files of {request.location} cannot be listed offline, so the cached files are assumed to be "
            "complete. Load it once with a connection to check that."
        )
    encoder._origin = request.origin | ({"base_model": saved["base_model"]} if saved.get("base_model") else {})
    if not checkpoint:
        remember(encoder.backbone, TrainingRecord.within(saved))
        encoder._loaded_values = sampled_values(encoder)
    for message in dict.fromkeys(request.warnings):
        warn(message)
    if encoder.backbone.faults:
        warn(
            "This encoder keeps the embedding with which the verifier was calibrated, so that its decisions stay the "
            f"same. {' '.join(encoder.backbone.faults)} To correct that, calibrate again with a newly loaded encoder."
        )
    encoder._differs_from_loading_1 = bool(request.faults) and not encoder.backbone.faults
    return encoder


@contextmanager
def _refusing_size(request: Request, *others: type[Exception]) -> Iterator[None]:
    """Turn a library's failure on a height and a width into a refusal. None says beforehand which sizes it takes."""
    failures: tuple[type[Exception], ...] = (AssertionError, RuntimeError, TypeError, *others)
    try:
        yield
    except failures as error:
        if not request.keeps_whole_image or is_out_of_memory(error):
            raise
        raise ValueError(
            f"{request.location} cannot take `image_size={request.image_size}`: {str(error).rstrip('.'):.200}. Give "
            "the size that it was trained on as the height and the width, or choose another model."
        ) from error


def _saved_options(request: Request) -> dict[str, Any]:
    """Return the checked content of a saved encoder's cove_encoder.json. It is empty if the model has none."""
    if not (path := request.repository.first(*OPTIONS_FILES)):
        return {}
    files.from_json(path.read_bytes(), _Saved, NEWEST_FORMAT, f"{OPTIONS_FILE} in {request.location}")
    return dict(msgspec.json.decode(path.read_text("utf-8-sig")))


def _with_only_onnx(request: Request) -> Request:
    """Return a request for the ONNX file of a repository that has its model in no other form."""
    repository = request.repository
    if request.onnx_file or request.timm_name or repository.listed(r".*\.(safetensors|bin|ckpt|pt|pth)"):
        return request
    is_listed = repository.names is not None and repository.find("tokenizer.json")
    return replace(request, onnx_file=next((each for each in _USUAL_ONNX if is_listed and repository.find(each)), None))


def _with_saved_options(request: Request, content: Mapping[str, Any]) -> Request:
    saved = msgspec.convert(content, _Saved)
    if saved.onnx:
        fixed = OPTIONS if saved.onnx.module else ("modality",)
        if other := [key for key in fixed if getattr(request, key) not in (None, getattr(saved, key))]:
            raise ValueError(
                f"{request.location} was exported with the {other[0]} {getattr(saved, other[0])}. Leave it out."
            )
        request = replace(request, onnx_file=ONNX_FILE, saved_onnx=saved.onnx)
    if request.modality not in (None, saved.modality):
        return request
    if request.prompt is not None:
        saved = replace(saved, probe_prompt=None, reference_prompt=None)
    if request.keeps_whole_image:
        saved = replace(saved, crop=None)
    kept = {key: getattr(saved, key) for key in OPTIONS if getattr(request, key) is None}
    return replace(request, saved_size=saved.image_size, **kept)


def _backbone(request: Request, checkpoint: Checkpoint | None) -> Backbone:
    backbone = dispatch.build(request)
    if checkpoint:
        checkpoint.load_into([Encoder(backbone), backbone.model])
    backbone.faults = list(dict.fromkeys(request.faults)) if request.loading_1_record else []
    return backbone

"""Which model a repository holds, as far as its files tell, and what a card may say of an encoder."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cove_lightning.core import encoder_match
from cove_lightning.hub.drafts import OUR_FOLDER, Draft
from cove_lightning.hub.remote import REPOSITORY

OPTIONS_FILE = "cove_encoder.json"
# A folder that was saved and then uploaded by hand has it in the root. Each push removes that one.
OPTIONS_FILES = (OPTIONS_FILE, OUR_FOLDER + OPTIONS_FILE)
SAMPLES = {"image": "image files", "text": "texts", "audio": "audio files"}
WEIGHTS = ("model*.safetensors", "pytorch_model*.bin", "open_clip_*", "adapter_model.*", "*.onnx", "*.ckpt")


class Layers(NamedTuple):
    """How a report from training, which has no hash of the weights as a whole, is matched to an encoder.

    Attributes:
        hashes: A hash of each layer of the module. An encoder that is a part of the module has a subset of them.
        width: The width of the embeddings, which tells the part that was scored from one that has a head on top.
    """

    hashes: Sequence[str] = ()
    width: int | None = None


NO_LAYERS = Layers()


def saved_options(draft: Draft) -> dict[str, Any]:
    """Return the content of cove_encoder.json after the commit so far. It is empty if there is none to read."""
    try:
        return dict(json.loads(draft.read(*OPTIONS_FILES) or b"{}"))
    except (ValueError, TypeError):
        return {}


def holds_model(draft: Draft) -> bool:
    """Whether the repository has a model's weights in its root, or is getting them."""
    return bool(draft.matching(*WEIGHTS) or set(OPTIONS_FILES) & {*draft.present, *draft.files})


def identity_of(description: Mapping[str, Any], layers: Layers) -> dict[str, Any]:
    """Return the entries of a published cove_encoder.json by which other parts are matched to the encoder."""
    kept = {key: description[key] for key in (*encoder_match.IDENTITY, "fingerprint") if key in description}
    return {
        "weights": description.get("weights"),
        "description": kept,
        "layer_hashes": list(layers.hashes),
        "width": layers.width,
    }


def differences(
    held: Mapping[str, Any], encoder: Mapping[str, Any] | None, layers: Layers = NO_LAYERS
) -> list[str] | None:
    """List how an encoder differs from the one whose options are `held`, or return None if that cannot be told.

    Args:
        encoder, layers: What a report or a verifier records of its encoder.
    """
    encoder = {key: value for key, value in (encoder or {}).items() if key != "decoding"}
    if encoder.get("weights") and held.get("weights"):
        return encoder_match.differences(held.get("description") or encoder | {"weights": held["weights"]}, encoder)
    if not layers.hashes or not held.get("layer_hashes"):
        return None
    if not set(held["layer_hashes"]) <= set(layers.hashes):
        return ["other weights"]
    if held.get("width") not in (None, layers.width):
        return [f"embeddings of width {layers.width}, not {held['width']}"]
    options = {key: encoder[key] for key in encoder_match.OPTIONS if key in encoder}
    return encoder_match.differences(held["description"], held["description"] | options)


def is_changed(draft: Draft) -> bool:
    """Whether a commit is known to put another encoder in the place of the repository's."""
    before = saved_options(replace(draft, files={}, deleted=set()))
    return bool(differences(before, saved_options(draft).get("description")))


def is_named_whole(encoder: Mapping[str, Any]) -> bool:
    """Whether a description's name alone leads anyone to its weights, as that of an unchanged model on the Hub does."""
    is_trained = encoder.get("checkpoint") or encoder.get("tuned") or encoder.get("library") == "torch"
    return bool(encoder.get("name") and not encoder.get("local") and not is_trained)


def is_its_model(encoder: Mapping[str, Any] | None, draft: Draft, layers: Layers = NO_LAYERS) -> bool | None:
    """Whether a described encoder is the repository's, with the same options. It is None if that cannot be told."""
    if (found := differences(saved_options(draft), encoder, layers)) is not None:
        return not found
    if encoder and is_named_whole(encoder) and REPOSITORY.fullmatch(encoder["name"]):
        return bool(encoder["name"].lower() == draft.repo_id.lower())
    return None


def encoder_phrase(encoder: Mapping[str, Any] | None, draft: Draft, layers: Layers = NO_LAYERS) -> str:
    """Return what a card calls an encoder. A base model gets no credit for weights that were trained further."""
    if differences(saved_options(draft), encoder, layers) == []:
        if encoder and encoder.get("weights"):
            return "the model in this repository"
        return "the weights in this repository, with the preprocessing that they were validated with in training"
    if not encoder:
        return "an encoder that was not recorded"
    if is_named_whole(encoder):
        return str(encoder["name"])
    base = base_model_in(encoder)
    return f"an encoder that was fine-tuned from {base}" if base else "its owner's own encoder"


def base_model_in(encoder: Mapping[str, Any]) -> str | None:
    """Return the Hub repository that a described encoder was loaded from or built on, if that is known."""
    name = encoder.get("base_model") or (None if encoder.get("local") else encoder.get("name"))
    return name if isinstance(name, str) and REPOSITORY.fullmatch(name) else None

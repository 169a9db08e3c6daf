"""Which model a repository holds, as far as its files tell, and what a card may say of an encoder."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cove_lightning.hub.drafts import OUR_FOLDER, Draft
from cove_lightning.hub.remote import REPOSITORY

OPTIONS_FILE = "cove_encoder.json"
# A folder that was saved and then uploaded by hand has it in the root. Each push removes that one.
OPTIONS_FILES = (OPTIONS_FILE, OUR_FOLDER + OPTIONS_FILE)
SAMPLES = {"image": "image files", "text": "texts", "audio": "audio files"}
WEIGHTS = ("model*.safetensors", "pytorch_model*.bin", "open_clip_*", "adapter_model.*", "*.onnx", "*.ckpt")


def saved_options(draft: Draft) -> dict[str, Any]:
    """Return the content of cove_encoder.json after the commit so far. It is empty if there is none to read."""
    try:
        return dict(json.loads(draft.read(*OPTIONS_FILES) or b"{}"))
    except (ValueError, TypeError):
        return {}


def holds_model(draft: Draft) -> bool:
    """Whether the repository has a model's weights in its root, or is getting them."""
    return bool(draft.matching(*WEIGHTS) or set(OPTIONS_FILES) & {*draft.present, *draft.files})


def is_changed(draft: Draft) -> bool:
    """Whether a commit is known to put other weights in the place of the repository's model."""
    before = saved_options(replace(draft, files={}, deleted=set())).get("weights")
    return before is not None and before != saved_options(draft).get("weights")


def is_named_whole(encoder: Mapping[str, Any]) -> bool:
    """Whether a description's name alone leads anyone to its weights, as that of an unchanged model on the Hub does."""
    is_trained = encoder.get("checkpoint") or encoder.get("tuned") or encoder.get("library") == "torch"
    return bool(encoder.get("name") and not encoder.get("local") and not is_trained)


def is_other_model(encoder: Mapping[str, Any] | None, draft: Draft) -> bool:
    """Whether a described encoder is known not to be the model of the repository."""
    if not encoder:
        return False
    if encoder.get("weights") and (held := saved_options(draft).get("weights")):
        return bool(encoder["weights"] != held)
    name = encoder.get("name") or ""
    return is_named_whole(encoder) and bool(REPOSITORY.fullmatch(name)) and name.lower() != draft.repo_id.lower()


def encoder_phrase(encoder: Mapping[str, Any] | None, draft: Draft) -> str:
    """Return what a card calls an encoder. A base model gets no credit for weights that were trained further."""
    if not encoder:
        return "an encoder that was not recorded"
    if encoder.get("weights") and encoder["weights"] == saved_options(draft).get("weights"):
        return "the model in this repository"
    if is_named_whole(encoder):
        return str(encoder["name"])
    base = base_model_in(encoder)
    return f"an encoder that was fine-tuned from {base}" if base else "its owner's own encoder"


def base_model_in(encoder: Mapping[str, Any]) -> str | None:
    """Return the Hub repository that a described encoder was loaded from or built on, if that is known."""
    name = encoder.get("base_model") or (None if encoder.get("local") else encoder.get("name"))
    return name if isinstance(name, str) and REPOSITORY.fullmatch(name) else None

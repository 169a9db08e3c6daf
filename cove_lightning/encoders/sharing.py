"""An encoder's part of a push: its files, and what the card says of it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cove_lightning.encoders.encoder import Encoder, write_model
from cove_lightning.encoders.fingerprint import fixed_inputs, try_embedding
from cove_lightning.encoders.modes import evaluating
from cove_lightning.hub import card, remote, stored_model
from cove_lightning.hub.drafts import OUR_FOLDER, Draft, Part
from cove_lightning.overlap.record import without_hashes
from cove_lightning.overlap.weights import layer_hashes
from cove_lightning.storage import files

# The names under which libraries look for a model's parts. An earlier model's would be read as a part of this one.
_MODEL_FILES = (
    *("model.safetensors*", "model-*-of-*.safetensors", "pytorch_model.bin*", "pytorch_model-*-of-*.bin", "model.onnx"),
    *("adapter_model.*", "open_clip_model.safetensors", "open_clip_pytorch_model.bin", "hyperparams.yaml"),
    *(f"{name}_config.json" for name in ("adapter", "open_clip", "preprocessor", "processor", "sentence_bert")),
    *("config.json", "config_sentence_transformers.json", "modules.json", "tokenizer_config.json", "tokenizer.json"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.txt", "vocab.json", "merges.txt"),
    *(f"[0-9]_[A-Z]*/{name}" for name in ("config.json", "model.safetensors", "pytorch_model.bin")),
    *stored_model.OPTIONS_FILES,
    ".cove_encoder.files",
)
# Where libraries look for other forms of the same weights.
_EXPORTS = ("onnx/model*.onnx*", "openvino/openvino_model*")
_TAGS = {"image": "image-feature-extraction", "text": "feature-extraction", "audio": "feature-extraction"}
_LIBRARY_NAMES = {"torch": "onnx", "onnxruntime": "onnx"}
_WITHOUT_US = {
    "timm": 'import timm\n\nmodel = timm.create_model("hf-hub:{0}", pretrained=True)',
    "transformers": 'from transformers import {1}\n\nmodel = {1}.from_pretrained("{0}")',
    "sentence-transformers": 'from sentence_transformers import {1}\n\nmodel = {1}("{0}")',
}


def encoder_part(encoder: Encoder, folder: Path, base_model: str | None, samples: Sequence[Any]) -> Part:
    """Save an encoder in a folder, and return the part of a push that sends it from there."""
    if encoder.backbone.is_cheap:  # it has no model, and loads by its name anywhere
        return lambda draft: None
    options = without_hashes(write_model(encoder, folder, samples)) or {}
    options |= stored_model.identity_of(encoder.description, layers_of(encoder))
    if base_model is not None:
        remote.check_repository(base_model)
    saved = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    saved.pop(remote.CARD, None)
    sent: dict[str, bytes | Path] = {name: _without_local_paths(path) for name, path in saved.items()}
    library = encoder.backbone.recipe.library

    def add(draft: Draft) -> None:
        earlier = stored_model.saved_options(draft)
        base = _base_model(draft, base_model, options.get("base_model"), earlier.get("guessed_base_model"))
        guess = {"guessed_base_model": base} if base == options.get("base_model") and not base_model else {}
        written = options | {"base_model": base if isinstance(base, str) else None, "files": list(saved)} | guess
        stale = [*_MODEL_FILES, *map(str, earlier.get("files", ()))]
        stale += _EXPORTS if earlier.get("weights") != options["weights"] else ()
        draft.replace(stale, sent | {OUR_FOLDER + stored_model.OPTIONS_FILE: files.to_json(written)})
        metadata: dict[str, Any] = {
            "library_name": _LIBRARY_NAMES.get(library, library),
            "tags": [_TAGS[encoder.modality]],
        }
        if base != draft.repo_id:
            metadata["base_model"] = base
        draft.card = card.with_metadata(draft.card, metadata)
        draft.card = card.with_section(draft.card, "encoder", _usage(encoder, draft.repo_id), at_top=True)

    return add


def layers_of(encoder: Encoder) -> stored_model.Layers:
    """Return what a report from training must agree with. The width is None if the model cannot take a test input."""
    backbone = next(map(encoder.backbone.of_side, encoder.backbone.side_steps), encoder.backbone)
    with evaluating(encoder):
        output, is_embedded = try_embedding(backbone, next(fixed_inputs(backbone.recipe)), encoder._weights_device)
    return stored_model.Layers(layer_hashes(encoder), output.shape[-1] if is_embedded else None)


def _base_model(draft: Draft, given: str | None, guess: str | None, earlier_guess: str | None) -> Any:
    """Return the card's `base_model`. A guess never replaces one that the user gave, in a push or on the card."""
    on_card = card.metadata_of(draft.card).get("base_model")
    return given or (guess if on_card in (None, earlier_guess) else on_card)


def _without_local_paths(path: Path) -> bytes | Path:
    """Return a file to send. Libraries note in their settings which folder a model was read from."""
    if not path.name.endswith("config.json"):
        return path
    settings = json.loads(path.read_bytes())

    def is_local(key: str, value: Any) -> bool:
        names_place = key.endswith(("name_or_path", "_file")) and isinstance(value, str)
        return names_place and key != "base_model_name_or_path"

    def cleaned(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {key: cleaned(each) for key, each in value.items() if not is_local(key, each)}

    return path if cleaned(settings) == settings else json.dumps(cleaned(settings), indent=2).encode()


def _usage(encoder: Encoder, repo_id: str) -> str:
    recipe = encoder.backbone.recipe
    side = ', side="probe"' if encoder.backbone.side_steps else ""
    ours = (
        f'from cove_lightning import load_encoder\n\nencoder = load_encoder("{repo_id}")\n\n\n'
        f"def embed(samples):  # a list of {stored_model.SAMPLES[encoder.modality]}\n"
        f"    return encoder.embed(samples{side})"
    )
    parts = ["## Embed", card.python_block(ours)]
    if code := _WITHOUT_US.get(recipe.library):
        kind = type(encoder.backbone.model).__name__ if not recipe.own_code else "AutoModel"
        parts += [
            f"{recipe.library} loads the model by itself too. The pooling, image size and prompts that its embeddings "
            f"were made with are in `{OUR_FOLDER}{stored_model.OPTIONS_FILE}`.",
            card.python_block(code.format(repo_id, kind)),
        ]
    elif recipe.library in _LIBRARY_NAMES:
        parts.append(
            f"The model is `model.onnx`, and its preprocessing is in `{OUR_FOLDER}{stored_model.OPTIONS_FILE}`. "
            "Loading it needs the `onnx` extra of cove-lightning, and runs no code from this repository."
        )
    return "\n\n".join(parts)

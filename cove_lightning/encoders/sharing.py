"""An encoder's part of a push: its files, and what the card says of it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cove_lightning.encoders.encoder import Encoder, write_model
from cove_lightning.hub import card, remote, stored_model
from cove_lightning.hub.drafts import OUR_FOLDER, Draft, Part
from cove_lightning.overlap.record import without_hashes
from cove_lightning.storage import files

# What an earlier model may have left that would be read as a part of this one, or as another copy of it.
_MODEL_FILES = (
    *stored_model.WEIGHTS,
    *stored_model.OPTIONS_FILES,
    *(f"{name}config.json" for name in ("", "adapter_", "preprocessor_", "processor_", "sentence_bert_", "tokenizer_")),
    *("config_sentence_transformers.json", "modules.json", "hyperparams.yaml", "*.index.json", "[0-9]_*/*"),
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *("onnx/*", "openvino/*", ".cove_encoder.files"),
)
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
    if base_model is not None:
        options["base_model"] = remote.check_repository(base_model)
    saved = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    saved.pop(remote.CARD, None)
    sent: dict[str, bytes | Path] = {name: _without_local_paths(path) for name, path in saved.items()}
    sent[OUR_FOLDER + stored_model.OPTIONS_FILE] = files.to_json(options | {"files": list(saved)})
    library = encoder.backbone.recipe.library

    def add(draft: Draft) -> None:
        earlier = stored_model.saved_options(draft)
        draft.replace([*_MODEL_FILES, *map(str, earlier.get("files", ()))], sent)
        metadata: dict[str, Any] = {
            "library_name": _LIBRARY_NAMES.get(library, library),
            "tags": [_TAGS[encoder.modality]],
        }
        base = options.get("base_model")
        if base != draft.repo_id and (base or earlier.get("base_model")):
            metadata["base_model"] = base
        draft.card = card.with_metadata(draft.card, metadata)
        draft.card = card.with_section(draft.card, "encoder", _usage(encoder, draft.repo_id), at_top=True)

    return add


def _without_local_paths(path: Path) -> bytes | Path:
    """Return a file to send. Libraries note in their settings which folder a model was read from."""
    if not path.name.endswith("config.json"):
        return path
    settings = json.loads(path.read_bytes())

    def is_local(key: str, value: Any) -> bool:
        names_place = key.endswith(("name_or_path", "_file")) and isinstance(value, str)
        return names_place and key != "base_model_name_or_path" and not remote.REPOSITORY.fullmatch(value)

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

"""Checks on a repository's settings, before a library reads them and silently falls back on its defaults."""

import re
from pathlib import PurePosixPath
from typing import Any

from cove_lightning.encoders.families import unused
from cove_lightning.encoders.request import Request

_SETTINGS_FILES = r".*config.*\.json|special_tokens_map\.json|added_tokens\.json"
_CODE_FILES = ("config.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json")
_SENTENCE_FILES = ("sentence_bert_config.json", "config_sentence_transformers.json")


def fetch_settings(request: Request, modules: list[dict[str, Any]], *, is_text: bool) -> None:
    """Fetch every file of settings, and refuse a model that lacks one only because it was never fetched."""
    repository = request.repository
    for folder in {"", *(module.get("path", "") for module in modules)}:
        for name in repository.listed(_SETTINGS_FILES, folder):
            repository.find(name)
    if is_text and not modules and (sign := repository.first(*_SENTENCE_FILES, "1_Pooling/config.json")):
        request.refuse(
            f"{request.location} has settings of sentence-transformers ({sign.name}), but not the modules.json that "
            "says how it pools.",
            "Download or copy the whole model.",
        )
    # Offline and without a list of the files, only those that the libraries themselves ask for can be insisted on.
    deciding = ["config_sentence_transformers.json"] if modules else ["modules.json", "tokenizer_config.json"] * is_text
    for module in modules:
        kind = module.get("type", "").rpartition(".")[2]
        if own := {"Transformer": _SENTENCE_FILES[0], "Pooling": "config.json", "Dense": "config.json"}.get(kind):
            deciding.append(str(PurePosixPath(module.get("path", ""), own)))
    if lacking := [name for name in deciding if not repository.find(name) and name in repository.unknown]:
        request.refuse(
            f"{lacking[0]} of {request.location} was never fetched, so it is not known how the model embeds.",
            "Load it once with a connection, or name a folder that holds all its files.",
        )


def require_trust(request: Request, folder: str = "") -> bool:
    """Refuse a repository with untrusted code of its own. Returns whether that code replaces a stock model type."""
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    maps = (request.repository.settings(str(PurePosixPath(folder, name))).get("auto_map") for name in _CODE_FILES)
    if not any(maps):
        return False
    if not request.trust_remote_code:
        request.refuse(
            f"{request.location} has its own code, without which it may embed otherwise.",
            "Read it, then set `trust_remote_code=True`.",
        )
    model_type = request.repository.settings(str(PurePosixPath(folder, "config.json"))).get("model_type")
    return request.trust_remote_code and model_type in CONFIG_MAPPING_NAMES


def check_kind_of_text_model(request: Request, config: dict[str, Any]) -> None:
    """Refuse models that have a stock architecture, but were not trained to give one dense vector for a text."""
    architecture, kind = "".join(config.get("architectures") or ()), None
    marked = {"sentence_transformers", "sbert_ce_default_activation_function"} & set(config)
    if architecture.endswith("ForSequenceClassification") and (marked or len(config.get("id2label", "01")) == 1):
        kind = "a cross-encoder, which scores two texts together"
    # Its files are those of any masked language model, so only its name or its card tells.
    elif architecture.endswith("ForMaskedLM") and "splade" in _name_and_tags(request).lower():
        kind = "a SPLADE model, whose embedding is sparse"
    if kind:
        unused.leave_head_out(request, f"{request.location} is {kind}.", chosen=request.pooling is not None)


def _name_and_tags(request: Request) -> str:
    card = request.repository.find("README.md")
    header = re.match(r"\s*---\n(.*?)\n---", card.read_text("utf-8-sig", "replace"), re.DOTALL) if card else None
    return PurePosixPath(request.location).name + (header[1] if header else "")

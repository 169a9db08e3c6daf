"""Checks on a repository's settings and weights, where a library would silently use a default or skip a weight."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath
from typing import Any

import safetensors
import torch

from cove_lightning.encoders.repository import Repository
from cove_lightning.encoders.request import Request

_SETTINGS_FILES = r".*config.*\.json|special_tokens_map\.json|added_tokens\.json"
_CODE_FILES = ("config.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json")
_SENTENCE_FILES = ("sentence_bert_config.json", "config_sentence_transformers.json")
# Makers drop these themselves when they embed: the heads of pretraining, and what only training reads.
_PRETRAINING = re.compile(
    r"(cls|pooler|decoder|lm_head|\w+_predictions|predictions|generator_lm_head|vocab_(transform|layer_norm|projector)"
    r"|sop_classifier|quantizer|project_(q|hid)|proj_out|final_proj|embeddings_project)\..*|label_embeddings_concat"
    r"|(.*\.)?(masked_spec_embed|mask_token|position_ids|token_type_ids|num_batches_tracked|inv_freq|masked_bias"
    r"|attn\.bias|attn_mask|relative_position_index|relative_coords_table"
    r"|embeddings\.position_embeddings\.weight|embeddings\.\w+\._weight)"
)
_ADAPTER = re.compile(r"lora_|ia3_|\.adapters?\.")
_WEIGHTS_FILE = r".*\.(safetensors|bin|pt|pth|ckpt)"
_ORDINARY_FILE = re.compile(
    r"(model|pytorch_model|open_clip_|adapter_model|optimizer|scheduler|scaler|rng_state|training_args|openvino).*"
)
_HEAD_FILE = re.compile("proj|head|linear|dense|pool|lora", re.IGNORECASE)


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
            f"{request.location} has its own code, without which it may embed differently.",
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
        refuse_unused_head(request, f"{request.location} is {kind}.", chosen=request.pooling is not None)


def _name_and_tags(request: Request) -> str:
    card = request.repository.find("README.md")
    header = re.match(r"\s*---\n(.*?)\n---", card.read_text("utf-8-sig", "replace"), re.DOTALL) if card else None
    return PurePosixPath(request.location).name + (header[1] if header else "")


def check_unused_weights(
    request: Request, names: Iterable[str], *, chosen: bool, task_heads: Collection[str] = ()
) -> None:
    """Refuse a model whose checkpoint has these weights to spare.

    Args:
        chosen: The user named the output. A head after it is then left out with a warning, but never an adapter.
        task_heads: The modules that turn features into class scores.
    """
    spare = sorted(name for name in names if name.split(".")[0] not in task_heads and not _PRETRAINING.fullmatch(name))
    if not spare:
        return
    fault = f"{request.location} has trained weights that would go unused: {len(spare):,}, such as {spare[0]}."
    if any(map(_ADAPTER.search, spare)):
        request.refuse(fault, "Merge the adapter into the model, or save it with PEFT's save_pretrained.")
    else:
        refuse_unused_head(request, fault, chosen=chosen)


def refuse_unused_head(request: Request, fault: str, *, chosen: bool) -> None:
    """Refuse a model whose makers use another output than ours, or warn if the user chose ours."""
    if chosen and request.loading_1_record is None:
        request.warnings.append(f"{fault} So these may not be the embeddings that its makers intend.")
    else:
        request.refuse(fault, "Choose another model, or build this one in a function and name that as `encoder`.")


def check_other_files(request: Request, *, chosen: bool) -> None:
    """Notice weights that lie beside the checkpoint. They may also be the same model in its makers' own format."""
    for name in request.repository.listed(_WEIGHTS_FILE):
        if not _ORDINARY_FILE.fullmatch(name):
            fault = f"{request.location} has trained weights in {name}, which would go unused."
            refuse_unused_head(request, fault, chosen=chosen or not _HEAD_FILE.search(name))


def stored_names(repository: Repository, folder: str = "") -> list[str]:
    """The names in the checkpoint that a library has just loaded, without reading its values."""
    for file in ("model.safetensors", "pytorch_model.bin"):
        name = str(PurePosixPath(folder, file))
        if path := repository.find(name):
            if path.suffix == ".bin":
                return list(torch.load(path, map_location="meta", weights_only=True))
            with safetensors.safe_open(path, "pt") as stored:
                return list(stored.keys())
        if index := repository.settings(f"{name}.index.json"):
            return list(index.get("weight_map", ()))
    return []


def foreign_to(model: torch.nn.Module, names: Collection[str]) -> list[str]:
    """The stored names that belong to no part of a model. Libraries rename weights, so only the first word counts."""
    prefix, own = getattr(model, "base_model_prefix", "") + ".", model.state_dict().keys()
    names = [name.removeprefix(prefix) for name in names]
    foreign = [name for name in names if not hasattr(model, name.split(".")[0])]
    adapters = [name for name in names if _ADAPTER.search(name) and name not in own]
    # If most are foreign, the library has converted the whole file from another layout.
    return adapters + (foreign if 2 * len(foreign) < len(names) else [])

"""Trained weights that a model's files hold and its embedding would not pass through."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

import safetensors
import torch

from cove_lightning.encoders.repository import Repository
from cove_lightning.encoders.request import Request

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


def check(request: Request, names: Iterable[str], *, chosen: bool, task_heads: Collection[str] = ()) -> None:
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
        leave_head_out(request, fault, chosen=chosen)


def leave_head_out(request: Request, fault: str, *, chosen: bool) -> None:
    """Refuse a model whose makers use another output than ours, or warn if the user chose ours."""
    if chosen and request.released is None:
        request.warnings.append(f"{fault} So these may not be the embeddings that its makers intend.")
    else:
        request.refuse(fault, "Choose another model, or build this one in a function and name that as `encoder`.")


def check_other_files(request: Request, *, chosen: bool) -> None:
    """Notice weights that lie beside the checkpoint. They may also be the same model in its makers' own format."""
    for name in request.repository.listed(_WEIGHTS_FILE):
        if not _ORDINARY_FILE.fullmatch(name):
            fault = f"{request.location} has trained weights in {name}, which would go unused."
            leave_head_out(request, fault, chosen=chosen or not _HEAD_FILE.search(name))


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

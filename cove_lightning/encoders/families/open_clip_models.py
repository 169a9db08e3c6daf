"""open_clip's repositories, either tower."""

import json
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from cove_lightning.core.doubts import Doubt
from cove_lightning.encoders.backbone import Backbone, Recipe, Steps, stack_by_shape
from cove_lightning.encoders.inputs.texts import TokenCheck
from cove_lightning.encoders.request import Request, steps_for

_CONFIG = "open_clip_config.json"
_WEIGHTS = ("open_clip_model.safetensors", "open_clip_pytorch_model.safetensors", "open_clip_pytorch_model.bin")
_TOKENIZER_FILES = r"(tokenizer|vocab|merges|spiece|sentencepiece|special_tokens|added_tokens).*|.*\.tiktoken"


@dataclass(frozen=True)
class _ClipTokens:
    tokenizer: Any
    prompt: str

    def __call__(self, texts: list[str]) -> Tensor:
        tokens: Tensor = self.tokenizer([self.prompt + text for text in texts])
        return tokens

    def check(self, text: str) -> list[Doubt]:
        """open_clip's own tokenizers work on bytes, so they know every script. They add a token at each end."""
        return [Doubt.CUT] * (len(self.tokenizer.encode(self.prompt + text)) + 2 > self.tokenizer.context_length)


class OpenClipBackbone(Backbone):
    """`encode_image` or `encode_text`."""

    settings: dict[str, Any]
    tokenizer_files: list[Path]

    def forward(self, inputs: Tensor) -> Tensor:
        embeddings: Tensor = getattr(self.model, f"encode_{self.recipe.modality}")(inputs)
        return embeddings

    def save(self, folder: Path) -> None:
        weights = {name: each.contiguous().clone() for name, each in self.model.state_dict().items()}
        safetensors.torch.save_file(weights, folder / _WEIGHTS[0])
        (folder / _CONFIG).write_text(json.dumps(self.settings, indent=1))
        for path in self.tokenizer_files:
            shutil.copyfile(path, folder / path.name)


def load(request: Request, config: dict[str, Any]) -> Backbone:
    """The model that an `open_clip_config.json` describes."""
    modality, pooling = request.choose_modality("image", "text"), request.choose_pooling("projection")
    request.refuse_options("crop", because="keeps open_clip's own crop")
    request.require_library("open_clip", "open-clip", "open_clip_torch")
    import open_clip

    repository = request.repository
    settings = repository.settings(_CONFIG)
    if "trust_remote_code" in json.dumps(settings) and not request.trust_remote_code:
        raise ValueError(f"{request.location} runs its own code. Read it, then set `trust_remote_code=True`.")
    if not (weights := repository.first(*_WEIGHTS)):
        raise ValueError(f"{request.location} has no {_WEIGHTS[0]}, so its embeddings would be random.")
    # By its name on the Hub, open_clip would take the newest files and not those of the commit.
    place = f"local-dir:{weights.parent}"
    request.require_resizable(settings.get("model_cfg", {}).get("vision_cfg", {}).get("image_size", 224))
    try:
        model, transform = open_clip.create_model_from_pretrained(
            place,
            force_image_size=request.image_size,
            image_resize_mode="squash" if request.keeps_whole_image else None,
        )
    except RuntimeError as error:
        raise ValueError(f"The weights of {request.location} do not fit its {_CONFIG}: {error!s:.300}") from error

    prompts = request.prompts()
    tokenizer_files = []
    steps: Steps | dict[str, Steps] = Steps(transform, stack_by_shape)
    if modality == "image":
        preprocessing = dict(open_clip.get_model_preprocess_cfg(model))
    else:
        tokenizer_files = list(filter(None, map(repository.find, repository.listed(_TOKENIZER_FILES))))
        borrowed = settings["model_cfg"].get("text_cfg", {}).get("hf_tokenizer_name") and not tokenizer_files
        if borrowed and repository.is_folder:
            raise ValueError(f"{request.location} has no tokenizer files, so every word would be unknown to it.")
        tokenizer = open_clip.get_tokenizer(f"hf-hub:{request.location}" if borrowed else place)
        steps = steps_for(prompts, partial(_text_steps, tokenizer))
        preprocessing = {"max_tokens": tokenizer.context_length}
    recipe = Recipe(
        library="open_clip_torch",
        architecture=type(model).__name__,
        modality=modality,
        pooling=pooling,
        image_size=request.image_size,
        preprocessing=preprocessing,
        configuration=json.dumps(settings, sort_keys=True),
        **prompts,
    )
    backbone = OpenClipBackbone(model, steps, recipe)
    backbone.settings, backbone.tokenizer_files = settings, tokenizer_files
    return backbone


def _text_steps(tokenizer: Any, prompt: str) -> Steps:
    tokens, inner = _ClipTokens(tokenizer, prompt), getattr(tokenizer, "tokenizer", None)
    if not hasattr(inner, "num_special_tokens_to_add"):
        return Steps(str, tokens, tokens.check)
    return Steps(str, tokens, TokenCheck(inner, prompt, tokenizer.context_length, tokenizer.clean_fn))

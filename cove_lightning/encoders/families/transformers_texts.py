"""transformers' text models."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from cove_lightning.core import versions
from cove_lightning.encoders.backbone import Backbone, Steps, describe_tokenizer, pool_tokens
from cove_lightning.encoders.families import transformers_base as base
from cove_lightning.encoders.families import vetting
from cove_lightning.encoders.inputs.texts import TokenCheck
from cove_lightning.encoders.request import Request, steps_for

ANY_POOLING = ("mean", "cls", "max", "pooled", "lasttoken")
_T5, _SIGLIP = ("t5", "mt5", "umt5"), ("siglip", "siglip2")
# The poolings of each model type, its default first.
POOLINGS = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert", "mpnet", "albert"), ANY_POOLING[:4]),
    **dict.fromkeys(("distilbert", "electra", "deberta-v2", "modernbert"), ANY_POOLING[:3]),
    **dict.fromkeys(_T5, ("mean", "max")),
    **dict.fromkeys(("clip", *_SIGLIP), ("projection",)),
}
# Their positions start after the padding index.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "mpnet")


@dataclass(frozen=True)
class _PaddedTokens:
    processor: Any
    prompt: str
    most: int
    padding: str
    cleaned: Callable[[str], str]

    def __call__(self, texts: list[str]) -> dict[str, Tensor]:
        options = {"padding": self.padding, "padding_side": "right", "truncation": True, "max_length": self.most}
        texts = [self.cleaned(self.prompt + text) for text in texts]
        return dict(self.processor(texts, return_tensors="pt", **options))


class TextBackbone(base.TransformersBackbone):
    """`mean`, `max` and `lasttoken` are over the real tokens, never the padding."""

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        if self.recipe.pooling == "projection":
            return base.features(self.model.get_text_features(**inputs))
        output = self.model(**inputs)
        if self.recipe.pooling == "pooled":
            return base.features(output)
        return pool_tokens(output.last_hidden_state, self.recipe.pooling or "", inputs["attention_mask"])


def load(request: Request, config: dict[str, Any]) -> Backbone:
    """A text model, or the text tower of a CLIP-like one."""
    model_type = config["model_type"]
    pooling = request.choose_pooling(*POOLINGS.get(model_type, ANY_POOLING))
    vetting.check_kind_of_text_model(request, config)
    kind = transformers.AutoModelForTextEncoding if model_type in _T5 else None
    model = base.load_model(request, pooling, POOLINGS, kind)
    tokenizer = _tokenizer(request)
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", 512)
    most = min(tokenizer.model_max_length, positions - (2 if model_type in _OFFSET_POSITIONS else 0))
    most = most_tokens(request, model, most)
    preprocessing = describe_tokenizer(tokenizer, most)
    if model_type in _SIGLIP and _misses_lower_case(request, tokenizer):
        preprocessing["lower_case"] = True
    # SigLIP reads its last position, and was trained with every text padded to the full length.
    padding = "max_length" if model_type in _SIGLIP else "longest"
    prompts = request.prompts()
    cleaned: Callable[[str], str] = str.lower if "lower_case" in preprocessing else str

    def steps(prompt: str) -> Steps:
        tokens = _PaddedTokens(tokenizer, prompt, most, padding, cleaned)
        return Steps(str, tokens, TokenCheck(tokenizer, prompt, most, cleaned))

    recipe = base.recipe(model, modality="text", pooling=pooling, preprocessing=preprocessing, **prompts)
    backbone = TextBackbone(model, steps_for(prompts, steps), recipe)
    if pooling == "cls":
        require_class_token(request, backbone, tokenizer)
    return backbone


def most_tokens(request: Request, model: Any, stated: int) -> int:
    """The stated number of tokens, or as many as have a position where positions start after the padding index."""
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    if not isinstance(table, torch.nn.Embedding) or table.padding_idx is None:
        return stated
    room = table.num_embeddings - table.padding_idx - 1
    return (
        room
        if room < stated and request.applies_correction(f"{request.location} fails on texts of {room + 1} tokens.")
        else stated
    )


def require_class_token(request: Request, backbone: Backbone, tokenizer: Any) -> None:
    """Refuse `cls` where the first token is a word of the text, or does not see the rest, as in a causal model."""
    inputs = backbone.steps.collate(["a b", "a c"])
    with torch.no_grad():
        first, second = backbone.eval()(inputs)
    blind = not torch.equal(*inputs["input_ids"]) and torch.allclose(first, second, rtol=1e-6, atol=1e-7)
    if blind or tokenizer("a")["input_ids"][0] not in tokenizer.all_special_ids:
        request.refuse(
            f"{request.location} has no class token that sees the whole text, so cls stands only for a text's start.",
            'Set `pooling="mean"`, or for a causal model `pooling="lasttoken"`.',
        )


def _tokenizer(request: Request) -> Any:
    absent = f"{request.location} has no tokenizer files, so every word would be unknown to it."
    try:
        tokenizer = base.pretrained(transformers.AutoTokenizer, request)
    except TypeError as error:
        if versions.is_missing_vocabulary(error):
            raise ValueError(absent) from error
        raise
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError(absent)
    if tokenizer.pad_token is None:  # as in most decoders; the mask hides it
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def _misses_lower_case(request: Request, tokenizer: Any) -> bool:
    """SigLIP 2 was trained on lower case, but its tokenizer is Gemma's, which ignores that setting."""
    cased = tokenizer("Zebra")["input_ids"] != tokenizer("zebra")["input_ids"]
    if not cased or not tokenizer.init_kwargs.get("do_lower_case", True):
        return False
    return request.applies_correction(f"{request.location} was trained on lower case, and is given capitals.")

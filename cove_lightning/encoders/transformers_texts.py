"""transformers' text models."""

from dataclasses import dataclass
from typing import Any

import transformers
from torch import Tensor

from cove_lightning.encoders import transformers_base as base
from cove_lightning.encoders.backbone import Backbone, Request, Steps, describe_tokenizer, pool_tokens
from cove_lightning.encoders.texts import TokenCheck

ANY_POOLING = ("mean", "cls", "max", "pooled")
# The poolings of each model type, its default first.
POOLINGS = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "mpnet", "albert"), ANY_POOLING),
    **dict.fromkeys(("distilbert", "electra", "deberta-v2", "modernbert"), ANY_POOLING[:3]),
    **dict.fromkeys(("clip", "siglip"), ("projection",)),
}
# Their positions start after the padding index.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "mpnet")


@dataclass(frozen=True)
class _Tokens:
    processor: Any
    prompt: str
    most: int
    padding: str

    def __call__(self, texts: list[str]) -> dict[str, Tensor]:
        options = {"padding": self.padding, "padding_side": "right", "truncation": True, "max_length": self.most}
        return dict(self.processor([self.prompt + text for text in texts], return_tensors="pt", **options))


class TextBackbone(base.TransformersBackbone):
    """`mean` and `max` are over the real tokens, never the padding."""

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
    pooling = request.pooling_among(*POOLINGS.get(model_type, ANY_POOLING))
    model, tokenizer = base.load_model(request, pooling), base.pretrained(transformers.AutoTokenizer, request)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError(f"{request.location} has no tokenizer files, so every word would be unknown to it.")
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", 512)
    most = min(tokenizer.model_max_length, positions - (2 if model_type in _OFFSET_POSITIONS else 0))
    # SigLIP reads its last position, and was trained with every text padded to the full length.
    tokens = _Tokens(tokenizer, request.prompt or "", most, "max_length" if model_type == "siglip" else "longest")
    preprocessing = describe_tokenizer(tokenizer, most)
    return TextBackbone(
        model,
        Steps(str, tokens, TokenCheck(tokenizer, request.prompt, most)),
        base.recipe(model, modality="text", pooling=pooling, prompt=request.prompt, preprocessing=preprocessing),
    )

"""sentence-transformers models, with their own pooling, prompts and further layers."""

from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cove_lightning.encoders.backbone import Backbone, Recipe, Request, Steps, describe_tokenizer
from cove_lightning.encoders.texts import TokenCheck


class SentenceBackbone(Backbone):
    """What `encode` computes, but with gradients."""

    def forward(self, inputs: dict[str, Any]) -> Tensor:
        embeddings: Tensor = self.model(dict(inputs))["sentence_embedding"]
        return embeddings[:, : self.model.truncate_dim]

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(str(folder), create_model_card=False)


def load(request: Request, config: dict[str, Any]) -> Backbone:
    """The model that a `modules.json` describes."""
    modality = request.modality_among("text")
    if find_spec("sentence_transformers") is None:
        raise ValueError(f"{request.location} needs the text extra: run `pip install sentence-transformers`.")
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling

    model = SentenceTransformer(
        request.location,
        revision=request.commit,
        trust_remote_code=request.trust_remote_code,
        device="cpu",
        model_kwargs={"dtype": torch.float32},
    )
    pooling = None
    for index, layer in enumerate(model):
        if isinstance(layer, Pooling):
            own = layer.pooling_mode if isinstance(layer.pooling_mode, str) else "+".join(layer.pooling_mode)
            pooling = request.pooling_among(*dict.fromkeys((own, "mean", "cls", "max")))
            if pooling != own:
                model[index] = Pooling(**layer.get_config_dict() | {"pooling_mode": pooling})
    if pooling is None and request.pooling:
        raise ValueError(f"{request.location} has no pooling layer to change.")
    for layer in model:
        if getattr(getattr(layer, "auto_model", None), "pooler", None) is not None and _reads_tokens(layer):
            layer.auto_model.pooler = None  # unused, and random where the checkpoint has none

    asked = model.default_prompt_name if request.prompt is None else request.prompt
    prompt = model.prompts.get(asked, asked)
    if request.prompt and not prompt:
        raise ValueError(
            f"{request.location} has no text for the prompt {asked!r}. Give the text, such as '{asked}: '."
        )
    tokenizer = model.tokenizer
    recipe = Recipe(
        library="sentence-transformers",
        architecture="+".join(
            [config.get("model_type", "static"), *(type(layer).__name__ for layer in list(model)[1:])]
        ),
        modality=modality,
        pooling=pooling,
        prompt=prompt,
        preprocessing=describe_tokenizer(tokenizer, model.max_seq_length) if callable(tokenizer) else {},
        configuration=f"{model!r} {model.truncate_dim} {config}",
    )
    tokenize = partial(_without_weights(model).preprocess, prompt=prompt or None)
    return SentenceBackbone(model, Steps(str, tokenize, _token_check(model, prompt)), recipe)


def _without_weights(model: Any) -> Any:
    """A copy that shares the tokenizer, and whose tensors have shapes but no values."""
    replaced = {id(each): each.detach().to("meta") for each in model.buffers()}
    replaced |= {id(each): torch.nn.Parameter(each.detach().to("meta"), False) for each in model.parameters()}
    return deepcopy(model, replaced | {id(model.tokenizer): model.tokenizer})


def _token_check(model: Any, prompt: str | None) -> TokenCheck | None:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

    tokenizer, most = model.tokenizer, model.max_seq_length
    if isinstance(tokenizer, Tokenizer):  # as static embeddings have
        most = (tokenizer.truncation or {}).get("max_length", most)
        unknown = getattr(tokenizer.model, "unk_token", None)
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=deepcopy(tokenizer), unk_token=unknown)
        most += tokenizer.num_special_tokens_to_add()  # they add none
    return TokenCheck(tokenizer, prompt, most or torch.inf) if isinstance(tokenizer, PreTrainedTokenizerBase) else None


def _reads_tokens(layer: Any) -> bool:
    return getattr(layer, "module_output_name", None) == "token_embeddings"

"""sentence-transformers models, with their own pooling, prompts and further layers."""

from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cove_lightning.encoders.backbone import Backbone, Recipe, Steps, describe_tokenizer, stack_by_shape
from cove_lightning.encoders.families import transformers_base, transformers_texts, vetting
from cove_lightning.encoders.inputs.texts import TokenCheck
from cove_lightning.encoders.request import Request, steps_for


class SentenceBackbone(Backbone):
    """What `encode` computes, but with gradients."""

    def forward(self, inputs: dict[str, Any]) -> Tensor:
        embeddings: Tensor = self.model({"modality": self.recipe.modality, **inputs})["sentence_embedding"]
        return embeddings[:, : self.model.truncate_dim]

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(str(folder), create_model_card=False)


def load(request: Request, config: dict[str, Any]) -> Backbone:
    """The model that a `modules.json` describes."""
    request.require_library("sentence_transformers", "text", "sentence-transformers")
    own_code = _vet(request)
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling

    with transformers_base.without_loading_notices():
        model = SentenceTransformer(
            request.location,
            revision=request.commit,
            trust_remote_code=request.trust_remote_code,
            device="cpu",
            model_kwargs={"dtype": torch.float32},
        )
    # Models that put an image among the tokens of a text need more than its pixels.
    modality = request.choose_modality("text", *["image"] * (model.supports("image") and not _reads_tokens(model[0])))
    request.refuse_options(
        "image_size", "crop", because="keeps its image processor's own. To embed whole images, make them square"
    )
    pooling = own = None
    for index, layer in enumerate(model):
        if isinstance(layer, Pooling):
            own = layer.pooling_mode if isinstance(layer.pooling_mode, str) else "+".join(layer.pooling_mode)
            pooling = request.choose_pooling(*dict.fromkeys((own, "mean", "cls", "max", "lasttoken")))
            if pooling != own:
                model[index] = Pooling(**layer.get_config_dict() | {"pooling_mode": pooling})
    if pooling is None and request.pooling:
        raise ValueError(f"{request.location} has no pooling layer to change.")
    if _reads_tokens(model[0]) and {type(layer).__name__ for layer in model} <= {"Transformer", "Dense", "Normalize"}:
        raise ValueError(
            f"{request.location} has no pooling layer, so it gives a vector for each token, as ColBERT does."
        )
    _check_transformers(request, model)

    prompts = request.prompts(partial(_prompt, request, model)) if modality == "text" else {}
    tokenizer, weightless = model.tokenizer, _without_weights(model)
    described = modality == "text" and callable(tokenizer)
    recipe = Recipe(
        library="sentence-transformers",
        architecture="+".join(
            [config.get("model_type", "static"), *(type(layer).__name__ for layer in list(model)[1:])]
        ),
        modality=modality,
        pooling=pooling,
        preprocessing=describe_tokenizer(tokenizer, model.max_seq_length) if described else {},
        configuration=f"{model!r} {model.truncate_dim} {config}",
        own_code=own_code,
        similarity=_other_similarity(model),
        **prompts,
    )
    if modality == "image":
        return SentenceBackbone(model, Steps(partial(_pixels, weightless), stack_by_shape), recipe)

    def steps(prompt: str) -> Steps:
        return Steps(str, partial(weightless.preprocess, prompt=prompt or None), _token_check(model, prompt))

    backbone = SentenceBackbone(model, steps_for(prompts, steps), recipe)
    if pooling == "cls" != own:
        transformers_texts.require_class_token(request, backbone, tokenizer)
    return backbone


def _other_similarity(model: Any) -> str | None:
    """The similarity that a model declares, unless it ranks pairs as the cosine does."""
    has_unit_length = type(model[-1]).__name__ == "Normalize" and not model.truncate_dim
    like_cosine = ("cosine", "dot", "euclidean") if has_unit_length else ("cosine",)
    return None if model.similarity_fn_name in like_cosine else str(model.similarity_fn_name)


def _pixels(model: Any, image: Any) -> dict[str, Tensor]:
    return {name: each[0] for name, each in model.preprocess([image]).items() if isinstance(each, Tensor)}


def _vet(request: Request) -> bool:
    """Refuse what the library would silently turn into another model. Returns `own_code` for the recipe."""
    repository = request.repository
    modules = repository.settings("modules.json", list)
    kinds = [repository.settings("config_sentence_transformers.json").get("model_type", "SentenceTransformer")]
    kinds += ["SparseEncoder" for module in modules if "sparse_encoder" in module.get("type", "")]
    if other := [kind for kind in kinds if kind != "SentenceTransformer"]:
        request.refuse(
            f"{request.location} is a {other[0]} model, which was not trained to give one dense vector for a text.",
            "Choose a dense embedding model.",
        )
    if repository.find("adapter_config.json"):
        request.require_library("peft", "peft", "peft")
    return any([vetting.require_trust(request, module.get("path", "")) for module in modules])  # noqa: C419


def _check_transformers(request: Request, model: Any) -> None:
    """Fit each transformers model inside to its weights and its positions."""
    folders = {module["name"]: module["path"] for module in request.repository.settings("modules.json", list)}
    for name, layer in model.named_children():
        if (inner := getattr(layer, "auto_model", None)) is None:
            continue
        spare = vetting.foreign_to(inner, vetting.stored_names(request.repository, folders.get(name, "")))
        # The makers' own list of modules leaves such a head out too.
        transformers_base.check_unused(request, inner, spare, chosen=True)
        trained = [each.any() for weight, each in inner.named_parameters() if "lora_B" in weight]
        if trained and not any(trained):
            request.refuse(f"The adapter in {request.location} is not applied.", "Merge it, and save the model again.")
        if _reads_tokens(layer) and getattr(inner, "pooler", None) is not None:
            inner.pooler = None  # unused, and random where the checkpoint has none
        stated = layer.max_seq_length
        most = stated and transformers_texts.most_tokens(request, inner, stated)
        if most != stated:
            layer.max_seq_length = most


def _prompt(request: Request, model: Any, asked: str | None) -> str | None:
    prompt: str | None = model.prompts.get(model.default_prompt_name if asked is None else asked, asked)
    # The library gives every model the names query and document. One side's may be empty on purpose.
    if asked and not prompt and (asked == request.prompt or not any(model.prompts.values())):
        raise ValueError(
            f"{request.location} has no text for the prompt {asked!r}. Give the text, such as '{asked}: '."
        )
    return prompt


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

"""Text models in ONNX files, with the tokenizer and the pooling that lie beside them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import torch
from torch import Tensor

from cove_lightning.encoders.backbone import Recipe, Steps, describe_tokenizer, pool_tokens, stack_by_shape
from cove_lightning.encoders.families.onnx_graphs import Graph, OnnxBackbone
from cove_lightning.encoders.inputs.texts import TokenCheck
from cove_lightning.encoders.request import Request, steps_for

INPUTS = ("input_ids", "attention_mask", "token_type_ids")
POOLINGS = ("mean", "cls", "max", "lasttoken")
_TOKEN_OUTPUTS = ("last_hidden_state", "token_embeddings")
_OLDER_POOLING_KEYS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "lasttoken": "lasttoken"}


@dataclass(frozen=True)
class Tokens:
    """From one text to its tokens, with no padding."""

    processor: Any
    prompt: str
    most: int
    cleaned: Callable[[str], str] = str

    def __call__(self, text: str) -> dict[str, Tensor]:
        asked = {"return_token_type_ids": True, "return_attention_mask": True, "return_tensors": "pt"}
        tokens = self.processor(self.cleaned(self.prompt + text), truncation=True, max_length=self.most, **asked)
        return {name: tokens[name][0] for name in INPUTS}

    def steps(self) -> Steps:
        """Return the preprocessing that this stands for."""
        return Steps(self, stack_by_shape, TokenCheck(self.processor, self.prompt, self.most, self.cleaned))


class OnnxTextBackbone(OnnxBackbone):
    """`pooling` is a pooling of the tokens, or the name of an output that is pooled already."""

    output: str

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        # A quantised model scales its values by all that a batch holds, so each text runs alone.
        rows = [{name: each[[row]] for name, each in inputs.items()} for row in range(len(inputs["input_ids"]))]
        found = torch.cat([self.model(row, self.output) for row in rows])
        return found if found.ndim == 2 else pool_tokens(found, self.recipe.pooling or "", inputs["attention_mask"])

    def save_preprocessing(self, folder: Any) -> dict[str, Any]:
        tokens: Any = self.steps.transform
        tokens.processor.save_pretrained(folder)
        return {"max_tokens": tokens.most}


def load(request: Request, name: str, graph: Graph, version: str) -> OnnxTextBackbone:
    """The text model in one file of a repository."""
    modality = request.choose_modality("text")
    if request.recorded is None:
        request.refuse_options("preprocessing", because="has its own tokenizer")
    if unknown := set(graph.inputs) - set(INPUTS):
        raise ValueError(f"{name} takes {min(unknown)}, and a text model may take only {', '.join(INPUTS)}.")
    tokenizer = tokenizer_of(request, name)
    stated = (request.saved_onnx and request.saved_onnx.preprocessing) or {}
    most = stated.get("max_tokens") or _most_tokens(request, tokenizer)
    output, pooling = _output_and_pooling(request, name, graph)
    prompts = request.prompts()
    recipe = Recipe(
        library="onnxruntime",
        library_version=version,
        architecture="onnx",
        modality=modality,
        pooling=pooling,
        preprocessing=describe_tokenizer(tokenizer, most),
        **prompts,
    )
    backbone = OnnxTextBackbone(
        graph, steps_for(prompts, lambda prompt: Tokens(tokenizer, prompt, most).steps()), recipe
    )
    backbone.output = output
    return backbone


def tokenizer_of(request: Request, name: str) -> Any:
    """Return the tokenizer beside an ONNX file, or else the one in the root of its repository."""
    import transformers

    repository = request.repository
    for folder in dict.fromkeys((PurePosixPath(name).parent, PurePosixPath())):
        if repository.first(*(str(folder / file) for file in ("tokenizer.json", "tokenizer_config.json"))):
            place = {"revision": repository.commit, "subfolder": "/".join(folder.parts)}
            offline = repository.offline
            return transformers.AutoTokenizer.from_pretrained(
                repository.location, local_files_only=offline, trust_remote_code=request.trust_remote_code, **place
            )
    raise ValueError(
        f"{name} is a text model, but {request.location} has no tokenizer.json. Put the model's tokenizer beside it."
    )


def _most_tokens(request: Request, tokenizer: Any) -> int:
    """Return where texts are cut: as sentence-transformers' settings say, or else at the model's limit."""
    settings, config = map(request.repository.settings, ("sentence_bert_config.json", "config.json"))
    # These types start their positions after the padding index.
    offset = 2 * (config.get("model_type") in ("roberta", "xlm-roberta", "camembert", "mpnet"))
    limit = min(tokenizer.model_max_length, config.get("max_position_embeddings", 512 + offset) - offset)
    return int(settings.get("max_seq_length") or limit)


def _output_and_pooling(request: Request, name: str, graph: Graph) -> tuple[str, str]:
    pooled = [output for output, axes in graph.outputs.items() if axes == 2]
    of_tokens = [output for output in graph.outputs if output in _TOKEN_OUTPUTS]
    of_tokens = of_tokens or [output for output, axes in graph.outputs.items() if axes == 3 and output != "logits"]
    modules = request.repository.settings("modules.json", list)
    kinds = [module.get("type", "").rpartition(".")[2] for module in modules]
    default = "sentence_embedding" if "sentence_embedding" in pooled else None
    if default is None and of_tokens and "Dense" not in kinds:
        own = modules[kinds.index("Pooling")]["path"] if "Pooling" in kinds else "1_Pooling"
        default = _declared_pooling(request.repository.settings(f"{own}/config.json"))
    elif default is None and not of_tokens and len(pooled) == 1 and pooled != ["logits"]:
        default = pooled[0]
    offered = [*POOLINGS * bool(of_tokens), *pooled]
    if not offered or (request.pooling or default) is None:
        raise ValueError(
            f"It is not clear how {name}, with the outputs {', '.join(graph.outputs)}, gives its makers' embedding. "
            "Export it with an output sentence_embedding, or choose a `pooling` or an output's name as that."
        )
    pooling = request.choose_pooling(*dict.fromkeys(filter(None, (default, *offered))))
    return (pooling if pooling in pooled else of_tokens[0]), pooling


def _declared_pooling(settings: dict[str, Any]) -> str | None:
    """Return the pooling in sentence-transformers' settings, which is mean without any. None is one that we lack."""
    older = [key.removeprefix("pooling_mode_") for key, value in settings.items() if value is True and "mode" in key]
    modes = [_OLDER_POOLING_KEYS.get(each) for each in older] or [settings.get("pooling_mode", "mean")]
    return modes[0] if len(modes) == 1 and modes[0] in POOLINGS else None

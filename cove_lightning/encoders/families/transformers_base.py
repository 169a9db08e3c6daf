"""Loading a transformers model so that no weight that matters is left random or unused."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers

from cove_lightning.core.feedback import counted
from cove_lightning.encoders.backbone import Backbone, Recipe
from cove_lightning.encoders.families import vetting
from cove_lightning.encoders.request import Request

# Used only to mask inputs in pretraining, so checkpoints often leave them out.
_TRAINING_ONLY = ("masked_spec_embed", "mask_token")
# The heads of these tasks give scores for classes, words or boxes, and no embedding.
_TASK = re.compile(
    r".*(For(\w*Classification\w*|\w+LM|CTC|PreTraining|QuestionAnswering|MultipleChoice|MaskedImageModeling|XVector"
    r"|ConditionalGeneration|\w+(Segmentation|Detection|Estimation))|LMHeadModel|Backbone)"
)


class TransformersBackbone(Backbone):
    """A model one of whose steps keeps the library's tokenizer or extractor as `processor`."""

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        step: Any = self.steps.collate if self.recipe.modality == "text" else self.steps.transform
        step.processor.save_pretrained(folder)


def pretrained(kind: Any, request: Request, **arguments: Any) -> Any:
    """A tokenizer, image processor or feature extractor at the request's commit. An adapter may bring its own."""
    file = "tokenizer_config.json" if kind is transformers.AutoTokenizer else "preprocessor_config.json"
    source = request.adapter if request.adapter and request.adapter.find(file) else request.repository
    arguments["local_files_only"] = source.offline
    return kind.from_pretrained(
        source.location, revision=source.commit, trust_remote_code=request.trust_remote_code, **arguments
    )


@contextmanager
def without_loading_notices() -> Iterator[None]:
    """Hide what transformers says of new and unused weights. It would alarm, and those that matter are refused."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def load_model(request: Request, pooling: str, known_types: Collection[str], kind: Any = None, **arguments: Any) -> Any:
    """Load the model in float32. Refuse a checkpoint that lacks a weight for this pooling, or has unused weights."""
    kind, config = kind or transformers.AutoModel, request.repository.settings("config.json")
    own_classes = [name for name in config.get("auto_map") or () if name.startswith("AutoModel")]
    if own_classes and kind.__name__ not in own_classes:
        request.refuse(
            f"The code of {request.location} defines {own_classes[0]} but no {kind.__name__}, so that code is ignored.",
            "Build the model in a function, and name that as `encoder`.",
        )
    arguments |= {"revision": request.commit, "trust_remote_code": request.trust_remote_code}
    with without_loading_notices():
        model, loading = kind.from_pretrained(
            request.location, dtype=torch.float32, output_loading_info=True, **arguments
        )
    random = []
    for key in sorted(loading["missing_keys"]):
        if key.endswith(_TRAINING_ONLY):
            model.get_parameter(key).data.zero_()  # so that the weights hash alike in every load
        elif key.startswith("pooler.") and pooling != "pooled":
            model.pooler = None
        elif not key.endswith("num_batches_tracked"):
            random.append(key)
    if random:
        raise ValueError(
            f"{request.location} has no trained values for {counted(len(random), 'weight')}, such as {random[0]}, so "
            f"its {pooling} embeddings would be random. Choose another pooling or model."
        )
    chosen = request.pooling is not None and config["model_type"] in known_types
    check_unused(request, model, loading["unexpected_keys"], chosen=chosen)
    vetting.check_other_files(request, chosen=chosen)
    return model


def check_unused(request: Request, model: Any, names: Collection[str], *, chosen: bool) -> None:
    """Refuse a model that leaves these stored weights unused, unless they are the head of its declared task."""
    heads: set[str] = set()
    for architecture in filter(_TASK.fullmatch, model.config.architectures or ()) if names else ():
        if task := getattr(transformers, architecture, None):
            with torch.device("meta"):
                heads |= {name.split(".")[0] for name in task(deepcopy(model.config)).state_dict()}
    prefix = model.base_model_prefix
    heads -= {prefix, *dict(model.named_children())}
    vetting.check_unused_weights(
        request, [name.removeprefix(f"{prefix}.") for name in names], chosen=chosen, task_heads=heads
    )


def recipe(model: Any, *processors: Any, **fields: Any) -> Recipe:
    """The recipe of a loaded model, with its image processor or feature extractor."""
    configuration = "".join(part.to_json_string() for part in (model.config, *processors))
    return Recipe(library="transformers", architecture=model.config.model_type, configuration=configuration, **fields)


def features(output: Any) -> torch.Tensor:
    """The projected embedding from one tower of a CLIP-like model."""
    projected: torch.Tensor = output if isinstance(output, torch.Tensor) else output.pooler_output
    return projected

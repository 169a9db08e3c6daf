"""Loading a transformers model so that no weight that matters is left random."""

from pathlib import Path
from typing import Any

import torch
import transformers

from cove_lightning.encoders.backbone import Backbone, Recipe, Request

# Used only to mask inputs in pretraining, so checkpoints often leave them out.
_TRAINING_ONLY = ("masked_spec_embed", "mask_token")


class TransformersBackbone(Backbone):
    """A model one of whose steps keeps the library's tokenizer or extractor as `processor`."""

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        step: Any = self.steps.collate if self.recipe.modality == "text" else self.steps.transform
        step.processor.save_pretrained(folder)


def pretrained(kind: Any, request: Request, **arguments: Any) -> Any:
    """`from_pretrained` at the request's commit."""
    return kind.from_pretrained(
        request.location, revision=request.commit, trust_remote_code=request.trust_remote_code, **arguments
    )


def load_model(request: Request, pooling: str, kind: Any = None, **arguments: Any) -> Any:
    """The model in float32, refused if its checkpoint lacks a weight that this pooling uses."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its warning about new weights would alarm, and they are checked here
    try:
        model, loading = pretrained(
            kind or transformers.AutoModel, request, dtype=torch.float32, output_loading_info=True, **arguments
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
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
            f"{request.location} has no trained values for {len(random)} weights, such as {random[0]}, so its "
            f"{pooling} embeddings would be random. Choose another pooling or model."
        )
    return model


def recipe(model: Any, *processors: Any, **fields: Any) -> Recipe:
    """The recipe of a loaded model, with its image processor or feature extractor."""
    configuration = "".join(part.to_json_string() for part in (model.config, *processors))
    return Recipe(library="transformers", architecture=model.config.model_type, configuration=configuration, **fields)


def features(output: Any) -> torch.Tensor:
    """The projected embedding from one tower of a CLIP-like model."""
    projected: torch.Tensor = output if isinstance(output, torch.Tensor) else output.pooler_output
    return projected

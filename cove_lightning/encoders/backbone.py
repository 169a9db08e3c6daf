"""What every family of models provides: its own preprocessing, and its right output."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.utils.data import default_collate


@dataclass(frozen=True)
class Request:
    """A model's place, which is a folder or a repository with its commit, and the user's choices for it."""

    location: str
    commit: str | None = None
    timm_name: str | None = None
    modality: str | None = None
    pooling: str | None = None
    image_size: int | None = None
    crop: float | None = None
    prompt: str | None = None
    trust_remote_code: bool = False

    def pooling_among(self, *offered: str) -> str:
        """The pooling asked for, by default the first offered."""
        if self.pooling not in (None, *offered):
            raise ValueError(
                f"The pooling of {self.location} must be one of {', '.join(offered)}; found {self.pooling!r}."
            )
        return self.pooling or offered[0]

    def modality_among(self, *offered: str) -> str:
        """The modality asked for, by default the first offered. Options that it has no use for are refused."""
        modality = self.modality or offered[0]
        if modality not in offered:
            raise ValueError(
                f"{self.location} embeds {' or '.join(offered)}, not {modality}. Choose an encoder for {modality}."
            )
        for option, owner in (("image_size", "image"), ("crop", "image"), ("prompt", "text")):
            if getattr(self, option) is not None and modality != owner:
                raise ValueError(f"{option} is for {owner} encoders, and {self.location} embeds {modality}.")
        return modality


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a model embeds. All but the last three fields go into reports."""

    library: str
    architecture: str
    modality: str
    pooling: str | None = None
    image_size: int | None = None
    crop: float | None = None
    prompt: str | None = None
    preprocessing: dict[str, Any] = field(default_factory=dict)
    configuration: str = ""
    sampling_rate: int = 16_000
    shortest_clip: int = 1

    @property
    def is_own(self) -> bool:
        """Whether this is a user's own module, and not one that `load_encoder` made."""
        return self.library == "torch"


@dataclass(frozen=True)
class Steps:
    """A model's own preprocessing, which holds no weights.

    Args:
        transform: From one decoded input to its features.
        collate: From a list of those to what `forward` takes.
        check_tokens: From a text to its flags.
    """

    transform: Callable[[Any], Any]
    collate: Callable[[list[Any]], Any]
    check_tokens: Any = None


class Backbone(nn.Module):
    """A model with its preprocessing and its recipe."""

    def __init__(self, model: nn.Module, steps: Steps, recipe: Recipe) -> None:
        super().__init__()
        self.model: Any = model
        self.steps = steps
        self.recipe = recipe

    @property
    def weights_dtype(self) -> torch.dtype:
        """The type of the first floating-point weight."""
        return next((each.dtype for each in self.parameters() if each.is_floating_point()), torch.float32)

    def cast(self, inputs: Any) -> Any:
        """Inputs for weights that were converted from float32, as a Trainer's true precisions do."""
        if (dtype := self.weights_dtype) == torch.float32:
            return inputs
        return apply_to_collection(inputs, Tensor, lambda each: each.to(dtype) if each.is_floating_point() else each)

    def forward(self, inputs: Any) -> Tensor:
        """One row for each input."""
        embeddings: Tensor = self.model(**inputs) if isinstance(inputs, Mapping) else self.model(inputs)
        return embeddings

    def save(self, folder: Path) -> None:
        """Write the model as its own library does."""
        raise ValueError(
            "An encoder built from your own module cannot be rebuilt from a folder. Save its weights yourself, and "
            "wrap it in `Encoder` again."
        )


def stack_by_shape(features: Sequence[Any]) -> Any:
    """A batch from each input's features.

    Inputs of unequal shape are not padded, which would change their embeddings. They come back as a list of parts,
    each with its `rows` in the batch.
    """
    rows_by_shape = defaultdict(list)
    for row, feature in enumerate(features):
        parts = feature.values() if isinstance(feature, Mapping) else [feature]
        rows_by_shape[tuple(getattr(part, "shape", ()) for part in parts)].append(row)
    if len(rows_by_shape) == 1:
        return default_collate(list(features))
    return [
        {"rows": torch.tensor(rows), "inputs": default_collate([features[row] for row in rows])}
        for rows in rows_by_shape.values()
    ]


def channels_last(images: Tensor) -> Tensor:
    """The memory layout in which a CPU's convolutions run fastest."""
    return images.contiguous(memory_format=torch.channels_last) if images.is_cpu else images


def pool_tokens(tokens: Tensor, pooling: str, mask: Tensor | None = None) -> Tensor:
    """From `(batch, tokens, width)` to the first token, or the mean or maximum of those that the mask keeps."""
    if pooling == "cls":
        return tokens[:, 0]
    kept = torch.ones_like(tokens[..., :1], dtype=torch.bool) if mask is None else mask.bool().unsqueeze(-1)
    if pooling == "max":
        return tokens.masked_fill(~kept, -torch.inf).amax(dim=1)
    return tokens.float().masked_fill(~kept, 0).sum(dim=1) / kept.sum(dim=1)


def describe_tokenizer(tokenizer: Any, most_tokens: int) -> dict[str, Any]:
    """A tokenizer by what it does, which outlasts changes in how libraries store it."""
    behaviour = [sorted(tokenizer.get_vocab().items()), tokenizer("Zèbre's  CARD, no. 42?")["input_ids"]]
    return {"max_tokens": most_tokens, "tokenizer": sha256(json.dumps(behaviour).encode()).hexdigest()[:16]}

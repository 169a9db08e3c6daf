"""What every family of models provides: its own preprocessing, and its right output."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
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


class Backbone(nn.Module):
    """A model with its recipe. `preprocess` turns a list of decoded inputs into what `forward` takes."""

    def __init__(self, model: nn.Module, preprocess: Callable[[list[Any]], Any], recipe: Recipe) -> None:
        super().__init__()
        self.model: Any = model
        self.preprocess = preprocess
        self.recipe = recipe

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


@dataclass(frozen=True)
class EachAlone:
    """Batch preprocessing from a transform of one input.

    Inputs of unequal shape are not padded, which would change their embeddings. They come back as a list of parts,
    each with its `rows` in the batch.
    """

    transform: Callable[[Any], Any]

    def __call__(self, items: Sequence[Any]) -> Any:
        features = [self.transform(item) for item in items]
        rows_by_shape = defaultdict(list)
        for row, feature in enumerate(features):
            parts = feature.values() if isinstance(feature, Mapping) else [feature]
            rows_by_shape[tuple(getattr(part, "shape", ()) for part in parts)].append(row)
        if len(rows_by_shape) == 1:
            return default_collate(features)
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

"""What every family of models provides: its own preprocessing, and its right output."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from typing import Any, cast

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.utils.data import default_collate

from cove_lightning.core.encoder_match import EncoderOptions
from cove_lightning.overlap import weights
from cove_lightning.overlap.record import TrainingRecord

_CPU_SECONDS_AT_ONCE = 30
_WHOLE = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


@dataclass(frozen=True, kw_only=True)
class Recipe(EncoderOptions):
    """How a model embeds. Its options, and the fields up to `preprocessing`, go into reports.

    Attributes:
        is_exported: It is a user's own module, which was saved as ONNX.
        own_code: The repository's code runs where transformers also has a stock class.
        similarity: What the model declares that it is scored by, where that ranks pairs otherwise than the cosine.
    """

    library: str
    library_version: str | None = None
    architecture: str
    modality: str
    preprocessing: dict[str, Any] = field(default_factory=dict)
    configuration: str = ""
    is_exported: bool = False
    own_code: bool = False
    similarity: str | None = None
    sampling_rate: int = 16_000
    shortest_clip: int = 1

    @property
    def is_own(self) -> bool:
        """Whether this is a user's own module, or its export, and not a published model."""
        return self.library == "torch" or self.is_exported


@dataclass(frozen=True)
class Steps:
    """A model's own preprocessing, which holds no weights.

    Args:
        transform: From one decoded input to its features.
        collate: From a list of those to what `forward` takes.
        check_tokens: From a text to its doubts.
        alike_by_design: Texts that differ get one embedding only where that is meant, so it is no doubt.
    """

    transform: Callable[[Any], Any]
    collate: Callable[[list[Any]], Any]
    check_tokens: Any = None
    alike_by_design: bool = False


class Backbone(nn.Module):
    """A model with its preprocessing, or with that of each side, and its recipe.

    Attributes:
        faults: What is wrong with its embedding, where it was built that way for a stored verifier.
        is_cheap: Whether embedding an input costs less than reading it from the cache would.
    """

    is_cheap = False

    def __init__(self, model: nn.Module, steps: Steps | dict[str, Steps], recipe: Recipe) -> None:
        super().__init__()
        self.model: Any = model
        self.side_steps = {} if isinstance(steps, Steps) else steps
        self.steps = steps if isinstance(steps, Steps) else next(iter(steps.values()))
        self.recipe = recipe
        self.faults: list[str] = []
        weights.carry_in_state_dict(self)

    def __getstate__(self) -> dict[str, Any]:
        # A copy or a pickle has new layers, which need the training record too.
        return super().__getstate__() | {"_record": weights.record_of(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        weights.remember(self, vars(self).pop("_record", TrainingRecord()))

    def of_side(self, side: str) -> "Backbone":
        """Return a view that shares the weights, and puts one side's prompt before every text."""
        view, prompt = copy(self), getattr(self.recipe, f"{side}_prompt")
        view.steps, view.side_steps = self.side_steps[side], {}
        view.recipe = replace(self.recipe, prompt=prompt or None, probe_prompt=None, reference_prompt=None)
        return view

    def weights_hash(self) -> str:
        """A hash of the values alone, because libraries rename and reorder weights between releases."""
        if self.is_sharded:
            raise ValueError("The weights are sharded over several processes. Load them from a checkpoint in one.")
        tensors = (each for each in self.state_dict().values() if isinstance(each, Tensor) and each.is_floating_point())
        tensors = (cast(Any, each).to_local() if hasattr(each, "device_mesh") else each for each in tensors)
        digests = sorted(
            sha256(each.detach().float().cpu().contiguous().numpy().data).digest() for each in tensors if each.numel()
        )
        return sha256(b"".join(digests)).hexdigest()

    def buffers_hash(self) -> str:
        """Return a hash of the integers and booleans in the model's state, which `weights_hash` leaves out."""
        digests = sorted(
            sha256(each.cpu().long().contiguous().numpy().tobytes()).digest()
            for name, each in self.state_dict().items()
            if isinstance(each, Tensor) and each.dtype in _WHOLE and not name.endswith("num_batches_tracked")
        )
        return sha256(b"".join(digests)).hexdigest()[:16]

    @property
    def is_sharded(self) -> bool:
        """Whether other processes hold parts of the weights, as under FSDP, so that one alone cannot use them."""
        # FSDP1 leaves flat pieces in place of the weights, or takes them out of their modules. Its state_dict waits
        # for the other processes, so it must be recognised first.
        if any(getattr(each, "_fsdp_flattened", False) for each in self.parameters()):
            return True
        if not all(getattr(each, "_fsdp_use_orig_params", True) for each in self.modules()):
            return True
        meshes = (getattr(each, "device_mesh", None) for each in self.state_dict().values())
        return any(mesh is not None and mesh.size() > 1 for mesh in meshes)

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

    def save(self, folder: Path) -> Any:
        """Write the model as its own library does. An ONNX model also returns what cove_encoder.json says of it."""
        raise NotImplementedError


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


def clips_at_once(waves: Tensor, rate: int) -> int:
    """How many of a batch of `(clips, samples)` to run together. A first convolution takes 7 MB for each second."""
    return max(1, _CPU_SECONDS_AT_ONCE * rate // waves.shape[1]) if waves.is_cpu else len(waves)


def channels_last(images: Tensor) -> Tensor:
    """The memory layout in which a CPU's convolutions run fastest."""
    return images.contiguous(memory_format=torch.channels_last) if images.is_cpu else images


def pool_tokens(tokens: Tensor, pooling: str, mask: Tensor | None = None) -> Tensor:
    """From `(batch, tokens, width)` to the first token, or the last, mean or maximum of those that the mask keeps."""
    if pooling == "cls":
        return tokens[:, 0]
    kept = torch.ones_like(tokens[..., :1], dtype=torch.bool) if mask is None else mask.bool().unsqueeze(-1)
    if pooling == "lasttoken":
        return tokens[torch.arange(len(tokens), device=tokens.device), kept[..., 0].cumsum(dim=1).argmax(dim=1)]
    if pooling == "max":
        return tokens.masked_fill(~kept, -torch.inf).amax(dim=1)
    return tokens.float().masked_fill(~kept, 0).sum(dim=1) / kept.sum(dim=1)


def describe_tokenizer(tokenizer: Any, most_tokens: int) -> dict[str, Any]:
    """A tokenizer by what it does, which outlasts changes in how libraries store it."""
    behaviour = [sorted(tokenizer.get_vocab().items()), tokenizer("Zèbre's  CARD, no. 42?")["input_ids"]]
    return {"max_tokens": most_tokens, "tokenizer": sha256(json.dumps(behaviour).encode()).hexdigest()[:16]}

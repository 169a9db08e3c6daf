"""transformers' audio models."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from cove_lightning.encoders.backbone import Backbone, Steps, clips_at_once, pool_tokens, stack_by_shape
from cove_lightning.encoders.families import transformers_base as base
from cove_lightning.encoders.request import Request

ANY_POOLING = ("mean", "max")
POOLINGS = dict.fromkeys(("wav2vec2", "wavlm", "hubert", "whisper"), ANY_POOLING)


@dataclass(frozen=True)
class Features:
    """A clip through its feature extractor."""

    processor: Any
    fixed_length: bool

    def __call__(self, clip: np.ndarray) -> dict[str, Tensor]:
        rate = self.processor.sampling_rate
        batch = self.processor(clip, sampling_rate=rate, return_tensors="pt", return_attention_mask=self.fixed_length)
        return {name: values[0] for name, values in batch.items()}


class AudioBackbone(base.TransformersBackbone):
    """`mean` and `max` are over the frames of the clip itself. `xvector` is a speaker model's own embedding."""

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        if "input_values" not in inputs:
            return self._embed(inputs)
        rows = clips_at_once(inputs["input_values"], self.recipe.sampling_rate)
        parts = zip(*(values.split(rows) for values in inputs.values()), strict=True)
        return torch.cat([self._embed(dict(zip(inputs, part, strict=True))) for part in parts])

    def _embed(self, inputs: dict[str, Tensor]) -> Tensor:
        pooling = self.recipe.pooling or ""
        if pooling == "xvector":
            embeddings: Tensor = self.model(**inputs).embeddings
            return embeddings
        if self.recipe.architecture != "whisper":
            return pool_tokens(self.model(**inputs).last_hidden_state, pooling)
        # Whisper pads every clip to 30 s, and one of its positions spans two frames.
        states = self.model.get_encoder()(inputs["input_features"]).last_hidden_state
        return pool_tokens(states, pooling, inputs["attention_mask"][:, 1::2])


def load(request: Request, config: dict[str, Any]) -> Backbone:
    """A speech model, with its speaker head if it has one."""
    speaker = any(name.endswith("ForXVector") for name in config.get("architectures") or ())
    pooling = request.choose_pooling(*(["xvector"] if speaker else []), *ANY_POOLING)
    kind = transformers.AutoModelForAudioXVector if pooling == "xvector" else None
    model = base.load_model(request, pooling, POOLINGS, kind)
    extractor = base.pretrained(transformers.AutoFeatureExtractor, request)
    whisper = config["model_type"] == "whisper"
    preprocessing = {"sampling_rate": extractor.sampling_rate, "normalize": getattr(extractor, "do_normalize", False)}
    recipe = base.recipe(
        model,
        extractor,
        modality="audio",
        pooling=pooling,
        preprocessing=preprocessing | ({"max_seconds": extractor.chunk_length} if whisper else {}),
        sampling_rate=extractor.sampling_rate,
        shortest_clip=2 * extractor.hop_length if whisper else _shortest_clip(model.config, pooling),
    )
    return AudioBackbone(model, Steps(Features(extractor, whisper), stack_by_shape), recipe)


def _shortest_clip(config: Any, pooling: str) -> int:
    """The samples that the convolutions need for one frame, or for two where a deviation over frames is taken."""
    length = 1
    if pooling == "xvector":
        length = 2 + sum(
            (kernel - 1) * step for kernel, step in zip(config.tdnn_kernel, config.tdnn_dilation, strict=True)
        )
    layers = zip(getattr(config, "conv_kernel", ()), getattr(config, "conv_stride", ()), strict=True)
    for kernel, stride in reversed(list(layers)):
        length = (length - 1) * stride + kernel
    return length

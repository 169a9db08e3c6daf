"""SpeechBrain's speaker models, such as ECAPA-TDNN."""

import os
import re
import shutil
from contextlib import nullcontext
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import yaml
from torch import Tensor, nn

from cove_lightning.encoders.backbone import Backbone, Recipe, Steps, clips_at_once, stack_by_shape
from cove_lightning.encoders.families import vetting
from cove_lightning.encoders.request import Request

_CONFIG = "hyperparams.yaml"
_STAGES = ("compute_features", "mean_var_norm", "embedding_model")
# SpeechBrain's own `verify_batch` does without these too.
_AFTER_THE_EMBEDDING = ("classifier", "mean_var_norm_emb", "label_encoder")
# A tag of this format can call any function. These only build layers.
_HARMLESS_TAG = re.compile(
    r"!ref|!tuple|!(new|name):(torch\.nn\.[A-Z]\w*|speechbrain\.("
    r"lobes\.features\.(Fbank|MFCC)|processing\.features\.InputNormalization"
    r"|lobes\.models\.(ECAPA_TDNN|Xvector|ResNet)\.(ECAPA_TDNN|Xvector|ResNet|Classifier)"
    r"|dataio\.encoder\.CategoricalEncoder|utils\.parameter_transfer\.Pretrainer))"
)


class SpeechBrainBackbone(Backbone):
    """What `encode_batch` computes, but with gradients."""

    config_file: Path
    stage_files: dict[str, Path]

    def cast(self, inputs: Any) -> Any:
        """SpeechBrain computes its features in float32 whatever the weights are, so only those features are cast."""
        return inputs.float()

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.cat(
            [self._embed(waves) for waves in inputs.split(clips_at_once(inputs, self.recipe.sampling_rate))]
        )

    def _embed(self, waves: Tensor) -> Tensor:
        whole = torch.ones(len(waves), device=waves.device)
        features = self.model.mean_var_norm(self.model.compute_features(waves), whole)
        dtype = self.weights_dtype
        # ECAPA makes float32 tensors midway, which layers of 16 bits take only under autocast.
        with torch.autocast(waves.device.type, dtype) if dtype.itemsize == 2 else nullcontext():
            embeddings: Tensor = self.model.embedding_model(features.to(dtype), whole)
        return embeddings.flatten(1)

    def save(self, folder: Path) -> None:
        shutil.copyfile(self.config_file, folder / _CONFIG)
        for stage, path in self.stage_files.items():
            if _has_weights(self.model[stage]):
                torch.save(self.model[stage].state_dict(), folder / path.name)
            else:
                shutil.copyfile(path, folder / path.name)


def load(request: Request, config: dict[str, Any]) -> Backbone:
    """The model that a `hyperparams.yaml` describes."""
    modality, pooling = request.choose_modality("audio"), request.choose_pooling("embedding")
    request.require_library("speechbrain", "speechbrain", "speechbrain")
    config_file = request.repository.find(_CONFIG)
    assert config_file is not None
    text = config_file.read_text(encoding="utf-8")
    settings = _built(request, text)
    modules = settings.get("modules") or {}
    if "pretrainer" not in settings or not set(_STAGES) <= set(modules):
        raise ValueError(
            f"{request.location} is not a SpeechBrain speaker model: its {_CONFIG} needs a pretrainer, and the modules "
            f"{', '.join(_STAGES)}. Build it in a function, and name that as `encoder`."
        )
    model, rate = nn.ModuleDict({stage: modules[stage] for stage in _STAGES}), int(settings.get("sample_rate", 16_000))
    recipe = Recipe(
        library="speechbrain",
        architecture=type(model.embedding_model).__name__,
        modality=modality,
        pooling=pooling,
        preprocessing={"sampling_rate": rate, "features": type(model.compute_features).__name__},
        configuration=text,
        sampling_rate=rate,
        shortest_clip=rate // 10,
    )
    backbone = SpeechBrainBackbone(model, Steps(torch.tensor, stack_by_shape), recipe)
    backbone.config_file, backbone.stage_files = config_file, _load_weights(request, model, settings["pretrainer"])
    return backbone


def _built(request: Request, text: str) -> dict[str, Any]:
    try:
        tags = {getattr(event, "tag", None) for event in yaml.parse(text, yaml.SafeLoader)}
    except yaml.YAMLError as error:
        raise ValueError(f"{_CONFIG} in {request.location} is damaged: {error}") from None
    if not request.trust_remote_code and (
        code := sorted(tag for tag in tags if tag and not _HARMLESS_TAG.fullmatch(tag))
    ):
        raise ValueError(
            f"{_CONFIG} in {request.location} can run arbitrary code, such as {code[0]}. Read it, then set "
            "`trust_remote_code=True`."
        )
    # Importing SpeechBrain would otherwise lower the precision of every matrix product in the process.
    os.environ.setdefault("SB_DISABLE_QUIRKS", "allow_tf32,disable_jit_profiling")
    from hyperpyyaml import load_hyperpyyaml

    return dict(load_hyperpyyaml(text))


def _load_weights(request: Request, model: nn.ModuleDict, pretrainer: Any) -> dict[str, Path]:
    """From the repository's own files. The pretrainer would follow its paths anywhere, and skip what misfits."""
    stages, found = {id(module): stage for stage, module in model.items()}, {}
    for name, module in pretrainer.loadables.items():
        file = PurePosixPath(str(pretrainer.paths.get(name, f"{name}.ckpt"))).name
        if id(module) not in stages:
            vetting.check_unused_weights(
                request, [name] * _has_weights(module), chosen=False, task_heads=_AFTER_THE_EMBEDDING
            )
            continue
        if not (path := request.repository.find(file)):
            raise ValueError(f"{request.location} has no {file}, which its {_CONFIG} names. Copy the whole model.")
        found[stages[id(module)]] = path
        if not _has_weights(module):
            statistics = type(pretrainer)(loadables={name: module}, paths={name: str(path)})
            statistics.collect_files()
            statistics.load_collected()
            continue
        try:
            module.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
        except RuntimeError as error:
            raise ValueError(f"{file} in {request.location} does not fit its {_CONFIG}: {error!s:.300}") from error
    if "embedding_model" not in found:
        raise ValueError(f"The pretrainer of {request.location} loads no embedding_model, so it would be random.")
    return found


def _has_weights(module: Any) -> bool:
    return isinstance(module, nn.Module) and any(True for _ in module.parameters())

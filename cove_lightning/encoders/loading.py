"""`load_encoder`: from one string to the family that knows the model."""

import json
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError, RemoteEntryNotFoundError

from cove_lightning.core import options
from cove_lightning.encoders.backbone import Backbone, Request
from cove_lightning.encoders.encoder import OPTIONS_FILE, SAVED_OPTIONS, Encoder
from cove_lightning.encoders.randomness import PrivateRandomness
from cove_lightning.storage import files

MOST_PIXELS_A_SIDE = 4096


@dataclass
class _SavedOptions:
    modality: str | None = None
    pooling: str | None = None
    image_size: int | None = None
    crop: float | None = None
    prompt: str | None = None


def load_encoder(
    name: str | os.PathLike[str] | Mapping[str, Any],
    *,
    modality: str | None = None,
    pooling: str | None = None,
    image_size: int | None = None,
    crop: float | None = None,
    prompt: str | None = None,
    revision: str | None = None,
    precision: str | None = None,
    trust_remote_code: bool = False,
) -> Encoder:
    """Load a timm, transformers or sentence-transformers model, with its own preprocessing.

    Args:
        name: A Hub repository, a timm name such as `resnet50.a1_in1k`, or a folder. Or a recorded description, such
            as `verifier.encoder`, whose commit, options and decoding are restored and checked.
        modality: `image`, `text` or `audio`. It picks the tower of CLIP and SigLIP, by default the image one.
        pooling: Another output than the family's default. docs/encoders.md lists them.
        image_size: The side in pixels that images are brought to.
        crop: For timm models, the share of the resized image that the centre crop keeps.
        prompt: Text to put before each text, or the name of one of the model's own prompts.
        revision: A branch, tag or commit. The commit that it resolves to is recorded.
        precision: `32-true`, which is the default, `bf16-mixed` or `16-mixed`.
        trust_remote_code: Allow the repository's own code to run.

    Raises:
        ValueError: If the model cannot be found, is not supported, would embed with random weights, or is not the
            one that was recorded.
    """
    if isinstance(name, Mapping):
        given = {"modality": modality, "pooling": pooling, "image_size": image_size, "crop": crop, "prompt": prompt}
        if extra := [key for key, value in (given | {"revision": revision}).items() if value is not None]:
            raise ValueError(f"A recorded description decides the encoder's options. Leave `{extra[0]}` out.")
        return load_recorded(
            {**name, "precision": precision} if precision else name,
            trust_remote_code=trust_remote_code,
            if_moved="Load it from where it is, and pass it to the verifier's check_encoder.",
        )
    if name is None:
        raise ValueError("The encoder's name is None. A verifier records one only if it was calibrated with `encoder`.")
    location, timm_name = _location(name, revision)
    request = Request(
        location=location,
        timm_name=timm_name,
        modality=None if modality is None else options.choice("modality", modality, options.MODALITIES),
        pooling=pooling,
        image_size=None if image_size is None else options.whole("image_size", image_size, 1, MOST_PIXELS_A_SIDE),
        crop=crop if crop in (None, 1) else options.share("crop", crop),
        prompt=prompt,
        trust_remote_code=trust_remote_code,
    )
    precision, local = options.precision(precision or "32-true"), Path(request.location).is_dir()
    found, commit = _configuration_files(request.location, revision)
    if OPTIONS_FILE in found:
        saved = files.from_json(found[OPTIONS_FILE], _SavedOptions, 1, f"{OPTIONS_FILE} in {name}")
        if request.modality in (None, saved.modality):
            request = replace(
                request, **{key: getattr(saved, key) for key in SAVED_OPTIONS if getattr(request, key) is None}
            )
    request = replace(request, commit=commit)
    try:
        config = dict(json.loads(found.get("config.json", b"{}")))
    except (TypeError, ValueError) as error:
        raise ValueError(f"config.json in {name} is damaged: {error}. Save or download the model again.") from None
    backbone = _wholly_trained(partial(_family(request, config, "modules.json" in found), request, config), location)
    encoder = Encoder(backbone, precision=precision)
    encoder._origin = {
        "name": f"timm/{timm_name}" if timm_name else location,
        "local": local,
        "revision": revision,
        "commit": commit,
    }
    return encoder


def load_recorded(
    recorded: Mapping[str, Any],
    *,
    moved_to: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
    if_moved: str = "Say where it is now with `encoder`.",
) -> Encoder:
    """The encoder of a description, from its recorded place or from `moved_to`. `if_moved` is the caller's advice."""
    name, known_as = moved_to or recorded.get("name"), recorded.get("name") or "a local encoder"
    if recorded.get("library") == "torch":
        raise ValueError(
            f"The recorded encoder, {known_as}, is your own module, which cannot be loaded by name. In Python, wrap "
            "it in Encoder again and pass that to the verifier's check_encoder."
        )
    if not name or (not moved_to and recorded.get("local") and not Path(name).is_dir()):
        raise ValueError(f"The verifier's encoder was a folder that is not here ({name or 'unnamed'}). {if_moved}")
    settings = {key: recorded.get(key) for key in SAVED_OPTIONS}
    # A Trainer has precisions that an encoder lacks.
    precision = recorded.get("precision") if recorded.get("precision") in options.PRECISIONS else None
    commit = recorded.get("commit") if name == recorded.get("name") else None
    try:
        encoder = load_encoder(
            name, revision=commit, precision=precision, trust_remote_code=trust_remote_code, **settings
        )
    except ValueError as error:
        raise ValueError(f"This verifier was calibrated with {known_as}. {error}") from error
    if found := encoder._conform_to(recorded):
        raise ValueError(
            f"This verifier was calibrated with {known_as}, and cannot be used with what {name} holds: it has "
            f"{'; '.join(found)}. Use the same encoder, or calibrate again."
        )
    if commit:
        encoder._origin["revision"] = recorded.get("revision")
    return encoder


def _wholly_trained(load: Callable[[], Backbone], location: str) -> Backbone:
    """Libraries fill in missing weights at random, some silently. Those are the ones that differ between two loads."""
    with PrivateRandomness() as private:
        state, backbone = private.generator.get_state(), load()
        # The global generator shows any draw that the private one could not take over.
        if torch.equal(state, private.generator.get_state()) and torch.equal(state, torch.get_rng_state()):
            return backbone
        with warnings.catch_warnings(action="ignore"):
            again = dict(load().model.named_parameters())
    random = [name for name, each in backbone.model.named_parameters() if not each.allclose(again[name], 0, 0, True)]
    if random:
        raise ValueError(
            f"{location} has no trained values for {len(random)} weights, such as {random[0]}, so its embeddings would "
            "be random. Check that its weights file belongs to its config, and that their names have no prefix."
        )
    return backbone


def _location(name: str | os.PathLike[str], revision: str | None) -> tuple[str, str | None]:
    """The folder or repository, and the timm name if timm builds that model from another name's weights."""
    path = Path(name).expanduser()
    if path.is_dir():
        if revision is not None:
            raise ValueError(f"{name} is a folder, which has no revisions. Leave `revision` out.")
        return str(path.resolve()), None
    text = os.fspath(name).removeprefix("hf-hub:")
    bare = text.removeprefix("timm/")
    if "/" not in bare:
        import timm

        if bare in (*timm.list_pretrained(), *timm.list_models(pretrained=True, include_tags=False)):
            known = timm.get_pretrained_cfg(bare)
            full = f"{known.architecture}.{known.tag}"
            if (known.hf_hub_id or "").startswith("timm/"):
                return known.hf_hub_id, None if known.hf_hub_id == f"timm/{full}" else full
    if path.is_file():
        raise ValueError(
            f"{name} is a file, and an encoder is a folder with a config.json, a Hub repository or a timm name. Give "
            "the folder that holds the model. For a checkpoint, load it into your own module and wrap that in Encoder."
        )
    return text, None


def _configuration_files(location: str, revision: str | None) -> tuple[dict[str, bytes], str | None]:
    """Those of the model's small files that exist, all from one commit, and that commit."""
    found: dict[str, bytes] = {}
    commit = None
    for file in ("config.json", "modules.json", OPTIONS_FILE):
        path = Path(location, file)
        if not Path(location).is_dir():
            try:
                path = Path(HfApi().hf_hub_download(location, file, revision=commit or revision))
                commit = path.parent.name
            except (EntryNotFoundError, HfHubHTTPError, HFValidationError) as error:
                if _is_absent(error, location, file, commit):
                    continue
                at = f" at the revision {revision}" if revision else ""
                raise ValueError(
                    f"{location} is not a folder, and no such model could be fetched from the Hub{at}. Check the name "
                    "and the connection; for a private or gated model, run `hf auth login`."
                ) from error
        if path.is_file():
            found[file] = path.read_bytes()
    if not found:
        raise ValueError(
            f"{location} has no config.json, so it is not a timm, transformers or sentence-transformers model."
        )
    return found, commit


def _is_absent(error: Exception, repository: str, file: str, commit: str | None) -> bool:
    """Tells a file that the model lacks from one that failed to arrive, without which it would embed otherwise."""
    if isinstance(error, RemoteEntryNotFoundError):
        return True
    if commit is None:
        return False
    # Mirrors of the Hub answer with a bare 404.
    statuses = [each.response.status_code for each in (error, error.__cause__) if isinstance(each, HfHubHTTPError)]
    return 404 in statuses or is_offline_mode() or try_to_load_from_cache(repository, file, revision=commit) is not None


def _family(
    request: Request, config: dict[str, Any], has_modules: bool
) -> Callable[[Request, dict[str, Any]], Backbone]:
    if has_modules:
        from cove_lightning.encoders import sentence_models

        return sentence_models.load
    if "architecture" in config:
        from cove_lightning.encoders import timm_models

        return timm_models.load
    from cove_lightning.encoders import transformers_audio, transformers_images, transformers_texts

    modules: dict[str, Any] = {"image": transformers_images, "text": transformers_texts, "audio": transformers_audio}
    model_type = config.get("model_type")
    offered = [modality for modality, module in modules.items() if model_type in module.POOLINGS]
    if not offered and not (model_type and request.modality and request.pooling):
        known = ", ".join(dict.fromkeys(kind for module in modules.values() for kind in module.POOLINGS))
        raise ValueError(
            f"{request.location} has the model type {model_type}, whose right embedding is not known here. The known "
            f"types are {known}. Give `modality` and `pooling` to choose an output yourself, or wrap your own module "
            "in `Encoder`."
        )
    if not offered and config.get("auto_map") and not request.trust_remote_code:
        raise ValueError(f"{request.location} runs its own code. Read it, then set `trust_remote_code=True`.")
    load: Callable[[Request, dict[str, Any]], Backbone] = modules[request.modality_among(*offered or modules)].load
    return load

"""What an encoder's name stands for, and the request that a family of models gets to load it."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cove_lightning.core.encoder_match import EncoderOptions
from cove_lightning.core.rows import PROBE, REFERENCE
from cove_lightning.encoders.backbone import Steps
from cove_lightning.encoders.repository import Repository, no_folder

# Anything else is a path, which is not sent to the Hub.
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_OWNERS = {"image_size": "image", "crop": "image", "prompt": "text", "probe_prompt": "text", "reference_prompt": "text"}


@dataclass(frozen=True)
class Request(EncoderOptions):
    """A model's files, and the user's choices for it.

    Attributes:
        timm_name: Set where timm's own registry describes the model, and the repository only holds its weights.
        adapter: The repository of a PEFT adapter for this model, whose tokenizer or processor goes before its own.
        recorded: The description that the model is restored from, if it is.
        loading_1_record: `recorded`, if it has loading 1. The model is then built as release 0.1 did, faults included.
        saved_size: The `image_size` with which an encoder was saved to these files.
        saved_onnx: What cove_encoder.json says of an encoder that was saved as ONNX.
        faults: What loading 1 gets wrong for this model.
        warnings: What to tell the caller once the model is loaded.
    """

    repository: Repository
    timm_name: str | None = None
    onnx_file: str | None = None
    preprocessing: str | Mapping[str, Any] | None = None
    trust_remote_code: bool = False
    adapter: Repository | None = None
    recorded: Mapping[str, Any] | None = None
    loading_1_record: Mapping[str, Any] | None = None
    saved_size: int | tuple[int, int] | None = None
    saved_onnx: Any = None
    faults: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def location(self) -> str:
        """The folder or the name on the Hub."""
        return self.repository.location

    @property
    def commit(self) -> str | None:
        """The commit that every file is taken from."""
        return self.repository.commit

    @property
    def origin(self) -> dict[str, Any]:
        """What a description records of where the model is."""
        name = f"{self.location}/{self.onnx_file}" if self.onnx_file and not self.saved_onnx else self.location
        return {
            "name": f"timm/{self.timm_name}" if self.timm_name else name,
            "local": self.repository.is_folder,
            "revision": self.repository.revision,
            "commit": self.commit,
        }

    @property
    def height_and_width(self) -> tuple[int, int] | None:
        """The size that images are brought to, if one was asked for."""
        return (self.image_size, self.image_size) if isinstance(self.image_size, int) else self.image_size

    @property
    def keeps_whole_image(self) -> bool:
        """Whether images are resized with no crop, which a height and a width ask for."""
        return isinstance(self.image_size, tuple)

    def require_resizable(self, own: int | Sequence[int]) -> None:
        """Refuse a size to which timm and open_clip would not fit a model's learnt positions, made for `own` pixels.

        Both take the stored grid for a square, and leave it as it is if it has the right number of patches.
        """
        own = self.saved_size or own
        height, width = (own, own) if isinstance(own, int) else own
        asked = self.height_and_width
        if asked and asked != (height, width) and (height != width or asked[0] * asked[1] == height * width):
            raise ValueError(
                f"The position embeddings of {self.location} were learnt for {height} by {width} pixels, and cannot be "
                f"fitted to {asked[0]} by {asked[1]}. Choose another size, such as `image_size=({height}, {width})`."
            )

    def applies_correction(self, fault: str) -> bool:
        """Record a fault of loading 1, and return whether to correct it. The correction must show in the recipe."""
        self.faults.append(fault)
        return self.loading_1_record is None

    def refuse(self, fault: str, advice: str) -> None:
        """Refuse a model that loading 1 embeds wrongly, unless a stored verifier needs just that."""
        if self.applies_correction(fault):
            raise ValueError(f"{fault} {advice}")

    def require_library(self, module: str, extra: str, packages: str) -> None:
        """Refuse a model whose library is not installed."""
        if find_spec(module) is None:
            raise ValueError(f"{self.location} needs the {extra} extra: run `pip install {packages}`.")

    def choose_pooling(self, *offered: str) -> str:
        """The pooling asked for, by default the first offered."""
        if self.pooling not in (None, *offered):
            raise ValueError(
                f"The pooling of {self.location} must be one of {', '.join(offered)}; found {self.pooling!r}."
            )
        return self.pooling or offered[0]

    def choose_modality(self, *offered: str) -> str:
        """The modality asked for, by default the first offered. Options that it has no use for are refused."""
        modality = self.modality or offered[0]
        if modality not in offered:
            raise ValueError(
                f"{self.location} embeds {' or '.join(offered)}, not {modality}. Choose an encoder for {modality}."
            )
        for option, owner in _OWNERS.items():
            if getattr(self, option) is not None and modality != owner:
                raise ValueError(f"{option} is for {owner} encoders, and {self.location} embeds {modality}.")
        return modality

    def refuse_options(self, *options: str, because: str) -> None:
        """Refuse options that would have no effect."""
        if given := [option for option in options if getattr(self, option) is not None]:
            raise ValueError(f"Leave `{given[0]}` out: {self.location} {because}.")

    def prompts(self, text_of: Callable[[str | None], str | None] = lambda asked: asked) -> dict[str, Any]:
        """The recipe's `prompt`, or else those of both sides if they differ. A side without one has the empty string.

        Args:
            text_of: Looks up a model's own prompts by name, and its default one by None.
        """
        probe, reference = (
            text_of(self.prompt if own is None else own) for own in (self.probe_prompt, self.reference_prompt)
        )
        if (probe or "") == (reference or ""):
            return {"prompt": probe}
        return {"probe_prompt": probe or "", "reference_prompt": reference or ""}


def find(name: str | os.PathLike[str], revision: str | None, *, ask_timm: bool = True) -> Request:
    """A request for the model of a name, with no choices yet. What is on this machine goes before the Hub."""
    path = Path(name).expanduser()
    text = os.fspath(name).removeprefix("hf-hub:")
    is_onnx = path.suffix.lower() == ".onnx"
    if path.is_dir() or (is_onnx and path.is_file()):
        if revision is not None:
            raise ValueError(f"{name} is on this machine, and so has no revisions. Leave `revision` out.")
        if path.is_dir():
            return Request(Repository.open(str(path.resolve())))
        # A clone of a repository has its ONNX files in a folder, and their tokenizer above that.
        is_in_clone = path.parent.name == "onnx" and (path.absolute().parents[1] / "tokenizer.json").is_file()
        root = path.absolute().parents[1 if is_in_clone else 0]
        return Request(Repository.open(str(root.resolve())), onnx_file=path.absolute().relative_to(root).as_posix())
    bare = text.removeprefix("timm/")
    if ask_timm and "/" not in bare and not is_onnx and (request := _from_timm(bare, revision)):
        return request
    if path.is_file():
        raise ValueError(
            f"{name} is a file, and an encoder is a folder with a config.json, a Hub repository, a timm name or an "
            "ONNX file. Give the folder that holds the model. For a checkpoint, name the function that builds its "
            "module as `encoder`, in the form module:function, and give the file as `checkpoint`."
        )
    if not is_onnx:
        if not _HUB_NAME.fullmatch(text):
            raise ValueError(no_folder(os.fspath(name)))
        return Request(Repository.open(text, revision))
    owner, repository, file = [*text.split("/", 2), "", ""][:3]
    if not file or owner in ("", ".", "..", "~") or Path(owner, repository).is_dir():
        raise ValueError(f"There is no file {name}. An ONNX file on the Hub is named owner/repository/file.onnx.")
    return Request(Repository.open(f"{owner}/{repository}", revision), onnx_file=file)


def _from_timm(name: str, revision: str | None) -> Request | None:
    import timm

    if name not in (*timm.list_pretrained(), *timm.list_models(pretrained=True, include_tags=False)):
        return None
    known = timm.get_pretrained_cfg(name)
    full = f"{known.architecture}.{known.tag}"
    if known.hf_hub_id:
        return Request(Repository.open(known.hf_hub_id, revision), None if known.hf_hub_id == f"timm/{full}" else full)
    if revision is not None:
        raise ValueError(f"timm fetches {full} from outside the Hub, so it has no revisions. Leave `revision` out.")
    return Request(Repository(f"timm/{full}", names=[]), full)


def steps_for(prompts: Mapping[str, Any], with_prompt: Callable[[str], Steps]) -> Steps | dict[str, Steps]:
    """The preprocessing under one prompt, or that of each side, from what `Request.prompts` gives."""
    if "prompt" in prompts:
        return with_prompt(prompts["prompt"] or "")
    return {side: with_prompt(prompts[f"{side}_prompt"]) for side in (PROBE, REFERENCE)}

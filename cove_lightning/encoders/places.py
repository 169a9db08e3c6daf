"""What an encoder's name stands for: a folder, a Hub repository, a timm name or an ONNX file."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cove_lightning.encoders.repository import Repository


@dataclass(frozen=True)
class Place:
    """Where a model's files are.

    Attributes:
        timm_name: Set where timm's own registry describes the model, and the repository only holds its weights.
    """

    repository: Repository
    timm_name: str | None = None
    onnx_file: str | None = None

    @property
    def origin(self) -> dict[str, Any]:
        """What a description records of it."""
        repository = self.repository
        name = f"{repository.location}/{self.onnx_file}" if self.onnx_file else repository.location
        return {
            "name": f"timm/{self.timm_name}" if self.timm_name else name,
            "local": repository.is_folder,
            "revision": repository.revision,
            "commit": repository.commit,
        }


def find(name: str | os.PathLike[str], revision: str | None) -> Place:
    """The place of a name. What is on this machine goes before what is on the Hub."""
    path, text = Path(name).expanduser(), os.fspath(name).removeprefix("hf-hub:")
    is_onnx = path.suffix.lower() == ".onnx"
    if path.is_dir() or (is_onnx and path.is_file()):
        if revision is not None:
            raise ValueError(f"{name} is on this machine, and so has no revisions. Leave `revision` out.")
        if path.is_dir():
            return Place(Repository.open(str(path.resolve())))
        return Place(Repository.open(str(path.parent.resolve())), onnx_file=path.name)
    if "/" not in (bare := text.removeprefix("timm/")) and not is_onnx and (place := _timm_place(bare, revision)):
        return place
    if path.is_file():
        raise ValueError(
            f"{name} is a file, and an encoder is a folder with a config.json, a Hub repository, a timm name or an "
            "ONNX file. Give the folder that holds the model. For a checkpoint, name the function that builds its "
            "module as `encoder`, in the form module:function, and give the file as `checkpoint`."
        )
    if not is_onnx:
        return Place(Repository.open(text, revision))
    owner, repository, file = [*text.split("/", 2), "", ""][:3]
    if not file or owner in ("", ".", "..", "~") or Path(owner, repository).is_dir():
        raise ValueError(f"There is no file {name}. An ONNX file on the Hub is named owner/repository/file.onnx.")
    return Place(Repository.open(f"{owner}/{repository}", revision), onnx_file=file)


def _timm_place(name: str, revision: str | None) -> Place | None:
    import timm

    if name not in (*timm.list_pretrained(), *timm.list_models(pretrained=True, include_tags=False)):
        return None
    known = timm.get_pretrained_cfg(name)
    full = f"{known.architecture}.{known.tag}"
    if known.hf_hub_id:
        return Place(Repository.open(known.hf_hub_id, revision), None if known.hf_hub_id == f"timm/{full}" else full)
    if revision is not None:
        raise ValueError(f"timm fetches {full} from outside the Hub, so it has no revisions. Leave `revision` out.")
    return Place(Repository(f"timm/{full}", names=[]), full)

"""What an encoder's name stands for: a folder, a Hub repository, a timm name or an ONNX file."""

import os
import re
from pathlib import Path

from cove_lightning.encoders.repository import Repository, no_folder
from cove_lightning.encoders.request import Request

# Anything else is a path, which is not sent to the Hub.
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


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
        return Request(Repository.open(str(path.parent.resolve())), onnx_file=path.name)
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

"""Atomic writes of single files, and versioned JSON."""

import hashlib
import os
import re
import stat
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

Stored = TypeVar("Stored")


def write_files(folder: str | os.PathLike[str], files: Mapping[str, bytes]) -> Path:
    """Write every file in full, then move them into place in order. A failed write leaves the old ones as they were."""
    folder = Path(folder).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    drafts = {name: folder / f".{uuid.uuid4().hex}.partial" for name in files}
    try:
        for name, draft in drafts.items():
            with draft.open("wb") as stream:
                keep_access(folder / name, draft)
                stream.write(files[name])
                stream.flush()
                os.fsync(stream.fileno())
        for name, draft in drafts.items():
            draft.replace(folder / name)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
    return folder


def write_file(path: Path, content: bytes) -> None:
    """Write the file that a user named: through a link, into a pipe or a device, and otherwise whole or not at all."""
    if (descriptor := _descriptor(path)) is not None:
        with open(descriptor, "wb", closefd=False) as stream:
            stream.write(content)
    elif path.exists() and not path.is_file():
        path.write_bytes(content)
    else:
        write_files(path.resolve().parent, {path.resolve().name: content})


def require_file(path: Path, inputs: Iterable[str | os.PathLike[str] | None] = ()) -> None:
    """Refuse, before any long work, a place where `write_file` cannot write, or would replace one of the `inputs`."""
    for each in map(Path.expanduser, map(Path, filter(None, inputs))) if path.is_file() else ():
        if each.is_file() and path.samefile(each):
            raise ValueError(f"`output` would overwrite {each}, which is one of the inputs. Choose another file.")
    if path.is_dir():
        raise ValueError(f"Cannot write to {path}: it is a folder. Name a file.")
    if _descriptor(path) is None and (path.is_file() or not path.exists()):
        require_folder(path.resolve().parent)


def _descriptor(path: Path) -> int | None:
    """The open file that a name such as /dev/stdout stands for. Replacing it would undo a shell's `>>`."""
    if path.name.isdigit() and re.fullmatch(rf"/dev/fd|/proc/{os.getpid()}/fd", str(path.parent.resolve())):
        return int(path.name)
    return _descriptor(path.parent / path.readlink()) if path.is_symlink() and path.exists() else None


def keep_access(old: Path, new: Path) -> None:
    """Give a file the owner and the mode of the one that it will replace, as far as that is allowed."""
    if not old.is_file():
        return
    status = old.stat()
    if hasattr(os, "chown"):
        for owner in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(new, *owner)
    with suppress(OSError):  # some file systems have no modes
        new.chmod(stat.S_IMODE(status.st_mode))


def to_json(value: object) -> bytes:
    """Strict, indented JSON."""
    return msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n"


@dataclass
class _Versioned:
    format_version: int


def from_json(content: bytes, kind: type[Stored], newest: int, source: object) -> Stored:
    """Parse and check a stored document, ignoring keys that `kind` does not know."""
    try:
        text = content.decode("utf-8-sig")
        version = msgspec.json.decode(text, type=_Versioned).format_version
        if 1 <= version <= newest:
            return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{source} is damaged, or is another kind of file: {error}.") from None
    raise ValueError(
        f"{source} has format {version}, and this release reads formats 1 to {newest}. Upgrade cove-lightning."
    )


def require_folder(folder: Path) -> None:
    """Refuse, before any long work, a place where no folder can be written."""
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise ValueError(f"Cannot write to {folder}: {existing} is not a folder that you may write in.")


def sha256_of(path: Path) -> str | None:
    """The hash of a file's content, or None if it is not a file."""
    if not path.is_file():
        return None
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()

"""Atomic writes, and versioned JSON."""

import os
import uuid
from collections.abc import Mapping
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
                stream.write(files[name])
                stream.flush()
                os.fsync(stream.fileno())
        for name, draft in drafts.items():
            draft.replace(folder / name)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
    return folder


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

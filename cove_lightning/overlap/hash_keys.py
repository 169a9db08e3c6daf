"""The secret keys under which training identities are hashed. Without its key, a hash cannot be tested for a name.

A key lies in the user's cache and beside the checkpoints of its run. Checkpoints and descriptions hold only its id.
"""

import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import fsspec

from cove_lightning.core import hashing
from cove_lightning.storage import files

# A process keeps its keys, so that a cache which cannot be written costs only later processes the check.
_KEYS_BY_ID: dict[str, str] = {}


def new_key() -> str:
    """Return a random key."""
    return secrets.token_hex(16)


def file_name(key_id: str) -> str:
    """Return the name of the file that holds a key."""
    return f"cove-{key_id}.key"


def cache_folder() -> Path:
    """Return the folder of keys in the user's cache."""
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE, "cove-lightning-keys")


def keep(key: str) -> str:
    """Put a key in the user's cache, and return its id."""
    key_id, folder = _id_of(key), cache_folder()
    _KEYS_BY_ID[key_id] = key
    with suppress(OSError):
        if not (folder / file_name(key_id)).exists():
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            files.write_files(folder, {file_name(key_id): key.encode()})
    return key_id


def find(key_id: str) -> str | None:
    """Return the key with this id, or None if neither this process nor the user's cache has it."""
    return _KEYS_BY_ID.get(key_id) or _read(key_id, str(cache_folder()))


def take_from(folder: str, key_ids: Iterable[str]) -> None:
    """Copy keys from a folder of checkpoints into the user's cache. Keys that the folder lacks are skipped."""
    for key_id in key_ids:
        if key := _read(key_id, folder):
            keep(key)


def write_into(folder: str, key_ids: Iterable[str]) -> None:
    """Write keys into a folder of checkpoints, which may be an fsspec URL. Keys that are not at hand are skipped."""
    system, place = fsspec.url_to_fs(folder)
    system.makedirs(place, exist_ok=True)
    for key_id in key_ids:
        if key := find(key_id):
            system.pipe_file(f"{place}/{file_name(key_id)}", key.encode())


def _id_of(key: str) -> str:
    return hashing.short_hash(("key", key))


def _read(key_id: str, folder: str) -> str | None:
    system, place = fsspec.url_to_fs(folder)
    with suppress(OSError, UnicodeError):
        key = system.cat_file(f"{place}/{file_name(key_id)}").decode().strip()
        return key if _id_of(key) == key_id else None
    return None

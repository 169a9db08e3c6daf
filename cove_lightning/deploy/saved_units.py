"""Stored units: integers in safetensors, and a versioned JSON manifest that names and checks them."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Generic, TypeVar

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from cove_lightning.core.encoder_match import has_two_prompts
from cove_lightning.core.scoring import exact, whitening
from cove_lightning.core.scoring.scores import Whitened
from cove_lightning.hub import fetching, stored_model
from cove_lightning.hub.drafts import OUR_FOLDER
from cove_lightning.storage import files, folders, locks

ROLES = "identities.csv"  # written by `cove calibrate`, and never pushed
ROLES_HEADER = ("role", "identity", "sample")
_SEAL = "manifest_sha256"
_TYPES = dict.fromkeys((whitening.MEAN, whitening.MATRIX), torch.int32)


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """What every manifest holds.

    `sha256` is the hash of the units' file, whose header holds the hash of every other field as it was written. So a
    new field is covered without being listed, and a file that was written without it still passes.
    """

    format_version: int = 1
    score: str
    cohort_top_k: int | None
    encoder: dict[str, Any] | None
    sha256: str = ""

    @property
    def is_whitened(self) -> bool:
        """Whether a map is stored with the units."""
        return self.score == Whitened.name

    def format_needed(self) -> int:
        """The oldest format whose readers would decide as this one does, although they skip fields that they lack."""
        encoder = self.encoder or {}
        return 2 if encoder.get("decoding", 1) > 1 or encoder.get("own_code") or has_two_prompts(encoder) else 1

    def checksum(self, units: bytes) -> str:
        """The hash that readers of every format check."""
        digest = sha256(f"{self.score} {self.cohort_top_k}\n".encode())
        digest.update(units)
        return digest.hexdigest()


AnyManifest = TypeVar("AnyManifest", bound=Manifest)


@dataclass(frozen=True)
class Format(Generic[AnyManifest]):
    """One kind of stored thing, such as a verifier, whose files are named after `noun`.

    Attributes:
        newest: The last format version that can be read.
        required: The units that it cannot do without.
    """

    noun: str
    manifest: type[AnyManifest]
    newest: int
    required: str

    @property
    def manifest_file(self) -> str:
        """The name of the manifest."""
        return f"{self.noun}.json"

    @property
    def pushed_manifests(self) -> tuple[str, str]:
        """Where a repository may have the manifest, in the order in which a load looks."""
        return self.manifest_file, OUR_FOLDER + self.manifest_file

    @property
    def units_pattern(self) -> str:
        """What the name of any file of units matches."""
        return f"{self.noun}-{'[0-9a-f]' * 12}.safetensors"

    def pack(self, manifest: AnyManifest, tensors: Mapping[str, Tensor]) -> dict[str, bytes]:
        """The files by name, the manifest last."""
        manifest = replace(manifest, format_version=max(manifest.format_version, manifest.format_needed()))
        stored = {key: each.to("cpu", _TYPES.get(key, torch.int16)).contiguous() for key, each in tensors.items()}
        # Saving to bytes takes two more copies of the units, and reading a file back takes one.
        with TemporaryDirectory() as draft:
            path = Path(draft, "units")
            try:
                safetensors.torch.save_file(stored, path, {_SEAL: _fields_hash(files.to_json(manifest))})
            except safetensors.SafetensorError as error:
                raise OSError(f"Cannot prepare the {self.noun} in the temporary folder {draft}: {error}") from None
            units = path.read_bytes()
        manifest = replace(manifest, sha256=manifest.checksum(units))
        return {self._units_file(manifest): units, self.manifest_file: files.to_json(manifest)}

    def save(self, folder: str | os.PathLike[str], contents: Mapping[str, bytes]) -> Path:
        """Write packed files into a folder, whole or not at all, and return the folder."""
        (units,) = (content for name, content in contents.items() if fnmatch(name, self.units_pattern))

        def replaced(place: Path) -> list[str]:
            names = self.files_in(place)
            if ROLES in contents or ROLES not in names:
                return names
            # Beside other units, the roles would name the wrong identities as safe to enrol.
            old = [_split(folders.content_of(path))[1] for path in place.glob(self.units_pattern)]
            return [name for name in names if name != ROLES or old != [_split(units)[1]]]

        return folders.save(folder, contents, replaced)

    def files_in(self, folder: Path) -> list[str]:
        """The files in a folder that a save wrote."""
        names = [path.name for path in folder.glob(self.units_pattern)]
        if folders.has_keys(folder / self.manifest_file, *([] if names else ["cohort_top_k", "sha256"])):
            names.append(self.manifest_file)
        header = folders.content_of(folder / ROLES)[:100].splitlines()[:1]
        return [*names, ROLES] if names and header == [",".join(ROLES_HEADER).encode("utf-8-sig")] else names

    def load(
        self, source: str | os.PathLike[str], revision: str | None, token: str | None
    ) -> tuple[AnyManifest, dict[str, Tensor]]:
        """A checked manifest and its tensors, from a folder or a Hub repository, in its root or under cove/.

        If the manifest's encoder cannot be found by its name and a model lies beside it, `beside` says where.
        """
        reader = fetching.reader(source, revision, token, must_be_latest=True)
        what, is_folder = f"{self.noun} in {source}", Path(source).expanduser().is_dir()
        prefix = ""

        def read(name: str) -> bytes:
            if is_folder and not Path(source, prefix, name).expanduser().exists():
                raise FileNotFoundError(
                    f"{source} lacks {name}. A {self.noun} is {self.manifest_file} and one safetensors file: give the "
                    "folder that it was saved in, or copy all of that folder."
                )
            content: bytes = reader.read(prefix + name)
            return content

        def read_manifest() -> bytes:
            nonlocal prefix
            failures = []
            for prefix in ("", OUR_FOLDER):  # noqa: B007 (`read` uses it)
                try:
                    return read(self.manifest_file)
                except OSError as error:
                    failures.append(error)
            raise next((each for each in failures if isinstance(each, ConnectionError)), failures[0])

        def stored() -> tuple[bytes, AnyManifest, bytes]:
            written = read_manifest()
            manifest = files.from_json(written, self.manifest, self.newest, f"{self.manifest_file} in {source}")
            named = re.fullmatch("[0-9a-f]{64}", manifest.sha256)
            return written, manifest, read(self._units_file(manifest)) if named else b""

        # Units are named by their content, so a load need wait for a save only if that has just removed them.
        try:
            written, manifest, units = stored()
        except OSError:
            if not is_folder:
                raise
            with locks.locked(source):
                written, manifest, units = stored()
        if manifest.checksum(units) != manifest.sha256:
            raise ValueError(f"The {what} fails its checksum: a file was cut short or changed. Copy it again.")
        try:
            tensors = safetensors.torch.load(units)
        except safetensors.SafetensorError as error:
            raise ValueError(f"The embeddings of the {what} are not a safetensors file: {error}.") from None
        seal = json.loads(_split(units)[0]).get("__metadata__", {}).get(_SEAL)
        # Release 0.1.0 wrote format 1 with no seal.
        if (seal or manifest.format_version > 1) and seal != _fields_hash(written):
            raise ValueError(
                f"The {what} fails its checksum: {self.manifest_file} was edited, so the guarantee may not hold. "
                "Restore that file, or calibrate again."
            )
        if self.required not in tensors or not _are_sound(tensors, manifest, tensors[self.required].shape[-1]):
            raise ValueError(f"The {what} does not hold {self.required} embeddings in the form that COVE writes.")
        if manifest.encoder and not stored_model.is_named_whole(manifest.encoder) and _has_model(reader):
            manifest = replace(manifest, encoder=manifest.encoder | {"beside": reader.place})
        return manifest, tensors

    def _units_file(self, manifest: Manifest) -> str:
        """Named by its content, so that a save never touches the file that the old manifest points to."""
        return f"{self.noun}-{manifest.sha256[:12]}.safetensors"


def _has_model(reader: Any) -> bool:
    for name in (*reversed(stored_model.OPTIONS_FILES), "config.json"):
        with suppress(OSError):
            return bool(reader.read(name))
    return False


def version_in(manifest: bytes) -> str:
    """The checksum that a manifest names, which covers all that was saved. It is empty if the manifest is damaged."""
    try:
        return str(json.loads(manifest)["sha256"])
    except (ValueError, KeyError, TypeError):
        return ""


def _fields_hash(manifest: bytes) -> str:
    """A hash of all fields but `sha256`, known or not, whatever their order and layout."""

    def number(text: str) -> float:
        return int(value) if (value := float(text)).is_integer() else value  # other tools rewrite 1.0 as 1

    fields = json.loads(manifest, parse_float=number)
    del fields["sha256"]
    return sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _split(units: bytes) -> tuple[bytes, memoryview]:
    """The header and the data of a safetensors file. The library reads metadata only from a path."""
    end = 8 + int.from_bytes(units[:8], "little")
    return units[8:end], memoryview(units)[end:]


def _are_sound(tensors: Mapping[str, Tensor], manifest: Manifest, width: int) -> bool:
    """Whether all are quantised rows, but for the map that the whitened score must have."""
    of_map = {key: tuple(each.shape) for key, each in tensors.items() if key in _TYPES}
    expected = {whitening.MEAN: (width,), whitening.MATRIX: (width, width)} if manifest.is_whitened else {}
    return of_map == expected and all(_is_quantised(each) for key, each in tensors.items() if key not in _TYPES)


def _is_quantised(vectors: Tensor) -> bool:
    if vectors.dtype != torch.int16 or vectors.ndim != 2:
        return False
    width = vectors.shape[1]
    lengths = (part.double().norm(dim=1) for part in vectors.split(max(1, (1 << 20) // max(width, 1))))
    return all(((each - exact.scale(width)).abs() <= width**0.5 / 2 + 1e-6).all() for each in lengths)

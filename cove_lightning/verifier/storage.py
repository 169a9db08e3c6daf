"""Stored units: integers in safetensors, and a versioned JSON manifest that names and checks them."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import Any, Generic, TypeVar

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from cove_lightning.core import exact
from cove_lightning.hub import remote
from cove_lightning.storage import files

ROLES = "identities.csv"  # written by `cove calibrate`, and never pushed


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """What every manifest holds."""

    format_version: int = 1
    score: str
    cohort_top_k: int | None
    encoder: dict[str, Any] | None
    sha256: str = ""

    def checksum(self, units: bytes) -> str:
        """A hash of all that decides a rank."""
        return sha256(f"{self.score} {self.cohort_top_k}\n".encode() + units).hexdigest()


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
    def units_pattern(self) -> str:
        """What the name of any file of units matches."""
        return f"{self.noun}-{'[0-9a-f]' * 12}.safetensors"

    def pack(self, manifest: AnyManifest, tensors: Mapping[str, Tensor]) -> dict[str, bytes]:
        """The files by name, the manifest last."""
        units = safetensors.torch.save({key: each.to("cpu", torch.int16).contiguous() for key, each in tensors.items()})
        manifest = replace(manifest, sha256=manifest.checksum(units))
        return {self._units_file(manifest): units, self.manifest_file: files.to_json(manifest)}

    def save(self, folder: str | os.PathLike[str], contents: Mapping[str, bytes]) -> Path:
        """Write packed files into a folder, atomically, and return the folder."""
        folder = files.write_files(folder, contents)
        for stale in folder.glob(self.units_pattern):
            if stale.name not in contents:
                stale.unlink()
                (folder / ROLES).unlink(missing_ok=True)  # it would name the wrong identities as safe to enrol
        return folder

    def load(
        self, source: str | os.PathLike[str], revision: str | None, token: str | None
    ) -> tuple[AnyManifest, dict[str, Tensor]]:
        """A checked manifest and its tensors, from a folder or a Hub repository."""
        read, what = remote.reader(source, "", revision, token), f"{self.noun} in {source}"
        name = f"{self.manifest_file} in {source}"
        manifest = files.from_json(read(self.manifest_file), self.manifest, self.newest, name)
        units = read(self._units_file(manifest)) if re.fullmatch("[0-9a-f]{64}", manifest.sha256) else b""
        if manifest.checksum(units) != manifest.sha256:
            raise ValueError(f"The {what} fails its checksum: a file was cut short or changed. Copy it again.")
        try:
            tensors = safetensors.torch.load(units)
        except safetensors.SafetensorError as error:
            raise ValueError(f"The units of the {what} are not safetensors: {error}.") from None
        if self.required not in tensors or not all(map(_is_quantised, tensors.values())):
            raise ValueError(f"The {what} does not hold {self.required} units in the form that COVE writes.")
        return manifest, tensors

    def _units_file(self, manifest: Manifest) -> str:
        """Named by its content, so that a save never touches the file that the old manifest points to."""
        return f"{self.noun}-{manifest.sha256[:12]}.safetensors"


VERIFIER = Format("verifier", Manifest, newest=1, required="calibration")


def _is_quantised(vectors: Tensor) -> bool:
    if vectors.dtype != torch.int16 or vectors.ndim != 2:
        return False
    width = vectors.shape[1]
    return bool(((vectors.double().norm(dim=1) - exact.scale(width)).abs() <= width**0.5 / 2 + 1e-6).all())

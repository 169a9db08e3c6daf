"""A verifier's files: its integer units in safetensors, and versioned JSON that names and checks them."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from cove_lightning.core import exact
from cove_lightning.hub import files

FORMAT_VERSION = 1
MANIFEST = "verifier.json"
ROLES = "identities.csv"  # written by `cove calibrate`, and never pushed
UNITS = "verifier-{}.safetensors"
UNITS_PATTERN = UNITS.format("[0-9a-f]" * 12)


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The content of verifier.json."""

    format_version: int = FORMAT_VERSION
    score: str
    cohort_top_k: int | None
    encoder: dict[str, Any] | None
    sha256: str = ""

    def checksum(self, units: bytes) -> str:
        """A hash of all that decides a rank."""
        return sha256(f"{self.score} {self.cohort_top_k}\n".encode() + units).hexdigest()

    @property
    def units_file(self) -> str:
        """Named by its content, so that a save never touches the file that the old manifest points to."""
        return UNITS.format(self.sha256[:12])


def pack(manifest: Manifest, tensors: dict[str, Tensor]) -> dict[str, bytes]:
    """The files by name, the manifest last."""
    units = safetensors.torch.save({name: each.to("cpu", torch.int16).contiguous() for name, each in tensors.items()})
    manifest = replace(manifest, sha256=manifest.checksum(units))
    return {manifest.units_file: units, MANIFEST: files.to_json(manifest)}


def unpack(read: Callable[[str], bytes], source: object) -> tuple[Manifest, dict[str, Tensor]]:
    """A checked manifest and its tensors."""
    manifest = files.from_json(read(MANIFEST), Manifest, FORMAT_VERSION, f"{MANIFEST} in {source}")
    units = read(manifest.units_file) if re.fullmatch("[0-9a-f]{64}", manifest.sha256) else b""
    if manifest.checksum(units) != manifest.sha256:
        raise ValueError(
            f"The verifier in {source} fails its checksum: a file was cut short or changed. Copy it again."
        )
    try:
        tensors = safetensors.torch.load(units)
    except safetensors.SafetensorError as error:
        raise ValueError(f"The units of the verifier in {source} are not safetensors: {error}.") from None
    if "calibration" not in tensors or not all(map(_is_quantised, tensors.values())):
        raise ValueError(f"The verifier in {source} does not hold calibration units in the form that COVE writes.")
    return manifest, tensors


def _is_quantised(vectors: Tensor) -> bool:
    if vectors.dtype != torch.int16 or vectors.ndim != 2:
        return False
    width = vectors.shape[1]
    return bool(((vectors.double().norm(dim=1) - exact.scale(width)).abs() <= width**0.5 / 2 + 1e-6).all())

"""Embeddings on disk, found by the encoder's settings and each input's content.

A part is one safetensors file that appears whole or not at all, so a killed run loses only the part in hand.
"""

import json
from collections.abc import Iterator, Sequence
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from huggingface_hub import constants
from torch import Tensor

from cove_lightning.encoders.encoder import Encoder
from cove_lightning.storage import files

# Raise this when a change here or in decoding alters embeddings.
FORMAT_VERSION = 1
_DECODERS = {"image": ("pillow", "torchvision"), "audio": ("soundfile", "scipy"), "text": ("tokenizers",)}


class EmbeddingCache:
    """One encoder's embeddings, by content hash."""

    def __init__(self, root: str | None, encoder: Encoder, description: dict[str, object]) -> None:
        deciding = {key: value for key, value in description.items() if key not in ("name", "local", "revision")}
        libraries = [version(name) for name in _DECODERS[encoder.modality]]
        key = json.dumps([deciding, encoder.backbone.recipe.configuration, libraries], sort_keys=True)
        base = Path(root).expanduser() if root else Path(constants.HF_ASSETS_CACHE, "cove-lightning")
        self.folder = base / f"v{FORMAT_VERSION}-{sha256(key.encode()).hexdigest()[:24]}"

    def hashes(self) -> set[str]:
        """The inputs that are already embedded."""
        return {digest for _, digests in self._parts() for digest in digests}

    def add(self, hashes: Sequence[str], embeddings: Tensor) -> None:
        """Write one part."""
        listing = " ".join(hashes)
        content = safetensors.torch.save({"embeddings": embeddings.float().cpu().contiguous()}, {"hashes": listing})
        files.write_files(self.folder, {f"{sha256(listing.encode()).hexdigest()[:24]}.safetensors": content})

    def read(self, hashes: Sequence[str]) -> Tensor:
        """The embeddings of inputs that are all in the cache."""
        rows: dict[str, list[int]] = {}
        for row, digest in enumerate(hashes):
            rows.setdefault(digest, []).append(row)
        embeddings = torch.empty(0)
        for path, digests in self._parts():
            found = [(row, place) for place, digest in enumerate(digests) for row in rows.pop(digest, ())]
            if found:
                part = safetensors.torch.load_file(path)["embeddings"]
                embeddings = embeddings if len(embeddings) else part.new_empty((len(hashes), part.shape[1]))
                targets, places = zip(*found, strict=True)
                embeddings[list(targets)] = part[list(places)]
        if rows:
            raise OSError(f"{len(rows):,} embeddings vanished from {self.folder} during the run. Run it again.")
        return embeddings

    def _parts(self) -> Iterator[tuple[Path, list[str]]]:
        for path in sorted(self.folder.glob("*.safetensors")):
            try:
                with safetensors.safe_open(path, "pt") as part:
                    listing = part.metadata()["hashes"]
            except safetensors.SafetensorError:
                continue  # a damaged part's inputs are embedded again
            yield path, listing.split()

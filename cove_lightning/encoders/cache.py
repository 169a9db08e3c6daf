"""Embeddings on disk, found by the encoder's settings and each input's content.

A part is one safetensors file that appears whole or not at all, so a killed run loses only the part in hand. It
carries a checksum and the fingerprint of the encoder that made it. A part that fails either is passed over, and its
inputs are embedded again. Inputs can be partly recovered from their embeddings, so only the user may open the cache.
"""

import json
import os
import re
import stat
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from huggingface_hub import constants
from torch import Tensor

from cove_lightning.core.encoder_match import decoding_of, same_fingerprint
from cove_lightning.encoders.encoder import Encoder
from cove_lightning.overlap.record import ENTRIES
from cove_lightning.storage import files

# Raise this when a change here alters embeddings. A change in decoding raises `inputs.NEWEST_DECODING`.
FORMAT_VERSION = 1
_DECODERS = {"image": ("pillow", "torchvision", "pillow-heif"), "audio": ("av", "scipy"), "text": ("tokenizers",)}
# These name the folders of release 0.1, which has decoding 1 and no checksums.
_FIRST_DECODERS = {"image": ("pillow", "torchvision"), "audio": ("soundfile", "scipy"), "text": ("tokenizers",)}
# A fingerprint has float noise, so it is compared and never hashed.
_NOT_IN_KEY = (
    *("name", "local", "revision", "fingerprint", "decoding", "loading", "function", "checkpoint", "similarity"),
    *("tuned", "base_model"),
    *ENTRIES,
)
# What any release writes into the cache's root, which may hold the user's own files too.
_OUR_NAMES = re.compile(r"v\d+-[0-9a-f]{24}|unusable-[0-9a-f]{12}\.txt")


class EmbeddingCache:
    """One encoder's embeddings, by content hash."""

    def __init__(self, root: str | None, encoder: Encoder, description: Mapping[str, object]) -> None:
        decoding = decoding_of(description)
        deciding = {key: value for key, value in description.items() if key not in _NOT_IN_KEY}
        deciding |= {"decoding": decoding} if decoding != 1 else {}
        deciding |= {"own_code": True} if encoder.backbone.recipe.own_code else {}
        self.root = Path(root).expanduser() if root else Path(constants.HF_ASSETS_CACHE, "cove-lightning")

        def folder(decoders: Sequence[str]) -> Path:
            libraries = [version(name) for name in decoders]
            key = json.dumps([deciding, encoder.backbone.recipe.configuration, libraries], sort_keys=True)
            return self.root / f"v{FORMAT_VERSION}-{_short_hash(key.encode())}"

        self.folder = folder(_DECODERS[encoder.modality])
        self._first_folder: Path | None = None
        with suppress(PackageNotFoundError):
            self._first_folder = folder(_FIRST_DECODERS[encoder.modality]) if decoding == 1 else None
        self._fingerprint = description.get("fingerprint")
        self._parts_in_memory: list[tuple[list[str], Tensor]] = []
        self._doubts_in_memory: dict[str, list[str]] = {}
        if not root:
            _make_private(self.root)
        for path in self.root.glob("*"):
            if _OUR_NAMES.fullmatch(path.name):
                _make_private(path)

    def make_folder(self) -> Path:
        """Create this encoder's folder, which only the user can open, and return it."""
        try:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.folder.mkdir(mode=0o700, exist_ok=True)
        except OSError as error:
            raise ValueError(f"Cannot write to {self.root}: {error.strerror}. Choose another `cache_dir`.") from error
        if not os.access(self.folder, os.W_OK):
            raise ValueError(f"Cannot write to {self.folder}, which may be another user's. Choose another `cache_dir`.")
        return self.folder

    def hashes(self) -> set[str]:
        """The inputs that are already embedded."""
        return {digest for digests, _ in self._parts() for digest in digests}

    def add(self, hashes: Sequence[str], embeddings: Tensor) -> None:
        """Write one part."""
        embeddings = embeddings.detach().float().cpu().contiguous()
        if embeddings.ndim != 2 or len(embeddings) != len(hashes):
            raise ValueError(f"{len(hashes):,} inputs need as many rows, found the shape {tuple(embeddings.shape)}.")
        metadata = {"hashes": " ".join(hashes), "fingerprint": json.dumps(self._fingerprint)}
        checksum = self._checksum(metadata, embeddings)
        content = safetensors.torch.save({"embeddings": embeddings}, metadata | {"checksum": checksum})
        files.write_files(self.make_folder(), {f"{checksum}.safetensors": content})

    def add_doubts(self, hashes: Sequence[str], doubts: Sequence[Collection[str]]) -> None:
        """Store the doubts about these inputs, for runs that do not decode them. Call it before `add`."""
        if doubted := {digest: sorted(own) for digest, own in zip(hashes, doubts, strict=True) if own}:
            content = json.dumps(doubted).encode()
            files.write_files(self.make_folder(), {f"{_short_hash(content)}.flags": content})

    def hold(self, hashes: Sequence[str], embeddings: Tensor, doubts: Sequence[Collection[str]]) -> None:
        """Keep a part and its doubts in this object alone, so that nothing of them reaches the disk."""
        self._parts_in_memory.append((list(hashes), embeddings))
        self._doubts_in_memory |= {digest: sorted(own) for digest, own in zip(hashes, doubts, strict=True) if own}

    def doubts(self, hashes: Sequence[str]) -> list[list[str]]:
        """The doubts that were kept for each input."""
        doubted = dict(self._doubts_in_memory)
        for path in self.folder.glob("*.flags"):
            if _short_hash(content := path.read_bytes()) == path.stem:
                doubted |= json.loads(content)
        return [doubted.get(digest, []) for digest in hashes]

    def read(self, hashes: Sequence[str]) -> Tensor:
        """The embeddings of inputs that are all in the cache."""
        rows: dict[str, list[int]] = {}
        for row, digest in enumerate(hashes):
            rows.setdefault(digest, []).append(row)
        embeddings = torch.empty(0)
        for digests, part in self._parts(rows):
            found = [(row, place) for place, digest in enumerate(digests) for row in rows.pop(digest, ())]
            if found:
                embeddings = embeddings if len(embeddings) else part.new_empty((len(hashes), part.shape[1]))
                targets, places = zip(*found, strict=True)
                embeddings[list(targets)] = part[list(places)]
        if rows:
            raise OSError(f"{len(rows):,} embeddings vanished from {self.folder} during the run. Run it again.")
        return embeddings

    def _parts(self, wanted: Collection[str] | None = None) -> Iterator[tuple[list[str], Tensor]]:
        """The inputs and embeddings of each sound part, or of those that hold a wanted input."""
        yield from self._parts_in_memory
        for folder in dict.fromkeys(filter(None, (self.folder, self._first_folder))):
            for path in sorted(folder.glob("*.safetensors")):
                try:
                    with safetensors.safe_open(path, "pt") as part:
                        metadata = part.metadata() or {}
                        digests = metadata.get("hashes", "").split()
                        if wanted is not None and not any(digest in wanted for digest in digests):
                            continue
                        embeddings = part.get_tensor("embeddings")
                except (safetensors.SafetensorError, OSError):
                    continue
                if self._is_sound(path, metadata, embeddings):
                    yield digests, embeddings

    def _is_sound(self, path: Path, metadata: dict[str, str], embeddings: Tensor) -> bool:
        listing = metadata.get("hashes", "")
        if embeddings.dtype != torch.float32 or embeddings.ndim != 2 or len(embeddings) != len(listing.split()):
            return False
        if "checksum" not in metadata:
            # Such a part is named after its listing, and damage most often leaves a row of zeros.
            plausible = embeddings.isfinite().all() and embeddings.any(dim=1).all()
            return path.parent == self._first_folder and path.stem == _short_hash(listing.encode()) and bool(plausible)
        if metadata["checksum"] != self._checksum(metadata, embeddings):
            return False
        made_by = json.loads(metadata["fingerprint"])
        return made_by == self._fingerprint or same_fingerprint(made_by, self._fingerprint)

    def _checksum(self, metadata: dict[str, str], embeddings: Tensor) -> str:
        # The folder's name tells a part that was copied from another encoder's.
        header = json.dumps([self.folder.name, metadata.get("hashes"), metadata.get("fingerprint")])
        return _short_hash(header.encode() + embeddings.numpy().tobytes())


def _make_private(path: Path) -> None:
    """Take away the access of all but the owner. A link is left, since it may lead to a folder of the user's own."""
    with suppress(OSError):  # it is absent or another user's, or the file system has no modes
        mode = path.lstat().st_mode
        if mode & 0o077 and not stat.S_ISLNK(mode):
            path.chmod(mode & 0o700)


def _short_hash(content: bytes) -> str:
    return sha256(content).hexdigest()[:24]

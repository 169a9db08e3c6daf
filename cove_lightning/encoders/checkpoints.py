"""A user's checkpoint, loaded only where every key fits."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from cove_lightning.overlap import hash_keys
from cove_lightning.overlap.record import TrainingRecord
from cove_lightning.overlap.weights import remember
from cove_lightning.storage.checkpoint_files import read_checkpoint


@dataclass(frozen=True)
class Checkpoint:
    """A file of weights. With a `prefix`, which ends in a dot, only the weights under it count."""

    path: Path
    prefix: str | None = None

    @classmethod
    def of(cls, path: str | os.PathLike[str] | None, prefix: str | None) -> "Checkpoint | None":
        """Check the options `checkpoint` and `prefix`, and return None if there is no file."""
        if prefix is not None and not (path and isinstance(prefix, str) and prefix.strip(".")):
            raise ValueError('`prefix` is the name of the model within a `checkpoint`, such as "net.". Give both.')
        if not path:
            return None
        return cls(Path(path).expanduser().resolve(), prefix and _uncompiled(prefix.removesuffix(".") + "."))

    @property
    def description(self) -> dict[str, Any]:
        """What an encoder's description records of it."""
        return {"name": str(self.path), "local": True} | ({"prefix": self.prefix} if self.prefix else {})

    def load_into(self, modules: Sequence[nn.Module]) -> None:
        """Load the first of these modules whose keys are the checkpoint's, perhaps all under one prefix.

        The module also gets the checkpoint's record of the identities that trained it.
        """
        content = read_checkpoint(self.path)
        weights = _weights(content, self.path)
        stored = {_uncompiled(name): each for name, each in weights.items()}
        owned = [{_uncompiled(name): name for name in module.state_dict()} for module in modules]
        counted = [name for name in stored if name.startswith(self.prefix or "")]
        misfits = []
        for module, own in zip(modules, owned, strict=True):
            prefix = _prefix(own, counted)
            missing, spare = _misfit(own, prefix, counted)
            if missing or spare:
                misfits.append((missing, spare))
                continue
            try:
                module.load_state_dict({name: stored[prefix + plain] for plain, name in own.items()})
            except RuntimeError as error:
                cause = " ".join(str(error).split())
                raise ValueError(f"{self.path} does not fit the model: {cause:.400}") from error
            remember(module, _training_record(content, weights, self.path))
            return
        missing, spare = min(misfits, key=lambda misfit: sum(map(len, misfit)))
        found = [
            f"{words}: {len(names):,}, such as {names[0]}."
            for words, names in (("Weights that it lacks", missing), ("Weights that would go unused", spare))
            if names
        ]
        where = f"{self.path} under {self.prefix!r}" if self.prefix else self.path
        raise ValueError(f"{where} does not fit the model. {' '.join(found)} {_advice(owned, stored)}")


def _misfit(own: Collection[str], prefix: str, stored: Collection[str]) -> tuple[list[str], list[str]]:
    """Return the weights that a model would lack under a prefix, and the stored ones that would go unused."""
    wanted, present = {prefix + name for name in own}, set(stored)
    return [name for name in own if prefix + name not in present], sorted(present - wanted)


def _advice(owned: Sequence[Collection[str]], stored: Collection[str]) -> str:
    """Name each prefix under which a checkpoint holds exactly one of the models."""
    fitting = [
        f'`prefix="{prefix}"`'
        for own in owned
        for prefix in _prefixes(own, stored)
        if not any(_misfit(own, prefix, [name for name in stored if name.startswith(prefix)]))
    ]
    whole = "give the whole module that makes the embedding, or a function that builds it, as the encoder."
    if not fitting:
        return f"Check the model, and {whole}"
    return (
        f"If the others are no part of the embedding, as a loss's weights are not, set {' or '.join(fitting)}. "
        f"Otherwise {whole}"
    )


def _training_record(content: Mapping[str, Any], weights: Mapping[str, Any], path: Path) -> TrainingRecord:
    """The record that the callback wrote or, in a file of weights only, those of its state_dict."""
    metadata = getattr(weights, "_metadata", {}).values()
    record = TrainingRecord.within(content) or TrainingRecord.union(map(TrainingRecord.within, metadata))
    hash_keys.take_from(str(path.parent), record.key_ids)
    return record


def _weights(content: Mapping[str, Any], path: Path) -> Mapping[str, Any]:
    weights = content.get("state_dict", content)
    if not isinstance(weights, Mapping) or not any(isinstance(each, Tensor) for each in weights.values()):
        raise ValueError(f"{path} is neither a Lightning checkpoint nor a state_dict saved with torch.save.")
    return weights


def _prefixes(own: Collection[str], stored: Collection[str]) -> list[str]:
    """Return the names, each with its dot, under which the trained module may have held a model."""
    longest = max(own, key=len, default="")
    return [name.removesuffix(longest) for name in stored if name.endswith(f".{longest}")]


def _prefix(own: Collection[str], stored: Collection[str]) -> str:
    """Return the name under which most of a model's weights are stored."""
    present = set(stored)
    return max(["", *_prefixes(own, stored)], key=lambda prefix: sum(prefix + name in present for name in own))


def _uncompiled(name: object) -> str:
    return str(name).replace("_orig_mod.", "")

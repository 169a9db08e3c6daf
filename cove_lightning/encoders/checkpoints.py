"""A user's checkpoint, loaded only where every key fits."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from cove_lightning.overlap import hash_keys
from cove_lightning.overlap.record import TrainingRecord
from cove_lightning.overlap.weights import remember
from cove_lightning.storage.checkpoint_files import read_checkpoint


class CheckpointMismatchError(ValueError):
    """A checkpoint's weights are not those of the model that it was to be loaded into."""


def load_into(modules: Sequence[nn.Module], path: Path) -> None:
    """Load the first of these modules whose keys are the checkpoint's, perhaps all under one prefix.

    The module also gets the checkpoint's record of the identities that trained it.
    """
    content = read_checkpoint(path)
    weights = _weights(content, path)
    stored = {_uncompiled(name): each for name, each in weights.items()}
    misfits = []
    for module in modules:
        own = {_uncompiled(name): name for name in module.state_dict()}
        prefix = _prefix(own, stored)
        missing = [name for name in own if prefix + name not in stored]
        spare = sorted(stored.keys() - {prefix + name for name in own})
        if missing or spare:
            misfits.append((missing, spare))
            continue
        try:
            module.load_state_dict({name: stored[prefix + plain] for plain, name in own.items()})
        except RuntimeError as error:
            cause = " ".join(str(error).split())
            raise CheckpointMismatchError(f"{path} does not fit the model: {cause:.400}") from error
        remember(module, _training_record(content, weights, path))
        return
    missing, spare = min(misfits, key=lambda misfit: sum(map(len, misfit)))
    found = [
        f"{words}: {len(names):,}, such as {names[0]}."
        for words, names in (("Weights that it lacks", missing), ("Weights that would go unused", spare))
        if names
    ]
    raise CheckpointMismatchError(
        f"{path} does not fit the model. {' '.join(found)} As `encoder`, name a function that builds the whole module "
        "that was trained."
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


def _prefix(own: Collection[str], stored: Collection[str]) -> str:
    """The name under which the trained module held this one, with its dot."""
    longest = max(own, key=len, default="")
    found = [name.removesuffix(longest) for name in stored if name.endswith(f".{longest}")]
    return max(["", *found], key=lambda prefix: sum(prefix + name in stored for name in own))


def _uncompiled(name: object) -> str:
    return str(name).replace("_orig_mod.", "")

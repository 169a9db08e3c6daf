"""Ties a training record to the weights that it describes, without changing the user's modules.

Each layer is remembered with a few values of its weights. So any module that holds those layers has the record, and
loses it when they are reset or other weights are loaded.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from cove_lightning.core.hashing import short_hash
from cove_lightning.overlap.record import TrainingRecord

_SAMPLED_VALUES = 16


@dataclass(frozen=True)
class _History:
    """The records of a layer's earlier runs; and either the values that those left, or the run that trains it now."""

    records: tuple[TrainingRecord, ...]
    sample: Tensor | None = None
    run: Callable[[], TrainingRecord] | None = None

    def describes(self, weight: Tensor) -> bool:
        """Whether a layer's weight is the one that was trained, perhaps in a lower precision."""
        return self.sample is None or torch.equal(_sample(weight), self.sample.to(weight.dtype))


_HISTORIES: "WeakKeyDictionary[nn.Module, _History]" = WeakKeyDictionary()
_BEING_LOADED: "WeakKeyDictionary[nn.Module, TrainingRecord]" = WeakKeyDictionary()


def record_of(module: nn.Module) -> TrainingRecord:
    """Return the record of the runs that trained a module's present weights."""
    histories = _valid_histories(module).values()
    earlier = {id(record): record for history in histories for record in history.records}
    runs = {history.run for history in histories if history.run}
    return TrainingRecord.union([*earlier.values(), *(run() for run in runs)])


def remember(module: nn.Module, record: TrainingRecord, *, trainable_only: bool = False) -> None:
    """Tie a record to a module's present weights. A layer that is being trained keeps the record of its run."""
    for layer, weight in _layers(module) if record else ():
        is_training = layer in _HISTORIES and _HISTORIES[layer].run
        if not is_training and (weight.requires_grad or not trainable_only):
            _HISTORIES[layer] = _History((record,), _sample(weight))


def start_training(module: nn.Module, run: Callable[[], TrainingRecord]) -> None:
    """Tie a module's trainable layers to a run in progress. `run` gives its record so far."""
    valid = _valid_histories(module)
    for layer, weight in _layers(module):
        if weight.requires_grad:
            _HISTORIES[layer] = _History(valid[layer].records if layer in valid else (), run=run)


def end_training(module: nn.Module) -> None:
    """Tie the record of the run in progress to the weights that it leaves."""
    for layer, weight in _layers(module):
        if (history := _HISTORIES.get(layer)) and history.run:
            _HISTORIES[layer] = _History((*history.records, history.run()), _sample(weight))


def hashes_by_name(module: nn.Module) -> dict[str, str]:
    """Return `hash_of` for a few of a module's trainable weights, by their names in its state_dict."""
    named = [(name, each) for name, each in module.named_parameters() if each.requires_grad and _has_values(each)]
    return {name: hash_of(weight) for name, weight in named[:: 1 + len(named) // _SAMPLED_VALUES]}


def layer_hashes(module: nn.Module) -> list[str]:
    """Return a short hash of each layer's weight. A model that is a part of a module has a subset of the module's."""
    return sorted({hash_of(weight)[:8] for _, weight in _layers(module)})


def sampled_values(module: nn.Module) -> list[Tensor]:
    """Return a few values of each weight and of each running statistic of a module."""
    statistics = (each for name, each in module.named_buffers() if "running_" in name)
    return [_sample(each) for each in (*module.parameters(), *statistics) if _has_values(each)]


def hash_of(weight: Tensor) -> str:
    """Return a hash of a few values of a weight, which is cheap enough to take in every epoch."""
    return short_hash(_sample(weight).float().tolist())


def write_to_state_dict(module: nn.Module, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    """A state_dict hook. The record goes in the metadata, which follows the weights and adds no key to them."""
    metadata.update(record_of(module).entry())


def carry_in_state_dict(module: nn.Module) -> None:
    """Make a module write its record into each state_dict, and take up the record of each one that it loads."""
    module.register_state_dict_post_hook(write_to_state_dict)
    module.register_load_state_dict_pre_hook(_before_loading)
    module.register_load_state_dict_post_hook(_after_loading)


def _before_loading(module: nn.Module, state: Any, prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    _BEING_LOADED[module] = TrainingRecord.within(metadata)


def _after_loading(module: nn.Module, _: Any) -> None:
    remember(module, _BEING_LOADED.pop(module))


def _valid_histories(module: nn.Module) -> dict[nn.Module, _History]:
    """Return the histories that still describe their layers, or none if most weights have changed, as in a reset."""
    known = {layer: weight for layer, weight in _layers(module) if layer in _HISTORIES}
    kept = [layer for layer, weight in known.items() if _HISTORIES[layer].describes(weight)]
    if 2 * sum(known[layer].numel() for layer in kept) < sum(weight.numel() for weight in known.values()):
        return {}
    return {layer: _HISTORIES[layer] for layer in kept}


def _layers(module: nn.Module) -> Iterator[tuple[nn.Module, Tensor]]:
    """Each submodule that has weights of its own, with the first of them."""
    for layer in module.modules():
        weight = next(layer.parameters(recurse=False), None)
        if weight is not None and _has_values(weight):
            yield layer, weight


def _has_values(weight: Tensor) -> bool:
    return not nn.parameter.is_lazy(weight) and not weight.is_meta


def _sample(weight: Tensor) -> Tensor:
    own = weight.to_local() if hasattr(weight, "to_local") else weight  # reading a sharded one takes every process
    values = own.detach().flatten()
    return values[:: max(1, len(values) // _SAMPLED_VALUES)].cpu().clone()

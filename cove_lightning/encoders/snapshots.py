"""Telling in microseconds that a model is untouched, where hashing its weights takes seconds."""

from collections import defaultdict
from itertools import chain
from operator import attrgetter

import torch
from torch import Tensor, nn


class Snapshot:
    """Which modules and tensors a model has, and how often each tensor has been written to.

    Fused optimisers and edits of `.data` write without counting, so the first value of each tensor is watched too.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        # torch's own iterators build every name, at many times the cost of reading these.
        self._registries = [
            registry.values()
            for each in model.modules()
            for registry in (each._modules, each._parameters, each._buffers)
        ]
        self._members = list(chain.from_iterable(self._registries))  # held, so that no new object takes one's id
        self._tensors = [each for each in self._members if isinstance(each, Tensor)]
        self._marks = self._read_marks() if all(map(_can_be_watched, self._tensors)) else None
        views = defaultdict(list)
        for tensor in filter(Tensor.numel, self._tensors if self._marks else ()):
            views[tensor.device, tensor.dtype].append(tensor.detach().as_strided((1,), (1,)))
        self._first_values = [(group, torch.cat(group)) for group in views.values()]

    def is_current(self, model: nn.Module) -> bool:
        """Whether the model is as it was. Never so for tensors that cannot be watched, such as inference tensors."""
        if model is not self._model or self._marks is None or self._marks != self._read_marks():
            return False
        return all(torch.equal(torch.cat(group), values) for group, values in self._first_values)

    def _read_marks(self) -> list[int]:
        members = map(id, chain.from_iterable(self._registries))
        return [*members, *map(Tensor.data_ptr, self._tensors), *map(attrgetter("_version"), self._tensors)]


def _can_be_watched(tensor: Tensor) -> bool:
    """Inference tensors count no writes, and sparse, sharded or meta ones have no plain memory to point at."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not (tensor.is_inference() or tensor.is_meta or tensor.is_quantized)

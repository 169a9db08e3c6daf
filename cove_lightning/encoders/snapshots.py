"""Telling in microseconds that a model is untouched, where hashing its weights takes seconds."""

from collections import defaultdict

import torch
from torch import Tensor, nn


class Snapshot:
    """Which modules and tensors a model has, and how often each tensor has been written to.

    Fused optimisers and edits of `.data` write without counting, so the first value of each tensor is watched too.
    """

    def __init__(self, model: nn.Module) -> None:
        modules, tensors = _parts(model)
        self._marks = _marks(modules, tensors)
        views = defaultdict(list)
        for tensor in tensors if self._marks else ():
            if tensor.numel():
                views[tensor.device, tensor.dtype].append(tensor.detach().as_strided((1,), (1,)))
        self._first_values = [(group, torch.cat(group)) for group in views.values()]

    def is_current(self, model: nn.Module) -> bool:
        """Whether the model is as it was. Never so for tensors that cannot be watched, such as inference tensors."""
        if self._marks is None or self._marks != _marks(*_parts(model)):
            return False
        return all(torch.equal(torch.cat(group), values) for group, values in self._first_values)


def _parts(model: nn.Module) -> tuple[list[nn.Module], list[Tensor]]:
    """The modules, and their weights and buffers. torch's own iterators build every name, at many times the cost."""
    modules = [model]
    tensors: list[Tensor | None] = []
    seen = {model}
    for module in modules:
        tensors += module._parameters.values()
        tensors += module._buffers.values()
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                modules.append(child)
    return modules, [each for each in tensors if each is not None]


def _marks(modules: list[nn.Module], tensors: list[Tensor]) -> list[object] | None:
    # Inference tensors count no writes, and sparse, sharded or meta ones have no memory of their own to point at.
    if any(type(each) not in (Tensor, nn.Parameter) or each.is_inference() or each.is_meta for each in tensors):
        return None
    try:
        return [*map(id, modules), *[(each.data_ptr(), each._version, each.shape) for each in tensors]]
    except RuntimeError:
        return None

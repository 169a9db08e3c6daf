"""What embedding must set aside of its caller's state: training mode, autocast and the default device."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from cove_lightning.core.devices import CPU

_LOCK = threading.Lock()
# By the id of each module that is embedding now: how many calls use it, and its mode before the first of them.
_CALLS: Counter[int] = Counter()
_WAS_TRAINING: dict[int, bool] = {}


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Hold a model in evaluation mode. Threads may share it, or parts of it: the last to finish restores each mode."""
    modules = list(model.modules())
    with _LOCK:
        for module in modules:
            _WAS_TRAINING.setdefault(id(module), module.training)
            _CALLS[id(module)] += 1
    try:
        model.eval()
        yield
    finally:
        with _LOCK:
            for module in modules:
                _CALLS[id(module)] -= 1
                if not _CALLS[id(module)]:
                    del _CALLS[id(module)]
                    module.training = _WAS_TRAINING.pop(id(module))


def new_tensors_on(device: torch.device) -> AbstractContextManager[Any]:
    """Override a default device that the caller has set. Without one this does nothing, and slows no torch call."""
    return nullcontext() if torch.get_default_device() in (CPU, device) else device


@contextmanager
def without_autocast(device: torch.device) -> Iterator[None]:
    """Switch the caller's autocast off on a device and on the CPU, so that the recorded precision is the one used."""
    with ExitStack() as stack:
        for kind in filter(torch.amp.is_autocast_available, {device.type, CPU.type}):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield

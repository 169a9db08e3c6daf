"""The caller's state that embedding sets aside: training mode, autocast, the default device and random numbers."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from cove_lightning.core import versions
from cove_lightning.core.devices import CPU

_LOCK = threading.Lock()
# By the id of each module that is embedding now: how many calls use it, and its mode before the first of them.
_CALLS: Counter[int] = Counter()
_WAS_TRAINING: dict[int, bool] = {}
# The functions, tensor methods and initialisers that take a `generator`.
_DRAWS = frozenset(
    {"rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "poisson"}
    | {"uniform_", "normal_", "bernoulli_", "random_", "exponential_", "kaiming_uniform_"}
)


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
    default = torch.empty(0).device  # in torch 2.7, get_default_device misses a `with torch.device(...)`
    return nullcontext() if default in (CPU, device) else versions.default_device(device)


@contextmanager
def without_autocast(device: torch.device) -> Iterator[None]:
    """Switch the caller's autocast off on a device and on the CPU, so that the recorded precision is the one used."""
    with ExitStack() as stack:
        for kind in filter(torch.amp.is_autocast_available, {device.type, CPU.type}):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield


class PrivateRandomness(TorchFunctionMode):
    """Within it, this thread's draws on the CPU come from a seeded generator, or else from a copy of the global one.

    Saving and restoring torch's global generator instead would make another thread draw the same numbers twice.
    """

    def __init__(self, seed: int | None = None) -> None:
        super().__init__()
        self.generator = torch.Generator()
        if seed is None:
            self.generator.set_state(torch.get_rng_state())
        else:
            self.generator.manual_seed(seed)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", None) in _DRAWS and kwargs.get("generator") is None:
            devices = (each.device for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor))
            device = kwargs.get("device") or next(devices, None) or torch.get_default_device()
            if torch.device(device).type == "cpu":
                kwargs = kwargs | {"generator": self.generator}
        return func(*args, **kwargs)

"""Random numbers from a generator of our own, for one thread.

Saving and restoring torch's global generator would make another thread draw the same numbers twice.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# The functions, tensor methods and initialisers that take a `generator`.
_DRAWS = frozenset(
    {"rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "poisson"}
    | {"uniform_", "normal_", "bernoulli_", "random_", "exponential_", "kaiming_uniform_"}
)


class PrivateRandomness(TorchFunctionMode):
    """Within it, this thread's draws on the CPU come from a seeded generator, or else from a copy of the global one."""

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

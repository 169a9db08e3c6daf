"""Where embeddings are scored."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import torch

Value = TypeVar("Value")
CPU = torch.device("cpu")


def run_scoring(device: torch.device, work: Callable[[torch.device], Value]) -> Value:
    """Run `work` on a CUDA device, the one accelerator that scores exactly, and otherwise on the CPU.

    Scores are the same on both, so a card that runs out of memory costs only time.
    """
    if device.type == "cuda":
        with suppress(torch.OutOfMemoryError):
            return work(device)
    return work(CPU)

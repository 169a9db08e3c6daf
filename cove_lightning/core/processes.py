"""Gathering from every process, and computing once for all of them."""

import io
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import distributed

Value = TypeVar("Value")


def is_distributed() -> bool:
    """Whether torch.distributed is running."""
    return distributed.is_available() and distributed.is_initialized()


def process_count(group: Any = None) -> int:
    """Return how many processes take part."""
    return distributed.get_world_size(group) if is_distributed() else 1


def gather(value: Value, group: Any = None) -> list[Value]:
    """Return every process's value. Unlike a gather of tensors, this takes empty and uneven values."""
    if process_count(group) == 1:
        return [value]
    values: list[Any] = [None] * process_count(group)
    distributed.all_gather_object(values, value, group=group)
    return values


def gather_with(function: Callable[..., Any], tensors: Value, device: torch.device, group: Any = None) -> list[Value]:
    """Return every process's tensors through a user's gather function, padded so that it sees one shape."""
    stream = io.BytesIO()
    torch.save(tensors, stream)
    own = torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)
    sizes = [int(each) for each in function(torch.tensor([len(own)], device=device), group=group)]
    parts = function(torch.nn.functional.pad(own, (0, max(sizes) - len(own))).to(device), group=group)
    return [
        torch.load(io.BytesIO(part[:size].cpu().numpy().tobytes()), weights_only=True)
        for part, size in zip(parts, sizes, strict=True)
    ]


def run_on_first(work: Callable[[], Value], group: Any = None) -> Value:
    """Run `work` on the first process alone, and return its result on all."""
    if process_count(group) == 1:
        return work()
    box: list[Any] = [work() if distributed.get_rank(group) == 0 else None]
    distributed.broadcast_object_list(box, group=group, group_src=0)
    result: Value = box[0]
    return result

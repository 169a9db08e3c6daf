"""Gathering from every process, and computing once for all of them."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import distributed

Value = TypeVar("Value")


def process_count(group: Any = None) -> int:
    """How many processes take part."""
    return distributed.get_world_size(group) if distributed.is_available() and distributed.is_initialized() else 1


def gather(value: Value, group: Any = None) -> list[Value]:
    """Every process's value. Unlike a gather of tensors, it survives empty and uneven ones."""
    if process_count(group) == 1:
        return [value]
    values: list[Any] = [None] * process_count(group)
    distributed.all_gather_object(values, value, group=group)
    return values


def on_first(work: Callable[[], Value], group: Any = None) -> Value:
    """Run `work` on the first process alone, and return its result on all."""
    if process_count(group) == 1:
        return work()
    box: list[Any] = [work() if distributed.get_rank(group) == 0 else None]
    distributed.broadcast_object_list(box, group=group, group_src=0)
    result: Value = box[0]
    return result

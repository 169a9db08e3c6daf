"""The order in which a loader gave its samples, where that can be told without moving it or any random state."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import lightning_fabric.utilities.distributed
import numpy as np
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, SequentialSampler

_WRAPPERS = (DistributedSamplerWrapper, lightning_fabric.utilities.distributed.DistributedSamplerWrapper)


def is_stream(loader: Any) -> bool:
    """Whether a loader has no sampler, so that its samples have no other position than that of their arrival."""
    return not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset)


def distributed_sampler(loader: Any) -> DistributedSampler | None:
    """The sampler that shares a loader's data set among the processes, if it has one."""
    sampler = getattr(loader, "sampler", None)
    inner = (getattr(each, "sampler", None) for each in (getattr(loader, "batch_sampler", None), sampler))
    return next((each for each in (sampler, *inner) if isinstance(each, DistributedSampler)), None)


def batches_of(loader: Any) -> list[Any] | None:
    """What the loader asked its data set for at each step of this epoch, or None if that cannot be told."""
    if is_stream(loader) or (loader.num_workers and not loader.in_order):
        return None
    return _replayed(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)


def positions(batches: list[Any], sizes: Mapping[int, int]) -> list[str] | None:
    """Each row's position in the data set, if every step gave a row for each sample. `sizes` are the steps' rows."""
    found: list[str] = []
    for step, size in sizes.items():
        asked = batches[step] if step < len(batches) else []
        asked = _plain(asked) if isinstance(asked, list | tuple | range | Tensor | np.ndarray) else asked
        asked = asked if isinstance(asked, list) else [asked]
        if len(asked) != size or not all(isinstance(each, Integral | str) for each in asked):
            return None
        found += map(str, asked)
    return found


def _plain(indices: Any) -> Any:
    return indices.tolist() if hasattr(indices, "tolist") else list(indices)


def _replayed(sampler: Any) -> list[Any] | None:
    # A sampler is known by its very method: a subclass with another may count its passes, or draw random numbers.
    method = getattr(type(sampler), "__iter__", None)
    if type(sampler) in (list, tuple, range, Tensor, np.ndarray):
        return list(_plain(sampler))
    if method in (SequentialSampler.__iter__, DistributedSampler.__iter__):  # the second shuffles by its own seed
        return list(sampler)
    if any(method is each.__iter__ for each in _WRAPPERS):  # it keeps what its inner sampler gave for this epoch
        return [sampler.dataset[index] for index in DistributedSampler.__iter__(sampler)]
    if method is BatchSampler.__iter__ and (indices := _replayed(sampler.sampler)) is not None:
        return list(BatchSampler(indices, sampler.batch_size, sampler.drop_last))
    return None

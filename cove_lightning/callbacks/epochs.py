"""The rows that one loader gives in an epoch, gathered from every process, with an id for each.

Draws choose among an identity's samples by their ids. Without any they go by a hash of the embedding, which the least
change to the weights scrambles, so two epochs would differ by the luck of their draws.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import lightning_fabric.utilities.distributed
import numpy as np
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from cove_lightning.core import processes
from cove_lightning.core.rows import Rows, ids_from_embeddings
from cove_lightning.core.warning_classes import COVEWarning, InputWarning

_MAY_REPEAT = (
    "It cannot be told whether processes repeat each other's samples, which would raise the TAR: the loader has no "
    "DistributedSampler, or samples do not give one row each. Return `sample_ids` from the step."
)
_UNSTEADY = (
    "so the TAR of each epoch carries the luck of its own draws. To compare epochs, return `sample_ids` from the step, "
    "or give the same samples in the same order."
)
_WRAPPERS = (DistributedSamplerWrapper, lightning_fabric.utilities.distributed.DistributedSamplerWrapper)


@dataclass(frozen=True)
class ProcessRows:
    """One process's rows of a loader.

    Attributes:
        positions: Each row's position in the data set, if that is known.
        sharded: Whether a sampler shares one data set among the processes, and its padding is accounted for.
        steady: Whether the rows can be expected in this order in every epoch.
    """

    batches: list[Rows]
    positions: list[str] | None = None
    sharded: bool = False
    steady: bool = True


@dataclass
class StepRows:
    """What one process's steps have given for a loader. `sizes` holds the rows of each step that gave any."""

    batches: list[Rows] = field(default_factory=list)
    sizes: dict[int, int] = field(default_factory=dict)
    steps: int = 0
    passed_over: bool = False

    def add(self, rows: Rows | None) -> None:
        """Take a step's rows, or None for a batch of another task."""
        self.passed_over |= rows is None
        if rows:
            rows.append_to(self.batches)
            self.sizes[self.steps] = len(rows)
        self.steps += 1

    def share(self, loader: Any) -> ProcessRows:
        """The rows, with all that their loader tells of them."""
        if all(batch.sample_ids for batch in self.batches):
            return ProcessRows(self.batches, [], sharded=True)
        asked, sampler = batches_of(loader), distributed_sampler(loader)
        if asked is not None and (positions := _positions(asked, self.sizes)) is not None:
            return ProcessRows(self.batches, positions, sharded=sampler is not None)
        steady = is_stream(loader) or (asked is not None and not (sampler and sampler.shuffle))
        rows = sum(self.sizes.values())
        drops = getattr(getattr(loader, "batch_sampler", None), "drop_last", False)
        if sampler is None or rows > len(sampler) or (rows < len(sampler) and self.steps == len(loader) and not drops):
            return ProcessRows(self.batches, steady=steady)
        # A sampler of the user's own class still pads as its base does, with one sample at the end.
        *first, last = self.batches
        padded = rows > len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
        return ProcessRows([*first, last[range(len(last) - padded)]], sharded=True, steady=steady)

    def gathered(self, loader: Any) -> "LoaderRows":
        """Every process's rows. All of them must call this."""
        return LoaderRows(_distinct([share for share in processes.gather(self.share(loader)) if share.batches]))


@dataclass(frozen=True)
class LoaderRows:
    """A loader's rows, from each process that had any of its own."""

    shares: list[ProcessRows]

    @property
    def identities(self) -> list[str]:
        """The identity of each row."""
        return [name for share in self.shares for batch in share.batches for name in batch.identities]

    @property
    def is_shuffled(self) -> bool:
        """Whether a sampler gave the rows in an order that cannot be told."""
        return not all(share.steady for share in self.shares)

    @property
    def warnings(self) -> list[COVEWarning]:
        """What may make the TAR wrong."""
        return [] if self._is_one_data_set else [InputWarning(_MAY_REPEAT)]

    @property
    def _is_one_data_set(self) -> bool:
        return len(self.shares) < 2 or all(share.sharded for share in self.shares)

    def rows(self, side: str | None = None) -> Rows:
        """All the rows, with ids, and on one side if that is given."""
        rows = Rows.concatenate([batch for share in self.shares for batch in share.batches])
        if side is not None:
            if other := set(rows.sides or ()) - {side}:
                raise ValueError(
                    f"The step gives the side {min(other)!r} to rows of `{side}_loader`. Leave `sides` out of its "
                    "mapping, or name other loaders."
                )
            rows = replace(rows, sides=[side] * len(rows))
        return rows if rows.sample_ids else replace(rows, sample_ids=self._ids(rows), ids_are_made=True)

    def _ids(self, rows: Rows) -> list[str]:
        if self._is_one_data_set and all(share.positions for share in self.shares):
            return [position for share in self.shares for position in share.positions or ()]
        if self.is_shuffled:
            return ids_from_embeddings([rows])
        # Processes are taken to have had the samples in turn, as most streams deal them out.
        arrivals = np.concatenate([np.arange(sum(map(len, share.batches))) for share in self.shares])
        return list(map(str, np.argsort(np.argsort(arrivals, kind="stable")).tolist()))


class IdHistory:
    """Which identity each id had in each loader's first epoch, as a hash."""

    def __init__(self) -> None:
        self._first: dict[int, int] = {}

    def warnings(self, loader: int, epoch: LoaderRows, rows: Rows) -> list[COVEWarning]:
        """Return a warning if the ids that were made for this epoch may stand for other samples in another epoch."""
        if rows.has_own_ids:
            return []
        if epoch.is_shuffled:
            return [COVEWarning(f"The order of the loader's sampler cannot be told without disturbing it, {_UNSTEADY}")]
        ids = hash(frozenset(zip(rows.identities, rows.sample_ids or (), strict=True)))
        if self._first.setdefault(loader, ids) == ids:
            return []
        return [COVEWarning(f"The loader's samples or their order changed between epochs, {_UNSTEADY}")]


def _distinct(shares: list[ProcessRows]) -> list[ProcessRows]:
    """The shares, less those that repeat another whole, as the processes of an unsharded loader do."""

    def same(one: ProcessRows, other: ProcessRows) -> bool:
        return (one.positions, len(one.batches)) == (other.positions, len(other.batches)) and all(
            first.labels == second.labels and torch.equal(first.vectors, second.vectors)
            for first, second in zip(one.batches, other.batches, strict=True)
        )

    return [share for index, share in enumerate(shares) if not any(same(share, each) for each in shares[:index])]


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


def _positions(batches: list[Any], sizes: Mapping[int, int]) -> list[str] | None:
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

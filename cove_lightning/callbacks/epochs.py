"""Gathering one loader's rows of an epoch from every process, and giving each row a sample id.

A draw picks among an identity's samples by their ids. Ids that are the same in every epoch, such as positions in the
data set, make two epochs share their draws, so that their TARs differ only by the weights.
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
from cove_lightning.core.batches import Key
from cove_lightning.core.rows import Rows, ids_from_embeddings
from cove_lightning.core.warning_classes import COVEWarning, InputWarning

_MAY_REPEAT = (
    "The processes may have repeated each other's samples, which would raise the TAR. That cannot be checked, because "
    "the loader has no DistributedSampler or a sample gives several rows. Return `sample_ids` from the step."
)
_DRAWS_DIFFER = (
    "so each epoch draws other samples, which adds noise to its TAR. To compare epochs, return `sample_ids` from the "
    "step, or give the same samples in the same order."
)
_WRAPPERS = (DistributedSamplerWrapper, lightning_fabric.utilities.distributed.DistributedSamplerWrapper)


@dataclass(frozen=True)
class ProcessRows:
    """The rows that one process got from a loader.

    Attributes:
        positions: Each row's position in the data set, if that is known.
        is_sharded: Whether a sampler divides one data set among the processes, and its padding is accounted for.
        is_repeatable: Whether the rows can be expected in this order in every epoch.
        batch_keys: Where each batch had the step's identities. None stands for a batch that had other labels.
    """

    batches: list[Rows]
    positions: list[str] | None = None
    is_sharded: bool = False
    is_repeatable: bool = True
    batch_keys: frozenset[Key | None] = frozenset()


@dataclass
class StepRows:
    """Collects the rows that this process's steps give for one loader. `sizes` has each step's number of rows."""

    batches: list[Rows] = field(default_factory=list)
    sizes: dict[int, int] = field(default_factory=dict)
    steps: int = 0
    skipped: bool = False
    batch_keys: set[Key | None] = field(default_factory=set)

    def add(self, rows: Rows | None, batch_key: Key | None = None) -> None:
        """Take a step's rows, or None for a batch of another task. `batch_key` is where the batch had their labels."""
        self.skipped |= rows is None
        if rows:
            self.batch_keys.add(batch_key)
            rows.append_to(self.batches)
            self.sizes[self.steps] = len(rows)
        self.steps += 1

    def own_rows(self, loader: Any) -> ProcessRows:
        """Return the collected rows, with what the loader's sampler tells of their positions."""
        if all(batch.sample_ids for batch in self.batches):
            return ProcessRows(self.batches, [], is_sharded=True)
        asked, sampler = _requested_batches(loader), _distributed_sampler(loader)
        if asked is not None and (positions := _positions(asked, self.sizes)) is not None:
            return ProcessRows(self.batches, positions, is_sharded=sampler is not None)
        is_repeatable = _is_stream(loader) or (asked is not None and not (sampler and sampler.shuffle))
        rows = sum(self.sizes.values())
        drops = getattr(getattr(loader, "batch_sampler", None), "drop_last", False)
        if sampler is None or rows > len(sampler) or (rows < len(sampler) and self.steps == len(loader) and not drops):
            return ProcessRows(self.batches, is_repeatable=is_repeatable)
        # A sampler of the user's own class still pads as its base does, with one sample at the end.
        *first, last = self.batches
        padded = rows > len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
        return ProcessRows([*first, last[range(len(last) - padded)]], is_sharded=True, is_repeatable=is_repeatable)

    def gather(self, loader: Any) -> "LoaderRows":
        """Return the rows of all the processes. Every process must call this."""
        own = replace(self.own_rows(loader), batch_keys=frozenset(self.batch_keys))
        return LoaderRows(_without_repeated_processes([part for part in processes.gather(own) if part.batches]))


@dataclass(frozen=True)
class LoaderRows:
    """One loader's rows of an epoch, with a part from each process that had any."""

    parts: list[ProcessRows]

    @property
    def identities(self) -> list[str]:
        """The identity of each row."""
        return [name for part in self.parts for batch in part.batches for name in batch.identities]

    @property
    def batch_key(self) -> Key | None:
        """Where every batch had the identities, or None if a step gave others. Only then do class names apply."""
        keys = {key for part in self.parts for key in part.batch_keys}
        return keys.pop() if len(keys) == 1 else None

    @property
    def positions(self) -> list[str] | None:
        """Each row's position in the data set, if that is known and the steps gave no ids."""
        if self._is_one_data_set and all(part.positions for part in self.parts):
            return [position for part in self.parts for position in part.positions or ()]
        return None

    @property
    def is_shuffled(self) -> bool:
        """Whether a sampler gave the rows in an order that is not known."""
        return not all(part.is_repeatable for part in self.parts)

    @property
    def warnings(self) -> list[COVEWarning]:
        """A warning if the processes may have scored the same samples."""
        return [] if self._is_one_data_set else [InputWarning(_MAY_REPEAT)]

    @property
    def _is_one_data_set(self) -> bool:
        return len(self.parts) < 2 or all(part.is_sharded for part in self.parts)

    def rows(self, side: str | None = None) -> Rows:
        """Return all the rows with sample ids. If `side` is given, every row gets that side."""
        rows = Rows.concatenate([batch for part in self.parts for batch in part.batches])
        if side is not None:
            if other := set(rows.sides or ()) - {side}:
                raise ValueError(
                    f"The step gives the side {min(other)!r} to rows of `{side}_loader`. Leave `sides` out of its "
                    "mapping, or name other loaders."
                )
            rows = replace(rows, sides=[side] * len(rows))
        return rows if rows.sample_ids else replace(rows, sample_ids=self._ids(rows), ids_are_made=True)

    def _ids(self, rows: Rows) -> list[str]:
        if positions := self.positions:
            return positions
        if self.is_shuffled:
            return ids_from_embeddings([rows])
        # Processes are taken to have had the samples in turn, as most streams deal them out.
        arrivals = np.concatenate([np.arange(sum(map(len, part.batches))) for part in self.parts])
        return list(map(str, np.argsort(np.argsort(arrivals, kind="stable")).tolist()))


class IdHistory:
    """Remembers which identity each id had in a loader's first epoch, to notice when that changes."""

    def __init__(self) -> None:
        self._first: dict[int, int] = {}

    def warnings(self, loader: int, epoch: LoaderRows, rows: Rows) -> list[COVEWarning]:
        """Return a warning if the ids that were made for this epoch may stand for other samples in another epoch."""
        if rows.has_own_ids:
            return []
        if epoch.is_shuffled:
            return [COVEWarning(f"The loader shuffles its samples or has a sampler of its own, {_DRAWS_DIFFER}")]
        ids = hash(frozenset(zip(rows.identities, rows.sample_ids or (), strict=True)))
        if self._first.setdefault(loader, ids) == ids:
            return []
        return [COVEWarning(f"The loader's samples or their order changed between epochs, {_DRAWS_DIFFER}")]


def _without_repeated_processes(parts: list[ProcessRows]) -> list[ProcessRows]:
    """Drop each part that repeats an earlier one exactly, as happens when every process reads the whole loader."""

    def same(one: ProcessRows, other: ProcessRows) -> bool:
        return (one.positions, len(one.batches)) == (other.positions, len(other.batches)) and all(
            first.labels == second.labels and torch.equal(first.vectors, second.vectors)
            for first, second in zip(one.batches, other.batches, strict=True)
        )

    return [part for index, part in enumerate(parts) if not any(same(part, each) for each in parts[:index])]


def _is_stream(loader: Any) -> bool:
    """Whether a loader has no sampler, so that the order of arrival is the only position that its samples have."""
    return not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset)


def _distributed_sampler(loader: Any) -> DistributedSampler | None:
    """Return the sampler that divides a loader's data set among the processes, if it has one."""
    sampler = getattr(loader, "sampler", None)
    inner = (getattr(each, "sampler", None) for each in (getattr(loader, "batch_sampler", None), sampler))
    return next((each for each in (sampler, *inner) if isinstance(each, DistributedSampler)), None)


def _requested_batches(loader: Any) -> list[Any] | None:
    """Return the indices of each batch of this epoch, or None if finding them would disturb the sampler."""
    if _is_stream(loader) or (loader.num_workers and not loader.in_order):
        return None
    return _replay(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)


def _positions(batches: list[Any], sizes: Mapping[int, int]) -> list[str] | None:
    """Return each row's position in the data set, or None unless every step gave one row for each sample."""
    found: list[str] = []
    for step, size in sizes.items():
        asked = batches[step] if step < len(batches) else []
        asked = _as_list(asked) if isinstance(asked, list | tuple | range | Tensor | np.ndarray) else asked
        asked = asked if isinstance(asked, list) else [asked]
        if len(asked) != size or not all(issubclass(kind, Integral | str) for kind in set(map(type, asked))):
            return None
        found += map(str, asked)
    return found


def _as_list(indices: Any) -> Any:
    return indices.tolist() if hasattr(indices, "tolist") else list(indices)


def _replay(sampler: Any) -> list[Any] | None:
    # A sampler is known by its very method: a subclass with another may count its passes, or draw random numbers.
    method = getattr(type(sampler), "__iter__", None)
    if type(sampler) in (list, tuple, range, Tensor, np.ndarray):
        return list(_as_list(sampler))
    if method in (SequentialSampler.__iter__, DistributedSampler.__iter__):  # the second shuffles by its own seed
        return list(sampler)
    if any(method is each.__iter__ for each in _WRAPPERS):  # it keeps what its inner sampler gave for this epoch
        return [sampler.dataset[index] for index in DistributedSampler.__iter__(sampler)]
    if method is BatchSampler.__iter__ and (indices := _replay(sampler.sampler)) is not None:
        return list(BatchSampler(indices, sampler.batch_size, sampler.drop_last))
    return None

"""Samples under their identities' names. A roster never changes: adding or removing makes another that shares parts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from zlib import crc32

import numpy as np
import torch

from cove_lightning.core import hashing
from cove_lightning.core.labels import spelling_key
from cove_lightning.core.scoring.blocks import codes_for
from cove_lightning.core.scoring.nearest import References
from cove_lightning.core.scoring.scores import Units

PART_SAMPLES = 1 << 16
SMALL_PART = 1 << 10
# For so few probes, converting the samples takes longer than scoring them. So a small roster is kept in float32 too.
FEW_PROBES, MOST_WIDENED_VALUES = 8, 1 << 23


@dataclass(frozen=True)
class Part:
    """A block of samples, each with its identity's key and a hash by which one sample of an identity is picked."""

    units: Units
    owners: np.ndarray
    sample_keys: np.ndarray

    @classmethod
    def of(cls, units: Units, owners: np.ndarray) -> "Part":
        """Sample keys follow from the content, so the order in which samples were added plays no part."""
        return cls(units, owners, hashing.mix(hashing.mix(hashing.row_keys(units.vectors.cpu().numpy())) ^ owners))

    @classmethod
    def joined(cls, parts: Sequence["Part"]) -> "Part":
        """The samples of one part or more."""
        vectors = torch.cat([part.units.vectors for part in parts])
        units = replace(
            parts[0].units, vectors=vectors, statistics=torch.cat([each.units.statistics for each in parts])
        )
        return cls(
            units, np.concatenate([each.owners for each in parts]), np.concatenate([each.sample_keys for each in parts])
        )

    def __len__(self) -> int:
        return len(self.owners)

    def __getitem__(self, rows: np.ndarray | slice) -> "Part":
        return Part(self.units[rows], self.owners[rows], self.sample_keys[rows])

    @cached_property
    def searchable(self) -> References:
        """The samples with their int8 codes, which take 50% more memory and so are made at the first search."""
        return References(self.units, self.owners, codes_for(self.units))

    @cached_property
    def widened(self) -> References:
        """The samples as a float32 copy, which takes twice their memory."""
        return References(self.units.to_float(), self.owners)

    def one_of_each(self) -> "Part":
        """Each identity's sample of lowest sample key, by ascending key."""
        order = np.lexsort((self.sample_keys, self.owners))
        return self[order[np.unique(self.owners[order], return_index=True)[1]]]


@dataclass(frozen=True)
class Roster:
    """Samples in parts, and the names of their identities. There is always a part, though it may be empty.

    Attributes:
        keys, names: For each identity, by ascending key: its key and its name.
        kin: For each identity, a key that other spellings of its name share.
    """

    parts: tuple[Part, ...]
    keys: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=np.uint64))
    names: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=object))
    kin: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=np.uint32))

    @classmethod
    def empty(cls, like: Units) -> "Roster":
        """A roster for such units."""
        return cls((Part.of(like[np.arange(0)], np.empty(0, dtype=np.uint64)),))

    @property
    def samples(self) -> int:
        """How many samples there are in all."""
        return sum(map(len, self.parts))

    def references_for(self, probes: int) -> Iterator[References]:
        """The parts, in the form in which so many probes search them fastest."""
        is_small = self.samples * self.parts[0].units.vectors.shape[1] <= MOST_WIDENED_VALUES
        return (part.widened if is_small and probes <= FEW_PROBES else part.searchable for part in self.parts)

    def has(self, keys: np.ndarray) -> np.ndarray:
        """Return whether each key is in the roster."""
        return np.searchsorted(self.keys, keys, side="right") > np.searchsorted(self.keys, keys)

    def names_of(self, keys: np.ndarray) -> np.ndarray:
        """The names of keys that are here."""
        return self.names[np.searchsorted(self.keys, keys)]

    def with_samples(self, added: Part, names: Sequence[str]) -> "Roster":
        """Return the roster with these samples added, each under its name."""
        keys, first = np.unique(added.owners, return_index=True)
        is_new = ~self.has(keys)
        places = np.searchsorted(self.keys, keys[is_new])
        new_names = np.array(names, dtype=object)[first[is_new]]
        parts = [*self.parts, *(added[start : start + PART_SAMPLES] for start in range(0, len(added), PART_SAMPLES))]
        if len(added) and len(self.parts[-1]) + len(added) <= SMALL_PART:  # one at a time must not leave tiny blocks
            parts[-2:] = [Part.joined(parts[-2:])]
        return Roster(
            _tidied(parts),
            np.insert(self.keys, places, keys[is_new]),
            np.insert(self.names, places, new_names),
            np.insert(self.kin, places, kin_keys(new_names)),
        )

    def without(self, keys: np.ndarray) -> "Roster":
        """Return the roster without these identities."""
        kept = ~np.isin(self.keys, keys)
        gone = (np.isin(part.owners, keys) for part in self.parts)
        parts = [part[np.flatnonzero(~own)] if own.any() else part for part, own in zip(self.parts, gone, strict=True)]
        return Roster(_tidied(parts), self.keys[kept], self.names[kept], self.kin[kept])

    def samples_of(self, keys: np.ndarray) -> Units:
        """Return all the samples of these identities."""
        return Part.joined([part[np.flatnonzero(np.isin(part.owners, keys))] for part in self.parts]).units

    def with_one_of_each(self, added: Part, names: Sequence[str]) -> "Roster":
        """Return the roster with one added sample of each identity: the one that would calibrate."""
        chosen = added.one_of_each()
        first = np.unique(added.owners, return_index=True)[1]
        return self.with_samples(chosen, [names[row] for row in first])

    def lowest(self, count: int | None) -> Part:
        """One sample of each of the `count` identities of lowest key."""
        last = self.keys[:count][-1:].max(initial=0)
        return Part.joined(
            [part[np.flatnonzero(part.owners <= last)].one_of_each() for part in self.parts]
        ).one_of_each()


def kin_keys(names: Iterable[str]) -> np.ndarray:
    """A key for each name, which is the same for those that may be spellings of one."""
    return np.fromiter((crc32(spelling_key(name).encode(errors="surrogatepass")) for name in names), dtype=np.uint32)


def _tidied(parts: Sequence[Part]) -> tuple[Part, ...]:
    return tuple(part for part in parts if len(part)) or (parts[0],)

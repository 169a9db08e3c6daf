"""Samples in a seeded, canonical order, which makes every later choice independent of how the rows arrived."""

from collections.abc import Mapping
from itertools import chain, repeat

import numpy as np
import torch

from cove_lightning.core import exact, hashing
from cove_lightning.core.labels import factorise
from cove_lightning.core.rows import Rows, require_same_width

SAME_SAMPLE_COSINE = 0.999


class Population:
    """The rows of some roles, grouped by identity. Identities, and each one's samples, are in hashed order.

    So the first few identities, or the first few samples of an identity, are a uniform choice.

    Attributes:
        names, keys, role, counts, starts: For each identity its label, hash, role, and run of units.
        vectors, identity, turn, rows: For each unit its row of integers, identity, place in the run, and input row.
        unlike_repeats: How many dropped rows repeated a sample id with a clearly different embedding.
        copies: How many kept rows equal an earlier one of their identity.
    """

    def __init__(self, roles: Mapping[str, Rows], seed: int) -> None:
        _check(roles)
        self.seed = seed
        batches = list(roles.values())
        names, codes = factorise(chain.from_iterable(batch.identities for batch in batches))
        keys = hashing.identity_keys(names, seed)
        by_key = np.argsort(keys)
        self.names, self.keys = [names[index] for index in by_key], keys[by_key]
        identity = np.argsort(by_key)[codes]

        device = batches[0].vectors.device
        vectors = torch.cat([batch.vectors.to(device) for batch in batches]) if batches[1:] else batches[0].vectors
        self._sample_ids = [each for batch in batches for each in batch.sample_ids or repeat(None, len(batch))]
        self.rows = self._order(vectors, identity)
        self.vectors = vectors[torch.as_tensor(self.rows, device=device)]
        self.identity = identity[self.rows].astype(np.int32)
        self.counts = np.bincount(self.identity)
        self.starts = np.cumsum(self.counts) - self.counts
        self.turn = np.arange(len(self.rows)) - self.starts[self.identity]

        sizes = np.array([len(batch) for batch in batches])
        self._row_in_role = np.concatenate([np.arange(size) for size in sizes])
        self.role = np.array(list(roles))[np.searchsorted(sizes.cumsum(), self.rows[self.starts], side="right")]
        groups = _groups(batches)
        self.groups = [groups.get(name) for name in self.names] if groups else None

    def __len__(self) -> int:
        return len(self.rows)

    def named(self, unit: int) -> tuple[str, str]:
        """A unit's identity, and its sample id or, without one, its row in the input."""
        row = self.rows[unit]
        sample_id = self._sample_ids[row]
        return self.names[self.identity[unit]], f"row {self._row_in_role[row]}" if sample_id is None else sample_id

    def of_role(self, role: str) -> np.ndarray:
        """The identities whose rows came under a role."""
        return np.flatnonzero(self.role == role)

    def spread_over(self, identities: np.ndarray, most_each: int, most: int) -> np.ndarray:
        """Units of some identities, one of each in turn, so that every prefix is spread evenly over them."""
        chosen = np.zeros(len(self.names), dtype=bool)
        chosen[identities] = True
        units = np.flatnonzero(chosen[self.identity] & (self.turn < most_each))
        return units[np.argsort(self.turn[units], kind="stable")][:most]

    def _order(self, vectors: torch.Tensor, identity: np.ndarray) -> np.ndarray:
        contents = hashing.row_keys(vectors.cpu().numpy())
        has_id = np.array([sample_id is not None for sample_id in self._sample_ids])
        keys = contents.copy()
        keys[has_id] = hashing.text_keys(sample_id for sample_id in self._sample_ids if sample_id is not None)
        order = np.lexsort((contents, keys, identity))
        repeats = np.r_[False, (np.diff(identity[order]) == 0) & (np.diff(keys[order]) == 0)]

        dropped = repeats & has_id[order]
        at = np.flatnonzero(dropped & np.r_[False, np.diff(contents[order]) != 0])
        dots = exact.paired_products(vectors[torch.as_tensor(order[at])], vectors[torch.as_tensor(order[at - 1])])
        self.unlike_repeats = int((dots < SAME_SAMPLE_COSINE * exact.scale(vectors.shape[1]) ** 2).sum())

        # Equal rows without ids are distinct samples. Numbering them keeps a cap from taking all or none.
        places = np.arange(len(order))
        copy = (places - np.maximum.accumulate(np.where(repeats, 0, places))).astype(np.uint64)
        order, copy = order[~dropped], copy[~dropped]
        self.copies = len(order) - len(np.unique(hashing.mix(contents[order]) ^ self.keys[identity[order]]))
        shuffle = hashing.mix(hashing.mix(keys[order] ^ self.keys[identity[order]]) + copy)
        return order[np.lexsort((shuffle, identity[order]))]


def _check(roles: Mapping[str, Rows]) -> None:
    require_same_width([batch.vectors for batch in roles.values()])
    seen: dict[str, set[str]] = {}
    for name, batch in roles.items():
        if not len(batch):
            raise ValueError(f"Found no samples in {name}.")
        exact.require_directions(batch.vectors, name, batch.describe)
        identities = set(batch.identities)
        for other, taken in seen.items():
            if shared := identities & taken:
                raise ValueError(
                    f"{other} and {name} share {len(shared):,} identities, such as {min(shared)!r}. The guarantee "
                    "needs them disjoint: remove these from one side, or relabel them if they only share a label."
                )
        seen[name] = identities


def _groups(batches: list[Rows]) -> dict[str, str]:
    groups: dict[str, str] = {}
    for batch in batches:
        for identity, group in zip(batch.identities, batch.groups or (), strict=False):
            if groups.setdefault(identity, group) != group:
                raise ValueError(
                    f"Identity {identity!r} is in two groups, {groups[identity]!r} and {group!r}. Give each identity "
                    "one group, or make the group part of its label if these are different identities."
                )
    return groups

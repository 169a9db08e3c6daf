"""Building one `Population` from the rows of all roles: checked together, put in a seeded order, without repeats."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch

from cove_lightning.core import hashing
from cove_lightning.core.labels import check_identities, factorise
from cove_lightning.core.population import Population
from cove_lightning.core.rows import REFERENCE, Rows, require_known_sides, require_same_width
from cove_lightning.core.scoring import exact


@dataclass(frozen=True)
class Intake:
    """A population, and what was noticed while it was made.

    Attributes:
        samples: How many distinct samples there were, before any were pooled into templates.
        unlike_repeats: How many dropped rows repeated a sample id with a clearly different embedding.
        copies: How many kept rows equal an earlier one of their identity, and are not known to be the same sample.
        doubts: Warnings about the labels. They quote labels, and so must not be published.
    """

    population: Population
    samples: int
    unlike_repeats: int
    copies: int
    doubts: list[str]


def build_population(roles: Mapping[str, Rows], seed: int, template_size: int | None = None) -> Intake:
    """Check the rows of roles that must share no identity, and join them into one population."""
    _check_roles(roles)
    batches = list(roles.values())
    names, codes = factorise(_joined_column(batches, "identities"))
    doubts = check_identities(names)
    keys = hashing.identity_keys(names, seed)
    by_key = np.argsort(keys)
    names, keys, identity = [names[index] for index in by_key], keys[by_key], np.argsort(by_key)[codes]

    device = batches[0].vectors.device
    vectors = torch.cat([batch.vectors.to(device) for batch in batches]) if batches[1:] else batches[0].vectors
    sample_ids, sessions = _joined_column(batches, "sample_ids"), _joined_column(batches, "sessions")
    is_reference = np.array(_joined_column(batches, "sides")) == REFERENCE if batches[0].sides else None
    runs, run_keys = identity, keys[identity]
    if is_reference is not None:
        runs, run_keys = 2 * identity + is_reference, np.where(is_reference, hashing.mix(run_keys), run_keys)
    # Equal rows of unlike sessions are told apart by those, so that their order is no matter of chance.
    marks = hashing.text_keys(each or "" for each in sessions) if any(sessions) else np.uint64(0)
    rows, unlike_repeats, contents = _sort_and_drop_repeats(vectors, runs, run_keys, sample_ids, marks)
    copies = int(np.count_nonzero(np.diff(np.sort(hashing.mix(contents[rows]) ^ keys[identity[rows]])) == 0))

    sizes, groups = [len(batch) for batch in batches], _group_by_identity(batches)
    role = np.empty(len(names), dtype=object)
    role[identity] = np.repeat(list(roles), sizes)
    population = Population(
        names=names,
        keys=keys,
        role=role,
        groups=[groups.get(name) for name in names] if groups else None,
        vectors=vectors.index_select(0, torch.as_tensor(rows, device=device)),
        identity=identity[rows].astype(np.int32),
        rows=rows,
        is_reference=None if is_reference is None else is_reference[rows],
        session=factorise(sessions)[1][rows] if any(sessions) else None,
        sample_ids=sample_ids,
        row_in_role=np.concatenate([np.arange(size) for size in sizes]),
    )
    population = replace(population, sample=_shared_sample_codes(population, ids_are_given=batches[0].has_own_ids))
    copies = max(copies - int(population.listed_twice.sum()), 0)
    if template_size is not None:
        population = population.with_templates(template_size)
    return Intake(population, len(rows), unlike_repeats, copies, doubts)


def _joined_column(batches: Sequence[Rows], name: str) -> list[Any]:
    return list(chain.from_iterable(getattr(batch, name) or repeat(None, len(batch)) for batch in batches))


def _sort_and_drop_repeats(
    vectors: torch.Tensor, runs: np.ndarray, run_keys: np.ndarray, sample_ids: list[str | None], marks: Any
) -> tuple[np.ndarray, int, np.ndarray]:
    """Sort rows by run and then by hash, and drop those that repeat a sample id.

    Returns:
        The rows to keep, how many dropped rows had a clearly different embedding, and a hash of every row.
    """
    contents = hashing.row_keys(vectors.cpu().numpy())
    has_id = np.array([sample_id is not None for sample_id in sample_ids])
    keys = contents ^ marks
    keys[has_id] = hashing.text_keys(sample_id for sample_id in sample_ids if sample_id is not None)
    order = _order_by(runs, keys, contents ^ marks)
    repeats = np.r_[False, (np.diff(runs[order]) == 0) & (np.diff(keys[order]) == 0)]

    dropped = repeats & has_id[order]
    at = np.flatnonzero(dropped & np.r_[False, np.diff(contents[order]) != 0])
    unlike_repeats = int((~exact.nearly_equal(vectors, order[at], order[at - 1])).sum())

    # Equal rows without ids are distinct samples. Numbering them keeps a cap from taking all or none.
    places = np.arange(len(order))
    copy = (places - np.maximum.accumulate(np.where(repeats, 0, places))).astype(np.uint64)
    order, copy = order[~dropped], copy[~dropped]
    shuffle = hashing.mix(hashing.mix(keys[order] ^ run_keys[order]) + copy)
    return order[_order_by(runs[order], shuffle)], unlike_repeats, contents


def _order_by(runs: np.ndarray, keys: np.ndarray, *tie_breakers: np.ndarray) -> np.ndarray:
    """Return the stable order by run, then by 64-bit key, and then by any further keys."""
    # One integer sorts many times faster than several columns, and is enough unless two are equal.
    packed = runs.astype(np.uint64) << np.uint64(32) | keys >> np.uint64(32)
    order = np.argsort(packed)
    return order if np.diff(packed[order]).all() else np.lexsort((*tie_breakers[::-1], keys, runs))


def _check_roles(roles: Mapping[str, Rows]) -> None:
    require_same_width([batch.vectors for batch in roles.values()])
    seen: dict[str, set[str]] = {}
    sided = [name for name, batch in roles.items() if batch.sides]
    for name, batch in roles.items():
        if not len(batch):
            raise ValueError(f"Found no samples in {name}.")
        exact.require_directions(batch.vectors, name, batch.describe)
        if sided and not batch.sides:
            raise ValueError(
                f"The rows of {sided[0]} have sides, and those of {name} do not. Give `sides` for both; in Python, a "
                "calibration pool or a cohort takes them as a mapping with embeddings, identities and sides."
            )
        require_known_sides(batch.sides or (), name)
        identities = set(batch.identities)
        for other, taken in seen.items():
            if shared := identities & taken:
                raise ValueError(
                    f"{other} and {name} share {len(shared):,} identities, such as {min(shared)!r}. The guarantee "
                    "needs them disjoint: remove these from one of the two, or relabel them if they only share a label."
                )
        seen[name] = identities


def _group_by_identity(batches: list[Rows]) -> dict[str, str]:
    groups: dict[str, str] = {}
    for batch in batches:
        for identity, group in zip(batch.identities, batch.groups or (), strict=False):
            if groups.setdefault(identity, group) != group:
                raise ValueError(
                    f"Identity {identity!r} is in two groups, {groups[identity]!r} and {group!r}. Give each identity "
                    "one group, or make the group part of its label if these are different identities."
                )
    return groups


def _shared_sample_codes(population: Population, *, ids_are_given: bool) -> np.ndarray | None:
    """Find samples that are listed as both a probe and a reference, and so must not be their own match.

    An id need only be unique within its side, so the two rows must also share their identity and embedding. Without
    the user's ids, equal embeddings may be two samples: they count as one only if a whole side is repeated.

    Returns:
        A code for each unit, which is equal for the two units of such a sample, or None if there is no such sample.
    """
    if population.is_reference is None:
        return None
    probes, references = _pair_equal_marks(population, [population.sample_ids[row] for row in population.rows])
    alike = exact.nearly_equal(population.vectors, probes, references)
    probes, references = probes[alike], references[alike]
    if not ids_are_given and not _is_a_whole_side(population, len(probes)):
        contents = hashing.row_keys(population.vectors.cpu().numpy())
        probes, references = _pair_equal_marks(population, contents.tolist())
        # Where each identity has one embedding, the encoder is perfect or has collapsed.
        varied = len(set(zip(population.identity.tolist(), contents.tolist(), strict=True))) > len(population.names)
        if not (varied and _is_a_whole_side(population, len(probes))):
            return None
    codes = np.arange(len(population))
    codes[probes] = references
    return codes if len(probes) else None


def _pair_equal_marks(population: Population, marks: Sequence[object]) -> tuple[np.ndarray, np.ndarray]:
    """Pair probes with references of the same identity and the same mark. Each unit is in one pair at most."""
    seen: Counter[object] = Counter()
    waiting: dict[object, int] = {}
    pairs = []
    for unit, (run, mark) in enumerate(zip(population.run.tolist(), marks, strict=True)):
        if mark is None:
            continue
        seen[run, mark] += 1
        identity, is_reference = divmod(run, 2)
        key = (identity, mark, seen[run, mark])
        if not is_reference:
            waiting[key] = unit
        elif key in waiting:
            pairs.append((waiting[key], unit))
    probes, references = np.array(pairs, dtype=np.int64).reshape(-1, 2).T.copy()
    return probes, references


def _is_a_whole_side(population: Population, count: int) -> bool:
    counts = population.run_counts
    return bool(count == counts[counts.all(axis=1)].sum(axis=0).min())

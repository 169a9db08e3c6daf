"""Samples that are listed as both a probe and a reference, and so must not be their own match."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from cove_lightning.core import hashing
from cove_lightning.core.population import Population
from cove_lightning.core.scoring import exact


def sample_codes(population: Population, *, ids_are_given: bool) -> np.ndarray | None:
    """A code for each unit, which a probe shares with the reference that is the same sample. None if none is.

    An id need only be unique within its side, so the two must share their identity and embedding too. Without the
    user's ids, equal embeddings may be two samples. They are one only if a whole side is repeated in the other.
    """
    if population.is_reference is None:
        return None
    probes, references = _pairs(population, [population.sample_ids[row] for row in population.rows])
    alike = exact.nearly_equal(population.vectors, probes, references)
    probes, references = probes[alike], references[alike]
    if not ids_are_given and not _is_a_whole_side(population, len(probes)):
        contents = hashing.row_keys(population.vectors.cpu().numpy())
        probes, references = _pairs(population, contents.tolist())
        # Where each identity has one embedding, the encoder is perfect or has collapsed.
        varied = len(set(zip(population.identity.tolist(), contents.tolist(), strict=True))) > len(population.names)
        if not (varied and _is_a_whole_side(population, len(probes))):
            return None
    codes = np.arange(len(population))
    codes[probes] = references
    return codes if len(probes) else None


def _pairs(population: Population, marks: Sequence[object]) -> tuple[np.ndarray, np.ndarray]:
    """The probes and references of one identity that have the same mark, each in one pair at most."""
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

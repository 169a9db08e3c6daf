"""Which pairs of samples are genuine trials, and the weight of each identity's impostor pairs."""

from bisect import bisect_left

import numpy as np
import torch

from cove_lightning.core.population import Population
from cove_lightning.core.scoring.pairs import Edges
from cove_lightning.core.scoring.scores import Units

MOST_PAIRS = 1 << 21
UNITS_AT_ONCE = 2048


def identities_with_trials(population: Population, identities: np.ndarray) -> np.ndarray:
    """Return the given identities that have a genuine trial: two samples, across sides and sessions if known."""
    counts = population.run_counts[identities]
    found = _pair_counts(counts) > population.listed_twice[identities]
    if population.session is not None:
        # If the sides are both there and the sessions are not all one, some pair crosses both.
        changes = (np.diff(population.session) != 0) & (np.diff(population.identity) == 0)
        found &= np.isin(identities, population.identity[1:][changes])
    return identities[found]


def sample_units(population: Population, identities: np.ndarray, most_each: int, most: int) -> np.ndarray:
    """Return ascending units, as many of each identity as `most_each`, `most` and `MOST_PAIRS` allow."""
    identities = identities[: most // 2]
    counts = population.run_counts[identities]

    def too_many(cap: int) -> bool:
        kept = np.minimum(counts, cap)
        return bool(kept.sum() > most or _pair_counts(kept).sum() > MOST_PAIRS)

    per_run = 2 + bisect_left(range(3, most_each + 1), True, key=too_many)
    return np.sort(population.sample_evenly(identities, per_run, most))


def score_genuine_pairs(population: Population, everyone: Units, units: np.ndarray) -> Edges:
    """Score the genuine trials among ascending `units`, and return them by position in `units`."""
    _, starts, sizes = np.unique(population.identity[units], return_index=True, return_counts=True)
    left, right, scores = [np.empty(0, dtype=int)], [np.empty(0, dtype=int)], [np.empty(0, dtype=np.float32)]
    for size in np.unique(sizes):
        first, second = np.triu_indices(size, 1)
        runs = starts[sizes == size][:, None] + np.arange(size)
        for chunk in np.array_split(runs, -(-runs.size // UNITS_AT_ONCE)):
            together = everyone[units[chunk]].to_float()
            matrices = together.score_matrix(together).cpu()
            scores.append(matrices[:, torch.from_numpy(first), torch.from_numpy(second)].flatten().numpy())
            left.append(chunk[:, first].ravel())
            right.append(chunk[:, second].ravel())
    edges = Edges(np.concatenate(left), np.concatenate(right), np.concatenate(scores), -np.inf)
    for label in (population.is_reference, *population.separators):
        if label is not None:
            edges = edges.select(label[units[edges.left]] != label[units[edges.right]])
    return edges


def _pair_counts(counts: np.ndarray) -> np.ndarray:
    """Return each identity's number of pairs, from the sizes of its runs."""
    return counts.prod(axis=1) if counts.shape[1] == 2 else counts[:, 0] * (counts[:, 0] - 1) // 2


def partner_weights(present: np.ndarray) -> np.ndarray:
    """Return, for each run, the total weight of the other identities' runs that it pairs with.

    Args:
        present: A weight or a mask, with a row for each identity and a column for each side.
    """
    opposite = present[:, ::-1].astype(np.float64)
    return opposite.sum(axis=0) - opposite


def identity_pairs(present: np.ndarray) -> float:
    """Return the total weight of the pairs of identities. With two sides, each pair counts in both orders."""
    first, last = present[:, 0].astype(np.float64), present[:, -1].astype(np.float64)
    return float(first.sum() * last.sum() - first @ last) / (1 if present.shape[1] == 2 else 2)

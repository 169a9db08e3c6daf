"""Where each query's matches rank among its impostors, counted block by block."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from cove_lightning.core.population import Population
from cove_lightning.core.scoring import blocks
from cove_lightning.core.scoring.scores import Units
from cove_lightning.evaluation.settings import rank_of

CMC_RANKS = (*range(1, 11), 15, 20, 30, 50, 100)
QUERIES_AT_ONCE = 128
REFERENCES_AT_ONCE = 8192
VALUES_AT_ONCE = 1 << 22
# Sorting a query's scores takes about as long as comparing them with this many cutoffs.
SORT_COST = 10
# Copying out one row in so many costs as much as comparing them all.
FEW_ROWS = 8


class Ranks:
    """The scores of each query's matches, and the number of impostors that score at least as high as each.

    Attributes:
        match_scores: The first query's match scores from the lowest up, then the second's, and so on.
    """

    def __init__(
        self, population: Population, units: Units, queries: np.ndarray, references: np.ndarray, names: Collection[str]
    ) -> None:
        """Queries and references are ascending units, which puts each identity's together. `names` are the metrics."""
        step = int(np.clip(VALUES_AT_ONCE // len(references), 1, QUERIES_AT_ONCE))
        owners, scores, sizes = population.identity[references], [], []
        for start in range(0, len(queries), step):
            part = queries[start : start + step]
            own = population.identity[part]
            near = references[np.searchsorted(owners, own[0]) : np.searchsorted(owners, own[-1], side="right")]
            matches = _match_scores(population, units, part, near[np.isin(population.identity[near], own)])
            scores.append(matches[matches < np.inf])
            sizes.append((matches < np.inf).sum(axis=1))
        self.match_scores, self._sizes = np.concatenate(scores), np.concatenate(sizes)
        self._starts = self._sizes.cumsum() - self._sizes
        self._impostors_ahead = np.zeros(len(self.match_scores), dtype=np.int32)
        # How many of each query's matches are counted, from its best down.
        self._counted = self._sizes.copy() if {"map", "map_at_r"} & set(names) else np.minimum(self._sizes, 1)
        self._deepest_rank = None if "map" in names else max(*CMC_RANKS, *filter(None, map(rank_of, names)))
        self._memory = blocks.Scratch()

    @property
    def answerable(self) -> np.ndarray:
        """The queries that have a match. The others do not count, as in Market-1501."""
        return np.flatnonzero(self._sizes)

    def add(self, queries: np.ndarray, impostors: Tensor) -> None:
        """Count a row of impostor scores for each query, against each of its matches that is still counted."""
        best, ends = impostors.amax(dim=1).cpu().numpy(), self._starts[queries] + self._sizes[queries]
        starts = ends - self._counted[queries]
        outscored = _search_runs(self.match_scores, starts, ends - starts, best, "right")
        # Each query's lowest matches are compared with the whole block. Queries with more matches are sorted instead.
        choices = np.arange(SORT_COST + 1)
        layers = int(np.argmin(choices + SORT_COST * (outscored > choices[:, None]).mean(axis=1)))
        for layer in range(layers):
            rows = np.flatnonzero(outscored > layer)
            self._count(impostors, rows, starts[rows] + layer)
        if len(rest := np.flatnonzero(outscored > layers)):
            scores, counts = _rows(impostors, rest).cpu().numpy(), outscored[rest] - layers
            scores.sort(axis=1)
            row, places = np.repeat(np.arange(len(rest)), counts), _ranges(starts[rest] + layers, counts)
            width = scores.shape[1]
            cutoffs = self.match_scores[places]
            under = _search_runs(scores.ravel(), row * width, np.full(len(row), width), cutoffs, "left")
            self._impostors_ahead[places] += width - under
        self._drop_outranked(queries[outscored > 0])

    def _drop_outranked(self, queries: np.ndarray) -> None:
        """Stop counting for matches whose rank is already too deep for any metric. Their counts stay lower bounds."""
        while self._deepest_rank is not None and len(queries := queries[self._counted[queries] > 0]):
            counted, sizes = self._counted[queries], self._sizes[queries]
            ranks = counted + self._impostors_ahead[self._starts[queries] + sizes - counted]
            queries = queries[ranks > np.where(counted > 1, sizes, np.maximum(sizes, self._deepest_rank))]
            self._counted[queries] -= 1

    def _count(self, impostors: Tensor, rows: np.ndarray, places: np.ndarray) -> None:
        """Count the scores in each of `rows` that are at least the match score at the same entry of `places`."""
        if FEW_ROWS * len(rows) < len(impostors):
            counts = blocks.count_above(_rows(impostors, rows), self.match_scores[places], or_equal=True)
        else:
            cutoffs = np.full(len(impostors), np.inf, dtype=self.match_scores.dtype)
            cutoffs[rows] = self.match_scores[places]
            counts = blocks.count_above(impostors, cutoffs, or_equal=True, out=self._memory.like(impostors))[rows]
        self._impostors_ahead[places] += counts

    def share_within(self, rank: int) -> float:
        """Return the share of queries with a match among their top `rank` references. Impostors win ties."""
        asked = self.answerable
        return float(np.mean(self._impostors_ahead[self._starts[asked] + self._sizes[asked] - 1] < rank))

    def map_at_r(self) -> float:
        """Return MAP@R: for a query with R matches, the precisions at its matches in the top R, summed, over R."""
        query = np.repeat(np.arange(len(self._sizes), dtype=np.int32), self._sizes)
        found = (self._starts + self._sizes)[query] - np.arange(len(self.match_scores))
        ranks, matches = found + self._impostors_ahead, self._sizes[query]
        return float(np.sum(found / ranks / matches, where=ranks <= matches) / len(self.answerable))

    def mean_average_precision(self) -> float:
        """Return the mean over queries of the mean precision at each match. Equal scores all take their last rank."""
        means = []
        for asked in np.array_split(self.answerable, -(-len(self.match_scores) // VALUES_AT_ONCE)):
            starts, sizes = self._starts[asked], self._sizes[asked]
            places, query = _ranges(starts, sizes), np.repeat(np.arange(len(asked)), sizes)
            new = (places == starts[query]) | (self.match_scores[places] != self.match_scores[places - 1])
            found = (starts + sizes)[query] - np.maximum.accumulate(places * new)
            means.append(np.bincount(query, found / (found + self._impostors_ahead[places]), len(asked)) / sizes)
        return float(np.concatenate(means).mean())


def _match_scores(population: Population, units: Units, queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return a row for each query: its matches' scores from the lowest up, padded with infinity."""
    own, parts = units[queries].to_float(), np.array_split(references, len(references) // REFERENCES_AT_ONCE + 1)
    scores = torch.cat([own.score_matrix(units[part]).cpu() for part in parts], dim=1).numpy()
    other = (population.identity[queries, None] != population.identity[references]) | (queries[:, None] == references)
    for label in population.separators:
        other |= label[queries, None] == label[references]
    scores[other] = np.inf
    return np.sort(scores, axis=1)


def _ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return np.repeat(starts - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum())


def _search_runs(
    values: np.ndarray, starts: np.ndarray, sizes: np.ndarray, cutoffs: np.ndarray, side: str
) -> np.ndarray:
    """Do `searchsorted` for each cutoff, within its own ascending run of `values`."""
    count, passes = np.zeros(len(cutoffs), dtype=np.int64), np.less_equal if side == "right" else np.less
    for bit in reversed(range(int(sizes.max()).bit_length())):
        further = count + (1 << bit)
        count += ((further <= sizes) & passes(values.take(starts + further - 1, mode="clip"), cutoffs)) << bit
    return count


def _rows(scores: Tensor, rows: np.ndarray) -> Tensor:
    return scores.index_select(0, torch.as_tensor(rows, device=scores.device))

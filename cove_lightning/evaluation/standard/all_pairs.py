"""The standard metrics over all pairs of the tried samples, from one blocked pass that they share."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from cove_lightning.core import hashing
from cove_lightning.core.scoring import blocks
from cove_lightning.core.scoring.pairs import Collector, Edges
from cove_lightning.evaluation.calibration_cells import Cell
from cove_lightning.evaluation.measurements import StandardMetrics
from cove_lightning.evaluation.settings import PAIR_METRICS, Settings, rank_of
from cove_lightning.evaluation.standard import curves
from cove_lightning.evaluation.standard.curves import NotCounted, Tally, curve_metrics, full_window
from cove_lightning.evaluation.standard.ranks import CMC_RANKS, Ranks
from cove_lightning.report.records import MetricCounts

# Past either limit a random part of the queries stands for all, each still against every reference.
MOST_MATCHES = 1 << 24
MOST_PAIRS = 1 << 33
FEW_PAIRS = 1 << 21
STEPS = 100


def measure_standard(
    cell: Cell, names: Collection[str], advance: Callable[[int], None], tail: Collector | None = None
) -> tuple[StandardMetrics | None, Edges | None]:
    """Return the named metrics, if there are both kinds of pair, and the edges of `tail`, if it saw every pair.

    Args:
        advance: Counts up to `STEPS`.
        tail: Gathers the highest pairs of the tried units on the way, so that the draws need no pass of their own.
    """
    layout, settings = _Layout(cell), cell.settings
    if not layout.impostor_pairs:
        return None, None
    ranks = Ranks(cell.population, cell.units, layout.queries, layout.references, names)
    if not len(ranks.match_scores):
        return None, None
    tail = tail if layout.triangular else None
    # Where every sample is a query, each pair is a match of both its samples.
    genuine = np.sort(ranks.match_scores)[:: 1 + layout.triangular].copy()
    tally = _make_tally(cell, layout, genuine, names) if set(names) & set(PAIR_METRICS) else None
    is_ranked = "map" in names or "map_at_r" in names or any(map(rank_of, names))
    done = 0
    for queries, references, block in layout.impostor_blocks(tail):
        if tally:
            tally.add(_on_host(block, tally))
        if is_ranked:
            ranks.add(queries, block)
            if layout.triangular:
                ranks.add(references, block.T)
        before, done = done, min(done + block.numel(), layout.pairs)
        advance(STEPS * done // layout.pairs - STEPS * before // layout.pairs)

    values = _read_metrics(tally, layout, genuine, settings, names) if tally else {}
    values |= {name: ranks.share_within(rank) for name in names if (rank := rank_of(name))}
    values |= {"map": ranks.mean_average_precision()} if "map" in names else {}
    values |= {"map_at_r": ranks.map_at_r()} if "map_at_r" in names else {}
    cmc = [(rank, ranks.share_within(rank)) for rank in CMC_RANKS if is_ranked and rank <= len(layout.references)]
    counts = MetricCounts(
        genuine_pairs=len(genuine),
        impostor_pairs=layout.impostor_pairs,
        queries=len(ranks.answerable),
        references=len(layout.references),
        share_of_queries=layout.share,
    )
    return StandardMetrics(values, counts, cmc), tail.edges() if tail else None


class _Layout:
    """Which samples are queries and which references. With one side every sample is both."""

    def __init__(self, cell: Cell) -> None:
        self._cell, population = cell, cell.population
        self.queries = self.references = units = np.flatnonzero(np.isin(population.identity, cell.tried))
        if population.is_reference is not None:
            self.queries = units[~population.is_reference[units]]
            self.references = units[population.is_reference[units]]
        own = np.bincount(population.identity[self.references], minlength=len(population.names))
        matches = int(own[population.identity[self.queries]].sum())
        everyone = len(self.queries) * len(self.references)
        self.share, self.triangular = 1.0, not population.two_sided
        if matches > MOST_MATCHES or everyone > MOST_PAIRS * (1 + self.triangular):
            count = max(int(len(self.queries) * min(MOST_MATCHES / max(matches, 1), MOST_PAIRS / everyone)), 1)
            self.share, self.triangular = count / len(self.queries), False
            self.queries = np.sort(hashing.generator("queries", cell.settings.seed).permutation(self.queries)[:count])
        self.pairs = len(self.queries) * len(self.references) // (1 + self.triangular)
        self.impostor_pairs = int((len(self.references) - own[population.identity[self.queries]]).sum())
        self.impostor_pairs //= 1 + self.triangular

    def impostor_blocks(self, tail: Collector | None = None) -> Iterator[tuple[np.ndarray, np.ndarray, Tensor]]:
        """Yield each block's positions among the queries and references, and its scores. Genuine pairs get -inf."""
        units, identity = replace(self._cell.units, is_reference=None), self._cell.population.identity
        queries = units if len(self.queries) == len(units) else units[self.queries]
        for each in blocks.blocks_of(queries, None if self.triangular else units[self.references]):
            rows, columns, block = each.rows, each.columns, each.scores()
            if tail:
                high = Edges(*blocks.entries_above(block, tail.floor), tail.floor)
                tail.add(high.renumber(self.queries[rows], self.references[columns]))
            down, across = identity[self.queries[rows]], identity[self.references[columns]]
            if down.min() <= across.max() and across.min() <= down.max():
                block.masked_fill_(torch.as_tensor(down[:, None] == across, device=block.device), -torch.inf)
            yield rows, columns, block


def _on_host(block: Tensor, tally: Tally) -> np.ndarray:
    """Return a block's scores as an array. From a GPU, copy only those that the tally counts."""
    return (block if block.is_cpu else block[block >= tally.lowest].cpu()).numpy()


def _make_tally(cell: Cell, layout: _Layout, genuine: np.ndarray, names: Collection[str]) -> Tally:
    if layout.impostor_pairs <= FEW_PAIRS:
        return Tally(genuine, [full_window(genuine.dtype)])
    pilot = curves.pilot_scores(cell, layout.queries, layout.references)
    fars = cell.settings.plain_fars(layout.impostor_pairs) if "tar" in names else ()
    weights = cell.settings.cost_weights if "min_dcf" in names else None
    return Tally(genuine, curves.windows_for(genuine, pilot, fars, "eer" in names, weights))


def _read_metrics(
    tally: Tally, layout: _Layout, genuine: np.ndarray, settings: Settings, names: Collection[str]
) -> dict[str, float]:
    with suppress(NotCounted):
        return curve_metrics(tally.curve(layout.impostor_pairs), settings, names)
    # The pilot misled, so every score is counted.
    tally = Tally(genuine, [full_window(genuine.dtype)])
    for _, _, block in layout.impostor_blocks():
        tally.add(_on_host(block, tally))
    return curve_metrics(tally.curve(layout.impostor_pairs), settings, names)

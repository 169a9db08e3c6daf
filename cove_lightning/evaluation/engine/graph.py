"""The highest scores as one sparse graph, from which every draw reads its calibration pairs and hub loads.

The graph only saves time. A draw that needs lower scores computes them directly, with the same result.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csc_array, csr_array

from cove_lightning.core.scoring import pairs
from cove_lightning.core.scoring.calibration_set import kth_highest
from cove_lightning.core.scoring.pairs import Collector, Edges
from cove_lightning.evaluation.calibration_cells import Cell
from cove_lightning.evaluation.engine.ladder import RUNG_EDGES, Ladder
from cove_lightning.evaluation.engine.scored_trials import ScoredTrials

LEAST_EDGE_BUDGET = 8_000_000
MOST_EDGE_BUDGET = 20_000_000
EDGE_BUDGET_PER_SAMPLE = 160
PILOT_DRAWS = 4
FEW_EDGES = 20_000


@dataclass(frozen=True)
class TailGraph:
    """The scores above `floor` between each unit that calibrates in any draw and the units of trials above it.

    A `square` graph also has the scores among the calibrating units.
    """

    matrix: csr_array
    floor: float
    square: bool

    @classmethod
    def from_edges(cls, edges: Edges, size: int, *, square: bool = False) -> "TailGraph":
        """Build the graph of edges among `size` units. The left unit of each edge is one that calibrates."""
        return cls(_rows_of(edges, size), edges.floor, square)

    def neighbours(self, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the other unit and the score of every edge of `units`. A few are gathered without slicing."""
        starts = self.matrix.indptr.take(units)
        sizes = self.matrix.indptr.take(units + 1) - starts
        if sizes.sum() > FEW_EDGES:
            rows = self.matrix[units]
            return rows.indices, rows.data
        places = np.arange(sizes.sum()) + np.repeat(starts - sizes.cumsum() + sizes, sizes)
        return self.matrix.indices.take(places), self.matrix.data.take(places)


def tail_collector(cell: Cell, orders: Sequence[int]) -> Collector | None:
    """Return a collector for the graph's and the ladder's edges in a pass over all pairs, if a graph would fit."""
    all_pairs = cell.population.shape_of(np.flatnonzero(np.isin(cell.population.identity, cell.tried))).pairs()
    if not (depth := _deepest_fitting(cell, orders, all_pairs)):
        return None
    of_the_ladder = 3 * RUNG_EDGES * cell.shape.pairs() // (2 * all_pairs)
    return Collector(_pilot_floor(cell, max(depth, of_the_ladder)), _edge_budget(cell))


def build_graph(
    cell: Cell,
    orders: Sequence[int],
    genuine: ScoredTrials,
    ladder: Ladder | None,
    rungs: Sequence[int],
    known: Edges | None,
) -> TailGraph | None:
    """Build a graph that holds the deepest of the `orders` of calibration pairs that fits in memory, if any fits.

    The ladder's `rungs` need much the same products, so the same pass may collect their trials. No pass is made if the
    edges of `tail_collector` are given as `known`.
    """
    identity, rung = cell.population.identity, min(rungs, default=0)
    rung_units = np.empty(0, dtype=np.int64) if ladder is None else ladder.units(rung)
    drawn, budget = pairs.unique_positions(*cell.draws), _edge_budget(cell)
    most_scanned = _pairs_between(cell, drawn, pairs.unique_positions(genuine.units, rung_units))
    if not (depth := _deepest_fitting(cell, orders, most_scanned)):
        return None
    floor = _pilot_floor(cell, depth)
    if known is not None:
        impostors = known.drop_genuine(identity, identity)
        return _square_graph(cell, np.arange(len(identity)), impostors, ladder, rungs, floor)

    # The loads of a trial at or under the floor are never asked of the graph.
    above = slice(genuine.count_above(floor))
    tried = pairs.unique_positions(genuine.probes[above], genuine.references[above], rung_units)
    nodes = pairs.unique_positions(drawn, tried)
    all_pairs, rung_pairs = (cell.population.shape_of(units).pairs() for units in (nodes, rung_units))
    least_tried = len(cell.draws) * cell.shape.pairs() if depth >= max(orders) else 0
    if all_pairs > _pairs_between(cell, drawn, tried) + least_tried + rung_pairs:
        return TailGraph.from_edges(
            pairs.scan_between(cell.units, drawn, tried, floor, budget, identity), len(identity)
        )

    sharing = ladder if 5 * rung_pairs >= all_pairs else None
    lowest = floor if sharing is None else min(floor, sharing.floors[rung])
    units = cell.units if len(nodes) == len(identity) else cell.units[nodes]
    edges = pairs.scan(units, floor=lowest, budget=budget, identities=(identity[nodes], identity[nodes]))
    return _square_graph(cell, nodes, edges, sharing, rungs, floor)


def _square_graph(
    cell: Cell, nodes: np.ndarray, edges: Edges, ladder: Ladder | None, rungs: Sequence[int], floor: float
) -> TailGraph:
    """Build the square graph of the impostor edges among `nodes`, and let the ladder reuse the edges."""
    if ladder is not None:
        for rung in rungs:
            ladder.reuse_scan(rung, nodes, edges)
    return TailGraph.from_edges(edges.above(floor).renumber(nodes).both_ways(), len(cell.population), square=True)


def _edge_budget(cell: Cell) -> int:
    return min(max(LEAST_EDGE_BUDGET, EDGE_BUDGET_PER_SAMPLE * len(cell.population)), MOST_EDGE_BUDGET)


def _deepest_fitting(cell: Cell, orders: Sequence[int], scanned: int) -> int:
    """Return the deepest order, plus a margin, whose edges among `scanned` pairs fit the edge budget; or else 0."""
    if not (calibration_pairs := cell.shape.pairs()):
        return 0
    # Draws differ in how deep they reach, the more so the smaller the order.
    depths = [order + order // 2 + 10 for order in orders]
    return max((each for each in depths if scanned * min(1, each / calibration_pairs) <= _edge_budget(cell)), default=0)


def _pilot_floor(cell: Cell, depth: int) -> float:
    return min(kth_highest(pairs.highest_scores(cell.units[units], depth), depth) for units in cell.draws[:PILOT_DRAWS])


def _pairs_between(cell: Cell, rows: np.ndarray, columns: np.ndarray) -> int:
    """Estimate how many pairs `pairs.scan_between` scores."""
    shared = len(np.intersect1d(rows, columns, assume_unique=True))
    return (len(rows) * len(columns) - shared**2 // 2) // (1 + cell.population.two_sided)


def _rows_of(edges: Edges, size: int) -> csr_array:
    """Index the edges by their left unit. With a column for each edge, SciPy neither sorts nor looks for repeats."""
    by_edge = csc_array((edges.scores, edges.left, np.arange(len(edges) + 1, dtype=np.int32)), shape=(size, len(edges)))
    rows = by_edge.tocsr()
    return csr_array((rows.data, edges.right.take(rows.indices), rows.indptr), shape=(size, size))

"""The far tail of the scores as one sparse graph, from which every draw reads its calibration pairs and hub loads.

The graph only saves time. A draw that it does not reach deep enough for is computed directly, with the same result.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from cove_lightning.core.scoring import pairs
from cove_lightning.core.scoring.calibration_set import kth_highest
from cove_lightning.core.scoring.pairs import Edges
from cove_lightning.evaluation.calibration_cells import Cell
from cove_lightning.evaluation.engine.ladder import Ladder

LEAST_EDGE_BUDGET = 8_000_000
MOST_EDGE_BUDGET = 20_000_000
EDGE_BUDGET_PER_SAMPLE = 160
PILOT_DRAWS = 4
FEW_EDGES = 20_000


@dataclass(frozen=True)
class TailGraph:
    """For every unit that ever calibrates, its scores above `floor` with trial units.

    If `square`, its scores with the other calibrating units are there too.
    """

    matrix: csr_array
    floor: float
    square: bool

    @classmethod
    def of(cls, edges: Edges, rows: np.ndarray, columns: np.ndarray, size: int, square: bool) -> "TailGraph":
        """The graph of edges between positions in two lists of units, among `size` units in all."""
        positions = rows.astype(np.int32)[edges.left], columns.astype(np.int32)[edges.right]
        return cls(csr_array((edges.scores, positions), shape=(size, size)), edges.floor, square)

    def neighbours(self, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The other unit and the score of every edge of some units. Slicing the matrix costs more than a small draw."""
        starts = self.matrix.indptr.take(units)
        sizes = self.matrix.indptr.take(units + 1) - starts
        if sizes.sum() > FEW_EDGES:
            rows = self.matrix[units]
            return rows.indices, rows.data
        places = np.arange(sizes.sum()) + np.repeat(starts - sizes.cumsum() + sizes, sizes)
        return self.matrix.indices.take(places), self.matrix.data.take(places)


def build_graph(
    cell: Cell, orders: Sequence[int], genuine_units: np.ndarray, ladder: Ladder | None, rungs: Sequence[int]
) -> TailGraph | None:
    """A graph that holds as deep an order of calibration pairs as fits in memory, or None if none fits.

    The ladder's `rungs` need much the same products, so their trials are collected in the same pass.
    """
    identity, rung = cell.population.identity, min(rungs, default=0)
    rung_units = np.empty(0, dtype=np.int64) if ladder is None else ladder.units(rung)
    drawn = np.flatnonzero(np.bincount(np.concatenate(cell.draws)))
    tried = np.union1d(genuine_units, rung_units)
    nodes = np.union1d(drawn, tried)

    calibration_pairs = cell.shape.pairs()
    all_pairs, rung_pairs = (cell.population.shape_of(units).pairs() for units in (nodes, rung_units))
    crossing = len(drawn) * len(tried) // (1 + cell.population.two_sided)
    square = all_pairs <= crossing + len(cell.draws) * calibration_pairs + rung_pairs
    scanned = all_pairs if square else crossing
    budget = min(max(LEAST_EDGE_BUDGET, EDGE_BUDGET_PER_SAMPLE * len(identity)), MOST_EDGE_BUDGET)
    # Draws differ in how deep they reach, the more so the smaller the order.
    depths = [order + order // 2 + 10 for order in orders]
    fitting = [depth for depth in depths if scanned * min(1, depth / max(calibration_pairs, 1)) <= budget]
    if not fitting or not calibration_pairs:
        return None
    depth = max(fitting)
    pilots = cell.draws[:PILOT_DRAWS]
    floor = min(kth_highest(pairs.highest_scores(cell.units[units], depth), depth) for units in pilots)

    if not square:
        sides = identity[drawn], identity[tried]
        edges = pairs.scan(cell.units[drawn], cell.units[tried], floor=floor, budget=budget, identities=sides)
        return TailGraph.of(edges, drawn, tried, len(identity), square)

    sharing = ladder if 2 * rung_pairs >= scanned else None
    lowest = floor if sharing is None else min(floor, sharing.floors[rung])
    units = cell.units if len(nodes) == len(identity) else cell.units[nodes]
    edges = pairs.scan(units, floor=lowest, budget=budget, identities=(identity[nodes], identity[nodes]))
    if sharing is not None:
        for each in rungs:
            sharing.adopt(each, nodes, edges)
    edges = edges.above(floor)
    left, right = np.concatenate([edges.left, edges.right]), np.concatenate([edges.right, edges.left])
    edges = Edges(left, right, np.tile(edges.scores, 2), edges.floor)
    return TailGraph.of(edges, nodes, nodes, len(identity), square)

"""One draw: its calibration scores, and the trials that COVE accepts against it."""

from functools import cached_property
from math import comb

import numpy as np

from cove_lightning.core import pairs
from cove_lightning.core.budgets import Guarantee
from cove_lightning.core.ranks import CalibrationSet, kth_highest
from cove_lightning.evaluation.graph import TailGraph
from cove_lightning.evaluation.protocol import Protocol
from cove_lightning.evaluation.trials import NOTHING, Accepted, Trials

UNITS_AT_ONCE = 1024


class Draw:
    """Answers from the graph where that reaches deep enough, and from products where it does not.

    Attributes:
        units: The calibration units.
        tried: For each identity, whether this draw's trials use it.
    """

    def __init__(self, protocol: Protocol, index: int, graph: TailGraph | None, deepest: int) -> None:
        """No order past `deepest` will be asked for."""
        self.protocol, self.index, self._graph = protocol, index, graph
        self.units = protocol.draws[index]
        self.tried = np.zeros(len(protocol.samples.names), dtype=bool)
        self.tried[protocol.tried] = True
        self.tried[protocol.samples.identity[self.units]] = False

        self._highest = np.empty(0)
        if graph is not None:
            rows = graph.matrix[self.units]
            self._neighbours = {graph.floor: (rows.indices, rows.data)}
            if graph.square:
                calibrates = np.zeros(len(protocol.samples), dtype=bool)
                calibrates[self.units] = True
                self._highest = np.sort(rows.data[calibrates.take(rows.indices)])[::2]  # each pair stands twice
        if len(self._highest) < min(deepest, comb(protocol.size, 2)):
            self._highest = self.calibration.highest(deepest)
        self._highest = self._highest.astype(np.float64)

    @cached_property
    def calibration(self) -> CalibrationSet:
        """The draw's units, for computing directly."""
        return CalibrationSet(self.protocol.units[self.units])

    def kth(self, order: int) -> float:
        """The `order`-th highest calibration pair."""
        return kth_highest(self._highest, order)

    def cove(self, trials: Trials, guarantee: Guarantee) -> Accepted:
        """The trials that COVE accepts, among those whose identities this draw tries."""
        size = self.protocol.size
        budget, worst = guarantee.budget(size), guarantee.worst_rank(size)
        surely = self._within(trials, budget)
        if worst == budget:
            return surely
        possibly = self._within(trials, worst)
        rejected = np.union1d(surely.rejected, np.arange(surely.end, possibly.end))
        near = np.setdiff1d(rejected, possibly.rejected)
        near = near[self.tried[trials.probe_identity[near]] & self.tried[trials.reference_identity[near]]]
        units, saved = self.protocol.units, [NOTHING]
        for start in range(0, len(near), UNITS_AT_ONCE):
            some = near[start : start + UNITS_AT_ONCE]
            probes, references = units[trials.probes[some]], units[trials.references[some]]
            saved.append(some[self.calibration.accepts(probes, references, guarantee)])
        return Accepted(possibly.end, np.setdiff1d(rejected, np.concatenate(saved)))

    def _within(self, trials: Trials, budget: int) -> Accepted:
        """The trials of rank `budget` or better. Bounds on the hub load settle most of them without counting it."""
        threshold = self.kth(budget)
        end = trials.above(threshold).end
        in_graph = self._graph is not None and self._graph.floor <= threshold
        if in_graph:
            owners, scores = self._neighbours_above(threshold)
            most_load = np.bincount(owners, minlength=len(self.protocol.samples))
        else:
            most_load = np.full(len(self.protocol.samples), self.protocol.size)

        start = trials.above(self.kth(budget - 2 * int(most_load.max()))).end
        band = start + np.flatnonzero(trials.open_between(start, end, self.tried))
        room = budget - 1 - len(self._highest) + np.searchsorted(self._highest, trials.scores[band])
        doubtful = most_load.take(trials.probes[band]) + most_load.take(trials.references[band]) > room
        band, room = band[doubtful], room[doubtful]
        if not len(band):
            return Accepted(end, NOTHING)

        asked, bars = np.concatenate([trials.probes[band], trials.references[band]]), np.tile(trials.scores[band], 2)
        if in_graph:
            wanted = np.zeros(len(most_load), dtype=bool)
            wanted[asked] = True
            useful = np.flatnonzero(wanted.take(owners) & (scores >= bars.min()))
            loads = pairs.count_reaching(owners.take(useful), scores.take(useful), asked, bars)
        else:
            loads = self._loads(asked, bars, threshold)
        return Accepted(end, band[loads.reshape(2, -1).sum(axis=0) > room])

    def _neighbours_above(self, threshold: float) -> tuple[np.ndarray, np.ndarray]:
        """The graph's scores with this draw's units that pass a threshold, and the other unit of each."""
        if threshold not in self._neighbours:
            owners, scores = self._neighbours[max(floor for floor in self._neighbours if floor < threshold)]
            high = np.flatnonzero(scores > threshold)
            self._neighbours[threshold] = owners.take(high), scores.take(high)
        return self._neighbours[threshold]

    def _loads(self, asked: np.ndarray, bars: np.ndarray, floor: float) -> np.ndarray:
        """For each unit asked, how many of its scores with calibration units reach its bar, which is above `floor`."""
        units, position = np.unique(asked, return_inverse=True)
        loads = np.empty(len(asked), dtype=np.int64)
        for start in range(0, len(units), UNITS_AT_ONCE):
            here = np.flatnonzero((position >= start) & (position < start + UNITS_AT_ONCE))
            some = self.protocol.units[units[start : start + UNITS_AT_ONCE]]
            edges = pairs.scan(some, self.calibration.units, floor=floor)
            loads[here] = pairs.count_reaching(edges.left, edges.scores, position[here] - start, bars[here])
        return loads

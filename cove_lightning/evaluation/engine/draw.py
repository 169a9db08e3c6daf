"""One draw: its calibration scores, and the counts of trials against it."""

from functools import cached_property

import numpy as np

from cove_lightning.core import pairs
from cove_lightning.core.calibration import CalibrationSet, kth_highest, reaching
from cove_lightning.core.rules import Rule
from cove_lightning.evaluation.cells import Cell
from cove_lightning.evaluation.engine import bootstrap
from cove_lightning.evaluation.engine.graph import TailGraph
from cove_lightning.evaluation.engine.impostors import Ladder
from cove_lightning.evaluation.engine.trials import NOTHING, Accepted, Trials

UNITS_AT_ONCE = 1024


class Draw:
    """An `Experiment`. It answers from the graph where that reaches deep enough, and from products where it does not.

    Attributes:
        units: The calibration units.
        tried: For each identity, whether this draw's trials use it.
        highest: The highest calibration pairs, in ascending order.
    """

    def __init__(self, cell: Cell, index: int, graph: TailGraph | None, ladder: Ladder | None, deepest: int) -> None:
        """No order past `deepest` will be asked for."""
        self.cell, self.index, self._ladder = cell, index, ladder
        self.units, self.shape = cell.draws[index], cell.shapes[index]
        self.tried = cell.tried_in(index)

        highest = np.empty(0)
        self._neighbours: dict[float, tuple[np.ndarray, np.ndarray]] = {}
        self._degrees: dict[float, np.ndarray] = {}
        if graph is not None:
            self._neighbours[graph.floor] = owners, scores = graph.neighbours(self.units)
            if graph.square:
                calibrates = np.zeros(len(cell.population), dtype=bool)
                calibrates[self.units] = True
                highest = np.sort(scores[calibrates.take(owners)])[::2]  # each pair stands twice
        if len(highest) < min(deepest, self.shape.pairs()):
            highest = self.calibration.highest(deepest)
        self.highest = highest.astype(np.float64)

    @cached_property
    def calibration(self) -> CalibrationSet:
        """The draw's units, for computing directly."""
        return CalibrationSet(self.cell.units[self.units])

    def kth(self, order: int) -> float:
        return kth_highest(self.highest, order)

    def kth_matched(self, order: int) -> float:
        return self.calibration.kth_matched(order) if order > 0 else np.inf

    def bootstrap(self, far: float) -> float:
        counts = bootstrap.resampled_counts(self.shape, self.cell.settings.seed, self.index)
        return bootstrap.threshold(self.calibration.units, far, counts)

    def oracle(self, far: float) -> float:
        assert self._ladder is not None
        return self._ladder.oracle(far)

    def accepted(self, rule: Rule, trials: Trials, threshold: float) -> Accepted:
        """What a rule with this threshold accepts, among the trials whose identities this draw tries."""
        end = trials.count_above(threshold)
        rejected = rule.rejected(self, _GraphCounts(self, trials)) if end else None
        return Accepted(end, NOTHING if rejected is None else rejected)

    def neighbours_above(self, floor: float) -> tuple[np.ndarray, np.ndarray] | None:
        """The scores with calibration units above a floor, and their other units. None if the graph lacks some."""
        if floor not in self._neighbours:
            lower = [each for each in self._neighbours if each < floor]
            if not lower:
                return None
            owners, scores = self._neighbours[max(lower)]
            high = np.flatnonzero(scores > floor)
            self._neighbours[floor] = owners.take(high), scores.take(high)
        return self._neighbours[floor]

    def degrees(self, floor: float) -> np.ndarray | None:
        """How many of those each unit has."""
        if floor not in self._degrees and (neighbours := self.neighbours_above(floor)):
            self._degrees[floor] = np.bincount(neighbours[0], minlength=len(self.cell.population))
        return self._degrees.get(floor)


class _GraphCounts:
    """`Counts` of sorted trials in a draw."""

    def __init__(self, draw: Draw, trials: Trials) -> None:
        self._draw, self._trials = draw, trials

    def between(self, floor: float, ceiling: float) -> np.ndarray:
        start, end = self._trials.count_above(ceiling), self._trials.count_above(floor)
        return start + np.flatnonzero(self._trials.open_between(start, end, self._draw.tried))

    def pairs_reaching(self, trials: np.ndarray) -> np.ndarray:
        return reaching(self._draw.highest, self._trials.scores[trials])

    def most_load(self, floor: float) -> int:
        degrees = self._draw.degrees(floor)
        return self._draw.shape.most_load if degrees is None else 2 * int(degrees.max())

    def load_bounds(self, trials: np.ndarray, floor: float) -> np.ndarray | int:
        degrees = self._draw.degrees(floor)
        if degrees is None:
            return self._draw.shape.most_load
        return degrees.take(self._trials.probes[trials]) + degrees.take(self._trials.references[trials])

    def hub_loads(self, trials: np.ndarray, floor: float) -> np.ndarray:
        return self._loads(trials, self._trials.scores[trials], floor)

    def loads_above(self, trials: np.ndarray, floor: float) -> np.ndarray:
        if self._draw.degrees(floor) is not None:
            return np.asarray(self.load_bounds(trials, floor))
        return self._loads(trials, np.full(len(trials), np.nextafter(floor, np.inf)), floor)

    def lightest_loads(self, trials: np.ndarray) -> np.ndarray:
        units, lightest = self._draw.cell.units, self._draw.calibration.lightest_load
        parts = np.array_split(trials, -(-len(trials) // UNITS_AT_ONCE))
        return np.concatenate(
            [lightest(units[self._trials.probes[some]], units[self._trials.references[some]]) for some in parts]
        )

    def _loads(self, trials: np.ndarray, bars: np.ndarray, floor: float) -> np.ndarray:
        asked = np.concatenate([self._trials.probes[trials], self._trials.references[trials]])
        return self._reaching(asked, np.tile(bars, 2), floor).reshape(2, -1).sum(axis=0)

    def _reaching(self, asked: np.ndarray, bars: np.ndarray, floor: float) -> np.ndarray:
        """For each unit asked, how many of its scores with calibration units reach its bar, which is above `floor`."""
        draw = self._draw
        if neighbours := draw.neighbours_above(floor):
            owners, scores = neighbours
            wanted = np.zeros(len(draw.cell.population), dtype=bool)
            wanted[asked] = True
            useful = np.flatnonzero(wanted.take(owners) & (scores >= bars.min()))
            return pairs.count_reaching(owners.take(useful), scores.take(useful), asked, bars)
        units, position = np.unique(asked, return_inverse=True)
        loads = np.empty(len(asked), dtype=np.int64)
        for start in range(0, len(units), UNITS_AT_ONCE):
            here = np.flatnonzero((position >= start) & (position < start + UNITS_AT_ONCE))
            some = draw.cell.units[units[start : start + UNITS_AT_ONCE]]
            edges = pairs.scan(some, draw.calibration.units, floor=floor)
            loads[here] = pairs.count_reaching(edges.left, edges.scores, position[here] - start, bars[here])
        return loads

"""One draw: its calibration scores, and the counts of trials against it."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from cove_lightning.core.rules import Rule
from cove_lightning.core.scoring import pairs
from cove_lightning.core.scoring.calibration_set import CalibrationSet, count_at_least, kth_highest
from cove_lightning.evaluation.calibration_cells import Cell
from cove_lightning.evaluation.engine import bootstrap
from cove_lightning.evaluation.engine.graph import TailGraph
from cove_lightning.evaluation.engine.ladder import Ladder
from cove_lightning.evaluation.engine.scored_trials import NOTHING, Accepted, ScoredTrials

UNITS_AT_ONCE = 1024
PAIRS_AT_ONCE = 1 << 24


class Draw:
    """One draw as an `Experiment`. It reads scores from the graph, and computes those that the graph lacks.

    Attributes:
        units: The calibration units.
        tried: A mask of the identities that this draw's trials use.
        highest: The highest scores of calibration pairs, in ascending order.
    """

    def __init__(
        self, cell: Cell, index: int, graph: TailGraph | None, ladder: Ladder | None, deepest: int, guess: float
    ) -> None:
        """Find the `deepest` highest calibration pairs, which probably all score above `guess`."""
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
                highest = np.sort(scores[calibrates.take(owners)])[::2]  # each pair appears twice
        if len(highest) < min(deepest, self.shape.pairs()):
            highest = self.calibration.highest(deepest, guess)
        self.highest = highest.astype(np.float64)

    @cached_property
    def calibration(self) -> CalibrationSet:
        """The draw's calibration set, for what the graph cannot answer."""
        return CalibrationSet(self.cell.units[self.units])

    def kth(self, order: int) -> float:
        return kth_highest(self.highest, order)

    def kth_disjoint(self, order: int) -> float:
        return self.calibration.kth_disjoint(order) if order > 0 else np.inf

    def bootstrap(self, far: float) -> float:
        counts = bootstrap.resampled_counts(self.shape, self.cell.settings.seed, self.index)
        return bootstrap.threshold(self.calibration.units, far, counts)

    def oracle(self, far: float) -> float:
        assert self._ladder is not None
        return self._ladder.oracle(far)

    def accepted(self, rule: Rule, trials: ScoredTrials, threshold: float) -> Accepted:
        """Return the trials that a rule with this threshold accepts. It is right only for identities in `tried`."""
        end = trials.count_above(threshold)
        rejected = rule.find_rejected(self, _GraphCounts(self, trials)) if end else None
        return Accepted(end, NOTHING if rejected is None else rejected)

    def neighbours_above(self, floor: float) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the other unit and score of each calibration unit's edges above `floor`, if the graph has all."""
        if floor not in self._neighbours:
            lower = [each for each in self._neighbours if each < floor]
            if not lower:
                return None
            owners, scores = self._neighbours[max(lower)]
            high = np.flatnonzero(scores > floor)
            self._neighbours[floor] = owners.take(high), scores.take(high)
        return self._neighbours[floor]

    def degrees(self, floor: float) -> np.ndarray | None:
        """Count each unit's scores above `floor` with calibration units, if the graph has them all."""
        if floor not in self._degrees and (neighbours := self.neighbours_above(floor)):
            self._degrees[floor] = np.bincount(neighbours[0], minlength=len(self.cell.population))
        return self._degrees.get(floor)


class _GraphCounts:
    """Implements `TrialCounts` for sorted trials in one draw, under one rule and so with one floor."""

    def __init__(self, draw: Draw, trials: ScoredTrials) -> None:
        self._draw, self._trials = draw, trials

    def between(self, floor: float, ceiling: float) -> np.ndarray:
        start, end = self._trials.count_above(ceiling), self._trials.count_above(floor)
        return start + np.flatnonzero(self._trials.are_tried(start, end, self._draw.tried))

    def count_pairs_at_least(self, trials: np.ndarray) -> np.ndarray:
        return count_at_least(self._draw.highest, self._trials.scores[trials])

    def max_hub_load(self, floor: float) -> int:
        degrees = self._draw.degrees(floor)
        return self._draw.shape.max_hub_load if degrees is None else 2 * int(degrees.max())

    def load_bounds(self, trials: np.ndarray, floor: float, room: np.ndarray) -> np.ndarray:
        if self._draw.degrees(floor) is None:
            ends = self._ends(trials)
            # Bounding a trial costs about one row of scores, and so does counting a unit. Take whichever are fewer.
            if len(trials) < np.count_nonzero(self._mask_of(ends)):
                scores = self._trials.scores[trials]
                return self._draw.calibration.load_bounds(self._draw.cell.units, ends, scores, room)
        return self.loads_above(trials, floor)

    def loads_above(self, trials: np.ndarray, floor: float) -> np.ndarray:
        ends = self._ends(trials)
        if (degrees := self._draw.degrees(floor)) is None:
            degrees = np.zeros(len(self._draw.cell.population), dtype=np.int64)
            units = np.flatnonzero(self._mask_of(ends))
            degrees[units] = self._draw.calibration.degrees(self._draw.cell.units[units], floor)
        return degrees.take(ends[0]) + degrees.take(ends[1])

    def hub_loads(self, trials: np.ndarray, floor: float) -> np.ndarray:
        asked = self._ends(trials).ravel()
        cutoffs = np.tile(self._trials.scores.take(trials), 2)
        wanted = self._mask_of(asked)
        loads = np.zeros(len(asked), dtype=np.int64)
        from_graph = self._draw.neighbours_above(floor)
        for owners, scores in [from_graph] if from_graph else self._scan_neighbours(wanted, floor):
            useful = np.flatnonzero(wanted.take(owners) & (scores >= cutoffs.min()))
            loads += pairs.count_by_owner(owners.take(useful), scores.take(useful), asked, cutoffs)
        return loads.reshape(2, -1).sum(axis=0)

    def lightest_loads(self, trials: np.ndarray) -> np.ndarray:
        units, lightest = self._draw.cell.units, self._draw.calibration.lightest_load
        chunks = np.array_split(self._ends(trials), -(-len(trials) // UNITS_AT_ONCE), axis=1)
        return np.concatenate([lightest(units[probes], units[references]) for probes, references in chunks])

    def _ends(self, trials: np.ndarray) -> np.ndarray:
        return np.stack([self._trials.probes.take(trials), self._trials.references.take(trials)])

    def _mask_of(self, units: np.ndarray) -> np.ndarray:
        marks = np.zeros(len(self._draw.cell.population), dtype=bool)
        marks[units] = True
        return marks

    def _scan_neighbours(self, wanted: np.ndarray, floor: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield in chunks the unit and score of each edge above `floor` from a `wanted` unit to a calibration one."""
        units, draw = np.flatnonzero(wanted), self._draw
        step = max(UNITS_AT_ONCE, PAIRS_AT_ONCE // max(draw.shape.size, 1))
        for start in range(0, len(units), step):
            chunk = units[start : start + step]
            edges = pairs.scan(draw.cell.units[chunk], draw.calibration.units, floor=floor)
            yield chunk.take(edges.left), edges.scores

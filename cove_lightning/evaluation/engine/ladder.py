"""The impostor trials of an evaluation, which are too many to keep, as nested samples of them."""

from math import isqrt

import numpy as np

from cove_lightning.core.scoring import pairs
from cove_lightning.core.scoring.calibration_set import kth_highest
from cove_lightning.core.scoring.pairs import Edges
from cove_lightning.evaluation.calibration_cells import MOST_EXACT_UNITS, MOST_UNITS, Cell
from cove_lightning.evaluation.engine import scored_trials
from cove_lightning.evaluation.engine.scored_trials import ImpostorTrials
from cove_lightning.evaluation.measurements import ROUNDING

RUNG_EDGES = 1 << 20
LEAST_RUNG_EDGES = 1 << 15
# Where loads are sampled, the rungs keep this share of their edges, and the largest has this many units for each one
# in a draw. It then holds about a hundred false accepts at the strictest FAR in reach.
SHORT_SHARE, SHORT_UNITS_PER_DRAWN = 1 / 8, 10


class Ladder:
    """A *rung* is a subset of the samples, with about `RUNG_EDGES` of its highest impostor pairs.

    Rungs are nested. Rung 0 has the top scores of the most samples, and the last has every score of a few. A threshold
    is measured on the largest rung whose scores reach down to it. Each rung is scanned when it is first needed.
    """

    def __init__(self, cell: Cell, identities: np.ndarray, *, full: bool = False) -> None:
        """A cell that samples its loads gets fewer units and edges, unless the `full` ladder is asked for."""
        self._cell, self._identities = cell, identities
        most_units, share = MOST_UNITS, cell.share
        if cell.samples_loads and not full:
            most_units = min(max(MOST_EXACT_UNITS, SHORT_UNITS_PER_DRAWN * cell.shape.size), MOST_UNITS)
            share *= SHORT_SHARE
        self._units = cell.population.sample_evenly(identities, scored_trials.MOST_SAMPLES_EACH, most_units)
        self._sizes = [len(self._units)]
        self._edges = min(RUNG_EDGES, max(int(RUNG_EDGES * share), LEAST_RUNG_EDGES))
        complete = isqrt(2 * self._edges)
        while self._sizes[-1] > complete:
            self._sizes.append(max(self._sizes[-1] // 2, complete))
        shapes = [cell.population.shape_of(self._units[:size]) for size in self._sizes]
        self._depths = [self._edges / max(shape.pairs(), 1) for shape in shapes]
        self._trials: dict[int, ImpostorTrials] = {}
        self._oracles: dict[float, float] = {}
        self._pilot = self._scan(len(self._sizes) - 1, -np.inf)
        ascending = np.sort(self._pilot.scores)
        orders = [max(1, round(self._depths[rung] * len(ascending))) for rung in range(len(self._sizes) - 1)]
        self.floors = [*(kth_highest(ascending, order) for order in orders), -np.inf]

    def units(self, rung: int) -> np.ndarray:
        """Return the units of a rung."""
        return self._units[: self._sizes[rung]]

    def first_rung(self, far: float) -> int:
        """Return the largest rung worth scanning for a FAR: its kept pairs amount to at least twice the FAR."""
        last = len(self._sizes) - 1
        return next((rung for rung in range(last) if self._depths[rung] >= 2 * far), last)

    def trials(self, rung: int) -> ImpostorTrials:
        """Return the trials of a rung."""
        if rung not in self._trials:
            self._keep(rung, self._pilot if rung == len(self._sizes) - 1 else self._scan(rung, self.floors[rung]))
        return self._trials[rung]

    def rung_for_threshold(self, far: float, threshold: float) -> ImpostorTrials:
        """Return the trials of the largest rung for `far` whose scores reach down to `threshold`."""
        rungs = (rung for rung in range(self.first_rung(far), len(self._sizes)) if self.floors[rung] <= threshold)
        return next(each for each in map(self.trials, rungs) if each.floor <= threshold)

    def rung_for_level(self, far: float, level: float) -> ImpostorTrials:
        """Return the trials of the largest rung for `far` that amount to more than `level`, or else the last's."""
        for rung in range(self.first_rung(far), len(self._sizes)):
            impostors = self.trials(rung)
            if impostors.cumulative_far[-1] > level * ROUNDING:
                break
        return impostors

    def oracle(self, far: float) -> float:
        """Return the lowest threshold whose FAR over all the identities is within COVE's level."""
        if far not in self._oracles:
            self._oracles[far] = self._threshold(far, self._level(far))
        return self._oracles[far]

    def oracle_range(self, far: float) -> list[float]:
        """Return the oracle's thresholds for its level less two sampling errors, for the level, and plus two."""
        level = self._level(far)
        impostors = self.rung_for_level(far, level)
        error = impostors.sampling_error(impostors.influences(self.oracle(far)))
        return [self._threshold(far, max(level + errors * error, 0)) for errors in (-2, 0, 2)]

    def oracle_is_sampled(self, far: float) -> bool:
        """Return whether the oracle's threshold rests on a sample of the trials."""
        return self.rung_for_level(far, self._level(far)).sampled

    def reuse_scan(self, rung: int, units: np.ndarray, edges: Edges) -> None:
        """Take a rung's trials from a scan over `units`, a superset of its own, if that scan went deep enough."""
        if edges.floor <= self.floors[rung] and rung not in self._trials:
            position = np.full(len(self._cell.population), -1, dtype=np.int32)
            position[self.units(rung)] = np.arange(self._sizes[rung])
            moved = edges.above(self.floors[rung]).renumber(position[units])
            self._keep(rung, moved.select((moved.left >= 0) & (moved.right >= 0)).keep_top(4 * self._edges))

    def _level(self, far: float) -> float:
        return self._cell.level(self._cell.settings.cove(far))

    def _threshold(self, far: float, level: float) -> float:
        impostors = self.rung_for_level(far, level)
        within = int(np.searchsorted(impostors.cumulative_far, level * ROUNDING, side="right")) - 1
        return float(impostors.scores[within]) if within < len(impostors) else -np.inf

    def _scan(self, rung: int, floor: float) -> Edges:
        units = self.units(rung)
        identity = self._cell.population.identity[units]
        return pairs.scan(self._cell.units[units], floor=floor, budget=4 * self._edges, identities=(identity, identity))

    def _keep(self, rung: int, edges: Edges) -> None:
        self._trials[rung] = ImpostorTrials(self._cell.population, self.units(rung), self._identities, edges)

"""The impostor trials of an evaluation, as a ladder whose rungs are nested sets of samples.

Each rung keeps about the same number of its highest pairs. The largest sees the far tail of all the samples, and the
smallest sees every score of a few. A threshold is measured on the largest rung that reaches down to it.
"""

from collections.abc import Sequence
from functools import cached_property
from math import comb, isqrt

import numpy as np

from cove_lightning.core import pairs
from cove_lightning.core.calibration import kth_highest
from cove_lightning.core.pairs import Edges
from cove_lightning.core.population import Population
from cove_lightning.evaluation.engine import trials as sampling
from cove_lightning.evaluation.engine.trials import Accepted, Trials
from cove_lightning.evaluation.measurements import ROUNDING
from cove_lightning.evaluation.protocol import Protocol

RUNG_EDGES = 1 << 20


class ImpostorTrials(Trials):
    """One rung. Weights make its trials uniform over pairs of identities."""

    def __init__(self, population: Population, units: np.ndarray, eligible: np.ndarray, edges: Edges) -> None:
        super().__init__(population, units, eligible, edges)
        self.kept_by_identity = kept = np.bincount(population.identity[units], minlength=len(population.names))
        self.weights = 1 / (kept[self.probe_identity] * kept[self.reference_identity])

    def identity_pairs(self, weights: np.ndarray) -> float:
        """The total weight of the pairs of members, from a weight for every identity. A mask counts the pairs."""
        members = weights[self.members].astype(np.float64)
        return float(members.sum() ** 2 - (members**2).sum()) / 2

    @cached_property
    def cumulative_far(self) -> np.ndarray:
        """Entry i is the rung's FAR when its first i trials are accepted."""
        return np.r_[0, np.cumsum(self.weights)] / self.identity_pairs(self.kept_by_identity > 0)

    def rates(self, tried: np.ndarray, accepted: Sequence[Accepted]) -> list[float]:
        """A draw's FAR under each of several rules. It is NaN if the draw leaves the rung no pair to try."""
        identity_pairs = self.identity_pairs(tried)
        if not identity_pairs:
            return [np.nan] * len(accepted)
        end = max(each.end for each in accepted)
        weights = self.weights[:end] * self.open_between(0, end, tried)
        return [
            float((weights[: each.end] * each.mask() if len(each.rejected) else weights[: each.end]).sum())
            / identity_pairs
            for each in accepted
        ]

    def member_rates(self, threshold: float) -> np.ndarray:
        """Each member's FAR against the others at a threshold."""
        end = self.count_above(threshold)
        sides = (self.probe_identity[:end], self.reference_identity[:end])
        totals = sum(np.bincount(side, self.weights[:end], len(self.kept_by_identity)) for side in sides)
        return np.asarray(totals)[self.members] / (len(self.members) - 1)


class Ladder:
    """The rungs over some identities, of which 0 is the largest. Each is scanned when it is first needed."""

    def __init__(self, protocol: Protocol, identities: np.ndarray) -> None:
        self._protocol, self._identities = protocol, identities
        self._units = protocol.population.spread_over(identities, sampling.MOST_SAMPLES_EACH, sampling.MOST_UNITS)
        self._sizes = [len(self._units)]
        complete = isqrt(2 * RUNG_EDGES)
        while self._sizes[-1] > complete:
            self._sizes.append(max(self._sizes[-1] // 2, complete))
        self._trials: dict[int, ImpostorTrials] = {}
        self._oracles: dict[float, float] = {}
        self._pilot = self._scan(len(self._sizes) - 1, -np.inf)
        ascending = np.sort(self._pilot.scores)
        orders = [max(1, round(self._depth(rung) * len(ascending))) for rung in range(len(self._sizes) - 1)]
        self.floors = [*(kth_highest(ascending, order) for order in orders), -np.inf]

    def units(self, rung: int) -> np.ndarray:
        """The units of a rung."""
        return self._units[: self._sizes[rung]]

    def first_rung(self, far: float) -> int:
        """The largest rung worth scanning for a FAR: its tail holds the FAR twice over."""
        last = len(self._sizes) - 1
        return next((rung for rung in range(last) if self._depth(rung) >= 2 * far), last)

    def trials(self, rung: int) -> ImpostorTrials:
        """The trials of a rung."""
        if rung not in self._trials:
            self._keep(rung, self._pilot if rung == len(self._sizes) - 1 else self._scan(rung, self.floors[rung]))
        return self._trials[rung]

    def reaching(self, far: float, threshold: float) -> ImpostorTrials:
        """The rung on which a FAR's rules measure this threshold."""
        rungs = (rung for rung in range(self.first_rung(far), len(self._sizes)) if self.floors[rung] <= threshold)
        return next(each for each in map(self.trials, rungs) if each.floor <= threshold)

    def holding(self, far: float, level: float) -> ImpostorTrials:
        """The first of a FAR's rungs whose trials amount to more than `level`, or else the complete one."""
        for rung in range(self.first_rung(far), len(self._sizes)):
            impostors = self.trials(rung)
            if impostors.cumulative_far[-1] > level * ROUNDING:
                break
        return impostors

    def oracle(self, far: float) -> float:
        """The lowest threshold whose FAR over all the identities is within COVE's level."""
        if far not in self._oracles:
            impostors = self.holding(far, self._level(far))
            within = int(np.searchsorted(impostors.cumulative_far, self._level(far) * ROUNDING, side="right")) - 1
            self._oracles[far] = float(impostors.scores[within]) if within < len(impostors) else -np.inf
        return self._oracles[far]

    def oracle_is_sampled(self, far: float) -> bool:
        """Whether the oracle saw only a part of the trials."""
        return self.holding(far, self._level(far)).sampled

    def adopt(self, rung: int, units: np.ndarray, edges: Edges) -> None:
        """Take a rung from a scan over `units`, a superset of its own, if that scan went deep enough."""
        if edges.floor <= self.floors[rung] and rung not in self._trials:
            position = np.full(len(self._protocol.population), -1, dtype=np.int32)
            position[self.units(rung)] = np.arange(self._sizes[rung])
            position, edges = position[units], edges.above(self.floors[rung])
            moved = Edges(position[edges.left], position[edges.right], edges.scores, edges.floor)
            self._keep(rung, moved.where((moved.left >= 0) & (moved.right >= 0)).at_most(4 * RUNG_EDGES))

    def _level(self, far: float) -> float:
        return self._protocol.settings.cove(far).level(self._protocol.shape)

    def _depth(self, rung: int) -> float:
        return RUNG_EDGES / comb(self._sizes[rung], 2)

    def _scan(self, rung: int, floor: float) -> Edges:
        units = self.units(rung)
        identity = self._protocol.population.identity[units]
        return pairs.scan(
            self._protocol.units[units], floor=floor, budget=4 * RUNG_EDGES, identities=(identity, identity)
        )

    def _keep(self, rung: int, edges: Edges) -> None:
        self._trials[rung] = ImpostorTrials(self._protocol.population, self.units(rung), self._identities, edges)

"""The impostor trials of an evaluation, as a ladder of nested pools.

Each pool keeps about the same number of its highest pairs. The largest pool sees the far tail of all the samples, and
the smallest sees every score of a few. A threshold is measured on the largest pool that reaches down to it.
"""

from collections.abc import Sequence
from functools import cached_property
from math import comb, isqrt

import numpy as np

from cove_lightning.core import pairs
from cove_lightning.core.pairs import Edges
from cove_lightning.core.ranks import kth_highest
from cove_lightning.core.samples import Samples
from cove_lightning.evaluation import trials
from cove_lightning.evaluation.protocol import Protocol
from cove_lightning.evaluation.trials import Accepted, Trials

POOL_EDGES = 1 << 20
# Sums of weights are rounded, so a rate that equals a bound can come out a hair over it.
ROUNDING = 1 + 1e-9


class ImpostorTrials(Trials):
    """One pool. Weights make its trials uniform over pairs of identities."""

    def __init__(self, samples: Samples, units: np.ndarray, eligible: np.ndarray, edges: Edges) -> None:
        super().__init__(samples, units, eligible, edges)
        self.kept_by_identity = kept = np.bincount(samples.identity[units], minlength=len(samples.names))
        self.weights = 1 / (kept[self.probe_identity] * kept[self.reference_identity])
        self.identity_pairs = comb(len(self.members), 2)

    @cached_property
    def cumulative_far(self) -> np.ndarray:
        """Entry i is the pool's FAR when its first i trials are accepted."""
        return np.r_[0, np.cumsum(self.weights)] / self.identity_pairs

    def rates(self, tried: np.ndarray, accepted: Sequence[Accepted]) -> list[float]:
        """A draw's FAR under each of several rules. It is NaN if the draw leaves the pool no pair to try."""
        identity_pairs = comb(int(tried[self.members].sum()), 2)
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
        end = self.above(threshold).end
        sides = (self.probe_identity[:end], self.reference_identity[:end])
        totals = sum(np.bincount(side, self.weights[:end], len(self.kept_by_identity)) for side in sides)
        return np.asarray(totals)[self.members] / (len(self.members) - 1)


class Ladder:
    """The pools over some identities, by rung: 0 is the largest. Each is scanned when it is first needed."""

    def __init__(self, protocol: Protocol, identities: np.ndarray) -> None:
        self._protocol, self._identities = protocol, identities
        self._units = protocol.samples.spread_over(identities, trials.MOST_SAMPLES_EACH, trials.MOST_UNITS)
        self._sizes = [len(self._units)]
        complete = isqrt(2 * POOL_EDGES)
        while self._sizes[-1] > complete:
            self._sizes.append(max(self._sizes[-1] // 2, complete))
        self._pools: dict[int, ImpostorTrials] = {}
        self._pilot = self._scan(len(self._sizes) - 1, -np.inf)
        ascending = np.sort(self._pilot.scores)
        orders = [max(1, round(self._depth(rung) * len(ascending))) for rung in range(len(self._sizes) - 1)]
        self.floors = [*(kth_highest(ascending, order) for order in orders), -np.inf]

    def units(self, rung: int) -> np.ndarray:
        """The units of a pool."""
        return self._units[: self._sizes[rung]]

    def first_rung(self, far: float) -> int:
        """The largest pool worth scanning for a FAR: its tail holds the FAR twice over."""
        last = len(self._sizes) - 1
        return next((rung for rung in range(last) if self._depth(rung) >= 2 * far), last)

    def pool(self, rung: int) -> ImpostorTrials:
        """The trials of a pool."""
        if rung not in self._pools:
            self._keep(rung, self._pilot if rung == len(self._sizes) - 1 else self._scan(rung, self.floors[rung]))
        return self._pools[rung]

    def reaching(self, far: float, threshold: float) -> ImpostorTrials:
        """The pool on which a FAR's rules measure this threshold."""
        rungs = (rung for rung in range(self.first_rung(far), len(self._sizes)) if self.floors[rung] <= threshold)
        return next(pool for pool in map(self.pool, rungs) if pool.floor <= threshold)

    def holding(self, far: float, level: float) -> ImpostorTrials:
        """The first of a FAR's pools whose trials amount to more than `level`, or else the complete one."""
        for rung in range(self.first_rung(far), len(self._sizes)):
            pool = self.pool(rung)
            if pool.cumulative_far[-1] > level * ROUNDING:
                break
        return pool

    def oracle(self, far: float, level: float) -> float:
        """The lowest threshold whose FAR over all the identities is within the level."""
        pool = self.holding(far, level)
        within = int(np.searchsorted(pool.cumulative_far, level * ROUNDING, side="right")) - 1
        return float(pool.scores[within]) if within < len(pool) else -np.inf

    def adopt(self, rung: int, units: np.ndarray, edges: Edges) -> None:
        """Take a pool from a scan over `units`, a superset of its own, if that scan went deep enough."""
        if edges.floor <= self.floors[rung] and rung not in self._pools:
            position = np.full(len(self._protocol.samples), -1, dtype=np.int32)
            position[self.units(rung)] = np.arange(self._sizes[rung])
            position, edges = position[units], edges.above(self.floors[rung])
            moved = Edges(position[edges.left], position[edges.right], edges.scores, edges.floor)
            self._keep(rung, moved.where((moved.left >= 0) & (moved.right >= 0)).at_most(4 * POOL_EDGES))

    def _depth(self, rung: int) -> float:
        return POOL_EDGES / comb(self._sizes[rung], 2)

    def _scan(self, rung: int, floor: float) -> Edges:
        units = self.units(rung)
        identity = self._protocol.samples.identity[units]
        return pairs.scan(
            self._protocol.units[units], floor=floor, budget=4 * POOL_EDGES, identities=(identity, identity)
        )

    def _keep(self, rung: int, edges: Edges) -> None:
        self._pools[rung] = ImpostorTrials(self._protocol.samples, self.units(rung), self._identities, edges)

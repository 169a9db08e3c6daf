"""The COVE rank of a trial against one calibration set."""

from math import comb

import numpy as np
import torch

from cove_lightning.core import pairs
from cove_lightning.core.budgets import Guarantee
from cove_lightning.core.scores import Units


class CalibrationSet:
    """One unit from each of m identities. Methods take a bounded number of trials, as probes and references."""

    def __init__(self, units: Units) -> None:
        self.units = units.widened()
        self.size = len(units)
        self.pair_count = comb(self.size, 2)
        self._highest = np.empty(0, dtype=np.float32)

    def highest(self, count: int) -> np.ndarray:
        """At least the `count` highest pair scores, or all there are, in ascending order."""
        highest = self._highest
        if len(highest) < min(count, self.pair_count):
            highest = self._highest = pairs.highest_scores(self.units, count)
        return highest

    def kth(self, order: int) -> float:
        """The `order`-th highest pair score."""
        return kth_highest(self.highest(order), order)

    def hub_load(self, probes: Units, references: Units, scores: np.ndarray) -> np.ndarray:
        """How many scores of the probe or the reference against calibration units reach the trial's own."""
        bars = torch.as_tensor(scores, device=self.units.vectors.device)
        loads = [(side.against(self.units) >= bars[:, None]).sum(dim=1) for side in (probes, references)]
        return (loads[0] + loads[1]).cpu().numpy()

    def rank(self, probes: Units, references: Units, deepest: int | None = None) -> np.ndarray:
        """Ranks. If `deepest` is given, a rank above it is only known to be above it."""
        scores = probes.paired(references).cpu().numpy()
        highest = self.highest(self.pair_count if deepest is None else deepest)
        return 1 + len(highest) - np.searchsorted(highest, scores) + self.hub_load(probes, references, scores)

    def accepts(self, probes: Units, references: Units, guarantee: Guarantee) -> np.ndarray:
        """Decisions. Hub loads are computed only where they can matter."""
        budget, worst = guarantee.budget(self.size), guarantee.worst_rank(self.size)
        scores = probes.paired(references).cpu().numpy()
        possible = scores > self.kth(worst)
        accepted = scores > self.kth(budget - 2 * self.size)
        undecided = np.flatnonzero(possible & ~accepted)
        if len(undecided):
            ranks = self.rank(probes[undecided], references[undecided], worst)
            near = np.flatnonzero((ranks > budget) & (ranks <= worst))
            if len(near):
                ranks[near] -= self._lightest_load(probes[undecided[near]], references[undecided[near]])
            accepted[undecided] = ranks <= budget
        return accepted

    def _lightest_load(self, probes: Units, references: Units) -> np.ndarray:
        """The fewest pairs reaching a trial's score that any one calibration unit takes part in."""
        scores = probes.paired(references).cpu().numpy()
        lightest = np.full(len(scores), self.size + 1)
        for start in range(0, self.size, pairs.BLOCK):
            band = self.units[start : start + pairs.BLOCK]
            among = band.against(self.units).cpu().numpy()
            np.fill_diagonal(among[:, start:], -np.inf)
            among.sort(axis=1)
            loads = np.stack([self.size - np.searchsorted(row, scores) for row in among])
            for side in (probes, references):
                loads += band.against(side).cpu().numpy() >= scores
            lightest = np.minimum(lightest, loads.min(axis=0))
        return lightest


def kth_highest(ascending: np.ndarray, order: int) -> float:
    """The `order`-th highest score. Nothing is above order zero, and everything is above an order past the end."""
    if order < 1:
        return np.inf
    return float(ascending[-order]) if order <= len(ascending) else -np.inf

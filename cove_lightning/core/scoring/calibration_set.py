"""One calibration set, and the counts of trials against it, computed directly from dot products."""

import threading
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from cove_lightning.core.rules import Cove
from cove_lightning.core.scoring import blocks, pairs
from cove_lightning.core.scoring.blocks import blocks_of
from cove_lightning.core.scoring.scores import Units

# A raw cosine is an integer strictly between -STEPS and STEPS.
STEPS = 1 << 24
LOADS_AT_ONCE, TRIALS_AT_ONCE = 512, 2048
# Threads that start together would each build a table of the same pairs. A lock on the instance would not pickle.
_BUILDING = threading.Lock()


def pair_table(units: Units) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that counts the pairs of `units` that score at least as high as each given raw score."""
    # With more pairs than there are cosines, a count of each takes less memory than a list of all.
    counted = units.shape.pairs() > 2 * STEPS and units.score.is_cosine
    return _ScoreHistogram(units) if counted else _SortedScores(units)


class _SortedScores:
    def __init__(self, units: Units) -> None:
        self._scores = np.empty(units.shape.pairs(), np.float32 if units.score.is_cosine else np.float64)
        end = 0
        for scores in _all_scores(units):
            self._scores[end : end + len(scores)] = scores
            end += len(scores)
        self._scores.sort()

    def __call__(self, cutoffs: np.ndarray) -> np.ndarray:
        return len(self._scores) - np.searchsorted(self._scores, cutoffs.astype(self._scores.dtype))


class _ScoreHistogram:
    def __init__(self, units: Units) -> None:
        self._at_least = np.zeros(2 * STEPS, dtype=np.int32)  # from the highest score down
        for scores in _all_scores(units):
            np.add.at(self._at_least, STEPS - scores.astype(np.intp), np.int32(1))
        np.cumsum(self._at_least, out=self._at_least, dtype=np.int32)

    def __call__(self, cutoffs: np.ndarray) -> np.ndarray:
        return self._at_least[STEPS - cutoffs.astype(np.intp)].astype(np.int64)


def _all_scores(units: Units) -> Iterator[np.ndarray]:
    for block in blocks_of(units):
        scores = block.scores().cpu().numpy()
        yield scores[scores > -np.inf] if block.diagonal else scores.ravel()


class CalibrationSet:
    """One unit from each of m identities, probes first. Callers pass its methods one batch of trials at a time."""

    def __init__(self, units: Units) -> None:
        self.units = units.to_float()
        self.shape = units.shape
        probes = self.shape.probes
        # What a trial's probe, and then its reference, is scored against.
        self._opposite = (self.units,) * 2 if probes is None else (self.units[probes:], self.units[:probes])
        self._highest = np.empty(0, dtype=np.float32)
        self._table: Callable[[np.ndarray], np.ndarray] | None = None

    def highest(self, count: int, guess: float = -np.inf) -> np.ndarray:
        """Return at least the `count` highest pair scores, ascending. A `guess` just under them saves time."""
        wanted = min(count, self.shape.pairs())
        if len(self._highest) < wanted:
            with _BUILDING:
                if len(self._highest) < wanted:
                    self._highest = pairs.highest_scores(self.units, count, guess)
        return self._highest

    def count_pairs_at_least(self, scores: np.ndarray) -> np.ndarray:
        """Count the calibration pairs that score at least as high as each raw score."""
        if self._table is None:
            with _BUILDING:
                self._table = self._table or pair_table(self.units)
        return self._table(scores)

    def kth(self, order: int) -> float:
        """Return the `order`-th highest pair score."""
        return kth_highest(self.highest(order), order)

    def kth_disjoint(self, order: int) -> float:
        """Return the `order`-th highest score of pairs that share no unit. They are random if the units' order is."""
        count = self.shape.disjoint_pairs
        second = count if self.shape.probes is None else self.shape.probes
        return kth_highest(
            np.sort(self.units[:count].score_pairs(self.units[second : second + count]).cpu().numpy()), order
        )

    def hub_load(self, probes: Units, references: Units, scores: np.ndarray) -> np.ndarray:
        """Count the scores between each trial's two units and calibration units that are at least its own score."""
        cutoffs = torch.as_tensor(scores[:, None], device=self.units.vectors.device)
        return self.count(probes, references, lambda block: block >= cutoffs)

    def load_bounds(self, everyone: Units, ends: np.ndarray, scores: np.ndarray, room: np.ndarray) -> np.ndarray:
        """Return an upper bound on each trial's hub load, tightened only until it is within the trial's `room`.

        Args:
            ends: Of shape `(2, trials)`, the positions of the probes and of the references in `everyone`.
        """
        bounds, memory = np.full(len(scores), self.shape.max_hub_load), blocks.Scratch()
        for own, opposite in zip(ends, self._opposite, strict=True):
            for start in range(0, len(opposite), LOADS_AT_ONCE):
                part = opposite[start : start + LOADS_AT_ONCE]
                doubtful = np.flatnonzero(bounds > room)
                for chunk in np.array_split(doubtful, len(doubtful) // TRIALS_AT_ONCE + 1):
                    block = memory.scores(everyone[own.take(chunk)], part)
                    bounds[chunk] -= len(part) - blocks.count_above(block, scores.take(chunk), or_equal=True)
        return bounds

    def degrees(self, units: Units, floor: float) -> np.ndarray:
        """Count each unit's scores above `floor` with the calibration units that it pairs with."""
        counts = np.zeros(len(units), dtype=np.int64)
        for block in blocks.blocks_of(units, self.units):
            counts[block.rows] += blocks.count_above(block.scores(), np.array([floor]))
        return counts

    def count(self, probes: Units, references: Units, counts: Callable[[Tensor], Tensor]) -> np.ndarray:
        """Count the scores between each trial's two units and calibration units that pass the test `counts`."""
        first, second = self._opposite
        if first is second:  # one product of twice the rows is the faster
            counted = counts(probes.joined(references).score_matrix(first).unflatten(0, (2, -1))).sum(dim=(0, 2))
        else:
            counted = counts(probes.score_matrix(first)).sum(dim=1) + counts(references.score_matrix(second)).sum(dim=1)
        return counted.cpu().numpy()

    def rank(self, probes: Units, references: Units) -> np.ndarray:
        """Return each trial's rank among all the pairs that it makes with the calibration set."""
        scores = probes.score_pairs(references).cpu().numpy()
        return 1 + self.count_pairs_at_least(scores) + self.hub_load(probes, references, scores)

    def accepts(self, probes: Units, references: Units, rule: Cove) -> np.ndarray:
        """Return whether the rule accepts each trial."""
        counts = DirectCounts(self, probes, references)
        accepted = counts.scores > rule.threshold(self)
        if accepted.any():
            accepted[rule.find_rejected(self, counts)] = False
        return accepted

    def lightest_load(self, probes: Units, references: Units) -> np.ndarray:
        """Return, for each trial, the fewest pairs at or above its score that any calibration unit is in."""
        scores, size = probes.score_pairs(references).cpu().numpy(), self.shape.size
        lightest = np.full(len(scores), size + 1)
        for start in range(0, size, blocks.BLOCK):
            band = self.units[start : start + blocks.BLOCK]
            among = band.score_matrix(self.units).cpu().numpy()
            np.fill_diagonal(among[:, start:], -np.inf)
            among.sort(axis=1)
            loads = np.stack([count_at_least(row, scores) for row in among])
            for side in (probes, references):
                loads += band.score_matrix(side).cpu().numpy() >= scores
            lightest = np.minimum(lightest, loads.min(axis=0))
        return lightest


class DirectCounts:
    """Implements `TrialCounts` by computing each count from dot products when it is asked for."""

    def __init__(self, calibration: CalibrationSet, probes: Units, references: Units) -> None:
        self._calibration, self._sides = calibration, (probes, references)
        self.scores = probes.score_pairs(references).cpu().numpy()

    def between(self, floor: float, ceiling: float) -> np.ndarray:
        return np.flatnonzero((self.scores > floor) & (self.scores <= ceiling))

    def count_pairs_at_least(self, trials: np.ndarray) -> np.ndarray:
        # The rule's threshold has already brought in every pair above it.
        return count_at_least(self._calibration.highest(0), self.scores[trials])

    def max_hub_load(self, floor: float) -> int:
        return self._calibration.shape.max_hub_load

    def load_bounds(self, trials: np.ndarray, floor: float, room: np.ndarray) -> int:
        return self.max_hub_load(floor)

    def hub_loads(self, trials: np.ndarray, floor: float) -> np.ndarray:
        return self._calibration.hub_load(*self._units(trials), self.scores[trials])

    def loads_above(self, trials: np.ndarray, floor: float) -> np.ndarray:
        return self._calibration.count(*self._units(trials), lambda block: block > floor)

    def lightest_loads(self, trials: np.ndarray) -> np.ndarray:
        return self._calibration.lightest_load(*self._units(trials))

    def _units(self, trials: np.ndarray) -> tuple[Units, Units]:
        probes, references = self._sides
        return self._sides if len(trials) == len(probes) else (probes[trials], references[trials])


def count_at_least(ascending: np.ndarray, cutoffs: np.ndarray) -> np.ndarray:
    """Count the sorted scores that are at least each cutoff."""
    return len(ascending) - np.searchsorted(ascending, cutoffs)


def kth_highest(ascending: np.ndarray, order: int) -> float:
    """Return the `order`-th highest of sorted scores: inf for an order under 1, and -inf for one past the end."""
    if order < 1:
        return np.inf
    return float(ascending[-order]) if order <= len(ascending) else -np.inf

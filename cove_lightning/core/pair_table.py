"""How many of all the pairs of a calibration set reach a score."""

from collections.abc import Callable

import numpy as np

from cove_lightning.core.blocks import blocks_of
from cove_lightning.core.scores import Units, needs_cohort

# A raw cosine is an integer strictly between these and their negative.
STEPS = 1 << 24


def pair_table(units: Units) -> Callable[[np.ndarray], np.ndarray]:
    """A function from raw scores to those counts."""
    total = units.shape.pairs()
    # With more pairs than there are cosines, a count of each takes less memory than a list of all.
    return _Counted(units) if total > 2 * STEPS and not needs_cohort(units.score.name) else _Listed(units, total)


class _Listed:
    def __init__(self, units: Units, total: int) -> None:
        self._scores, end = np.empty(total, np.float64 if needs_cohort(units.score.name) else np.float32), 0
        for block in blocks_of(units):
            scores = _all_of(block.scores().cpu().numpy(), block.diagonal)
            self._scores[end : (end := end + len(scores))] = scores
        self._scores.sort()

    def __call__(self, bars: np.ndarray) -> np.ndarray:
        return len(self._scores) - np.searchsorted(self._scores, bars.astype(self._scores.dtype))


class _Counted:
    def __init__(self, units: Units) -> None:
        self._reaching = np.zeros(2 * STEPS, dtype=np.int32)  # from the highest score down
        for block in blocks_of(units):
            scores = _all_of(block.scores().cpu().numpy(), block.diagonal)
            np.add.at(self._reaching, STEPS - scores.astype(np.intp), np.int32(1))
        np.cumsum(self._reaching, out=self._reaching, dtype=np.int32)

    def __call__(self, bars: np.ndarray) -> np.ndarray:
        return self._reaching[STEPS - bars.astype(np.intp)].astype(np.int64)


def _all_of(scores: np.ndarray, diagonal: bool) -> np.ndarray:
    return scores[scores > -np.inf] if diagonal else scores.ravel()

"""How many of all the pairs of a calibration set reach a score."""

from collections.abc import Callable, Iterator

import numpy as np

from cove_lightning.core.scoring.blocks import blocks_of
from cove_lightning.core.scoring.scores import Units

# A raw cosine is an integer strictly between these and their negative.
STEPS = 1 << 24


def pair_table(units: Units) -> Callable[[np.ndarray], np.ndarray]:
    """A function from raw scores to how many pairs of these units score at least as high as each."""
    # With more pairs than there are cosines, a count of each takes less memory than a list of all.
    counted = units.shape.pairs() > 2 * STEPS and units.score.is_cosine
    return _Counted(units) if counted else _Sorted(units)


class _Sorted:
    def __init__(self, units: Units) -> None:
        self._scores = np.empty(units.shape.pairs(), np.float32 if units.score.is_cosine else np.float64)
        end = 0
        for scores in _all_scores(units):
            self._scores[end : end + len(scores)] = scores
            end += len(scores)
        self._scores.sort()

    def __call__(self, bars: np.ndarray) -> np.ndarray:
        return len(self._scores) - np.searchsorted(self._scores, bars.astype(self._scores.dtype))


class _Counted:
    def __init__(self, units: Units) -> None:
        self._reaching = np.zeros(2 * STEPS, dtype=np.int32)  # from the highest score down
        for scores in _all_scores(units):
            np.add.at(self._reaching, STEPS - scores.astype(np.intp), np.int32(1))
        np.cumsum(self._reaching, out=self._reaching, dtype=np.int32)

    def __call__(self, bars: np.ndarray) -> np.ndarray:
        return self._reaching[STEPS - bars.astype(np.intp)].astype(np.int64)


def _all_scores(units: Units) -> Iterator[np.ndarray]:
    for block in blocks_of(units):
        scores = block.scores().cpu().numpy()
        yield scores[scores > -np.inf] if block.diagonal else scores.ravel()

"""Deciding a few pairs in NumPy and int8. For so little work, torch's overhead would be most of the time."""

import numpy as np

from cove_lightning.core import exact, screening
from cove_lightning.core.calibration import CalibrationSet, DirectCounts
from cove_lightning.core.rules import Cove
from cove_lightning.core.scores import needs_cohort

MOST_TRIALS = 4


def suits(calibration: CalibrationSet, rule: Cove, count: int) -> bool:
    """Whether `accepts` can decide so many trials."""
    units = calibration.units
    plain = units.vectors.is_cpu and not needs_cohort(units.score.name) and not rule.guarantee.probe_in_calibration
    return plain and 0 < count <= MOST_TRIALS and calibration.shape.size > 0 and screening.is_worthwhile()


def accepts(calibration: CalibrationSet, rule: Cove, pairs: np.ndarray) -> np.ndarray | None:
    """Decisions on `(2, trials, width)` embeddings in float32. None where the general way must decide."""
    vectors = exact.quantised_array(pairs.reshape(-1, pairs.shape[-1]))
    return None if vectors is None else _Counts(calibration, vectors.reshape(pairs.shape)).accepted(rule)


class _Counts(DirectCounts):
    def __init__(self, calibration: CalibrationSet, vectors: np.ndarray) -> None:
        self._calibration, self._vectors = calibration, vectors
        self.scores = (vectors[0] * vectors[1]).sum(axis=1)

    def hub_loads(self, trials: np.ndarray, floor: float) -> np.ndarray:
        bars = self.scores[trials].tolist()
        return np.array(
            [np.count_nonzero(self._near(trial, bar) >= bar) for trial, bar in zip(trials, bars, strict=True)]
        )

    def loads_above(self, trials: np.ndarray, floor: float) -> np.ndarray:
        return np.array([np.count_nonzero(self._near(trial, floor) > floor) for trial in trials], dtype=int)

    def _near(self, trial: int, floor: float) -> np.ndarray:
        """A trial's scores against calibration units, less some that are under a floor."""
        screens = self._calibration.screens
        sides = self._vectors[:, trial].reshape(len(screens), -1, self._vectors.shape[-1])
        found = (screening.products_near(own, *screen, floor) for own, screen in zip(sides, screens, strict=True))
        return np.concatenate([scores for each in found for scores in each])

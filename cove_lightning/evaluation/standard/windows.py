"""Which ranges of scores the standard metrics lie in, from a pilot. A wrong guess costs time, never exactness."""

from collections.abc import Sequence

import numpy as np

from cove_lightning.core import hashing
from cove_lightning.evaluation.calibration_cells import Cell
from cove_lightning.evaluation.standard.curves import Curve, Window, everything

PILOT_PAIRS = 1 << 19
LEAST_SIDE = 32
STANDARD_ERRORS = 6
RELATIVE_MARGIN = 0.03


def pilot_scores(cell: Cell, queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Impostor scores in which every sample takes an equal part, so that a few look-alikes cannot skew them."""
    random, identity = hashing.generator("pilot", cell.settings.seed), cell.population.identity
    longer = max(len(queries), len(references))
    side = max(PILOT_PAIRS // longer, LEAST_SIDE)
    shape = (min(-(-longer // side), max(4 * PILOT_PAIRS // side**2, 1)), side)
    down, across = (np.resize(random.permutation(each), shape) for each in (queries, references))
    scores = []
    for rows, columns in zip(*(np.array_split(each, each.size // 2048 + 1) for each in (down, across)), strict=True):
        block = cell.units[rows].against(cell.units[columns]).cpu().numpy()
        scores.append(block[identity[rows][:, :, None] != identity[columns][:, None, :]])
    return np.concatenate(scores)


def windows_for(
    genuine: np.ndarray, pilot: np.ndarray, fars: Sequence[float], eer: bool, weights: tuple[float, float] | None
) -> list[Window]:
    """Windows around some FARs, perhaps around the EER, and over every FAR at which the cost could be least."""
    lowest, highest = everything(genuine.dtype)
    if not len(pilot):
        return [(lowest, highest)]
    rough = Curve.of(genuine[:: len(genuine) // PILOT_PAIRS + 1], pilot)
    spans = [(far, far) for far in (*fars, *([rough.eer()] if eer else []))]
    if weights:
        spans.append((0, rough.min_dcf(weights) / weights[1]))
    descending = np.r_[highest, np.sort(pilot)[::-1], lowest]

    def score_at(share: float, direction: int) -> float:
        count = share * len(pilot)
        margin = STANDARD_ERRORS * (count**0.5 + STANDARD_ERRORS) + RELATIVE_MARGIN * count
        return float(descending[int(np.clip(count + direction * margin, 0, len(descending) - 1))])

    windows: list[Window] = []
    for high, low in sorted(((score_at(first, -1), score_at(last, 1)) for first, last in spans), reverse=True):
        if windows and high >= windows[-1][0]:
            windows[-1] = (min(low, windows[-1][0]), windows[-1][1])
        else:
            windows.append((low, high))
    return windows

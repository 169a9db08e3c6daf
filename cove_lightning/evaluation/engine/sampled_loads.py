"""Estimating what hub loads reject from a sample of the trials, so that a draw needs no scores of all the pairs.

A trial's *room* is the hub load that it can have and still be accepted. The calibration pairs alone give every trial's
room, and loads overturn few of the trials that have any. So a draw ranks a few trials exactly, mostly those with little
room, and each one that is rejected stands for one over its chance of being picked. That estimate is unbiased.
"""

import numpy as np

from cove_lightning.core.budgets import Shape
from cove_lightning.core.rules import Cove
from cove_lightning.core.scoring.calibration_set import CalibrationSet
from cove_lightning.evaluation.engine.scored_trials import ScoredTrials

RANKED_TRIALS = 64
# A cap rejects trials of any score, and many more of them.
RANKED_UNDER_A_CAP = 512
LEAST_USUAL_LOAD = 10


def trials_to_rank(rule: Cove, shape: Shape) -> int:
    """Return about how many genuine trials, and how many impostor trials, a draw picks for a rule."""
    return RANKED_TRIALS if rule.cap(shape) is None else RANKED_UNDER_A_CAP


def pick_trials(
    trials: ScoredTrials, rule: Cove, calibration: CalibrationSet, draw: int
) -> tuple[np.ndarray, np.ndarray]:
    """Pick some of the trials that a hub load could overturn, and return their ascending positions and chances."""
    edges, risks = _bands(rule, calibration)
    starts = np.array([trials.count_above(edge) for edge in edges])
    expected = float(risks @ np.diff(trials.cumulative_weight[starts]))
    if not expected:
        return np.empty(0, dtype=np.int64), np.empty(0)
    count = trials_to_rank(rule, calibration.shape)
    doubtful = slice(starts[0], starts[-1])
    chances = np.repeat(risks * (count / expected), np.diff(starts)) * trials.weights[doubtful]
    picked = np.flatnonzero(trials.tickets(doubtful, draw) < chances)
    return starts[0] + picked, np.minimum(chances[picked], 1)


def _bands(rule: Cove, calibration: CalibrationSet) -> tuple[list[float], np.ndarray]:
    """Return descending scores that part the doubtful trials into bands, and how likely a load is to overturn each.

    Trials above the first score are accepted whatever their load. The last score is the rule's threshold.
    """
    shape, threshold = calibration.shape, rule.threshold(calibration)
    if rule.cap(shape) is not None:
        return [np.inf, threshold], np.ones(1)
    usual_load = LEAST_USUAL_LOAD + round(shape.max_hub_load * rule.level(shape))
    rooms = [0]
    while rooms[0] < shape.max_hub_load:
        rooms.insert(0, min(2 * rooms[0] + usual_load, shape.max_hub_load))
    edges = [calibration.kth(rule.budget(shape) - room) for room in rooms[:-1]]
    return [*edges, threshold], 1 / (np.array(rooms[1:]) + usual_load)

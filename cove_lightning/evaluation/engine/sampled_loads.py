"""Estimating what hub loads reject from a sample of the trials, so that the draws need no pass over all pairs.

A trial's *room* is the hub load that it can have and still be accepted. A draw's own calibration pairs give every
trial's room, and loads overturn few of the trials that have any. So a draw ranks a few trials exactly, mostly those
with little room. Each that is rejected stands for one over its chance of being picked, which makes the rate unbiased.
"""

import numpy as np

from cove_lightning.core.budgets import Shape
from cove_lightning.core.rules import Cove, Rule
from cove_lightning.core.scoring import pairs
from cove_lightning.evaluation.engine.draw import Draw
from cove_lightning.evaluation.engine.scored_trials import Accepted, ScoredTrials

RANKED_TRIALS = 64
# A cap rejects trials of any score, and many more of them.
RANKED_FOR_A_CAP = 512
# A trial's chance falls as this power of its room, or of its distance from the cap. Any power gives an unbiased rate,
# and this one gave the least noise among those that were tried without starving the trials with much room.
STEEPNESS = 1.5


def trials_to_rank(rule: Cove, shape: Shape) -> int:
    """Return about how many genuine trials, and how many impostor trials, a draw picks for a rule."""
    return RANKED_TRIALS + (0 if rule.cap(shape) is None else RANKED_FOR_A_CAP)


class SampledLoads:
    """Decides the trials of one cell's draws, as `Draw.accepted` does, but from the loads of a sample."""

    def __init__(self) -> None:
        self._first_loads: dict[tuple[Cove, ScoredTrials], np.ndarray] = {}

    def accepted(self, draw: Draw, rule: Rule, trials: ScoredTrials, threshold: float) -> Accepted:
        """Return an estimate of the trials that a rule with this threshold accepts."""
        end = trials.count_above(threshold)
        if not end or not isinstance(rule, Cove):
            return draw.accepted(rule, trials, threshold)
        chances, is_guessed = _chances_by_room(draw, rule, trials), np.zeros(end, dtype=bool)
        if (cap := rule.cap(draw.shape)) is not None:
            # A cap rejects much the same look-alikes in every draw. So those of the first count as rejected, and the
            # sample only corrects that guess, which is far less noisy.
            if (rule, trials) not in self._first_loads:
                self._first_loads[rule, trials] = _loads_above(draw, trials, threshold)
            over_cap = (self._first_loads[rule, trials][:end] + 1) / (cap + 1)
            risks = trials.weights[:end] * np.minimum(over_cap, 1 / over_cap) ** STEEPNESS
            chances, is_guessed = chances + RANKED_FOR_A_CAP * risks / risks.sum(), over_cap > 1

        picked = np.flatnonzero(trials.tickets(end, draw.index) < chances)
        picked = picked[draw.tried[trials.probe_identity[picked]] & draw.tried[trials.reference_identity[picked]]]
        probes, references = draw.cell.units[trials.probes[picked]], draw.cell.units[trials.references[picked]]
        is_rejected = ~draw.calibration.accepts(probes, references, rule)
        stand_for = 1 / np.minimum(chances[picked], 1)
        corrections = (is_rejected.astype(float) - is_guessed[picked]) * stand_for
        guessed = np.flatnonzero(is_guessed)
        step = float(np.median(trials.weights[picked] * (stand_for - 1))) if len(picked) else 0.0
        return Accepted(end, np.r_[guessed, picked], np.r_[np.ones(len(guessed)), corrections], step)


def _chances_by_room(draw: Draw, rule: Cove, trials: ScoredTrials) -> np.ndarray:
    """Return the chance of picking each trial above the threshold. It is 0 where no load could use up the room."""
    shape = draw.shape
    usual_load = 1 + round(shape.max_hub_load * rule.level(shape))
    rooms = [0]  # the least room in each band of trials, from the highest scores down
    while rooms[0] < shape.max_hub_load:
        rooms.insert(0, min(2 * rooms[0] + usual_load, shape.max_hub_load))
    floors = [*(draw.kth(rule.budget(shape) - room) for room in rooms[:-1]), rule.threshold(draw)]
    bounds = [0, *map(trials.count_above, floors)]
    risks = np.r_[0, (np.array(rooms[1:]) + usual_load) ** -STEEPNESS]
    total = float(risks @ np.diff(trials.cumulative_weight[bounds]))
    by_band = risks * (RANKED_TRIALS / total if total else 0)
    return np.asarray(np.repeat(by_band, np.diff(bounds)) * trials.weights[: bounds[-1]])


def _loads_above(draw: Draw, trials: ScoredTrials, floor: float) -> np.ndarray:
    """Count the scores above `floor` between each trial's two units and the draw's calibration units."""
    units = pairs.unique_positions(trials.probes, trials.references)
    degrees = np.zeros(len(draw.cell.population), dtype=np.int64)
    degrees[units] = draw.calibration.degrees(draw.cell.units[units], floor)
    return np.asarray(degrees[trials.probes] + degrees[trials.references])

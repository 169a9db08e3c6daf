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
RANKED_UNDER_A_CAP = 512
LEAST_USUAL_LOAD = 10


def trials_to_rank(rule: Cove, shape: Shape) -> int:
    """Return about how many genuine trials, and how many impostor trials, a draw picks for a rule."""
    return RANKED_TRIALS if rule.cap(shape) is None else RANKED_UNDER_A_CAP


class SampledLoads:
    """Decides the trials of one cell's draws, as `Draw.accepted` does, but from the loads of a sample."""

    def __init__(self) -> None:
        self._over_the_cap: dict[tuple[Cove, ScoredTrials], np.ndarray] = {}

    def accepted(self, draw: Draw, rule: Rule, trials: ScoredTrials, threshold: float) -> Accepted:
        """Return an estimate of the trials that a rule with this threshold accepts."""
        end = trials.count_above(threshold)
        if not end or not isinstance(rule, Cove):
            return draw.accepted(rule, trials, threshold)
        picked, chances = _pick_trials(draw, rule, trials)
        probes, references = draw.cell.units[trials.probes[picked]], draw.cell.units[trials.references[picked]]
        is_rejected = ~draw.calibration.accepts(probes, references, rule)
        if (cap := rule.cap(draw.shape)) is None:
            return Accepted(end, picked[is_rejected], 1 / chances[is_rejected])
        # A cap rejects much the same look-alikes in every draw. So all those count as rejected, and the sample only
        # corrects that guess, which is far less noisy.
        if (rule, trials) not in self._over_the_cap:
            self._over_the_cap[rule, trials] = _loads_above(draw, trials, threshold) > cap
        is_guessed = self._over_the_cap[rule, trials]
        guessed = np.flatnonzero(is_guessed[:end])
        corrections = (is_rejected.astype(float) - is_guessed[picked]) / chances
        return Accepted(end, np.r_[guessed, picked], np.r_[np.ones(len(guessed)), corrections])


def _pick_trials(draw: Draw, rule: Cove, trials: ScoredTrials) -> tuple[np.ndarray, np.ndarray]:
    """Pick some of the draw's trials that a hub load could overturn. Return their positions and their chances."""
    edges, risks = _bands(draw, rule)
    starts = np.array([trials.count_above(edge) for edge in edges])
    total_risk = float(risks @ np.diff(trials.cumulative_weight[starts]))
    scale = trials_to_rank(rule, draw.shape) / total_risk if total_risk else 0
    doubtful = slice(starts[0], starts[-1])
    chances = np.repeat(scale * risks, np.diff(starts)) * trials.weights[doubtful]
    lucky = np.flatnonzero(trials.tickets(doubtful, draw.index) < chances)
    picked = starts[0] + lucky
    is_tried = draw.tried[trials.probe_identity[picked]] & draw.tried[trials.reference_identity[picked]]
    return picked[is_tried], np.minimum(chances[lucky[is_tried]], 1)


def _bands(draw: Draw, rule: Cove) -> tuple[list[float], np.ndarray]:
    """Return descending scores that part the doubtful trials into bands, and each band's risk of being overturned.

    Trials above the first score are accepted whatever their load, and the last score is the rule's threshold. The risks
    are rough and relative. They decide how noisy the estimate is, and cannot bias it.
    """
    shape, threshold = draw.shape, rule.threshold(draw)
    if rule.cap(shape) is not None:
        return [np.inf, threshold], np.ones(1)
    usual_load = LEAST_USUAL_LOAD + round(shape.max_hub_load * rule.level(shape))
    rooms = [0]
    while rooms[0] < shape.max_hub_load:
        rooms.insert(0, min(2 * rooms[0] + usual_load, shape.max_hub_load))
    edges = [draw.kth(rule.budget(shape) - room) for room in rooms[:-1]]
    return [*edges, threshold], 1 / (np.array(rooms[1:]) + usual_load)


def _loads_above(draw: Draw, trials: ScoredTrials, floor: float) -> np.ndarray:
    """Count the scores above `floor` between each trial's two units and the draw's calibration units."""
    units = pairs.unique_positions(trials.probes, trials.references)
    degrees = np.zeros(len(draw.cell.population), dtype=np.int64)
    degrees[units] = draw.calibration.degrees(draw.cell.units[units], floor)
    return np.asarray(degrees[trials.probes] + degrees[trials.references])

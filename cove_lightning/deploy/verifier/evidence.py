"""Why trials rank as they do."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from cove_lightning.core.rules import Cove
from cove_lightning.deploy.verifier.cells import Cells
from cove_lightning.deploy.verifier.recognising import is_among
from cove_lightning.deploy.verifier.trials import Trials

OVER_CAP = "the two resemble too many calibration identities"


@dataclass(frozen=True)
class Evidence:
    """What `Verifier.explain` returns. Each field has one entry for each trial.

    Attributes:
        score: The pair's score. For the default score that is its cosine.
        rank: Its place among all pairs of the calibration units and its own two. Ties count against it.
        p_value: The least FAR at which it is accepted on average.
        hub_load: How many scores of the probe or the reference against calibration units reach the trial's own.
        identical: Whether the probe or the reference is a calibration unit, which the guarantee does not cover.
        accepted: The decision, or None unless a FAR was given or stored.
        over_cap: Whether `cove_capped` rejects the trial although its rank is good enough, because its samples
            resemble too many calibration units. It is None where `accepted` is.
        reasons: Why the pair is rejected whatever its p-value, such as a blank input. It is the empty text where the
            p-value decides.
    """

    score: Tensor
    rank: Tensor
    p_value: Tensor
    hub_load: Tensor
    identical: Tensor
    accepted: Tensor | None = None
    over_cap: Tensor | None = None
    reasons: list[str] = field(default_factory=list)


def gather(cells: Cells, trials: Trials, rule: Cove | None) -> Evidence:
    """The evidence on some trials, and a rule's decisions if one is given."""
    scores, p_values = np.empty((2, len(trials)))
    ranks, loads = np.empty((2, len(trials)), dtype=np.int64)
    identical, accepted, over_cap = np.zeros((3, len(trials)), dtype=bool)
    units = cells.whole.units.vectors
    for pair, in_cell in trials.by_cell:
        calibration = cells.set_of(pair)
        for rows, left, right in trials.chunks(in_cell):
            raw = left.score_pairs(right).cpu().numpy()
            scores[rows], loads[rows] = left.to_user_scale(raw), calibration.hub_load(left, right, raw)
            ranks[rows] = 1 + calibration.count_pairs_at_least(raw) + loads[rows]
            p_values[rows] = ranks[rows] / calibration.shape.pairs(1)
            identical[rows] = is_among(left.vectors, units) | is_among(right.vectors, units)
            if rule is not None:
                accepted[rows] = calibration.accepts(left, right, rule)
                over_cap[rows] = (ranks[rows] <= rule.budget(calibration.shape)) & ~accepted[rows]
    objections = trials.objections or [""] * len(trials)
    reasons = [objection or OVER_CAP * over for objection, over in zip(objections, over_cap.tolist(), strict=True)]
    figures = {"score": scores, "rank": ranks, "p_value": p_values, "hub_load": loads, "identical": identical}
    if rule is not None:
        figures |= {"accepted": trials.without_objected(accepted), "over_cap": over_cap}
    return Evidence(**{name: trials.answer(each) for name, each in figures.items()}, reasons=reasons)

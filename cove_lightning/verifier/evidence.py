"""Why trials rank as they do."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from cove_lightning.core.rules import Cove
from cove_lightning.verifier.cells import Cells
from cove_lightning.verifier.recognising import is_among
from cove_lightning.verifier.trials import AskedTrials


@dataclass(frozen=True)
class Evidence:
    """Each field has one entry for each trial. The last two are None unless a FAR was given or stored.

    Attributes:
        hub_load: How many scores of the probe or the reference against calibration units reach the trial's own.
        identical: Whether the probe or the reference is a calibration unit, which the guarantee does not cover.
        over_cap: Whether `cove_capped` rejects the trial although its rank is good enough, because its samples
            resemble too many calibration units.
    """

    score: Tensor
    rank: Tensor
    p_value: Tensor
    hub_load: Tensor
    identical: Tensor
    accepted: Tensor | None = None
    over_cap: Tensor | None = None


def gather(cells: Cells, trials: AskedTrials, rule: Cove | None) -> Evidence:
    """The evidence on some trials, and a rule's decisions if one is given."""
    scores, p_values = np.empty((2, len(trials)))
    ranks, loads = np.empty((2, len(trials)), dtype=np.int64)
    identical, accepted, over_cap = np.zeros((3, len(trials)), dtype=bool)
    units = cells.whole.units.vectors
    for pair, in_cell in trials.by_cell:
        calibration = cells.set_of(pair)
        for rows, left, right in trials.chunks(in_cell):
            raw = left.paired(right).cpu().numpy()
            scores[rows], loads[rows] = left.readable(raw), calibration.hub_load(left, right, raw)
            ranks[rows] = 1 + calibration.pairs_reaching(raw) + loads[rows]
            p_values[rows] = ranks[rows] / calibration.shape.pairs(1)
            identical[rows] = is_among(left.vectors, units) | is_among(right.vectors, units)
            if rule is not None:
                accepted[rows] = calibration.accepts(left, right, rule)
                over_cap[rows] = (ranks[rows] <= rule.budget(calibration.shape)) & ~accepted[rows]
    columns = (scores, ranks, p_values, loads, identical, *((accepted, over_cap) if rule else ()))
    return Evidence(*map(trials.answer, columns))

"""Signs that a figure may not mean what it seems to: ties, and a shift between the two parts of a split."""

from collections.abc import Sequence

import numpy as np

from cove_lightning.core import pairs, shift
from cove_lightning.core.rules import Rule
from cove_lightning.evaluation.cells import Cell


def tied(cell: Cell, rules: Sequence[Rule]) -> bool:
    """Whether a long run of equal scores spans the strictest budget of the first draw."""
    shape = cell.shapes[0]
    budget = min((budget for rule in rules if (budget := rule.budget(shape)) > 0), default=0)
    depth = min(2 * budget + 2, shape.pairs())
    if not 0 < budget < depth:
        return False
    highest = pairs.highest_scores(cell.units[cell.draws[0]], depth)
    return bool(highest[0] == highest[-budget])


def shift_p_value(cell: Cell) -> float | None:
    """The shift test between the calibration and the trial identities, if the split keeps them apart."""
    if cell.settings.split == "random":
        return None
    population = cell.population
    parts = [population.representatives(each[: shift.MOST_IDENTITIES]) for each in (cell.calibrating, cell.tried)]
    if not all(population.shape_of(units).pairs() for units in parts):
        return None
    return shift.shift_p_value(cell.units[np.concatenate(parts)], len(parts[0]), cell.settings.seed)

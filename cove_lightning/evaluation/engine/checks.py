"""Signs that a figure may not mean what it seems to: ties, and a shift between the two parts of a split."""

import numpy as np

from cove_lightning.core import pairs, shift
from cove_lightning.evaluation.protocol import Protocol


def tied(protocol: Protocol) -> bool:
    """Whether a long run of equal scores spans the strictest FAR's budget."""
    budget = protocol.settings.cove(min(protocol.reachable)).budget(protocol.shape)
    depth = min(2 * budget + 2, protocol.shape.pairs())
    if budget >= depth:
        return False
    highest = pairs.highest_scores(protocol.units[protocol.draws[0]], depth)
    return bool(highest[0] == highest[-budget])


def shift_p_value(protocol: Protocol) -> float | None:
    """The shift test between the calibration and the trial identities, if the split keeps them apart."""
    if protocol.settings.split == "random" or len(protocol.calibrating) < 2:
        return None
    starts = protocol.population.starts
    parts = [starts[identities[: shift.MOST_IDENTITIES]] for identities in (protocol.calibrating, protocol.tried)]
    return shift.shift_p_value(protocol.units[np.concatenate(parts)], len(parts[0]), protocol.settings.seed)

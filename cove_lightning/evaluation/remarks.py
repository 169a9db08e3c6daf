"""What a reader should be told beside the figures. No remark names an identity, so all of them can be published."""

from math import comb

import numpy as np
from scipy.special import gammaincc

from cove_lightning.core import pairs, shift
from cove_lightning.core.rules import relative_error
from cove_lightning.evaluation.diagnostics import unit_rates
from cove_lightning.evaluation.engine import Engine
from cove_lightning.evaluation.protocol import Protocol

SIGNIFICANCE = 0.01


def missing_tars(engine: Engine) -> dict[float, str]:
    """For each FAR without a TAR, the reason."""
    no_trials = (
        "No draw left an identity with two samples to try, so there is no TAR. Add samples, lower "
        "`num_calibration` or raise `draws`."
    )
    return {
        far: no_trials if far in engine.reachable else engine.protocol.explain_unreachable(far)
        for far in engine.protocol.fars
        if engine.tar(far) is None
    }


def ties(engine: Engine) -> list[str]:
    """A remark if a long run of equal scores spans the strictest FAR's rank budget."""
    protocol = engine.protocol
    if not engine.reachable or protocol.size < 3:
        return []
    budget = protocol.settings.guarantee(min(engine.reachable)).budget(protocol.size)
    depth = min(2 * budget + 2, comb(protocol.size, 2))
    highest = pairs.highest_scores(protocol.units[protocol.draws[0]], depth)
    if budget >= depth or highest[0] < highest[-budget]:
        return []
    return [
        "Many impostor scores are ties. A tie counts against a trial, so the FAR stays under the level, and the TAR "
        "is 0 if genuine scores tie too, as they do when a model has collapsed."
    ]


def repeats(protocol: Protocol) -> list[str]:
    """A warning if sample ids seem not to identify samples."""
    count = protocol.samples.unlike_repeats
    text = (
        f"{count:,} rows repeat an identity and sample id with a different embedding, and were left out. Check that "
        "`sample_ids` are unique over the whole data set, that no random augmentation is on, and that a metric is "
        "reset after each epoch."
    )
    return [text] if count else []


def copies(protocol: Protocol) -> list[str]:
    """A remark if some genuine trials pair equal embeddings."""
    count = protocol.samples.copies
    text = (
        f"Samples with the very embedding of another of their identity: {count:,}. Such pairs are easy, and raise the "
        "TAR. If they are repeats, remove them, or give them the same sample id."
    )
    return [text] if count else []


def shift_p_value(protocol: Protocol) -> float | None:
    """The shift test between the two sides of a split that has two."""
    if protocol.settings.split == "random" or len(protocol.calibrating) < 2:
        return None
    sides = [protocol.samples.starts[side[: shift.MOST_IDENTITIES]] for side in (protocol.calibrating, protocol.tried)]
    return shift.shift_p_value(protocol.units[np.concatenate(sides)], len(sides[0]), protocol.settings.seed)


def shift_warning(p_value: float | None) -> list[str]:
    """A warning if the shift test rejects."""
    if p_value is None or p_value > SIGNIFICANCE:
        return []
    return [f"The trial identities have heavier impostor tails than the calibration identities (p = {p_value:.3f})."]


def over_level(engine: Engine) -> list[str]:
    """A warning for each FAR whose measured value is further over the level than two pools of one population go."""
    protocol, warnings = engine.protocol, []
    if protocol.settings.split == "random" or engine.ladder is None:
        return []
    for far in engine.reachable:
        level = protocol.settings.guarantee(far).level(protocol.size)
        measured = engine.series["cove", far].far_estimate()
        if measured.mean is None or measured.mean <= level:
            continue
        threshold = engine.oracle(far)
        zoo_index = unit_rates(engine.ladder.reaching(far, threshold), threshold)[1] or 0.0
        # More draws do not average out the luck of which identities each pool holds.
        variance = sum(
            relative_error(level, len(side), zoo_index) ** 2 for side in (protocol.calibrating, protocol.tried)
        )
        variance += ((measured.error or 0.0) / measured.mean) ** 2
        # The ratio is positive and skewed, so a gamma with mean 1 fits it better than a normal.
        if gammaincc(1 / variance, measured.mean / level / variance) <= SIGNIFICANCE:
            warnings.append(
                f"At FAR {far:g} the measured FAR is {measured.mean:.3g}, {measured.mean / level:.1f} times the level "
                f"of {level:.3g} and significantly over it. The guarantee does not carry over to these trial "
                "identities: calibrate on identities like them."
            )
    return warnings

"""What a reader should be told beside the figures. No remark names an identity, so all of them can be published."""

from scipy.special import gammaincc

from cove_lightning.core.budgets import relative_error
from cove_lightning.evaluation.measurements import Measurements
from cove_lightning.evaluation.protocol import Protocol

SIGNIFICANCE = 0.01


def warnings_of(protocol: Protocol, measured: Measurements) -> list[str]:
    """Signs that the guarantee may not carry over."""
    return [*_over_level(protocol, measured), *_shift(measured.shift_p_value), *_repeats(protocol)]


def notes_of(protocol: Protocol, measured: Measurements) -> list[str]:
    """Why a figure is missing, approximate or surprising."""
    missing = dict.fromkeys(missing_tars(protocol, measured).values())
    return [*missing, *ties(measured), *_copies(protocol), *_sampling(protocol, measured)]


def missing_tars(protocol: Protocol, measured: Measurements) -> dict[float, str]:
    """For each FAR without a TAR, the reason."""
    no_trials = (
        "No draw left an identity with two samples to try, so there is no TAR. Add samples, lower "
        "`num_calibration` or raise `draws`."
    )
    return {
        far: no_trials if far in protocol.reachable else protocol.explain_unreachable(far)
        for far in protocol.fars
        if measured.tar(protocol.settings.cove(far)) is None
    }


def ties(measured: Measurements) -> list[str]:
    """A remark if many scores are equal."""
    text = (
        "Many impostor scores are ties. A tie counts against a trial, so the FAR stays under the level, and the TAR "
        "is 0 if genuine scores tie too, as they do when a model has collapsed."
    )
    return [text] if measured.tied else []


def _repeats(protocol: Protocol) -> list[str]:
    count = protocol.population.unlike_repeats
    text = (
        f"{count:,} rows repeat an identity and sample id with a different embedding, and were left out. Check that "
        "`sample_ids` are unique over the whole data set, that no random augmentation is on, and that a metric is "
        "reset after each epoch."
    )
    return [text] if count else []


def _copies(protocol: Protocol) -> list[str]:
    count = protocol.population.copies
    text = (
        f"Samples with the very embedding of another of their identity: {count:,}. Such pairs are easy, and raise the "
        "TAR. If they are repeats, remove them, or give them the same sample id."
    )
    return [text] if count else []


def _shift(p_value: float | None) -> list[str]:
    if p_value is None or p_value > SIGNIFICANCE:
        return []
    return [f"The trial identities have heavier impostor tails than the calibration identities (p = {p_value:.3f})."]


def _over_level(protocol: Protocol, measured: Measurements) -> list[str]:
    """A warning for each FAR whose measured value is further over the level than two pools of one population go."""
    if protocol.settings.split == "random":
        return []
    warnings = []
    for far, tail in measured.tails.items():
        rule = protocol.settings.cove(far)
        level, rate = rule.level(protocol.shape), measured.figures[rule].far
        if rate.mean is None or rate.mean <= level:
            continue
        # More draws do not average out the luck of which identities each pool holds.
        sizes = len(protocol.calibrating), len(protocol.tried)
        variance = sum(relative_error(level, size, tail.zoo_index or 0.0) ** 2 for size in sizes)
        variance += ((rate.error or 0.0) / rate.mean) ** 2
        # The ratio is positive and skewed, so a gamma with mean 1 fits it better than a normal.
        if gammaincc(1 / variance, rate.mean / level / variance) <= SIGNIFICANCE:
            warnings.append(
                f"At FAR {far:g} the measured FAR is {rate.mean:.3g}, {rate.mean / level:.1f} times the level "
                f"of {level:.3g} and significantly over it. The guarantee does not carry over to these trial "
                "identities: calibrate on identities like them."
            )
    return warnings


def _sampling(protocol: Protocol, measured: Measurements) -> list[str]:
    parts = []
    if genuine := measured.sampling.genuine:
        parts.append("genuine trials use {:,} samples of {:,} identities, at most {} of each".format(*genuine))
    for far, sizes in measured.sampling.impostors.items():
        span = f"{sizes[0]:,}" + (f" to {sizes[-1]:,}" if sizes[1:] else "")
        parts.append(f"impostor trials at FAR {far:g} use {span} samples")
    total = int(protocol.population.counts[protocol.tried].sum())
    text = (
        f"Trials were sampled from {total:,} samples: {'; '.join(parts)}. Ranks are exact, means are unbiased and "
        "their errors count the sampling. The oracle, the spreads and the shares of draws are approximate."
    )
    return [text] if parts else []

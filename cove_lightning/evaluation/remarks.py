"""The warnings and notes of a report. None of them names an identity, so all of them can be published."""

from collections.abc import Iterator, Sequence
from math import ceil

import numpy as np
from scipy.special import gammaincc

from cove_lightning.core import options, trial_pairs
from cove_lightning.core.budgets import Shape, largest_count, least_passing, relative_error
from cove_lightning.core.rules import Rule
from cove_lightning.core.scoring.scores import needs_cohort
from cove_lightning.evaluation.measurements import Measurements
from cove_lightning.evaluation.protocol import Protocol
from cove_lightning.evaluation.settings import (
    COST_OPTIONS,
    DEFAULT_MOST_CALIBRATION,
    LIST_OPTIONS,
    PAIR_METRICS,
    Settings,
)
from cove_lightning.report.figures import SIGNIFICANCE
from cove_lightning.report.records import Code


def coded_warnings(protocol: Protocol, measured: Measurements) -> Iterator[tuple[Code, str]]:
    """Yield the code and the text of each sign that the guarantee may not hold."""
    yield from ((Code.OVER_LEVEL, text) for text in _over_level(protocol, measured))
    yield from ((Code.OVER_FPIR, text) for text in _over_fpir(protocol, measured))
    if (p_value := measured.shift_p_value) is not None and p_value <= SIGNIFICANCE:
        yield (
            Code.SHIFT,
            f"The trial identities have heavier impostor tails than the calibration identities (p = {p_value:.3f}).",
        )
    if count := protocol.intake.unlike_repeats:
        yield (
            Code.REPEATS,
            f"{count:,} rows repeat an identity and sample id with a different embedding, and were left out. Check "
            "that `sample_ids` are unique over the whole data set, that no random augmentation is on, and that a "
            "metric is reset after each epoch.",
        )


def report_notes(protocol: Protocol, measured: Measurements) -> list[str]:
    """Return the notes that say why a figure is missing, approximate or surprising."""
    leads = [protocol.settings.cove(far) for far in protocol.fars]
    missing = dict.fromkeys(missing_tars(protocol, measured, leads).values())
    small = [remark for rule in leads if rule in protocol.rules for remark in _small_group_notes(protocol, rule)]
    return [
        *missing,
        *missing_dirs(protocol, measured).values(),
        *small,
        *tie_notes(measured),
        *_left_out_notes(protocol),
        *copy_notes(protocol),
        *_sampling_notes(protocol, measured),
        *_standard_metric_notes(protocol, measured),
    ]


def trial_list_notes(settings: Settings, impostor_pairs: int) -> list[str]:
    """Return the notes of a trial list whose identities are not known."""
    notes = [
        "There is no guarantee, because the identities behind the trials are not known. A list reuses its identities, "
        "so its pairs are no random draw. With the identity of each sample, the report has COVE's figures too."
    ]
    idle = [f"`{name}`" for name in settings.non_default(*vars(settings)) if name not in LIST_OPTIONS]
    idle += [name for name in settings.metrics if name not in PAIR_METRICS]
    notes += [f"Without identities these have no effect: {', '.join(idle)}."] if idle else []
    return notes + _too_few_pairs(settings, impostor_pairs, "the list's")


def _standard_metric_notes(protocol: Protocol, measured: Measurements) -> list[str]:
    settings, standard = protocol.settings, measured.standard
    notes = []
    if standard is None and settings.metrics:
        notes.append("The standard metrics need true matches and pairs of different identities, and lack one kind.")
    if standard and len(protocol.tried) < len(protocol.population.identities_in_role("embeddings")):
        notes.append(
            f"The standard metrics are over the {len(protocol.tried):,} identities that are tried, and leave out those "
            "that the cohort or the split takes. Published figures are over a whole test set."
        )
    if standard and "tar" in (settings.metrics or PAIR_METRICS):
        notes += _too_few_pairs(settings, standard.counts.impostor_pairs, "the data's")
    if measured.listed:
        notes += _too_few_pairs(settings, measured.listed.impostor_pairs, "the list's")
        if settings.cohort is not None and needs_cohort(settings.score):
            notes.append(
                "The cohort is a share of the list's own identities, which skews the listed trials' scores. For "
                "figures as published, give other data as `cohort`."
            )
    elif (idle := settings.non_default(*COST_OPTIONS)) and not (standard and "min_dcf" in standard.values):
        notes.append(f"`{idle[0]}` has no effect without min_dcf among the `metrics`.")
    return notes


def _too_few_pairs(settings: Settings, pairs: int, whose: str) -> list[str]:
    fars = [f"{far:g}" for far in settings.plain_fars(pairs) if not largest_count(far, pairs)]
    text = (
        f"A FAR of {' or '.join(fars)} is less than one of {whose} {pairs:,} pairs of different identities, so the "
        "plain TAR there is that with no false accept."
    )
    return [text] if fars else []


def missing_tars(protocol: Protocol, measured: Measurements, rules: Sequence[Rule]) -> dict[Rule, str]:
    """Return the reason why each of the given rules has no TAR, for those that have none."""
    no_trials = (
        "No draw left an identity with two samples to try, so there is no TAR. Add samples, lower "
        "`num_calibration` or raise `draws`."
    )
    return {
        rule: no_trials if rule in protocol.rules else explain_unreachable(protocol, rule.yardstick)
        for rule in rules
        if measured.tar(rule) is None
    }


def missing_dirs(protocol: Protocol, measured: Measurements) -> dict[float, str]:
    """Return the reason why each FPIR has no DIR, for those that have none."""
    reasons, search = {}, protocol.search
    for rule in map(search.rule, protocol.settings.fpir or ()) if search else ():
        if search and rule not in measured.searches:
            reasons[rule.fpir] = (
                f"FPIR {rule.fpir:g} is unreachable: it needs {rule.identities_needed():,} {rule.calibrates_on}, and "
                f"a draw has {len(search.draws[0].calibrating):,}. Add identities, change `gallery_size` or raise "
                "`fpir`."
            )
        elif measured.searches[rule].dir.mean is None:
            reasons[rule.fpir] = "No enrolled identity had a probe to try, so there is no DIR. Raise `gallery_size`."
    return reasons


def _over_fpir(protocol: Protocol, measured: Measurements) -> Iterator[str]:
    """Yield a warning for each FPIR that the measured FPIR exceeds by more than chance explains."""
    search = protocol.search
    for rule, figures in measured.searches.items():
        if search and rule.fpir in (protocol.settings.fpir or ()) and (mean := figures.fpir.mean):
            sizes = len(search.draws[0].calibrating), len(search.draws[0].strangers)
            variance = sum(1 / (rule.fpir * max(size, 1)) for size in sizes)
            if _is_improbable(mean / rule.fpir, variance + ((figures.fpir.error or 0.0) / mean) ** 2):
                yield (
                    f"At FPIR {rule.fpir:g} the measured FPIR is {mean:.3g}, significantly over it. These strangers "
                    "are unlike the samples that calibrate: calibrate on strangers like them."
                )


def _is_improbable(ratio: float, variance: float) -> bool:
    """Whether a ratio with mean 1 is significantly high. It is positive and skewed, so a gamma models it."""
    return bool(gammaincc(1 / variance, ratio / variance) <= SIGNIFICANCE)


def _left_out_notes(protocol: Protocol) -> Iterator[str]:
    """Yield notes on the true matches that sides, templates or sessions rule out."""
    population = protocol.population
    count = len(protocol.tried) - len(trial_pairs.identities_with_trials(population, protocol.tried))
    if count and (population.two_sided or population.session is not None):
        pair = "a probe and a template" if protocol.settings.template_size else "a probe and a reference"
        needs = pair if population.two_sided else "two samples"
        needs += "" if population.session is None else " of unlike sessions"
        yield f"{count:,} of {len(protocol.tried):,} identities lack {needs}, and so count towards the FAR alone."
    if twice := int(population.listed_twice.sum()):
        yield (
            f"Samples that are listed as both a probe and a reference: {twice:,}. None counts as its own match. If "
            "they are different samples, give them different sample ids."
        )


def tie_notes(measured: Measurements) -> list[str]:
    """Return a note if many scores are equal."""
    text = (
        "Many impostor scores are ties. A tie counts against a trial, so the FAR stays under the level, and the TAR "
        "is 0 if genuine scores tie too, as they do when a model has collapsed."
    )
    return [text] if measured.tied else []


def copy_notes(protocol: Protocol) -> list[str]:
    """Return a note if samples of one identity have equal embeddings."""
    count = protocol.intake.copies
    text = (
        f"Samples with the same embedding as another sample of their identity: {count:,}. Such pairs are easy, and "
        "raise the TAR. If they are repeats, remove them, or give them the same sample id."
    )
    return [text] if count else []


def _over_level(protocol: Protocol, measured: Measurements) -> Iterator[str]:
    """Yield a warning for each FAR whose measured value exceeds the level by more than chance explains."""
    if protocol.settings.split == "random":
        return
    for far, zoo_index in measured.zoo_indices.items():
        rule = protocol.settings.cove(far)
        level, rate = protocol.calibrated.level(rule), measured.figures[rule].far
        if rate.mean is None or not 0 < level < rate.mean:
            continue
        # More draws do not average out the luck of which identities each pool holds.
        pools = (protocol.calibrating, protocol.tried)
        shapes = (Shape.balanced(len(each), protocol.population.two_sided) for each in pools)
        variance = sum(relative_error(level, shape, zoo_index or 0.0) ** 2 for shape in shapes)
        variance += ((rate.error or 0.0) / rate.mean) ** 2
        if _is_improbable(rate.mean / level, variance):
            yield (
                f"At FAR {far:g} the measured FAR is {rate.mean:.3g}, {rate.mean / level:.1f} times the level "
                f"of {level:.3g} (the FAR that COVE has on average) and significantly over it. "
                "The guarantee does not carry over to these trial identities: calibrate on identities like them."
            )


def _sampling_notes(protocol: Protocol, measured: Measurements) -> list[str]:
    parts = []
    if sizes_of_genuine := measured.sampling.genuine:
        parts.append("genuine trials use {:,} samples of {:,} identities, at most {} of each".format(*sizes_of_genuine))
    for far, sizes in measured.sampling.impostors.items():
        span = f"{sizes[0]:,}" + (f" to {sizes[-1]:,}" if sizes[1:] else "")
        parts.append(f"impostor trials at FAR {far:g} use {span} samples")
    if measured.sampling.ranked:
        ranked = f"about {measured.sampling.ranked:,} trials of each kind"
        parts.append(f"each draw counts the hub loads of {ranked} near each threshold")
    if count := measured.sampling.cells:
        parts.append(f"a part of the trials is used in {count:,} of the groups and pairs of groups")
    if count := measured.sampling.cross_cells or 0:
        parts.append(f"the measured FAR and the level between groups come from {count:,} pairs of groups")
    total = int(protocol.population.counts[protocol.tried].sum())
    text = (
        f"Trials were sampled from {total:,} samples: {'; '.join(parts)}. Ranks are exact, means are unbiased and "
        "their errors count the sampling. The oracle, the spreads and the shares of draws are approximate."
    )
    return [text] if parts else []


def explain_unreachable(protocol: Protocol, rule: Rule) -> str:
    """Say why a rule's FAR is out of reach, and which options or how many identities would reach it."""
    settings, needed = protocol.settings, rule.identities_needed(protocol.population.two_sided)
    at = "" if settings.confidence is None else f" at confidence {settings.confidence:g}"
    text = f"FAR {rule.far:g} is unreachable{at} with m = {protocol.size:,}. It needs {needed:,} calibration identities"
    if protocol.grouping:
        largest = max(cell.shape.size for cell in protocol.grouping.within.values())
        return f"{text} of one group, and the largest has about {largest:,}. Merge groups, or ask for a larger FAR."
    if (drawn := _draw_size_needed(protocol, rule)) > needed:
        text, needed = f"{text}, or about {drawn:,} drawn, as not all have both a probe and a reference", drawn
    if needed > options.MAX_CALIBRATION:
        return f"{text}, over the limit of {options.MAX_CALIBRATION:,}: ask for a larger FAR."
    where = "in all" if settings.split == "random" else "on the calibration side"
    setting = f"set `num_calibration={needed}` with {_with_cohort(protocol, needed + protocol.least_tried):,} {where}"
    found = len(protocol.calibrating) + (0 if settings.cohort is None else protocol.cohort_identities)
    if needed > DEFAULT_MOST_CALIBRATION:
        return f"{text}: {setting}. Found {found:,}."
    by_default = _with_cohort(protocol, least_passing(lambda count: protocol.default_size(count) >= needed))
    how = "with these settings" if settings.num_calibration is None else "if `num_calibration` is left out"
    return f"{text}: {by_default:,} {where} {how}, or {setting}. Found {found:,}."


def _small_group_notes(protocol: Protocol, rule: Rule) -> list[str]:
    """Return a note if a part of the groups is too small to accept anything in most draws."""
    cells = protocol.grouping.within.values() if protocol.grouping else ()
    if not (count := sum(not rule.reaches(cell.shape) for cell in cells)):
        return []
    return [
        f"At FAR {rule.far:g}, {count:,} of {len(cells):,} groups are too small in most draws, and then accept "
        f"nothing. Each needs {rule.identities_needed(protocol.population.two_sided):,} calibration identities of its "
        "own. Merge small groups in advance, or add identities."
    ]


def _draw_size_needed(protocol: Protocol, rule: Rule) -> int:
    """Return how many identities a draw must pick to reach a rule's FAR, since not all have both sides."""
    has_side = np.mean(protocol.population.run_counts[protocol.calibrating] > 0, axis=0)
    if not protocol.population.two_sided or not has_side.all():
        return 0

    def obtained(size: int) -> Shape:
        probes, references = int(size // 2 * has_side[0]), int(ceil(size / 2) * has_side[1])
        return Shape(probes + references, probes)

    return least_passing(lambda size: rule.reaches(obtained(size)))


def _with_cohort(protocol: Protocol, rest: int) -> int:
    share = protocol.settings.cohort
    if share is None:
        return rest
    return least_passing(lambda total: total - max(round(share * total), protocol.cohort_identities) >= rest)

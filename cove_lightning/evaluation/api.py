"""`evaluate` and `sweep`."""

from collections.abc import Mapping, Sequence
from typing import Any

from cove_lightning.core import options
from cove_lightning.core.rules import DEFAULT_RULES
from cove_lightning.core.warning_classes import warn_all
from cove_lightning.evaluation.inputs import read_inputs
from cove_lightning.evaluation.reporting import make_report, warnings_in
from cove_lightning.evaluation.settings import Settings
from cove_lightning.report.report import Report


def evaluate(
    embeddings: Any,
    identities: Any,
    *,
    far: float | Sequence[float] | None = None,
    num_calibration: int | None = None,
    draws: int = 100,
    score: str = "cosine",
    rules: str | Sequence[str] = DEFAULT_RULES,
    confidence: float | None = None,
    probe_in_calibration: bool = False,
    split: str = "random",
    calibration: Sequence[Any] | Mapping[str, Any] | None = None,
    cohort: float | Sequence[Any] | Mapping[str, Any] | None = None,
    cohort_top_k: int | None = None,
    groups: Any = None,
    sample_ids: Any = None,
    sides: Any = None,
    sessions: Any = None,
    template_size: int | None = None,
    per_group: bool = False,
    fpir: float | Sequence[float] | None = None,
    gallery_size: int | None = None,
    metrics: str | Sequence[str] = (),
    target_prior: float = 0.01,
    miss_cost: float = 1.0,
    false_accept_cost: float = 1.0,
    trials: Sequence[Any] | None = None,
    ignore_identities: Sequence[int | str] | None = None,
    diagnostics: bool = False,
    seed: int = 0,
    encoder: Any = None,
    check_overlap: bool = True,
) -> Report:
    """Measure the TAR that embeddings reach at guaranteed FARs.

    Args:
        embeddings: A tensor or array of shape `(samples, width)`. Products run on its device.
        identities: An integer or string for each row. None gives the figures of `trials` alone.
        far: One FAR or several. By default, those of 1e-1 to 1e-6 that are in reach.
        num_calibration: Calibration identities in each draw. By default half of all, or under the fixed and group
            splits the whole calibration side; 2,000 at most.
        draws: How many calibration sets to average over.
        score: `cosine`, `whitened`, `csls` or `snorm`. All but the first take a cohort.
        rules: The rules to run beside `cove`, or `"all"`.
        confidence: Keep the FAR of a single calibration set with this probability, not only on average. It adds
            the rule `cove_capped`, which keeps that promise, most often with more matches.
        probe_in_calibration: Use the stricter rule that still holds when the probe's identity is in calibration.
        split: `random`, `fixed` (needs `calibration`) or `group` (needs `groups`).
        calibration: The `(embeddings, identities)` pool of the fixed split, or a mapping with those keys and
            any of `sample_ids`, `groups` and `sides`.
        cohort: Such a pool, its embeddings alone, or the share of identities to hold out. Cohort scores take 0.2
            by default.
        cohort_top_k: For `snorm`, use only each sample's k highest cohort scores.
        groups: A category for each row, for results by group.
        sample_ids: An id for each row. Draws then depend on ids and not on embeddings, and repeats count once.
        sides: `probe` or `reference` for each row, where the two are unlike. `query` and `gallery` mean the same.
        sessions: A camera, video or recording for each row. A genuine trial then crosses sessions.
        template_size: Make each identity's reference the mean of this many of its samples.
        per_group: Calibrate each group by itself, so that the FAR holds within each.
        fpir: Also evaluate a search of a gallery, in which this share of strangers may get a match.
        gallery_size: The identities that each such gallery enrols. By default half of all.
        metrics: The standard metrics to put in `report.metrics`, which carry no guarantee: `"all"`, or any of `tar`,
            `eer`, `min_dcf`, `rank1` and `map`. Beyond those five there are `map_at_r` and any `rank<k>`.
        target_prior: For `min_dcf`, the share of trials that are true matches.
        miss_cost: For `min_dcf`, the cost of a missed match.
        false_accept_cost: For `min_dcf`, the cost of a false accept.
        trials: A fixed list, as `(probe rows, reference rows, same or not)` and optionally each trial's fold. Its
            figures go in `report.trials`, and change no others.
        ignore_identities: Labels that name nobody, such as -1. Their rows are left out.
        diagnostics: Also find look-alikes, the worst impostor pairs and likely label errors.
        seed: Picks the draws. The global random state is neither read nor changed.
        encoder: The `Encoder` that made the embeddings, or its `description`, for the report to name. By default it
            is the one that the result of `load_embeddings` records.
        check_overlap: Look for identities that are recorded as having trained the encoder. With any, the report
            promises no FAR. Switch it off if other identities merely have the same labels.

    Returns:
        A `Report`, whose `result(far)` has the TAR at each FAR.

    Raises:
        ValueError: If the data or an option is unusable. An unreachable FAR is a row of the report, not an error.

    Warns:
        GuaranteeWarning: If the identities that are tried are clearly unlike those that calibrate, or if any
            trained the `encoder`.
        InputWarning: If labels or rows look wrong, or are left out.

    Example:
        >>> import torch
        >>> identities = torch.arange(30).repeat(2)
        >>> result = evaluate(torch.eye(30)[identities], identities, far=1e-2).result(1e-2)
        >>> result.tar, result.measured_far, round(result.level, 4)
        (1.0, 0.0, 0.0074)
    """
    settings = Settings.from_arguments(locals())
    inputs = read_inputs(
        settings,
        embeddings,
        identities,
        calibration=calibration,
        cohort=cohort,
        trials=trials,
        encoder=encoder,
        check_overlap=check_overlap,
        sample_ids=sample_ids,
        groups=groups,
        sides=sides,
        sessions=sessions,
    )
    report = make_report(inputs, settings).report
    warn_all(warnings_in(report, inputs.origin))
    return report


def sweep(embeddings: Any, identities: Any, *, num_calibration: Sequence[int], **settings: Any) -> list[Report]:
    """Measure the TAR that embeddings reach at guaranteed FARs, for several sizes of calibration set.

    Args:
        embeddings: A tensor or array of shape `(samples, width)`.
        identities: An integer or string for each row.
        num_calibration: The sizes, in identities.
        **settings: Any other option of `evaluate`.

    Returns:
        A `Report` for each size, in the order given.

    Raises:
        ValueError: If the data or an option is unusable, or a size is more than the data allows.
    """
    sizes = [
        options.check_integer("num_calibration", size, 1, options.MAX_CALIBRATION)
        for size in options.as_list(num_calibration)
    ]
    # The largest size is the one that the data may not allow, so it goes first.
    reports = {
        size: evaluate(embeddings, identities, num_calibration=size, **settings)
        for size in sorted(set(sizes), reverse=True)
    }
    return [reports[size] for size in sizes]

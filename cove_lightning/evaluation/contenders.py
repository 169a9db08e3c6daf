"""Several encoders or scores on the same draws, with an interval on each difference."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from inspect import signature
from itertools import combinations, product
from typing import Any

import numpy as np
import torch
from scipy.special import ndtri

from cove_lightning.core import devices, options
from cove_lightning.core.encoder_match import description_of
from cove_lightning.core.options import DEFAULT_COHORT_SHARE
from cove_lightning.core.rows import ids_from_embeddings
from cove_lightning.core.scoring.scores import needs_cohort
from cove_lightning.deploy.arguments import common_encoder
from cove_lightning.evaluation.api import (
    data_of_call,
    evaluate,
    run,
    told_doubts,
    warn_of_inputs,
    warn_of_remarks,
    with_provenance,
)
from cove_lightning.evaluation.measurements import Measurements, Rate
from cove_lightning.evaluation.measuring import measure
from cove_lightning.evaluation.protocol import Protocol, RowsByRole
from cove_lightning.evaluation.settings import Settings
from cove_lightning.evaluation.standard.trial_list import TrialList
from cove_lightning.evaluation.summary import summarise
from cove_lightning.overlap.record import look_up
from cove_lightning.report.comparison import Comparison
from cove_lightning.report.figures import COVERAGE
from cove_lightning.report.gaps import Difference, Gate, SearchDifference, allowed_drop
from cove_lightning.report.overlap import with_encoder
from cove_lightning.report.records import Code
from cove_lightning.report.report import Report


def compare(
    embeddings: Any,
    identities: Any,
    *,
    score: str | Sequence[str] = "cosine",
    calibration: Sequence[Any] | Mapping[str, Any] | None = None,
    cohort: float | Sequence[Any] | Mapping[str, Any] | None = None,
    groups: Any = None,
    sample_ids: Any = None,
    baseline: str | None = None,
    max_drop: float | None = None,
    encoder: Any = None,
    check_overlap: bool = True,
    **settings: Any,
) -> Comparison:
    """Rank encoders or scores by TAR on the same draws.

    Args:
        embeddings: A mapping from names to embeddings of shape `(samples, width)`, of the same samples in the same
            order; or one such matrix, to compare scores.
        identities: An integer or string for each row.
        score: One or several of `cosine`, `whitened`, `csls` and `snorm`. Each encoder is run with each.
        calibration: The `(embeddings, identities)` pool of the fixed split, with its embeddings by name too.
        cohort: A pool of that form, or the share of identities to hold out. It is held out for every score.
        groups: A category for each row, for results by group.
        sample_ids: An id for each row. Draws then depend on ids and not on embeddings, and repeats count once.
        baseline: The name of one contender, against which the result's `gate` judges the others.
        max_drop: The most by which a contender's TAR may be lower, by the end of its interval. By default it is 0.
        encoder: The `Encoder` or its `description`; beside embeddings by name, a mapping from any of those names.
        check_overlap: Look for identities that trained one of those encoders. A gate refuses them, and otherwise that
            contender's report promises no FAR.
        **settings: Any other option of `evaluate`.

    Returns:
        A `Comparison`, with each contender's report and an interval on every difference.

    Raises:
        ValueError: If there are fewer than two contenders, or the data or an option is unusable.
    """
    named = isinstance(embeddings, Mapping)

    def own(pool: Any, name: str) -> Any:
        if not named or not options.holds_rows(pool):
            return pool
        by_name = pool.get("embeddings") if isinstance(pool, Mapping) else pool[0]
        if not isinstance(by_name, Mapping) or name not in by_name:
            raise ValueError(f"A calibration or cohort pool needs embeddings by name too, and has none for {name!r}.")
        return {**pool, "embeddings": by_name[name]} if isinstance(pool, Mapping) else (by_name[name], *pool[1:])

    call = signature(evaluate).bind(embeddings, identities, groups=groups, sample_ids=sample_ids, **settings).arguments
    checked = Settings.from_arguments(call | {"cohort": cohort}, cohort_top_k=None)
    roles = {
        str(name): {"embeddings": matrix, "calibration": own(calibration, name), "cohort": own(cohort, name)}
        for name, matrix in (embeddings if named else {"": embeddings}).items()
    }
    given = {name: data_of_call(call | each) for name, each in roles.items()}
    stated = _descriptions(encoder if named or encoder is None else {"": encoder}, given)
    descriptions = {name: common_encoder(stated.get(name), **each) for name, each in roles.items()}
    first = next((data for data, _ in given.values()), None)
    warn_of_inputs(first.absent(checked.ignore_identities) if first else ())
    scores = by_score(checked, options.as_list(score), settings.get("cohort_top_k"))
    looked_up = first.identities() if first and check_overlap else ()
    if baseline is not None:
        require_untrained(descriptions, set(looked_up) - set(checked.ignore_identities or ()))
    comparison = compare_rows(
        {name: data for name, (data, _) in given.items() if data},
        scores,
        trials={name: listed for name, (_, listed) in given.items() if listed},
        baseline=baseline,
        max_drop=max_drop,
    )
    warn_of_inputs(next(iter(comparison.reports.values())).data_warnings)
    for name, description in descriptions.items():
        doubts = told_doubts(*roles[name].values())
        for each in scores:
            label = contender_name(name, each.score, len(given), len(scores))
            report = with_encoder(comparison.reports[label], description, looked_up)
            comparison.reports[label] = with_provenance(report, roles[name]["embeddings"], doubts)
    for name, report in comparison.reports.items():
        warn_of_remarks(report, f"For {name}: ")
    return comparison


def _descriptions(encoders: Any, names: Collection[str]) -> dict[str, dict[str, Any]]:
    """The descriptions of some of the encoders that are compared, by their names."""
    if encoders is None:
        return {}
    if not isinstance(encoders, Mapping) or not set(map(str, encoders)).issubset(names):
        raise ValueError(f"Give `encoder` by name too, as a mapping from any of {', '.join(names)}.")
    return {str(name): description_of(each) for name, each in encoders.items()}


def require_untrained(descriptions: Mapping[str, Mapping[str, Any] | None], identities: Collection[str]) -> None:
    """Refuse to judge a gate on identities that trained one of its encoders, which could pass a worse model."""
    for name, description in descriptions.items():
        if overlap := look_up(description, identities):
            raise ValueError(f"The gate cannot judge {name or 'this encoder'}. {overlap}")


def by_score(settings: Settings, scores: Sequence[str], cohort_top_k: int | None) -> list[Settings]:
    """Settings for each score that share their draws. `cohort_top_k` applies to `snorm` alone."""
    scores = list(dict.fromkeys(options.check_choice("score", score, options.SCORES) for score in scores))
    if settings.cohort is None and any(map(needs_cohort, scores)):
        settings = replace(settings, cohort=DEFAULT_COHORT_SHARE)
    return [
        replace(settings, score=score, cohort_top_k=cohort_top_k if score == "snorm" or "snorm" not in scores else None)
        for score in scores
    ]


def compare_rows(
    encoders: Mapping[str, RowsByRole],
    scores: Sequence[Settings],
    *,
    trials: Mapping[str, TrialList] | None = None,
    baseline: str | None = None,
    max_drop: float | None = None,
) -> Comparison:
    """`compare`, on checked data and the settings of each score. `trials` are by encoder too, and may stand alone."""
    trials = trials or {}
    contenders = encoders or trials
    if len(contenders) * len(scores) < 2:
        raise ValueError("A comparison needs at least two encoders or two scores.")
    names = [
        contender_name(encoder, each.score, len(contenders), len(scores))
        for encoder, each in product(contenders, scores)
    ]
    drop = allowed_drop(baseline, max_drop, names)
    aligned = _with_common_ids(encoders) if encoders else {}
    reports, measured = {}, {}
    for name, (encoder, settings) in zip(names, product(contenders, scores), strict=True):
        if not encoders:
            reports[name] = run(None, replace(settings, cohort=None), trials=trials[encoder])
            continue
        work = partial(_measured_on, aligned[encoder], settings, trials.get(encoder))
        measured[name], report = devices.run_scoring(aligned[encoder].device, work)
        reports[name] = report
        if report.mistakes and aligned[encoder].embeddings.sample_ids != encoders[encoder].embeddings.sample_ids:
            reports[name] = replace(report, mistakes=report.mistakes.without_ids())  # those were made up here
    first = next(iter(measured.values()), Measurements())
    differences: list[Difference] = []
    for far in first.reweighted:
        cove = scores[0].cove(far)
        tars = {name: (each.figures[cove].tar, each.reweighted[far].tars) for name, each in measured.items()}
        differences += [Difference(far, *gap) for gap in _gaps(tars)]
    search_differences: list[SearchDifference] = []
    for rule, figures in first.searches.items():
        if rule.fpir in (scores[0].fpir or ()) and figures.reweighted is not None:
            dirs = {name: (each.searches[rule].dir, each.searches[rule].reweighted) for name, each in measured.items()}
            search_differences += [SearchDifference(rule.fpir, *gap) for gap in _gaps(dirs)]
    fars = list(dict.fromkeys(row.far for row in reports[names[0]].results))
    over_far = [name for name, report in reports.items() if Code.OVER_LEVEL in report.warning_codes]
    return Comparison(
        gate=None if baseline is None else Gate.over(differences, names, fars, baseline, drop, over_far),
        reports=reports,
        differences=differences,
        search_differences=search_differences,
        coverage=COVERAGE,
        format_version=max(report.format_version for report in reports.values()),
    )


def _measured_on(
    data: RowsByRole, settings: Settings, trials: TrialList | None, device: torch.device
) -> tuple[Measurements, Report]:
    protocol = Protocol(data.to(device), settings)
    measured = measure(protocol, reweight=True, trials=trials and trials.to(device))
    return measured, summarise(protocol, measured)


def contender_name(encoder: str, score: str, encoders: int, scores: int) -> str:
    """Whichever of the encoder and the score vary."""
    return score if encoders == 1 else encoder if scores == 1 else f"{encoder}, {score}"


def _with_common_ids(encoders: Mapping[str, RowsByRole]) -> dict[str, RowsByRole]:
    """Draws follow sample ids. Rows without any get one from all the encoders' embeddings of them."""
    result = dict(encoders)
    for role, first in next(iter(encoders.values())).present().items():
        if first.sample_ids is not None or len(encoders) == 1:
            continue
        batches = {name: getattr(data, role) for name, data in encoders.items()}
        ids = ids_from_embeddings(list(batches.values()))
        for name, batch in batches.items():
            result[name] = replace(result[name], **{role: replace(batch, sample_ids=ids, ids_are_made=True)})
    return result


def _gaps(rates: Mapping[str, tuple[Rate, Any]]) -> Iterator[tuple[str, str, float, float | None, float | None]]:
    """From each contender's rate by draw and by reweighting: of each two, which is ahead, by how much, and the ends."""
    means = {name: rate.mean or 0.0 for name, (rate, _) in rates.items()}
    for better, worse in combinations(sorted(means, key=means.__getitem__, reverse=True), 2):
        (high, high_reweighted), (low, low_reweighted) = rates[better], rates[worse]
        gap = means[better] - means[worse]
        error = Rate(high.by_draw - low.by_draw, float(np.std(high_reweighted - low_reweighted, ddof=1))).error
        reach = None if error is None else float(ndtri((1 + COVERAGE) / 2)) * error
        yield better, worse, gap, None if reach is None else gap - reach, None if reach is None else gap + reach

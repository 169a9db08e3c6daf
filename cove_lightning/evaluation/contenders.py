"""Several encoders or scores on the same draws, with an interval on each difference."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from inspect import signature
from itertools import combinations, product
from typing import Any

import numpy as np
from scipy.special import ndtri

from cove_lightning.core import options
from cove_lightning.core.options import DEFAULT_COHORT_SHARE
from cove_lightning.core.rows import ids_from_embeddings
from cove_lightning.core.scoring.scores import needs_cohort
from cove_lightning.core.warning_classes import warn_all
from cove_lightning.evaluation.api import (
    evaluate,
)
from cove_lightning.evaluation.inputs import Inputs, read_inputs
from cove_lightning.evaluation.measurements import Rate
from cove_lightning.evaluation.protocol import RowsByRole
from cove_lightning.evaluation.reporting import Effort, make_report, warnings_in
from cove_lightning.evaluation.settings import Settings
from cove_lightning.report.comparison import Comparison
from cove_lightning.report.figures import COVERAGE
from cove_lightning.report.gaps import Difference, Gate, SearchDifference, allowed_drop
from cove_lightning.report.records import Code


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
    signature(evaluate).bind(embeddings, identities, **settings)  # an unknown option raises as it would there
    shared = Settings.from_arguments(settings | {"cohort": cohort, "cohort_top_k": None})
    if isinstance(embeddings, Mapping):
        by_name = {
            str(name): (matrix, _pool_of(calibration, name), _pool_of(cohort, name))
            for name, matrix in embeddings.items()
        }
        encoders = _encoders_by_name(encoder, by_name)
    else:
        by_name = {"": (embeddings, calibration, cohort)}
        encoders = {"": encoder}
    inputs = {
        name: read_inputs(
            shared,
            matrix,
            identities,
            calibration=own_calibration,
            cohort=own_cohort,
            trials=settings.get("trials"),
            encoder=encoders.get(name),
            check_overlap=check_overlap,
            sample_ids=sample_ids,
            groups=groups,
            sides=settings.get("sides"),
            sessions=settings.get("sessions"),
        )
        for name, (matrix, own_calibration, own_cohort) in by_name.items()
    }
    scores = settings_by_score(shared, options.as_list(score), settings.get("cohort_top_k"))
    comparison = compare_inputs(inputs, scores, baseline=baseline, max_drop=max_drop)
    found = []
    for name, (encoder_name, _) in name_contenders(inputs, scores).items():
        found += warnings_in(comparison.reports[name], inputs[encoder_name].origin, f"For {name}: ")
    warn_all(found)
    return comparison


def _pool_of(pool: Any, name: Any) -> Any:
    """Return one encoder's part of a calibration or cohort pool whose embeddings are given by name."""
    if not options.holds_rows(pool):
        return pool
    by_name = pool.get("embeddings") if isinstance(pool, Mapping) else pool[0]
    if not isinstance(by_name, Mapping) or name not in by_name:
        raise ValueError(f"A calibration or cohort pool needs embeddings by name too, and has none for {name!r}.")
    own = by_name[name]
    return {**pool, "embeddings": own} if isinstance(pool, Mapping) else (own, *pool[1:])


def _encoders_by_name(encoders: Any, names: Collection[str]) -> dict[str, Any]:
    if encoders is None:
        return {}
    if not isinstance(encoders, Mapping) or not set(map(str, encoders)).issubset(names):
        raise ValueError(f"Give `encoder` by name too, as a mapping from any of {', '.join(names)}.")
    return {str(name): each for name, each in encoders.items()}


def settings_by_score(settings: Settings, scores: Sequence[str], cohort_top_k: int | None) -> list[Settings]:
    """Return settings for each score, all with the same draws. `cohort_top_k` applies to `snorm` alone."""
    scores = list(dict.fromkeys(options.check_choice("score", score, options.SCORES) for score in scores))
    if settings.cohort is None and any(map(needs_cohort, scores)):
        settings = replace(settings, cohort=DEFAULT_COHORT_SHARE)
    return [
        replace(settings, score=score, cohort_top_k=cohort_top_k if score == "snorm" or "snorm" not in scores else None)
        for score in scores
    ]


def name_contenders(encoders: Collection[str], scores: Sequence[Settings]) -> dict[str, tuple[str, Settings]]:
    """Pair each encoder with each score's settings, under a name that says whichever of the two varies."""
    contenders = {}
    for encoder, settings in product(encoders, scores):
        parts = [encoder] * (len(encoders) > 1) + [settings.score] * (len(scores) > 1)
        contenders[", ".join(parts)] = encoder, settings
    return contenders


def compare_inputs(
    inputs: Mapping[str, Inputs],
    scores: Sequence[Settings],
    *,
    baseline: str | None = None,
    max_drop: float | None = None,
) -> Comparison:
    """Evaluate each encoder's checked inputs under each score's settings, and compare the results."""
    contenders = name_contenders(inputs, scores)
    names = list(contenders)
    if len(names) < 2:
        raise ValueError("A comparison needs at least two encoders or two scores.")
    drop = allowed_drop(baseline, max_drop, names)
    for encoder, each in inputs.items():
        if baseline is not None and each.origin.overlap:  # it could pass a worse model
            raise ValueError(f"The gate cannot judge {encoder or 'this encoder'}. {each.origin.overlap}")
    rows = _with_common_ids({encoder: each.rows for encoder, each in inputs.items() if each.rows})
    reports, measured = {}, {}
    for name, (encoder, settings) in contenders.items():
        given = inputs[encoder]
        if given.rows is None:  # no share can be held out without identities
            settings = replace(settings, cohort=None)
        evaluation = make_report(replace(given, rows=rows.get(encoder)), settings, Effort.COMPARISON)
        report, measured[name] = evaluation.report, evaluation.measured
        if report.mistakes and given.rows and rows[encoder].embeddings.ids_are_made:
            report = replace(report, mistakes=report.mistakes.without_ids())
        reports[name] = report
    first = measured[names[0]]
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


def _with_common_ids(encoders: Mapping[str, RowsByRole]) -> dict[str, RowsByRole]:
    """Give rows without sample ids the same ids under every encoder, so that all encoders get the same draws."""
    result = dict(encoders)
    roles = next(iter(encoders.values())).present() if len(encoders) > 1 else {}
    for role, first in roles.items():
        if first.sample_ids is not None:
            continue
        batches = {name: getattr(data, role) for name, data in encoders.items()}
        ids = ids_from_embeddings(list(batches.values()))
        for name, batch in batches.items():
            result[name] = replace(result[name], **{role: replace(batch, sample_ids=ids, ids_are_made=True)})
    return result


def _gaps(rates: Mapping[str, tuple[Rate, Any]]) -> Iterator[tuple[str, str, float, float | None, float | None]]:
    """Yield, for each two contenders, the better one, the worse one, the gap between them and its interval.

    Args:
        rates: For each contender, its rate in each draw and its rate under each reweighting of the identities.
    """
    means = {name: rate.mean or 0.0 for name, (rate, _) in rates.items()}
    for better, worse in combinations(sorted(means, key=means.__getitem__, reverse=True), 2):
        (high, high_reweighted), (low, low_reweighted) = rates[better], rates[worse]
        gap = means[better] - means[worse]
        error = Rate(high.by_draw - low.by_draw, float(np.std(high_reweighted - low_reweighted, ddof=1))).error
        reach = None if error is None else float(ndtri((1 + COVERAGE) / 2)) * error
        yield better, worse, gap, None if reach is None else gap - reach, None if reach is None else gap + reach

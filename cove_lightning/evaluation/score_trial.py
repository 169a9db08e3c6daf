"""A small separate run of the cosine and the whitened score, so that the report's advice on them is measured."""

import warnings
from dataclasses import replace

import numpy as np

from cove_lightning.core.intake import build_population
from cove_lightning.core.options import DEFAULT_COHORT_SHARE
from cove_lightning.core.scoring.scores import Score, Whitened
from cove_lightning.evaluation.measuring import measure_tar
from cove_lightning.evaluation.protocol import Protocol, RowsByRole
from cove_lightning.evaluation.settings import Settings
from cove_lightning.report.records import Result, ScoreTrial

# A quarter of the samples have a sixteenth of the pairs. Below LEAST_SAMPLES, fixed costs take most of the time.
SHARE_OF_SAMPLES, LEAST_SAMPLES, MOST_SAMPLES = 0.25, 2500, 10_000
LEAST_OF_EACH = 3
MOST_DRAWS = 10
# Keep this many times the identities that the FAR needs. With 40% calibrating, several pairs then set the threshold.
IDENTITY_MARGIN = 8


def compare_scores(protocol: Protocol, row: Result | None) -> ScoreTrial | None:
    """Measure the TAR of both scores at the FAR of `row`, on a part of the data.

    It returns None unless the evaluation uses the cosine without a cohort, and the data allows both scores.
    """
    settings = protocol.settings
    if row is None or settings.score != Score.name or protocol.cohort_identities:
        return None
    small = replace(
        settings,
        far=(row.far,),
        rules=(),
        draws=min(settings.draws, MOST_DRAWS),
        cohort=DEFAULT_COHORT_SHARE,
        num_calibration=None,
        fpir=None,
        gallery_size=None,
        ignore_identities=None,
    )
    data = _part_of(protocol, IDENTITY_MARGIN * row.identities_needed)
    tars = {}
    for score in (Whitened.name, Score.name):
        if (tar := _tar(data, replace(small, score=score), protocol.size, row.far)) is None:
            return None
        tars[score] = tar
    samples = sum(map(len, data.present().values()))
    return ScoreTrial(far=row.far, samples=samples, draws=small.draws, **tars)


def _tar(data: RowsByRole, settings: Settings, most_calibrating: int, far: float) -> float | None:
    """Return COVE's TAR, or None if too few identities are left or the score cannot take these embeddings."""
    try:
        with warnings.catch_warnings(action="ignore"):  # the user did not ask for this run
            protocol = Protocol(data, settings)
    except ValueError:
        return None
    protocol.size = min(protocol.size, most_calibrating)
    return measure_tar(protocol, [settings.cove(far)]).tar(settings.cove(far))


def _part_of(protocol: Protocol, least_identities: int) -> RowsByRole:
    """Pick a seeded part of the rows: first fewer samples of each identity, and then fewer identities."""
    settings, given = protocol.settings, protocol.rows_by_role
    samples = build_population(given, settings.seed).population if settings.template_size else protocol.population
    most = int(np.clip(SHARE_OF_SAMPLES * len(samples), LEAST_SAMPLES, MOST_SAMPLES))
    turns_within_limit = int(np.searchsorted(np.bincount(samples.place_in_run).cumsum(), most, side="right"))
    kept = samples.place_in_run < max(turns_within_limit, LEAST_OF_EACH + (settings.template_size or 0))
    if not settings.per_group:  # each group needs all the identities that it has
        within_limit = int(np.searchsorted(np.bincount(samples.identity[kept]).cumsum(), most, side="right"))
        kept &= samples.identity < max(within_limit, least_identities)
    role, row = samples.role[samples.identity[kept]], samples.row_in_role[samples.rows[kept]]
    return RowsByRole(**{name: rows[row[role == name].tolist()] for name, rows in given.items()})

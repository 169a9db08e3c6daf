"""Several encoders or scores on the same draws, with an interval on each difference."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np
from scipy.special import ndtri

from cove_lightning.core import hashing, options
from cove_lightning.core.scores import needs_cohort
from cove_lightning.evaluation.api import cohort_share, make_pools
from cove_lightning.evaluation.engine import Engine, Progress
from cove_lightning.evaluation.impostors import Ladder
from cove_lightning.evaluation.protocol import Pools, Protocol
from cove_lightning.evaluation.series import Estimate
from cove_lightning.evaluation.settings import DEFAULT_COHORT_SHARE, Settings
from cove_lightning.evaluation.summary import summarise
from cove_lightning.report.comparison import Comparison, Difference

RESAMPLES = 200
COVERAGE = 0.95


@dataclass(frozen=True)
class _Tars:
    """One contender's TAR at one FAR: in each draw, and under each reweighting of the identities."""

    mean: float
    by_draw: np.ndarray
    resampled: np.ndarray


def compare(
    embeddings: Any,
    identities: Any,
    *,
    score: str | Sequence[str] = "cosine",
    calibration: Sequence[Any] | None = None,
    cohort: float | Sequence[Any] | None = None,
    groups: Any = None,
    sample_ids: Any = None,
    **settings: Any,
) -> Comparison:
    """Rank encoders or scores by TAR on the same draws. Takes every option of `evaluate`.

    Args:
        embeddings: A mapping from names to embeddings of the same samples in the same order; or one matrix, to
            compare scores.
        identities: An integer or string for each row.
        score: One score or several. Each encoder is run with each.
        calibration: As in `evaluate`, with a mapping like `embeddings` as its first item.
        cohort: Likewise, or a share. If any score needs a cohort, it is held out for all.
    """
    named = isinstance(embeddings, Mapping)

    def own(pool: Any, name: str) -> Any:
        if not named or not isinstance(pool, tuple | list):
            return pool
        if not isinstance(pool[0], Mapping) or name not in pool[0]:
            raise ValueError(f"A calibration or cohort pool needs embeddings by name too, and has none for {name!r}.")
        return (pool[0][name], *pool[1:])

    checked = Settings.of(cohort=cohort_share(cohort), **{**settings, "cohort_top_k": None})
    encoders = {
        str(name): make_pools(matrix, identities, sample_ids, groups, own(calibration, name), own(cohort, name))
        for name, matrix in (embeddings if named else {"": embeddings}).items()
    }
    return compare_pools(encoders, options.listed(score), replace(checked, cohort_top_k=settings.get("cohort_top_k")))


def compare_pools(
    encoders: Mapping[str, Pools], scores: Sequence[str], settings: Settings, progress: Progress = iter
) -> Comparison:
    """`compare`, on checked data. `settings.cohort_top_k` applies to `snorm` alone."""
    scores = list(dict.fromkeys(options.choice("score", score, options.SCORES) for score in scores))
    if len(encoders) * len(scores) < 2:
        raise ValueError("A comparison needs at least two encoders or two scores.")
    top_k = options.cohort_top_k("snorm" if "snorm" in scores else scores[0], settings.cohort_top_k)
    if settings.cohort is None and any(map(needs_cohort, scores)):
        settings = replace(settings, cohort=DEFAULT_COHORT_SHARE)

    reports, tars = {}, {}
    for encoder, pools in _with_common_ids(encoders).items():
        for score in scores:
            name = contender_name(encoder, score, len(encoders), len(scores))
            own = replace(settings, score=score, cohort_top_k=top_k if score == "snorm" else None)
            engine = Engine(Protocol(pools, own), progress=progress)
            reports[name], tars[name] = summarise(engine), _resampled_tars(engine)
    differences = [
        _difference(far, one, other, tars[one][far], tars[other][far])
        for far in next(iter(tars.values()))
        for one, other in combinations(sorted(tars, key=lambda name: -tars[name][far].mean), 2)
    ]
    return Comparison(reports=reports, differences=differences, coverage=COVERAGE)


def contender_name(encoder: str, score: str, encoders: int, scores: int) -> str:
    """Whichever of the encoder and the score vary."""
    return score if encoders == 1 else encoder if scores == 1 else f"{encoder}, {score}"


def _with_common_ids(encoders: Mapping[str, Pools]) -> dict[str, Pools]:
    """Draws follow sample ids. Rows without any get one from all the encoders' embeddings of them."""
    result = dict(encoders)
    for role, first in vars(next(iter(encoders.values()))).items():
        if first is None or first.sample_ids is not None or len(encoders) == 1:
            continue
        batches = {name: getattr(pools, role) for name, pools in encoders.items()}
        keys = np.sum([hashing.mix(hashing.row_keys(each.vectors.cpu().numpy())) for each in batches.values()], axis=0)
        copies: dict[tuple[str, int], int] = {}
        ids = []
        for row in zip(first.identities, keys.tolist(), strict=True):
            copies[row] = copies.get(row, 0) + 1
            ids.append(f"{row[1]:016x}-{copies[row]}")
        for name, batch in batches.items():
            result[name] = replace(result[name], **{role: replace(batch, sample_ids=ids)})
    return result


def _resampled_tars(engine: Engine) -> dict[float, _Tars]:
    """How the TAR moves when identities are reweighted, both as genuine trials and as the tail that sets the bar.

    Each draw keeps its place in the impostor tail, and the reweighted tail gives the score at that place. Hub loads
    are left out here: they shift the TAR, but hardly its variation.
    """
    protocol, tars = engine.protocol, {}
    fars = {far: mean for far in engine.reachable if (mean := engine.tar(far)) is not None}
    if not fars or engine.ladder is None:
        return {}
    genuine = engine.genuine
    tail_side = protocol.calibrating if len(protocol.calibrating) > 1 else protocol.tried
    ladder = engine.ladder if np.array_equal(tail_side, protocol.tried) else Ladder(protocol, tail_side)
    genuine_weights = 1 / genuine.pair_counts[np.searchsorted(genuine.members, genuine.probe_identity)]
    for far, mean in fars.items():
        series = engine.series["cove", far]
        pool = ladder.reaching(far, series.thresholds.min())
        places = pool.cumulative_far[[pool.above(threshold).end for threshold in series.thresholds]]
        pool = ladder.holding(far, min(1, 2 * places.max()))
        end = int(np.searchsorted(pool.cumulative_far, 4 * places.max())) + 100
        passed = np.searchsorted(-genuine.scores, -np.r_[pool.scores[: end + 1], pool.floor])
        resampled = np.empty(RESAMPLES)
        for index in range(RESAMPLES):
            # Exponential weights, by identity key, so that every contender sees the same ones.
            uniform = (hashing.salted(protocol.samples.keys, "reweight", index) + 0.5) / 2.0**64
            weight = -np.log(uniform)
            members = weight[pool.members]
            tail = np.cumsum(
                pool.weights[:end] * weight[pool.probe_identity[:end]] * weight[pool.reference_identity[:end]]
            )
            bars = np.searchsorted(tail, places * (members.sum() ** 2 - (members**2).sum()) / 2, side="right")
            accepted = np.r_[0, np.cumsum(genuine_weights * weight[genuine.probe_identity])]
            resampled[index] = accepted[passed[bars]].mean() / weight[genuine.members].sum()
        tars[far] = _Tars(mean, series.tar, resampled)
    return tars


def _difference(far: float, better: str, worse: str, high: _Tars, low: _Tars) -> Difference:
    error = Estimate.of(high.by_draw - low.by_draw, float(np.std(high.resampled - low.resampled, ddof=1))).error
    gap = high.mean - low.mean
    reach = None if error is None else float(ndtri((1 + COVERAGE) / 2)) * error
    return Difference(
        far, better, worse, gap, None if reach is None else gap - reach, None if reach is None else gap + reach
    )

"""How far a TAR would move with other identities, to first order.

An identity affects the TAR through its genuine trials, and through its impostor pairs, which set the threshold.
`reweighting` resamples the same variation, but takes hundreds of passes over the tail where this takes one.

It is the delta method. With t_i the TAR of identity i among n, and f_i its influence on the log FAR at the threshold:

    own_i = (t_i - mean t) / sqrt(n (n - 1))
    variance = sum own_i^2 + s^2 r sum f_i^2 - 2 s sum own_i f_i

s is the slope of the TAR in the log FAR, and r the identities that f is measured on over those that calibrate. Where a
split keeps the two apart, the last term is zero, and the noise of the pool's single pairs is added to r sum f_i^2. With
p_i = own_i - s sqrt(r) f_i, the degrees of freedom are (sum p_i^2)^2 / sum p_i^4.
"""

import numpy as np

from cove_lightning.core.trial_pairs import identity_pairs
from cove_lightning.evaluation.calibration_cells import Cell
from cove_lightning.evaluation.engine.scored_trials import GenuineTrials, ImpostorTrials
from cove_lightning.evaluation.engine.series import Series
from cove_lightning.evaluation.measurements import Variation

# The slope of the TAR is taken over this range of the log FAR on each side, within which a single pair counts little.
LEAST_SPAN, MOST_SPAN = 0.2, 1.0
LEAST_FREEDOM = 2.0


def variation(cell: Cell, series: Series) -> Variation | None:
    """Return the standard error that the choice of identities gives one rule's mean TAR, or None without a TAR."""
    seen = series.member_draws > 0
    if not (count := int(seen.sum())):
        return None
    rates = series.member_tar_sums[seen] / series.member_draws[seen]
    own = np.zeros(len(cell.population.names))
    own[series.genuine.members[seen]] = (rates - rates.mean()) / np.sqrt(count * max(count - 1, 1))
    added, through_threshold = _threshold_variance(cell, series, own) if series.rungs else (0.0, 0.0)
    # Where a few look-alikes make most of the variance, it is known no better than from so few identities.
    squares = (own + through_threshold) ** 2
    freedom = float(squares.sum() ** 2 / np.sum(squares**2)) if squares.any() else count - 1
    return Variation(float(np.sqrt(max(np.sum(own**2) + added, 0))), count, max(freedom, LEAST_FREEDOM))


def _threshold_variance(cell: Cell, series: Series, own: np.ndarray) -> tuple[float, np.ndarray | float]:
    """Return the variance that the threshold adds, with its covariance with `own`, and each identity's term in it."""
    impostors = max(series.rungs, key=lambda rung: len(series.rungs[rung]))
    counts = np.array([impostors.count_above(max(each, impostors.floor)) for each in series.thresholds])
    places = impostors.cumulative_far[counts]
    if not places.any():
        return 0.0, 0.0
    end = int(np.clip(np.searchsorted(impostors.cumulative_far, places.mean()), 1, counts.max()))  # a mean is rounded
    threshold = float(np.nextafter(impostors.scores[end - 1], -np.inf))
    far = impostors.cumulative_far[impostors.count_above(threshold)]
    influences = impostors.influences(threshold) / (len(impostors.members) * far)
    # The rung may hold fewer identities than calibrate, or others.
    ratio = len(impostors.members) / max(len(cell.calibrating), 1)
    relative, shared = ratio * np.sum(influences**2), np.sum(influences * own[impostors.members])
    if cell.settings.split != "random":
        pool = identity_pairs(cell.population.run_counts[cell.calibrating] > 0)
        # The luck of single pairs grows with the square of that ratio.
        relative, shared = relative + max(1 / max(pool, 1) - ratio / impostors.identity_pairs(), 0) / far, 0
    span = float(np.clip(np.sqrt(relative), LEAST_SPAN, MOST_SPAN))
    slope = _slope(series.genuine, impostors, places, span)
    through_threshold = np.bincount(impostors.members, -slope * ratio**0.5 * influences, len(own))
    return float(slope**2 * relative - 2 * slope * shared), through_threshold


def _slope(genuine: GenuineTrials, impostors: ImpostorTrials, places: np.ndarray, span: float) -> float:
    """Return the mean slope of the TAR in the log FAR at the draws' FARs, `places`. It is 0 at a FAR of 0."""
    reached = places[places > 0]
    ends = np.minimum(reached * np.exp([[-span], [span]]), impostors.cumulative_far[-1])
    after = np.searchsorted(impostors.cumulative_far, ends, side="right") - 1
    thresholds = np.where(after < len(impostors), impostors.scores.take(after, mode="clip"), impostors.floor)
    low, high = genuine.cumulative_tar[len(genuine) - np.searchsorted(genuine.scores[::-1], thresholds, side="right")]
    return float(np.sum((high - low) / np.log(ends[1] / ends[0])) / len(places))

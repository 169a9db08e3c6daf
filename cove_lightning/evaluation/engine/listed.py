"""The figures of a fixed list of trials."""

import numpy as np

from cove_lightning.core.scores import Score
from cove_lightning.evaluation.curves import Curve
from cove_lightning.evaluation.engine.separation import Ranked, separation
from cove_lightning.evaluation.engine.usual import read_off
from cove_lightning.evaluation.settings import PAIR_METRICS, Settings
from cove_lightning.evaluation.trial_list import TrialList
from cove_lightning.report.records import ListedTrials, Separation

VALUES_AT_ONCE = 1 << 20


def measure_listed(trials: TrialList, score: Score, settings: Settings) -> tuple[ListedTrials, Separation]:
    """Every trial counts as often as it is listed, whatever the sides, sessions and identities say."""
    units, same = score.units(trials.vectors, trials.is_reference), trials.same
    step = max(VALUES_AT_ONCE // trials.vectors.shape[1], 1)
    parts = (slice(start, start + step) for start in range(0, len(same), step))
    scores = np.concatenate(
        [units[trials.probes[part]].paired(units[trials.references[part]]).cpu().numpy() for part in parts]
    )
    values = read_off(Curve.of(scores[same], scores[~same]), settings, PAIR_METRICS)
    by_fold = [] if trials.folds is None else _accuracies(scores.astype(np.float64), same, trials.folds)
    if by_fold:
        values["accuracy"] = float(np.mean(by_fold))
    listed = ListedTrials(
        metrics=values,
        genuine_pairs=int(same.sum()),
        impostor_pairs=int((~same).sum()),
        folds=len(by_fold),
        accuracy_error=float(np.std(by_fold, ddof=1) / len(by_fold) ** 0.5) if by_fold else None,
    )
    return listed, separation(Ranked.evenly(scores[same]), [Ranked.evenly(scores[~same])], (), units.readable)


def _accuracies(scores: np.ndarray, same: np.ndarray, folds: np.ndarray) -> list[float]:
    """Each fold's accuracy at the threshold that is best on the others: the lowest such, midway between two scores."""
    order = np.argsort(scores)
    scores, same, folds, found = scores[order], same[order], folds[order], []
    for fold in np.unique(folds):
        own, others = folds == fold, scores[folds != fold]
        gains = np.r_[0, np.cumsum(np.where(same[~own], -1, 1))]
        cuts = np.flatnonzero(np.r_[True, np.diff(others) > 0, True])
        thresholds = np.r_[-np.inf, (others[1:] + others[:-1]) / 2, np.inf]
        found.append(float(np.mean((scores[own] > thresholds[cuts[gains[cuts].argmax()]]) == same[own])))
    return sorted(found)  # so that the folds' names and order change no sum

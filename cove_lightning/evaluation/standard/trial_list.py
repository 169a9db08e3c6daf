"""A fixed list of trials, such as VoxCeleb's or LFW's, and its figures."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cove_lightning.core.intake import build_population
from cove_lightning.core.labels import as_labels, factorise
from cove_lightning.core.options import MAX_COHORT
from cove_lightning.core.rows import REFERENCE, Rows, require_same_width
from cove_lightning.core.scoring import exact
from cove_lightning.core.scoring.scores import Score, make_score, needs_cohort
from cove_lightning.core.warning_classes import InputWarning, warn
from cove_lightning.evaluation.engine.explaining import SortedScores, separation
from cove_lightning.evaluation.measurements import Measurements
from cove_lightning.evaluation.settings import PAIR_METRICS, Settings
from cove_lightning.evaluation.standard.curves import Curve, curve_metrics
from cove_lightning.report.records import ListedTrials

VALUES_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class TrialList:
    """Checked trials, with their own quantised rows, so that dropping or reordering rows elsewhere changes nothing.

    Attributes:
        probes, references, same, folds: For each trial its two rows, whether they match, and its fold from 0.
        is_reference: Each row's side, which a cohort score reads.
        cohort: The cohort of a list without identities. Otherwise the evaluation's own is used.
    """

    vectors: Tensor
    probes: np.ndarray
    references: np.ndarray
    same: np.ndarray
    folds: np.ndarray | None = None
    is_reference: np.ndarray | None = None
    cohort: Rows | None = None

    @classmethod
    def from_arguments(
        cls,
        trials: Any,
        vectors: Tensor,
        sides: list[str] | None = None,
        cohort: Rows | None = None,
        sample_ids: Any = None,
    ) -> "TrialList":
        """Check the `trials` argument of `evaluate` against the rows that it refers to."""
        if not isinstance(trials, tuple | list) or len(trials) not in (3, 4):
            found = f"{len(trials):,} parts" if isinstance(trials, tuple | list) else type(trials).__name__
            raise ValueError(
                "`trials` must be a tuple of the probes' rows, the references' rows, whether each pair is a match, "
                f"and optionally each pair's fold; found {found}."
            )
        columns = [np.asarray(each.cpu() if isinstance(each, Tensor) else each) for each in trials[:3]]
        if columns[0].ndim != 1 or len({each.shape for each in columns}) > 1:
            shapes = ", ".join(str(each.shape) for each in columns)
            raise ValueError(f"Each part of `trials` needs one value for each trial; found the shapes {shapes}.")
        same = _checked_labels(columns[2])
        probes, references = (_checked_rows(each, len(vectors)) for each in columns[:2])
        used = np.union1d(probes, references)
        exact.require_directions(vectors[used.tolist()], "embeddings", lambda row: used[row])
        folds = None if len(trials) == 3 or trials[3] is None else _checked_folds(trials[3], len(same))
        own = same & (probes == references)
        if sample_ids is not None:
            samples = factorise(as_labels(sample_ids, "sample_ids", len(vectors)))[1]
            named_alike = np.flatnonzero(same & (samples[probes] == samples[references]))
            own[named_alike] = exact.nearly_equal(vectors, probes[named_alike], references[named_alike])
        if own.any():
            warn(f"Trials that match a sample with itself are left out: {own.sum():,}.", InputWarning)
            probes, references, same = probes[~own], references[~own], _checked_labels(same[~own])
            folds = None if folds is None else folds[~own]
        return cls(vectors, probes, references, same, folds, np.array(sides) == REFERENCE if sides else None, cohort)

    def to(self, device: torch.device) -> "TrialList":
        """Return the same list with its rows on another device."""
        return replace(self, vectors=self.vectors.to(device))

    def build_score(self, settings: Settings) -> Score:
        """Build the score of a list without identities, from which no cohort can be held out."""
        if not needs_cohort(settings.score):
            return Score()
        if self.cohort is None:
            raise ValueError(
                f"The {settings.score} score needs a cohort, and none can be held out of a list without identities. "
                "Give other data as `cohort`."
            )
        require_same_width([self.vectors, self.cohort.vectors])
        population = build_population({"cohort": self.cohort.to(self.vectors.device)}, settings.seed).population
        units = population.sample_evenly(population.identities_in_role("cohort"), MAX_COHORT, MAX_COHORT)
        return make_score(settings.score, population.vectors_and_sides(units)[0], top_k=settings.cohort_top_k)


def _checked_rows(rows: np.ndarray, count: int) -> np.ndarray:
    if rows.dtype.kind not in "iu":
        raise ValueError(f"`trials` names samples by their rows, as whole numbers; found {rows.dtype} values.")
    if len(outside := rows[(rows < 0) | (rows >= count)]):
        raise ValueError(f"`trials` names the row {outside[0]}, but the embeddings have the rows 0 to {count - 1}.")
    return rows.astype(np.int64)


def _checked_labels(labels: np.ndarray) -> np.ndarray:
    if others := [each for each in dict.fromkeys(labels.tolist()) if each not in (0, 1)]:
        raise ValueError(
            f"The third part of `trials` is 1 or True for a match, and else 0 or False; found {others[0]!r}."
        )
    same = labels.astype(bool)
    if same.all() or not same.any():
        raise ValueError(
            f"`trials` needs both matches and pairs of different identities; {same.sum():,} of its {len(same):,} "
            "trials are matches."
        )
    return same


def _checked_folds(folds: Any, count: int) -> np.ndarray:
    names, codes = factorise(as_labels(folds, "the folds of `trials`", count))
    if len(names) < 2:
        raise ValueError("`trials` has one fold, and each fold's threshold comes from the others. Leave the folds out.")
    return codes


def measure_trial_list(trials: TrialList, score: Score, settings: Settings) -> Measurements:
    """Measure a trial list. Every trial counts as often as it is listed, whatever its labels elsewhere say."""
    used = np.union1d(trials.probes, trials.references)
    score.require_directions(trials.vectors[used.tolist()], "embeddings", used.item)
    units, same = score.units(trials.vectors, trials.is_reference), trials.same
    step = max(VALUES_AT_ONCE // trials.vectors.shape[1], 1)
    parts = (slice(start, start + step) for start in range(0, len(same), step))
    scores = np.concatenate(
        [units[trials.probes[part]].score_pairs(units[trials.references[part]]).cpu().numpy() for part in parts]
    )
    values = curve_metrics(Curve.from_scores(scores[same], scores[~same]), settings, PAIR_METRICS)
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
    histograms = separation(
        SortedScores.unweighted(scores[same]), [SortedScores.unweighted(scores[~same])], (), units.to_user_scale
    )
    return Measurements(listed=listed, separation=histograms)


def _accuracies(scores: np.ndarray, same: np.ndarray, folds: np.ndarray) -> list[float]:
    """Return each fold's accuracy at the lowest threshold, midway between two scores, that is best on the others."""
    order = np.argsort(scores)
    scores, same, folds = scores[order], same[order], folds[order]
    found = []
    for fold in np.unique(folds):
        own, others = folds == fold, scores[folds != fold]
        gains = np.r_[0, np.cumsum(np.where(same[~own], -1, 1))]
        cuts = np.flatnonzero(np.r_[True, np.diff(others) > 0, True])
        thresholds = np.r_[-np.inf, (others[1:] + others[:-1]) / 2, np.inf]
        best = thresholds[cuts[gains[cuts].argmax()]]
        found.append(float(np.mean((scores[own] > best) == same[own])))
    return sorted(found)  # so that the folds' names and order change no sum

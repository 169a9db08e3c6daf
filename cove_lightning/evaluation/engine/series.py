"""One rule's figures at one FAR, gathered draw by draw: for the whole cell, and for each group in it."""

from collections import defaultdict
from collections.abc import Mapping
from math import hypot

import numpy as np

from cove_lightning.core.labels import factorise
from cove_lightning.core.rules import Cove, Rule
from cove_lightning.evaluation.calibration_cells import Cell
from cove_lightning.evaluation.engine.sampled_loads import trials_to_rank
from cove_lightning.evaluation.engine.scored_trials import Accepted, GenuineTrials, ImpostorTrials
from cove_lightning.evaluation.measurements import Figures, Rate, Sampling, Variation
from cove_lightning.report.records import GroupResult


class Series:
    """One rule's threshold, TAR and FAR in each draw. A draw with no trial has NaN."""

    def __init__(self, draws: int, genuine: GenuineTrials) -> None:
        self.genuine = genuine
        self.tar, self.far, self.thresholds = np.full((3, draws), np.nan)
        self.steps = np.zeros(draws)  # what one more rejection in a draw's sample would take from its TAR
        self.identities_tried = np.zeros(draws, dtype=np.int64)
        self.member_tar_sums = np.zeros(len(genuine.members))
        self.member_draws = np.zeros(len(genuine.members), dtype=np.int64)
        self.rungs: dict[ImpostorTrials, list[int]] = defaultdict(list)  # the draws that each one measured

    def add_genuine(self, draw: int, accepted: Accepted, tried: np.ndarray) -> None:
        """Record a draw's TAR, the mean over the members that it `tried`."""
        member_rates = self.genuine.rates(accepted)
        self.identities_tried[draw] = count = np.count_nonzero(tried)
        if count:
            self.tar[draw], self.steps[draw] = member_rates[tried].mean(), accepted.step / count
        self.member_tar_sums += member_rates * tried
        self.member_draws += tried

    def add_impostors(self, draw: int, far: float, impostors: ImpostorTrials) -> None:
        """Record a draw's FAR, and the trials that measured it."""
        self.far[draw] = far
        self.rungs[impostors].append(draw)

    def figures(self, *, decisions_sampled: bool, variation: Variation | None, threshold_error: float) -> Figures:
        """Return the figures of the finished draws. `threshold_error` is what a sampled threshold adds to the TAR's."""
        sampled = decisions_sampled or any(trials.sampled for trials in (self.genuine, *self.rungs))
        # Samples that happen to hold no rejection show no spread, so the error counts one that they may have missed.
        missed = self.steps.mean() / len(self.steps)
        tar = Rate(self.tar, hypot(self._shared_tar_error(), missed, threshold_error))
        far = Rate(self.far, self._shared_far_error())
        return Figures(tar, far, sampled, self.identities_tried, variation)

    def _shared_tar_error(self) -> float:
        seen = self.member_draws > 0
        rates = self.member_tar_sums / np.maximum(self.member_draws, 1)
        rates[~seen] = rates[seen].mean() if seen.any() else 0
        return self.genuine.sampling_error(rates)

    def _shared_far_error(self) -> float:
        """Return the FAR's sampling error. The rungs are nested, so their errors are correlated and add up."""
        shared, measured = 0.0, sum(map(len, self.rungs.values()))
        for impostors, draws in self.rungs.items():
            if impostors.sampled:
                typical = np.sort(self.thresholds[draws])[(len(draws) - 1) // 2]
                shared += len(draws) / measured * impostors.sampling_error(impostors.influences(typical))
        return shared


def describe_sampling(cell: Cell, genuine: GenuineTrials, series: Mapping[Rule, Series]) -> Sampling:
    """Describe how the trials behind the finished series were sampled."""
    used: dict[float, set[ImpostorTrials]] = defaultdict(set)
    for rule, each in series.items():
        used[rule.far].update(each.rungs)
    ranked = [trials_to_rank(rule, cell.shape) for rule in series if isinstance(rule, Cove)]
    return Sampling(
        ranked=max(ranked, default=None) if cell.samples_loads else None,
        genuine=(len(genuine.units), len(genuine.members), int(genuine.kept.max())) if genuine.sampled else None,
        impostors={
            far: sorted({len(each.units) for each in rungs})
            for far, rungs in used.items()
            if any(each.sampled for each in rungs)
        },
    )


class GroupTally:
    """Accepted and tried identity pairs at one FAR, by the probe's group: against anyone, and within the group."""

    def __init__(self, cell: Cell) -> None:
        groups = cell.population.groups or []
        self._names, codes = factorise(str(groups[identity]) for identity in cell.tried)
        self._group = np.zeros(len(groups), dtype=np.intp)
        self._group[cell.tried] = codes
        self._sizes = np.bincount(codes)
        self._two_sided = cell.population.two_sided
        self._accepted, self._tried, self._accepted_within, self._tried_within = np.zeros((4, len(self._names)))

    def add(self, impostors: ImpostorTrials, accepted: Accepted, tried: np.ndarray) -> None:
        """Count one draw's impostor trials."""
        taken = np.flatnonzero(accepted.mask() & impostors.are_tried(0, accepted.end, tried))
        weights, groups = impostors.weights[taken], len(self._names)
        first, second = self._group[impostors.probe_identity[taken]], self._group[impostors.reference_identity[taken]]
        # With one side, either end of a pair may be its probe.
        ends = (first,) if self._two_sided else (first, second)
        self._accepted += sum(np.bincount(end, weights, groups) for end in ends)
        self._accepted_within += len(ends) * np.bincount(first, weights * (first == second), groups)
        present = (impostors.kept_by_run > 0) & tried[:, None]
        probes, references, both = (
            np.bincount(self._group, each, groups) for each in (present[:, 0], present[:, -1], present.all(axis=1))
        )
        self._tried += probes * references.sum() - both
        self._tried_within += probes * references - both

    def results(self, far: float, series: Series) -> list[GroupResult]:
        """Return one row for each group, sorted by name."""
        group, count = self._group[series.genuine.members], len(self._names)
        tar_sums, tar_counts = (
            np.bincount(group, each, count) for each in (series.member_tar_sums, series.member_draws)
        )
        rows = [
            GroupResult(
                group=name,
                far=far,
                identities=int(self._sizes[index]),
                tar=_ratio(tar_sums[index], tar_counts[index]),
                measured_far=_ratio(self._accepted[index], self._tried[index]),
                within_far=_ratio(self._accepted_within[index], self._tried_within[index]),
            )
            for index, name in enumerate(self._names)
        ]
        return sorted(rows, key=lambda row: row.group)


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole > 0 else None

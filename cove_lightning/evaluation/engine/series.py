"""One rule's figures at one FAR, gathered draw by draw."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from cove_lightning.core.rules import Rule
from cove_lightning.evaluation.engine.genuine import GenuineTrials
from cove_lightning.evaluation.engine.impostors import ImpostorTrials
from cove_lightning.evaluation.measurements import Figures, Rate, Sampling, Variation


class Series:
    """One rule's threshold, TAR and FAR in each draw. A draw that leaves no trial to make keeps its NaN."""

    def __init__(self, draws: int, genuine: GenuineTrials) -> None:
        self.genuine = genuine
        self.tar, self.far, self.thresholds = np.full((3, draws), np.nan)
        self.identities_tried = np.zeros(draws, dtype=np.int64)
        self.member_tar_sums = np.zeros(len(genuine.members))
        self.member_draws = np.zeros(len(genuine.members), dtype=np.int64)
        self.rungs: dict[ImpostorTrials, list[int]] = defaultdict(list)  # the draws that each one measured

    def add_genuine(self, draw: int, member_rates: np.ndarray, tried: np.ndarray) -> None:
        """Record a draw's TAR, from those of the identities that it tried."""
        self.identities_tried[draw] = count = np.count_nonzero(tried)
        if count:
            self.tar[draw] = member_rates[tried].mean()
        self.member_tar_sums += member_rates * tried
        self.member_draws += tried

    def add_impostors(self, draw: int, far: float, impostors: ImpostorTrials) -> None:
        """Record a draw's FAR, and the trials that measured it."""
        self.far[draw] = far
        self.rungs[impostors].append(draw)

    def figures(self, *, threshold_sampled: bool, variation: Variation | None) -> Figures:
        """The finished figures."""
        sampled = threshold_sampled or any(trials.sampled for trials in (self.genuine, *self.rungs))
        tar, far = Rate(self.tar, self._shared_tar_error()), Rate(self.far, self._shared_far_error())
        return Figures(tar, far, sampled, self.identities_tried, variation)

    def _shared_tar_error(self) -> float:
        seen = self.member_draws > 0
        rates = self.member_tar_sums / np.maximum(self.member_draws, 1)
        rates[~seen] = rates[seen].mean() if seen.any() else 0
        return self.genuine.sampling_error(rates)

    def _shared_far_error(self) -> float:
        """Nested rungs err together, so their errors add."""
        shared = 0.0
        for impostors, draws in self.rungs.items():
            if impostors.sampled:
                typical = np.sort(self.thresholds[draws])[(len(draws) - 1) // 2]
                shared += len(draws) / len(self.far) * impostors.sampling_error(impostors.influences(typical))
        return shared


def sampling_of(genuine: GenuineTrials, series: Mapping[Rule, Series]) -> Sampling:
    """Which trials some finished series rest on."""
    used: dict[float, set[ImpostorTrials]] = defaultdict(set)
    for rule, each in series.items():
        used[rule.far].update(each.rungs)
    return Sampling(
        genuine=(len(genuine.units), len(genuine.members), int(genuine.kept.max())) if genuine.sampled else None,
        impostors={
            far: sorted({len(each.units) for each in rungs})
            for far, rungs in used.items()
            if any(each.sampled for each in rungs)
        },
    )

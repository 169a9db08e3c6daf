"""One rule's figures at one FAR over all draws, and their means and errors."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from cove_lightning.evaluation.genuine import GenuineTrials
from cove_lightning.evaluation.impostors import ROUNDING, ImpostorTrials


@dataclass(frozen=True)
class Estimate:
    """A mean over draws, its standard error, and the standard deviation between draws."""

    mean: float | None
    error: float | None
    spread: float | None

    @classmethod
    def of(cls, by_draw: np.ndarray, shared_error: float) -> "Estimate":
        """`shared_error` comes from sampling that all draws share, so more draws do not shrink it."""
        count = int(np.isfinite(by_draw).sum())
        if count < 2:
            return cls(float(np.nanmean(by_draw)) if count else None, None, None)
        spread = float(np.nanstd(by_draw, ddof=1))
        return cls(float(np.nanmean(by_draw)), float(np.hypot(spread / count**0.5, shared_error)), spread)


class Series:
    """A draw that leaves no trial to make has NaN. Which draws do so does not depend on the scores."""

    def __init__(self, draws: int, genuine: GenuineTrials) -> None:
        self._genuine = genuine
        self.tar, self.far, self.thresholds = np.full((3, draws), np.nan)
        self.member_tar_sums = np.zeros(len(genuine.members))
        self.member_draws = np.zeros(len(genuine.members), dtype=np.int64)
        self.pools: dict[ImpostorTrials, list[int]] = defaultdict(list)  # the draws that each one measured

    def add_genuine(self, draw: int, threshold: float, member_rates: np.ndarray, tried: np.ndarray) -> None:
        """Record a draw's TAR, from those of the identities that it tried."""
        self.thresholds[draw] = threshold
        if tried.any():
            self.tar[draw] = member_rates[tried].mean()
        self.member_tar_sums += member_rates * tried
        self.member_draws += tried

    def add_impostors(self, draw: int, far: float, pool: ImpostorTrials) -> None:
        """Record a draw's FAR, and the pool that measured it."""
        self.far[draw] = far
        self.pools[pool].append(draw)

    @property
    def sampled(self) -> bool:
        """Whether any figure rests on a sample of the trials."""
        return any(trials.sampled for trials in (self._genuine, *self.pools))

    def share_over(self, bound: float) -> float | None:
        """The share of draws whose FAR exceeds a bound."""
        fars = self.far[np.isfinite(self.far)]
        return float(np.mean(fars > bound * ROUNDING)) if len(fars) else None

    def tar_estimate(self) -> Estimate:
        """The TAR."""
        seen = self.member_draws > 0
        rates = self.member_tar_sums / np.maximum(self.member_draws, 1)
        rates[~seen] = rates[seen].mean() if seen.any() else 0
        return Estimate.of(self.tar, self._genuine.sampling_error(rates))

    def far_estimate(self) -> Estimate:
        """The measured FAR. Nested pools err together, so their errors add."""
        shared = 0.0
        for pool, draws in self.pools.items():
            if pool.sampled:
                typical = np.sort(self.thresholds[draws])[(len(draws) - 1) // 2]
                # Each identity stands at either end of a trial, hence twice its rate.
                shared += len(draws) / len(self.far) * pool.sampling_error(2 * pool.member_rates(typical))
        return Estimate.of(self.far, shared)

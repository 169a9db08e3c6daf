"""How far apart the genuine and impostor scores lie, as histograms and a DET curve small enough for a checkpoint."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cove_lightning.evaluation.measurements import ROUNDING
from cove_lightning.report.records import Separation

BINS = 40
CURVE_FARS = (0.9, 0.7, 0.3, *(float(f"{digit}e-{power}") for power in range(1, 8) for digit in (5, 2, 1)))


class Ranked(NamedTuple):
    """Scores from the highest down. Entry i of `shares` is the share of all such trials that the first i are."""

    scores: np.ndarray
    shares: np.ndarray

    @classmethod
    def evenly(cls, scores: np.ndarray) -> "Ranked":
        """Scores in any order that all weigh the same."""
        return cls(np.sort(scores.astype(np.float64))[::-1], np.arange(len(scores) + 1) / len(scores))

    def share_above(self, bars: np.ndarray) -> np.ndarray:
        """The share that is strictly over each bar."""
        return self.shares[len(self.scores) - np.searchsorted(self.scores[::-1], bars, side="right")]


def separation(
    genuine: Ranked, impostors: Sequence[Ranked], fars: Sequence[float], readable: Callable[[np.ndarray], np.ndarray]
) -> Separation:
    """`impostors` run from the far tail of many samples to every score of a few. The curve includes `fars`."""
    whole = impostors[-1]
    low, high = min(genuine.scores[-1], whole.scores[-1]), max(genuine.scores[0], whole.scores[0])
    edges = np.r_[-np.inf, np.linspace(low, high, BINS + 1)[1:-1], np.inf]
    points = {}
    for far in sorted({*CURVE_FARS, *fars}):
        holding = next((each for each in impostors if each.shares[-1] > far), whole)
        within = int(np.searchsorted(holding.shares, far * ROUNDING, side="right")) - 1
        # A FAR that is under a single pair's share cannot be read.
        if 0 < within < len(holding.scores):
            points[far] = holding.scores[within]
    bars = np.minimum.accumulate(list(points.values()))
    return Separation(
        span=(_short(readable(low)), _short(readable(high))),
        genuine=[_short(share) for share in -np.diff(genuine.share_above(edges))],
        impostors=[_short(share) for share in -np.diff(whole.share_above(edges))],
        fars=list(points),
        tars=[round(float(tar), 5) for tar in genuine.share_above(bars)],
        thresholds=[_short(bar) for bar in readable(bars)],
    )


def _short(value: np.ndarray) -> float:
    return float(f"{value:.4g}") + 0.0  # the sum turns -0.0 into 0.0

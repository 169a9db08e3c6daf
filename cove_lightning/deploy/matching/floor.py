"""The least score at which a matching proposes pairs."""

from dataclasses import dataclass

import numpy as np

DEFAULT = 0.4


@dataclass(frozen=True)
class Floor:
    """The user's `min_score` or else the default, which is lowered as long as at most `reviewable` pairs reach it."""

    min_score: float | None
    reviewable: int

    @property
    def highest(self) -> float:
        """The floor before it is lowered."""
        return DEFAULT if self.min_score is None else self.min_score

    def among(self, scores: np.ndarray, pairs: np.ndarray) -> float:
        """Return the floor for some candidates, each of which would propose so many `pairs`."""
        if self.min_score is not None:
            return self.min_score
        order = np.argsort(-scores)
        too_low = scores[order][np.cumsum(pairs[order]) > self.reviewable].max(initial=-np.inf)
        return float(scores[scores > too_low].min(initial=DEFAULT))

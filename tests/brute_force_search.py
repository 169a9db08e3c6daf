"""A gallery search, straight from its definition. It shares no code with the package."""

import math

from brute_force import budget
from scipy.stats import binom

RANKS = {
    "strangers": lambda c: c + 1,
    "gallery": lambda c: c + 2,
    "enrolled": lambda c: c + 1 + (1 + math.isqrt(8 * (c + 1) - 7)) // 2,
}


def search_budget(fpir, n, confidence=None):
    if confidence is None:
        return budget(fpir, n + 1)
    return max(b for b in range(n + 1) if binom.cdf(b - 1, n, fpir) <= 1 - confidence)


def by_identity(scores, probe, gallery, identities):
    """A probe's best score against each identity among the rows of a gallery."""
    best = {}
    for row in gallery:
        best[identities[row]] = max(best.get(identities[row], -math.inf), scores[probe, row])
    return best


def calibration_scores(scores, calibrating, gallery, identities):
    others = ([row for row in gallery if identities[row] != identities[probe]] for probe in calibrating)
    return [max(scores[probe, rows], default=-math.inf) for probe, rows in zip(calibrating, others, strict=True)]


def rank(basis, calibration, score):
    return RANKS[basis](sum(each >= score for each in calibration))

"""Where to cut an ordered list of proposed matches, so that few of the pairs before the cut are wrong.

Of M proposals, n are reviewed at random. Among the first k, A(k) were reviewed and found wrong, and U(k) were not
reviewed. The cut is the largest k that passes:

    on average:        (1 + A(k)) (M - n) <= fdr U(k) (n + 1)
    with confidence:   A(k) <= a*  and  u(A(k), delta / (a* + 1)) <= fdr U(k)

docs/proofs.md defines u and a*, and proves both.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np
from scipy.stats import hypergeom

from cove_lightning.core.budgets import least_passing


@dataclass(frozen=True)
class DiscoveryRule:
    """A false discovery rate (FDR) to keep among some `proposals`, of which so many are `reviewed`."""

    fdr: float
    confidence: float | None
    proposals: int
    reviewed: int

    def cut(self, places: np.ndarray, wrong: np.ndarray) -> int:
        """How many of the best proposals pass, from the places of the reviewed ones and whether each was wrong."""
        if not self._unreviewed:
            return self.proposals
        # For each count of wrong answers, the largest k with that count is the place of the next wrong one.
        ends = np.r_[np.sort(places[wrong]), self.proposals]
        unreviewed = ends - np.searchsorted(np.sort(places), ends)
        counts = reversed(range(len(ends)))
        return next((int(ends[count]) for count in counts if self._passes(count, int(unreviewed[count]))), 0)

    @property
    def is_in_reach(self) -> bool:
        """Whether every proposal would pass if every answer said right."""
        return not self._unreviewed or self._passes(0, self._unreviewed)

    def answers_needed(self) -> int:
        """The fewest answers with which the FDR is in reach."""

        def suffices(count: int) -> bool:
            return DiscoveryRule(self.fdr, self.confidence, self.proposals, min(count, self.proposals)).is_in_reach

        return least_passing(suffices)

    @property
    def _unreviewed(self) -> int:
        return self.proposals - self.reviewed

    def _passes(self, wrong: int, unreviewed: int) -> bool:
        allowed = _decimal(self.fdr) * unreviewed
        if self.confidence is None:
            return (1 + wrong) * self._unreviewed <= allowed * (self.reviewed + 1)
        return wrong <= self._most_wrong and self._hidden(wrong, self._most_wrong + 1) <= allowed

    @cached_property
    def _most_wrong(self) -> int:
        """a*: the most wrong answers that a passing list may hold. It depends on no answer."""
        most, allowed = 0, _decimal(self.fdr) * self._unreviewed
        while most < self.reviewed - 1 and self._hidden(most + 1, most + 2) <= allowed:
            most += 1
        return most

    def _hidden(self, wrong: int, shares: int) -> int:
        """u: a bound on the unreviewed wrong pairs before the next wrong answer, at one of some shares of the risk."""
        risk = (1 - _decimal(self.confidence or 0)) / shares

        def is_unlikely(hidden: int) -> bool:
            chance = float(hypergeom.cdf(wrong, self.proposals, hidden + wrong, self.reviewed))
            if not math.isclose(chance, risk, rel_tol=1e-6):
                return chance <= risk
            ways = (
                math.comb(self.reviewed, seen) * math.comb(self._unreviewed, hidden + wrong - seen)
                for seen in range(wrong + 1)
            )
            return Fraction(sum(ways), math.comb(self.proposals, hidden + wrong)) <= risk

        return bisect_left(range(1, self._unreviewed + 1), True, key=is_unlikely)


def _decimal(share: float) -> Fraction:
    """The number as it was written, so that 0.05 allows exactly 1 in 20."""
    return Fraction(repr(share))

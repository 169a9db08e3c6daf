"""Where to cut an ordered list of proposed matches, so that few of the pairs before the cut are wrong.

Of M proposals, n are reviewed at random. Among the first k, A were reviewed and found wrong, and U were not reviewed.
There are two tests, which docs/proofs.md defines and proves:

    mean(q):        (1 + A) (M - n) <= q U (n + 1)
    sure(q, risk):  A <= a*  and  u(A, risk / (a* + 1)) <= q U

By default a cut must pass mean(fdr) and sure(2 fdr, 0.05). With a confidence, it must pass sure(fdr, 1 - confidence).
"""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

import numpy as np
from scipy.stats import hypergeom

from cove_lightning.core.budgets import least_passing

DEFAULT_CONFIDENCE = 0.95
# Wrong answers take rows out of their groups after the cut is chosen, and what is left must still pass.
KEPT_IN_GROUPS = Fraction(9, 10)


@dataclass(frozen=True)
class DiscoveryRule:
    """Keeps the false discovery rate within `fdr` among `proposals` pairs, of which `reviewed` have answers.

    Attributes:
        of_groups: Whether the proposals are the pairs within groups, so that a cut must pass with a margin.
    """

    fdr: float
    confidence: float | None
    proposals: int
    reviewed: int
    of_groups: bool = False

    def cut(self, places: np.ndarray, wrong: np.ndarray, ends: np.ndarray | None = None) -> int:
        """Return how many of the best proposals pass.

        Args:
            places, wrong: The place of each reviewed proposal, and whether it was wrong.
            ends: The ascending counts of proposals at which the list may end. By default it may end anywhere.
        """
        if not self._unreviewed:
            return self.proposals
        if ends is None:
            ends = np.arange(1, self.proposals + 1)
        wrong_before = np.searchsorted(np.sort(places[wrong]), ends)
        right_before = np.searchsorted(np.sort(places[~wrong]), ends)
        unreviewed = ends - wrong_before - right_before
        # Past a wrong answer the list must end on a confirmed pair, or it would be padded until the FDR is spent.
        allowed = np.flatnonzero((wrong_before == 0) | (np.diff(right_before, prepend=0) > 0))
        # Of the ends with equally many wrong answers, the last passes if any does.
        longest = allowed[np.diff(wrong_before[allowed], append=self.reviewed + 1) > 0]
        for end in reversed(longest):
            if self._passes_with_room(int(wrong_before[end]), int(unreviewed[end])):
                return int(ends[end])
        return 0

    def passes(self, wrong: int, unreviewed: int | Fraction) -> bool:
        """Return whether `unreviewed` pairs may be listed from a cut that has `wrong` wrong answers before it."""
        allowed_on_average = _decimal(self.fdr) * unreviewed * (self.reviewed + 1)
        if self.confidence is None and (1 + wrong) * self._unreviewed > allowed_on_average:
            return False
        return wrong <= self._most_wrong and self._hides_at_most(wrong, self._most_wrong + 1, unreviewed)

    @property
    def is_in_reach(self) -> bool:
        """Whether every proposal would pass if every reviewed pair were a match."""
        return not self._unreviewed or self._passes_with_room(0, self._unreviewed)

    def answers_needed(self) -> int:
        """Return a number of answers with which the FDR is in reach, and with one fewer is not."""
        return least_passing(lambda count: replace(self, reviewed=min(count, self.proposals)).is_in_reach)

    def answers_to_ask(self) -> int:
        """Return `reviewed` or, if rounding puts the FDR out of reach at that size, the next smaller one in reach."""
        sizes = range(self.reviewed, self.answers_needed() - 1, -1)
        return next((size for size in sizes if replace(self, reviewed=size).is_in_reach), self.reviewed)

    def shares_needed(self) -> tuple[float, float]:
        """Return the share of the answers that must be right for the shortest list to pass, and for the longest.

        The first is an expectation, and needs those answers to be of the best proposals. The FDR must be in reach.
        """
        shortest = bisect_left(range(self._unreviewed), True, key=lambda count: self._passes_with_room(0, count))
        too_many = least_passing(lambda wrong: not self._passes_with_room(wrong, self._unreviewed))
        return shortest / self._unreviewed, 1 - (too_many - 1) / self.reviewed

    @property
    def _unreviewed(self) -> int:
        return self.proposals - self.reviewed

    def _passes_with_room(self, wrong: int, unreviewed: int) -> bool:
        return self.passes(wrong, unreviewed * KEPT_IN_GROUPS if self.of_groups else unreviewed)

    @cached_property
    def _most_wrong(self) -> int:
        """a*: the most wrong answers that a passing list may hold. It depends on no answer."""
        most = 0
        while most < self.reviewed - 1 and self._hides_at_most(most + 1, most + 2, self._unreviewed):
            most += 1
        return most

    def _hides_at_most(self, wrong: int, shares: int, unreviewed: int | Fraction) -> bool:
        """Return whether u(wrong, risk / shares) <= q U: whether more than q U wrong pairs would rarely be missed."""
        share = _decimal(self.fdr) * (2 if self.confidence is None else 1)
        risk = (1 - _decimal(self.confidence or DEFAULT_CONFIDENCE)) / shares
        hidden = math.floor(share * unreviewed) + 1
        if hidden > self._unreviewed:
            return True
        chance = float(hypergeom.cdf(wrong, self.proposals, hidden + wrong, self.reviewed))
        if not math.isclose(chance, risk, rel_tol=1e-6):
            return chance <= risk
        ways = (
            math.comb(self.reviewed, seen) * math.comb(self._unreviewed, hidden + wrong - seen)
            for seen in range(wrong + 1)
        )
        return Fraction(sum(ways), math.comb(self.proposals, hidden + wrong)) <= risk


def _decimal(share: float) -> Fraction:
    """Return the number as it was written in decimal, so that 0.05 allows exactly 1 in 20."""
    return Fraction(repr(share))

"""Genuine and impostor trials, sorted by score."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cove_lightning.core import hashing, trial_pairs
from cove_lightning.core.population import Population
from cove_lightning.core.scoring.pairs import Edges
from cove_lightning.core.trial_pairs import identity_pairs, partner_weights
from cove_lightning.evaluation.calibration_cells import MOST_UNITS, Cell

MOST_SAMPLES_EACH = 256
MOST_KNOWN_ENDS = 64
NOTHING = np.empty(0, dtype=np.int64)


@dataclass(frozen=True)
class Accepted:
    """The trials that a rule accepts in a draw: the first `end`, except those at the positions `rejected`.

    Attributes:
        stand_for: If only a sample of the trials was ranked, how many trials each entry of `rejected` counts as. That
            is negative for an entry that corrects another.
        step: The weight that one more rejection in that sample would typically take away.
    """

    end: int
    rejected: np.ndarray
    stand_for: np.ndarray | None = None
    step: float = 0.0

    def mask(self) -> np.ndarray:
        """Return which of the first `end` trials are accepted."""
        mask = np.ones(self.end, dtype=bool)
        mask[self.rejected] = False
        return mask

    def total_weight(self, weights: np.ndarray) -> float:
        """Return the sum of the accepted trials' `weights`, or its estimate from the sample that was ranked."""
        above = weights[: self.end]
        if self.stand_for is not None:
            return float(above.sum() - above[self.rejected] @ self.stand_for)
        return float((above * self.mask() if len(self.rejected) else above).sum())


class ScoredTrials:
    """Pairs of units, from the highest score down.

    Attributes:
        members, kept: The identities that the units belong to, and the number of units of each.
        sampled: Whether any sample of the eligible identities is left out.
        weights: Each trial's weight in a rate.
    """

    weights: np.ndarray

    def __init__(self, population: Population, units: np.ndarray, eligible: np.ndarray, edges: Edges) -> None:
        """`edges` are positions in `units`, which are a uniform choice among the `eligible` identities' samples."""
        self.population, self.units, self.floor = population, units, edges.floor
        self.members, self.kept = np.unique(population.identity[units], return_counts=True)
        self.sampled = bool(len(units) < population.counts[eligible].sum())
        self._left_out = 1 - len(self.members) / max(len(eligible), 1) * self.kept / population.counts[self.members]

        # Ties are ordered by their units, so that sums of weights come out the same for any block size.
        order = np.argsort(-edges.scores)
        self.scores = edges.scores[order].astype(np.float64)
        self._ascending = -self.scores
        run = np.cumsum(np.diff(self.scores, prepend=self.scores[:1]) != 0)
        low, high = np.minimum(edges.left, edges.right)[order], np.maximum(edges.left, edges.right)[order]
        # One integer of (tie run, lower unit, higher unit) sorts far faster than three columns.
        bits = len(units).bit_length()
        keys = np.sort((run << bits | low) << bits | high)
        mask = (1 << bits) - 1
        self.probes, self.references = first, second = units[keys >> bits & mask], units[keys & mask]
        if population.is_reference is not None:
            self.probes, self.references = np.where(population.is_reference[first], (second, first), (first, second))
        self.probe_identity = population.identity[self.probes].astype(np.intp)
        self.reference_identity = population.identity[self.references].astype(np.intp)

    def __len__(self) -> int:
        return len(self.scores)

    def count_above(self, threshold: float) -> int:
        """Count the trials that score strictly above a threshold, which must not be under the floor."""
        return int(np.searchsorted(self._ascending, -threshold))

    def are_tried(self, start: int, end: int, tried: np.ndarray) -> np.ndarray:
        """Return which trials from `start` to `end` have both their identities in the mask `tried`."""
        return tried.take(self.probe_identity[start:end]) & tried.take(self.reference_identity[start:end])

    @cached_property
    def cumulative_weight(self) -> np.ndarray:
        """Entry i is the total weight of the first i trials."""
        return np.r_[0, np.cumsum(self.weights)]

    def tickets(self, count: int, draw: int) -> np.ndarray:
        """Return a seeded number from 0 to 1 for each of the first `count` trials. Each draw gives them new ones.

        A ticket does not depend on the scores, so two nearly equal epochs pick nearly the same trials.
        """
        mask = hashing.text_keys([f"tickets {draw}"]).astype(np.uint32)
        return (self._ticket_keys[:count] ^ mask) * 2.0**-32

    @cached_property
    def _ticket_keys(self) -> np.ndarray:
        population = self.population
        probes, references = (
            hashing.derive_keys(
                population.keys[population.identity[units]] + population.place_in_run[units].astype(np.uint64), side
            )
            for side, units in (("probe", self.probes), ("reference", self.references))
        )
        return (probes ^ references).astype(np.uint32)

    def sampling_error(self, influence: np.ndarray) -> float:
        """Return the standard error that leaving out samples adds to a mean over members, from each one's term."""
        if not self.sampled or len(influence) < 2:
            return 0.0
        return float(np.sqrt(np.sum((influence - influence.mean()) ** 2 * self._left_out)) / len(influence))


class GenuineTrials(ScoredTrials):
    """A cell's genuine trials. They depend only on the data and the seed, so no other option changes a TAR."""

    def __init__(self, cell: Cell) -> None:
        population = cell.population
        eligible = trial_pairs.identities_with_trials(population, cell.tried)
        units = trial_pairs.sample_units(population, eligible, MOST_SAMPLES_EACH, MOST_UNITS)
        edges = trial_pairs.score_genuine_pairs(population, cell.units, units)
        # Sampling can leave an identity only pairs of one session.
        paired = np.isin(population.identity[units], population.identity[units[edges.left]])
        position = paired.cumsum() - 1
        super().__init__(population, units[paired], eligible, edges.renumber(position))

        self._member = np.searchsorted(self.members, self.probe_identity)
        self.pair_counts = np.bincount(self._member, minlength=len(self.members))
        self.weights = 1 / self.pair_counts[self._member]  # those of one identity add up to 1
        self._known_counts = {0: np.zeros(len(self.members), dtype=np.int64)}

    @cached_property
    def cumulative_tar(self) -> np.ndarray:
        """Entry i is the TAR when the first i trials are accepted."""
        return self.cumulative_weight / max(len(self.members), 1)

    def copy_share(self) -> float:
        """Return the share of the trials whose two embeddings are equal, weighted as in the TAR."""
        contents = hashing.row_keys(self.population.vectors.cpu().numpy())
        return float(self.weights[contents[self.probes] == contents[self.references]].sum() / max(len(self.members), 1))

    def rates(self, accepted: Accepted) -> np.ndarray:
        """Return each member's TAR."""
        counts = self._counts_in_first(accepted.end)
        if len(accepted.rejected):
            counts = counts - np.bincount(self._member[accepted.rejected], accepted.stand_for, len(counts))
        return counts / self.pair_counts

    def _counts_in_first(self, end: int) -> np.ndarray:
        """Count each member's trials among the first `end`. Draws ask for much the same, so start from a known end."""
        known = min(self._known_counts, key=lambda each: abs(each - end))
        between = np.bincount(self._member[min(known, end) : max(known, end)], minlength=len(self.members))
        counts = self._known_counts[known] + (between if end > known else -between)
        if abs(end - known) > max(len(self.members), len(self) // MOST_KNOWN_ENDS):
            self._known_counts[end] = counts
        return counts


class ImpostorTrials(ScoredTrials):
    """The impostor trials of one rung of a `Ladder`, weighted so that every pair of identities counts equally."""

    def __init__(self, population: Population, units: np.ndarray, eligible: np.ndarray, edges: Edges) -> None:
        super().__init__(population, units, eligible, edges)
        self.kept_by_run = population.count_by_run(units)
        self._present = self.kept_by_run[self.members] > 0
        kept = self.kept_by_run.ravel()
        self.weights = 1 / (kept[population.run[self.probes]] * kept[population.run[self.references]])

    def identity_pairs(self, weights: np.ndarray | None = None) -> float:
        """Return the number of pairs of members, or their total weight given a weight or mask for every identity."""
        return identity_pairs(self._present if weights is None else self._present * weights[self.members, None])

    @cached_property
    def cumulative_far(self) -> np.ndarray:
        """Entry i is the rung's FAR when its first i trials are accepted."""
        return self.cumulative_weight / max(self.identity_pairs(), 1)

    def rates(self, tried: np.ndarray, accepted: Sequence[Accepted]) -> list[float]:
        """Return a draw's FAR under each rule's `accepted`, or NaN if the draw tries no pair of this rung."""
        if not (total := self.identity_pairs(tried)):
            return [np.nan] * len(accepted)
        end = max(each.end for each in accepted)
        weights = self.weights[:end] * self.are_tried(0, end, tried)
        return [each.total_weight(weights) / total for each in accepted]

    def influences(self, threshold: float) -> np.ndarray:
        """Return each member's influence on the FAR at a threshold, as its term in a mean over the members."""
        end, total = self.count_above(threshold), max(self.identity_pairs(), 1)
        sides = (self.probe_identity[:end], self.reference_identity[:end])
        accepted = np.sum([np.bincount(side, self.weights[:end], len(self.kept_by_run)) for side in sides], axis=0)
        expected = self.cumulative_far[end] * (partner_weights(self._present) * self._present).sum(axis=1)
        return (accepted[self.members] - expected) * len(self.members) / total

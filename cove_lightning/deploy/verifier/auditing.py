"""A verifier's own FAR and TAR on new identities, with intervals that allow for trials that share identities.

The verifier's own identities are recognised and left out, since they say nothing about new ones.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import isqrt

import numpy as np
import torch
from scipy.special import betaincinv, ndtri, stdtrit
from torch import Tensor

from cove_lightning.core import hashing, trial_pairs
from cove_lightning.core.feedback import counted
from cove_lightning.core.population import Population
from cove_lightning.core.rules import Cove
from cove_lightning.core.scoring import exact
from cove_lightning.core.scoring.scores import Units
from cove_lightning.core.trial_pairs import identity_pairs, partner_weights
from cove_lightning.core.warning_classes import InputWarning, warn
from cove_lightning.deploy.verifier.accepted_pairs import accepted_pairs, decided
from cove_lightning.deploy.verifier.cells import Cells

TAIL = (1 - 0.95) / 2
MOST_SAMPLES, MOST_SAMPLES_EACH = 40_000, 64
# Samples are limited so that about this many impostor trials come near the threshold.
NEAR_TRIALS = 200_000
NAMED_CELLS = 3
IDENTICAL_COSINE = 0.9999
COSINES_AT_ONCE = 1 << 21


@dataclass(frozen=True)
class ExceededCell:
    """A group, or a pair of groups, whose FAR is clearly over the one that was to be kept.

    Attributes:
        groups: The probes' group and the references'. They are the same within a group.
        measured_far_interval: Widened for the number of cells, so that all of their intervals hold at 95% together.
    """

    groups: tuple[str, str]
    measured_far: float
    measured_far_interval: tuple[float, float]

    def __str__(self) -> str:
        first, second = self.groups
        where = f"within the group {first!r}" if first == second else f"between the groups {first!r} and {second!r}"
        return f"{where} ({self.measured_far:.3g})"


@dataclass(frozen=True, kw_only=True)
class Audit:
    """What `Verifier.audit` returns: a verifier's error rates on new identities, each of which has equal weight.

    Attributes:
        far: The false-accept rate (FAR) that the verifier was to keep.
        confidence: The probability of keeping it, or None if it is kept on average.
        rule: `cove` or `cove_capped`.
        identities: The number of identities that were audited.
        measured_far: The share of impostor trials that were accepted.
        measured_far_interval: An approximate 95% interval for the FAR of the population behind these identities.
        tar: The share of genuine trials that were accepted, or None if no identity has a genuine trial.
        tar_interval: An approximate 95% interval for the TAR, or None if `tar` is None.
        sampled: Whether any samples were left out, to bound the time.
        exceeded_cells: If it was calibrated `per_group`, the groups and pairs of groups that fail, the worst first.
            Each has `groups`, `measured_far` and `measured_far_interval`.
    """

    far: float
    confidence: float | None
    rule: str
    identities: int
    measured_far: float
    measured_far_interval: tuple[float, float]
    tar: float | None
    tar_interval: tuple[float, float] | None
    sampled: bool
    exceeded_cells: tuple[ExceededCell, ...] = ()

    @property
    def exceeded(self) -> bool:
        """Whether the whole interval of the measured FAR lies above `far`, overall or for any pair of groups."""
        return self.measured_far_interval[0] > self.far or bool(self.exceeded_cells)

    @property
    def advice(self) -> str:
        """Where the FAR is exceeded and what to do about it, or the empty string."""
        if not self.exceeded:
            return ""
        cells = self.exceeded_cells
        where = ", ".join(map(str, cells[:NAMED_CELLS])) or "on such identities"
        more = f", and for {counted(len(cells) - NAMED_CELLS, 'more group pair')}" if cells[NAMED_CELLS:] else ""
        found = f"This verifier's FAR is over {self.far:g} {where}{more}."
        if self.confidence is None:
            return (
                f"{found} It keeps that FAR only on average over calibration sets, and 4 or 5 sets in 10 exceed it by "
                "chance. To keep it for the one set that you deploy, calibrate with `confidence=0.95`."
            )
        return (
            f"{found} At a confidence of {self.confidence:g} that is seldom chance: these identities may be unlike "
            "those of calibration. Calibrate on identities like them."
        )


def audit(cells: Cells, rule: Cove, population: Population, identities: np.ndarray) -> Audit:
    """Decide the pairs among these identities of a population, and return the error rates."""
    everyone = cells.whole.units.score.units(population.vectors, population.is_reference)
    most = min(MOST_SAMPLES, isqrt(int(2 * NEAR_TRIALS / rule.far)) * (1 + population.two_sided))
    # The interval rests on the number of identities, so each keeps a sample of each side where there is room.
    most = min(MOST_SAMPLES, max(most, int(np.count_nonzero(population.run_counts[identities]))))
    units = population.sample_evenly(identities, MOST_SAMPLES_EACH, most)
    accepts = _FalseAccepts(cells, rule, population, everyone, units)
    far, far_interval = accepts.pooled()
    tar, tar_interval = _tar(cells, rule, population, everyone, identities)
    return Audit(
        far=rule.far,
        confidence=rule.guarantee.confidence,
        rule=rule.name,
        identities=len(identities),
        measured_far=far,
        measured_far_interval=far_interval,
        tar=tar,
        tar_interval=tar_interval,
        sampled=bool(len(units) < population.counts[identities].sum()),
        exceeded_cells=tuple(sorted(accepts.cells_over(rule.far), key=lambda cell: -cell.measured_far_interval[0])),
    )


class _FalseAccepts:
    """The weight of the accepted impostor pairs, summed by cell and under each of their two identities."""

    def __init__(self, cells: Cells, rule: Cove, population: Population, everyone: Units, units: np.ndarray) -> None:
        kept = population.count_by_run(units)
        self._present, self._names = kept > 0, cells.names
        if not identity_pairs(self._present):
            raise ValueError("An audit needs an impostor pair, so at least two new identities.")
        self._group = cells.places_of(population.groups or ()) if cells.groups else np.zeros(len(kept), dtype=np.int64)
        keys, weights = [np.empty(0, dtype=np.int64)], [np.empty(0)]
        groups = self._group[population.identity] if cells.groups else None
        for ends in accepted_pairs(cells, rule, everyone, units, groups):
            ends = ends[:, np.not_equal(*population.identity[ends])]
            owners = population.identity[ends]
            cell = self._group[owners[0]] * len(self._names) + self._group[owners[1]]
            weight = 1 / kept.ravel()[population.run[ends]].prod(axis=0)
            own_keys, own_weights = _summed((cell * len(kept) + owners).ravel(), np.tile(weight, 2))
            keys.append(own_keys)
            weights.append(own_weights)
        distinct, self._weight = _summed(np.concatenate(keys), np.concatenate(weights))
        self._cell, self._identity = np.divmod(distinct, len(kept))

    def pooled(self) -> tuple[float, tuple[float, float]]:
        """The FAR over all pairs, and its interval."""
        rate, variance, met = _rate(np.bincount(self._identity, self._weight, len(self._present)), self._present)
        return rate, _interval(rate, variance, identity_pairs(self._present) / 2, met)

    def cells_over(self, far: float) -> Iterator[ExceededCell]:
        """The cells whose interval lies over a FAR, by Bonferroni's method.

        Half of the risk goes to the few cells within a group, where look-alikes gather, and half to all the others.
        """
        if not self._names:
            return
        one_sided, known = self._present.shape[1] == 1, self._group >= 0
        probes, references, both = (
            np.bincount(self._group[known], each[known], len(self._names))
            for each in (self._present[:, 0], self._present[:, -1], self._present.min(axis=1))
        )
        count = np.count_nonzero(probes + references)
        cells, starts = np.unique(self._cell, return_index=True)
        first, second = np.divmod(cells, len(self._names))
        pairs = probes[first] * references[second]
        pairs = np.where(first == second, (pairs - both[first]) / (1 + one_sided), pairs)
        tails = TAIL / 2 / np.where(first == second, count, max(count * (count - 1) / (1 + one_sided), 1))
        # No interval is narrower than that of independent trials, which rules most cells out at once.
        hits = _summed(self._cell, self._weight)[1] / 4
        stops = np.r_[starts[1:], len(self._cell)]
        for at in np.flatnonzero(betaincinv(hits, pairs / 2 - hits + 1, tails) > far):
            cell = self._judged(first[at], second[at], slice(starts[at], stops[at]), float(tails[at]))
            if cell.measured_far_interval[0] > far:
                yield cell

    def _judged(self, first: int, second: int, entries: slice, tail: float) -> ExceededCell:
        members = np.flatnonzero((self._group == first) | (self._group == second))
        present = self._present[members]
        if first != second:
            present = present[:, [0, -1]] & (self._group[members, None] == [first, second])
        accepted = np.bincount(np.searchsorted(members, self._identity[entries]), self._weight[entries], len(members))
        rate, variance, _ = _rate(accepted, present)
        # One look-alike on a side of few identities can fill a cell, so that side sets how much the variance is worth.
        fewest = int(present.sum(axis=0).min())
        trials = identity_pairs(present) if variance > 0 and rate < 1 else fewest
        interval = _interval(rate, variance, trials / 2, fewest, tail=tail)
        return ExceededCell((self._names[first], self._names[second]), rate, interval)


def _summed(keys: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct keys in ascending order, and the total weight of each."""
    distinct, places = np.unique(keys, return_inverse=True)
    return distinct, np.bincount(places, weights, len(distinct))


def _rate(accepted: np.ndarray, present: np.ndarray) -> tuple[float, float, int]:
    """A FAR, its variance, and how many identities it rests on.

    The variance is the sum over identities of (accepted - FAR x partners)^2, over the square of the number of pairs.

    Args:
        accepted: For each identity, the weight of the accepted pairs that it is in.
        present: For each identity and side, whether it has a sample there.
    """
    total = identity_pairs(present)
    rate = float(accepted.sum() / 2 / total)
    met = (partner_weights(present) * present).sum(axis=1)
    # Every pair stands under both of its identities, so this counts their own noise twice and errs on the wide side.
    return rate, float(((accepted - rate * met) ** 2).sum()) / total**2, int(np.count_nonzero(met))


def _tar(
    cells: Cells, rule: Cove, population: Population, everyone: Units, identities: np.ndarray
) -> tuple[float | None, tuple[float, float] | None]:
    units = trial_pairs.sample_units(
        population, trial_pairs.identities_with_trials(population, identities), MOST_SAMPLES_EACH, MOST_SAMPLES
    )
    edges = trial_pairs.score_genuine_pairs(population, everyone, units).renumber(units)
    if not len(edges):
        return None, None
    owners, accepted = population.identity[edges.left], np.zeros(len(edges))
    groups = np.array(population.groups)[owners] if cells.groups else None
    for pair, trials in cells.split(None if groups is None else (groups, groups), len(edges)):
        calibration = cells.set_of(pair)
        trials = trials[edges.scores[trials] > rule.threshold(calibration)]
        accepted[trials] = decided(calibration, rule, everyone, edges.left[trials], edges.right[trials])
    members = np.unique(owners, return_inverse=True)[1]
    rates = np.bincount(members, accepted) / np.bincount(members)
    variance = float(rates.var(ddof=1) / len(rates)) if len(rates) > 1 else 0.0
    return float(rates.mean()), _interval(float(rates.mean()), variance, len(rates), len(rates), capped=False)


def _interval(
    rate: float, variance: float, trials: float, identities: int, *, capped: bool = True, tail: float = TAIL
) -> tuple[float, float]:
    """Korn and Graubard's: Clopper and Pearson's interval for the independent trials that would have this variance.

    `trials` stands in where the variance says nothing and, if `capped`, is the most that is believed. Each end leaves
    out a chance of `tail`.
    """
    if variance > 0 and 0 < rate < 1:
        worth = rate * (1 - rate) / variance * float(ndtri(tail) / stdtrit(max(identities - 1, 1), tail)) ** 2
        trials = min(trials, worth) if capped else worth
    hits = rate * trials
    low = float(betaincinv(hits, trials - hits + 1, tail)) if rate > 0 else 0.0
    return low, float(betaincinv(hits + 1, trials - hits, 1 - tail)) if rate < 1 else 1.0


def hashes_of(names: Iterable[str]) -> list[str]:
    """What a verifier keeps of its identities' names."""
    return [f"{key:016x}" for key in hashing.derive_keys(hashing.text_keys(names), "calibration").tolist()]


def is_among(vectors: Tensor, units: Tensor) -> np.ndarray:
    """Return whether each quantised row is identical to one of the `units`."""
    return torch.cat([(chunk > IDENTICAL_COSINE).any(dim=1) for chunk in _cosines(vectors, units)]).cpu().numpy()


def own_identities(
    samples: Population, units: Tensor, cohort: Tensor | None, label_hashes: Sequence[str], template_size: int | None
) -> set[str]:
    """The names of those identities that calibrated a verifier or are in its cohort, with a warning if any do.

    Args:
        samples: Single samples, since another seed would pool other templates than calibration did.
        units, cohort: The verifier's quantised rows, before any whitening.
        label_hashes: Those of the verifier's own identities, starting with one for each unit.
    """
    kept = units if cohort is None else torch.cat([units, cohort.to(units.dtype)])
    found = set(samples.identity[is_among(samples.vectors, kept)].tolist())
    named = _known_by_name(samples, units, label_hashes, found)
    # A template equals none of its samples, so the identities behind templates are known only by name.
    if (template_size or 1) > 1 and (renamed := found.difference(named)):
        raise ValueError(
            f"The identity {samples.names[min(renamed)]!r} calibrated this verifier, which does not know it by that "
            "name. Others may have too, and those in its templates can be recognised only by name. Leave all "
            "calibration and cohort identities out of the audit."
        )
    found.update(named)
    if found:
        warn(
            f"The audit leaves out {counted(len(found), 'identity')} of calibration or the cohort, recognised by an "
            "equal sample or by name.",
            InputWarning,
        )
    return {samples.names[identity] for identity in found}


def _known_by_name(samples: Population, units: Tensor, label_hashes: Sequence[str], known: set[int]) -> list[int]:
    """The identities that are named as the verifier's own are, unless that may be chance.

    Two sets that are each numbered from 0 share most names of the smaller one. Such names count only if one of them is
    `known` by a sample too, or if most of them lie nearest to the unit of their name.
    """

    places = {each: place for place, each in enumerate(label_hashes)}
    place = np.array([places.get(each, -1) for each in hashes_of(samples.names)])
    shared = np.flatnonzero(place >= 0).tolist()
    are_numbered = all(samples.names[each][-1].isdigit() for each in shared)
    if not are_numbered or 2 * len(shared) < min(len(place), len(places)) or known.intersection(shared):
        return shared
    with_unit = np.flatnonzero((place >= 0) & (place < len(units)))
    firsts = samples.vectors[torch.as_tensor((samples.counts.cumsum() - samples.counts)[with_unit])]
    ranks = _ranks(firsts, units, place[with_unit])
    if 2 * np.count_nonzero(ranks == 1) > len(ranks):
        return shared
    if 2 * np.count_nonzero(10 * ranks <= len(units)) > len(ranks):  # a weak encoder still puts them near the top
        warn(
            f"{len(shared):,} identities have the names of calibration identities, and resemble them more than "
            "expected by chance. They are kept in the audit, since both sets may be numbered alike. If they are the "
            "same identities, leave them out; if not, give them other names.",
            InputWarning,
        )
    return []


def _ranks(rows: Tensor, units: Tensor, own: np.ndarray) -> np.ndarray:
    """For each quantised row, the place of its `own` unit among all units, from the nearest."""
    ranks, done = np.empty(len(rows), dtype=np.int64), 0
    for cosines in _cosines(rows, units):
        chunk = slice(done, done + len(cosines))
        bars = cosines.gather(1, torch.as_tensor(own[chunk], device=units.device)[:, None])
        ranks[chunk], done = (cosines >= bars).sum(dim=1).cpu().numpy(), chunk.stop
    return ranks


def _cosines(rows: Tensor, columns: Tensor) -> Iterator[Tensor]:
    """Yield the cosines between quantised rows and columns, a few rows at a time."""
    columns = columns.float()
    lengths = exact.paired_products(columns, columns)
    for chunk in rows.split(max(1, COSINES_AT_ONCE // len(columns))):
        yield exact.products(chunk, columns) / (exact.paired_products(chunk, chunk).double()[:, None] * lengths).sqrt()

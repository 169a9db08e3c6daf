"""Every pair among many samples that a verifier accepts, in a time that does not grow with its number of cells."""

from collections.abc import Iterator

import numpy as np

from cove_lightning.core import hashing
from cove_lightning.core.budgets import Shape
from cove_lightning.core.rules import Cove
from cove_lightning.core.scoring.blocks import blocks_of
from cove_lightning.core.scoring.calibration_set import CalibrationSet
from cove_lightning.core.scoring.scores import Units
from cove_lightning.deploy.verifier.cells import Cells

TRIALS_AT_ONCE = 2048
SCORES_AT_ONCE = 1 << 21
# Setting a cell up costs more than deciding it, unless its group has over so many calibration units.
SMALL_GROUP = 128
DENSE_BLOCK = 1 << 14


def accepted_pairs(
    cells: Cells, rule: Cove, everyone: Units, units: np.ndarray, groups: np.ndarray | None
) -> Iterator[np.ndarray]:
    """Arrays of shape `(2, pairs)` that together hold each accepted pair of `units` once.

    Args:
        everyone: The samples that `units` and the pairs are positions in.
        groups: If the verifier has groups, each sample's as its place in `cells.names`, or -1 if it has none there.
            A pair then starts with its probe or, with one side, with the sample of the earlier group.
    """
    if groups is None:
        yield from _in_cell(cells.whole, rule, everyone, units, None)
        return
    calibration, unit_groups = cells.whole.units, cells.places_of(cells.groups or ())
    probes, references = _by_side(everyone, units[groups[units] >= 0], groups)
    own_probes, own_references = _by_side(calibration, np.arange(len(calibration)), unit_groups)
    tried, facing = everyone[references].to_float(), calibration[own_references]
    for group in np.unique(groups[probes]).tolist():
        name, rows = cells.names[group], probes[groups[probes] == group]
        own = calibration[own_probes[unit_groups[own_probes] == group]]
        start = facing_start = 0
        if everyone.is_reference is None:  # any two samples pair, so each two groups meet once
            yield from _in_cell(cells.set_of((name, name)), rule, everyone, rows, None)
            start = int(np.searchsorted(groups[references], group, side="right"))
            facing_start = int(np.searchsorted(unit_groups[own_references], group, side="right"))
        columns = references[start:]
        if len(own) > SMALL_GROUP:
            for other in np.unique(groups[columns]).tolist():
                cell = cells.set_of((name, cells.names[other]))
                yield from _in_cell(cell, rule, everyone, rows, columns[groups[columns] == other])
        elif len(own) and len(columns):
            band = _Band(rule, own, facing[facing_start:], unit_groups[own_references[facing_start:]], len(cells.names))
            for left, right in band.accepted(everyone[rows], tried[start:], groups[columns]):
                yield np.stack([rows[left], columns[right]])


def decided(
    calibration: CalibrationSet, rule: Cove, everyone: Units, probes: np.ndarray, references: np.ndarray
) -> np.ndarray:
    """Return the rule's decision on each pair of one cell. The pairs are positions in `everyone`."""
    decisions = np.empty(len(probes), dtype=bool)
    for start in range(0, len(probes), TRIALS_AT_ONCE):
        chunk = slice(start, start + TRIALS_AT_ONCE)
        decisions[chunk] = calibration.accepts(everyone[probes[chunk]], everyone[references[chunk]], rule)
    return decisions


def _by_side(everyone: Units, units: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the units that can be probes, and those that can be references, each sorted by group."""
    units = units[np.argsort(groups[units], kind="stable")]
    sides = everyone.is_reference
    return (units, units) if sides is None else (units[~sides[units]], units[sides[units]])


def _in_cell(
    calibration: CalibrationSet, rule: Cove, everyone: Units, rows: np.ndarray, columns: np.ndarray | None
) -> Iterator[np.ndarray]:
    """The accepted pairs of a row and a column or, without `columns`, of two rows."""
    floor = rule.threshold(calibration)
    if floor == np.inf:
        return
    for block in blocks_of(everyone[rows], None if columns is None else everyone[columns]):
        left, right, _ = block.above(floor)
        ends = np.stack([rows[left], (rows if columns is None else columns)[right]])
        first = each = np.arange(len(left))
        if len(left) > DENSE_BLOCK:  # as where many rows are equal, whose pairs need only one decision
            first, each = _distinct_pairs(everyone, ends)
        yield ends[:, decided(calibration, rule, everyone, *ends[:, first])[each]]


def _distinct_pairs(everyone: Units, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One pair of each distinct content, and which of those each pair equals."""
    used = np.flatnonzero(np.bincount(ends.ravel()))
    contents = np.zeros(len(everyone), dtype=np.uint64)
    contents[used] = hashing.row_keys(everyone[used].vectors.cpu().numpy())
    _, first, each = np.unique(
        hashing.mix(contents)[ends[0]] ^ contents[ends[1]], return_index=True, return_inverse=True
    )
    return first, each


class _Band:
    """The two-sided cells that share one group's probes, decided together.

    Args:
        own: That group's calibration probes.
        facing, facing_groups: The calibration references of the other groups, by ascending group.
    """

    def __init__(self, rule: Cove, own: Units, facing: Units, facing_groups: np.ndarray, group_count: int) -> None:
        self._own, self._facing, self._facing_groups = own, facing, facing_groups
        self._budgets = np.zeros(group_count, dtype=np.int64)
        self._floors, self._caps = np.full((2, group_count), np.inf)
        pairs = facing.score_matrix(own).cpu().numpy()
        sizes = np.bincount(facing_groups, minlength=group_count)
        for size in np.unique(sizes[sizes > 0]).tolist():
            alike, shape = sizes == size, Shape(len(own) + size, len(own))
            budget, cap = rule.budget(shape), rule.cap(shape)
            self._budgets[alike] = budget
            self._caps[alike] = np.inf if cap is None else cap
            if budget > shape.pairs():
                self._floors[alike] = -np.inf
            elif budget:
                by_cell = pairs[alike[facing_groups]].reshape(-1, shape.pairs())
                self._floors[alike] = np.partition(by_cell, -budget, axis=1)[:, -budget]
        self._pairs = _Tally(facing_groups[:, None], pairs, self._floors[facing_groups, None])

    def accepted(self, probes: Units, references: Units, groups: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The positions of the accepted probes and references, given each reference's group."""
        floors, group_count = self._floors[groups], len(self._floors)
        against_own = references.score_matrix(self._own).cpu().numpy()
        reference_loads = _Tally(np.arange(len(references))[:, None], against_own, floors[:, None])
        step = max(1, SCORES_AT_ONCE // max(len(references), len(self._facing)))
        for start in range(0, len(probes), step):
            chunk = probes[start : start + step]
            runs = np.arange(len(chunk))[:, None] * group_count + self._facing_groups
            probe_loads = _Tally(
                runs, chunk.score_matrix(self._facing).cpu().numpy(), self._floors[self._facing_groups]
            )
            every_score = chunk.score_matrix(references).cpu().numpy()
            rows, columns = np.nonzero(every_score > floors)
            scores, cell = every_score[rows, columns], groups[columns]
            run = rows * group_count + cell
            hub_load = probe_loads.reaching(run, scores) + reference_loads.reaching(columns, scores)
            load_above = probe_loads.reaching(run, -np.inf) + reference_loads.reaching(columns, -np.inf)
            rank = 1 + self._pairs.reaching(cell, scores) + hub_load
            kept = (rank <= self._budgets[cell]) & (load_above <= self._caps[cell])
            yield start + rows[kept], columns[kept]


class _Tally:
    """The scores that are above their floors, each in a numbered run. The three arrays broadcast."""

    def __init__(self, runs: np.ndarray, scores: np.ndarray, floors: np.ndarray) -> None:
        above = scores > floors
        self._keys = np.sort(_keys(np.broadcast_to(runs, scores.shape)[above], scores[above]))

    def reaching(self, runs: np.ndarray, bars: np.ndarray | float) -> np.ndarray:
        """Count, for each run, the scores that are at least its bar."""
        return np.searchsorted(self._keys, _keys(runs, np.inf)) - np.searchsorted(self._keys, _keys(runs, bars))


def _keys(runs: np.ndarray, scores: np.ndarray | float) -> np.ndarray:
    """Complex numbers sort by their real part and then by the other, so these sort by run and then by score."""
    keys = runs.astype(np.complex128)
    keys.imag = scores
    return keys

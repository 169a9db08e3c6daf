"""A verifier's calibration sets: one for all trials, or one for each pair of groups."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from cove_lightning.core.feedback import counted
from cove_lightning.core.labels import as_labels, factorise
from cove_lightning.core.rules import Cove
from cove_lightning.core.scoring.calibration_set import CalibrationSet
from cove_lightning.core.scoring.scores import Units
from cove_lightning.core.warning_classes import GuaranteeWarning, warn

MOST_KEPT = 512
LISTED_CELLS = 3
IDLE_GROUPS = "`groups` has no effect: this verifier was not calibrated with `per_group`."
GroupPair = tuple[str, str] | None


@dataclass(frozen=True)
class Reach:
    """What `Verifier.reach` returns: whether there are enough calibration identities for a false-accept rate (FAR).

    Attributes:
        far: The FAR that was asked for.
        confidence: The probability of keeping it, or None if it is kept on average.
        rule: `cove` or `cove_capped`.
        num_calibration: The number of identities that calibrate these trials.
        level: An upper bound on the mean FAR. It is 0 if the FAR is unreachable.
        identities_needed: The fewest calibration identities with which anything is accepted.
        shortfall: Why nothing is accepted, or the empty string.
    """

    far: float
    confidence: float | None
    rule: str
    num_calibration: int
    level: float
    identities_needed: int
    shortfall: str


class Cells:
    """Calibration units, probes first, with each one's group if the groups are calibrated apart."""

    def __init__(self, units: Units, groups: list[str] | None) -> None:
        self.whole, self.groups = CalibrationSet(units), groups
        self._members: dict[str, list[int]] = {}
        for unit, group in enumerate(groups or ()):
            self._members.setdefault(group, []).append(unit)
        self._sets: dict[GroupPair, CalibrationSet] = {}

    @cached_property
    def names(self) -> list[str]:
        """The groups that calibration has."""
        return sorted(self._members)

    def places_of(self, groups: Iterable[str | None]) -> np.ndarray:
        """Each group's place in `names`, or -1 if calibration lacks it."""
        places: dict[str | None, int] = {name: place for place, name in enumerate(self.names)}
        return np.array([places.get(group, -1) for group in groups], dtype=np.int64)

    def set_of(self, pair: GroupPair) -> CalibrationSet:
        """The calibration set for a probe and a reference of two groups. It is empty if either has no unit to give."""
        if pair is None:
            return self.whole
        if (found := self._sets.get(pair)) is None:
            if len(self._sets) >= MOST_KEPT:
                self._sets = {}
            found = self._sets[pair] = CalibrationSet(self._units_of(*pair))
        return found

    def split(self, groups: Any, count: int) -> Iterator[tuple[GroupPair, np.ndarray]]:
        """The rows of each cell, from the `groups` argument of a call on `count` trials."""
        if self.groups is None:
            if groups is not None:
                warn(IDLE_GROUPS)
            yield None, np.arange(count)
            return
        if not isinstance(groups, tuple | list) or len(groups) != 2:
            raise ValueError(
                "This verifier was calibrated for each group. Give `groups` as a pair: the groups of the probes, and "
                "those of the references."
            )
        sides = (as_labels([each] * count if isinstance(each, str | int) else each, "groups", count) for each in groups)
        pairs, codes = factorise(zip(*sides, strict=True))
        order = np.argsort(codes, kind="stable")
        yield from zip(pairs, np.split(order, np.bincount(codes).cumsum()[:-1]), strict=False)

    def reach(self, rule: Cove, pair: GroupPair) -> Reach:
        """What a rule can promise in a cell."""
        shape = self.set_of(pair).shape
        needed = rule.identities_needed(shape.two_sided)
        level = rule.level(shape) if rule.budget(shape) else 0.0
        shortfall = "" if level else self._shortfall(rule.far, needed, pair)
        return Reach(rule.far, rule.guarantee.confidence, rule.name, shape.size, level, needed, shortfall)

    def warn_of_unreachable(self, rule: Cove, pairs: Iterable[GroupPair]) -> None:
        """Warn of each of these pairs of groups for which the rule accepts nothing."""
        short = [pair for pair in pairs if not rule.budget(self.set_of(pair).shape)]
        if short:
            reasons = " ".join(self.reach(rule, pair).shortfall for pair in short[:LISTED_CELLS])
            others = len(short) - LISTED_CELLS
            more = f" It is unreachable for {counted(others, 'more group pair')}." if others > 0 else ""
            warn(f"{reasons}{more} Nothing is accepted{' there' if self.groups else ''}.", GuaranteeWarning)

    def _shortfall(self, far: float, needed: int, pair: GroupPair) -> str:
        shape = self.set_of(pair).shape
        has = f"{shape.size:,}"
        if shape.probes is not None and shape.size:
            has += f", as {shape.probes:,} probes and {shape.size - shape.probes:,} references"
        where = ""
        if pair is not None:
            where = f" within the group {pair[0]!r}" if pair[0] == pair[1] else f" between {pair[0]!r} and {pair[1]!r}"
            has = " and ".join(f"{len(self._members.get(name, ())):,} of {name!r}" for name in dict.fromkeys(pair))
        return (
            f"FAR {far:g} is unreachable{where}: it needs {needed:,} calibration identities"
            f"{', half for each side,' if shape.two_sided else ''} with these settings, and this verifier has {has}."
        )

    def _units_of(self, first: str, second: str) -> Units:
        units = self.whole.units
        probes, references = (np.array(self._members.get(name, ()), dtype=np.intp) for name in (first, second))
        if units.is_reference is not None:
            probes, references = probes[~units.is_reference[probes]], references[units.is_reference[references]]
        elif first == second:
            return units[probes]
        chosen = np.r_[probes, references] if len(probes) and len(references) else probes[:0]
        return replace(units[chosen], is_reference=np.arange(len(chosen)) >= len(probes))

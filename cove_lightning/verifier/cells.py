"""A verifier's calibration sets: one for all trials, or one for each pair of groups."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from cove_lightning.core.calibration import CalibrationSet
from cove_lightning.core.labels import as_labels, factorise
from cove_lightning.core.rules import Cove
from cove_lightning.core.scores import Units

MOST_KEPT = 512
GroupPair = tuple[str, str] | None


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
                warnings.warn(
                    "`groups` has no effect: this verifier was not calibrated with `per_group`.", stacklevel=4
                )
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

    def unreachable(self, rule: Cove, pair: GroupPair) -> str | None:
        """Why a rule accepts nothing in a cell, if that is so."""
        shape = self.set_of(pair).shape
        if rule.budget(shape):
            return None
        needed = rule.identities_needed(shape.two_sided)
        has = f"{shape.size:,}"
        if shape.probes is not None and shape.size:
            has += f", as {shape.probes:,} probes and {shape.size - shape.probes:,} references"
        where = ""
        if pair is not None:
            where = f" within the group {pair[0]!r}" if pair[0] == pair[1] else f" between {pair[0]!r} and {pair[1]!r}"
            has = " and ".join(f"{len(self._members.get(name, ())):,} of {name!r}" for name in dict.fromkeys(pair))
        return (
            f"FAR {rule.far:g} is unreachable{where}: it needs {needed:,} calibration identities"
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

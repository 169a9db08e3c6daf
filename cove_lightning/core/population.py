"""Samples grouped by identity, in a seeded order that makes every later choice independent of the rows' order."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cove_lightning.core import hashing
from cove_lightning.core.budgets import Shape
from cove_lightning.core.scoring import exact

NO_UNIT = -1


@dataclass(frozen=True, kw_only=True)
class Population:
    """All the samples of an evaluation or a calibration, sorted by identity. `intake.build_population` makes one.

    A *unit* is one embedded sample or template, and arguments named `units` are positions in the population. A *run*
    is the consecutive units of one identity or, with two sides, of one side of it, probes first. Identities, and the
    units of each run, are in hashed order, so the first few of either are a uniform random choice.

    Attributes:
        names, keys, role, groups: Each identity's label, hash, role (such as "cohort") and group.
        vectors, identity, rows: Each unit's quantised embedding, identity, and row in the input.
        is_reference, session: Each unit's side and session, where those are known.
        sample: For each unit, a code that is equal for a probe and a reference made from the same sample.
        sample_ids, row_in_role: Each input row's sample id, and its position among the rows of its role.
    """

    names: list[str]
    keys: np.ndarray
    role: np.ndarray
    groups: list[str | None] | None
    vectors: Tensor
    identity: np.ndarray
    rows: np.ndarray
    is_reference: np.ndarray | None
    session: np.ndarray | None
    sample: np.ndarray | None = None
    sample_ids: list[str | None]
    row_in_role: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def two_sided(self) -> bool:
        """Whether probes and references are different kinds of sample."""
        return self.is_reference is not None

    @cached_property
    def run(self) -> np.ndarray:
        """The index of each unit's run."""
        return self.identity if self.is_reference is None else 2 * self.identity + self.is_reference

    def count_by_run(self, units: np.ndarray | slice) -> np.ndarray:
        """Count the given units in each run, with a row for each identity and a column for each side."""
        sides = 1 + self.two_sided
        return np.bincount(self.run[units], minlength=len(self.names) * sides).reshape(-1, sides)

    @cached_property
    def run_counts(self) -> np.ndarray:
        """The size of each run, with a row for each identity and a column for each side."""
        return self.count_by_run(slice(None))

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of units of each identity."""
        return self.run_counts.sum(axis=1)

    @cached_property
    def _run_starts(self) -> np.ndarray:
        return self.run_counts.cumsum() - self.run_counts.ravel()

    @cached_property
    def place_in_run(self) -> np.ndarray:
        """Each unit's position within its run."""
        return np.arange(len(self)) - self._run_starts[self.run]

    @property
    def separators(self) -> list[np.ndarray]:
        """The labels, other than the side, in which the two units of a genuine trial must differ."""
        return [each for each in (self.session, self.sample) if each is not None]

    @cached_property
    def listed_twice(self) -> np.ndarray:
        """For each identity, how many of its probes are also one of its references, or a part of its template."""
        if self.sample is None or self.is_reference is None:
            return np.zeros(len(self.names), dtype=np.int64)
        twice = self._shares_label(self.sample, self.is_reference) & ~self.is_reference
        return np.bincount(self.identity[twice], minlength=len(self.names))

    def _shares_label(self, label: np.ndarray, members: np.ndarray) -> np.ndarray:
        """Return, for each unit, whether one of its identity's `members` has the same label."""
        identity_labels = self.identity.astype(np.int64) * (label.max() + 2) + label
        return np.isin(identity_labels, identity_labels[members])

    def names_of(self, unit: int) -> tuple[str, str]:
        """Return a unit's identity name, and its sample id or else its row in the input."""
        row = self.rows[unit]
        sample_id = self.sample_ids[row]
        return self.names[self.identity[unit]], f"row {self.row_in_role[row]}" if sample_id is None else sample_id

    def identities_in_role(self, role: str) -> np.ndarray:
        """Return the identities whose rows were given for a role."""
        return np.flatnonzero(self.role == role)

    def vectors_and_sides(self, units: np.ndarray) -> tuple[Tensor, np.ndarray | None]:
        """Return the vectors of the given units, and their `is_reference` if there are two sides."""
        return self.vectors[torch.from_numpy(units)], None if self.is_reference is None else self.is_reference[units]

    def probes_first(self, units: np.ndarray) -> np.ndarray:
        """Return the given units, stably sorted so that probes come before references."""
        return units if self.is_reference is None else units[np.argsort(self.is_reference[units], kind="stable")]

    def shape_of(self, units: np.ndarray) -> Shape:
        """Return the shape of the calibration set that the given units would make."""
        return Shape(len(units), None if self.is_reference is None else int((~self.is_reference[units]).sum()))

    def pick_calibration_units(self, identities: np.ndarray, draw_keys: np.ndarray | None = None) -> np.ndarray:
        """Pick one unit of each identity, as `pick_units` does.

        With two sides, the first half of the identities give a probe and the rest a reference. An identity without that
        side gets `NO_UNIT`, since taking its other side would bias the calibration.
        """
        return self.pick_units(identities, draw_keys, references=np.arange(len(identities)) >= len(identities) // 2)

    def pick_units(
        self, identities: np.ndarray, draw_keys: np.ndarray | None, references: np.ndarray | bool
    ) -> np.ndarray:
        """Pick each identity's first unit of the wanted side, or a random one by `draw_keys`; or else `NO_UNIT`."""
        runs = 2 * identities + references if self.two_sided else identities
        counts = self.run_counts.ravel()[runs]
        units = self._run_starts[runs]
        if draw_keys is not None:
            units = units + (hashing.mix(draw_keys) % np.maximum(counts, 1).astype(np.uint64)).astype(int)
        return np.where(counts > 0, units, NO_UNIT)

    def representatives(self, identities: np.ndarray) -> np.ndarray:
        """Return the first calibration unit of each identity, and skip identities that lack their side."""
        units = self.pick_calibration_units(identities)
        return units[units != NO_UNIT]

    def sample_evenly(self, identities: np.ndarray, most_each: int, most: int) -> np.ndarray:
        """Return units of the identities, one from each run in turn, so that any prefix covers them evenly."""
        chosen = np.zeros(len(self.names), dtype=bool)
        chosen[identities] = True
        units = np.flatnonzero(chosen[self.identity] & (self.place_in_run < most_each))
        units = units[np.argsort(self.place_in_run[units], kind="stable")]
        if self.is_reference is not None:  # the sides take turns too, so that a small one is not crowded out
            side = self.is_reference[units]
            units = units[np.argsort(np.where(side, side.cumsum(), (~side).cumsum()), kind="stable")]
        return units[:most]

    def subset(self, units: np.ndarray, is_reference: np.ndarray | None) -> tuple["Population", np.ndarray]:
        """Return the population of the given ascending units and sides, and its identities' indices in this one."""
        present, identity = np.unique(self.identity[units], return_inverse=True)
        part = replace(
            self._with_units(units, is_reference),
            names=[self.names[each] for each in present],
            keys=self.keys[present],
            role=self.role[present],
            groups=self.groups and [self.groups[each] for each in present],
            identity=identity.astype(np.int32),
        )
        return part, present

    def with_templates(self, size: int) -> "Population":
        """Pool each identity's first `size` references into a template. With one side, its other units are probes."""
        candidates = self.is_reference if self.is_reference is not None else np.ones(len(self), dtype=bool)
        members = candidates & (self.place_in_run < size) & (self.run_counts.ravel()[self.run] >= size)
        parts = np.flatnonzero(members).reshape(-1, size)
        if not len(parts):
            raise ValueError(
                f"No identity has the {size:,} {'references' if self.two_sided else 'samples'} needed for a template. "
                "Lower `template_size`."
            )
        probes = np.flatnonzero(~candidates if self.two_sided else ~members)
        units = np.r_[probes, parts[:, 0]]
        is_reference = np.arange(len(units)) >= len(probes)
        order = np.lexsort((is_reference, self.identity[units]))
        result = self._with_units(units[order], is_reference[order])
        pooled = exact.quantise(exact.pool_templates(self.vectors[torch.from_numpy(parts)]))
        exact.require_directions(pooled, "templates", lambda row: f"of {self.names_of(parts[row, 0])[0]!r}")
        result.vectors[torch.from_numpy(is_reference[order])] = pooled

        def pooled_label(label: np.ndarray | None) -> np.ndarray | None:
            # A template has the sessions and samples of all its members, so a probe with any of them shares its label.
            return None if label is None else np.where(self._shares_label(label, members), -1, label)[units[order]]

        return replace(result, session=pooled_label(self.session), sample=pooled_label(self.sample))

    def _with_units(self, units: np.ndarray, is_reference: np.ndarray | None) -> "Population":
        return replace(
            self,
            vectors=self.vectors[torch.from_numpy(units)],
            identity=self.identity[units],
            rows=self.rows[units],
            is_reference=is_reference,
            session=None if self.session is None else self.session[units],
            sample=None if self.sample is None else self.sample[units],
        )

"""Who does what in an evaluation: the cohort, the identities that calibrate or are tried, and each draw's units."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from cove_lightning.core import hashing, options, roles
from cove_lightning.core.budgets import least_passing
from cove_lightning.core.population import Population
from cove_lightning.core.rows import Rows
from cove_lightning.core.scores import make_score, needs_cohort
from cove_lightning.core.shapes import Shape
from cove_lightning.evaluation.settings import DEFAULT_COHORT_SHARE, DEFAULT_MOST_CALIBRATION, Settings


@dataclass(frozen=True)
class RowsByRole:
    """The data of an evaluation. `calibration` belongs to the fixed split, and `cohort` is a given one."""

    embeddings: Rows
    calibration: Rows | None = None
    cohort: Rows | None = None

    @classmethod
    def of_call(cls, arguments: Mapping[str, Any]) -> "RowsByRole":
        """The data among the arguments of `evaluate`."""
        return cls(Rows.among(arguments), *given_rows(arguments))

    def present(self) -> dict[str, Rows]:
        """The roles that have rows of their own."""
        return {role: rows for role, rows in vars(self).items() if rows is not None}


def given_rows(arguments: Mapping[str, Any]) -> tuple[Rows | None, Rows | None]:
    """The rows of the options `calibration` and `cohort`, where a call gives any."""
    calibration, cohort = arguments.get("calibration"), arguments.get("cohort")
    return (
        None if calibration is None else Rows.given_as("calibration", calibration),
        Rows.given_as("cohort", cohort) if options.holds_rows(cohort) else None,
    )


class Protocol:
    """An evaluation, laid out and checked.

    Attributes:
        calibrating, tried: The identities that may calibrate and be tried. They are the same under the random split.
        cohort: The cohort's units.
        size: The number m of calibration identities in a draw.
    """

    def __init__(self, data: RowsByRole, settings: Settings) -> None:
        self.settings = settings = _completed(settings, data)
        self.population = population = Population(data.present(), settings.seed)

        self.calibrating, self.tried = self._split()
        held_out = population.of_role("cohort") if settings.cohort is None else self._cohort_identities()
        self.calibrating, self.tried = np.setdiff1d(self.calibrating, held_out), np.setdiff1d(self.tried, held_out)
        self.cohort = population.spread_over(held_out, options.MAX_COHORT, options.MAX_COHORT)
        self.cohort_identities = len(held_out)

        self.size = settings.num_calibration or self._default_size(len(self.calibrating))
        self._check()
        self.shape = Shape(self.size)
        self.fars = settings.fars(self.shape)
        self.reachable = [far for far in self.fars if settings.cove(far).reaches(self.shape)]
        cohort = population.vectors[torch.as_tensor(self.cohort)]
        self.units = make_score(settings.score, cohort, settings.cohort_top_k).units(population.vectors)

    @cached_property
    def draws(self) -> np.ndarray:
        """The calibration units of each draw, one row each, in an order that is itself random."""
        population, keys = self.population, self.population.keys[self.calibrating]
        draws = np.empty((self.settings.draws, self.size), dtype=np.int32)
        for index, units in enumerate(draws):
            tickets = hashing.salted(keys, "draw", index)
            winners = np.argpartition(tickets, self.size - 1)[: self.size]
            winners = winners[np.argsort(tickets[winners])]
            chosen = self.calibrating[winners]
            turn = hashing.mix(tickets[winners]) % population.counts[chosen].astype(np.uint64)
            units[:] = population.starts[chosen] + turn.astype(np.int64)
        return draws

    def explain_unreachable(self, far: float) -> str:
        """Why a FAR is out of reach, and what would bring it in."""
        settings = self.settings
        needed = settings.cove(far).identities_needed()
        at = "" if settings.confidence is None else f" at confidence {settings.confidence:g}"
        text = f"FAR {far:g} is unreachable{at} with m = {self.size:,}. It needs {needed:,} calibration identities"
        if needed > options.MAX_CALIBRATION:
            return f"{text}, over the limit of {options.MAX_CALIBRATION:,}: ask for a larger FAR."
        where = "in all" if settings.split == "random" else "on the calibration side"
        setting = f"set `num_calibration={needed}` with {self._with_cohort(needed + self._spared):,} {where}"
        found = f"Found {self._identities_found:,}."
        if needed > DEFAULT_MOST_CALIBRATION:
            return f"{text}: {setting}. {found}"
        by_default = self._with_cohort(least_passing(lambda count: self._default_size(count) >= needed))
        how = "with these settings" if settings.num_calibration is None else "if `num_calibration` is left out"
        return f"{text}: {by_default:,} {where} {how}, or {setting}. {found}"

    @property
    def _spared(self) -> int:
        """Identities of the calibration side that must stay out of a draw to be tried."""
        return 2 if self.settings.split == "random" else 0

    @property
    def _identities_found(self) -> int:
        return len(self.calibrating) + (0 if self.settings.cohort is None else self.cohort_identities)

    def _default_size(self, available: int) -> int:
        return min(available // 2 if self.settings.split == "random" else available, DEFAULT_MOST_CALIBRATION)

    def _with_cohort(self, rest: int) -> int:
        share = self.settings.cohort
        if share is None:
            return rest
        return least_passing(lambda total: total - max(round(share * total), self.cohort_identities) >= rest)

    def _split(self) -> tuple[np.ndarray, np.ndarray]:
        population = self.population
        main = population.of_role("embeddings")
        if self.settings.split == "random":
            return main, main
        if self.settings.split == "fixed":
            return population.of_role("calibration"), main
        groups = [str(population.groups[identity]) for identity in main] if population.groups else []
        order = hashing.shuffled(groups, "groups", self.settings.seed)
        if len(order) < 2:
            raise ValueError(f"The group split needs at least two groups, found {len(order)}. Give `groups`.")
        calibrating = set(order[: len(order) // 2])
        calibrates = np.array([group in calibrating for group in groups])
        return main[calibrates], main[~calibrates]

    def _cohort_identities(self) -> np.ndarray:
        share, population = self.settings.cohort, self.population
        assert share is not None
        units = np.isin(population.identity, self.calibrating)
        cohort = roles.split_identities(
            [population.names[identity] for identity in population.identity[units].tolist()],
            {"cohort": share, "rest": 1 - share},
            self.settings.seed,
            lottery=roles.cohort_lottery,
            least_rows={"cohort": options.MIN_COHORT},
        )["cohort"]
        return np.flatnonzero([name in cohort for name in population.names])

    def _check(self) -> None:
        beside = f" beside the cohort's {self.cohort_identities:,}" if self.cohort_identities else ""
        available = len(self.calibrating)
        if len(self.tried) < 2 or available <= self._spared:
            counts = f"{available}" if self._spared else f"{available} to calibrate and {len(self.tried)} to try"
            raise ValueError(
                f"Too few identities: found {counts}{beside}. An evaluation needs at least one to calibrate and two "
                "others for an impostor trial. Check that the labels name identities, and that all the data arrived."
            )
        if self.population.counts[self.tried].max() < 2:
            raise ValueError(
                f"Each of the {len(self.tried):,} identities has a single sample, so there is no genuine trial and no "
                "TAR. At least one identity needs two samples."
            )
        if self.size > available - self._spared:
            raise ValueError(
                f"num_calibration is {self.size:,}, which takes {self.size + self._spared:,} identities; found "
                f"{available:,}{beside}. Add identities, or set `num_calibration={available - self._spared}` or less."
            )
        if self.size * self.settings.draws > options.MAX_DRAWN_UNITS:
            raise ValueError(
                f"{self.settings.draws:,} draws of {self.size:,} units pass the limit of {options.MAX_DRAWN_UNITS:,} "
                f"in all. Set `draws={options.MAX_DRAWN_UNITS // self.size}` or less."
            )


def _completed(settings: Settings, data: RowsByRole) -> Settings:
    settings.check_calibration_pool(data.calibration is not None)
    if data.cohort is not None:
        return replace(settings, cohort=None)
    if settings.cohort is None and needs_cohort(settings.score):
        return replace(settings, cohort=DEFAULT_COHORT_SHARE)
    return settings

"""The roles in an evaluation: the cohort, the identities that calibrate or are tried, and each draw's samples."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from cove_lightning.core import hashing, options, roles, trial_pairs
from cove_lightning.core.intake import build_population
from cove_lightning.core.labels import absent_labels
from cove_lightning.core.options import DEFAULT_COHORT_SHARE
from cove_lightning.core.population import NO_UNIT
from cove_lightning.core.rows import Rows
from cove_lightning.core.rules import Rule
from cove_lightning.core.scoring.scores import make_score, needs_cohort
from cove_lightning.core.warning_classes import COVEWarning, InputWarning
from cove_lightning.evaluation.calibration_cells import Cell
from cove_lightning.evaluation.grouping import Grouping
from cove_lightning.evaluation.search.galleries import Search
from cove_lightning.evaluation.settings import DEFAULT_FARS, DEFAULT_MOST_CALIBRATION, Settings


@dataclass(frozen=True)
class RowsByRole:
    """The rows of an evaluation. `calibration` is the pool of the fixed split, and `cohort` a cohort given as rows."""

    embeddings: Rows
    calibration: Rows | None = None
    cohort: Rows | None = None

    def present(self) -> dict[str, Rows]:
        """Return the rows of each role that has any, by the role's name."""
        return {role: rows for role, rows in vars(self).items() if rows is not None}

    @property
    def device(self) -> torch.device:
        """Where the embeddings lie. The other roles follow them there when they are scored."""
        return self.embeddings.vectors.device

    def to(self, device: torch.device) -> "RowsByRole":
        """Return the same data with the embeddings on another device."""
        return replace(self, embeddings=self.embeddings.to(device))

    def scored_identities(self, ignored: tuple[str, ...] | None) -> set[str]:
        """Return the identities that may calibrate or be tried."""
        calibrating = self.calibration.identities if self.calibration else ()
        return {*self.embeddings.identities, *calibrating}.difference(ignored or ())

    def absent_label_warnings(self, ignored: tuple[str, ...] | None) -> list[COVEWarning]:
        """Return a warning if a label that is to be ignored is on no row."""
        identities = (rows.identities for rows in self.present().values())
        return [InputWarning(text) for text in absent_labels(ignored or (), *identities)]


def calibration_rows(calibration: Any) -> Rows | None:
    """Return the rows of the argument `calibration`, or None if it was left out."""
    return None if calibration is None else Rows.from_argument("calibration", calibration)


def cohort_rows(cohort: Any) -> Rows | None:
    """Return the rows of the argument `cohort`, or None if it is a share or was left out."""
    return Rows.from_argument("cohort", cohort, needs_identities=False) if options.holds_rows(cohort) else None


class Protocol:
    """Who calibrates and who is tried in an evaluation. Making one checks the data, and scores nothing.

    Attributes:
        calibrating: The identities that may calibrate.
        tried: The identities that may be tried. Under the random split they are the same ones.
        rows_by_role: The rows that were given, less those of ignored identities.
        cohort: The cohort's units.
        size: The number m of identities in a draw.
        search: The galleries to try too, if an FPIR was asked for.
    """

    def __init__(self, data: RowsByRole, settings: Settings) -> None:
        self.settings = settings = _fit_settings_to_data(settings, data)
        present = {role: rows.without_identities(settings.ignore_identities) for role, rows in data.present().items()}
        self.rows_by_role = present
        self.intake = build_population(present, settings.seed, settings.template_size)
        self.population = population = self.intake.population

        self.calibrating, self.tried = self._split()
        held_out = population.identities_in_role("cohort") if settings.cohort is None else self._cohort_identities()
        self.calibrating, self.tried = np.setdiff1d(self.calibrating, held_out), np.setdiff1d(self.tried, held_out)
        self.cohort = self._cohort_units(held_out)
        self.cohort_identities = len(held_out)

        self.size = settings.num_calibration or self.default_size(len(self.calibrating))
        self._check()
        self._score = make_score(
            settings.score, *population.vectors_and_sides(self.cohort), top_k=settings.cohort_top_k
        )
        self._require_directions(held_out)
        self.search = Search(settings, population, self.calibrating, self.tried) if settings.fpir else None

    @cached_property
    def whole(self) -> Cell:
        """All the data as one cell, with the calibration set of each draw."""
        keys = self.population.keys[self.calibrating]
        drawn, draws = [], []
        for index in range(self.settings.draws):
            tickets = hashing.derive_keys(keys, "draw", index)
            winners = np.argpartition(tickets, self.size - 1)[: self.size]
            winners = winners[np.argsort(tickets[winners])]
            units = self.population.pick_calibration_units(self.calibrating[winners], tickets[winners])
            drawn.append(self.calibrating[winners].astype(np.int32))
            draws.append(units[units != NO_UNIT].astype(np.int32))
        return Cell(
            settings=self.settings,
            population=self.population,
            score=self._score,
            calibrating=self.calibrating,
            tried=self.tried,
            drawn=drawn,
            draws=draws,
        )

    @cached_property
    def grouping(self) -> Grouping | None:
        """The cells of the groups, if each is calibrated alone."""
        return Grouping.from_cell(self.whole) if self.settings.per_group else None

    @property
    def calibrated(self) -> Cell | Grouping:
        """What the rules are run on: the groups' cells under `per_group`, and otherwise the whole."""
        return self.grouping or self.whole

    @cached_property
    def defaults_in_reach(self) -> tuple[float, ...]:
        """The default FARs that most draws reach. Under `per_group`, one group that reaches a FAR is enough."""
        cells = self.grouping.within.values() if self.grouping else [self.whole]
        return tuple(far for far in DEFAULT_FARS if any(self.settings.cove(far).reaches(each.shape) for each in cells))

    @property
    def fars(self) -> tuple[float, ...]:
        """The FARs to report. With none in reach the largest default stays, so that the report can say why."""
        return self.settings.far or self.defaults_in_reach or DEFAULT_FARS[:1]

    @property
    def asked(self) -> list[Rule]:
        """Each rule that was asked for, at each FAR to report."""
        return [rule for far in self.fars for rule in self.settings.rules_at(far)]

    @cached_property
    def rules(self) -> list[Rule]:
        """The rules to run: those of `asked` whose FAR is in reach."""
        return [rule for rule in self.asked if self.calibrated.reaches(rule.yardstick)]

    @property
    def reachable(self) -> list[float]:
        """The FARs that COVE reaches."""
        return [far for far in self.fars if self.settings.cove(far) in self.rules]

    @property
    def least_tried(self) -> int:
        """How many of the identities that could calibrate must stay out of a draw, to be tried."""
        return 2 if self.settings.split == "random" else 0

    def default_size(self, available: int) -> int:
        """Return the default number of identities in a draw, when `available` identities can calibrate."""
        return min(available // 2 if self.settings.split == "random" else available, DEFAULT_MOST_CALIBRATION)

    def _split(self) -> tuple[np.ndarray, np.ndarray]:
        population = self.population
        main = population.identities_in_role("embeddings")
        if self.settings.split == "random":
            return main, main
        if self.settings.split == "fixed":
            return population.identities_in_role("calibration"), main
        groups = [str(population.groups[identity]) for identity in main] if population.groups else []
        order = hashing.shuffle(groups, "groups", self.settings.seed)
        if len(order) < 2:
            raise ValueError(f"The group split needs at least two groups, found {len(order)}. Give `groups`.")
        calibrating = set(order[: len(order) // 2])
        calibrates = np.array([group in calibrating for group in groups])
        return main[calibrates], main[~calibrates]

    def _cohort_identities(self) -> np.ndarray:
        share, population = self.settings.cohort, self.population
        assert share is not None
        on_each_side = population.run_counts.min(axis=1)
        cohort = roles.split_identities(
            {population.names[each]: int(on_each_side[each]) for each in self.calibrating},
            {"cohort": share, "rest": 1 - share},
            self.settings.seed,
            sort_keys=roles.cohort_keys,
            least_rows={"cohort": options.MIN_COHORT},
        )["cohort"]
        return np.flatnonzero([name in cohort for name in population.names])

    def _cohort_units(self, held_out: np.ndarray) -> np.ndarray:
        """Return the cohort's units, less any that is also scored, since that would bias its own score."""
        population = self.population
        units = population.sample_evenly(held_out, options.MAX_COHORT, options.MAX_COHORT)
        if not len(units):
            return units
        contents = hashing.row_keys(population.vectors.cpu().numpy())
        is_scored = np.isin(contents[units], contents[~np.isin(population.identity, held_out)])
        if self.settings.cohort is None and is_scored.any():
            identity = population.names_of(units[is_scored][0])[0]
            raise ValueError(
                f"{is_scored.sum():,} rows of the cohort equal samples that are scored, such as that of "
                f"{identity!r}. That voids the guarantee: take the cohort from other "
                "identities, or remove those rows from it."
            )
        if (contents == contents[0]).all():  # a collapsed model accepts nothing, with any cohort
            return units
        if is_scored.any() and (~is_scored).sum() < options.MIN_COHORT:
            raise ValueError(
                f"Only {(~is_scored).sum():,} of the cohort's {len(units):,} samples differ from all those that are "
                f"scored, and it needs {options.MIN_COHORT}. Raise its share with `cohort`, and check that the encoder "
                "has not collapsed."
            )
        return units[~is_scored]

    def _check(self) -> None:
        beside = f" beside the cohort's {self.cohort_identities:,}" if self.cohort_identities else ""
        available = len(self.calibrating)
        if len(self.tried) < 2 or available <= self.least_tried:
            counts = f"{available}" if self.least_tried else f"{available} to calibrate and {len(self.tried)} to try"
            raise ValueError(
                f"Too few identities: found {counts}{beside}. An evaluation needs at least one to calibrate and two "
                "others for an impostor trial. Check that the labels name identities, and that all the data arrived."
            )
        if not len(trial_pairs.identities_with_trials(self.population, self.tried)):
            raise ValueError(self._why_no_genuine_trial())
        if self.size > (largest := available - self.least_tried):
            raise ValueError(
                f"num_calibration is {self.size:,}, which takes {self.size + self.least_tried:,} identities; found "
                f"{available:,}{beside}. Add identities, or set `num_calibration={largest}` or less."
            )
        self.settings.check_drawn_units(self.size, "draws")

    def _require_directions(self, held_out: np.ndarray) -> None:
        population = self.population
        if self._score.whitening is not None:
            lacking = self._score.lacks_direction(population.vectors) & ~np.isin(population.identity, held_out)
            units = np.flatnonzero(lacking)
            vectors = population.vectors_and_sides(units)[0]
            self._score.require_directions(
                vectors, "embeddings", lambda row: f"of {population.names_of(units[row])[0]!r}"
            )

    def _why_no_genuine_trial(self) -> str:
        if len(trial_pairs.identities_with_trials(replace(self.population, session=None), self.tried)):
            cause, cure = "stays within one session", "samples from two sessions. Check `sessions`"
        elif self.population.listed_twice.any():
            cause, cure = "has no probe but its own references", "two different samples. Check `sample_ids`"
        elif self.settings.template_size:
            cause, cure = "lacks a probe or a template", "a probe beside its template. Lower `template_size`"
        elif self.population.two_sided:
            cause, cure = "stands on one side only", "both a probe and a reference. Check `sides`"
        else:
            cause, cure = "has a single sample", "two samples"
        return (
            f"Each of the {len(self.tried):,} identities {cause}, so there is no genuine trial and no TAR. At least "
            f"one identity needs {cure}."
        )


def _fit_settings_to_data(settings: Settings, data: RowsByRole) -> Settings:
    settings.check_calibration_pool(data.calibration is not None)
    if settings.probe_in_calibration and data.embeddings.sides:
        raise ValueError(options.no_proof_message("probe_in_calibration", "sides"))
    if settings.per_group and not all(rows.groups for rows in (data.embeddings, data.calibration) if rows is not None):
        raise ValueError("`per_group` needs the group of every identity that calibrates or is tried. Give `groups`.")
    if data.cohort is not None:
        return replace(settings, cohort=None)
    if settings.cohort is None and needs_cohort(settings.score):
        return replace(settings, cohort=DEFAULT_COHORT_SHARE)
    return settings

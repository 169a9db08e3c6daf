"""Who does what in an evaluation: the cohort, the identities that calibrate or are tried, and each draw's units."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from cove_lightning.core import hashing, options
from cove_lightning.core.batch import Batch
from cove_lightning.core.budgets import least_passing
from cove_lightning.core.samples import Samples
from cove_lightning.core.scores import make_score, needs_cohort
from cove_lightning.evaluation.settings import DEFAULT_COHORT_SHARE, DEFAULT_MOST_CALIBRATION, Settings


@dataclass(frozen=True)
class Pools:
    """The data of an evaluation. `calibration` belongs to the fixed split, and `cohort` is a given one."""

    embeddings: Batch
    calibration: Batch | None = None
    cohort: Batch | None = None


class Protocol:
    """An evaluation, laid out and checked.

    Attributes:
        calibrating, tried: The identities from which each side is taken. They are the same under the random split.
        cohort: The cohort's units.
        size: The number m of calibration identities in a draw.
    """

    def __init__(self, pools: Pools, settings: Settings) -> None:
        self.settings = settings = _completed(settings, pools)
        given = {name: batch for name, batch in vars(pools).items() if batch is not None}
        self.samples = samples = Samples(given, settings.seed)

        self.calibrating, self.tried = self._split()
        held_out = np.flatnonzero(samples.pool == "cohort") if settings.cohort is None else self._cohort_identities()
        self.calibrating, self.tried = np.setdiff1d(self.calibrating, held_out), np.setdiff1d(self.tried, held_out)
        self.cohort = samples.spread_over(held_out, options.MAX_COHORT, options.MAX_COHORT)
        self.cohort_identities = len(held_out)

        self.size = settings.num_calibration or self._default_size(len(self.calibrating))
        self._check()
        self.fars = settings.fars(self.size)
        cohort = samples.vectors[torch.as_tensor(self.cohort)]
        self.units = make_score(settings.score, cohort, settings.cohort_top_k).units(samples.vectors)

    @cached_property
    def draws(self) -> np.ndarray:
        """The calibration units of each draw, one row each, in an order that is itself random."""
        samples, keys = self.samples, self.samples.keys[self.calibrating]
        draws = np.empty((self.settings.draws, self.size), dtype=np.int32)
        for index, units in enumerate(draws):
            tickets = hashing.salted(keys, "draw", index)
            winners = np.argpartition(tickets, self.size - 1)[: self.size]
            winners = winners[np.argsort(tickets[winners])]
            chosen = self.calibrating[winners]
            turn = hashing.mix(tickets[winners]) % samples.counts[chosen].astype(np.uint64)
            units[:] = samples.starts[chosen] + turn.astype(np.int64)
        return draws

    def explain_unreachable(self, far: float) -> str:
        """Why a FAR is out of reach, and what would bring it in."""
        settings = self.settings
        needed = settings.guarantee(far).identities_needed()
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
        samples = self.samples
        main = np.flatnonzero(samples.pool == "embeddings")
        if self.settings.split == "random":
            return main, main
        if self.settings.split == "fixed":
            return np.flatnonzero(samples.pool == "calibration"), main
        groups = [str(samples.groups[identity]) for identity in main] if samples.groups else []
        order = hashing.shuffled(groups, "groups", self.settings.seed)
        if len(order) < 2:
            raise ValueError(f"The group split needs at least two groups, found {len(order)}. Give `groups`.")
        calibrating = set(order[: len(order) // 2])
        calibrates = np.array([group in calibrating for group in groups])
        return main[calibrates], main[~calibrates]

    def _cohort_identities(self) -> np.ndarray:
        assert self.settings.cohort is not None
        order = self.calibrating[np.argsort(hashing.salted(self.samples.keys[self.calibrating], "cohort"))]
        enough = int(np.searchsorted(self.samples.counts[order].cumsum(), options.MIN_COHORT)) + 1
        return order[: max(round(self.settings.cohort * len(order)), enough)]

    def _check(self) -> None:
        beside = f" beside the cohort's {self.cohort_identities:,}" if self.cohort_identities else ""
        available = len(self.calibrating)
        if len(self.tried) < 2 or available <= self._spared:
            counts = f"{available}" if self._spared else f"{available} to calibrate and {len(self.tried)} to try"
            raise ValueError(
                f"Too few identities: found {counts}{beside}. An evaluation needs at least one to calibrate and two "
                "others for an impostor trial. Check that the labels name identities, and that all the data arrived."
            )
        if self.samples.counts[self.tried].max() < 2:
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


def _completed(settings: Settings, pools: Pools) -> Settings:
    settings.check_calibration_pool(pools.calibration is not None)
    if pools.cohort is not None:
        return replace(settings, cohort=None)
    if settings.cohort is None and needs_cohort(settings.score):
        return replace(settings, cohort=DEFAULT_COHORT_SHARE)
    return settings

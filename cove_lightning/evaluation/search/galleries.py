"""Who is enrolled, who calibrates and who is a stranger in each draw of a search."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cove_lightning.core import hashing
from cove_lightning.core.population import Population
from cove_lightning.core.rules.best_score import SearchRule, choose_search_rule
from cove_lightning.evaluation.settings import Settings


@dataclass(frozen=True)
class SearchDraw:
    """One random gallery, with its calibration samples and its strangers.

    Attributes:
        enrolled: One reference of each enrolled identity.
        calibrating: The units that may calibrate, one of each identity, by ascending key.
        strangers: The identities whose probes measure the FPIR.
    """

    enrolled: np.ndarray
    calibrating: np.ndarray
    strangers: np.ndarray


@dataclass(frozen=True)
class Search:
    """The galleries of a simulated `Gallery`. Identities that a split sets aside to calibrate are strangers."""

    settings: Settings
    population: Population
    calibrating: np.ndarray
    tried: np.ndarray

    def __post_init__(self) -> None:
        most = min(len(self._with_reference), len(self.tried) - (2 if self._holds_out_strangers else 1))
        if not 1 <= self.size <= most:
            advice = f"Set `gallery_size={most}` or less." if most > 0 else "Add identities."
            raise ValueError(
                f"A search cannot enrol {self.size:,} of these {len(self.tried):,} identities: each needs a reference, "
                f"and some must be left as strangers. {advice}"
            )
        self.settings.check_drawn_units(self.size, "galleries")

    @property
    def size(self) -> int:
        """The number of identities that each draw enrols."""
        return self.settings.gallery_size or min(len(self.tried) // 2, len(self._with_reference))

    def rule(self, fpir: float) -> SearchRule:
        """Return the rule that a `Gallery` would choose."""
        if self._holds_out_strangers or self.settings.split != "random":
            strangers = (len(self.tried) - self.size) // 2 if self._holds_out_strangers else len(self.calibrating)
            return choose_search_rule(fpir, self.settings.confidence, strangers=strangers)
        return choose_search_rule(fpir, probed=self.size, sole_samples=not self.population.two_sided)

    @cached_property
    def draws(self) -> list[SearchDraw]:
        """The gallery of each draw."""
        return [self._draw(index) for index in range(self.settings.draws)]

    @cached_property
    def _with_reference(self) -> np.ndarray:
        return self.tried[self.population.run_counts[self.tried, -1] > 0]

    @property
    def _holds_out_strangers(self) -> bool:
        return self.settings.confidence is not None and self.settings.split == "random"

    def _draw(self, index: int) -> SearchDraw:
        population, eligible = self.population, self._with_reference
        keys = hashing.derive_keys(population.keys, "gallery", index)
        chosen = np.sort(eligible[np.argpartition(keys[eligible], self.size - 1)[: self.size]])
        enrolled = population.pick_units(chosen, keys[chosen], references=True)
        others = np.setdiff1d(self.tried, chosen, assume_unique=True)
        if self.settings.split != "random":
            chosen = self.calibrating
        elif self._holds_out_strangers:
            halves = np.split(others[np.argsort(hashing.derive_keys(keys[others], "strangers"))], [len(others) // 2])
            chosen, others = map(np.sort, halves)
        elif not population.two_sided:
            return SearchDraw(enrolled, enrolled, others)
        probes = population.pick_units(chosen, hashing.derive_keys(keys[chosen], "probe"), references=False)
        return SearchDraw(enrolled, probes[probes >= 0], others)

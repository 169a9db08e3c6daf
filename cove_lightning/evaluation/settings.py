"""The settings of an evaluation, checked once."""

from dataclasses import dataclass, replace
from typing import Any

from cove_lightning.core import options
from cove_lightning.core.budgets import Guarantee
from cove_lightning.core.rules import DEFAULT_RULES, RULES

DEFAULT_FARS = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
DEFAULT_MOST_CALIBRATION = 2000
DEFAULT_COHORT_SHARE = 0.2


@dataclass(frozen=True)
class Settings:
    """The options of `evaluate` other than its data. An empty `far` stands for the default FARs in reach."""

    far: tuple[float, ...] = ()
    num_calibration: int | None = None
    draws: int = 100
    score: str = "cosine"
    cohort: float | None = None
    cohort_top_k: int | None = None
    rules: tuple[str, ...] = DEFAULT_RULES
    confidence: float | None = None
    probe_in_calibration: bool = False
    split: str = "random"
    diagnostics: bool = False
    seed: int = 0

    @classmethod
    def of(cls, *, far: Any = None, rules: Any = DEFAULT_RULES, **others: Any) -> "Settings":
        """Check what a user gave, and convert it to built-in types."""
        given = cls(**others)
        fars = () if far is None else tuple(dict.fromkeys(options.share("far", each) for each in options.listed(far)))
        if far is not None and not fars:
            raise ValueError("far is empty. Give at least one FAR.")
        named = [options.choice("Each rule", rule, (*RULES, "all")) for rule in options.listed(rules)]
        size = given.num_calibration
        return replace(
            given,
            far=fars,
            rules=RULES if "all" in named else tuple(dict.fromkeys(["cove", *named])),
            num_calibration=None
            if size is None
            else options.whole("num_calibration", size, 1, options.MAX_CALIBRATION),
            draws=options.whole("draws", given.draws, 1, options.MAX_DRAWS),
            score=options.choice("score", given.score, options.SCORES),
            cohort=None if given.cohort is None else options.share("A cohort share", given.cohort),
            cohort_top_k=options.cohort_top_k(given.score, given.cohort_top_k),
            confidence=given.guarantee(0.5).confidence,
            probe_in_calibration=bool(given.probe_in_calibration),
            split=options.choice("split", given.split, options.SPLITS),
            seed=options.whole("seed", given.seed, 0),
        )

    def check_calibration_pool(self, given: bool) -> None:
        """Refuse a fixed split without its pool, and a pool without its split."""
        if self.split == "fixed" and not given:
            raise ValueError("The fixed split needs a pool to calibrate on: give `calibration`.")
        if self.split != "fixed" and given:
            raise ValueError(f'A calibration pool belongs to the fixed split, not {self.split}: set `split="fixed"`.')

    def guarantee(self, far: float) -> Guarantee:
        """What these settings promise at a FAR."""
        return Guarantee(far, self.confidence, self.probe_in_calibration)

    def defaults_in_reach(self, calibration_size: int) -> tuple[float, ...]:
        """The default FARs that this many calibration identities reach."""
        return tuple(far for far in DEFAULT_FARS if self.guarantee(far).budget(calibration_size))

    def fars(self, calibration_size: int) -> tuple[float, ...]:
        """The FARs to report. With none in reach the largest default stays, so that the report can say why."""
        return self.far or self.defaults_in_reach(calibration_size) or DEFAULT_FARS[:1]

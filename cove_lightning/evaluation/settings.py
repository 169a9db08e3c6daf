"""The settings of an evaluation."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

from cove_lightning.core import options
from cove_lightning.core.budgets import Guarantee, largest_count
from cove_lightning.core.options import Options, integer_check, list_check, option, switch
from cove_lightning.core.rules import DEFAULT_RULES, RULES, Cove, Rule

DEFAULT_FARS = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
CURVE_FPIRS = (0.3, 0.1, 0.03, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4)
DEFAULT_MOST_CALIBRATION = 2000
PAIR_METRICS = ("tar", "eer", "min_dcf")
METRICS = (*PAIR_METRICS, "rank1", "map")
COST_OPTIONS = ("target_prior", "miss_cost", "false_accept_cost")
# All that bears on a trial list without identities.
LIST_OPTIONS = ("far", "metrics", "score", "cohort_top_k", "seed", *COST_OPTIONS)


def _rule_names(name: str, value: Any) -> tuple[str, ...]:
    named = [options.check_choice("Each rule", rule, (*RULES, "all")) for rule in options.as_list(value)]
    everyone = [name for name, rule in RULES.items() if not rule.needs_confidence]
    return tuple(everyone if "all" in named else dict.fromkeys([Cove.name, *named]))


def rank_of(metric: str) -> int | None:
    """Return the k of a metric called `rank<k>`, or None for any other metric."""
    return int(metric[4:]) if re.fullmatch("rank[1-9][0-9]*", metric) else None


def _metric_names(name: str, value: Any) -> tuple[str, ...]:
    asked = [] if value is None else options.as_list(value)
    ranks = sorted({rank for each in asked if (rank := rank_of(str(each)))} - {1})
    known = (*METRICS, "map_at_r", "rank<k>", "all")
    named = {options.check_choice("Each of `metrics`", each, known) for each in asked if not rank_of(str(each))}
    if "rank<k>" in named:
        raise ValueError("Give the k of rank<k> as a number, as in rank10.")
    five = [each for each in METRICS if "all" in named or each in asked]
    return (*five, *(f"rank{rank}" for rank in ranks), *named & {"map_at_r"})


def _cost(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"`{name}` must be a positive number, found {value!r}.")
    return float(value)


def _labels(name: str, value: Any) -> tuple[str, ...]:
    from cove_lightning.core.labels import ignored_labels  # it brings NumPy, which --help does without

    return tuple(sorted(ignored_labels(value)))


@dataclass(frozen=True, kw_only=True)
class Settings(Options):
    """The options of `evaluate` other than its data. `cohort` is the share to hold out."""

    far: tuple[float, ...] | None = option(
        None, "the FARs to guarantee (default: those of 1e-1 to 1e-6 in reach)", list_check(options.check_share)
    )
    num_calibration: int | None = option(
        None, "calibration identities (default: half, 2000 at most)", integer_check(1, options.MAX_CALIBRATION)
    )
    draws: int = option(100, "calibration sets to average over", integer_check(1, options.MAX_DRAWS))
    rules: tuple[str, ...] = option(
        DEFAULT_RULES, f"all, or any of {', '.join(RULES)}", _rule_names, choices=(*RULES, "all"), metavar="RULE"
    )
    confidence: float | None = option(
        None, "keep the FAR of a single calibration set with this probability", options.check_share
    )
    probe_in_calibration: bool = switch("keep the FAR even if the probe's identity calibrates")
    template_size: int | None = option(
        None, "a reference is the mean of this many samples", integer_check(1, options.MAX_TEMPLATE)
    )
    per_group: bool = switch("calibrate each group by itself, so that the FAR holds within each")
    fpir: tuple[float, ...] | None = option(
        None,
        "also evaluate a search, in which this share of strangers may get a match",
        list_check(options.check_share),
    )
    gallery_size: int | None = option(None, "identities to enrol in that search (default: half)", integer_check(1))
    metrics: tuple[str, ...] = option(
        (),
        f"standard metrics, with no guarantee: any of {', '.join(METRICS)}, or all five; map_at_r; any rank<k>",
        _metric_names,
        metavar="METRIC",
    )
    target_prior: float = option(0.01, "for min_dcf, the share of trials that are true matches", options.check_share)
    miss_cost: float = option(1.0, "for min_dcf, the cost of a missed match", _cost)
    false_accept_cost: float = option(1.0, "for min_dcf, the cost of a false accept", _cost)
    split: str = option("random", "fixed and group measure a shift", choices=options.SPLITS)
    diagnostics: bool = switch("find look-alikes, the worst impostor pairs and likely label errors")
    score: str = option("cosine", "how a pair is scored", choices=options.SCORES)
    cohort: float | None = option(
        None, "a share of the identities to hold out", lambda _, value: options.check_share("A cohort share", value)
    )
    cohort_top_k: int | None = option(
        None, "adaptive S-norm: use each sample's k highest cohort scores", integer_check(2, options.MAX_COHORT)
    )
    ignore_identities: tuple[str, ...] | None = option(
        None, "labels to leave out, such as -1", _labels, metavar="LABEL"
    )
    seed: int = option(0, "of every random choice", integer_check(0))

    def __post_init__(self) -> None:
        super().__post_init__()
        options.check_cohort_top_k(self.score, self.cohort_top_k)
        if self.confidence is not None:
            confident = (name for name, rule in RULES.items() if rule.needs_confidence)
            object.__setattr__(self, "rules", tuple(dict.fromkeys((*self.rules, *confident))))
        self.rules_at(min(self.far or DEFAULT_FARS))  # these refuse a promise that cannot be made
        for other in ("template_size", "per_group", "fpir"):
            if self.probe_in_calibration and getattr(self, other):
                raise ValueError(options.no_proof_message("probe_in_calibration", other))
        if self.per_group and self.fpir:
            raise ValueError(options.no_proof_message("per_group", "fpir"))
        if self.gallery_size and not self.fpir:
            raise ValueError("`gallery_size` is that of a search, and has no effect without `fpir`. Give that too.")
        if self.per_group and self.split == "group":
            raise ValueError(
                "`per_group` calibrates each group on itself, which the group split never does. Leave one out."
            )

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], **changes: Any) -> Self:
        """Pick the settings from a public function's arguments. A `cohort` that is rows, and no share, is left out."""
        cohort = arguments.get("cohort")
        return cls.from_mapping(arguments, cohort=None if options.holds_rows(cohort) else cohort, **changes)

    def check_calibration_pool(self, given: bool) -> None:
        """Refuse a fixed split without its pool, and a pool without its split."""
        if self.split == "fixed" and not given:
            raise ValueError("The fixed split needs a pool to calibrate on: give `calibration`.")
        if self.split != "fixed" and given:
            raise ValueError(f'A calibration pool belongs to the fixed split, not {self.split}: set `split="fixed"`.')

    def check_drawn_units(self, size: int, what: str) -> None:
        """Refuse more samples than the engine can hold. `what` names the sets of `size` samples, such as draws."""
        if size * self.draws > options.MAX_DRAWN_UNITS:
            raise ValueError(
                f"{self.draws:,} {what} of {size:,} samples pass the limit of {options.MAX_DRAWN_UNITS:,} in all. Set "
                f"`draws={options.MAX_DRAWN_UNITS // size}` or less."
            )

    @property
    def cost_weights(self) -> tuple[float, float]:
        """The weights of the miss rate and the FAR in the detection cost, scaled so that deciding blindly costs 1."""
        miss, false_accept = self.target_prior * self.miss_cost, (1 - self.target_prior) * self.false_accept_cost
        return miss / min(miss, false_accept), false_accept / min(miss, false_accept)

    def plain_fars(self, impostor_pairs: int) -> tuple[float, ...]:
        """Return the FARs of the plain TAR: those asked for, or else the defaults that so many pairs can measure."""
        return self.far or tuple(far for far in DEFAULT_FARS if largest_count(far, impostor_pairs)) or DEFAULT_FARS[:1]

    def non_default(self, *names: str) -> list[str]:
        """Return those of the named options that are not at their defaults."""
        return [name for name in names if getattr(self, name) != getattr(Settings, name)]

    def guarantee(self, far: float) -> Guarantee:
        """Return what these settings promise at a FAR."""
        return Guarantee(far, self.confidence, self.probe_in_calibration)

    def cove(self, far: float) -> Cove:
        """Return the COVE rule at a FAR. Every evaluation runs it."""
        return Cove(self.guarantee(far))

    def rules_at(self, far: float) -> list[Rule]:
        """Return each rule that was asked for, at a FAR."""
        return [RULES[name](self.guarantee(far)) for name in self.rules]

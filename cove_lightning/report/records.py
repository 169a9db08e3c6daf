"""The parts of a report. Their fields are the keys of report.json, which docs/formats.md describes."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

_OF_THE_PROTOCOL = (
    *("score", "cohort", "cohort_top_k", "split", "num_calibration", "confidence", "probe_in_calibration"),
    *("two_sided", "template_size", "across_sessions", "per_group"),
)


@dataclass(frozen=True, kw_only=True)
class Result:
    """The figures of one rule at one FAR. They are means over the draws, and None if the FAR is out of reach.

    Attributes:
        rule: The rule's name.
        far: The FAR that was asked for.
        level: The FAR that COVE has on average: `budget` over the number of pairs, which is at most `far`. For
            `cove_capped` it is that rule's own.
        budget: The worst rank among the calibration pairs that is accepted. If draws differ in size, the median.
        reachable: Whether COVE can accept anything at this FAR, in any draw.
        promise: What the rule guarantees, in words.
        identities_needed: With fewer calibration identities than this, the rule accepts nothing.
        tar: The share of true matches that are accepted.
        tar_low: The lower end of the 95% interval of COVE's TAR on new identities like these.
        tar_high: The upper end of that interval.
        tar_population_error: The standard error behind that interval, from the choice of identities and of draws.
        tar_error: The standard error of `tar` on these identities, from the draws and any sampling of trials.
        tar_spread: The standard deviation of the TAR between draws.
        measured_far: The share of impostor pairs that are accepted.
        measured_far_error: The standard error of `measured_far` on these identities.
        measured_far_spread: The standard deviation of the measured FAR between draws.
        share_over_level: The share of draws whose measured FAR exceeds `level`.
        share_over_far: The share of draws whose measured FAR exceeds `far`.
        sampled: Whether trials were sampled, which makes the oracle, the spreads and the shares approximate.
        tar_by_draw: The TAR of each draw.
        measured_far_by_draw: The measured FAR of each draw.
    """

    rule: str
    far: float
    level: float
    budget: int
    reachable: bool
    promise: str
    identities_needed: int
    tar: float | None = None
    tar_low: float | None = None
    tar_high: float | None = None
    tar_population_error: float | None = None
    tar_error: float | None = None
    tar_spread: float | None = None
    measured_far: float | None = None
    measured_far_error: float | None = None
    measured_far_spread: float | None = None
    share_over_level: float | None = None
    share_over_far: float | None = None
    sampled: bool = False
    tar_by_draw: list[float | None] = field(default_factory=list, repr=False)
    measured_far_by_draw: list[float | None] = field(default_factory=list, repr=False)


@dataclass(frozen=True, kw_only=True)
class CellResult(Result):
    """One rule at one FAR in a group that is calibrated by itself. A typical draw takes `num_calibration` from it."""

    group: str
    identities: int
    num_calibration: int


@dataclass(frozen=True, kw_only=True)
class SearchResult:
    """The figures of a search at one FPIR. They are means over the draws, and None if the FPIR is out of reach.

    Attributes:
        fpir: The share of strangers that may get a match, as it was asked for.
        gallery_size: The identities that are enrolled.
        calibrated_on: `strangers`, the `gallery` itself, or probes of the `enrolled`.
        num_calibration: The number of calibration scores in a typical draw.
        level: The most that the FPIR is on average. It is at most `fpir`.
        budget: The worst rank among the calibration scores that is a match.
        reachable: Whether anything can be matched at this FPIR.
        promise: What is guaranteed, in words.
        identities_needed: With fewer calibration identities than this, nothing is matched.
        dir: The share of enrolled identities' probes that get their own identity.
        dir_error: The standard error of `dir`.
        wrong_match: The share of those probes that get another identity. It is not guaranteed.
        measured_fpir: The share of strangers that get a match.
        measured_fpir_error: The standard error of `measured_fpir`.
        share_over_fpir: The share of draws whose measured FPIR exceeds `fpir`.
        sampled: Whether the probes were sampled.
        dir_by_draw: The DIR of each draw.
        measured_fpir_by_draw: The measured FPIR of each draw.
    """

    fpir: float
    gallery_size: int
    calibrated_on: str
    num_calibration: int
    level: float
    budget: int
    reachable: bool
    promise: str
    identities_needed: int
    dir: float | None = None
    dir_error: float | None = None
    wrong_match: float | None = None
    measured_fpir: float | None = None
    measured_fpir_error: float | None = None
    share_over_fpir: float | None = None
    sampled: bool = False
    dir_by_draw: list[float | None] = field(default_factory=list, repr=False)
    measured_fpir_by_draw: list[float | None] = field(default_factory=list, repr=False)


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The options that `evaluate` ran with, defaults filled in, and whether its data had sides and sessions."""

    score: str
    split: str
    num_calibration: int
    draws: int
    seed: int
    confidence: float | None
    probe_in_calibration: bool
    cohort: float | None
    cohort_top_k: int | None
    two_sided: bool = False
    template_size: int | None = None
    across_sessions: bool = False
    per_group: bool = False
    ignore_identities: list[str] = field(default_factory=list)
    target_prior: float = 0.01
    miss_cost: float = 1.0
    false_accept_cost: float = 1.0

    @property
    def format_needed(self) -> int:
        """The oldest format whose readers would not misread a report with these settings."""
        return 2 if self.two_sided or self.across_sessions or self.per_group or not self.draws else 1

    @property
    def protocol(self) -> dict[str, Any]:
        """The settings that decide what a TAR means. The draws, and most often the seed, only decide its luck."""
        seed = self.seed if self.cohort is not None or self.split == "group" else None
        return {name: getattr(self, name) for name in _OF_THE_PROTOCOL} | {"seed": seed}


@dataclass(frozen=True)
class Fingerprint:
    """A hash of all the labels of an evaluation, in any order, and one of its protocol."""

    labels: str
    protocol: str


@dataclass(frozen=True, kw_only=True)
class Counts:
    """The size of the data. Under the random split the calibration and trial identities are the same ones."""

    samples: int
    identities: int
    width: int
    calibration_identities: int
    trial_identities: int
    cohort_identities: int
    cohort_units: int


@dataclass(frozen=True, kw_only=True)
class MetricCounts:
    """What a report's `metrics` rest on. They are exact if `share_of_queries` is 1.

    Attributes:
        queries: Those that have a match among the `references`.
    """

    genuine_pairs: int
    impostor_pairs: int
    queries: int
    references: int
    share_of_queries: float


@dataclass(frozen=True, kw_only=True)
class ListedTrials:
    """The figures of a fixed list of trials, which carry no guarantee.

    Attributes:
        metrics: The plain TARs, `eer` and `min_dcf`; and with folds, the mean `accuracy`.
        accuracy_error: The standard error of that mean.
    """

    metrics: dict[str, float]
    genuine_pairs: int
    impostor_pairs: int
    folds: int = 0
    accuracy_error: float | None = None


@dataclass(frozen=True, kw_only=True)
class ScoreTrial:
    """COVE's TAR under two scores, in a small run of their own: on so many `samples`, with a cohort held out."""

    far: float
    cosine: float
    whitened: float
    samples: int
    draws: int


@dataclass(frozen=True, kw_only=True)
class GroupResult:
    """COVE on one group. `measured_far` has the probe in the group, and `within_far` has the reference there too."""

    group: str
    far: float
    identities: int
    tar: float | None
    measured_far: float | None
    within_far: float | None


@dataclass(frozen=True)
class Lookalike:
    """An identity's worst sample, and the share of impostors that pass the oracle threshold against it."""

    identity: str
    sample: str
    rate: float


@dataclass(frozen=True)
class Pair:
    """Two samples. In `Mistakes`, a sample without an id has an empty name."""

    identities: tuple[str, str]
    samples: tuple[str, str]
    score: float


@dataclass(frozen=True, kw_only=True)
class Separation:
    """The scores of this data, rounded for plotting. Each identity, and each pair of them, weighs the same.

    Attributes:
        genuine, impostors: The share of each kind in equal bins over `span`. The impostors are a sample.
        fars, tars, thresholds: The DET curve: at each FAR, what the best single threshold accepts, and its score.
    """

    span: tuple[float, float]
    genuine: list[float]
    impostors: list[float]
    fars: list[float]
    tars: list[float]
    thresholds: list[float]


@dataclass(frozen=True, kw_only=True)
class Mistakes:
    """A few pairs of each kind to look at. The impostor pairs are among `samples_searched` samples.

    Attributes:
        false_accepts, missed_matches: The highest-scoring impostor pairs, and the lowest-scoring genuine ones.
        near_identical: Those of the highest-scoring impostor pairs whose cosine is over 0.999.
        misfiled: Samples that fit another identity and not their own, each with its closest sample there.
        zoo_index: That of the impostors above a FAR of 1e-2 or, in large data, of the highest 20,000.
    """

    false_accepts: list[Pair]
    missed_matches: list[Pair]
    near_identical: list[Pair]
    misfiled: list[Pair]
    zoo_index: float | None
    samples_searched: int

    def samples(self) -> set[tuple[str, str]]:
        """The identity and id of every sample that is named here."""
        return _samples_in([*self.false_accepts, *self.missed_matches, *self.near_identical, *self.misfiled])

    def without_ids(self) -> "Mistakes":
        """A copy whose pairs are named by their identities alone."""
        return with_pairs(self, lambda pairs: [replace(pair, samples=("", "")) for pair in pairs])


def with_pairs(mistakes: Mistakes, change: Callable[[list[Pair]], list[Pair]]) -> Mistakes:
    """Return a copy of `mistakes` with `change` applied to each list of pairs."""
    lists: dict[str, Any] = {name: change(each) for name, each in vars(mistakes).items() if isinstance(each, list)}
    return replace(mistakes, **lists)


def _samples_in(pairs: list[Pair]) -> set[tuple[str, str]]:
    return {named for pair in pairs for named in zip(pair.identities, pair.samples, strict=True)}


@dataclass(frozen=True)
class LoadAcceptance:
    """Of the genuine trials that the oracle accepts, the `share` with a hub load (3 is 3 or more), and COVE's part."""

    load: int
    share: float
    accepted: float


@dataclass(frozen=True, kw_only=True)
class Tail:
    """The impostor tail at one FAR. A calibration set's `pairs` are worth `effective_pairs` independent ones."""

    far: float
    oracle_threshold: float | None
    zoo_index: float | None
    pairs: int
    effective_pairs: float | None
    acceptance_by_load: list[LoadAcceptance]
    hubs: list[Lookalike]


@dataclass(frozen=True, kw_only=True)
class Diagnostics:
    """Look-alikes and suspect pairs among `samples_searched` trial samples. `near_identical_count` stops at 100,000."""

    tails: list[Tail]
    worst_pairs: list[Pair]
    near_identical_count: int
    near_identical: list[Pair]
    samples_searched: int

    def samples(self) -> set[tuple[str, str]]:
        """The identity and id of every sample that is named here."""
        named = {(each.identity, each.sample) for tail in self.tails for each in tail.hubs}
        return named | _samples_in(self.worst_pairs + self.near_identical)


class Code(StrEnum):
    """The kinds of a report's warnings. Pages decide by these, and never by the words."""

    OVER_LEVEL = "over_level"
    OVER_FPIR = "over_fpir"
    SHIFT = "shift"
    REPEATS = "repeats"
    OVERLAP = "overlap"


@dataclass(frozen=True, kw_only=True, repr=False)
class Findings:
    """The fields of a `Report`, which describes each. Pages read this, so that a report can import its pages."""

    format_version: int = 1
    settings: Setup
    counts: Counts
    encoder: dict[str, Any] | None = None
    data: dict[str, Any] | None = None
    checkpoint: str | None = None
    layer_hashes: list[str] = field(default_factory=list, compare=False)
    picked_checkpoint: bool | None = None
    fingerprint: Fingerprint | None = None
    versions: dict[str, str]
    warnings: list[str]
    warning_codes: list[str] = field(default_factory=list)
    data_warnings: list[str] = field(default_factory=list)
    notes: list[str]
    shift_p_value: float | None
    results: list[Result]
    cells: list[CellResult] = field(default_factory=list)
    searches: list[SearchResult] = field(default_factory=list)
    search_curve: list[tuple[float, float]] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    copy_share: float | None = None
    metric_counts: MetricCounts | None = None
    cmc: list[tuple[int, float]] = field(default_factory=list)
    trials: ListedTrials | None = None
    score_trial: ScoreTrial | None = None
    separation: Separation | None = None
    mistakes: Mistakes | None = None
    groups: list[GroupResult]
    diagnostics: Diagnostics | None
    previews: dict[str, dict[str, str]] = field(default_factory=dict)

"""What a verifier promises, which rule a call to it asks for, and how verifier.json stores both."""

from dataclasses import dataclass

from cove_lightning.core import options
from cove_lightning.core.budgets import Guarantee
from cove_lightning.core.rules import RANKING_RULES, Capped, Cove
from cove_lightning.core.warning_classes import GuaranteeWarning, warn
from cove_lightning.deploy.saved_units import Format, Manifest
from cove_lightning.overlap.record import Overlap


@dataclass(frozen=True)
class Promise:
    """The guarantee that a verifier remembers, and keeps unless a call asks for another.

    Attributes:
        far: The false-accept rate (FAR) to keep, or None if each call must give one.
        confidence: The probability that this calibration set keeps the FAR, or None if it is kept on average.
        rule: `cove` or `cove_capped`.
    """

    far: float | None
    confidence: float | None
    rule: str

    def __str__(self) -> str:
        at = "on average" if self.confidence is None else f"at confidence {self.confidence:g}"
        return f"the FAR that you ask for, {at}" if self.far is None else f"FAR {self.far:g} {at}"

    def _follows_from(self, asked: Guarantee) -> bool:
        """Whether decisions that keep a guarantee keep this promise too."""
        return asked.far <= (self.far or 1) and (asked.confidence or 0) >= (self.confidence or 0)


def make_promise(far: float | None, confidence: float | None, rule: str | None) -> Promise | None:
    """Check these options and return their promise, or None if there is neither a FAR nor a confidence."""
    checked = _rule(rule, Guarantee(0.5 if far is None else far, confidence))  # any FAR checks the other two
    if far is None and confidence is None:
        return None
    return Promise(None if far is None else checked.far, checked.guarantee.confidence, checked.name)


def rule_for_call(
    stored: Promise | None, far: float | None, confidence: float | None, rule: str | None, probe_in_calibration: bool
) -> Cove:
    """The rule of a call. Whatever the call does not give stays as it is stored."""
    if stored is not None:
        far = stored.far if far is None else far
    if far is None:
        raise ValueError("This verifier stores no FAR. Give the FAR to keep as `far`.")
    if stored is not None and stored.confidence is not None:  # without a confidence there was no rule to choose
        if probe_in_calibration:
            raise ValueError(
                f"This verifier promises {stored}, and `probe_in_calibration` holds only on average. Leave it out, or "
                "calibrate without `confidence`."
            )
        confidence = stored.confidence if confidence is None else confidence
        rule = rule or stored.rule
    asked = _rule(rule, Guarantee(far, confidence, probe_in_calibration))
    if stored is not None and not stored._follows_from(asked.guarantee):
        given = Promise(asked.far, asked.guarantee.confidence, asked.name)
        warn(
            f"This verifier promises {stored}, and was asked for {given}, which is weaker. Leave `far` and "
            "`confidence` out to keep its promise.",
            GuaranteeWarning,
        )
    return asked


def _rule(name: str | None, guarantee: Guarantee) -> Cove:
    """The named rule. By default it is the capped one under a confidence."""
    name = name or (Cove if guarantee.confidence is None else Capped).name
    return RANKING_RULES[options.check_choice("rule", name, RANKING_RULES)](guarantee)


@dataclass(frozen=True, kw_only=True)
class VerifierManifest(Manifest):
    """The content of verifier.json. Its format is the oldest whose readers know every field that changes decisions.

    Attributes:
        probes, cohort_probes: With two sides, how many calibration and cohort rows are probes. Those come first.
        groups: The group of each calibration row, if each group is calibrated separately.
        label_hashes: Hashes of the calibration identities' names, by which an audit knows them. They are never pushed.
        overlap: Whether those identities trained the encoder, if they were looked up.
    """

    probes: int | None = None
    cohort_probes: int | None = None
    groups: list[str] | None = None
    template_size: int | None = None
    promise: Promise | None = None
    label_hashes: tuple[str, ...] = ()
    overlap: Overlap | None = None

    def format_needed(self) -> int:
        if self.promise and self.promise.far is None:
            return 4
        if self.is_whitened:
            return 3
        return 2 if self.probes is not None or self.groups or self.promise else super().format_needed()


VERIFIER = Format("verifier", VerifierManifest, newest=4, required="calibration")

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
    """What a verifier keeps where a call says nothing else: a FAR, a confidence or both, and the rule."""

    far: float | None
    confidence: float | None
    rule: str

    @classmethod
    def of(cls, far: float | None, confidence: float | None, rule: str | None) -> "Promise | None":
        """The promise that some options make, if they make one."""
        checked = _rule(rule, Guarantee(0.5 if far is None else far, confidence))  # any FAR checks the other two
        if far is None and confidence is None:
            return None
        return cls(None if far is None else checked.far, checked.guarantee.confidence, checked.name)

    def __str__(self) -> str:
        at = "on average" if self.confidence is None else f"at confidence {self.confidence:g}"
        return f"the FAR that you ask for, {at}" if self.far is None else f"FAR {self.far:g} {at}"

    def follows_from(self, asked: Guarantee) -> bool:
        """Whether decisions that keep a guarantee keep this promise too."""
        return asked.far <= (self.far or 1) and (asked.confidence or 0) >= (self.confidence or 0)


def rule_asked(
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
    if stored is not None and not stored.follows_from(asked.guarantee):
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
    """A verifier that uses a field which changes decisions, as all here do but the last two, is format 2.

    Under the whitened score it is format 3, and with a promise that has no FAR it is format 4.

    Attributes:
        probes, cohort_probes: With two sides, how many of the units, and of the cohort's, are probes. They come first.
        groups: Each unit's group, if the groups are calibrated apart.
        label_hashes: By these an audit knows the calibration identities. They are never pushed.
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

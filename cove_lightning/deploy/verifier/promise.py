"""What a verifier promises, and which rule a call to it asks for."""

from dataclasses import dataclass

from cove_lightning.core import options
from cove_lightning.core.budgets import Guarantee
from cove_lightning.core.rules import RANKING_RULES, Capped, Cove
from cove_lightning.core.warning_classes import GuaranteeWarning, warn


@dataclass(frozen=True)
class Promise:
    """The FAR that a verifier keeps when it is asked for none, at a confidence if there is one, and by which rule."""

    far: float
    confidence: float | None
    rule: str

    @classmethod
    def of(cls, far: float | None, confidence: float | None, rule: str | None) -> "Promise | None":
        """The promise that some options make, if they make one."""
        if far is None:
            if confidence is not None or rule is not None:
                raise ValueError("A stored `confidence` or `rule` is part of a promise, which needs one `far` too.")
            return None
        chosen = _rule(rule or (Cove if confidence is None else Capped).name, Guarantee(far, confidence))
        return cls(chosen.far, chosen.guarantee.confidence, chosen.name)

    def __str__(self) -> str:
        at = "on average" if self.confidence is None else f"at confidence {self.confidence:g}"
        return f"FAR {self.far:g} {at}"

    def follows_from(self, asked: Guarantee) -> bool:
        """Whether decisions that keep a guarantee keep this promise too."""
        if asked.far > self.far:
            return False
        if self.confidence is None:
            return True
        if asked.confidence is None:  # by Markov's inequality, a mean that is low enough gives any confidence
            return asked.far <= self.far * (1 - self.confidence)
        return asked.confidence >= self.confidence


def rule_asked(
    stored: Promise | None, far: float | None, confidence: float | None, rule: str | None, probe_in_calibration: bool
) -> Cove:
    """The rule of a call: what it says if it gives a FAR, and otherwise the stored promise."""
    if far is not None:
        asked = _rule(rule or Cove.name, Guarantee(far, confidence, probe_in_calibration))
        if stored and not stored.follows_from(asked.guarantee):
            given = Promise(asked.far, asked.guarantee.confidence, asked.name)
            warn(
                f"This verifier promises {stored}, and was asked for {given}, which is weaker. Leave `far` out to "
                "keep its promise.",
                GuaranteeWarning,
            )
        return asked
    if stored is None:
        raise ValueError("This verifier stores no promise. Give the FAR to keep as `far`.")
    if confidence is not None or rule is not None or probe_in_calibration:
        raise ValueError(
            f"Without `far`, this verifier keeps its own promise of {stored}. To change `confidence`, `rule` or "
            "`probe_in_calibration`, give `far` too."
        )
    return _rule(stored.rule, Guarantee(stored.far, stored.confidence))


def _rule(name: str, guarantee: Guarantee) -> Cove:
    return RANKING_RULES[options.choice("rule", name, RANKING_RULES)](guarantee)

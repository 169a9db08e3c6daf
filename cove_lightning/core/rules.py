"""The rules that COVE is compared with: what each promises, and which calibration pair is its threshold."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from math import comb
from typing import Literal

from cove_lightning.core.budgets import Guarantee, largest_count, least_passing

PAC_CONFIDENCE = 0.95


@dataclass(frozen=True)
class ThresholdRule:
    """A rule that accepts scores strictly above the `order(far, m)`-th highest of some calibration pairs."""

    promise: str
    pairs: Literal["all", "matching", "resampled"]
    order: Callable[[float, int], int]

    def identities_needed(self, far: float) -> int:
        """The fewest calibration identities with which the rule accepts anything."""
        return least_passing(lambda size: self.order(far, size) >= 1)


def clopper_pearson_order(far: float, pairs: int, confidence: float = PAC_CONFIDENCE) -> int:
    """One more than the largest count of independent `pairs` whose upper confidence bound is within `far`."""
    from scipy.special import betaincc  # slow to import, and the parser needs only the names

    # The upper bound on k of n is within `far` exactly when P(Binomial(n, far) <= k) is within the risk.
    def too_many(accepted: int) -> bool:
        return bool(betaincc(accepted + 1.0, float(pairs - accepted), far) > 1 - confidence)

    return bisect_left(range(int(far * pairs) + 1), True, key=too_many) if pairs else 0


def _quantile_order(far: float, size: int) -> int:
    return largest_count(far, comb(size, 2)) + 1 if size > 1 else 0


THRESHOLD_RULES = {
    "u_conformal": ThresholdRule("valid", "all", lambda far, size: Guarantee(far).budget(size) - 2 * size),
    "disjoint": ThresholdRule("valid", "matching", lambda far, size: largest_count(far, size // 2 + 1)),
    "disjoint_pac": ThresholdRule("valid at 95%", "matching", lambda far, size: clopper_pearson_order(far, size // 2)),
    "quantile": ThresholdRule("none", "all", _quantile_order),
    "binomial": ThresholdRule("claims 95%, fails", "all", lambda far, size: clopper_pearson_order(far, comb(size, 2))),
    "pair_conformal": ThresholdRule("none", "all", lambda far, size: largest_count(far, comb(size, 2) + 1)),
    "bootstrap": ThresholdRule("asymptotic", "resampled", _quantile_order),
}
RULES = ("cove", "oracle", *THRESHOLD_RULES)
DEFAULT_RULES = ("cove", "oracle", "quantile")


def promise(rule: str, confidence: float | None) -> str:
    """What a rule promises about its FAR, in a few words."""
    if rule == "cove":
        return "valid" if confidence is None else f"valid at {100 * confidence:g}%"
    return "yardstick" if rule == "oracle" else THRESHOLD_RULES[rule].promise


def relative_error(rate: float, calibration_size: int, zoo_index: float) -> float:
    """The relative standard error of the share of calibration pairs in a tail of mass `rate`."""
    size = max(calibration_size, 2)
    return ((4 * (size - 2) * zoo_index * rate**2 + 2 * rate * (1 - rate)) / (size * (size - 1))) ** 0.5 / rate

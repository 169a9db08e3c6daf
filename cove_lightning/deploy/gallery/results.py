"""What a gallery answers."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Candidate(NamedTuple):
    """An enrolled identity, and a probe's best score against its samples."""

    identity: str
    score: float


class ThresholdPair(NamedTuple):
    """A calibration sample's identity, the other identity that it scores highest against, and that score."""

    identity: str
    nearest: str
    score: float


@dataclass(frozen=True)
class Found:
    """What `Gallery.search` returns. Each field has one entry for each probe.

    Attributes:
        identities: The match, or None where there is none.
        scores: The best score against the gallery, whether or not it is a match. NaN if it was not searched.
        p_values: The least FPIR at which the best candidate would be a match on average, or NaN likewise.
        candidates: The nearest identities, best first. Only a match carries the guarantee.
        tied: Whether another identity has the same best score, so that the one which is named was picked by lot.
        reasons: Why there is no match, or a doubt about one, such as a text that was cut. Otherwise the empty text.
    """

    identities: list[str | None]
    scores: Tensor
    p_values: Tensor
    candidates: list[list[Candidate]]
    tied: list[bool]
    reasons: list[str]

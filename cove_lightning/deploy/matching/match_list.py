"""What a matching answers, and the words of its promise."""

from dataclasses import dataclass

import numpy as np

from cove_lightning.core.rules.discovery import DiscoveryRule


@dataclass(frozen=True)
class MatchList:
    """What `Matching.decide` returns.

    Attributes:
        pairs: Of shape `(pairs, 2)`, best first: a probe's row and a reference's, or two rows of one table.
        scores: The score of each pair.
        reviewed: Whether the review confirmed each pair. The FDR is promised of the others.
        groups: For each row, a number that it shares with those that a chain of pairs joins it to. With two tables,
            the probes come first and then the references.
        cut: How many of the best proposals passed. It is 0 if none did.
        promise: What is promised and what is not, in one sentence.
        advice: If only reviewed pairs are listed, why, and what would help. Otherwise the empty text.
    """

    pairs: np.ndarray
    scores: np.ndarray
    reviewed: np.ndarray
    groups: np.ndarray
    cut: int
    promise: str
    advice: str


def promise_of(rule: DiscoveryRule, listed: int, confirmed: int, *, one_table: bool) -> str:
    """The sentence for a list of so many pairs."""
    left_out = "true matches that were missed" + (", or of pairs that a group only implies" if one_table else "")
    if listed == confirmed:
        return f"The list holds only the {listed:,} pairs that the review confirmed, and says nothing of {left_out}."
    sense = "on average" if rule.confidence is None else f"with {100 * rule.confidence:g}% confidence"
    return (
        f"Of the {listed:,} pairs listed, the review confirmed {confirmed:,}, and at most {100 * rule.fdr:g}% of the "
        f"other {listed - confirmed:,} are wrong, {sense}, if the answers were right; this says nothing of {left_out}."
    )


def shortfall_of(rule: DiscoveryRule) -> str:
    """Why not even perfect answers would list an unreviewed pair, or the empty text."""
    if rule.is_in_reach:
        return ""
    return (
        f"{rule.reviewed:,} answers cannot reach an FDR of {rule.fdr:g}, so only reviewed pairs will be listed. Before "
        f"anyone answers, set `review_size={rule.answers_needed()}` or more, or raise `fdr`."
    )


def why_none_pass(rule: DiscoveryRule, wrong_by_place: np.ndarray) -> str:
    """The advice for a list of reviewed pairs alone, from whether each was wrong, best first."""
    if not rule.is_in_reach:
        return shortfall_of(rule)
    best = wrong_by_place[: -(-len(wrong_by_place) // 4)]
    return (
        f"No part of the list passes: {wrong_by_place.sum():,} of the {len(wrong_by_place):,} answers were not a "
        f"match, {best.sum():,} of them among the best {len(best):,}. Either few rows have a match, look-alikes "
        "outscore true matches, or a table holds items several times. Start a new job with other columns or another "
        "encoder, a larger `review_size` or a higher `fdr`, and with another `seed`, since these answers are known now."
    )

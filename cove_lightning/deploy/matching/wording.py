"""What a matching says: what it proposes, what it promises, and what to change."""

import math

import numpy as np

from cove_lightning.core import options
from cove_lightning.core.feedback import counted
from cove_lightning.core.rules.discovery import DEFAULT_CONFIDENCE, DiscoveryRule
from cove_lightning.core.scoring.scores import Whitened
from cove_lightning.deploy.matching.commitment import Commitment

# So many answers in a row are taken as a sign of what their neighbours would say.
LEAST_RUN = 5
_IN_LARGE_GROUPS = ' Whitening hides items that occur hundreds of times. For those, try `score="cosine"`.'
_OTHER_PROPOSALS = "other columns, another encoder or `score`, or a higher `min_score`"


def summary_of(fixed: Commitment) -> list[str]:
    """Return sentences on what is proposed, and on what the answers must be for a list to pass."""
    rule = fixed.rule
    sizes = np.bincount(fixed.groups_of(fixed.pairs))
    lines = [
        f"Proposed {counted(rule.proposals, 'pair')} in {counted(int((sizes > 1).sum()), 'group')}, the largest of "
        f"{sizes.max():,} rows, by the {fixed.score} score with a minimum of {fixed.floor:.2f}.",
        _cap_of(fixed),
    ]
    if rule.reviewed == rule.proposals:
        lines.append("All of them are reviewed, so the answers alone make the list.")
    elif rule.is_in_reach:
        shortest, longest = (math.ceil(round(100 * each, 6)) for each in rule.shares_needed())
        lines.append(
            f"Picked {rule.reviewed:,} to review. For a list to pass at an FDR of {rule.fdr:g}, about {shortest}% of "
            f'the answers must be "same", and be those of the best pairs. For all the pairs to pass, {longest}% must.'
        )
    return list(filter(None, lines))


def shortfall_of(rule: DiscoveryRule) -> str:
    """Return why not even perfect answers would list an unreviewed pair, or the empty string."""
    if rule.is_in_reach:
        return ""
    return (
        f"{counted(rule.reviewed, 'answer')} cannot reach an FDR of {rule.fdr:g}, so only reviewed pairs will be "
        f"listed. Before anyone answers, set `review_size={rule.answers_needed()}` or more, or raise `fdr`."
    )


def promise_of(fixed: Commitment, listed: int, confirmed: int) -> str:
    """Return the sentence for a list of so many pairs."""
    pairs = "pairs within the groups" if fixed.rule.of_groups else "pairs listed"
    limit = "says nothing of true matches that were missed"
    if not listed:
        return f"No pair is listed; this {limit}."
    if listed == confirmed:
        return f"The review confirmed all the {pairs} ({listed:,}); this {limit}."
    if fixed.confidence is None:
        sense = f"on average, and at most {min(200 * fixed.fdr, 100):g}% with {100 * DEFAULT_CONFIDENCE:g}% confidence"
    else:
        sense = f"with {100 * fixed.confidence:g}% confidence"
    return (
        f"Of the {listed:,} {pairs}, the review confirmed {confirmed:,}, and at most {100 * fixed.fdr:g}% of the "
        f"other {listed - confirmed:,} are wrong, {sense}, if the answers were right; this {limit}."
    )


def advice_of(fixed: Commitment, right: np.ndarray, cut: int) -> str:
    """Return what a new job should change, or the empty string.

    It never advises another review of the same proposals, since trying until one passes would break the promise.
    """
    rule, in_order = fixed.rule, right[np.argsort(fixed.places)]
    if not rule.is_in_reach:
        return (
            f"{counted(rule.reviewed, 'answer')} cannot reach an FDR of {rule.fdr:g}, so only confirmed pairs are "
            f"listed. Start a new job with `review_size={rule.answers_needed()}` or more, that proposes other pairs: "
            f"{_OTHER_PROPOSALS}."
        )
    if not rule.proposals:
        return nothing_proposed(fixed)
    if not cut or not right.any():
        return _why_none_pass(fixed, right, in_order)
    if fixed.capped_at:
        return _cap_of(fixed)
    if isinstance(fixed.next_score, float) and in_order[-max(LEAST_RUN, len(right) // 10) :].all():
        # A floor that is given also drops the mutual pairs under it, so the advised one must keep those.
        lower = min([fixed.next_score - 0.1, *(fixed.scores if fixed.rows[1:] else ())])
        return (
            'The answers for the last proposals were all "same", so more matches may score under the minimum of '
            f"{fixed.floor:.2f}. To propose those, start a new job with a lower `min_score`, such as "
            f"{max(math.floor(100 * lower) / 100, -0.99):.2f}."
        ) + (_IN_LARGE_GROUPS if fixed.score == Whitened.name else "")
    return ""


def nothing_proposed(fixed: Commitment) -> str:
    """Return why a matching has no proposals."""
    if not isinstance(fixed.next_score, float):
        return "Only one row can be matched, so it has no duplicates."
    return (
        f"No pair reaches the minimum score of {fixed.floor:g}: the best pair scores {fixed.next_score:.3f}. If there "
        "should be matches, give a `min_score` under that, or compare other columns."
    )


def _why_none_pass(fixed: Commitment, right: np.ndarray, in_order: np.ndarray) -> str:
    best = in_order[: math.ceil(len(right) / 4)]
    found = (
        f"No part of the list passes: {(~right).sum():,} of the {len(right):,} answers were not a match, "
        f"{(~best).sum():,} of them among the best {len(best):,}."
    )
    scores = np.array(fixed.scores)
    if isinstance(fixed.join_ends, list):  # the floor cuts whole joins, by their mean scores
        sizes = np.diff(fixed.join_ends, prepend=0)
        scores = (np.add.reduceat(scores, np.cumsum(sizes) - sizes) / sizes).repeat(sizes)
    scores = scores[fixed.places]
    floor = fixed.floor if isinstance(fixed.floor, float) else -1
    above_wrong = math.floor(100 * scores[~right].max(initial=1 if right.all() else -1) + 1) / 100
    if floor + 0.01 < above_wrong < 1 and (scores >= above_wrong).any():
        return (
            f'{found} Those that score {above_wrong:g} or more were all "same". Start a new job with '
            f"`min_score={above_wrong:g}`, so that matches are a larger share of what it proposes."
        )
    return (
        f"{found} Either few rows have a match, or look-alikes outscore true matches. Start a new job that proposes "
        f"other pairs: {_OTHER_PROPOSALS}."
    )


def _cap_of(fixed: Commitment) -> str:
    if not fixed.capped_at:
        return ""
    return (
        f"A matching proposes {options.MAX_PROPOSALS:,} pairs at most, so groups of {fixed.capped_at:,} rows or more "
        "may be left in pieces. To join those, match one row of each piece in a new job."
    )

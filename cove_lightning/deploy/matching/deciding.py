"""From the answers of a review to the proposals that are listed."""

from itertools import product

import numpy as np

from cove_lightning.deploy.matching.commitment import Commitment


def listed_proposals(fixed: Commitment, right: np.ndarray) -> tuple[np.ndarray, int]:
    """Return whether each proposal is listed, and how many of the best ones passed."""
    rule, places = fixed.rule, fixed.places
    cut = rule.cut(places, ~right, np.array(fixed.join_ends, dtype=np.int64) if rule.of_groups else None)
    if not rule.of_groups:
        is_listed = np.arange(rule.proposals) < cut
        is_listed[places] = right
        return is_listed, cut
    pairs = fixed.pairs
    is_listed = np.zeros(len(pairs), dtype=bool)
    if cut and rule.reviewed < rule.proposals:
        wrong = np.sort(places[~right & (places < cut)])
        is_listed[:cut] = _without_weaker_rows(pairs[:cut], np.array(fixed.scores[:cut]), wrong)
        if not rule.passes(len(wrong), int(is_listed.sum() - is_listed[places].sum())):
            is_listed[:] = False
            cut = 0
    groups = fixed.groups_of(pairs[is_listed])
    _join_confirmed(groups, pairs[np.sort(places[right])])
    return groups[pairs[:, 0]] == groups[pairs[:, 1]], cut


def _without_weaker_rows(pairs: np.ndarray, scores: np.ndarray, wrong: np.ndarray) -> np.ndarray:
    """Which pairs within some groups remain once each `wrong` pair has lost its row of lower mean score."""
    # Two rows of one group are in equally many pairs, so their sums compare as their means do.
    sums = np.bincount(pairs.ravel(), scores.repeat(2))
    is_out = np.zeros(len(sums), dtype=bool)
    for one, other in pairs[wrong]:
        if not (is_out[one] or is_out[other]):
            is_out[one if sums[one] < sums[other] else other] = True
    return np.asarray(~is_out[pairs].any(axis=1))


def _join_confirmed(groups: np.ndarray, confirmed: np.ndarray) -> None:
    """Join two groups, in place, wherever every pair between them is confirmed. That lists no unreviewed pair."""
    known = set(map(frozenset, confirmed.tolist()))
    for one, other in confirmed:
        if groups[one] != groups[other]:
            first, second = (np.flatnonzero(groups == groups[row]).tolist() for row in (one, other))
            if all(frozenset(pair) in known for pair in product(first, second)):
                groups[second] = groups[one]

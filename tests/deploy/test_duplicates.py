"""One table: what is proposed, and groups that are safe to merge by."""

import re
from itertools import combinations, product

import numpy as np
import pytest
from support import noisy

from cove_lightning import Matching, load_encoder
from cove_lightning.core import options
from cove_lightning.core.scoring import blocks
from cove_lightning.deploy.matching import joins
from cove_lightning.deploy.matching.matching import commitment_of


def clustered(sizes, noise, width=48):
    random, identities = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    return random.normal(size=(len(sizes), width))[identities] + random.normal(
        0, noise, (len(identities), width)
    ), identities


def firms(count):
    random = np.random.default_rng(0)
    syllables = np.char.add(*(random.choice(list(each), (count, 3, 3)) for each in ("bdfgklmnprstvz", "aeiou")))
    return [" ".join(map("".join, words)) for words in syllables.tolist()]


def truthfully(matching, identities):
    return matching.decide(np.equal(*identities[matching.to_review].T))


def pairs_within(labels):
    groups = (np.flatnonzero(labels == each).tolist() for each in np.unique(labels))
    return {pair for group in groups for pair in combinations(group, 2)}


def as_set(pairs):
    return set(map(tuple, pairs.tolist()))


def test_the_proposals_are_those_of_average_linkage_and_end_only_in_whole_groups():
    rows = noisy(25, 3, noise=0.7)[0].numpy().astype(float)
    units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    scores, groups, expected = units @ units.T, [(row,) for row in range(75)], set()
    while True:
        mean, one, other = max((scores[np.ix_(*two)].mean(), *two) for two in combinations(groups, 2))
        if mean < 0.45:
            break
        groups = [*(each for each in groups if each not in (one, other)), one + other]
        expected.add(frozenset(tuple(sorted(pair)) for pair in product(one, other)))
    fixed = commitment_of(Matching(rows, score="cosine", min_score=0.45))
    assert {frozenset(as_set(each)) for each in np.split(fixed.pairs, fixed.join_ends[:-1])} == expected
    assert len(expected) > 30
    for end in fixed.join_ends:
        assert as_set(fixed.pairs[:end]) == pairs_within(fixed.groups_of(fixed.pairs[:end]))


@pytest.mark.parametrize("review_size", [120, 5000])
def test_the_pairs_are_those_within_the_groups_and_no_group_goes_against_an_answer(review_size):
    rows, identities = clustered([5] * 80, 0.7)
    matching, random, unreviewed = Matching(rows, fdr=0.1, review_size=review_size), np.random.default_rng(0), 0
    for slips in (0, 0.02, 0.05, 0.1, 0.5):
        answers = np.equal(*identities[matching.to_review].T) & (random.random(len(matching.to_review)) >= slips)
        found = matching.decide(answers)
        assert as_set(found.pairs) == pairs_within(found.groups)
        assert as_set(found.pairs[found.reviewed]) == as_set(found.pairs) & as_set(matching.to_review[answers])
        assert as_set(found.pairs).isdisjoint(as_set(matching.to_review[~answers]))
        unreviewed += bool(slips) and not found.reviewed.all()
    assert bool(unreviewed) == (review_size == 120)


def test_a_wrong_answer_takes_out_the_weaker_row_and_too_great_a_loss_leaves_the_confirmed_pairs():
    rows, _ = clustered([6] * 40, 0.1)
    rows[::6] += np.random.default_rng(1).normal(0, 0.3, (40, 48))
    matching = Matching(rows, score="cosine", review_size=100)
    places, sample = commitment_of(matching).places, matching.to_review
    weak = min(np.flatnonzero(sample[:, 0] % 6 == 0), key=places.__getitem__)
    found = matching.decide(np.arange(100) != weak)
    assert np.flatnonzero(np.bincount(found.groups)[found.groups] == 1)[0] == sample[weak, 0]

    matching = Matching(np.ones((12, 4)), fdr=0.15, review_size=20)
    assert len(matching.decide([True] * 20).pairs) == 66
    found = matching.decide(np.arange(20) > 1)
    assert (found.cut, found.reviewed.all()) == (0, True)


HURTFUL = {
    "one stranger in every tenth group": lambda rows: rows % 60 == 0,
    "one in every sixth": lambda rows: rows % 36 == 0,
    "a few groups of nothing but strangers": lambda rows: rows < 30,
}


@pytest.mark.slow
@pytest.mark.parametrize("placed", HURTFUL)
def test_the_promise_holds_for_the_pairs_within_groups(placed):
    rows, identities = clustered([6] * 100, 0.2, width=32)
    identities = np.where(HURTFUL[placed](np.arange(600)), 1000 + np.arange(600), identities)
    shares = []
    for seed in range(40):
        found = truthfully(Matching(rows, score="cosine", min_score=0.8, seed=seed), identities)
        wrong = np.not_equal(*identities[found.pairs[~found.reviewed]].T)
        shares.append(wrong.sum() / max(len(wrong), 1))
    assert 0 < np.mean(shares) <= 0.05
    assert np.mean(np.array(shares) > 0.1) <= 0.05


def test_rare_copies_and_many_copies_are_both_found():
    names, encoder = firms(600), load_encoder("trigrams")
    identities = np.r_[np.arange(600), np.arange(30)]
    found = truthfully(Matching(names + names[:30], encoder=encoder), identities)
    assert as_set(found.pairs) == pairs_within(identities)
    rows = [f"{name} {end}" for name in names[:30] for end in ("Ltd", "Limited") for _ in range(11)]
    identities = np.arange(30).repeat(22)
    assert as_set(truthfully(Matching(rows, encoder=encoder), identities).pairs) == pairs_within(identities)


def test_a_small_table_keeps_its_matches_and_their_scores():
    random = np.random.default_rng(0)
    pictures = 1.2 * random.normal(size=512) + random.normal(size=(15, 512))
    copies = pictures[0] + random.normal(size=(6, 512)) * np.array([[0], [0], [0.3], [0.4], [0.5], [0.8]])
    identities = np.r_[np.arange(15), np.zeros(6, int)]
    matching = Matching(np.r_[pictures, copies])
    found = truthfully(matching, identities)
    assert (as_set(found.pairs), matching.score) == (pairs_within(identities), "whitened")
    assert found.scores.min() > 0
    assert len(matching.proposals) <= 2 * 21


def test_parts_blocks_and_row_order_change_nothing(monkeypatch):
    # Each identity has two tight clumps, so that no row's nearest lead from one to the other.
    clumps, identities = clustered([2] * 20, 0.3)
    rows = clumps.repeat(5, axis=0) + np.random.default_rng(1).normal(0, 0.01, (200, 48))
    expected = Matching(rows, score="cosine", min_score=0.7).proposals
    assert as_set(expected) == pairs_within(identities.repeat(5))
    assert as_set(np.sort(199 - Matching(rows[::-1], score="cosine", min_score=0.7).proposals)) == as_set(expected)
    monkeypatch.setattr(joins, "LARGEST_PART", 16)
    monkeypatch.setattr(joins, "MOST_STRONG_LINKS", 890)
    monkeypatch.setattr(blocks, "BLOCK", 32)
    assert as_set(Matching(rows, score="cosine", min_score=0.7).proposals) == as_set(expected)


def test_past_the_limit_on_pairs_only_the_largest_groups_stay_in_pieces(monkeypatch):
    monkeypatch.setattr(options, "MAX_PROPOSALS", 1000)
    rows, identities = clustered([60, *[3] * 40], 0.05)
    found = truthfully(Matching(rows, score="cosine", min_score=0.9), identities)
    assert pairs_within(identities) - set(combinations(range(60), 2)) < as_set(found.pairs) < pairs_within(identities)
    assert "left in pieces" in found.advice


def test_a_few_more_proposals_than_answers_still_pass():
    matching = Matching(np.ones((21, 4)))
    assert 150 < len(matching.to_review) <= 200
    assert len(matching.decide([True] * len(matching.to_review)).pairs) == 210


def test_an_advised_floor_is_above_the_jobs_own_and_an_empty_list_has_advice():
    rows, _ = clustered([5] * 60, 1.0)
    for seed in range(15):
        matching = Matching(rows, score="cosine", review_size=40, seed=seed)
        fixed = commitment_of(matching)
        scores = np.array(fixed.scores)[fixed.places]
        found = matching.decide(scores > np.sort(scores)[1])
        assert all(float(each) > 0.41 for each in re.findall(r"min_score=([\d.]+)", found.advice))
    assert "No pair reaches the minimum score of 0.99" in Matching(rows, min_score=0.99).decide([]).advice
    matching = Matching(rows[:20])
    assert "new job" in matching.decide([False] * len(matching.to_review)).advice

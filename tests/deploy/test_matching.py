import json
from itertools import combinations
from pathlib import Path

import brute_force
import numpy as np
import pytest
import torch
from support import noisy, shared_file, tied

from cove_lightning import GuaranteeWarning, InputWarning, Matching, load_encoder
from cove_lightning.core.scoring import blocks, exact
from cove_lightning.core.scoring.neighbours import neighbours
from cove_lightning.core.scoring.scores import Score


def two_tables(count=300, noise=0.5):
    """Row i of one matches row i of the other."""
    embeddings = noisy(count, 2, width=32, noise=noise)[0].numpy()
    return embeddings[::2], embeddings[1::2]


def truthfully(matching):
    return matching.decide(matching.to_review[:, 0] == matching.to_review[:, 1])


@pytest.mark.parametrize("one_table", [False, True])
@pytest.mark.parametrize("block", [7, 40, 1024])
def test_neighbours_equal_a_full_sort_among_ties(one_table, block, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", block)
    left, right = (tied(seed, 60, width=2)[0] for seed in (0, 0 if one_table else 1))
    scores = (brute_force.quantise(left) @ brute_force.quantise(right).T).astype(float)
    if one_table:
        np.fill_diagonal(scores, -np.inf)
    units = [Score().units(exact.quantise(torch.from_numpy(each))) for each in (left, right)]
    found = neighbours(units[0], None if one_table else units[1], 3, lambda count: None)
    for own, matrix in zip(found, (scores, scores.T), strict=True):
        assert np.array_equal(own.owners, np.argsort(-matrix, axis=1, kind="stable")[:, : own.owners.shape[1]])


def test_two_tables_propose_mutual_nearest_rows_by_their_margin():
    probes, references = two_tables(80, noise=1.0)
    both = np.r_[probes, references]
    scores = brute_force.score_matrix(both, "whitened", both)[:80, 80:]
    margins = {
        (row, column): scores[row, column] - max(*np.delete(scores[row], column), *np.delete(scores[:, column], row))
        for row, column in enumerate(scores.argmax(axis=1).tolist())
        if scores[:, column].argmax() == row
    }
    assert 20 < len(margins) < 80
    assert list(map(tuple, Matching(probes, references).proposals.tolist())) == sorted(margins, key=margins.get)[::-1]


def test_one_table_proposes_the_spanning_forest_of_the_ten_nearest():
    rows = noisy(20, 3, noise=0.4)[0].numpy()
    scores = brute_force.score_matrix(rows, "whitened", rows).astype(float)
    np.fill_diagonal(scores, -np.inf)
    near, group, expected = np.argsort(-scores, axis=1)[:, :10], np.arange(60), []
    for first, second in sorted(combinations(range(60), 2), key=lambda pair: -scores[pair]):
        if (second in near[first] or first in near[second]) and group[first] != group[second]:
            group[group == group[second]] = group[first]
            expected.append([first, second])
    matching = Matching(rows)
    assert matching.proposals.tolist() == expected
    found = matching.decide(np.equal(*(matching.to_review // 3).T))
    assert found.groups.tolist() == [row // 3 for row in range(60)]
    assert found.reviewed.all()
    assert not found.advice


def test_the_list_is_the_cut_without_the_wrong_answers_and_with_every_right_one():
    matching = Matching(*two_tables(1000, noise=0.8), review_size=100)
    found, sample = truthfully(matching), set(map(tuple, matching.to_review.tolist()))
    proposals = list(map(tuple, matching.proposals.tolist()))
    assert 0 < found.cut < len(proposals)
    expected = [
        pair for place, pair in enumerate(proposals) if (pair[0] == pair[1] if pair in sample else place < found.cut)
    ]
    assert list(map(tuple, found.pairs.tolist())) == expected
    assert found.reviewed.tolist() == [pair in sample for pair in expected]
    assert (found.groups[found.pairs[:, 0]] == found.groups[1000 + found.pairs[:, 1]]).all()
    assert len(set(found.groups)) == 2000 - len(expected)
    assert f"at most 5% of the other {(~found.reviewed).sum():,} are wrong, on average" in found.promise


def test_row_order_changes_nothing_and_the_seed_only_the_sample():
    probes, references = two_tables()
    plain, turned = Matching(probes, references), Matching(probes[::-1], references[::-1])
    assert np.array_equal(plain.to_review, 299 - turned.to_review)
    other = Matching(probes, references, seed=1)
    assert sorted(other.proposals.tolist()) == sorted(plain.proposals.tolist())
    assert sorted(other.to_review.tolist()) != sorted(plain.to_review.tolist())


def test_equal_rows_and_the_smallest_tables():
    assert Matching(np.ones((30, 4)), np.ones((5, 4))).proposals.tolist() == [[0, 0]]
    assert len(set(Matching(np.ones((30, 4))).decide([True] * 29).groups)) == 1
    assert Matching([[1.0, 0]], [[0.0, 1]]).proposals.tolist() == [[0, 0]]
    assert Matching([[1.0, 0]]).decide([]).pairs.shape == (0, 2)
    with pytest.raises(ValueError, match="number of references must be at least 1"):
        Matching(np.eye(3), np.empty((0, 3)))


def test_blank_and_missing_rows_are_never_proposed():
    probes, references = ["red mug", "", "nan", "?!", None, "blue pan"], ["nan", "?!", "Blue pan 2", "mug, red"]
    with pytest.warns(InputWarning):
        matching = Matching(probes, references, encoder=load_encoder("trigrams"))
    assert sorted(matching.proposals.tolist()) == [[0, 3], [5, 2]]
    with pytest.warns(InputWarning, match="2 are never proposed, such as row 0"):
        assert Matching([[0, 0], [1, 0], [np.nan, 1], [1, 0.1]]).proposals.tolist() == [[1, 3]]


def test_too_few_answers_are_told_beforehand_and_a_failed_review_says_why():
    with pytest.warns(GuaranteeWarning, match="review_size=19"):
        assert truthfully(Matching(*two_tables(), review_size=18)).reviewed.all()
    matching = Matching(*two_tables(), review_size=40)
    found = matching.decide(np.arange(40) % 2)
    assert (len(found.pairs), found.cut) == (20, 0)
    assert "20 of the 40 answers were not a match" in found.advice


@pytest.mark.parametrize("answers", [[True] * 19, [True] * 19 + [None], ["no"] * 20, [np.nan] * 20, [2] * 20])
def test_missing_and_unclear_answers_are_refused(answers):
    with pytest.raises(ValueError, match="answer"):
        Matching(*two_tables(), review_size=20).decide(answers)


def test_the_promise_cannot_be_changed_in_memory_or_on_disk():
    matching = Matching(*two_tables(), confidence=0.9)
    path = matching.save_pretrained("job") / "matching.json"
    assert np.array_equal(truthfully(Matching.from_pretrained("job")).pairs, truthfully(matching).pairs)
    with pytest.raises(AttributeError):
        matching.fdr = 0.2
    with pytest.raises(FileExistsError):
        Matching(*two_tables(), fdr=0.2).save_pretrained("job")
    Path(path).write_text(json.dumps(json.loads(path.read_text()) | {"fdr": 0.2}))
    with pytest.raises(ValueError, match="fails its checksum"):
        Matching.from_pretrained("job")


@pytest.mark.slow
def test_two_shops_by_a_language_model():
    with np.load(shared_file("abt_buy_minilm.npz")) as saved:
        rows, identities = (
            [saved[key][saved["sides"] == side] for side in ("probe", "reference")]
            for key in ("embeddings", "identities")
        )
    matching = Matching(*rows)
    found = matching.decide(identities[0][matching.to_review[:, 0]] == identities[1][matching.to_review[:, 1]])
    assert np.sum(identities[0][found.pairs[:, 0]] == identities[1][found.pairs[:, 1]]) > 0.5 * 1097

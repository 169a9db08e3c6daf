import json
import re
from pathlib import Path

import brute_force
import numpy as np
import pytest
import torch
from support import noisy, shared_file, tied

from cove_lightning import GuaranteeWarning, InputWarning, Matching, load_encoder
from cove_lightning.core import options
from cove_lightning.core.scoring import blocks, exact
from cove_lightning.core.scoring.nearest import find_neighbours
from cove_lightning.core.scoring.scores import Score
from cove_lightning.deploy.matching.matching import commitment_of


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
    found = find_neighbours(units[0], None if one_table else units[1], 3, lambda block, scores: None)
    for own, matrix in zip(found, (scores, scores.T), strict=True):
        assert np.array_equal(own.owners, np.argsort(-matrix, axis=1, kind="stable")[:, : own.owners.shape[1]])


@pytest.mark.parametrize("min_score", [None, 0.55])
def test_two_tables_propose_nearest_rows_by_their_margins(min_score):
    probes, references = two_tables(150, noise=1.0)
    both = np.r_[probes, references]
    scores = brute_force.score_matrix(both, "whitened", both)[:150, 150:] / exact.scale(32) ** 2
    forward = set(enumerate(scores.argmax(axis=1).tolist()))
    backward = {(row, column) for column, row in enumerate(scores.argmax(axis=0).tolist())}
    expected = {pair for pair in forward | backward if scores[pair] >= (min_score or 0.4)}
    expected |= set() if min_score else forward & backward

    def merit(pair):
        row, column = pair
        return 2.5 * scores[pair] - np.delete(scores[row], column).max() - np.delete(scores[:, column], row).max()

    proposals = list(map(tuple, Matching(probes, references, min_score=min_score, review_size=60).proposals.tolist()))
    assert 20 < len(proposals) == len(expected) < len(forward | backward)
    assert set(proposals) == expected
    assert np.all(np.diff(list(map(merit, proposals))) < 1e-9)


def test_several_probes_of_one_reference_are_all_listed():
    references = np.random.default_rng(0).normal(size=(200, 32))
    matching = Matching(references.repeat(3, axis=0) + np.random.default_rng(1).normal(0, 0.05, (600, 32)), references)
    found = matching.decide(matching.to_review[:, 0] // 3 == matching.to_review[:, 1])
    assert sorted(found.pairs.tolist()) == [[row, row // 3] for row in range(600)]
    assert not found.advice


def test_the_sample_of_a_job_with_other_proposals_is_drawn_afresh():
    places = []
    for count in (300, 299):
        matching = Matching(np.eye(count), np.eye(count), review_size=40)
        places.append(set(commitment_of(matching).sample))
    assert len(places[0] & places[1]) < 15


def test_the_list_is_the_cut_without_the_wrong_answers_and_with_every_right_one():
    matching = Matching(*two_tables(1000, noise=0.7))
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
    assert "at most 10% with 95% confidence" in found.promise


def test_row_order_changes_nothing_and_the_seed_only_the_sample():
    probes, references = two_tables()
    plain, turned = Matching(probes, references), Matching(probes[::-1], references[::-1])
    assert np.array_equal(plain.to_review, 299 - turned.to_review)
    other = Matching(probes, references, seed=1)
    assert sorted(other.proposals.tolist()) == sorted(plain.proposals.tolist())
    assert sorted(other.to_review.tolist()) != sorted(plain.to_review.tolist())


def test_equal_rows_and_the_smallest_tables():
    assert len(set(Matching(np.ones((30, 4)), np.ones((5, 4))).decide([True] * 34).groups)) == 1
    assert len(Matching(np.ones((30, 4))).decide([True] * 200).pairs) == 435
    assert Matching([[1.0, 0]], [[0.0, 1]]).proposals.tolist() == [[0, 0]]
    assert Matching([[1.0, 0]]).decide([]).pairs.shape == (0, 2)
    with pytest.raises(ValueError, match="number of references must be at least 1"):
        Matching(np.eye(3), np.empty((0, 3)))


def test_blank_and_missing_rows_are_never_proposed():
    probes, references = ["red mug", "", "nan", "?!", None, "blue pan"], ["nan", "?!", "Blue pan 2", "mug, red"]
    with pytest.warns(InputWarning):
        matching = Matching(probes, references, encoder=load_encoder("trigrams"))
    assert sorted(matching.proposals.tolist()) == [[0, 3], [5, 2]]
    with pytest.warns(InputWarning, match="2 rows will never be proposed, such as row 0"):
        assert Matching([[0, 0], [1, 0], [np.nan, 1], [1, 0.1]]).proposals.tolist() == [[1, 3]]


def test_a_table_past_a_limit_is_refused_before_it_is_embedded():
    encoder, batches = load_encoder("trigrams"), []
    encoder.register_forward_hook(lambda module, inputs, output: batches.append(len(output)))
    with pytest.raises(ValueError, match="references must be at most 1,000,000"):
        Matching(["mug"], ["mug"] * 1_000_001, encoder=encoder)
    assert not batches
    with pytest.raises(ValueError, match="rows in all must be at most 1,000,000"):
        Matching(["mug"] * 600_000, ["mug"] * 600_000, encoder=encoder)
    assert sum(batches) < 2000
    with pytest.raises(ValueError, match=f"1,249,975,000 pairs.*{options.MAX_PROPOSALS:,} at most"):
        Matching(np.ones((50_000, 4)))


def test_rows_keep_their_numbers_and_reasons_across_slices():
    texts = [f"{row * 7919} {row * 104729}" for row in range(2100)]
    texts[1500], texts[2050], texts[2099] = "", "NULL", texts[1600]
    with pytest.warns(
        InputWarning, match=r"2 rows will never be proposed, such as row 1500 \(it is (empty|blank)"
    ) as caught:
        matching = Matching(texts, encoder=load_encoder("trigrams"), score="cosine", min_score=0.99)
    assert (len(caught), matching.proposals.tolist()) == (1, [[1600, 2099]])
    assert "mark of a missing value" in commitment_of(matching).left_out[0][2050]


@pytest.mark.parametrize("option", [{"score": "csls"}, {"min_score": 80}, {"min_score": np.nan}, {"min_score": "high"}])
def test_a_score_or_a_floor_that_cannot_work_is_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        Matching(*two_tables(), **option)


def test_too_few_answers_are_told_beforehand_and_a_failed_review_says_why():
    with pytest.warns(GuaranteeWarning, match="review_size=30"):
        assert truthfully(Matching(*two_tables(), review_size=29)).reviewed.all()
    assert not truthfully(Matching(*two_tables(noise=0.2), review_size=30)).reviewed.all()
    matching = Matching(*two_tables(), review_size=40)
    found = matching.decide(np.arange(40) % 2)
    assert (len(found.pairs), found.cut) == (20, 0)
    assert "20 of the 40 answers were not a match" in found.advice
    assert not re.search("seed|review_size|fdr", found.advice)


def test_the_advised_floor_lists_what_was_missed():
    def decided(min_score):
        matching = Matching(probes, references, score="cosine", min_score=min_score)
        return matching.decide(
            (matching.to_review[:, 0] == matching.to_review[:, 1]) & (matching.to_review[:, 0] < 120)
        )

    probes, references = np.random.default_rng(0).normal(size=(2, 3000, 16))
    references[:120] = probes[:120] + 0.1 * references[:120]
    drowned = decided(None)
    assert drowned.cut == 0
    assert len(decided(float(re.search(r"min_score=([\d.]+)", drowned.advice)[1])).pairs) >= 115
    strict = decided(0.995)
    assert len(strict.pairs) < 90
    assert len(decided(float(re.search(r"lower `min_score`, such as (\d\.\d+)", strict.advice)[1])).pairs) >= 115


@pytest.mark.parametrize("answers", [[True] * 39, [True] * 39 + [None], ["no"] * 40, [np.nan] * 40, [2] * 40])
def test_missing_and_unclear_answers_are_refused(answers):
    with pytest.raises(ValueError, match="answer"):
        Matching(*two_tables(), review_size=40).decide(answers)


def test_the_promise_cannot_be_changed_in_memory_or_on_disk():
    matching = Matching(*two_tables(), confidence=0.9)
    path = matching.save_pretrained("job") / "matching.json"
    assert np.array_equal(truthfully(Matching.from_pretrained("job")).pairs, truthfully(matching).pairs)
    assert (Matching.from_pretrained("job").score, Matching.from_pretrained("job").min_score) == ("whitened", 0.4)
    for name in ("fdr", "score", "min_score"):
        with pytest.raises(AttributeError):
            setattr(matching, name, 0.2)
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
    assert np.sum(identities[0][found.pairs[:, 0]] == identities[1][found.pairs[:, 1]]) > 0.45 * 1097


def test_the_advised_lower_floor_keeps_every_mutual_pair():
    probes, references = np.random.default_rng(0).normal(size=(2, 310, 256))
    references = references[:300] + np.linspace(0.25, 1, 300)[:, None] * probes[:300]
    before = Matching(probes, references, score="cosine")
    floor = float(re.search(r"such as (-?\d\.\d+)", before.decide([True] * 200).advice)[1])
    after = Matching(probes, references, score="cosine", min_score=floor)
    assert set(map(tuple, before.proposals.tolist())) < set(map(tuple, after.proposals.tolist()))

"""Screening may change the time and nothing else."""

import brute_force
import numpy as np
import pytest
import torch
from support import noisy, tied

from cove_lightning import Gallery, Verifier, evaluate
from cove_lightning.core.scoring import blocks, calibration_set, exact, pairs, screening
from cove_lightning.core.scoring.scores import Score
from cove_lightning.core.scoring.screening import is_worthwhile

pytestmark = pytest.mark.skipif(not screening._is_exact(), reason="This torch has no exact int8 product.")


@pytest.fixture
def screened(monkeypatch):
    """Screens small blocks too, however slow that is, and lists for each whether the screen helped."""
    outcomes, candidates = [], screening.candidates
    monkeypatch.setattr(screening, "is_worthwhile", lambda: True)
    for name, value in (("BLOCK", 64), ("LEAST_SCREENED_SIDE", 1), ("LEAST_SCREENED_WIDTH", 1)):
        monkeypatch.setattr(blocks, name, value)

    def watched(*given):
        outcomes.append((found := candidates(*given)) is not None)
        return found

    monkeypatch.setattr(screening, "candidates", watched)
    return outcomes


def straining(sign):
    """Each row's error points along its partner, and the other way too, which is the bound's worst case."""
    random = np.random.default_rng(0)
    signs = random.choice([-1, 1], (100, 64))
    rows = signs * (16 * 20 + sign * 7)  # the largest error that a step of 16 leaves
    rows = np.c_[rows, np.full(100, 127 * 16)]
    return torch.tensor(np.r_[rows, rows, -rows, -rows], dtype=torch.int16)


def populations(omniglot):
    outlying = noisy(200, width=128)[0] * torch.tensor([40.0] + [1] * 127) + 3
    return {
        "ties": exact.quantise(torch.tensor(tied(0, 250, width=5)[0])),
        "an outlying column and a common direction": exact.quantise(outlying),
        "errors along the rows": straining(1),
        "errors against the rows": straining(-1),
        "real": exact.quantise(torch.tensor(omniglot()["embeddings"][:700])) if omniglot else None,
    }


@pytest.mark.parametrize("name", populations(None))
@pytest.mark.parametrize("lowered", [False, True])
@pytest.mark.slow
def test_a_screened_scan_finds_exactly_the_pairs_above_a_floor(name, lowered, screened, request):
    vectors = populations(name == "real" and (lambda: request.getfixturevalue("omniglot")))[name]
    dots, units = vectors.numpy().astype(np.int64) @ vectors.numpy().astype(np.int64).T, Score().units(vectors)
    above_diagonal = np.triu(np.ones_like(dots, dtype=bool), 1)
    ordered = np.sort(dots[above_diagonal])
    for floor in (ordered[-1] - 1, ordered[-40], ordered[-len(ordered) // 100], ordered[len(ordered) // 2]):
        with torch.autocast("cpu", enabled=lowered):
            edges = pairs.scan(units, floor=float(floor))
        found = sorted(zip(edges.left.tolist(), edges.right.tolist(), edges.scores.tolist(), strict=True))
        assert found == [(a, b, dots[a, b]) for a, b in np.argwhere(above_diagonal & (dots > floor)).tolist()]
    assert set(screened) == {True, False}


def test_the_straining_rows_do_need_nearly_all_of_the_bound(screened, monkeypatch):
    units = Score().units(straining(1))
    floor = float(exact.paired_products(units.vectors[0], units.vectors[0])) - 1
    monkeypatch.setattr(screening, "centre_of", lambda vectors: torch.zeros(vectors.shape[1]))
    assert len(pairs.scan(units, floor=floor)) == 200
    monkeypatch.setattr(screening, "LENGTH_SAFETY", 0.7)
    assert len(pairs.scan(units, floor=floor)) == 0


def test_no_figure_decision_or_match_changes(screened, monkeypatch):
    embeddings, identities = noisy(300, width=24)
    embeddings = (embeddings + 1).round()

    def everything():
        gallery = Gallery(embeddings[:600], identities[:600], fpir=0.1)
        found = gallery.search(embeddings[::4], top_k=3)
        sides = ["probe", "reference", "probe"] * 300
        reports = [evaluate(embeddings, identities, far=1e-3, fpir=0.05, draws=3, sides=each) for each in (None, sides)]
        accepted = Verifier(embeddings[:600:3]).verify(embeddings[600:-1], embeddings[601:], far=1e-3)
        alone = [gallery.search(embeddings[row : row + 1], top_k=3).candidates[0] for row in range(0, 900, 100)]
        assert alone == found.candidates[::25]
        return reports, accepted.tolist(), found.identities, found.candidates, gallery.threshold_pairs()

    expected = everything()
    assert sum(screened) > 100
    monkeypatch.setattr(screening, "is_worthwhile", lambda: False)
    assert everything() == expected


def test_a_kernel_that_saturates_is_not_used(monkeypatch):
    monkeypatch.setattr(torch, "_int_mm", lambda left, right: (left.int() @ right.int()).clamp(max=2**15 - 1))
    assert not is_worthwhile.__wrapped__()


def test_counting_each_cosine_gives_the_ranks_of_a_list():
    embeddings = tied(0, 40)[0]
    dots = brute_force.score_matrix(embeddings)
    bars, among = np.unique(dots).astype(np.float32), dots[np.triu_indices(len(dots), 1)]
    table = calibration_set._ScoreHistogram(Score().units(exact.quantise(torch.tensor(embeddings))))
    assert table(bars).tolist() == [(among >= bar).sum() for bar in bars]

import brute_force
import numpy as np
import pytest
import torch
from support import needs_cuda, noisy, tied

from cove_lightning import COVEFAR, Verifier, evaluate
from cove_lightning.core import versions
from cove_lightning.core.scoring import blocks, exact, pairs
from cove_lightning.core.scoring.scores import make_score

SCORES = [("cosine", None), ("whitened", None), ("csls", None), ("snorm", None), ("snorm", 5)]


def units_of(embeddings, cohort, score, top_k):
    vectors, cohort = (exact.quantise(exact.as_matrix(each)) for each in (embeddings, cohort))
    return make_score(score, cohort, top_k=top_k).units(vectors)


@pytest.mark.parametrize("width", [1, 2, 7, 16, 768, 4097])
def test_rounding_follows_the_definition_and_keeps_norms_exact(width):
    rows = np.random.default_rng(width).normal(size=(50, width))
    rows[0] = 1
    vectors = exact.quantise(torch.from_numpy(rows))
    assert np.array_equal(vectors, brute_force.quantise(rows))
    assert vectors.double().norm(dim=1).max() < 4096


@pytest.mark.parametrize("factor", [2.0**-1000, 2.0**1000])
def test_extreme_lengths_keep_their_direction(factor):
    rows = noisy()[0].double()
    assert torch.equal(exact.quantise(rows * factor), exact.quantise(rows))


@pytest.mark.parametrize(("score", "top_k"), SCORES)
def test_scores_equal_the_brute_force(score, top_k):
    embeddings, cohort = tied(0)[0], tied(1)[0]
    units = units_of(embeddings, cohort, score, top_k)
    found, expected = units.score_matrix(units).numpy(), brute_force.score_matrix(embeddings, score, cohort, top_k)
    if score == "snorm":
        assert units.to_user_scale(found) == pytest.approx(expected, rel=1e-9, abs=1e-9)
    else:
        assert np.array_equal(found, expected)


@pytest.mark.parametrize(("score", "top_k"), SCORES)
def test_scores_are_symmetric_to_the_bit_in_any_batch(score, top_k):
    embeddings, cohort = noisy(200, width=300)[0], noisy(150, width=300, seed=1)[0]
    units = units_of(embeddings, cohort, score, top_k)
    whole = units.score_matrix(units)
    assert torch.equal(whole, whole.T)
    for size in (1, 7, 129):
        left, right = (units_of(embeddings[start : start + size], cohort.flip(0), score, top_k) for start in (3, 400))
        assert torch.equal(right.score_matrix(left), whole[400 : 400 + size, 3 : 3 + size])
        assert torch.equal(left.score_pairs(right), whole[3 : 3 + size, 400 : 400 + size].diagonal())


def test_a_flat_cohort_has_a_deviation_of_one_step():
    units = units_of(torch.eye(4)[:2] + 0.5, torch.ones(10, 4), "snorm", None)
    assert units.statistics[:, 1].tolist() == [1, 1]


@pytest.mark.parametrize("autocast", [False, True])
def test_close_bfloat16_rows_get_distinct_scores(autocast):
    rows = torch.tensor([[1, 0], [1, 1 / 32], [1, 1 / 16]], dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        first, second, third = Verifier(rows).explain(rows[[0, 0, 0]], rows).score.tolist()
    assert first > second > third


def test_large_products_are_exact_under_autocast():
    vectors = exact.quantise(noisy(300, width=768)[0].abs())
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(exact.products(vectors, vectors).double(), vectors.double() @ vectors.double().T)
        assert torch.is_autocast_enabled("cpu")


@pytest.fixture
def backends():
    yield torch.backends
    torch.set_float32_matmul_precision("highest")
    if PER_BACKEND:
        torch.backends.mkldnn.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "none"


PER_BACKEND = torch.__version__ >= "2.9"


@pytest.mark.parametrize("how", ["torch", "environment", *["backend"] * PER_BACKEND])
def test_lowered_precision_never_reaches_a_float32_product(how, monkeypatch, backends):
    """Most CPUs stay exact when allowed not to, so this looks at which product runs."""
    dtypes = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            if function.__name__ in ("matmul", "linear"):
                dtypes.append(arguments[0].dtype)
            return function(*arguments, **options or {})

    expected = evaluate(*noisy(), draws=3)
    if how == "torch":
        torch.set_float32_matmul_precision("medium")
    elif how == "backend":
        backends.mkldnn.matmul.fp32_precision = "bf16"
    else:
        monkeypatch.setenv("ONEDNN_DEFAULT_FPMATH_MODE", "BF16")
    with Watch():
        assert evaluate(*noisy(), draws=3) == expected
    assert set(dtypes) == {torch.float64}
    assert versions.matmul_is_lowered(cuda=False) == (how != "environment")


@pytest.mark.parametrize("block", [3, 16, 1024])
def test_passes_over_pairs_do_not_depend_on_the_block(block, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", block)
    embeddings = tied(2)[0]
    scores = brute_force.score_matrix(embeddings)
    ordered = np.sort(scores[np.triu_indices(len(scores), 1)])
    units = units_of(embeddings, embeddings, "cosine", None)
    assert np.array_equal(pairs.highest_scores(units, 50), ordered[-50:])
    edges = pairs.scan(units, budget=50)
    assert edges.floor == ordered[-51]
    assert set(zip(edges.left, edges.right, strict=True)) == set(
        zip(*np.nonzero(np.triu(scores > ordered[-51], 1)), strict=True)
    )


@needs_cuda
@pytest.mark.parametrize("lowered", ["no", "tf32", "autocast"])
@pytest.mark.parametrize("score", ["cosine", "csls", "snorm", "whitened"])
def test_cuda_equals_the_cpu(score, lowered, backends):
    embeddings, identities = noisy(600, width=64, noise=1.5)
    cohort = None if score == "cosine" else noisy(50, width=64, seed=1)[0]

    def figures(rows):
        verifier = Verifier(rows[:900:3], score=score, cohort=cohort)
        metric = COVEFAR(far=1e-2, score=score, draws=5).to(rows.device)
        metric.update(rows, identities)
        trials = rows[900:-1], rows[901:]
        report = evaluate(rows, identities, score=score, rules="all", draws=3, diagnostics=True)
        return (
            verifier.rank(*trials).tolist(),
            verifier.verify(*trials, far=1e-2).tolist(),
            metric.compute().item(),
            report,
        )

    expected = figures(embeddings)
    torch.set_float32_matmul_precision("high" if lowered == "tf32" else "highest")
    with torch.autocast("cuda", enabled=lowered == "autocast"):
        assert figures(embeddings.cuda()) == expected

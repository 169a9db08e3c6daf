"""Exported decisions equal ours to the bit, on data full of ties and at the edge of the budget."""

import json
from itertools import product
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from support import HOSTILE, noisy, tied

from cove_lightning import Gallery, Verifier, hub_model
from cove_lightning.core.scoring import exact
from cove_lightning.deploy import onnx_files

SCORES = [("cosine", None), ("whitened", None), ("csls", None), ("snorm", None), ("snorm", 5)]


def exported(deployed, **options):
    path = deployed.export_onnx("decision.onnx", **options)
    onnx.checker.check_model(str(path), full_check=True)
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def metadata_of(session):
    return {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}


def two_sided(embeddings, labels, first=0):
    return {
        "embeddings": embeddings,
        "identities": labels + first,
        "sides": ["probe", "reference"] * (len(labels) // 2),
    }


@pytest.mark.parametrize(("score", "top_k"), SCORES)
@pytest.mark.parametrize("layout", ["one side", "two sides", "templates"])
def test_a_verifier_decides_as_we_do_on_ties(score, top_k, layout):
    random = np.random.default_rng(0)
    grid = random.integers(-2, 3, (700, 5)).astype(np.float32)
    grid[~grid.any(axis=1), 0] = 1
    labels = np.arange(400) // 4
    data = two_sided(grid[:400], labels) if layout == "two sides" else {"embeddings": grid[:400], "identities": labels}
    others = grid[400:520] + random.uniform(0.1, 0.2, (120, 5)).astype(np.float32)
    cohort = two_sided(others, labels[:120], 900) if layout == "two sides" else (others, labels[:120] + 900)
    verifier = Verifier.from_samples(
        data,
        score=score,
        cohort_top_k=top_k,
        cohort=None if score == "cosine" else cohort,
        template_size=3 if layout == "templates" else None,
    )
    probes = np.repeat(grid[520:600], 80, axis=0)
    references = np.tile(grid[600:680], (80, 1))
    given = references
    if layout == "templates":
        given = np.stack([references, references, np.roll(references, 1, axis=0) / 2 + references], axis=1)
        references = verifier.template(given)
    for promise in (
        {"far": 0.01},
        {"far": 0.3},
        {"far": 0.1, "confidence": 0.9},
        {"far": 0.1, "confidence": 0.9, "rule": "cove"},
    ):
        accepted, scores = exported(verifier, **promise).run(None, {"probes": probes, "references": given})
        ours = verifier.explain(probes, references, **promise)
        assert 0 < accepted.sum() < len(accepted)
        assert np.array_equal(accepted, ours.accepted)
        assert np.array_equal(scores, ours.score)


def test_hub_loads_and_the_cap_decide_some_pairs_and_the_budgets_edge_is_met():
    embeddings, identities = hub_model(num_identities=1000)
    verifier = Verifier.from_samples(embeddings[:1600], identities[:1600], far=1e-2, confidence=0.95)
    pairs = np.random.default_rng(0).integers(1600, 4000, (2, 150_000))
    probes, references = (embeddings[each].astype(np.float32) for each in pairs)
    ours = verifier.explain(probes, references)
    assert np.array_equal(exported(verifier).run(None, {"probes": probes, "references": references})[0], ours.accepted)
    edge = int(ours.rank[ours.accepted].max())
    assert ours.over_cap.any()
    assert (ours.rank == edge + 1).any()
    assert ours.score[~ours.accepted & ~ours.over_cap].max() > ours.score[ours.accepted].min()


@pytest.mark.parametrize("width", [1, 2, 7, 96, 385])
def test_values_that_round_at_a_half_and_extreme_lengths_score_alike(width):
    random = np.random.default_rng(width)
    verifier = Verifier(random.normal(size=(12, width)), far=0.5)
    steps = random.normal(size=(3000, width))
    steps = np.floor(steps * exact.scale(width) / np.linalg.norm(steps, axis=1, keepdims=True)) + 0.5
    steps[:, -1] = np.sqrt(np.abs(exact.scale(width) ** 2 - (steps[:, :-1] ** 2).sum(axis=1)))
    probes = (steps * 10.0 ** random.integers(-40, 34, (3000, 1))).astype(np.float32)
    references, session = probes[::-1].copy(), exported(verifier)
    scores = session.run(["score"], {"probes": probes, "references": references})[0]
    assert np.array_equal(
        scores,
        verifier._cells.whole.units.to_user_scale(
            exact.paired_products(*(exact.quantise(torch.from_numpy(each)) for each in (probes, references))).numpy()
        ),
    )
    assert session.run(["score"], {"probes": probes[:1], "references": references[:1]})[0] == scores[0]


@pytest.mark.parametrize(("score", "top_k"), SCORES)
def test_zero_and_non_finite_embeddings_are_rejected(score, top_k):
    embeddings, labels = noisy(80)
    options = {"score": score, "cohort_top_k": top_k} | ({} if score == "cosine" else {"cohort": embeddings[180:]})
    good = embeddings[:1].numpy()
    bad = np.repeat(good, 4, axis=0)
    bad[0], bad[1, 3], bad[2, 0], bad[3] = 0, np.nan, np.inf, -np.inf
    rows, alike = np.r_[bad, good], np.repeat(good, 5, axis=0)
    session = exported(Verifier.from_samples(embeddings[3:180], labels[3:180], far=0.9, **options))
    for probes, references in ((rows, alike), (alike, rows), (rows, rows)):
        accepted, scores = session.run(None, {"probes": probes, "references": references})
        assert (accepted.tolist(), np.isnan(scores).tolist()) == ([False] * 4 + [True], [True] * 4 + [False])
    with pytest.raises(Exception, match="Concat"):
        session.run(None, {"probes": rows, "references": rows[:3]})
    matched, _, identity = exported(Gallery(embeddings[:180], labels[:180], fpir=0.5, **options)).run(
        None, {"probes": rows}
    )
    assert (matched.tolist(), identity.tolist()) == ([False] * 4 + [True], [-1] * 4 + [0])


@pytest.mark.parametrize(("score", "top_k"), SCORES)
@pytest.mark.parametrize("strangers", [False, True])
@pytest.mark.filterwarnings("ignore:Near-identical")
def test_a_gallery_searches_as_we_do_on_ties(score, top_k, strangers):
    embeddings, labels = tied(0, 120, width=5)
    names = np.array([*HOSTILE, *(f"item {number}" for number in range(120))])[labels].tolist()
    options = {"score": score, "cohort_top_k": top_k, "fpir": 0.4}
    options |= {} if score == "cosine" else {"cohort": noisy(20, width=5)[0]}
    options |= {"calibration": tied(1, 60, width=5), "confidence": 0.8} if strangers else {}
    gallery = Gallery(embeddings[:200], names[:200], **options)
    gallery.add(embeddings[200:], names[200:], unsearched=True)
    probes = np.array([each for each in product(range(-2, 3), repeat=5) if any(each)], dtype=np.float32)
    session, ours = exported(gallery), gallery.search(probes)
    matched, scores, identity = session.run(None, {"probes": probes})
    listed = metadata_of(session)["identities"]
    assert listed == gallery.identities
    assert [listed[number] for number in identity] == [each[0].identity for each in ours.candidates]
    assert matched.tolist() == [each is not None for each in ours.identities]
    assert np.array_equal(scores, ours.scores)
    assert 0 < matched.sum() < len(matched)
    assert any(ours.tied)


def test_the_file_holds_its_promise_and_examples_on_both_sides_of_the_edge(cove):
    encoder = {"name": "/home/me/model", "local": True, "weights": "abc"}
    Verifier.from_samples(*noisy(80), far=0.05, encoder=encoder).save_pretrained("verifier")
    Gallery(*noisy(80), fpir=0.1).save_pretrained("gallery")
    for kind, rate in (("verifier", {"far": 0.05}), ("gallery", {"fpir": 0.1})):
        cove("export", f"--{kind}", kind)
        session = onnxruntime.InferenceSession("cove-decision.onnx")
        about = metadata_of(session)
        assert rate.items() <= about["promise"].items()
        inputs, outputs = about["examples"]["inputs"], about["examples"]["outputs"]
        found = session.run(list(outputs), {name: np.array(each, np.float32) for name, each in inputs.items()})
        assert [each.tolist() for each in found] == list(outputs.values())
        assert found[0].tolist() == [True] * 4 + [False] * 4
        assert np.abs(found[1][:4] - found[1][4:]).max() < 1e-3
        assert b"/home/me" not in Path("cove-decision.onnx").read_bytes()
        assert about["encoder"] == (encoder | {"name": None} if kind == "verifier" else None)


def test_what_cannot_be_exported_is_refused_and_no_other_file_is_replaced(monkeypatch):
    embeddings, labels = noisy(80)
    grouped = Verifier.from_samples(embeddings, labels, groups=labels % 2, per_group=True, far=0.1)
    with pytest.raises(ValueError, match="with groups cannot be exported"):
        grouped.export_onnx("decision.onnx")
    with pytest.raises(ValueError, match="unreachable"):
        Verifier.from_samples(embeddings, labels).export_onnx("decision.onnx", far=1e-6)
    Path("model.onnx").write_bytes(b"an encoder")
    with pytest.raises(FileExistsError, match="would be replaced"):
        Gallery(embeddings, labels, fpir=0.1).export_onnx("model.onnx")
    monkeypatch.setattr(onnx_files, "MOST_BYTES", 240 * 16 * 4)
    with pytest.raises(ValueError, match="one file holds"):
        Gallery(embeddings, labels, fpir=0.1).export_onnx("decision.onnx")
    assert not Path("decision.onnx").exists()

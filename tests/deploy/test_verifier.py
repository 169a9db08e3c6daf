import json
import math
import shutil
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import combinations
from pathlib import Path

import brute_force
import numpy as np
import pytest
import torch
from support import ROOT, noisy, tied

from cove_lightning import Verifier
from cove_lightning.deploy.verifier.promise import VERIFIER, VerifierManifest

STORED = ROOT / "tests" / "stored"


@pytest.mark.parametrize(
    ("score", "top_k"), [("cosine", None), ("whitened", None), ("csls", None), ("snorm", None), ("snorm", 4)]
)
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_ranks_and_decisions_equal_the_brute_force(score, top_k, seed):
    random = np.random.default_rng(seed)
    embeddings, cohort = tied(seed, width=2 + seed)[0], None if score == "cosine" else tied(99, width=2 + seed)[0]
    m = int(random.integers(2, 25))
    if cohort is not None:  # on so coarse a grid, some cohort rows would equal calibration rows
        taken = {*map(tuple, brute_force.quantise(embeddings[:m]))}
        cohort = np.tile(cohort[[tuple(row) not in taken for row in brute_force.quantise(cohort)]], (2, 1))
    a, b = np.array([random.choice(np.arange(m, len(embeddings)), 2, replace=False) for _ in range(80)]).T
    scores, calibration = brute_force.score_matrix(embeddings, score, cohort, top_k), range(m)
    ranks = np.array([brute_force.rank(scores, calibration, *trial) for trial in zip(a, b, strict=True)])
    lightest = np.array([brute_force.lightest_load(scores, calibration, *trial) for trial in zip(a, b, strict=True)])

    verifier, trials = (
        Verifier(embeddings[:m], score=score, cohort=cohort, cohort_top_k=top_k),
        (embeddings[a], embeddings[b]),
    )
    for far in (0.35, 0.6, 0.95):
        assert np.array_equal(verifier.verify(*trials, far=far), ranks <= brute_force.budget(far, math.comb(m + 2, 2)))
        variant = ranks - lightest <= brute_force.budget(far, math.comb(m + 1, 2))
        assert np.array_equal(verifier.verify(*trials, far=far, probe_in_calibration=True), variant)
    for row in range(0, 80, 4):
        some = [side[row : row + 1 + row % 3] for side in trials]
        assert np.array_equal(
            verifier.verify(*some, far=0.35),
            ranks[row : row + len(some[0])] <= brute_force.budget(0.35, math.comb(m + 2, 2)),
        )
    assert np.array_equal(verifier.rank(*trials), ranks)
    assert np.array_equal(verifier.rank(*trials[::-1]), ranks)
    loads = (scores[a, :m] >= scores[a, b, None]).sum(axis=1) + (scores[b, :m] >= scores[a, b, None]).sum(axis=1)
    assert np.array_equal(verifier.explain(*trials).hub_load, loads)


@pytest.mark.parametrize("seed", range(3))
def test_exactly_k_of_the_n_possible_trials_are_accepted(seed):
    units = np.random.default_rng(seed).normal(size=(9, 5))
    arrays = [
        (Verifier(np.delete(units, [a, b], axis=0)), units[[a]], units[[b]]) for a, b in combinations(range(9), 2)
    ]
    for k in (1, 2, 7, 20, 35):
        assert sum(verifier.verify(*trial, far=k / 36).item() for verifier, *trial in arrays) == k


def test_there_is_no_single_threshold():
    def points(*degrees):
        return np.c_[np.cos(np.radians(degrees)), np.sin(np.radians(degrees))]

    assert Verifier(points(0, 120, 240)).p_value(points(60, 3, 40), points(65, 10, 75)).tolist() == [0.1, 0.2, 0.1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_verify_agrees_with_the_p_value_at_every_boundary(dtype):
    embeddings = noisy(1200, width=48, noise=1.3)[0].to(dtype)
    verifier, trials = Verifier(embeddings[:900:3]), (embeddings[900:-1], embeddings[901:])
    p_values = verifier.p_value(*trials)
    for far in p_values.unique()[1:200:10].tolist():
        assert torch.equal(verifier.verify(*trials, far=far), p_values <= far)
        assert torch.equal(verifier.verify(*trials, far=math.nextafter(far, 0)), p_values < far)
    confident = verifier.verify(*trials, far=1e-3, confidence=0.95, rule="cove")
    assert torch.equal(confident, verifier.rank(*trials) <= 5)


@pytest.mark.parametrize("two_sided", [False, True])
def test_one_pair_is_decided_as_in_a_batch_at_a_budget_of_its_rank_and_of_one_less(two_sided):
    embeddings = torch.from_numpy(tied(0, 90, width=4)[0])
    verifier = Verifier(embeddings[:15], embeddings[15:30]) if two_sided else Verifier(embeddings[:30])
    probes, references = embeddings[30:110], embeddings[31:111]
    p_values = verifier.p_value(probes, references).tolist()
    for row, p_value in enumerate(p_values):
        for far in (p_value, math.nextafter(p_value, 0)) if min(p_values) < p_value < 1 else ():
            alone = verifier.verify(probes[row : row + 1], references[row : row + 1], far=far)
            assert alone.item() == verifier.verify(probes, references, far=far)[row] == (far == p_value)


@pytest.mark.parametrize("length", [1e-30, 1e30])
def test_a_pair_of_extreme_length_is_not_turned_away_early(length):
    embeddings = noisy()[0]
    assert Verifier(embeddings[3::3]).verify(embeddings[:1] * length, embeddings[:1] * length, far=0.01).all()


def test_from_samples_takes_one_of_each_whatever_the_order():
    embeddings, identities = noisy()
    verifier, order = Verifier.from_samples(embeddings, identities), np.random.default_rng(0).permutation(120)
    chosen = verifier.explain(embeddings, embeddings).identical
    assert identities[chosen].tolist() == list(range(40))
    assert torch.equal(
        Verifier.from_samples(embeddings[order], identities[order]).explain(embeddings, embeddings).identical, chosen
    )
    assert not torch.equal(
        Verifier.from_samples(embeddings, identities, seed=1).explain(embeddings, embeddings).identical, chosen
    )


@pytest.mark.parametrize("method", ["rank", "p_value", "verify", "explain"])
def test_bad_trials_are_refused(method):
    embeddings = noisy()[0]
    verifier = Verifier(embeddings[::3], encoder={"name": "me/model"})
    call, options = getattr(verifier, method), {"far": 0.1} if method == "verify" else {}
    spoiled = embeddings.clone()
    spoiled[5, 0] = torch.nan
    with pytest.raises(ValueError, match="references: row 5 is NaN"):
        call(embeddings, spoiled, **options)
    with pytest.raises(ValueError, match=r"width 8, .* width 16 with me/model"):
        call(embeddings[:, :8], embeddings[:, :8], **options)
    with pytest.raises(ValueError, match="row by row"):
        call(embeddings, embeddings[:3], **options)


def test_no_trials_and_an_unreachable_far():
    embeddings = noisy()[0]
    verifier = Verifier(embeddings[3::3])
    assert (
        verifier.rank(embeddings[:0], embeddings[:0]).shape
        == verifier.verify(embeddings[:0], embeddings[:0], far=0.1).shape
        == (0,)
    )
    with pytest.warns(UserWarning, match="needs 44 calibration identities .* has 39"):
        assert not verifier.verify(embeddings[:1], embeddings[:1], far=1e-3).any()


def test_a_fixed_threshold_is_a_calibration_pair_plus_the_rounding_margin_or_says_what_it_needs():
    units = noisy(60, each=1)[0].numpy()
    verifier, cosines = Verifier(units), brute_force.score_matrix(units) / 4093**2
    # Only the matching reaches 0.04, where the threshold is its highest pair.
    with pytest.warns(
        UserWarning, match="depends on a single calibration pair.* 498 calibration identities or a higher"
    ):
        highest = verifier.cosine_threshold(far=0.04)
    pair = highest - 2 * 2 / 4093
    assert np.abs(cosines - pair).min() < 1e-5
    assert np.mean(cosines[np.triu_indices(60, 1)] > pair) < 0.15
    with pytest.warns(UserWarning, match="a single calibration pair"):
        assert verifier.cosine_threshold(far=0.1, confidence=0.95) == highest
    assert Verifier(noisy(498, each=1)[0]).cosine_threshold(far=0.04) < 1
    with pytest.raises(ValueError, match=r"needs 1,998 calibration identities.* has 60. COVE itself needs 44"):
        verifier.cosine_threshold(far=1e-3)


@pytest.mark.parametrize("options", [{}, {"score": "snorm", "cohort": noisy(seed=1)[0], "cohort_top_k": 20}])
def test_a_saved_verifier_has_the_same_ranks(options):
    embeddings = noisy(80)[0]
    Verifier(embeddings[:10]).save_pretrained("saved")
    verifier = Verifier(embeddings[:120:3], encoder={"name": "me/model"}, **options)
    assert sorted(path.suffix for path in verifier.save_pretrained("saved").iterdir()) == [".json", ".safetensors"]
    loaded, trials = Verifier.from_pretrained("saved"), (embeddings[120:-1], embeddings[121:])
    assert torch.equal(loaded.rank(*trials), verifier.rank(*trials))
    assert loaded.encoder == {"name": "me/model"}


@pytest.mark.parametrize("score", ["cosine", "csls", "snorm"])
def test_a_verifier_of_format_1_keeps_its_ranks(score):
    trials = json.loads((STORED / "trials.json").read_text())
    verifier = Verifier.from_pretrained(STORED / f"verifier_1_{score}")
    assert verifier.rank(trials["probes"], trials["references"]).tolist() == trials["ranks"][score]


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*.safetensors", lambda content: content[:-9], "checksum"),
        ("*.safetensors", lambda content: content[:-1] + bytes([content[-1] ^ 1]), "checksum"),
        ("*.json", lambda content: content.replace(b"csls", b"snorm"), "checksum"),
        ("*.json", lambda content: content.replace(b'"sha256": "', b'"sha256": "../'), "checksum"),
        ("*.json", lambda content: content[:30], "damaged"),
        ("*.json", lambda content: content.replace(b'version": 1', b'version": 2'), "was edited"),
        ("*.json", lambda content: content.replace(b'version": 1', b'version": 5'), "format 5.*Upgrade"),
    ],
)
def test_a_damaged_verifier_is_refused(pattern, damage, message):
    path = next(Path(shutil.copytree(STORED / "verifier_1_csls", "copy")).glob(pattern))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        Verifier.from_pretrained("copy")


def test_stored_units_of_another_length_are_refused_though_their_checksum_fits():
    manifest, tensors = Verifier(noisy()[0])._stored()
    VERIFIER.save("saved", VERIFIER.pack(manifest, {key: 2 * each for key, each in tensors.items()}))
    with pytest.raises(ValueError, match="in the form that COVE writes"):
        Verifier.from_pretrained("saved")


def edit_manifest(change):
    path = Path("saved/verifier.json")
    fields = json.loads(path.read_text())
    change(fields)
    path.write_text(json.dumps(fields, sort_keys=True))


@pytest.mark.parametrize(
    "change",
    [
        lambda fields: fields["encoder"].update(pooling="max"),
        lambda fields: fields["encoder"]["preprocessing"].update(scale=1.5),
        lambda fields: fields["encoder"].pop("pooling"),
        lambda fields: fields.update(encoder=None),
        lambda fields: fields.update(later=1),
        lambda fields: fields.update(format_version=2),
    ],
)
def test_any_edit_of_the_manifest_is_refused_but_not_another_layout(change):
    Verifier(noisy()[0], encoder={"pooling": "mean", "preprocessing": {"scale": 1.0}}).save_pretrained("saved")
    edit_manifest(lambda fields: fields["encoder"]["preprocessing"].update(scale=1))
    assert Verifier.from_pretrained("saved").encoder["pooling"] == "mean"
    edit_manifest(change)
    with pytest.raises(ValueError, match=r"verifier\.json was edited"):
        Verifier.from_pretrained("saved")


@pytest.mark.parametrize(("encoder", "version"), [(None, 1), ({"decoding": 1}, 1), ({"decoding": 2}, 2)])
def test_a_verifier_has_the_oldest_format_that_reads_it_rightly(encoder, version):
    Verifier(noisy()[0], encoder=encoder).save_pretrained("saved")
    stored = json.loads(Path("saved/verifier.json").read_text())
    (units,) = Path("saved").glob("*.safetensors")
    assert (stored["format_version"], Verifier.from_pretrained("saved").encoder) == (version, encoder)
    assert stored["sha256"] == sha256(b"cosine None\n" + units.read_bytes()).hexdigest()


def test_a_manifest_may_gain_a_field_which_is_then_covered():
    @dataclass(frozen=True, kw_only=True)
    class Later(VerifierManifest):
        far: float | None = None

    later, (manifest, tensors) = replace(VERIFIER, manifest=Later), Verifier(noisy()[0])._stored()
    assert later.load(VERIFIER.save("saved", VERIFIER.pack(manifest, tensors)), None, None)[0].far is None
    later.save("saved", later.pack(Later(**vars(manifest), far=0.01), tensors))
    assert (later.load("saved", None, None)[0].far, Verifier.from_pretrained("saved").num_calibration) == (0.01, 120)
    edit_manifest(lambda fields: fields.update(far=0.5))
    with pytest.raises(ValueError, match="was edited"):
        later.load("saved", None, None)

"""What would make a promise false or undo a change is refused, and what is honest is not."""

import copy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import noisy, shared_file

from cove_lightning import Gallery, GuaranteeWarning, InputWarning, Verifier, hub_model, load_embeddings
from cove_lightning.storage.npz import to_npz

ROWS = np.random.default_rng(0).normal(size=(400, 32))
FOREIGN = "unlike all the embeddings"
OURS, THEIRS = ({"name": name, "weights": name} for name in ("ours", "theirs"))


def encoded(seed, count, bias=0.0):
    """Embeddings of a linear encoder, which the seed picks."""
    weights = np.random.default_rng(seed).normal(size=(64, 64)) / 8
    return np.random.default_rng([seed, count]).normal(size=(count, 64)) @ weights + bias


def loaded(rows, encoder, doubts=()):
    Path("rows.npz").write_bytes(
        to_npz(rows, {"identities": [f"new {row}" for row in range(len(rows))]}, encoder, doubts)
    )
    return load_embeddings("rows.npz")


@pytest.mark.parametrize("score", ["whitened", "csls", "snorm"])
def test_a_cohort_that_holds_scored_rows_is_refused_under_any_names(score):
    rows = ROWS[99:140] * 3
    for cohort in (rows, (rows, [f"other {row}" for row in range(41)])):
        options = {"score": score, "cohort": cohort}
        for build in (
            lambda **options: Verifier(ROWS[:100], **options),
            lambda **options: Verifier.from_samples(ROWS[:100], range(100), **options),
            lambda **options: Gallery(ROWS[:100], range(100), **options),
            lambda **options: Gallery(ROWS[:9], range(9), calibration=(ROWS[9:100], range(9, 100)), **options),
            lambda **options: Gallery(ROWS[:9], range(9), **options).add(ROWS[99:100], ["late"]),
        ):
            with pytest.raises(ValueError, match=r"cohort also holds 1 row of"):
                build(**options)


def test_a_cohort_that_we_pick_leaves_out_the_rows_that_others_have(tmp_path):
    from safetensors.numpy import load_file

    rows = np.r_[ROWS, ROWS[:100]]
    Verifier.from_samples(rows, range(500), score="csls").save_pretrained(tmp_path)
    stored = load_file(next(tmp_path.glob("*.safetensors")))
    cohort, calibration = ({row.tobytes() for row in stored[name]} for name in ("cohort", "calibration"))
    assert not cohort & calibration
    assert 50 < len(stored["cohort"]) < 100


def test_enrolling_what_found_no_match_keeps_the_fpir_until_it_is_refused():
    rates = []
    for seed in range(25):
        samples = hub_model(num_identities=700, samples_per_identity=1, seed=seed)[0]
        gallery = Gallery(samples[:199], range(199), fpir=0.05)

        def enrol_the_unmatched(gallery=gallery, samples=samples):
            for rows in np.arange(199, 300).reshape(-1, 1):
                if gallery.search(samples[rows]).identities == [None]:
                    gallery.add(samples[rows], rows)

        with pytest.raises(ValueError, match=r"a tenth of its base of 199.*unsearched"):
            enrol_the_unmatched()
        assert len(gallery) == 218
        rates.append(1 - gallery.search(samples[300:]).identities.count(None) / 400)
    assert 0.03 < np.mean(rates) < 0.05 + 2 * np.std(rates) / 5


def test_the_base_survives_saving_and_renaming_and_grows_only_by_what_no_search_picked():
    gallery = Gallery(ROWS[:5], range(5), fpir=0.1)
    gallery.add(ROWS[5:30], range(5, 30))  # the FPIR was out of reach
    gallery.add(ROWS[30:33], range(30, 33))
    gallery.merge([32], into="renamed")
    gallery = Gallery.from_pretrained(gallery.save_pretrained("saved"))
    gallery.add(ROWS[100:120], range(20))  # more samples are no new identities
    with pytest.raises(ValueError, match="base of 30"):
        gallery.add(ROWS[33:34], [33])
    gallery.add(ROWS[40:50], range(40, 50), unsearched=True)
    gallery.add(ROWS[33:34], [33])
    gallery.remove(range(10))
    with pytest.raises(ValueError, match="base of 30"):
        gallery.add(ROWS[34:35], [34])
    safe = Gallery(ROWS[:5], range(5), fpir=0.1, calibration=(ROWS[300:], range(300, 400)))
    safe.add(ROWS[5:300], range(5, 300))
    assert len(safe) == 300


@pytest.mark.parametrize("score", ["cosine", "whitened", "csls", "snorm"])
def test_another_encoders_embeddings_are_refused_by_what_is_stored(score):
    own, other = encoded(0, 700), encoded(1, 200, bias=2.0)
    options = {"score": score, "cohort": None if score == "cosine" else own[600:]}
    verifier = Verifier.from_pretrained(Verifier(own[:300], far=0.01, **options).save_pretrained("verifier"))
    gallery = Gallery.from_pretrained(Gallery(own[:300], range(300), fpir=0.05, **options).save_pretrained("gallery"))

    def calls(rows):
        for method in (verifier.verify, verifier.explain, verifier.rank, verifier.p_value):
            yield lambda method=method: method(rows[:100], rows[100:])
        yield lambda: verifier.verify(rows[:1], rows[1:2])
        yield lambda: verifier.verify(own[500:600], rows[:100])
        yield lambda: verifier.audit(rows, range(1000, 1200))
        yield lambda: gallery.search(rows)
        yield lambda: gallery.add(rows, range(1000, 1200), unsearched=True)

    for call in calls(other):
        with pytest.raises(ValueError, match=FOREIGN):
            call()
    for call in calls(own[300:500]):
        call()
    assert len(gallery) == 500


def test_where_all_directions_are_alike_a_crowd_is_still_refused():
    verifier = Verifier(ROWS[:200], far=0.01)
    with pytest.raises(ValueError, match=FOREIGN):
        verifier.verify(ROWS[200:300] + 2, ROWS[300:] + 2)
    # Many samples of one identity against its reference are no crowd.
    assert verifier.verify(ROWS[200] + 0.3 * ROWS[300:], ROWS[[200] * 100]).all()


def test_a_rare_kind_of_input_is_not_taken_for_another_encoders():
    common, rare = np.pad(encoded(0, 5000)[:, :24], ((0, 0), (0, 40))), np.pad(ROWS[:40, :3], ((0, 0), (61, 0)))
    gallery = Gallery(np.r_[common, rare[:20]], range(5020), fpir=0.05)
    assert gallery.search(rare[:20]).identities == [str(each) for each in range(5000, 5020)]


@pytest.mark.parametrize("name", ["omniglot_resnet18", "abt_buy_minilm", "librispeech_ge2e"])
def test_real_embeddings_pass_and_the_same_with_their_values_shuffled_do_not(name):
    with np.load(shared_file(f"{name}.npz")) as data:
        rows = data["embeddings"][np.unique(data["identities"], return_index=True)[1]]
    random = np.random.default_rng(0)
    rows = random.permutation(rows)[:250]
    verifier = Verifier(rows[:150], far=0.01)
    assert all(verifier.verify(row, row) for row in rows[150:, None])
    shuffled = rows[150:, random.permutation(rows.shape[1])]
    with pytest.raises(ValueError, match=FOREIGN):
        verifier.verify(shuffled[:50], shuffled[50:])


def test_loaded_embeddings_are_known_by_their_record_and_bring_their_doubts():
    own, odd = encoded(0, 340), encoded(1, 40, bias=2.0)
    verifier, gallery = Verifier(own[:300], far=0.01, encoder=OURS), Gallery(own[:300], range(300), encoder=OURS)
    ours, theirs = loaded(odd, OURS), loaded(own[300:], THEIRS)
    for method in (verifier.verify, verifier.explain, verifier.rank, verifier.p_value):
        method(ours, ours)
        for sides in ((ours, theirs), (theirs["embeddings"], own[300:])):
            with pytest.raises(ValueError, match="cannot be used with theirs"):
                method(*sides)
    for method in (gallery.search, gallery.add, verifier.audit):
        with pytest.raises(ValueError, match="cannot be used with theirs"):
            method(theirs)
    with pytest.warns(InputWarning):
        found = verifier.explain(loaded(own[300:303], OURS, [["blank"], ["cut"], []]), own[300:303])
    assert found.accepted.tolist() == [False, False, True]
    assert found.reasons[0] == "the probe is blank or silent"


def test_a_save_undoes_no_change_that_it_has_not_seen():
    Gallery(ROWS[:40], range(40), fpir=0.1).save_pretrained("saved")
    mine = Gallery.from_pretrained("saved")
    mine.add(ROWS[40:41], ["mine"])
    twin = copy.copy(mine)
    mine.save_pretrained(shutil.copytree("saved", "copy"))
    mine.save_pretrained("saved")
    with Gallery.editing("saved") as theirs:
        theirs.remove(["mine", "7"])
    for stale in (mine, twin):
        with pytest.raises(ValueError, match="was changed since"):
            stale.save_pretrained("saved")
    other = Gallery(ROWS[50:80], range(30), fpir=0.1)
    with pytest.raises(ValueError, match=r"holds another gallery.*replace=True"):
        other.save_pretrained("saved")
    assert len(Gallery.from_pretrained("saved")) == 39
    assert len(Gallery.from_pretrained(other.save_pretrained("saved", replace=True))) == 30


@pytest.mark.filterwarnings("error::cove_lightning.GuaranteeWarning")
def test_an_unsteady_threshold_keeps_the_guarantee_and_so_is_a_minor_warning():
    with pytest.warns(UserWarning, match="depends on") as caught:
        assert Verifier(noisy()[0][::3].to(torch.float64), far=0.1).cosine_threshold() < 1
    assert [issubclass(each.category, GuaranteeWarning) for each in caught] == [False]


def test_a_gallery_that_grew_by_searches_and_then_loses_its_base_refuses_to_search():
    samples = hub_model(num_identities=110, samples_per_identity=1)[0]
    gallery = Gallery(samples[:100], range(100), fpir=0.1)
    gallery.add(samples[100:], range(100, 110))
    gallery.remove(range(40, 100))
    assert gallery.search(samples[:1]).identities == ["0"]
    gallery.remove(39)
    for call in (gallery.cosine_threshold, lambda: gallery.search(samples[:1])):
        with pytest.raises(ValueError, match="may have picked 10 of them, against 39"):
            call()

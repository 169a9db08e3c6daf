import threading
import warnings
from pathlib import Path

import brute_force
import brute_force_layouts
import brute_force_search as brute
import numpy as np
import pytest
import torch
from support import HOSTILE, noisy, on_a_line, tied

from cove_lightning import Gallery, hub_model
from cove_lightning.core import hashing
from cove_lightning.core.rules import best_score
from cove_lightning.core.scoring import blocks, nearest
from cove_lightning.deploy.gallery import roster


def quietly(work, *given, **options):
    """Small and tied galleries are rightly warned of, which other tests assert."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "FPIR .* is unreachable|Near-identical samples")
        return work(*given, **options)


def answers(gallery, probes):
    found = quietly(gallery.search, probes, top_k=3)
    facts = gallery.calibrated_on, gallery.level, gallery.identities, gallery.threshold_pairs()
    return found.identities, found.scores.tolist(), found.p_values.tolist(), found.candidates, facts


def test_the_worked_example():
    enrolled, probes = (on_a_line(0, 1, 5, 12), list("abcd")), on_a_line(12.5, 7, 16.2)
    own, by_strangers = (
        Gallery(*enrolled, fpir=0.4),
        Gallery(*enrolled, fpir=0.5, calibration=(on_a_line(3.1, 8, 20), range(3))),
    )
    found = own.search(probes, top_k=2)
    assert (found.p_values.tolist(), found.identities) == ([2 / 5, 4 / 5, 1], ["d", None, None])
    assert [[each.identity for each in some] for some in found.candidates] == [["d", "c"], ["c", "d"], ["d", "c"]]
    assert by_strangers.search(on_a_line(12.5, 7.5, 16)).p_values.tolist() == [1 / 4, 2 / 4, 3 / 4]
    assert (own.calibrated_on, by_strangers.calibrated_on, own.level) == ("gallery", "strangers", 0.4)
    assert sorted(own.threshold_pairs()[0][:2]) == ["a", "b"]


@pytest.mark.parametrize("score", ["cosine", "csls", "snorm", "whitened"])
@pytest.mark.parametrize("calibration", [None, "one each", "given", "confident", "two-sided cohort"])
@pytest.mark.slow
def test_after_any_changes_it_equals_a_new_gallery_and_the_brute_force(score, calibration, monkeypatch):
    for module, name, value in ((blocks, "BLOCK", 16), (roster, "PART_SAMPLES", 20), (roster, "SMALL_PART", 8)):
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(best_score.SearchRule, "most_counted", 18)
    random, (embeddings, identities) = np.random.default_rng(len(score)), tied(len(str(calibration)), 60, width=7)
    identities, first = identities.astype(str), np.unique(identities, return_index=True)[1]
    options, probes = (
        {"fpir": 0.25, "score": score, "confidence": 0.6 if calibration == "confident" else None},
        np.arange(0, len(embeddings), 3),
    )
    given = [] if calibration in (None, "one each") else first[8:32].tolist()
    spare = first.tolist() if calibration == "one each" else sorted(set(range(len(embeddings))) - set(given))
    cohort, cohort_sides, sides = tied(99, width=7)[0] + 0.25, None, None
    if score != "cosine":
        options["cohort"] = cohort
        if calibration == "two-sided cohort":
            cohort_sides = np.arange(len(cohort)) % 2 > 0
            options["cohort"] = {"embeddings": cohort, "sides": np.where(cohort_sides, "reference", "probe")}
            sides = np.arange(2 * len(embeddings)) >= len(embeddings)
    # Every row stands twice, as a probe and then as a reference.
    scores = brute_force_layouts.score_matrix(np.r_[embeddings, embeddings], sides, score, cohort, cohort_sides)
    scores = scores[: len(embeddings), len(embeddings) :]
    own_units = brute_force.whitened(embeddings, cohort) if score == "whitened" else brute_force.quantise(embeddings)

    def afresh():
        own = (embeddings[given], identities[given]) if calibration not in (None, "one each") else None
        rows = random.permutation(enrolled)
        return quietly(Gallery, embeddings[rows], identities[rows], calibration=own, **options)

    enrolled, seen = spare[:12], set()
    gallery = afresh()
    for step in range(14):
        if step % 4 == 2:
            gone = random.choice(sorted(set(identities[enrolled])), 3, replace=False)
            quietly(gallery.remove, gone)
            enrolled, given = ([row for row in rows if identities[row] not in gone] for rows in (enrolled, given))
        elif step % 4 == 3:
            gallery = Gallery.from_pretrained(gallery.save_pretrained("saved"))
        else:
            new = random.choice(sorted(set(spare) - set(enrolled)), random.integers(1, 9), replace=False).tolist()
            quietly(gallery.add, embeddings[new], identities[new], unsearched=True)
            enrolled = enrolled + new
        found = answers(gallery, embeddings[probes])
        assert found == answers(afresh(), embeddings[probes])

        key = dict(zip(identities, hashing.identity_keys(identities, 0).tolist(), strict=True))
        names = set(identities[enrolled])
        strangers = [row for row in given if identities[row] not in names]
        basis, rows = "enrolled", sorted(set(given) - set(strangers), key=lambda row: key[identities[row]])[:18]
        if calibration in (None, "one each"):
            basis = "gallery" if len(names) == len(enrolled) else "enrolled"
            # Which of its samples an identity calibrates with is the gallery's choice.
            units = gallery._contents.calibrated.samples.units.vectors.numpy()
            rows = [
                next(row for row in enrolled if identities[row] == name and (own_units[row] == unit).all())
                for name, unit in zip(sorted(names, key=key.get)[:18], units, strict=True)
            ]
        elif options["confidence"] or brute.search_budget(0.25, len(strangers)):
            basis, rows = "strangers", strangers
        assert (gallery.calibrated_on, gallery.num_calibration) == (basis, len(rows))
        seen.add(basis)
        t, most = (
            brute.calibration_scores(scores, rows, enrolled, identities),
            brute.search_budget(0.25, len(rows), options["confidence"]),
        )
        for probe, match, _, p_value, candidates in zip(probes, *found[:4], strict=True):
            best = brute.by_identity(scores, probe, enrolled, identities)
            ranked = sorted(best, key=lambda name, best=best: (-best[name], key[name]))
            rank = brute.rank(basis, t, best[ranked[0]])
            assert [each.identity for each in candidates] == ranked[:3]
            assert (p_value, match) == (min(1, rank / (len(rows) + 1)), ranked[0] if rank <= most else None)
    assert seen & {"enrolled" if calibration is None else "gallery" if calibration == "one each" else "strangers"}


def test_strangers_who_are_enrolled_give_way_to_probes_of_the_enrolled():
    embeddings, identities = noisy()
    gallery = Gallery(embeddings[:60:3], range(20), fpir=0.1, calibration=(embeddings[1::3], range(40)))
    assert (gallery.calibrated_on, gallery.num_calibration) == ("strangers", 20)
    gallery.add(embeddings[60:96:3], identities[60:96:3], unsearched=True)
    assert (gallery.calibrated_on, gallery.num_calibration, len(gallery)) == ("enrolled", 32, 32)
    assert "calibration samples of the enrolled" in gallery.assumption
    assert answers(gallery, embeddings) == answers(
        Gallery(embeddings[:96:3], range(32), fpir=0.1, calibration=(embeddings[1::3], range(40))), embeddings
    )


def test_adding_an_identity_takes_one_pass_over_the_calibration_samples(monkeypatch):
    embeddings = noisy(700, each=1)[0]
    gallery, scored, blocks_of = (
        Gallery(embeddings[:500], range(500), calibration=(embeddings[500:699], range(500, 699))),
        [],
        blocks.blocks_of,
    )
    monkeypatch.setattr(
        nearest, "blocks_of", lambda *given: scored.append(len(given[0]) * len(given[1])) or blocks_of(*given)
    )
    gallery.add(embeddings[699:], ["new"])
    assert scored == [199]
    Gallery.from_pretrained(gallery.save_pretrained("saved"))
    assert scored == [199]


@pytest.mark.parametrize("basis", ["strangers", "gallery", "enrolled"])
@pytest.mark.parametrize("hub_share", [0, 0.05])
@pytest.mark.slow
def test_the_fpir_holds_at_each_size_of_a_growing_gallery(basis, hub_share):
    rates = []
    for seed in range(120):
        samples = hub_model(num_identities=220, samples_per_identity=2, hub_share=hub_share, seed=seed)[0].reshape(
            -1, 2, 64
        )
        references, probes = samples[:, 0], samples[:, 1] + (basis != "gallery") * np.eye(64)[0]
        each = 2 if basis == "enrolled" else 1
        calibration = (probes[80:120], range(80, 120)) if basis == "strangers" else None
        enrolled = np.stack([references, references[:, ::-1]], axis=1)[:, :each] if basis != "enrolled" else samples
        strangers = samples[120:, 1] if basis == "enrolled" else probes[120:]
        gallery = Gallery(enrolled[:40].reshape(-1, 64), np.arange(40).repeat(each), fpir=0.1, calibration=calibration)
        before = gallery.search(strangers).identities
        gallery.add(enrolled[40:80].reshape(-1, 64), np.arange(40, 80).repeat(each), unsearched=True)
        assert gallery.calibrated_on == basis
        rates.append([1 - found.count(None) / 100 for found in (before, gallery.search(strangers).identities)])
    assert (np.mean(rates, axis=0) < 0.1 + 2.5 * np.std(rates, axis=0) / np.sqrt(120)).all()
    assert (np.mean(rates, axis=0) > 0.04).all()


def test_a_cosine_threshold_matches_what_the_gallery_matches():
    embeddings = torch.nn.functional.normalize(noisy(300, each=2, width=32)[0])
    gallery, cosines = (
        Gallery(embeddings[:400:2], range(200), fpir=0.06),
        (embeddings[1::2] @ embeddings[:400:2].T).amax(dim=1),
    )
    matched, above = (
        torch.tensor([each is not None for each in gallery.search(embeddings[1::2]).identities]),
        cosines > gallery.cosine_threshold(),
    )
    assert not (above & ~matched).any()
    assert 50 < matched.sum() <= above.sum() + 3


def test_an_unreachable_fpir_matches_nothing_and_says_what_it_needs():
    embeddings = noisy(each=1)[0]
    gallery = Gallery(embeddings, range(40))
    with pytest.warns(UserWarning, match="needs 199 enrolled identities, and this gallery has 40. 99 strangers"):
        found = gallery.search(embeddings[:2])
    assert (found.identities, found.candidates[1][0], gallery.level) == (
        [None, None],
        ("1", pytest.approx(1, abs=1e-3)),
        0,
    )
    with pytest.raises(ValueError, match="needs 299 identities that are not enrolled"):
        Gallery(
            embeddings[:9], range(9), calibration=(embeddings[9:], range(9, 40)), confidence=0.95
        ).cosine_threshold()


def test_one_product_under_two_names_is_shown():
    embeddings = noisy(each=1)[0]
    with pytest.warns(UserWarning, match="will match almost nothing"):
        gallery = Gallery(torch.cat([embeddings, embeddings[:1]]), [*range(40), "twin"], fpir=0.05)
    assert sorted(gallery.threshold_pairs()[0][:2]) == ["0", "twin"]
    gallery.remove("twin")
    assert gallery.search(embeddings[:1]).identities == ["0"]


def test_bad_input_changes_nothing():
    embeddings = noisy(each=1)[0]
    gallery, spoiled = Gallery(embeddings, range(40), fpir=0.1), embeddings.index_fill(0, torch.tensor(1), torch.nan)
    before = answers(gallery, embeddings)
    for refused, message in (
        (lambda: gallery.add(embeddings[:, :8], range(40, 80)), "width 8"),
        (lambda: gallery.add(spoiled, range(40, 80)), r"row 1 \(identity '41'\) is NaN"),
        (lambda: gallery.add(embeddings[:2], ["a", " "]), "empty"),
        (lambda: gallery.remove([1, "ghost"]), "no identity 'ghost'"),
        (lambda: gallery.search(spoiled), "probes: row 1"),
        (lambda: gallery.search(embeddings, top_k=0), "top_k"),
        (lambda: Gallery(embeddings, range(40), confidence=0.9), "only for strangers"),
        (lambda: Gallery(embeddings[:20], range(20), score="csls", cohort=embeddings[20:]).cosine_threshold(), "csls"),
        (lambda: Gallery(embeddings, range(40), score="whitened", cohort=0.2), "not a fraction"),
        (
            lambda: Gallery(
                embeddings, range(40), score="csls", cohort={"embeddings": -embeddings, "identities": range(40)}
            ),
            "shares 40",
        ),
    ):
        with pytest.raises(ValueError, match=message):
            refused()
    assert answers(gallery, embeddings) == before


def test_a_removed_identity_leaves_no_trace_and_names_stay_text():
    embeddings, names = noisy(20, each=2)[0], [*HOSTILE, "secret", *map(str, range(11))]
    Gallery(embeddings[::2], names, fpir=0.2, calibration=(embeddings[1::2], names)).save_pretrained("saved")
    own = [brute_force.quantise(embeddings[[row]]).astype("<i2").tobytes() for row in (16, 17)]

    def traces():
        return [any(each in path.read_bytes() for path in Path("saved").iterdir()) for each in (b"secret", *own)]

    assert all(traces())
    with Gallery.editing("saved") as gallery:
        gallery.remove("secret")
    assert not any(traces())
    assert Gallery.from_pretrained("saved").search(embeddings[:16:2]).identities == HOSTILE
    Path("saved/gallery.json").write_text(Path("saved/gallery.json").read_text().replace('"fpir": 0.2', '"fpir": 0.5'))
    with pytest.raises(ValueError, match="was edited"):
        Gallery.from_pretrained("saved")


def test_a_gallery_can_be_emptied_and_filled_again():
    embeddings = noisy(each=1)[0]
    gallery = Gallery(embeddings, range(40), fpir=0.1)
    before = answers(gallery, embeddings)
    gallery.remove(gallery.identities)
    gallery = Gallery.from_pretrained(gallery.save_pretrained("saved"))
    assert answers(gallery, embeddings[:1])[::3] == ([None], [[]])
    gallery.add(embeddings, range(40))
    assert answers(gallery, embeddings) == before


def test_changes_at_once_lose_none_and_a_failed_one_is_not_saved():
    embeddings = noisy(each=1)[0]
    Gallery(embeddings[:32], range(32)).save_pretrained("saved")

    def enrol(row):
        with Gallery.editing("saved") as gallery:
            gallery.add(embeddings[[row]], [row])
            gallery.remove(["ghost"] * (row == 39))

    threads = [threading.Thread(target=enrol, args=[row]) for row in range(32, 39)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    with pytest.raises(ValueError, match="ghost"):
        enrol(39)
    assert Gallery.from_pretrained("saved").identities == sorted(map(str, range(39)))


def test_it_comes_back_from_the_hub_and_checks_its_encoder(hub):
    embeddings = noisy(each=1)[0]
    gallery = Gallery(
        embeddings, range(40), fpir=0.1, encoder={"name": "/home/me/model", "local": True, "weights": "a"}
    )
    pushed = gallery.push_to_hub("me/catalogue")
    assert b"enrolled samples" in pushed.files["README.md"]
    assert not any(b"/home/me" in content for content in pushed.files.values())
    loaded = Gallery.from_pretrained("me/catalogue")
    assert answers(loaded, embeddings) == answers(gallery, embeddings)
    with pytest.raises(ValueError, match=r"This gallery was calibrated .* weights b, not a"):
        loaded.check_encoder({"weights": "b"})

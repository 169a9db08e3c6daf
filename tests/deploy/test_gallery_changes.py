"""Whatever holds when a gallery is built holds after any changes, from any thread."""

import asyncio
import copy
import pickle
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
from support import noisy, tied

from cove_lightning import Gallery, Verifier, evaluate
from cove_lightning.core import options
from cove_lightning.core.scoring import blocks, nearest
from cove_lightning.deploy.gallery import roster

ROWS = np.random.default_rng(0).normal(size=(400, 12))
PROBES = ROWS[:120:2] + 0.2 * ROWS[200:260]
COHORT = ROWS[380:], [f"cohort {each}" for each in range(19)] + ["77"]
# A new gallery refuses each of these beside the names that the machine keeps.
FORBIDDEN = ["cohort 3", "77", "77.0", "7.0", "9,00", ""]


def answers(gallery):
    found = gallery.search(PROBES, top_k=3)
    facts = gallery.calibrated_on, gallery.level, gallery.identities, gallery.threshold_pairs()
    return found.identities, found.p_values.tolist(), found.candidates, found.tied, facts


class Machine:
    """A gallery, and beside it the rows that it should hold by name."""

    def __init__(self, seed, calibrates):
        self.random = np.random.default_rng(seed)
        self.options = {"fpir": 0.25, "seed": seed, "score": ("csls", "whitened")[seed % 2], "cohort": COHORT}
        self.enrolled = {str(row): [row] for row in range(16)}
        self.probes = {str(row): [300 + row] for row in range(8, 30)} if calibrates else None
        self.unused = list(range(16, 300))
        self.gallery = self.afresh()

    def afresh(self, **more):
        def pool(rows_by_name):
            pairs = [(row, name) for name, rows in rows_by_name.items() for row in rows]
            rows, names = zip(*(pairs[each] for each in self.random.permutation(len(pairs))), strict=True)
            return ROWS[list(rows)], names

        return Gallery(*pool(self.enrolled | more), calibration=self.probes and pool(self.probes), **self.options)

    def some(self, count):
        free = sorted({*self.enrolled, *(self.probes or ())} - {"7", "9"})
        return self.random.choice(free, count, replace=False).tolist()

    def add(self):
        rows = [self.unused.pop() for _ in range(3)]
        names = [*self.some(1), f"new {rows[1]}", f"new {rows[self.random.integers(1, 3)]}"]
        self.gallery.add(ROWS[rows], names, unsearched=True)
        for row, name in zip(rows, names, strict=True):
            self.enrolled.setdefault(name, []).append(row)

    def remove(self):
        (name,) = self.some(1)
        self.gallery.remove(name)
        for rows_by_name in (self.enrolled, self.probes or {}):
            rows_by_name.pop(name, None)

    def merge(self):
        first, second, third = self.some(3)
        into = [first, third, f"merged {self.unused.pop()}"][self.random.integers(3)]
        self.gallery.merge([first, second], into=into)
        for rows_by_name in (self.enrolled, self.probes or {}):
            if rows := [row for name in {first, second, into} for row in rows_by_name.pop(name, [])]:
                rows_by_name[into] = rows
        if self.probes and len(self.probes.get(into, ())) > 1:  # a gallery keeps only the probe that calibrates
            kept = self.gallery._contents.given
            (unit,) = kept.samples_of(kept.keys[kept.names == into]).vectors.numpy()
            self.probes[into] = [max(self.probes[into], key=lambda row: ROWS[row] @ unit / np.linalg.norm(ROWS[row]))]

    def refuse(self):
        name = FORBIDDEN[self.random.integers(len(FORBIDDEN))]
        with pytest.raises(ValueError, match=r"shares|split in two|empty") as when_new:
            self.afresh(**{name: [299]})
        for change in (
            lambda: self.gallery.add(ROWS[[298, 299]], ["fine", name]),
            lambda: self.gallery.merge(self.some(2), into=name),
        ):
            with pytest.raises(ValueError, match=r"shares|split in two|empty") as later:
                change()
            assert str(later.value) == str(when_new.value)

    def reload(self):
        self.gallery = Gallery.from_pretrained(self.gallery.save_pretrained("saved"))

    def pickle(self):
        self.gallery = pickle.loads(pickle.dumps(self.gallery))

    def run(self, steps):
        """Yields after each step."""
        for step in self.random.choice(["add", "add", "remove", "merge", "refuse", "reload", "pickle"], steps):
            getattr(self, step)()
            yield


@pytest.fixture
def small_parts(monkeypatch):
    for module, name, value in ((blocks, "BLOCK", 32), (roster, "PART_SAMPLES", 20), (roster, "SMALL_PART", 8)):
        monkeypatch.setattr(module, name, value)


@pytest.fixture
def hasty_threads():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


@pytest.mark.parametrize("calibrates", [False, True])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_after_any_sequence_of_changes_a_gallery_answers_and_refuses_as_a_new_one(seed, calibrates, small_parts):
    machine = Machine(seed, calibrates)
    for _ in machine.run(25):
        assert answers(machine.gallery) == answers(machine.afresh())


def test_every_change_that_returned_holds_beside_other_threads(hasty_threads):
    gallery = Gallery(ROWS[:120], range(120), fpir=0.1, seed=4)

    def work(thread):
        """Changes only its own names, and returns the rows that it leaves under them."""
        random, own = np.random.default_rng(thread), {str(row): [row] for row in range(thread, 120, 4)}
        for row in range(120 + thread, 180, 4):
            first, second = random.choice(sorted(own), 2, replace=False).tolist()
            step = random.choice(["add", "remove", "merge"])
            if step == "add":
                gallery.add(ROWS[[row]], [row], unsearched=True)
                own[str(row)] = [row]
            elif step == "remove":
                gallery.remove(first)
                (gone, *_) = own.pop(first)
                assert first not in [each.identity for each in gallery.search(ROWS[[gone]], top_k=3).candidates[0]]
            else:
                gallery.merge([first, second])
                own[first] += own.pop(second)
            assert gallery.threshold_pairs()
            saved = Gallery.from_pretrained(gallery.save_pretrained("saved"))
            assert {name for name in saved.identities if int(name) % 4 == thread} == set(own)
        return own

    with ThreadPoolExecutor(4) as pool:
        left = [(row, name) for own in pool.map(work, range(4)) for name, rows in own.items() for row in rows]
    rows, names = zip(*left, strict=True)
    expected = answers(Gallery(ROWS[list(rows)], names, fpir=0.1, seed=4))
    assert answers(gallery) == answers(Gallery.from_pretrained("saved")) == expected


def test_a_copy_changes_by_itself():
    gallery = Gallery(ROWS[:40], range(40), fpir=0.1)
    for twin in (copy.copy(gallery), copy.deepcopy(gallery)):
        twin.remove(3)
        assert (len(twin), len(gallery)) == (39, 40)


def test_a_second_edit_in_one_thread_is_refused_and_the_first_holds():
    Gallery(ROWS[:40], range(40), fpir=0.1).save_pretrained("saved")

    async def remove(name):
        with Gallery.editing("saved") as gallery:
            await asyncio.sleep(0)
            gallery.remove(name)

    async def overwrite():
        Gallery.from_pretrained("saved").save_pretrained("./saved")

    async def all_at_once():
        return await asyncio.gather(remove("1"), remove("2"), overwrite(), return_exceptions=True)

    first, *others = asyncio.run(all_at_once())
    assert first is None
    assert all(isinstance(each, RuntimeError) and "editing the gallery" in str(each) for each in others)
    with Gallery.editing("saved") as gallery:
        gallery.remove("3")
        gallery.save_pretrained("saved")
        with pytest.raises(RuntimeError, match="outer block"), Gallery.editing("saved"):
            pass
    assert {"1", "2", "3"} - set(Gallery.from_pretrained("saved").identities) == {"1", "3"}


def test_a_save_waits_for_another_threads_edit_and_holds_what_was_changed_meanwhile():
    gallery = Gallery(ROWS[:40], range(40), fpir=0.1)
    saving = threading.Thread(target=gallery.save_pretrained, args=[gallery.save_pretrained("saved")])
    with Gallery.editing("saved"):
        saving.start()
        saving.join(0.2)
        gallery.remove("5")
    saving.join()
    assert "5" not in Gallery.from_pretrained("saved").identities


def test_only_the_probes_of_a_calibration_mapping_calibrate():
    given = {"embeddings": ROWS[100:200], "identities": list(range(100, 150)) * 2}
    by_sides = Gallery(ROWS[:40], range(40), fpir=0.1, calibration=given | {"sides": ["Query"] * 50 + ["gallery"] * 50})
    assert answers(by_sides) == answers(
        Gallery(ROWS[:40], range(40), fpir=0.1, calibration=(ROWS[100:150], range(100, 150)))
    )
    for sides, message in (("reference", "only references"), (["left", "probe"] * 50, "has 'left'")):
        with pytest.raises(ValueError, match=message):
            Gallery(ROWS[:40], range(40), calibration=given | {"sides": sides})
    sides = np.where(np.array(given["identities"]) < 140, "probe", "reference")
    with pytest.raises(ValueError, match="only for strangers"):
        Gallery(ROWS[:40], range(100, 140), confidence=0.9, calibration=given | {"sides": sides})
    with pytest.warns(UserWarning, match="groups of `calibration` have no effect"):
        Gallery(ROWS[:40], range(40), calibration=given | {"groups": [1] * 100})


def test_a_new_name_is_doubted_beside_an_old_one_and_old_doubts_are_not_repeated():
    with pytest.warns(UserWarning, match="mark for no label"):
        gallery = Gallery(ROWS[:5], ["Ann", "-1", "7", "7.1", "7.2"], calibration=(ROWS[5:6], ["Bob"]))
    for name, message in (("ann", "'Ann' and 'ann'"), ("BOB", "'BOB' and 'Bob'"), ("7.0", "split in two")):
        with pytest.warns(UserWarning, match=message):
            gallery.add(ROWS[9:10], [name])
    with warnings.catch_warnings(action="error"):
        gallery.merge(["Ann", "ann"])
        gallery.add(ROWS[10:11], ["Cy"])
    with pytest.raises(ValueError, match=r"is 7\.0 and another is 7"):
        Gallery(ROWS[:1], [7], calibration=(ROWS[1:2], ["7.0"]))


def test_enrolling_the_last_stranger_of_a_confident_gallery_is_warned_of():
    gallery = Gallery(ROWS[:9], range(9), fpir=0.3, confidence=0.6, calibration=(ROWS[9:19], range(9, 19)))
    with pytest.warns(UserWarning, match="unreachable .* All its strangers"):
        gallery.add(ROWS[19:29], range(9, 19))


def test_merging_two_names_of_one_product_mends_the_threshold():
    with pytest.warns(UserWarning, match="`merge` or `remove`"):
        gallery = Gallery(ROWS[[*range(40), 0]], [*range(40), "twin"], fpir=0.05)
    for names, message in ((["0"], "two identities"), (["0", "ghost"], "no identity 'ghost'.*Nothing was merged")):
        with pytest.raises(ValueError, match=message):
            gallery.merge(names)
    gallery.merge(gallery.threshold_pairs()[0][:2], into="kettle")
    assert (len(gallery), gallery.search(ROWS[:1]).identities) == (40, ["kettle"])


@pytest.mark.parametrize("make", [Gallery, Verifier.from_samples])
def test_a_cohort_is_taken_in_every_form(make):
    embeddings, names = COHORT
    forms = embeddings, embeddings.tolist(), COHORT, list(COHORT), (*COHORT, names), {"embeddings": embeddings}
    made = [make(ROWS[:40], range(40), score="snorm", cohort=form) for form in forms]
    with warnings.catch_warnings(action="ignore"):
        scores = [each.search(PROBES).scores if make is Gallery else each.explain(ROWS, -ROWS).score for each in made]
    assert all(each.tolist() == scores[0].tolist() for each in scores)
    with pytest.raises(ValueError, match="'77'"):
        make(ROWS[:40], range(40, 80), score="snorm", cohort=COHORT)


@pytest.mark.parametrize("top_k", [1, 3])
@pytest.mark.parametrize("seed", range(3))
def test_a_tie_for_the_first_place_is_told(seed, top_k, small_parts):
    (enrolled, names), probes = tied(seed, 60, width=3), tied(seed + 10, width=3)[0]
    with warnings.catch_warnings(action="ignore"):
        gallery = Gallery(enrolled, names, fpir=0.5)
    everyone, found = gallery.search(probes, top_k=60), gallery.search(probes, top_k=top_k)
    assert found.tied == [first.score == second.score for first, second, *_ in everyone.candidates]
    assert found.candidates == [each[:top_k] for each in everyone.candidates]
    assert 0 < sum(found.tied) < len(probes)


@pytest.mark.parametrize("names", [np.arange(3000), np.r_[np.zeros(2000, dtype=int), np.arange(1000)]])
def test_equal_rows_and_a_huge_identity_give_few_scores_to_sort(names, monkeypatch):
    counts, update = [], nearest.Nearest.update
    monkeypatch.setattr(nearest.Nearest, "update", lambda *given: counts.append(len(given[1])) or update(*given))
    with pytest.warns(UserWarning, match="Near-identical"):
        gallery = Gallery(np.ones((3000, 4)), names, fpir=0.1)
    assert gallery.search(np.ones((1024, 4)), top_k=3).tied == [True] * 1024
    assert max(counts) <= 3 * 1024


def test_a_cosine_threshold_is_safe_for_probes_that_tie_it_and_warns_if_it_rests_on_few():
    embeddings = noisy(400, each=1, width=8)[0].double().numpy()
    units = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
    for fpir in np.linspace(0.05, 0.5, 12):
        gallery = Gallery(units[:100], range(100), fpir=fpir, calibration=(units[100:], range(100, 400)))
        # The stranger who sets the threshold ties it, and about half of the time rounding has lowered that score.
        setting = units[[int(gallery.threshold_pairs()[-1].identity)]]
        assert gallery.search(setting).identities == [None]
        assert 0 < gallery.cosine_threshold() - (setting @ units[:100].T).max() < 2e-3
    with pytest.warns(UserWarning, match="only 2 calibration pairs.* 1,099 enrolled identities or a higher"):
        Gallery(units[:300], range(300)).cosine_threshold()


def test_what_cannot_be_a_gallery_is_refused_with_its_cause(monkeypatch):
    with pytest.raises(ValueError, match="at most 10,000,000 samples, and this one would have 10,000,001"):
        Gallery(np.broadcast_to(np.float32(1), (options.MAX_GALLERY + 1, 65_536)), None)
    gallery = Gallery(ROWS[:40], range(40))
    for pattern in ("gallery-*.safetensors", "gallery.json"):
        (path,) = gallery.save_pretrained("saved").glob(pattern)
        path.unlink()
        with pytest.raises(FileNotFoundError, match=f"saved lacks {path.name}"):
            Gallery.from_pretrained("saved")
    monkeypatch.setattr(options, "MAX_GALLERY", 41)
    with pytest.raises(ValueError, match="would have 42"):
        gallery.add(ROWS[40:42], ["a", "b"])


def test_a_write_that_fails_inside_safetensors_is_an_os_error(monkeypatch):
    gallery, save_file = Gallery(ROWS[:40], range(40)), safetensors.torch.save_file
    before = {path: path.read_bytes() for path in gallery.save_pretrained("saved").iterdir()}
    monkeypatch.setattr(safetensors.torch, "save_file", lambda stored, path, _: save_file(stored, path / "absent"))
    gallery.remove(3)
    with pytest.raises(OSError, match="Cannot prepare the gallery"):
        gallery.save_pretrained("saved")
    assert {path: path.read_bytes() for path in Path("saved").iterdir()} == before


def test_evaluate_takes_a_cohort_in_those_forms_too_and_an_absent_label_is_warned_of():
    embeddings, identities = noisy(width=12)
    forms = COHORT[0], (COHORT[0], range(100, 120)), {"embeddings": COHORT[0]}
    tars = {
        evaluate(embeddings, identities, far=0.1, draws=2, score="csls", cohort=each).result(0.1).tar for each in forms
    }
    assert len(tars) == 1
    with pytest.warns(UserWarning, match=r"names \['007'\], which no row has"):
        Verifier.from_samples(embeddings, identities, ignore_identities=["007", 3])

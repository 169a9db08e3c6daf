"""Given an encoder, a verifier and a gallery take raw inputs, and answer as the commands do."""

import csv
import itertools
import re
import warnings
from pathlib import Path

import pytest
import small_models
import torch
from PIL import Image
from support import ROOT, noisy

import cove_lightning
from cove_lightning import (
    COVEWarning,
    Gallery,
    GuaranteeWarning,
    InputWarning,
    Verifier,
    load_embeddings,
    load_encoder,
)

pytestmark = pytest.mark.slow

QUICK = {"cache_dir": "cache", "num_workers": 0}
FLAGS = "--cache-dir", "cache", "--num-workers", 0
TEXTS = [" ".join(each) for each in itertools.product("abcd", "efgh", "ijk")]
LONG = "a b " * 40
PAIRS = {
    ("lost card", "lost card"): "",
    ("Lost  CARD", "lost card"): "",
    ("lost card", "zz"): "",
    (LONG + "x", LONG + "y"): "the inputs differ, but the encoder gives them one embedding",
    ("card 水", "card 火"): "the inputs differ, but the encoder gives them one embedding",
    ("水", "水"): "the probe has no token that the encoder knows",
    ("", "card"): "the probe is blank or silent",
    ("card", "NULL"): "the reference is blank but for a mark of a missing value",
}


def write(name, header, rows):
    with Path(name).open("w", newline="") as stream:
        csv.writer(stream).writerows([header, *rows])


def read(name):
    return list(csv.DictReader(Path(name).read_text("utf-8-sig").splitlines()))


def service_code(page, name):
    """The function of that name, and what it needs, from the manual's own page."""
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.MULTILINE | re.DOTALL)
    names = {}
    exec(next(block for block in blocks if f"def {name}(" in block), names)
    return names[name]


@pytest.fixture
def encoder():
    small_models.save_bert("model")
    write("known.csv", ["text", "identity"], [(text, f"item {row}") for row, text in enumerate(TEXTS)])
    return load_encoder("model")


def test_the_manuals_service_rejects_what_cove_verify_rejects(cove, encoder):
    cove("calibrate", "--data", "known.csv", "--encoder", "model", "--far", 0.01, "--output", "verifier", *FLAGS)
    write("pairs.csv", ["probe", "reference"], PAIRS)
    cove("verify", "--verifier", "verifier", "--pairs", "pairs.csv", "--output", "out.csv", code=1, warns="cut")
    by_command = [(row["decision"] == "accept", row["reason"]) for row in read("out.csv")]
    assert by_command == [(row < 2, reason) for row, reason in enumerate(PAIRS.values())]
    with warnings.catch_warnings(action="ignore", category=InputWarning):
        decide = service_code("verifying.md", "decide")
        assert [decide(*pair) for pair in PAIRS] == by_command


def test_the_manuals_service_turns_away_what_cove_search_does(cove, encoder):
    write("all.csv", ["text", "identity"], [*((text, text) for text in TEXTS), ("水", "water"), ("null", "nothing")])
    enroll = "enroll", "--data", "all.csv", "--encoder", "model", "--fpir", 0.1, "--output", "gallery"
    cove(*enroll, *FLAGS, warns="unknown")
    probes = [TEXTS[3], "火", "NULL", " ", LONG]
    write("probes.csv", ["id", "text"], enumerate(probes))
    cove("search", "--gallery", "gallery", "--data", "probes.csv", "--output", "out.csv", *FLAGS, warns="unknown")
    by_command = [(row["match"] or None, row["reason"]) for row in read("out.csv")]
    assert by_command[:4] == [
        (TEXTS[3], ""),
        (None, "not searched: the tokenizer does not know its script"),
        (None, "not searched: it is blank but for a mark of a missing value"),
        (None, "not searched: it is empty or cannot be read"),
    ]
    with warnings.catch_warnings(action="ignore", category=InputWarning):
        identify = service_code("searching.md", "identify")
        assert list(map(identify, probes)) == by_command


def test_each_side_gets_its_prompt_and_a_template_its_samples(encoder):
    sided = load_encoder("model", probe_prompt="q ", reference_prompt="p ")
    probes, references = sided.embed(TEXTS, side="probe"), sided.embed(TEXTS, side="reference")
    verifier = Verifier(probes[:20], references[20:40], encoder=sided)
    raw = verifier.explain(TEXTS[40:44], TEXTS[44:], encoder=sided)
    torch.testing.assert_close(raw.score, verifier.explain(probes[40:44], references[44:]).score, atol=1e-3, rtol=0)

    plain = encoder.embed(TEXTS)
    pooled = Verifier.from_samples(plain, [row // 3 for row in range(48)], template_size=2, encoder=encoder)
    raw = pooled.explain(TEXTS[:1], [TEXTS[5:7]], encoder=encoder)
    torch.testing.assert_close(
        raw.score, pooled.explain(plain[:1], pooled.template(plain[5:7])).score, atol=1e-3, rtol=0
    )
    with pytest.raises(ValueError, match="exactly 2 samples"):
        pooled.explain(TEXTS[:1], TEXTS[5:6], encoder=encoder)


def test_another_encoder_is_refused_by_every_method(encoder):
    known, other = load_embeddings("known.csv", encoder=encoder, **QUICK), load_encoder("model", pooling="max")
    verifier, gallery = Verifier.from_samples(known, far=0.1), Gallery(known, fpir=0.1)
    for call in (
        lambda: verifier.verify(["a"], ["b"], encoder=other),
        lambda: verifier.audit(load_embeddings("known.csv", encoder=other, **QUICK)),
        lambda: gallery.search(["a"], encoder=other),
        lambda: gallery.add(["a"], ["new"], encoder=other),
        lambda: gallery.search(load_embeddings("known.csv", encoder=other, **QUICK)),
    ):
        with pytest.raises(ValueError, match="pooling max, not mean"):
            call()
    gallery.add(["z z z"], ["new"], encoder=encoder)
    assert (len(gallery), gallery.search(["z z z"], encoder=encoder).identities) == (49, ["new"])


def test_photos_that_are_blank_or_unreadable_get_their_reasons(photos):
    encoder = load_encoder("model", image_size=32)
    gallery = Gallery(load_embeddings("photos", encoder=encoder, **QUICK), fpir=0.2)
    with pytest.warns(InputWarning, match="blank"):
        found = gallery.search(["gone.png", Image.new("RGB", (32, 32)), "photos/item7/0.png"], encoder=encoder)
    assert found.identities == [None, None, "item7"]
    assert found.reasons == ["not searched: it is empty or cannot be read", "not searched: it is blank or silent", ""]


def test_python_calibrates_and_saves_what_the_commands_do(cove, encoder):
    shares = "--hold-back", 0.25, "--cohort", 0.25, "--score", "csls"
    cove("calibrate", "--data", "known.csv", "--encoder", "model", *shares, "--output", "theirs", *FLAGS)
    cove("embed", "--data", "known.csv", "--encoder", "model", "--output", "theirs.npz", *FLAGS)
    known = load_embeddings("known.csv", encoder=encoder, **QUICK)
    verifier = Verifier.from_samples(known, hold_back=0.25, cohort=0.25, score="csls")
    verifier.save_pretrained("ours", with_roles=True)
    assert {role: len(names) for role, names in verifier.roles.items()} == {
        "held back": 12,
        "cohort": 12,
        "calibration": 24,
    }
    for name in ("verifier.json", "identities.csv"):
        assert Path("ours", name).read_bytes() == Path("theirs", name).read_bytes()
    ours, theirs = load_embeddings(known.save("ours.npz")), load_embeddings("theirs.npz")
    assert (ours.pop("embeddings") == theirs.pop("embeddings")).all()
    assert (ours, ours.encoder) == (theirs, theirs.encoder)


def test_python_calibrates_a_gallery_on_a_match_table_as_the_command_does(cove, encoder):
    write("ours.csv", ["id", "text"], ((f"o{row}", text) for row, text in enumerate(TEXTS)))
    write("theirs.csv", ["id", "text"], ((f"t{row}", f"{text} z") for row, text in enumerate(TEXTS)))
    write("matches.csv", ["a", "b"], ((f"o{row}", f"t{row}") for row in range(30)))
    tables = "--data", "ours.csv", "--calibration", "theirs.csv", "--matches", "matches.csv"
    cove("enroll", *tables, "--encoder", "model", "--fpir", 0.2, *FLAGS)
    ours, theirs = (
        load_embeddings(f"{name}.csv", encoder=encoder, labelled=False, **QUICK) for name in ("ours", "theirs")
    )
    gallery = Gallery(ours, calibration=theirs.matched_to(ours, "matches.csv"), fpir=0.2)
    assert (gallery.calibrated_on, gallery.num_calibration) == ("enrolled", 30)
    assert gallery.threshold_pairs() == Gallery.from_pretrained("cove-gallery").threshold_pairs()


def test_a_service_can_stop_at_a_void_guarantee_and_let_a_cut_text_pass(encoder):
    verifier = Verifier(encoder.embed(TEXTS), encoder=encoder)
    with warnings.catch_warnings(record=True, action="always") as caught:
        warnings.simplefilter("error", GuaranteeWarning)
        assert verifier.verify([LONG], [LONG], far=0.01, encoder=encoder).tolist() == [True]
        with pytest.raises(GuaranteeWarning, match="unreachable"):
            verifier.verify(["a"], ["a"], far=1e-6, encoder=encoder)
        with pytest.raises(GuaranteeWarning, match="records no encoder"):
            Verifier(encoder.embed(TEXTS)).verify(["a"], ["a"], far=0.01, encoder=encoder)
    assert [(each.category, each.filename) for each in caught] == [(InputWarning, __file__)]
    assert GuaranteeWarning.__mro__[1:3] == InputWarning.__mro__[1:3] == (COVEWarning, UserWarning)


def test_what_is_returned_can_be_imported():
    embeddings, identities = noisy(120)
    verifier = Verifier.from_samples(embeddings[:180], identities[:180], far=0.1)
    found = Gallery(embeddings, identities, fpir=0.1).search(embeddings[:1])
    returned = [verifier.promise, verifier.reach(), verifier.audit(embeddings[180:], identities[180:]), found]
    returned += [found.candidates[0][0], verifier.explain(embeddings[:1], embeddings[1:2]), *cove_lightning.plan()]
    assert all(getattr(cove_lightning, type(each).__name__) is type(each) for each in returned)

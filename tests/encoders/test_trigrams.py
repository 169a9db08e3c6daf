import unicodedata
import zlib
from hashlib import sha256
from pathlib import Path

import pytest
import torch
from support import shared_file

from cove_lightning import Gallery, InputWarning, Report, Verifier, load_embeddings, load_encoder

TEXTS = [
    "Sony PS-LX350H",
    "a",
    "\ufb01ne Straße №5",
    "Привет, мир!",
    "東京タワー 333m",
    "नमस्ते दुनिया",
    "😀 x😀",
    "a\tb\nc",
]
NAMES = [
    f"{colour} {thing}" for colour in ("red", "blue", "green", "black") for thing in ("mug", "pan", "lamp", "desk")
]


def by_definition(text):
    folded = unicodedata.normalize("NFKC", text).casefold()
    row = torch.zeros(2048)
    for word in "".join(each for each in folded if unicodedata.category(each)[0] != "P").split():
        for start in range(len(word)):
            code = zlib.crc32(f" {word} "[start : start + 3].encode())
            row[code % 2048] += -1 if code >= 2**31 else 1
    return row


def test_texts_of_any_script_follow_the_definition_alone_or_together():
    encoder, expected = load_encoder("trigrams"), torch.stack(list(map(by_definition, TEXTS)))
    assert torch.equal(encoder.embed(TEXTS * 200), expected.repeat(200, 1))
    assert torch.equal(torch.cat([encoder(encoder.preprocess([text])) for text in TEXTS]), expected)


def test_the_output_is_a_stored_format():
    assert sha256(load_encoder("trigrams").embed(TEXTS).numpy().tobytes()).hexdigest()[:16] == "0878c82fc083c9e7"


def test_other_punctuation_is_the_same_text_and_nothing_but_punctuation_is_blank():
    encoder = load_encoder("trigrams")
    Verifier(encoder.embed(NAMES), far=0.05, encoder=encoder).save_pretrained("verifier")
    verifier = Verifier.from_pretrained("verifier")
    with pytest.warns(InputWarning, match="blank or silent: 2"):
        found = verifier.explain(["PS-LX350H", "!!!"], ["pslx350h", "«»"], encoder=load_encoder(verifier.encoder))
    assert (found.accepted.tolist(), found.reasons) == ([True, False], ["", "the probe is blank or silent"])


@pytest.mark.parametrize(
    "option", [{"pooling": "mean"}, {"prompt": "query: "}, {"modality": "image"}, {"revision": "x"}]
)
def test_options_are_refused(option):
    with pytest.raises(ValueError, match=r"^trigrams (has no model|embeds text)"):
        load_encoder("trigrams", **option)


def test_the_commands_need_no_cache_and_name_an_empty_row(cove):
    Path("names.csv").write_text("id,text\n" + "".join(f"p{row},{name}\n" for row, name in enumerate([*NAMES, ""])))
    command = "enroll", "--data", "names.csv", "--encoder", "trigrams", "--fpir", 0.2, "--cache-dir", "cache"
    assert "Cannot read p16" in cove(*command, code=2).err
    cove(*command, "--skip-unreadable")
    assert not Path("cache").exists()
    encoder = load_encoder("trigrams")
    assert Gallery.from_pretrained("cove-gallery").search(["Green LAMP!"], encoder=encoder).identities == ["p10"]
    embedded = load_embeddings("names.csv", encoder=encoder, labelled=False, skip_unreadable=True)
    assert torch.equal(embedded["embeddings"], encoder.embed(NAMES))


@pytest.mark.slow
def test_whitened_trigrams_match_two_shops(cove):
    shops = shared_file("abt-buy")
    data = "--data", shops / "Buy.csv", "--references", shops / "Abt.csv", "--input-column", "name"
    data += "--matches", shops / "abt_buy_perfectMapping.csv", "--encoding", "cp1252"
    cove("evaluate", *data, "--encoder", "trigrams", "--score", "whitened", "--far", 1e-3, "--draws", 20)
    assert Report.load("cove-output").result(1e-3).tar >= 0.78

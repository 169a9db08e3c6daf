"""The encoder and the doubts of loaded embeddings, whole and unpacked."""

import copy
import pickle
from pathlib import Path

import pytest
from support import NOISY, noisy

from cove_lightning import (
    Comparison,
    InputWarning,
    Verifier,
    compare,
    evaluate,
    load_embeddings,
    load_encoder,
    split_by_identity,
)
from cove_lightning.core.provenance import provenance_of, recorded_encoder
from cove_lightning.storage.npz import to_npz

ENCODER = {"name": "ours", "architecture": "Net", "modality": "image", "weights": "abc"}


@pytest.fixture
def saved():
    embeddings, identities = noisy()
    doubts = [["cut"]] + [[]] * (len(embeddings) - 1)
    Path("rows.npz").write_bytes(to_npz(embeddings.numpy(), {"identities": identities.tolist()}, ENCODER, doubts))
    return load_embeddings("rows.npz")


def test_every_form_of_loaded_embeddings_has_their_encoder(saved):
    matrix = saved["embeddings"]
    copies = [pickle.loads(pickle.dumps(saved)), copy.deepcopy(saved), copy.copy(saved)]
    parts = split_by_identity(saved, {"a": 0.5, "b": 0.5}).values()
    for each in (saved, *copies, *parts):
        for form in (each, {**each}, each["embeddings"], (each["embeddings"], each["identities"])):
            assert recorded_encoder(form) == ENCODER
        assert len(provenance_of(each["embeddings"]).doubts) == len(each["embeddings"])
    for derived in (matrix[:10], matrix * 2, matrix.copy(), matrix.tolist(), None, 0.2):
        assert recorded_encoder(derived) is None


def test_a_matrix_keeps_its_encoder_after_its_mapping_is_gone(saved):
    assert recorded_encoder(load_embeddings("rows.npz")["embeddings"]) == ENCODER


def test_unpacked_embeddings_bring_their_encoder_and_doubts(saved):
    def call(function, **options):
        with pytest.warns(InputWarning, match="cut at the model's length limit: 1") as caught:
            result = function(**saved, **options)
        assert len(caught) == 1
        return result

    reports = [call(evaluate, **NOISY), call(evaluate, encoder=saved.encoder, **NOISY)]
    reports += call(compare, score=["cosine", "csls"], far=0.1).reports.values()
    assert call(Verifier.from_samples, sessions=range(120)).encoder == ENCODER
    assert [(each.encoder["name"], len(each.data_warnings)) for each in reports] == [("ours", 1)] * 4
    with pytest.raises(ValueError, match="was embedded with ours"):
        evaluate(**saved, encoder=ENCODER | {"weights": "other"})


def test_doubts_that_embedding_told_are_not_told_again():
    rows = [f"thing {number} {colour},{number}" for number in range(30) for colour in ("red", "blue")]
    Path("rows.csv").write_text("\n".join(["text,identity", "NULL,0", *rows]))
    with pytest.warns(InputWarning, match="a marker of a missing value") as caught:
        saved = load_embeddings("rows.csv", encoder=load_encoder("trigrams"))
    report = evaluate(**saved, far=0.1)
    Verifier.from_samples(saved)
    assert report.data_warnings == [str(each.message) for each in caught]


def test_python_and_the_command_record_the_same_inputs(cove):
    for name, colour in (("ours", "red"), ("other", "tan")):
        rows = [f"thing {number} {end},{number}" for number in range(30) for end in (colour, "blue")]
        Path(f"{name}.csv").write_text("\n".join(["text,identity", *rows]))
    cove("evaluate", "--data", "ours.csv", "--encoder", "trigrams", "--far", 0.1, "--draws", 2, "--output", "command")
    reports = {
        name: evaluate(**load_embeddings(f"{name}.csv", encoder=load_encoder("trigrams")), far=0.1, draws=2)
        for name in ("ours", "other")
    }
    left_out = Comparison.of_reports(reports | {"command": "command"}).left_out
    assert left_out == {"other": "compared with command, it has other inputs under the same labels"}

"""The encoder and the doubts of loaded embeddings, whole and unpacked."""

import copy
import pickle
from pathlib import Path

import pytest
from support import noisy

from cove_lightning import load_embeddings, split_by_identity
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

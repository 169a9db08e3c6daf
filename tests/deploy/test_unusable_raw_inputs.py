"""Raw inputs that must never be accepted: tables for lists, texts with nothing to see, and inputs that reach the model
as one."""

import datasets
import numpy as np
import pandas as pd
import pytest
import small_models as small
import torch
from support import write_photos
from torchvision.transforms.functional import to_tensor

from cove_lightning import Encoder, Gallery, InputWarning, Matching, Verifier, load_embeddings, load_encoder
from cove_lightning.deploy.verifier.pair_inputs import SHARED

NAMES = [f"item {number * 7919} model {number * 104729}" for number in range(60)]
INVISIBLE = ["\u200b\u200d", "\ufeff \u00ad", "\u3164", "\u2800", "\ufe0f", "\0", "\U000e0041"]


@pytest.fixture
def trigrams():
    """The encoder, a verifier and a gallery."""
    encoder = load_encoder("trigrams")
    gallery = Gallery(encoder.embed(NAMES), NAMES, fpir=0.1, encoder=encoder)
    return encoder, Verifier(encoder.embed(NAMES), far=0.01, encoder=encoder), gallery


def not_lists():
    table = {"text": ["red shoe"]}
    rows = datasets.Dataset.from_dict(table)
    return [pd.DataFrame(table), table, rows, rows[:1], rows.data.table, {"shoe"}, iter(["shoe"]), np.array([["shoe"]])]


def test_what_is_no_list_of_inputs_is_refused(trigrams):
    encoder, verifier, gallery = trigrams
    for given in [*not_lists(), "shoe"]:
        for call in (
            encoder.embed,
            encoder.preprocess,
            lambda each: verifier.verify(each, ["hose"], encoder=encoder),
            lambda each: verifier.explain(["hose"], each, encoder=encoder),
            lambda each: gallery.search(each, encoder=encoder),
            lambda each: gallery.add(each, ["new"], encoder=encoder),
            lambda each: Matching(NAMES, each, encoder=encoder),
        ):
            with pytest.raises(ValueError, match="must be a list of texts"):
                call(given)


def test_a_column_is_read_in_its_order_whatever_its_index(trigrams):
    encoder, verifier, gallery = trigrams
    column = datasets.Dataset.from_dict({"text": NAMES[:3]})["text"]
    for given in (pd.Series(NAMES[:3], index=[2, 0, 1]), np.array(NAMES[:3]), column):
        assert torch.equal(encoder.embed(given), encoder.embed(NAMES[:3]))
        assert verifier.verify(given, [*NAMES[:2], "hose"], encoder=encoder).tolist() == [True, True, False]
        assert gallery.search(given, encoder=encoder).identities == NAMES[:3]


def test_an_empty_or_invisible_text_rejects_its_own_pair_alone(trigrams):
    encoder, verifier, gallery = trigrams
    blanks = ["", " \n", None, float("nan"), pd.NA, *INVISIBLE]
    with pytest.warns(InputWarning, match=f"blank or silent: {len(blanks)} ") as caught:
        found = verifier.explain(["kettle", "empty", *blanks], ["Kettle", "", *blanks], encoder=encoder)
    assert len(caught) == 1
    assert found.accepted.tolist() == [True] + [False] * (1 + len(blanks))
    assert found.reasons == ["", "the reference is blank or silent"] + ["the probe is blank or silent"] * len(blanks)
    with pytest.warns(InputWarning, match="blank|missing value"):
        reasons = gallery.search([*INVISIBLE, "nan\u2060"], encoder=encoder).reasons
    assert all(each.startswith("not searched: it is blank") for each in reasons)


class Unsteady(torch.nn.Flatten):
    """As under lowered precision, an embedding moves a little with its place in the batch."""

    def forward(self, inputs):
        return super().forward(inputs) + 0.001 * torch.arange(len(inputs))[:, None]


def test_images_and_clips_that_reach_the_model_as_one_are_rejected():
    image, clip = small.images()[0], small.clips()[0]
    painted, longer = image.copy(), clip | {"array": np.tile(clip["array"], 2)}
    painted.paste("red", (100, 100, 200, 200))
    for modality, transform, one, other in (
        ("image", lambda image: to_tensor(image)[:, 50:54, 50:54], image, painted),
        ("audio", lambda clip: torch.tensor(clip[:48]), clip, longer),
    ):
        encoder = Encoder(Unsteady(), transform=transform, modality=modality)
        verifier = Verifier(torch.randn(30, 48), far=0.01, encoder=encoder)
        with pytest.warns(InputWarning, match="share one embedding"):
            found = verifier.explain([one, one], [other, one.copy()], encoder=encoder)
        assert (found.accepted.tolist(), found.reasons) == ([False, True], [SHARED, ""])


@pytest.mark.filterwarnings("ignore::cove_lightning.InputWarning")
@pytest.mark.parametrize("prompts", [{}, {"probe_prompt": "q q ", "reference_prompt": "p "}])
def test_texts_with_the_same_tokens_are_rejected_in_lowered_precision(prompts):
    small.save_bert("model")
    encoder = load_encoder("model", precision="bf16-mixed", **prompts)
    encoder.backbone.register_forward_hook(lambda module, inputs, output: Unsteady()(output))
    verifier = Verifier(*torch.randn(1 + bool(prompts), 30, 16), far=0.05, encoder=encoder)
    probes = ["a " * 70 + "x", "lost my card 水", "lost card"]
    references = ["a " * 70 + "y", "lost my card 火", "Lost Card"]
    found = verifier.explain(probes, references, encoder=encoder)
    assert (found.accepted.tolist(), found.reasons) == ([False, False, True], [SHARED, SHARED, ""])


@pytest.mark.parametrize("refusal", [ValueError("no face found"), RuntimeError("no face found"), None])
def test_a_sample_that_the_transform_refuses_is_unreadable(tmp_path, refusal):
    def crop_face(image):
        if image.width != 64:
            return to_tensor(image.resize((4, 4)))
        if refusal:
            raise refusal
        return None

    write_photos(tmp_path / "photos", ["ann", "bob"])
    small.images()[1].save("photos/bob/back.png")
    encoder = Encoder(torch.nn.Flatten(), transform=crop_face)
    with pytest.raises(ValueError, match=r"Cannot read bob/back\.png: the transform (refused it: no face|gave)"):
        load_embeddings("photos", encoder=encoder, num_workers=0)
    assert len(load_embeddings("photos", encoder=encoder, num_workers=0, skip_unreadable=True)["embeddings"]) == 4
    with pytest.raises(ValueError, match="Unreadable samples: 2"):
        encoder.embed(["photos/bob/back.png"] * 2, batch_size=1)

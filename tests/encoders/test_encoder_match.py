"""Telling the encoder that calibrated from any other, and loading it again."""

import copy
import json
import pickle
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import small_models as small
import torch
from PIL import Image
from small_models import as_released, images
from torchvision.transforms.functional import to_tensor

from cove_lightning import COVEWarning, Encoder, GuaranteeWarning, InputWarning, load_encoder
from cove_lightning.core.encoder_match import OPTIONS, EncoderDescription, differences, sketch
from cove_lightning.encoders.backbone import Backbone
from cove_lightning.encoders.encoder import differences_from
from cove_lightning.encoders.loading import load_recorded


def shrink(image):
    return to_tensor(image.resize((8, 8)))


class Picker(torch.nn.Module):
    def __init__(self, order=range(192), width=192):
        super().__init__()
        torch.manual_seed(0)
        self.register_buffer("order", torch.tensor(order))
        self.layer = torch.nn.Linear(width, 16)

    def forward(self, inputs):
        return self.layer(inputs.flatten(1)[:, self.order])


def described(transform=shrink, **options):
    return json.loads(json.dumps(Encoder(Picker(**options), transform=transform).description, allow_nan=False))


def test_a_sketch_is_the_same_in_every_release():
    assert sketch(np.arange(5.0)) == "5 850 -730 -183 913 730 -913 913 -913 -730 548 -365 -365 0"


@pytest.mark.parametrize(
    "change",
    [
        {"transform": lambda image: shrink(image).flip(0)},
        {"transform": lambda image: shrink(image).flip(2)},
        {"transform": lambda image: shrink(image) * 2 - 1},
        {"transform": lambda image: to_tensor(image.resize((8, 8), Image.Resampling.NEAREST))},
        {"transform": lambda image: 1 / 0},
        {"order": [1, 0, *range(2, 192)]},
    ],
)
def test_the_same_weights_with_another_transform_or_buffer_differ(change):
    assert not differences(described(), described())
    assert "another fingerprint" in differences(described(), described(**change))[0]


@pytest.mark.parametrize(
    ("save", "change"),
    [
        (small.save_vit, {"layer_norm_eps": 0.1}),
        (small.save_bert, {"layer_norm_eps": 0.01}),
        (small.save_wav2vec2, {"feat_extract_activation": "relu"}),
    ],
)
def test_another_config_differs_and_lower_precision_does_not(save, change):
    save("model")
    recorded = load_encoder("model").description
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert load_encoder("model", precision="bf16").description["fingerprint"] == recorded["fingerprint"]
    assert not differences(recorded, load_encoder("model").double().description)
    small.edit_json(Path("model/config.json"), **change)
    with pytest.raises(ValueError, match="another fingerprint"):
        load_encoder(recorded)


def test_weights_that_are_stored_in_16_bits_match_in_either_precision():
    half = Encoder(Picker().bfloat16(), transform=shrink)
    recorded = half.description
    assert all(recorded["fingerprint"]["sketches"])
    assert not differences(recorded, half.float().description)


def test_own_code_that_cannot_take_the_fixed_inputs_still_matches_itself():
    for transform in ({"known": torch.ones(192)}.__getitem__, lambda image: shrink(image) + random.random()):
        assert not differences(described(transform), described(transform))
    # Where only the model fails, the transform is still compared.
    assert not differences(described(width=7), described(width=7))
    assert differences(described(width=7), described(lambda image: 1 - shrink(image), width=7))


def test_released_descriptions_match_and_malformed_ones_do_not():
    new = described()
    old = as_released(Encoder(Picker(), transform=shrink))
    assert differences(old, new) == differences(old, old) == []
    assert differences(new, old) == ["decoding 1, not 2"]
    assert differences(old, new | {"pooling": "max"}) == ["pooling max, not None"]
    for broken in (None, "?", {}, new["fingerprint"] | {"sketches": ["1 x"] * 3}):
        assert differences(new | {"fingerprint": broken}, new)


def test_an_encoder_takes_up_the_decoding_of_its_own_record_alone():
    encoder, white = Encoder(Picker(), transform=shrink), Image.new("RGBA", (8, 8), "white")
    white.putalpha(images()[0].convert("L").resize((8, 8)))
    new, old = encoder.description, as_released(encoder)
    assert differences_from(encoder, old | {"weights": "other"})
    assert (differences_from(encoder, new), encoder.description) == ([], new)
    with pytest.warns(COVEWarning, match="from decoding 2 to decoding 1"):
        assert not differences_from(encoder, old)
    with pytest.warns(InputWarning, match="blank"):
        assert torch.equal(encoder.embed([white]), encoder.embed([white.convert("RGB")]))
    with pytest.warns(UserWarning, match="separate encoder"):
        assert (differences_from(encoder, new), encoder.description) == ([], new)
    with pytest.raises(ValueError, match="Upgrade"):
        differences_from(encoder, new | {"decoding": 3})


def test_a_description_restores_its_commit_and_options(tmp_path, hub):
    small.save_timm("model", "test_resnet")
    repository = hub.add("me/model", {path.name: path.read_bytes() for path in Path("model").iterdir()})
    encoder = load_encoder("me/model", revision="main", pooling="max", image_size=48, precision="bf16")
    small.save_timm("model", "test_resnet", zero_init_last=False)
    repository.commit({path.name: path.read_bytes() for path in Path("model").iterdir()})
    assert load_encoder("me/model").description["weights"] != encoder.description["weights"]
    assert load_encoder(encoder.description).description == encoder.description
    assert type(encoder.description) is dict
    assert {*encoder.description, *OPTIONS} <= set(EncoderDescription.__annotations__)
    with pytest.warns(UserWarning, match="decoding 1"):
        assert load_encoder(as_released(encoder)).description == encoder.description | {"decoding": 1}
    with pytest.raises(ValueError, match="Leave `pooling` out"):
        load_encoder(encoder.description, pooling="mean")


def test_a_folder_that_has_moved_can_be_pointed_to():
    small.save_bert("model")
    recorded = load_encoder("model", pooling="cls", prompt="find ").description
    Path("model").rename("moved")
    for record in (recorded, recorded | {"name": None}):
        with pytest.raises(ValueError, match="folder that is not here"):
            load_encoder(record)
        assert not differences(recorded, load_recorded(record, moved_to="moved").description)
    with pytest.raises(ValueError, match="your own module"):
        load_encoder(described())


@pytest.fixture
def hashes(monkeypatch):
    """Grows by one whenever weights are hashed."""
    calls, real = [], Backbone.weights_hash
    monkeypatch.setattr(Backbone, "weights_hash", lambda backbone: calls.append(1) or real(backbone))
    return calls


def train(model, **options):
    model(torch.ones(1, 192)).sum().backward()
    torch.optim.Adam(model.parameters(), **options).step()


def load_one_other_value(model):
    state = copy.deepcopy(model.state_dict())
    state["layer.weight"][5, 5] += 1
    model.load_state_dict(state)


@pytest.mark.parametrize(
    "change",
    [
        train,
        lambda model: train(model, fused=True),
        load_one_other_value,
        lambda model: model.layer.bias.data.add_(1),
        lambda model: model.order[3:5].fill_(0),
        lambda model: model.half(),
        lambda model: setattr(model, "layer", torch.nn.Sequential(model.layer, torch.nn.ReLU())),
    ],
)
def test_a_passed_check_is_remembered_until_the_model_is_touched(change, hashes):
    encoder, recorded = Encoder(Picker(), transform=shrink), described()
    assert not differences_from(encoder, recorded)
    hashes.clear()
    encoder.embed(images())
    assert not differences_from(encoder, recorded)
    assert not hashes
    change(encoder.backbone.model)
    assert differences_from(encoder, recorded)


def test_a_remembered_check_passes_no_other_description_and_no_changed_copy():
    encoder, recorded = Encoder(Picker(), transform=shrink), described()
    assert not differences_from(encoder, recorded)
    for twin in (copy.deepcopy(encoder), pickle.loads(pickle.dumps(encoder))):
        assert not differences_from(twin, recorded)
        train(twin.backbone.model)
        assert differences_from(twin, recorded)
    recorded["fingerprint"]["buffers"] = "other"
    assert differences_from(encoder, recorded)


def test_inference_tensors_are_checked_each_time_and_loading_makes_none(hashes):
    small.save_bert("model")
    with torch.inference_mode():
        own, recorded = Encoder(Picker(), transform=shrink), described()
        assert not differences_from(own, recorded)
        load_one_other_value(own.backbone.model)
        assert differences_from(own, recorded)

        recorded = load_encoder("model").description
        loaded = load_encoder(recorded)
        hashes.clear()
        assert (differences_from(loaded, recorded), hashes) == ([], [])


def test_own_code_that_a_record_cannot_vouch_for_puts_the_guarantee_in_doubt():
    encoder = Encoder(Picker(), transform=shrink)
    recorded = as_released(encoder) | {"decoding": 2}
    encoder.backbone.recipe = replace(encoder.backbone.recipe, own_code=True)
    with pytest.warns(GuaranteeWarning, match="own code"):
        assert not differences_from(encoder, recorded)

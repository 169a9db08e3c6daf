"""Models and checkpoints as training leaves them."""

import logging
from collections import defaultdict, deque
from pathlib import Path

import pytest
import small_models as small
import torch
import transformers as tf
from lightning.fabric.utilities import AttributeDict
from small_models import Faces, Trap, export

from cove_lightning import Encoder, load_encoder
from cove_lightning.encoders import checkpoints
from cove_lightning.encoders.families import adapters


class Steps(list):
    pass


class Names(set):
    pass


@pytest.mark.parametrize("zipped", [True, False])
def test_a_checkpoint_loads_whatever_its_hyperparameters_hold(zipped):
    trained = torch.nn.Linear(3, 2)
    loaded = torch.nn.Linear(3, 2)
    held = [defaultdict(dict, now={"a": 1}), AttributeDict(a=1, b=2), Steps([1]), Names("ab"), deque("ab"), Trap()]
    content = {"state_dict": trained.state_dict(), "hyper_parameters": held}
    torch.save(content, "last.ckpt", _use_new_zipfile_serialization=zipped)
    checkpoints.Checkpoint(Path("last.ckpt")).load_into([loaded])
    assert torch.equal(loaded.weight, trained.weight)
    assert not Path("ran").exists()


class Scaling(Faces):
    def forward(self, pixels):
        return super().forward((pixels - 127.5) / 128)


def test_pixels_are_not_scaled_twice_except_for_a_stored_verifier():
    export(Scaling(3, 4, 8, 8), (1, 3, 16, 16), [0])
    with pytest.raises(ValueError, match=r"scales its own pixels.*mean=0,std=1,channels=rgb"):
        load_encoder("model.onnx", preprocessing="mean=127.5,std=127.5,channels=rgb")
    recorded = load_encoder("model.onnx", preprocessing="mean=0,std=1,channels=rgb").description
    recorded["preprocessing"] |= {"mean": 127.5, "std": 127.5}
    del recorded["fingerprint"]
    with pytest.warns(UserWarning, match="twice"):
        assert load_encoder(recorded).description["preprocessing"]["std"] == 127.5


def test_a_model_that_embeds_everything_alike_is_refused():
    model = Faces(3, 4, 8, 8)
    torch.nn.init.zeros_(model.weight)
    export(model, (1, 3, 16, 16), [0])
    with pytest.raises(ValueError, match="embeds unrelated inputs alike"):
        load_encoder("model.onnx", preprocessing="mean=127.5,std=127.5,channels=rgb")


def save_under_head(kind, **settings):
    """Returns PEFT's own embedding of a text."""
    import peft

    small.save("base", tf.BertModel, tf.BertConfig(**small.TEXT), small.tokenizer())
    classifier = tf.BertForSequenceClassification.from_pretrained("base")
    model = peft.get_peft_model(classifier, getattr(peft, kind)(task_type="SEQ_CLS", **settings)).eval()
    for each in model.parameters():
        if each.requires_grad:
            torch.nn.init.normal_(each, std=0.2)
    model.save_pretrained("adapter")
    tokenizer = small.tokenizer()
    return lambda text: classifier.bert(**tokenizer(text, truncation=True, return_tensors="pt"))[0].mean(1)


PATTERN = {"target_modules": ["value"], "alpha_pattern": {"bert.encoder.layer.0.attention.self.value": 64}}


@pytest.mark.parametrize("settings", [{"target_modules": r"bert\.encoder\..*\.value"}, PATTERN])
def test_an_adapter_may_name_its_layers_as_under_its_head(settings):
    embed = save_under_head("LoraConfig", **settings)
    small.assert_embeds(load_encoder("adapter"), small.TEXTS, embed)


def test_a_stored_verifier_keeps_an_adapter_that_was_merged_without_its_patterns(monkeypatch):
    save_under_head("LoraConfig", **PATTERN)
    merge = adapters._merge
    with monkeypatch.context() as patch:
        patch.setattr(adapters, "_merge", lambda *arguments, full_names: merge(*arguments, full_names=False))
        recorded = load_encoder("adapter").description
    with pytest.warns(UserWarning, match="without the patterns"):
        assert load_encoder(recorded).description["weights"] == recorded["weights"]


@pytest.mark.parametrize(("kind", "settings"), [("AdaLoraConfig", {"total_step": 9}), ("VeraConfig", {"r": 4})])
def test_other_kinds_of_adapter_are_refused_by_name(kind, settings):
    save_under_head(kind, target_modules=["query", "value"], **settings)
    with pytest.raises(ValueError, match=r"(ADALORA|VERA).*merge_and_unload"):
        load_encoder("adapter")


def test_a_saved_sentence_model_loads_without_a_notice(caplog, monkeypatch):
    from test_right_or_refused import save_sentence_model

    small.save_bert("bert")
    save_sentence_model("model", "bert")
    saved = load_encoder("model").save_pretrained("saved")
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    caplog.clear()
    load_encoder(saved)
    assert "newly initialized" not in caplog.text


def test_an_encoder_that_fsdp2_has_sharded_is_described_by_its_weights(tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    encoder = Encoder(torch.nn.Linear(8, 4), transform=torch.as_tensor)
    whole = encoder.description["weights"]
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        fully_shard(encoder.backbone.model, mesh=init_device_mesh("cpu", (1,)))
        assert encoder.description["weights"] == whole
    finally:
        torch.distributed.destroy_process_group()

"""The check of who trained an encoder gives one of three answers, and refuses only what it knows."""

import shutil
from base64 import b64decode
from pathlib import Path

import datasets
import lightning.pytorch.callbacks
import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO
from modules import trainer
from support import write_photos
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import Compose, Resize, ToTensor

from cove_lightning import COVECallback, Encoder, Gallery, GuaranteeWarning, Verifier, load_encoder
from cove_lightning.core.hashing import text_keys
from cove_lightning.overlap import hash_keys
from cove_lightning.overlap.record import ENTRY

pytestmark = pytest.mark.filterwarnings("ignore:Found .* in eval mode", "ignore:.*but have no `val_dataloader`")
PIXELS = Compose([Resize(2), ToTensor(), torch.flatten])


def build():
    return Encoder(torch.nn.Linear(12, 12), transform=PIXELS)


class Learner(LightningModule):
    """Trains on whatever inputs a batch holds, in any nesting."""

    def __init__(self):
        super().__init__()
        self.encoder = build().train()

    def training_step(self, batch, batch_idx):
        return self.encoder(torch.ones(1, 12)).square().mean()

    def validation_step(self, batch, batch_idx):
        return {"embeddings": self.encoder(batch[0]), "identities": batch[1]}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def birds(start, stop):
    return [f"bird {number}" for number in range(start, stop)]


def labelled(identities):
    return DataLoader([{"identities": each} for each in identities], batch_size=10)


def fitted(data, *callbacks, module=None, validation=None, **options):
    module, callback = module or Learner(), COVECallback(far=0.2, draws=2)
    saves = any(isinstance(each, ModelCheckpoint) for each in callbacks)
    trainer(callback, *callbacks, max_epochs=1, enable_checkpointing=saves, **options).fit(module, data, validation)
    return module, callback


def answer(encoder, identities):
    """How calibrating ends: refused, none of them trained it, or the reason why that was not checked."""
    try:
        overlap = Verifier.from_samples(torch.eye(len(identities)), identities, encoder=encoder).overlap
    except ValueError as error:
        return "refused" if "trained the encoder" in str(error) else error
    assert str(overlap).startswith("Not checked") == (overlap.trained is None)
    return "none" if overlap.trained == 0 else str(overlap)


@pytest.mark.parametrize(
    ("trained", "calibrating", "expected"),
    [
        (birds(0, 50), birds(49, 80), "refused"),
        (birds(0, 50), birds(50, 80), "none"),
        (birds(0, 50), range(30), "were names"),
        (range(50), birds(0, 30), "were numbers"),
        (range(50), range(30), "count from 0 or 1"),
        (range(1, 51), range(30), "count from 0 or 1"),
        (range(7, 300, 9), range(30), "count from 0 or 1"),  # part of an epoch
        (range(300), range(7, 300, 9), "count from 0 or 1"),  # part of a split
        ([f"{each:03}" for each in range(50)], [f"{each:03}" for each in range(30)], "count from 0 or 1"),
        (range(1000, 1050), range(1049, 1080), "refused"),
        (range(100), range(50, 150), "refused"),
        (range(100), range(100, 150), "none"),
        (range(5003, 900_000, 9001), range(5003, 400_000, 9001), "refused"),
    ],
)
def test_labels_prove_an_overlap_unless_they_count_from_the_start(trained, calibrating, expected):
    assert expected in answer(fitted(labelled(trained))[0].encoder, list(calibrating))


def test_a_gallery_whose_numbers_count_from_0_can_grow():
    encoder = fitted(labelled(range(200)))[0].encoder
    rows = torch.eye(300)
    gallery = Gallery(rows[:100], range(100), encoder=encoder, calibration=(rows[200:], range(500, 600)))
    gallery.add(rows[100:200], range(100, 200))
    assert (len(gallery), gallery.overlap.trained) == (200, None)


def test_image_folders_are_known_by_their_class_names():
    train, validation, fresh = (
        ImageFolder(write_photos(Path(name), birds(start, start + 12)), PIXELS)
        for name, start in (("train", 0), ("validation", 20), ("fresh", 40))
    )
    module, callback = fitted(DataLoader(train, 8, shuffle=True), validation=DataLoader(validation, 8))
    assert "none of these 12" in callback.report.notes[-1]
    assert [answer(module.encoder, each.classes) for each in (train, validation, fresh)] == ["refused", "none", "none"]
    assert "Not checked" in answer(module.encoder, fresh.targets)
    with pytest.warns(GuaranteeWarning, match="12 trained the encoder"):
        fitted(DataLoader(train, 8), validation=DataLoader(train, 8))

    part = fitted(DataLoader(Subset(train, range(8)), 8))[0].encoder
    assert [answer(part, names) for names in (train.classes[:4], train.classes[4:])] == ["refused", "none"]
    train.samples = [(path, number - 6) for path, number in train.samples if number >= 6]
    assert "Not checked" in answer(fitted(DataLoader(train, 8))[0].encoder, train.classes[:6])


def test_folders_named_by_numbers_are_not_taken_for_another_splits_indices():
    train = ImageFolder(write_photos(Path("train"), list(map(str, range(100, 130)))), PIXELS)
    encoder = fitted(DataLoader(train, 8))[0].encoder
    assert answer(encoder, train.classes) == "refused"
    assert "Not checked" in answer(encoder, list(range(120)))


def test_class_labels_are_known_by_their_names():
    features = datasets.Features(label=datasets.ClassLabel(names=birds(0, 20)))
    data = datasets.Dataset.from_dict({"label": list(range(10))}, features=features).with_format("numpy")
    encoder = fitted(DataLoader(data, 4))[0].encoder
    assert [answer(encoder, names) for names in (birds(0, 10), birds(10, 20))] == ["refused", "none"]


def test_none_needs_every_training_loader():
    tuples = DataLoader([(0.0, name) for name in birds(50, 60)], batch_size=10)
    both = fitted({"first": labelled(birds(0, 10)), "second": [labelled(birds(10, 20))]})[0].encoder
    assert [answer(both, birds(start, start + 10)) for start in (0, 10, 20)] == ["refused", "refused", "none"]
    partly = fitted([labelled(birds(0, 10)), tuples])[0].encoder
    assert answer(partly, birds(0, 10)) == "refused"
    assert "showed no identities" in answer(partly, birds(50, 60))


@pytest.mark.parametrize("saving", ["whole", "weights only", "asynchronous", "averaged"])
def test_a_checkpoint_of_any_step_has_the_identities_so_far(saving):
    steps = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1, save_weights_only="only" in saving)
    more, plugins = [], [AsyncCheckpointIO()] if saving == "asynchronous" else []
    if saving == "averaged":
        if not hasattr(lightning.pytorch.callbacks, "WeightAveraging"):
            pytest.skip("This Lightning has no WeightAveraging.")
        more = [lightning.pytorch.callbacks.WeightAveraging()]
    module = fitted(labelled(birds(0, 30)), steps, *more, plugins=plugins)[0]
    assert answer(module.encoder, birds(20, 30)) == "refused"
    loaded = load_encoder(f"{__name__}:Learner", checkpoint="step=2.ckpt")
    assert [answer(loaded, birds(start, start + 10)) for start in (10, 20)] == ["refused", "none"]
    # This sees only the state_dict, whose metadata Lightning drops when it copies or replaces that.
    found = answer(Learner.load_from_checkpoint("step=2.ckpt").encoder, birds(10, 20))
    assert found == "refused" or (saving in ("asynchronous", "averaged") and "Not checked" in found)


def test_other_weights_have_no_record():
    module = Learner()
    layer = module.encoder.backbone.model
    initial = {name: each.clone() for name, each in layer.state_dict().items()}
    for reset in (
        layer.reset_parameters,
        lambda: layer.load_state_dict(initial),
        lambda: module.load_state_dict(Learner().state_dict()),
    ):
        fitted(labelled(birds(0, 10)), module=module)
        assert answer(Encoder(layer, transform=PIXELS), birds(0, 10)) == "refused"
        reset()
        assert "no record" in answer(module.encoder, birds(0, 10))
        fitted(labelled(birds(10, 20)), module=module.train())
        assert [answer(module.encoder, birds(start, start + 10)) for start in (0, 10)] == ["none", "refused"]


def test_a_frozen_encoder_was_not_trained():
    module = Learner()
    module.teacher = build().requires_grad_(False)
    fitted(labelled(birds(0, 10)), module=module)
    assert "no record" in answer(module.teacher, birds(0, 10))


def test_names_cannot_be_tested_without_the_key(monkeypatch):
    module = fitted(labelled(birds(0, 10)), ModelCheckpoint("run", "last"))[0]
    torch.save(module.state_dict(), "plain.pt")
    (key_file,) = Path("run").glob("*.key")
    key = key_file.read_text()
    (part,) = torch.load("run/last.ckpt", weights_only=True)[ENTRY]["parts"]
    assert set(np.frombuffer(b64decode(part["hashes"]), "<u8")) == set(text_keys(key + name for name in birds(0, 10)))
    for shared in (
        Path("run/last.ckpt").read_bytes(),
        Path("plain.pt").read_bytes(),
        str(module.encoder.description).encode(),
    ):
        assert key.encode() not in shared
        assert b"bird" not in shared
    assert hash_keys.cache_folder().stat().st_mode & 0o077 == 0

    # On another machine:
    shutil.rmtree(hash_keys.cache_folder())
    monkeypatch.setattr(hash_keys, "_KEYS_BY_ID", {})
    shutil.copy("run/last.ckpt", "alone.ckpt")
    assert key_file.name in answer(load_encoder(f"{__name__}:Learner", checkpoint="alone.ckpt"), birds(0, 10))
    shutil.copy(key_file, ".")
    assert answer(load_encoder(f"{__name__}:Learner", checkpoint="alone.ckpt"), birds(0, 10)) == "refused"

"""A user's own function and checkpoint, and a prompt for each side."""

import argparse
import csv
import json
import string
import sys
from pathlib import Path

import datasets
import pytest
import small_models as small
import torch
from lightning.pytorch import Trainer
from small_models import Trap, assert_embeds, images
from support import write_photos

from cove_lightning import Gallery, IdentityDataModule, Verifier, load_embeddings, load_encoder
from cove_lightning.encoders.loading import load_recorded

SOURCE = """
import torch
from lightning.pytorch import LightningModule
from torchvision.transforms.functional import to_tensor

from cove_lightning import Encoder, load_encoder

def shrink(image):
    return to_tensor(image.resize((4, 4))).flatten()

class Net(LightningModule):
    def __init__(self, settings=None):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(48, 8)

    def forward(self, inputs):
        return self.layer(inputs)

    def training_step(self, batch):
        return self(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

class Holder(LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = load_encoder("model", image_size=32)
        self.head = torch.nn.Linear(96, 5)

class Projector(Holder):
    def forward(self, inputs):
        return self.head(self.encoder(inputs))

def build():
    return Encoder(Net(), transform=shrink)
"""


@pytest.fixture
def own(monkeypatch):
    """A package in the working directory, which is not on the path, as under the `cove` script."""
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each not in ("", ".")])
    Path("my_package").mkdir()
    Path("my_package/models.py").write_text(SOURCE)
    with pytest.raises(ValueError, match=r"leaves 2 weights random.*`checkpoint`"):
        load_encoder("my_package.models:build")
    yield sys.modules["my_package.models"]
    for name in ("my_package", "my_package.models"):
        sys.modules.pop(name, None)


def test_a_lightning_checkpoint_reaches_the_command_and_its_verifier_imports_nothing(own, cove, tmp_path):
    net = own.Net(argparse.Namespace(data=Path("photos")))
    trainer = Trainer(max_steps=2, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(net, torch.utils.data.DataLoader(torch.rand(4, 48)))
    trainer.save_checkpoint("last.ckpt")
    write_photos(tmp_path / "photos", [f"item{index}" for index in range(12)], each=1)
    cove("calibrate", "--data", "photos", "--encoder", "my_package.models:build", "--checkpoint", "last.ckpt")
    recorded = Verifier.from_pretrained("cove-verifier").encoder

    del sys.modules["my_package.models"]
    for record in (recorded, {"name": recorded["name"], "library": "timm"}):
        with pytest.raises(ValueError, match="never imports"):
            load_encoder(record)
    assert "my_package.models" not in sys.modules
    assert_embeds(load_recorded(recorded, moved_to=recorded["name"]), images(), lambda image: net(own.shrink(image)))
    Path("last.ckpt").rename("moved.ckpt")
    with pytest.raises(ValueError, match="Give `checkpoint`"):
        load_recorded(recorded, moved_to=recorded["name"])
    load_recorded(recorded, moved_to=recorded["name"], checkpoint="moved.ckpt")
    torch.save(own.Net().state_dict(), "other.pt")
    with pytest.raises(ValueError, match="it has weights"):
        load_recorded(recorded, moved_to=recorded["name"], checkpoint="other.pt")


def table(name):
    return list(csv.DictReader(Path(name).read_text("utf-8-sig").splitlines()))


def test_every_command_takes_a_function_and_a_checkpoint_that_has_moved(own, cove, tmp_path):
    torch.manual_seed(0)
    torch.save(own.Net().state_dict(), "last.ckpt")
    for seed, folder in enumerate(("photos", "new")):
        write_photos(tmp_path / folder, [f"{folder}{index}" for index in range(12)], each=2, seed=seed)
    named, quick = ("--encoder", "my_package.models:build"), ("--cache-dir", "cache", "--num-workers", 0)
    cove("calibrate", "--data", "photos", "--far", 0.2, *named, "--checkpoint", "last.ckpt", *quick)
    cove("enroll", "--data", "photos", "--fpir", 0.2, *named, "--checkpoint", "last.ckpt", *quick)
    Path("last.ckpt").rename("moved.ckpt")
    photo = min(Path("new").glob("*/*"))
    for command in [
        ("verify", "--verifier", "cove-verifier", photo, photo),
        ("audit", "--verifier", "cove-verifier", "--data", "new", *quick),
        ("search", "--gallery", "cove-gallery", "--data", "photos", *quick),
        ("enroll", "--add", "new", "--unsearched", *quick),
    ]:
        sys.modules.pop("my_package.models", None)
        assert "never imports" in cove(*command, code=2).err
        assert "my_package.models" not in sys.modules
        assert "Give --checkpoint" in cove(*command, *named, code=2).err
        cove(*command, *named, "--checkpoint", "moved.ckpt")
    assert all(row["match"] == Path(row["probe"]).parent.name for row in table("cove-matches.csv"))
    cove("embed", "--data", "new", *named, "--checkpoint", "moved.ckpt", *quick)
    cove("audit", "--verifier", "cove-verifier", "--data", "cove-embeddings.npz")


def test_a_checkpoint_must_fit_and_runs_nothing(own):
    weights = own.Net().state_dict()
    for content, message in [
        (weights | {"head.weight": torch.ones(2)}, r"would go unused: 1, such as head\.weight"),
        ({"layer.weight": weights["layer.weight"]}, r"lacks: 1, such as layer\.bias"),
        (weights | {"layer.bias": torch.ones(3)}, "size mismatch"),
        (own.Net(), "weights only|neither"),
    ]:
        torch.save(content, "last.ckpt")
        with pytest.raises(ValueError, match=message):
            load_encoder("my_package.models:build", checkpoint="last.ckpt")
    compiled = {f"net._orig_mod.{name}": each for name, each in weights.items()}
    torch.save({"state_dict": compiled, "hyper_parameters": Trap()}, "last.ckpt")
    encoder = load_encoder("my_package.models:build", checkpoint="last.ckpt")
    assert torch.equal(encoder.backbone.model.layer.bias, weights["layer.bias"])
    assert not Path("ran").exists()


def test_a_module_that_holds_an_encoder_embeds_with_its_own_forward(own):
    small.save_timm("model", "test_resnet")
    module = own.Projector().eval()
    module.encoder.backbone.model.bn1.bias.data.add_(1)
    torch.save({"state_dict": module.state_dict()}, "last.ckpt")
    encoder = load_encoder("my_package.models:Projector", checkpoint="last.ckpt")
    assert_embeds(encoder, images(), lambda image: module(module.encoder.preprocess([image])))
    with pytest.raises(ValueError, match=r"such as head\.weight.*a forward method"):
        load_encoder("my_package.models:Holder", checkpoint="last.ckpt")
    with pytest.raises(ValueError, match=r"would go unused: 2, such as head\.bias"):
        load_encoder("model", checkpoint="last.ckpt")
    del module.head
    torch.save({"state_dict": module.state_dict()}, "last.ckpt")
    tuned = load_encoder(load_encoder("model", image_size=32, checkpoint="last.ckpt").description)
    assert torch.equal(tuned.embed(images()), module.encoder.embed(images()))


def test_mistakes_in_naming_a_function_get_a_message(own, hub):
    for name, options, message in [
        ("my_package.modles:build", {}, "cannot be imported"),
        ("my_package.models:shrink", {}, "no arguments"),
        ("my_package.models:Net", {}, "give `transform`"),
        ("my_package.models:build", {"pooling": "max"}, "Leave `pooling` out"),
        ("my_package.models:build", {"checkpoint": "none.ckpt"}, "is not a file"),
        ("hf-hub:build", {}, "no such model"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_encoder(name, **options)


PROMPTS = {"probe_prompt": "query ", "reference_prompt": "passage "}


def test_each_side_has_its_prompt_and_both_are_recorded():
    small.save_bert("model")
    plain, encoder, texts = load_encoder("model"), load_encoder("model", **PROMPTS), ["lost card", "pin"]
    for copy in (encoder, load_encoder(encoder.description), load_encoder(encoder.save_pretrained("saved"))):
        for side, prompt in (("probe", "query "), ("gallery", "passage ")):
            assert torch.equal(copy.embed(texts, side=side), plain.embed([prompt + text for text in texts]))
    with pytest.raises(ValueError, match="Give side="):
        encoder.embed(texts)
    with pytest.raises(ValueError, match="A side is probe or reference"):
        plain.embed(texts, side="left")
    with pytest.raises(ValueError, match="reference_prompt"):
        Verifier(*torch.eye(16).chunk(2), encoder=encoder).check_encoder(load_encoder("model", probe_prompt="query "))
    same = load_encoder("model", prompt="query ", probe_prompt="query ")
    assert same.description == load_encoder("model", prompt="query ").description


def test_data_is_embedded_and_cached_by_side_and_refused_without_sides():
    small.save_bert("model")
    texts, sides = [*string.ascii_lowercase[:3]] * 2, ["reference", "probe", "probe", "probe", "reference", "reference"]
    dataset = datasets.Dataset.from_dict({"text": texts, "identity": texts, "side": sides, "sample_id": [*"uvwxyz"]})
    encoder = load_encoder("model", **PROMPTS)
    expected = load_encoder("model").embed([PROMPTS[f"{s}_prompt"] + t for t, s in zip(texts, sides, strict=True)])
    (batch,) = IdentityDataModule(dataset, encoder=encoder).val_dataloader()
    torch.testing.assert_close(encoder.validation_step(batch)["embeddings"], expected)
    assert batch["sides"] == sides

    dataset.to_csv("texts.csv")
    found = load_embeddings("texts.csv", side_column="side", encoder=encoder, cache_dir="cache", num_workers=0)
    assert torch.cosine_similarity(found["embeddings"], expected).min() > 0.9999
    assert (found["sides"], found.encoder["probe_prompt"], len(list(Path("cache").iterdir()))) == (sides, "query ", 2)

    one_sided = dataset.remove_columns("side")
    one_sided.to_csv("one_sided.csv")
    with pytest.raises(ValueError, match="every sample needs its side"):
        IdentityDataModule(one_sided, encoder=encoder).val_dataloader()
    with pytest.raises(ValueError, match="every sample needs its side"):
        load_embeddings("one_sided.csv", encoder=encoder, cache_dir="cache")


SIDED = "--encoder", "model", "--probe-prompt", "query ", "--reference-prompt", "passage "
QUICK = "--cache-dir", "cache", "--num-workers", 0


def write_texts(name, letters, sides=("probe", "reference")):
    rows = [f"{each * 3} {side},{each},{side}\n" for each in letters for side in sides]
    Path(name).write_text("text,identity,side\n" + "".join(rows))


def cosine(probe, reference):
    return torch.cosine_similarity(*load_encoder("model").embed([f"query {probe}", f"passage {reference}"]), dim=0)


def test_verify_and_audit_give_each_side_its_prompt(cove):
    small.save_bert("model")
    write_texts("texts.csv", "abcdefghijkl")
    cove("calibrate", "--data", "texts.csv", "--side-column", "side", "--far", 0.3, *SIDED, *QUICK)
    pairs = [("lost card", "pin"), ("pin", "lost card"), ("pin", "pin"), ("a " * 70 + "b", "a " * 70 + "c")]
    Path("pairs.csv").write_text("probe,reference\n" + "".join(f"{one},{other}\n" for one, other in pairs))
    cove("verify", "--verifier", "cove-verifier", "--pairs", "pairs.csv", "--output", "d.csv", code=1, warns="cut")
    *whole, cut = table("d.csv")
    for row, pair in zip(whole, pairs, strict=False):
        assert (float(row["score"]), row["reason"]) == (pytest.approx(cosine(*pair).item(), abs=2e-3), "")
    assert len({row["score"] for row in whole}) == 3
    assert (cut["decision"], "one embedding" in cut["reason"]) == ("reject", True)

    write_texts("new.csv", "mnopqrstuvwx")
    audit = "audit", "--verifier", "cove-verifier", "--data", "new.csv", *QUICK
    cove(*audit, "--side-column", "side")
    Path("new.csv").write_text("text,identity\nlost,a\ncard,b\n")
    assert "needs its side" in cove(*audit, code=2).err


def test_a_gallery_holds_references_and_is_searched_with_probes(cove):
    small.save_bert("model")
    write_texts("items.csv", "abc", ["reference"])
    write_texts("strangers.csv", "mnopqrstuvwx", ["probe"])
    enroll = "enroll", "--data", "items.csv", "--fpir", 0.2, *SIDED, *QUICK
    assert "give probes as --calibration" in cove(*enroll, code=2).err
    cove(*enroll, "--calibration", "strangers.csv")
    pair = Gallery.from_pretrained("cove-gallery").threshold_pairs()[0]
    expected = cosine(f"{pair.identity * 3} probe", f"{pair.nearest * 3} reference")
    assert pair.score == pytest.approx(expected.item(), abs=2e-3)

    Path("new.csv").write_text("text\nlost card\n")
    search, embed = ("search", "--gallery", "cove-gallery", "--data"), ("embed", "--data", "new.csv", *SIDED, *QUICK)
    cove(*search, "new.csv", *QUICK)
    (row,) = table("cove-matches.csv")
    expected = cosine("lost card", f"{row['candidate_1'] * 3} reference")
    assert float(row["score_1"]) == pytest.approx(expected.item(), abs=2e-3)
    cove(*embed, "--side", "reference")
    assert "--side probe" in cove(*search, "cove-embeddings.npz", code=2).err
    cove(*embed, "--side", "probe")
    cove(*search, "cove-embeddings.npz")
    assert table("cove-matches.csv")[0]["score_1"] == row["score_1"]


def test_two_prompts_need_sides_and_a_reader_that_knows_them():
    small.save_bert("model")
    encoder, rows = load_encoder("model", **PROMPTS), torch.eye(16)
    for make in (
        lambda: Verifier(rows, encoder=encoder),
        lambda: Verifier.from_samples(rows, [*range(4)] * 4, template_size=2, encoder=encoder),
        lambda: Gallery(rows, range(16), encoder=encoder),
    ):
        with pytest.raises(ValueError, match="needs its side"):
            make()
    for each, version in ((encoder, 2), (load_encoder("model", prompt="query "), 1)):
        assert (
            json.loads((each.save_pretrained("saved") / "cove_encoder.json").read_text())["format_version"] == version
        )

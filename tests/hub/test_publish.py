"""One commit that a stranger can run, through the real client."""

import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import small_models
import timm
import torch
from huggingface_hub import ModelCard
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from modules import trainer
from support import run_python, write_photos
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from cove_lightning import (
    COVECallback,
    COVEWarning,
    Encoder,
    Gallery,
    IdentityDataModule,
    Report,
    Verifier,
    evaluate,
    load_embeddings,
    load_encoder,
    publish,
)

pytestmark = pytest.mark.slow
PAIR = ["new/a/0.png", "new/a/1.png"]


@pytest.fixture
def base(hub):
    write_photos(Path("photos"), [f"item {number}" for number in range(30)])
    write_photos(Path("new"), "ab", seed=1)
    small_models.save_timm("base", "test_resnet")
    hub.add("acme/base", small_models.files_of("base"))
    return load_encoder("acme/base", image_size=32)


def tuned(encoder, seed=0):
    random = torch.Generator().manual_seed(seed)
    for weight in encoder.parameters():
        weight.data += 0.02 * torch.randn(weight.shape, generator=random)
    return encoder


def parts_of(encoder, data="photos", **options):
    embedded = load_embeddings(data, encoder=encoder, num_workers=0)
    return {
        "encoder": encoder,
        "report": evaluate(**embedded, far=0.1, draws=5, **options),
        "verifier": Verifier.from_samples(embedded, far=0.1),
    }


def card_of(hub, name="me/reid"):
    return hub.repositories[name].files["README.md"].decode()


def run_card(card):
    names = {}
    for code in re.findall(r"```python\n(.*?)```", card, re.DOTALL):
        exec(code, names)
    return names


def forget(*folders):
    for folder in (*folders, "hub-cache"):
        shutil.rmtree(folder)


def own_module(base):
    trunk = timm.create_model("hf-hub:acme/base", pretrained=True, num_classes=0)
    steps = transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor()])
    return (
        load_encoder(nn.Sequential(trunk, nn.Linear(trunk.num_features, 16)), transform=steps),
        "photos",
        PAIR,
        "new/b/0.png",
    )


def timm_fine_tune(base):
    torch.save(tuned(base).state_dict(), "base/best.ckpt")
    return load_encoder("acme/base", image_size=32, checkpoint="base/best.ckpt"), "photos", PAIR, "new/b/0.png"


def sentence_fine_tune(base, hub):
    from sentence_transformers import SentenceTransformer

    small_models.save_sentences("base/text")
    hub.add("acme/text", small_models.files_of("base/text"))
    stems = [f"{first}{second}{first}{second} {second}{first}" for first in "abcdef" for second in "uvwxy"]
    rows = [f"{stem} {end},{stem}" for stem in stems for end in "pq"]
    Path("texts.csv").write_text("\n".join(["text,identity", *rows]))
    pair = ["where is the card i lost p", "where is the card i lost q"]
    return load_encoder(tuned(SentenceTransformer("acme/text", device="cpu"))), "texts.csv", pair, "z"


@pytest.mark.parametrize(
    ("kind", "library", "base_model"),
    [
        (own_module, "onnx", "acme/base"),
        (timm_fine_tune, "timm", "acme/base"),
        (sentence_fine_tune, "sentence-transformers", "acme/text"),
    ],
)
def test_each_cards_own_code_runs_on_a_machine_that_has_nothing_else(
    hub, base, cove, tmp_path, kind, library, base_model
):
    encoder, data, (probe, same), other = kind(base, hub) if kind is sentence_fine_tune else kind(base)
    parts = parts_of(encoder, data, metrics=["eer", "rank1"])
    push = publish("me/reid", **parts)
    repository, card = hub.repositories["me/reid"], card_of(hub)
    assert (len(repository.commits), dict(push.files)) == (
        2,
        {k: v for k, v in repository.files.items() if k != ".gitattributes"},
    )
    assert [name for name in repository.files if "verifier" in name and not name.startswith("cove/")] == []
    assert not any(os.fsencode(tmp_path) in content or b"/tmp/tmp" in content for content in repository.files.values())
    about = ModelCard(card).data
    assert (about.library_name, about.base_model, "cove-lightning" in about.tags) == (library, base_model, True)
    assert [each.metric_type for each in about.eval_results] == ["tar_far_1e_1", "eer", "rank1"]
    assert re.match(r"\s*<!--.*-->\n## COVE verifier\n\n```python", ModelCard(card).text)
    assert "come from the model in this repository" in card

    expected = parts["verifier"].verify([probe] * 2, [same, other], encoder=encoder).tolist()
    assert expected == [True, False]
    forget("base")
    del hub.repositories[base_model]
    names = run_card(card)
    assert [names["is_same"](probe, each) for each in (same, other)] == expected
    torch.testing.assert_close(names["embed"]([probe]), encoder.embed([probe]), atol=1e-5, rtol=1e-4)
    assert ("model" in names) == (library != "onnx")
    cove("verify", "--verifier", "me/reid", probe, same)


@pytest.mark.filterwarnings("ignore:Near-identical")
def test_the_encoder_comes_from_the_verifiers_own_commit_and_a_second_push_leaves_no_stale_file(hub, base):
    first = parts_of(tuned(base))
    gallery = Gallery(load_embeddings("photos", encoder=base, num_workers=0), fpir=0.3)
    hub.add(
        "me/reid", {"pytorch_model.bin": b"old", "modules.json": b"[]", "notes/train_config.json": b"{}"}, private=True
    )
    publish("me/reid", **first, gallery=gallery)
    first["report"].push_to_hub("me/reid", name="other")
    held, searched = Verifier.from_pretrained("me/reid"), Gallery.from_pretrained("me/reid")
    assert run_card(card_of(hub))["identify"](["photos/item 3/0.png"]) == ["item 3"]

    small_models.save_vit("vit")
    second, before = parts_of(load_encoder("vit")), dict(hub.repositories["me/reid"].files)
    with pytest.raises(ValueError, match="holds a gallery of other weights"):
        publish("me/reid", **second)
    assert hub.repositories["me/reid"].files == before
    again = Gallery(load_embeddings("photos", encoder=second["encoder"], num_workers=0), fpir=0.3)
    with pytest.warns(COVEWarning, match="report called other .* withdrawn"):
        push = publish("me/reid", **second, gallery=again)
    assert set(hub.repositories["me/reid"].files) == {*push.files, "notes/train_config.json"}
    assert set(push.deleted) == set(before) - set(push.files) - {"notes/train_config.json"}
    about = ModelCard(card_of(hub)).data
    assert (about.library_name, about.base_model, len(about.eval_results)) == ("transformers", None, 1)
    assert "cove/other" not in card_of(hub)
    for each in (held, searched):
        first["verifier"].check_encoder(load_encoder(each.encoder))
    second["verifier"].check_encoder(load_encoder(Verifier.from_pretrained("me/reid").encoder))


def test_parts_of_other_weights_are_refused_before_anything_is_sent(hub, base):
    plain, other = parts_of(base), parts_of(tuned(load_encoder("acme/base", image_size=32)))
    for given in (
        other | {"report": plain["report"]},
        other | {"verifier": plain["verifier"]},
        {"report": plain["report"], "verifier": other["verifier"]},
    ):
        with pytest.raises(ValueError, match="has weights"):
            publish("me/reid", **given)
    with pytest.raises(ValueError, match="records no encoder"):
        publish("me/reid", encoder=base, verifier=Verifier(torch.eye(30)))
    with pytest.raises(ValueError, match="must be a Report, found str"):
        publish("me/reid", report="cove-output")
    assert not hub.paths("POST")


class Learner(Encoder):
    def training_step(self, batch, batch_idx):
        return -self(batch["inputs"]).std(dim=0).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


def test_a_checkpoints_report_goes_with_that_checkpoints_weights_alone(hub, base, cove):
    saver = ModelCheckpoint("run", "{epoch}", save_top_k=-1)
    write_photos(Path("train"), "uvwx", seed=2)
    data = IdentityDataModule("photos", train="train")
    trainer(COVECallback(far=0.1, metrics="eer"), saver, max_epochs=2).fit(Learner(base.backbone), data)
    last = load_encoder("acme/base", image_size=32, checkpoint="run/epoch=1.ckpt")
    small_models.save_sentences("text")
    for encoder in (last, base, load_encoder("acme/base", image_size=32), load_encoder("text")):
        with pytest.raises(ValueError, match="has other weights"):
            publish("me/reid", encoder=encoder, report=Report.load("run/epoch=0.ckpt"))
    larger = load_encoder("acme/base", image_size=64, checkpoint="run/epoch=1.ckpt")
    with pytest.raises(ValueError, match="image_size 32, not 64"):
        publish("me/reid", encoder=larger, report=Report.load("run/epoch=1.ckpt"))
    assert "and not its weights" in cove("push", "run/epoch=1.ckpt", "me/alone").err
    cove("push", "run/epoch=1.ckpt", "me/reid", "--encoder", "acme/base")
    assert "It measures the weights in this repository, with" in card_of(hub)
    cove("push", "run/epoch=0.ckpt", "me/reid")
    assert "which is not this repository's model" in card_of(hub)
    assert not ModelCard(card_of(hub)).data.eval_results
    assert torch.equal(load_encoder("me/reid").embed(PAIR), last.embed(PAIR))
    assert not any(b"cove_training_identities" in each for each in hub.repositories["me/reid"].files.values())


def test_a_plain_modules_report_goes_with_the_submodule_that_was_scored(hub, base):
    class Plain(LightningModule):
        def __init__(self):
            super().__init__()
            self.trunk, self.head = nn.Sequential(nn.Flatten(), nn.Linear(192, 16)), nn.Linear(16, 30)

        def validation_step(self, batch):
            self.head(self.trunk(batch[0]))

    module, callback = Plain(), COVECallback(far=0.1, embeddings="trunk")
    steps = transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()])
    trainer(callback).validate(module, DataLoader(ImageFolder("photos", steps), 16), verbose=False)
    with_head = load_encoder(nn.Sequential(module.trunk, module.head), transform=steps)
    with pytest.raises(ValueError, match="width 16, not 30"):
        publish("me/reid", encoder=with_head, report=callback.report)
    publish("me/reid", encoder=load_encoder(module.trunk, transform=steps), report=callback.report)
    assert len(ModelCard(card_of(hub)).data.eval_results) == 1


def test_a_second_push_keeps_the_users_own_files_and_base_model(hub, base):
    own = dict.fromkeys(("best.ckpt", "decision.onnx", "1_data/labels.csv", "vocab.csv", "photos.index.json"), b"mine")
    encoder = own_module(base)[0]
    publish("me/reid", encoder=encoder, base_model="acme/true")
    hub.add("me/reid", hub.repositories["me/reid"].files | own | {"onnx/model.onnx": b"the same"}, private=True)
    assert not publish("me/reid", encoder=encoder).deleted
    assert load_encoder("me/reid").embed(PAIR) == pytest.approx(encoder.embed(PAIR), abs=1e-4)
    assert set(publish("me/reid", encoder=base).deleted) == {"model.onnx", "onnx/model.onnx"}
    assert ModelCard(card_of(hub)).data.base_model == "acme/true"


def test_no_later_push_parts_a_verifier_from_its_encoder(hub, base):
    publish("me/reid", **parts_of(tuned(base)))
    before = dict(hub.repositories["me/reid"].files)
    with pytest.raises(ValueError, match="holds a verifier of other weights or options"):
        publish("me/reid", encoder=tuned(load_encoder("acme/base", image_size=64)))
    with pytest.raises(ValueError, match="would not work with the model"):
        publish("me/reid", verifier=parts_of(tuned(load_encoder("acme/base", image_size=32), 1))["verifier"])
    with pytest.raises(ValueError, match="has no weights"):
        publish("me/reid", encoder=load_encoder("trigrams"))
    assert hub.repositories["me/reid"].files == before


def test_a_change_of_running_statistics_counts_as_training_and_a_lower_precision_does_not(base):
    assert "tuned" not in load_encoder("acme/base").to(torch.bfloat16).description
    base.train()(base.preprocess(PAIR))
    assert base.description["tuned"]
    assert base.to(torch.bfloat16).description["tuned"]


def test_a_relative_folder_is_not_published_as_the_base_model(hub):
    from sentence_transformers import SentenceTransformer

    small_models.save_sentences("secret/text")
    model = SentenceTransformer("secret/text", device="cpu")
    Path("secret").rename("elsewhere")
    publish("me/texts", encoder=load_encoder(model))
    assert not any(b"secret" in content for content in hub.repositories["me/texts"].files.values())


def test_a_lone_report_names_its_encoder_and_is_no_result_of_another_model(hub, base):
    plain, other = parts_of(base), parts_of(tuned(load_encoder("acme/base", image_size=32)))
    publish("me/reid", encoder=other["encoder"])
    for parts, repository, phrase, results in (
        (plain, "me/reid", "acme/base, which is not this repository's model", 0),
        (plain, "me/empty", "acme/base, which is not this repository's model", 0),
        (other, "me/empty", "an encoder that was fine-tuned from acme/base.", 1),
        (other, "me/reid", "the model in this repository.", 1),
        (plain, "acme/base", "acme/base.", 1),
    ):
        parts["report"].push_to_hub(repository, name="shop")
        assert f"It measures {phrase}" in card_of(hub, repository).replace("\\", "")
        assert len(ModelCard(card_of(hub, repository)).data.eval_results or ()) == results
    with pytest.raises(FileNotFoundError, match="Its reports are named shop"):
        Report.load("me/reid")


def test_results_join_the_first_entry_and_outlast_a_save_by_the_library(hub):
    own = "- name: Finder\n  results:\n  - task: {type: retrieval} # mine\n"
    own += "    dataset: {type: k, name: K}\n    metrics: [{type: map, value: 0.5}]\n"
    repository = hub.add("me/reid", {"README.md": f"---\nmodel-index:\n{own}---\n".encode()})
    report = evaluate(torch.eye(40).repeat(2, 1), list(range(40)) * 2, far=0.1, draws=2)
    places = {"a": {"split": "test"}, "b": {"split": "test"}, "c": {"split": "dev", "config": "en"}}

    def push(name):
        replace(report, data={"name": "me/data", "repository": "me/data", **places[name]}).push_to_hub(
            "me/reid", name=name
        )

    for name in places:
        push(name)
    assert own in card_of(hub)
    repository.commit(repository.files | {"README.md": str(ModelCard(card_of(hub))).encode()})
    push("a")
    about = ModelCard(card_of(hub)).data
    found = [
        (each.metric_args["cove_report"], each.dataset_split, each.dataset_config) for each in about.eval_results[1:]
    ]
    assert (about.model_name, sorted(found)) == (
        "Finder",
        [("a", "test", None), ("b", "test", None), ("c", "dev", "en")],
    )


def test_a_failed_push_changes_nothing_and_a_dry_run_lists_all(hub, base, cove):
    parts = parts_of(base)
    parts["report"].save("out")
    parts["verifier"].save_pretrained("verifier")
    command = ["push", "me/reid", "--encoder", "acme/base", "--report", "out", "--verifier", "verifier"]
    listed = cove(*command, "--dry-run").out
    assert all(
        f"{name} (" in listed for name in ("model.safetensors", "cove/verifier.json", "cove/default/report.json")
    )
    assert not hub.paths("POST")
    hub.refusal, hub.outage_at = (403, "The storage is full"), "/commit/"
    assert "storage is full" in cove(*command, code=2).err
    assert "me/reid" not in hub.repositories
    hub.refusal = None
    cove(*command)
    assert json.loads(hub.repositories["me/reid"].files["cove/cove_encoder.json"])["image_size"] == 32


def test_a_verifier_of_an_earlier_release_finds_an_encoder_that_was_uploaded_by_hand(hub, base):
    parts = parts_of(tuned(base))
    pushed = parts["verifier"].push_to_hub("me/reid").files
    assert "verifier.json" in pushed
    assert "fine-tuned from acme/base" in card_of(hub).replace("\\", "")
    assert run_card(card_of(hub))["is_same"](*base.embed(PAIR))
    hub.repositories["me/reid"].commit({**pushed, **small_models.files_of(base.save_pretrained("saved"))})
    parts["verifier"].check_encoder(load_encoder(Verifier.from_pretrained("me/reid").encoder))
    moved = parts["verifier"].push_to_hub("me/reid")
    assert "verifier.json" in moved.deleted
    assert "cove/verifier.json" in moved.files


@pytest.mark.long
def test_weights_are_streamed_from_disk(hub):
    program = """
import sys, tracemalloc, timm
from cove_lightning import load_encoder, publish
encoder = load_encoder(timm.create_model("resnet50"))
publish("me/warm", encoder=load_encoder(timm.create_model("test_resnet")))
tracemalloc.start()
size = publish("me/large", encoder=encoder).sizes["model.safetensors"]
print(tracemalloc.get_traced_memory()[1] / size)
"""
    environment = os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": str(Path("home").resolve())}
    assert float(run_python("-c", program, env=environment).stdout) < 0.5

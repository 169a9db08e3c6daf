"""Encoders from models in memory, from a part of a checkpoint, and batches that are preprocessed already."""

from copy import deepcopy
from pathlib import Path

import pytest
import small_models
import timm
import torch
import transformers as tf
from sentence_transformers import SentenceTransformer
from torch import nn
from torchvision.transforms import Compose, RandomHorizontalFlip
from torchvision.transforms.functional import to_tensor

from cove_lightning import IdentityDataModule, Matching, Verifier, evaluate, hub_model, load_embeddings, load_encoder

pytestmark = pytest.mark.slow
IMAGES = small_models.images()
TEXTS = ["lost card", "where is the transfer that i sent", "pin"]


def thumbnail(image):
    return to_tensor(image.resize((4, 4)))


def net():
    return nn.Sequential(nn.Flatten(), nn.Linear(48, 8), nn.BatchNorm1d(8), nn.Dropout())


def of_timm(**arguments):
    return small_models.save_timm("model", **arguments), {}, IMAGES


def of_sentences():
    small_models.save_sentences("model", truncate_dim=12)
    return SentenceTransformer("model", device="cpu"), {}, TEXTS


def of_transformers(save, kind, samples):
    return save("model"), {"processor": kind.from_pretrained("model")}, samples


LIVE = {
    "timm": lambda: of_timm(name="test_resnet"),
    "timm with arguments": lambda: of_timm(name="test_vit", img_size=64, global_pool="avg"),
    "sentences": of_sentences,
    "text": lambda: of_transformers(small_models.save_bert, tf.AutoTokenizer, TEXTS),
    "image": lambda: of_transformers(small_models.save_vit, tf.AutoImageProcessor, IMAGES),
    "audio": lambda: of_transformers(small_models.save_speaker_model, tf.AutoFeatureExtractor, small_models.clips()),
}


@pytest.mark.parametrize("kind", LIVE)
def test_a_model_in_memory_embeds_as_from_its_folder_and_is_not_changed(kind):
    model, options, samples = LIVE[kind]()
    if kind == "timm with arguments" and not hasattr(timm.models._hub, "get_model_args"):  # older ones forget them
        with pytest.raises(ValueError, match="Give its `transform`"):
            load_encoder(model)
        return
    model.train()
    if hasattr(model, "config") and kind == "text":
        model.config.architectures = None

    def state():
        settings = (
            getattr(model, "pretrained_cfg", None)
            or next(each for each in model.modules() if isinstance(each, tf.PreTrainedModel)).config.to_dict()
        )
        return deepcopy((repr(model), settings, [each.training for each in model.modules()]))

    before, weights, random = state(), deepcopy(model.state_dict()), torch.get_rng_state()
    encoder, saved = load_encoder(model, **options), load_encoder("model")
    assert torch.equal(encoder.embed(samples), saved.embed(samples))
    assert state() == before
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)

    verifier = Verifier.from_samples(torch.eye(30), range(30), encoder=encoder)
    verifier.check_encoder(load_encoder(encoder.save_pretrained("again")))
    with pytest.raises(ValueError, match="in memory"):
        load_encoder(verifier.encoder)


def test_options_apply_and_wrappers_are_seen_through():
    model = small_models.save_timm("model", "test_resnet")
    options = {"image_size": (64, 32), "pooling": "max"}
    found = load_encoder(torch.compile(model, backend="eager"), **options).embed(IMAGES)
    assert torch.equal(found, load_encoder("model", **options).embed(IMAGES))
    model.fc = nn.Identity()
    assert torch.equal(load_encoder(model, **options).embed(IMAGES), found)
    with pytest.raises(ValueError, match="this ResNet embeds image, not text"):
        load_encoder(model, modality="text")


def test_a_timm_model_that_its_files_would_not_give_is_refused_and_then_taken_with_a_transform():
    model = timm.create_model("test_resnet", num_classes=0).eval()
    model.maxpool.stride = 1  # as re-identification does to keep more detail
    with pytest.raises(ValueError, match=r"changed after timm made it.*`transform`"):
        load_encoder(model)
    assert torch.equal(load_encoder(model, transform=to_tensor).embed(IMAGES[:1]), model(to_tensor(IMAGES[0])[None]))


def test_an_own_module_is_copied():
    module = net().train()
    encoder = load_encoder(module, transform=thumbnail)
    assert module.training
    embeddings = encoder.embed(IMAGES)
    assert torch.equal(embeddings, module.eval()(torch.stack(list(map(thumbnail, IMAGES)))))
    nn.init.zeros_(module[1].weight)
    assert torch.equal(encoder.embed(IMAGES), embeddings)


def test_a_prefix_picks_the_model_and_the_error_names_it(cove, monkeypatch):
    trained = nn.ModuleDict({"net": net(), "teacher": net(), "loss": nn.Linear(8, 5)}).eval()
    torch.save({"state_dict": trained.state_dict()}, "best.ckpt")
    given = {"transform": thumbnail, "checkpoint": "best.ckpt"}
    with pytest.raises(ValueError, match=r'such as loss.bias.*set `prefix="net."` or `prefix="teacher."`'):
        load_encoder(net(), **given)
    for prefix, name in (("net.", "net"), ("teacher", "teacher")):
        expected = load_encoder(trained[name], transform=thumbnail).embed(IMAGES)
        assert torch.equal(load_encoder(net(), prefix=prefix, **given).embed(IMAGES), expected)
    with pytest.raises(ValueError, match=r"under 'nett.' does not fit.*`prefix=\"net.\"`"):
        load_encoder(net(), prefix="nett", **given)
    with pytest.raises(ValueError, match=r"would go unused: 5, such as net.2.bias") as refusal:
        load_encoder(net()[:2], prefix="net.", **given)
    assert "`prefix=" not in str(refusal.value)

    own = f"{__name__}:net", f"{__name__}:thumbnail"
    encoder = load_encoder(own[0], transform=own[1], checkpoint="best.ckpt", prefix="teacher.")
    embeddings = torch.randn(40, 8, generator=torch.Generator().manual_seed(0))
    Verifier.from_samples(embeddings, range(40), encoder=encoder, far=0.1).save_pretrained("verifier")
    IMAGES[0].save("a.png")
    IMAGES[0].rotate(1).save("b.png")
    cove("verify", "--verifier", "verifier", "--encoder", own[0], "--transform", own[1], "a.png", "b.png")


def test_a_published_models_prefix_is_restored_from_its_description():
    small_models.save_timm("model", "test_resnet")
    trained = nn.ModuleDict({"trunk": timm.create_model("test_resnet", num_classes=0), "loss": nn.Linear(3, 3)})
    torch.save(trained.state_dict(), "best.pt")
    encoder = load_encoder("model", checkpoint="best.pt", prefix="trunk")
    assert torch.equal(load_encoder(encoder.description).embed(IMAGES), encoder.embed(IMAGES))


@pytest.mark.parametrize("kind", ["timm", "sentences", "text", "image", "audio"])
def test_embed_takes_a_preprocessed_batch(kind):
    _, options, samples = LIVE[kind]()
    encoder = load_encoder("model")
    given = [encoder.preprocess(samples)]
    if kind in ("text", "image"):
        given.append(options["processor"](samples, return_tensors="pt", **{"padding": True} if kind == "text" else {}))
    if kind == "text":
        with pytest.raises(ValueError, match="No prompt can be put before tokens"):
            load_encoder("model", probe_prompt="where ").embed(given[0], side="probe")
    for batch in given:
        torch.testing.assert_close(encoder.embed(batch, batch_size=2), encoder.embed(samples), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "batch",
    [torch.ones(2, 3, 8, 8), torch.ones(2, 3, 4, 4).byte(), torch.ones(3, 4, 4), {"input_ids": torch.ones(2, 3)}],
)
def test_a_batch_that_the_encoders_preprocessing_could_not_give_is_refused(batch):
    with pytest.raises(ValueError, match=r"own preprocessing gives torch.float32 of shape \(batch, 3, 4, 4\)"):
        load_encoder(net(), transform=thumbnail).embed(batch)


@pytest.mark.parametrize("given", [42, thumbnail, [net()], net(), (net(), thumbnail), torch.ones(3), b"model"])
def test_whatever_else_is_given_as_an_encoder_is_told_what_is_taken(given):
    embeddings, identities = hub_model(num_identities=40)
    Path("texts.csv").write_text("text,identity\na,1\nb,1\n")
    for call in (
        lambda: load_encoder(given),
        lambda: load_embeddings("texts.csv", encoder=given),
        lambda: evaluate(embeddings, identities, encoder=given),
        lambda: Verifier.from_samples(embeddings, identities).verify(["a"], ["b"], far=0.1, encoder=given),
        lambda: Matching(["a", "b", "c"], encoder=given),
        lambda: IdentityDataModule("texts.csv", encoder=given).val_dataloader(),
    ):
        with pytest.raises(ValueError, match="a SentenceTransformer, a timm model, a transformers model with"):
            call()


def test_options_that_do_not_belong_are_refused():
    bert = small_models.save_bert("model")
    for given, options, message in [
        (bert, {}, "needs its tokenizer"),
        ("model", {"transform": thumbnail}, "has its own preprocessing"),
        ("model", {"processor": object()}, "`processor` is for a transformers model in memory"),
        ("model", {"prefix": "net."}, "within a `checkpoint`"),
        (timm.create_model("test_resnet"), {"transform": to_tensor}, "1,000 class scores"),
        (net(), {"transform": Compose([RandomHorizontalFlip(), thumbnail])}, "`transform` is random"),
        (net(), {"transform": thumbnail, "image_size": 4}, "Leave `image_size` out"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_encoder(given, **options)

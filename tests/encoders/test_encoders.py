"""The other families, on small random models, and what all encoders share."""

import json
from functools import partial

import pytest
import safetensors.torch
import small_models as small
import timm
import torch
import transformers as tf
from small_models import LAYERS, SPEECH, SQUARE, TEXT, TEXTS, VISION, clips, images
from torchvision.transforms.functional import to_tensor

from cove_lightning import Encoder, Verifier, load_encoder

# One of the texts is too long on purpose.
pytestmark = [pytest.mark.usefixtures("no_gradients"), pytest.mark.filterwarnings("ignore:Inputs that are cut")]
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
CROPPED = {"size": {"shortest_edge": 32}, "crop_size": SQUARE}
TOWERS = {"text_config": TEXT, "vision_config": VISION}


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def assert_same(encoder, samples, embed_one):
    torch.testing.assert_close(
        encoder.embed(samples), torch.cat([embed_one(each) for each in samples]), atol=1e-5, rtol=1e-4
    )


def first_token(model, pixels):
    return model.base_model(pixels).last_hidden_state[:, 0]


def pooled(model, pixels):
    return model.base_model(pixels).pooler_output.flatten(1)


def features(output):
    return getattr(output, "pooler_output", output)  # transformers 4 returns the tensor itself


def projected(model, pixels):
    return features(model.get_image_features(pixels))


def unmasked_first_token(model, pixels):
    model.config.mask_ratio = 0.0
    return first_token(model, pixels)


IMAGE_FAMILIES = {
    "vit": (tf.ViTForImageClassification, VISION, first_token),
    "deit": (tf.DeiTForImageClassification, VISION, first_token),
    "dinov2_with_registers": (tf.Dinov2WithRegistersModel, VISION, pooled),
    "vit_mae": (tf.ViTMAEModel, VISION, unmasked_first_token),
    "convnext": (tf.ConvNextForImageClassification, STAGES | {"num_stages": 2}, pooled),
    "convnextv2": (tf.ConvNextV2Model, STAGES | {"num_stages": 2}, pooled),
    "regnet": (tf.RegNetModel, STAGES | {"groups_width": 8}, pooled),
    "swin": (
        tf.SwinModel,
        {"image_size": 32, "embed_dim": 8, "depths": [1], "num_heads": [1], "window_size": 4},
        pooled,
    ),
    "clip": (tf.CLIPModel, TOWERS | {"projection_dim": 12}, projected),
    "siglip": (tf.SiglipModel, TOWERS, projected),
}


@pytest.mark.parametrize("family", IMAGE_FAMILIES)
@pytest.mark.slow
def test_image_families(tmp_path, family):
    kind, settings, output = IMAGE_FAMILIES[family]
    processor = tf.CLIPImageProcessor(**CROPPED) if family == "clip" else tf.ViTImageProcessor(size=SQUARE)
    model = small.save(tmp_path, kind, kind.config_class(**settings), processor)
    encoder = load_encoder(tmp_path)
    assert_same(encoder, images(), lambda image: output(model, processor(image, return_tensors="pt").pixel_values))
    larger = load_encoder(tmp_path, image_size=64)
    assert larger.preprocess(images()).shape == (3, 3, 64, 64)
    assert larger.embed(images()).shape == encoder.embed(images()).shape


@pytest.mark.parametrize(
    "family", ["bert", "roberta", "xlm-roberta", "mpnet", "albert", "distilbert", "electra", "deberta-v2", "modernbert"]
)
def test_text_families_average_the_real_tokens(tmp_path, family):
    tokenizer = small.tokenizer()
    config = tf.AutoConfig.for_model(family, **TEXT | {"max_position_embeddings": 66})
    model = small.save(tmp_path, tf.AutoModelForMaskedLM.from_config, config, tokenizer).base_model
    assert_same(
        load_encoder(tmp_path),
        TEXTS,
        lambda text: model(**tokenizer(text, truncation=True, return_tensors="pt")).last_hidden_state.mean(1),
    )


@pytest.mark.parametrize(("kind", "padding"), [(tf.CLIPModel, False), (tf.SiglipModel, "max_length")])
def test_text_towers(tmp_path, kind, padding):
    tokenizer = small.tokenizer()
    model = small.save(tmp_path, kind, kind.config_class(**TOWERS), tokenizer)

    def embed(text):
        return features(
            model.get_text_features(**tokenizer(text, padding=padding, truncation=True, return_tensors="pt"))
        )

    assert_same(load_encoder(tmp_path, modality="text"), TEXTS, embed)


@pytest.mark.parametrize("kind", [tf.WavLMForXVector, tf.Wav2Vec2ForXVector, tf.HubertModel, tf.WavLMModel])
def test_speech_families_keep_a_speaker_head(tmp_path, kind):
    extractor, speaker = tf.Wav2Vec2FeatureExtractor(), "XVector" in kind.__name__
    head = {"tdnn_dim": (8,) * 5, "xvector_output_dim": 6} if speaker else {}
    model = small.save(tmp_path, kind, kind.config_class(**SPEECH | head | {"initializer_range": 0.5}), extractor)

    def embed(clip):
        output = model(**extractor(clip["array"], sampling_rate=16_000, return_tensors="pt"))
        return output.embeddings if speaker else output.last_hidden_state.mean(1)

    encoder, shortest = load_encoder(tmp_path), 5200 if speaker else 400
    assert_same(encoder, clips(), embed)
    clip = clips()[0]
    assert encoder.embed([clip | {"array": clip["array"][:shortest]}]).isfinite().all()
    with pytest.raises(ValueError, match=r"sample 0: it lasts .* and the model needs"):
        encoder.embed([clip | {"array": clip["array"][: shortest - 1]}])


def test_a_timm_clip_keeps_its_projection_and_has_gelu_only_as_the_paper_ran_it(tmp_path):
    model = small.save_timm(tmp_path, "vit_base_patch16_clip_224.openai", embed_dim=24, depth=1)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with pytest.warns(UserWarning, match="QuickGELU. That is how the paper ran them"):
        paper = load_encoder(tmp_path, pooling="pooled")
    default = load_encoder(tmp_path)
    assert [each.description["architecture"] for each in (paper, default)] == [
        "vit_base_patch16_clip_224",
        "vit_base_patch16_clip_quickgelu_224",
    ]
    assert_same(paper, images(), lambda image: model.forward_features(transform(image)[None])[:, 0])
    assert (default.embed(images()).shape[1], paper.embed(images()).shape[1]) == (512, 24)


def test_a_timm_dinov2_runs_at_another_size(tmp_path):
    small.save_timm(tmp_path / "model", "vit_small_patch14_dinov2.lvd142m", embed_dim=12, depth=1, init_values=1.0)
    encoder = load_encoder(tmp_path / "model", image_size=224, crop=0.875)
    model = small.create_timm(tmp_path / "model", img_size=224).eval()
    transform = timm.data.create_transform(224, interpolation="bicubic", crop_pct=0.875)
    assert_same(encoder, images(), lambda image: model(transform(image)[None]))
    torch.testing.assert_close(
        load_encoder(encoder.save_pretrained(tmp_path / "saved")).embed(images()), encoder.embed(images())
    )


def test_a_timm_name_that_borrows_weights_builds_its_own_architecture(tmp_path, hub, monkeypatch):
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, embed_dim=24, depth=1))
    small.save_timm(tmp_path / "model", "vit_base_patch32_clip_224.openai")
    hub.add(
        "timm/vit_base_patch32_clip_224.openai",
        {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()},
    )
    encoder = load_encoder("vit_base_patch32_clip_quickgelu_224.openai")
    expected = timm.create_model("vit_base_patch32_clip_quickgelu_224.openai", pretrained=True).eval()
    torch.testing.assert_close(
        encoder.embed(images()[:1]), expected(encoder.preprocess(images()[:1])), atol=1e-4, rtol=1e-4
    )
    assert "quickgelu" in encoder.description["name"]


@pytest.mark.parametrize(
    ("save", "samples", "options"),
    [
        (small.save_vit, images(), {"pooling": "mean", "image_size": 48}),
        (lambda folder: small.save_timm(folder, "test_resnet"), images(), {"image_size": 48}),
        (small.save_bert, TEXTS, {"pooling": "cls", "prompt": "find "}),
        (small.save_wav2vec2, clips(), {"pooling": "max"}),
    ],
)
@pytest.mark.slow
def test_a_tuned_encoder_saves_and_is_known_by_its_weights(tmp_path, save, samples, options):
    save(tmp_path / "model")
    state = torch.get_rng_state()
    original, tuned = load_encoder(tmp_path / "model", **options), load_encoder(tmp_path / "model", **options)
    assert original.description == tuned.description
    list(tuned.parameters())[3].add_(0.1)
    verifier = Verifier(tuned.embed(samples), encoder=tuned)
    again = load_encoder(tuned.save_pretrained(tmp_path / "tuned"))
    assert torch.equal(again.embed(samples), tuned.embed(samples))
    assert torch.equal(state, torch.get_rng_state())
    verifier.check_encoder(again)
    with pytest.raises(ValueError, match="weights"):
        verifier.check_encoder(original)


def test_a_revision_picks_the_commit_that_is_recorded(tmp_path, hub):
    small.save_timm(tmp_path / "model", "test_resnet")
    files = {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()}
    repository = hub.add("me/model", files)
    config = json.loads(files["config.json"])
    config["pretrained_cfg"]["crop_pct"] = 0.5
    commit = repository.commit(files | {"config.json": json.dumps(config).encode()}, ref="tight")
    found = load_encoder("me/model", revision="tight").description
    assert (found["revision"], found["commit"], found["preprocessing"]["crop_pct"]) == ("tight", commit, 0.5)
    assert load_encoder("me/model").description["commit"] == repository.refs["main"]
    with pytest.raises(ValueError, match="no such model could be fetched from the Hub at the revision other"):
        load_encoder("me/model", revision="other")


def test_a_file_that_fails_to_arrive_is_not_taken_for_absent(tmp_path, hub):
    small.save_bert(tmp_path / "model")
    (tmp_path / "model" / "modules.json").write_text("[]")
    hub.add("me/model", {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()})
    hub.forbidden = {"modules.json"}
    with pytest.raises(ValueError, match=r"modules\.json of me/model could not be fetched: the Hub refused \(HTTP 403"):
        load_encoder("me/model")


def test_lower_precision_is_close_and_recorded(tmp_path):
    small.save_timm(tmp_path, "test_resnet")
    full, half = load_encoder(tmp_path), load_encoder(tmp_path, precision="bf16")
    assert torch.cosine_similarity(full.embed(images()), half.embed(images())).min() > 0.99
    assert not torch.equal(full.embed(images()), half.embed(images()))
    assert half.description["precision"] == "bf16-mixed"


def test_random_weights_and_senseless_options_are_refused(tmp_path):
    small.save_vit(tmp_path)
    for options, message in [
        ({"pooling": "pooled"}, "would be random"),
        ({"pooling": "sum"}, "must be one of cls, mean"),
        ({"modality": "text"}, "embeds image, not text"),
        ({"prompt": "query: "}, "prompt is for text"),
        ({"revision": "main"}, "has no revisions"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_encoder(tmp_path, **options)
    small.edit_json(tmp_path / "config.json", num_hidden_layers=2)
    with pytest.raises(ValueError, match="no trained values"):
        load_encoder(tmp_path)


def test_unsupported_models_get_a_message(tmp_path):
    with pytest.raises(ValueError, match=r"no config\.json"):
        load_encoder(tmp_path)
    small.save(tmp_path / "gpt2", tf.GPT2Model, tf.GPT2Config(n_embd=8, n_head=1, n_layer=1))
    with pytest.raises(ValueError, match=r"model type gpt2.*wrap your own module"):
        load_encoder(tmp_path / "gpt2")
    small.save(tmp_path / "bare", tf.BertModel, tf.BertConfig(**LAYERS))
    with pytest.raises(ValueError, match="no tokenizer files"):
        load_encoder(tmp_path / "bare")


def test_remote_code_runs_only_on_request(tmp_path, monkeypatch):
    monkeypatch.setattr(tf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, sign = tmp_path / "model", tmp_path / "ran"
    small.save_vit(folder)
    small.edit_json(
        folder / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    )
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(sign)!r}, 'w').close()\n"
        "class Config(transformers.ViTConfig):\n    model_type = 'own'\n"
        "class Model(transformers.ViTModel):\n    config_class = Config\n"
    )
    with pytest.raises(ValueError, match="trust_remote_code"):
        load_encoder(folder, modality="image", pooling="cls")
    assert not sign.exists()
    small.save(folder / "weights", tf.ViTModel, tf.ViTConfig(**VISION)).save_pretrained(
        folder / "weights", save_original_format=False
    )
    (folder / "weights" / "model.safetensors").replace(folder / "model.safetensors")
    assert load_encoder(folder, modality="image", pooling="cls", trust_remote_code=True).embed(images()).shape == (
        3,
        16,
    )
    assert sign.exists()


def test_a_users_own_module():
    model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten(), torch.nn.Dropout())
    encoder = Encoder(model, transform=to_tensor).train()
    assert_same(encoder, images(), lambda image: model[:2](to_tensor(image)[None]))
    assert model.training
    with pytest.raises(ValueError, match=r"found \(1, 3, 2, 2\). Pool"):
        Encoder(model[0], transform=to_tensor).embed(images())


@pytest.mark.parametrize("library", ["timm", "sentence-transformers"])
def test_weights_that_a_library_would_leave_random_are_refused(tmp_path, library):
    if library == "timm":
        small.save_timm(tmp_path / "model", "test_resnet")
    else:
        from sentence_transformers import SentenceTransformer

        small.save_bert(tmp_path / "bert")
        SentenceTransformer(str(tmp_path / "bert")).save_pretrained("model", create_model_card=False)
        with pytest.raises(ValueError, match="no text for the prompt 'query'"):
            load_encoder("model", prompt="query")
    load_encoder("model")
    weights = safetensors.torch.load_file("model/model.safetensors")
    lost = next(name for name in weights if name.endswith(("conv2.weight", "query.weight")))
    safetensors.torch.save_file(
        {name: each.clone() for name, each in weights.items() if name != lost}, "model/model.safetensors"
    )
    with pytest.raises(ValueError, match="no trained values for 1 weight,"):
        load_encoder("model")


def test_a_tuned_clip_gives_features_and_not_class_scores(tmp_path):
    small.save_timm(tmp_path, "vit_base_patch32_clip_224.laion2b", embed_dim=24, depth=1, num_classes=5)
    assert load_encoder(tmp_path).embed(images()).shape == (3, 24)


@pytest.mark.parametrize("change", [{"do_rescale": False}, {"rescale_factor": 0.5}])
def test_other_preprocessing_is_another_encoder(tmp_path, change):
    small.save_vit(tmp_path)
    verifier = Verifier(torch.eye(16), encoder=load_encoder(tmp_path))
    small.edit_json(tmp_path / "preprocessor_config.json", **change)
    with pytest.raises(ValueError, match="preprocessing"):
        verifier.check_encoder(load_encoder(tmp_path))


def test_inputs_follow_weights_that_were_moved_alone():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    assert Encoder(model.to("meta"), transform=to_tensor).embed(images()[:1]).is_meta

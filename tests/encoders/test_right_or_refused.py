"""Models that a plain load embeds otherwise than their makers do, and the verifiers that were calibrated on that."""

import json
import shutil
import string
from functools import partial
from pathlib import Path

import huggingface_hub.constants
import pytest
import small_models as small
import timm
import torch
import transformers as tf
from small_models import SQUARE, TEXT, VISION, assert_embeds, images
from tokenizers import Tokenizer
from tokenizers.models import BPE
from tokenizers.normalizers import Replace

from cove_lightning import Verifier, load_encoder
from cove_lightning.encoders import loading
from cove_lightning.encoders.cache import EmbeddingCache

TEXTS = ["Lost Card", "where is THE transfer", "pin"]
KEPT = "keeps the embedding with which the verifier was calibrated"
THIN = {"embed_dim": 24, "depth": 1, "num_heads": 2}
pytestmark = pytest.mark.filterwarnings("ignore:This encoder is switched from decoding")


def released(name, library="transformers", **options):
    """The description that release 0.1 gave for this call."""
    with pytest.warns(UserWarning, match=KEPT):
        return small.as_released(
            loading._load(loading._Model(name, None, None), None, loading_1_record={"library": library}, **options)
        )


def assert_kept(recorded, samples, embed_one):
    with pytest.warns(UserWarning, match=KEPT):
        encoder = load_encoder(recorded)
    assert_embeds(encoder, samples, embed_one)
    assert encoder.description["loading"] == 1
    return encoder


def states(model, text, tokenizer=None):
    tokens = (tokenizer or small.tokenizer())(text, truncation=True, return_tensors="pt")
    return model.base_model(**tokens).last_hidden_state[0]


def save_sentence_model(folder, base, pooling="cls", **options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    model = SentenceTransformer(modules=[Transformer(base), Pooling(16, pooling)], device="cpu", **options)
    model.save_pretrained(folder, create_model_card=False)
    return model


def test_siglip_2_is_given_lower_case_and_a_stored_verifier_is_not():
    words = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *string.ascii_letters]
    letters = Tokenizer(BPE({word: index for index, word in enumerate(words)}, [], unk_token="<unk>"))
    letters.normalizer = Replace(" ", "▁")
    tokenizer = tf.GemmaTokenizerFast(tokenizer_object=letters, model_input_names=["input_ids"])
    tokenizer.padding_side = "right"
    model = small.save("model", tf.SiglipModel, tf.SiglipConfig(text_config=TEXT, vision_config=VISION), tokenizer)

    def embed(text):
        tokens = tokenizer(text, padding="max_length", max_length=64, return_tensors="pt")
        return model.text_model(tokens.input_ids).pooler_output

    encoder, recorded = load_encoder("model", modality="text"), released("model", modality="text")
    assert_embeds(encoder, TEXTS, lambda text: embed(text.lower()))
    old = assert_kept(recorded, TEXTS, embed)
    assert len({EmbeddingCache("cache", each, each.description).folder for each in (old, encoder)}) == 2
    assert_kept(old.description, TEXTS, embed)

    verifier = Verifier(torch.eye(16), encoder=recorded)
    with pytest.raises(ValueError, match=r"load_encoder\(verifier\.encoder\)"):
        verifier.check_encoder(encoder)
    assert_embeds(encoder, TEXTS, lambda text: embed(text.lower()))
    moved = shutil.move("model", "moved")
    verifier.check_encoder(assert_kept({**verifier.encoder, "name": moved}, TEXTS, embed))


@pytest.mark.parametrize("lost", ["modules.json", "1_Pooling/config.json", "sentence_bert_config.json"])
@pytest.mark.slow
def test_offline_a_file_that_was_never_fetched_is_not_absent(hub, go_offline, lost):
    model = small.save_bert("bert")
    save_sentence_model("model", "bert")
    hub.add("me/model", small.files_of("model"))
    hub.add("me/plain", small.files_of("bert"))
    online = [load_encoder(name).description for name in ("me/model", "me/plain")]
    go_offline()
    assert [load_encoder(name).description for name in ("me/model", "me/plain")] == online
    assert_embeds(load_encoder(online[0]), TEXTS, lambda text: states(model, text)[0])

    cached = Path("hub-cache/models--me--model")
    (cached / "snapshots" / online[0]["commit"] / lost).unlink()
    with pytest.raises(ValueError, match=f"{lost} of me/model is not in the cache"):
        load_encoder("me/model")
    # A cache that another library filled has no list of the files.
    shutil.rmtree(cached / "cove-listings")
    with pytest.raises(ValueError, match=r"was never fetched|but not the modules\.json"):
        load_encoder("me/model")


def test_offline_without_a_list_an_image_model_loads_with_a_warning_and_a_text_model_does_not(hub, go_offline):
    for name, save in (("vit", small.save_vit), ("bert", small.save_bert)):
        save(name)
        hub.add(f"me/{name}", small.files_of(name))
        for file in small.files_of(name):
            huggingface_hub.HfApi().hf_hub_download(f"me/{name}", file)
    go_offline()
    with pytest.warns(UserWarning, match="cannot be listed offline"):
        assert torch.equal(load_encoder("me/vit").embed(images()), load_encoder("vit").embed(images()))
    with pytest.raises(ValueError, match=r"modules\.json of me/bert was never fetched"):
        load_encoder("me/bert")


@pytest.mark.parametrize("library", ["transformers", "sentence-transformers"])
def test_own_code_for_a_stock_type_is_never_passed_over(monkeypatch, tmp_path, library):
    monkeypatch.setattr(tf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    # transformers would remember this class for every later model of the type.
    monkeypatch.setattr(tf.AutoModel._model_mapping, "_extra_content", {})
    model, folder = small.save_bert("bert"), "bert" if library == "transformers" else "model"
    save_sentence_model("model", "bert", "mean")
    small.edit_json(Path(folder, "config.json"), auto_map={"AutoModel": "negated.Model"})
    Path(folder, "negated.py").write_text(
        "import transformers\nclass Model(transformers.BertModel):\n"
        "    def forward(self, **inputs):\n        output = super().forward(**inputs)\n"
        "        output.last_hidden_state = -output.last_hidden_state\n        return output\n"
    )
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        load_encoder(folder)
    recorded = released(folder, library)
    stock = assert_kept(recorded, TEXTS, lambda text: states(model, text).mean(0))
    trusted = load_encoder(folder, trust_remote_code=True)
    assert_embeds(trusted, TEXTS, lambda text: -states(model, text).mean(0))
    assert len({EmbeddingCache("cache", each, each.description).folder for each in (stock, trusted)}) == 2
    with pytest.warns(UserWarning, match="does not record whether"):
        Verifier(torch.eye(16), encoder=recorded).check_encoder(trusted)


def with_head():
    small.add_weights("model", **{"linear.weight": torch.ones(4, 16)})


def as_cross_encoder():
    small.save("model", tf.BertForSequenceClassification, tf.BertConfig(**TEXT, num_labels=1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_head, r"would go unused: 1, such as linear\.weight"),
        (lambda: torch.save({}, "model/projection.pt"), r"weights in projection\.pt"),
        (lambda: Path("model/README.md").write_text("---\ntags:\n- splade\n---\n"), "SPLADE"),
        (as_cross_encoder, "cross-encoder"),
    ],
)
def test_a_head_that_would_go_unused_is_refused_unless_an_output_is_chosen(change, message):
    small.save_bert("model")
    change()
    with pytest.raises(ValueError, match=message):
        load_encoder("model")
    model = tf.AutoModel.from_pretrained("model")
    assert_kept(released("model"), TEXTS, lambda text: states(model, text).mean(0))
    with pytest.warns(UserWarning, match=message):
        load_encoder("model", pooling="mean")


@pytest.mark.parametrize(
    ("save", "name"),
    [
        (small.save_bert, "bert.encoder.layer.0.attention.self.query.lora_A.weight"),
        (partial(small.save_timm, name="test_resnet"), "conv1.lora_A.weight"),
    ],
)
def test_an_adapter_inside_a_checkpoint_is_refused_under_any_pooling(save, name):
    save("model")
    small.add_weights("model", **{name: torch.ones(2, 16)})
    with pytest.raises(ValueError, match="Merge the adapter"):
        load_encoder("model", pooling="mean")


def test_projections_of_image_models_are_not_dropped():
    small.save_timm("timm", "test_resnet")
    small.add_weights("timm", **{"neck.weight": torch.ones(2, 96)})
    with pytest.raises(ValueError, match=r"neck\.weight"):
        load_encoder("timm")
    kind = tf.CLIPVisionModelWithProjection
    small.save("clip", kind, tf.CLIPVisionConfig(**VISION), tf.ViTImageProcessor(size=SQUARE))
    with pytest.raises(ValueError, match="visual_projection"):
        load_encoder("clip", modality="image", pooling="pooled")


@pytest.mark.parametrize("kind", ["SparseEncoder", "CrossEncoder", "ColBERT"])
def test_the_other_kinds_of_sentence_transformers_are_refused(kind):
    small.save_bert("bert")
    save_sentence_model("model", "bert")
    small.edit_json(Path("model/config_sentence_transformers.json"), model_type=kind)
    with pytest.raises(ValueError, match=f"is a {kind} model"):
        load_encoder("model")


def by_timm(model):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return lambda image: model.eval()(transform(image)[None])


@pytest.mark.parametrize(
    ("name", "sizes", "makers"),
    [
        ("vit_small_patch16_dinov3.lvd1689m", THIN, {"global_pool": "token"}),
        ("vit_pe_core_base_patch16_224.fb", THIN | {"embed_dim": 32}, {}),
        ("convnext_large_mlp.clip_laion2b_ft_320", {"depths": [1] * 4, "dims": [8] * 4, "head_hidden_size": 8}, {}),
        ("vit_base_patch32_clip_224.metaclip_400m", THIN, {"act_layer": "quick_gelu"}),
    ],
)
@pytest.mark.slow
def test_timm_models_give_their_makers_output(name, sizes, makers):
    if not timm.is_model(name):
        pytest.skip(f"timm {timm.__version__} has no {name}")
    model = small.save_timm("model", name, **sizes)
    # Trained weights are large enough for the activation and the image to matter.
    small.add_weights("model", **{key: torch.randn_like(each) / 3 for key, each in model.state_dict().items()})
    create = partial(small.create_timm, "model")
    encoder, samples = load_encoder("model"), images()[:2]
    assert_embeds(encoder, samples, by_timm(create(**makers)))
    assert torch.equal(load_encoder(encoder.save_pretrained("saved")).embed(samples), encoder.embed(samples))
    before = by_timm(create() if "metaclip" in name else create(num_classes=0))
    old = assert_kept(released("model", "timm"), samples, before)
    assert abs(old.embed(samples).sum() - encoder.embed(samples).sum()) > 1e-3


def test_every_checkpoint_that_timm_marks_as_quickgelu_has_the_twin_that_is_looked_for():
    names = set(timm.list_pretrained())
    marked = [name for name in names if "QuickGELU" in str(timm.get_pretrained_cfg(name).notes)]
    assert len(marked) >= 30
    assert {name.replace("_clip_", "_clip_quickgelu_") for name in marked if "quickgelu" not in name} <= names


def test_timm_names_that_are_hosted_elsewhere_load(hub, monkeypatch):
    sizes = {"growth_rates": [8] * 2, "num_blocks_list": [1] * 2, "is_downsample_block": (None, True)}
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, **sizes))
    model = small.save_timm("model", "rdnet_tiny.nv_in1k")
    model.reset_classifier(0)
    repository = hub.add(
        "naver-ai/rdnet_tiny.nv_in1k", {"model.safetensors": small.files_of("model")["model.safetensors"]}
    )
    encoder = load_encoder("rdnet_tiny.nv_in1k")
    assert_embeds(encoder, images()[:2], by_timm(model))
    assert load_encoder(encoder.description).description["commit"] == repository.refs["main"]


def test_a_timm_name_with_only_a_url_loads_from_torchs_cache(monkeypatch, tmp_path):
    name = "legacy_seresnet18.in1k"
    model, path = timm.create_model(name), tmp_path / "hub/checkpoints" / Path(timm.get_pretrained_cfg(name).url).name
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    path.parent.mkdir(parents=True)
    torch.save(model.state_dict(), path)
    model.reset_classifier(0)
    assert_embeds(load_encoder(name), images()[:2], by_timm(model))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (tf.IJepaModel, VISION),
        (tf.Swinv2Model, {"image_size": 32, "embed_dim": 8, "depths": [1], "num_heads": [1], "window_size": 4}),
    ],
)
def test_models_without_a_class_token_average_every_patch_and_refuse_cls(kind, settings):
    processor = tf.ViTImageProcessor(size=SQUARE)
    model = small.save("model", kind, kind.config_class(**settings), processor)

    def patches(image):
        return model(**processor(image, return_tensors="pt")).last_hidden_state[0]

    assert_embeds(load_encoder("model", pooling="mean"), images(), lambda image: patches(image).mean(0))
    assert_kept(released("model", pooling="mean"), images(), lambda image: patches(image)[1:].mean(0))
    with pytest.raises(ValueError, match="no class token"):
        load_encoder("model", pooling="cls")
    assert_kept(released("model", pooling="cls"), images(), lambda image: patches(image)[0])


@pytest.mark.parametrize(
    ("kind", "leading"), [(tf.ViTModel, 1), (tf.DeiTModel, 2), (tf.Dinov2WithRegistersModel, 5), (tf.DINOv3ViTModel, 1)]
)
def test_learnt_tokens_are_left_out_of_the_mean(kind, leading):
    processor = tf.ViTImageProcessor(size=SQUARE)
    model = small.save("model", kind, kind.config_class(**VISION), processor)
    encoder = load_encoder("model", pooling="mean")
    assert "leading_tokens" not in encoder.description["preprocessing"]
    assert_embeds(
        encoder,
        images(),
        lambda image: model(**processor(image, return_tensors="pt")).last_hidden_state[0, leading:].mean(0),
    )


def test_a_decoder_pools_its_last_token_and_refuses_cls():
    tokenizer, config = small.tokenizer(), tf.Qwen3Config(**TEXT, num_key_value_heads=1, head_dim=8)
    tokenizer.padding_side = "left"
    model = small.save("bare", tf.Qwen3ForCausalLM, config, tokenizer)
    library = save_sentence_model("model", "bare", "lasttoken", prompts={"query": "find ", "document": ""})
    assert_embeds(load_encoder("bare", modality="text", pooling="lasttoken"), TEXTS, lambda t: states(model, t)[-1])
    encoder = load_encoder("model", probe_prompt="query", reference_prompt="document")
    assert_embeds(encoder, TEXTS, library.encode_query, side="probe")
    assert_embeds(encoder, TEXTS, library.encode_document, side="reference")
    for name in ("bare", "model"):
        with pytest.raises(ValueError, match="lasttoken"):
            load_encoder(name, modality="text", pooling="cls")


def test_bare_t5_embeds_with_its_encoder():
    config = tf.T5Config(vocab_size=64, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    model = small.save("model", tf.T5ForConditionalGeneration, config, small.tokenizer())
    assert_embeds(load_encoder("model"), TEXTS, lambda text: states(model.encoder, text).mean(0))


def test_camembert_cuts_a_long_text_to_its_positions():
    tokenizer = small.tokenizer()
    tokenizer.model_max_length = 10**6
    model = small.save("bare", tf.CamembertModel, tf.CamembertConfig(**TEXT), tokenizer)
    save_sentence_model("model", "bare", "mean")
    tokenizer.model_max_length = 63
    for name in ("bare", "model"):
        assert_embeds(load_encoder(name), small.TEXTS, lambda text: states(model, text, tokenizer).mean(0))


@pytest.mark.parametrize("family", ["siglip", "deberta-v2"])
def test_tokenizers_that_are_only_a_sentencepiece_file_load(family):
    import sentencepiece

    config = (
        tf.SiglipConfig(text_config=TEXT, vision_config=VISION) if family == "siglip" else tf.DebertaV2Config(**TEXT)
    )
    model = small.save("model", tf.AutoModel.from_config, config)
    file, kind = ("spiece", "SiglipTokenizer") if family == "siglip" else ("spm", "DebertaV2Tokenizer")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*TEXTS, string.ascii_lowercase]),
        model_prefix=f"model/{file}",
        vocab_size=36,
        minloglevel=2,
    )
    Path("model/tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind}))
    tokenizer = tf.AutoTokenizer.from_pretrained("model")

    def embed(text):
        if family != "siglip":
            return states(model, text, tokenizer).mean(0)
        tokens = tokenizer(text, padding="max_length", max_length=64, return_tensors="pt")
        return model.text_model(**tokens).pooler_output

    assert_embeds(load_encoder("model", modality="text"), TEXTS, embed)


def test_a_sentence_transformers_clip_embeds_images_too():
    from sentence_transformers import SentenceTransformer

    pixels = tf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE)
    config = tf.CLIPConfig(text_config=TEXT, vision_config=VISION, projection_dim=12)
    small.save("model/0_CLIPModel", tf.CLIPModel, config, tf.CLIPProcessor(pixels, small.tokenizer()))
    module = {"idx": 0, "name": "0", "path": "0_CLIPModel", "type": "sentence_transformers.models.CLIPModel"}
    Path("model/modules.json").write_text(json.dumps([module]))
    library = SentenceTransformer("model", device="cpu")
    assert_embeds(load_encoder("model", modality="image"), images(), library.encode)
    assert_embeds(load_encoder("model"), TEXTS, library.encode)

"""Real weights, against each library's own documented way of embedding one input."""

import os

import pytest
import timm
import torch
import transformers as tf
from small_models import TEXTS, assert_embeds, clips, images

from cove_lightning import load_encoder

# Some of the texts are too long on purpose.
pytestmark = [pytest.mark.download, pytest.mark.filterwarnings("ignore:Inputs that are cut")]
live = pytest.mark.skipif(not os.environ.get("COVE_LIVE_MODELS"), reason="set COVE_LIVE_MODELS=1 to download 2 GB")
SENTENCES = ["A Photo of the Eiffel Tower", "WHERE IS MY CARD?", "two dogs play in the snow"]


def by_timm(name):
    model = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return lambda image: model(transform(image)[None])


def by_transformers(pick):
    def build(name):
        model, processor = tf.AutoModel.from_pretrained(name), tf.AutoImageProcessor.from_pretrained(name)
        return lambda image: pick(model(**processor(images=image, return_tensors="pt")))

    return build


def by_sentence_transformers(name):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name, device="cpu")
    return lambda text: model.encode([text], convert_to_tensor=True)


def by_wav2vec2(name):
    model, extractor = tf.AutoModel.from_pretrained(name), tf.AutoFeatureExtractor.from_pretrained(name)
    return lambda clip: model(
        **extractor(clip["array"], sampling_rate=16_000, return_tensors="pt")
    ).last_hidden_state.mean(1)


def by_whisper(name):
    model, extractor = tf.WhisperModel.from_pretrained(name), tf.AutoFeatureExtractor.from_pretrained(name)

    def embed(clip):
        features = extractor(clip["array"], sampling_rate=16_000, return_tensors="pt").input_features
        return model.encoder(features).last_hidden_state[:, : len(clip["array"]) // 320].mean(1)

    return embed


MODELS = {
    "timm/resnet18.a1_in1k": (by_timm, images),
    "microsoft/resnet-50": (by_transformers(lambda output: output.pooler_output.flatten(1)), images),
    "google/vit-base-patch16-224": (by_transformers(lambda output: output.last_hidden_state[:, 0]), images),
    "facebook/dinov2-small": (by_transformers(lambda output: output.pooler_output), images),
    "sentence-transformers/all-MiniLM-L6-v2": (by_sentence_transformers, lambda: [*TEXTS, "word " * 400]),
    "facebook/wav2vec2-base-960h": (by_wav2vec2, clips),
    "openai/whisper-tiny": (by_whisper, clips),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.long
def test_embeddings_match_the_library_in_any_batch(name):
    documented, make_samples = MODELS[name]
    encoder, samples = load_encoder(name), make_samples()
    with torch.no_grad():
        expected = torch.cat(list(map(documented(name), samples)))
    together, alone = encoder.embed(samples), encoder.embed(samples[:1])
    assert torch.cosine_similarity(together, expected).min() > 0.9999
    assert torch.cosine_similarity(together, expected.roll(1, 0)).min() < 0.99
    assert (together[0] - alone[0]).abs().max() < 1e-5 * max(1, alone.norm())
    assert len(encoder.description["commit"]) == 40


def test_a_timm_name_is_the_same_model_as_its_repository():
    assert load_encoder("resnet18.a1_in1k").description == load_encoder("timm/resnet18.a1_in1k").description


def test_a_sentence_model_takes_a_prompt_and_a_pooling_and_saves_them(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    usual, prompted = load_encoder(name), load_encoder(name, prompt="query: ")
    torch.testing.assert_close(prompted.embed(["lost card"]), usual.embed(["query: lost card"]))
    chosen = load_encoder(name, prompt="query: ", pooling="cls")
    assert torch.cosine_similarity(chosen.embed(TEXTS), prompted.embed(TEXTS)).max() < 0.9
    again = load_encoder(chosen.save_pretrained(tmp_path / "saved"))
    torch.testing.assert_close(again.embed(TEXTS), chosen.embed(TEXTS))
    assert again.description["weights"] == chosen.description["weights"]


@live
def test_siglip_2_text_matches_its_own_tokenizer():
    name = "google/siglip2-base-patch16-224"
    options = {"padding": "max_length", "padding_side": "right", "max_length": 64, "return_tensors": "pt"}
    tokens = tf.Siglip2Tokenizer.from_pretrained(name)(SENTENCES, **options).input_ids
    encoder = load_encoder(name, modality="text")

    def embed(text):
        return encoder.backbone.model.text_model(tokens[[SENTENCES.index(text)]]).pooler_output

    print(assert_embeds(encoder, SENTENCES, embed))


@live
def test_e5_takes_a_prompt_for_each_side():
    name = "intfloat/e5-small-v2"
    encoder = load_encoder(name, probe_prompt="query: ", reference_prompt="passage: ")
    embed = by_sentence_transformers(name)
    print(assert_embeds(encoder, SENTENCES, lambda text: embed(f"query: {text}"), side="probe"))
    print(assert_embeds(encoder, SENTENCES, lambda text: embed(f"passage: {text}"), side="reference"))


@live
@pytest.mark.parametrize(
    ("name", "options"), [("google-t5/t5-small", {}), ("distilbert/distilgpt2", {"pooling": "lasttoken"})]
)
@pytest.mark.long
def test_t5_and_a_decoder_match_sentence_transformers(name, options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    layer = Transformer(name)
    layer.tokenizer.pad_token = layer.tokenizer.pad_token or layer.tokenizer.eos_token
    pooling = Pooling(layer.get_embedding_dimension(), options.get("pooling", "mean"))
    library = SentenceTransformer(modules=[layer, pooling], device="cpu")
    print(assert_embeds(load_encoder(name, modality="text", **options), SENTENCES, library.encode))


@live
def test_a_published_cross_encoder_is_refused():
    with pytest.raises(ValueError, match="is a cross-encoder"):
        load_encoder("cross-encoder/ms-marco-MiniLM-L6-v2")

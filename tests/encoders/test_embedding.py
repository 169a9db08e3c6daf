"""What `Encoder.embed` warns of, what it holds in memory, and what it leaves alone."""

import pickle
import threading
import warnings
import weakref
from pathlib import Path

import datasets
import numpy as np
import pytest
import small_models as small
import torch
from PIL import Image
from small_models import TEXTS, clips, images
from torchvision.transforms.functional import to_tensor

from cove_lightning import Encoder, IdentityDataModule, load_encoder
from cove_lightning.data.module import Collator
from cove_lightning.encoders.encoder import embed_with_doubts
from cove_lightning.encoders.inputs import images as image_decoding
from cove_lightning.encoders.preprocessor import UnreadableError

pytestmark = pytest.mark.filterwarnings("error:(Inputs|Texts|Images|Clips) :UserWarning")


def thumbnails(transform=lambda image: to_tensor(image.resize((4, 4)))):
    return Encoder(torch.nn.Flatten(), transform=transform)


def noise(seconds, seed=0):
    return {"array": np.random.default_rng(seed).normal(0, 0.1, seconds * 16_000), "sampling_rate": 16_000}


def said(encoder, samples, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        encoder.embed(samples, **options)
    return "\n".join(str(each.message) for each in caught)


@pytest.fixture(params=["transformers", "sentence-transformers"])
def text_encoder(request):
    small.save_bert("model")
    if request.param == "transformers":
        return load_encoder("model")
    from sentence_transformers import SentenceTransformer

    SentenceTransformer("model").save_pretrained("sentences", create_model_card=False)
    return load_encoder("sentences")


def test_a_blank_input_is_named_every_time_at_the_callers_line():
    Image.new("RGB", (8, 8), "red").save("red.png")
    encoder = thumbnails()
    with warnings.catch_warnings(record=True, action="default") as caught:
        for _ in range(2):
            encoder.embed([images()[0], "red.png"], batch_size=1)
    assert [(each.filename, "blank or silent: 1 (red.png)" in str(each.message)) for each in caught] == [
        (__file__, True)
    ] * 2


def test_a_service_can_refuse_flagged_inputs():
    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", module=__name__)
        with pytest.raises(UserWarning, match="blank"):
            thumbnails().embed([Image.new("RGB", (8, 8))])


def test_silence_and_a_crop_that_leaves_nothing_are_blank():
    listener = Encoder(torch.nn.Identity(), transform=torch.tensor, modality="audio")
    assert "silent: 1 (sample 1)" in said(listener, [noise(1), noise(1) | {"array": np.zeros(16_000)}])
    image = Image.new("RGB", (40, 8))
    image.putpixel((0, 0), (255, 0, 0))
    assert "blank" in said(thumbnails(lambda image: to_tensor(image)[..., 16:24]), [image])


def test_only_different_content_counts_as_sharing_an_embedding():
    first, other, _ = images()
    first.save("copy.bmp")
    encoder = Encoder(torch.nn.Flatten(), transform=lambda image: to_tensor(image)[:, :9, :9])
    assert not said(encoder, [first, other, "copy.bmp"])
    changed = first.copy()
    changed.paste("red", (50, 50, 90, 90))
    assert "share one embedding: 2 (sample 0, sample 2)" in said(encoder, [first, other, changed], batch_size=2)


def test_texts_that_the_model_cannot_tell_apart_are_flagged(text_encoder):
    assert not said(text_encoder, ["lost card", "Lost  CARD", "lost my card !"])
    for text in ("สวัสดีครับ", "สวัสดีครับผมสบายดี no a"):
        assert f"mostly unknown to the tokenizer: 1 ('{text}')" in said(text_encoder, [text])
    assert "blank" in said(text_encoder, ["\u200b"])
    found = said(text_encoder, ["a " * 62 + "b", "pin", "a " * 62 + "c"])
    quoted = ", ".join(f"'{'a ' * 20}...{' a' * 9} {last}'" for last in "bc")
    assert f"length limit: 2 ({quoted})" in found
    assert f"share one embedding: 2 ({quoted})" in found


def test_texts_are_cut_to_the_token(text_encoder):
    texts = ["a " * 61, "b " * 62, "c " * 63]
    assert "length limit: 1 " in said(text_encoder, texts)
    assert "length limit: 2 " in said(load_encoder(text_encoder.description["name"], prompt="q "), texts)


def test_workers_get_no_weights(text_encoder):
    sent = pickle.dumps(text_encoder.preprocessor)
    assert max(text_encoder.parameters(), key=torch.numel).detach().numpy().tobytes()[-64:] not in sent
    inputs = pickle.loads(sent).batch([(TEXTS[0], "first")]).inputs
    torch.testing.assert_close(text_encoder(inputs), text_encoder.embed(TEXTS[:1]))


def test_a_loader_warns_and_a_skipping_one_lists_the_flags(text_encoder):
    rows = datasets.Dataset.from_dict({"text": TEXTS, "identity": list("abc"), "sample_id": list("xyz")})
    with pytest.warns(UserWarning, match=r"length limit: 1 \(y\)"):
        list(IdentityDataModule(rows, encoder=text_encoder).val_dataloader())
    batch = Collator(text_encoder.preprocessor, "text", skip=True)([rows[0] | {"text": ""}, rows[1], rows[2]])
    assert (batch["identities"], batch["doubts"], len(batch["unreadable"])) == (["b", "c"], [["cut"], []], 1)


@pytest.mark.parametrize(("pooling", "join"), [("mean", torch.mean), ("max", torch.amax)])
def test_a_long_clip_is_embedded_in_equal_windows(pooling, join):
    small.save_wav2vec2("model")
    encoder, long = load_encoder("model", pooling=pooling), noise(63)
    windows = encoder.embed([long | {"array": part} for part in np.split(long["array"], 3)])
    short = encoder.embed(clips()[:2])
    expected = torch.stack([short[0], join(windows, dim=0), short[1]])
    torch.testing.assert_close(encoder.embed([clips()[0], long, clips()[1]]), expected)
    batch = pickle.loads(pickle.dumps(encoder.preprocess([long])))
    torch.testing.assert_close(encoder(batch), expected[1:2])


def test_whisper_hears_past_30_seconds_and_decoding_1_counts_its_cut():
    small.save_whisper("model")
    encoder, first = load_encoder("model"), noise(40)
    second = first | {"array": np.concatenate([first["array"][: 30 * 16_000], np.zeros(10 * 16_000)])}
    assert not torch.equal(*encoder.embed([first, second]))
    with pytest.warns(UserWarning, match="decoding 1"):
        old = load_encoder(small.as_released(encoder))
    assert "length limit: 1 " in said(old, [first, noise(30)])
    assert "share one embedding: 2" in said(old, [first, second])


def test_each_photo_is_let_go_before_the_next_is_decoded(monkeypatch):
    decoded, decode = [], image_decoding.decode_image

    def watched(source, decoding):
        assert not any(each() for each in decoded)
        found = decode(source, decoding)
        decoded.append(weakref.ref(found.value))
        return found

    monkeypatch.setattr(image_decoding, "decode_image", watched)
    small.save_vit("model")
    assert len(load_encoder("model").embed(images())) == len(decoded) == 3


@pytest.mark.parametrize("allocate", [bytearray, torch.empty, np.empty])
def test_running_out_of_memory_is_never_unreadable(monkeypatch, allocate):
    monkeypatch.setattr(image_decoding, "decode_image", lambda source, decoding: allocate(2**55))
    with pytest.raises(MemoryError, match=r"big\.jpg"):
        Collator(thumbnails().preprocessor, "image", skip=True)([{"image": b"", "sample_id": "big.jpg"}])


def test_errors_name_the_input():
    Path("empty.png").touch()
    images()[0].save("good.png")
    for source, name in [("empty.png", "empty.png"), ({"path": "gone.png"}, "gone.png"), (b"?", "sample 2")]:
        with pytest.raises(ValueError, match=f"Cannot read {name}: "):
            thumbnails().embed(["good.png", "good.png", source], batch_size=2)
    with pytest.raises(ZeroDivisionError, match=r"good\.png"):
        thumbnails(lambda image: 1 / 0).embed(["good.png"])
    with pytest.raises(RuntimeError, match=r"shapes cannot.*good\.png"):
        Encoder(torch.nn.Linear(2, 2), transform=to_tensor).embed(["good.png"])
    with pytest.raises(ValueError, match=r"good\.png is a file, and an encoder is a folder"):
        load_encoder("good.png")


@pytest.mark.parametrize(
    ("save", "samples"),
    [(small.save_wav2vec2, clips()), (lambda folder: small.save_timm(folder, "test_vit"), images())],
)
def test_another_threads_random_numbers_are_the_ones_it_would_get_alone(save, samples):
    save("model")
    drawn = []

    def draw_in_another_thread(*_):
        thread = threading.Thread(target=lambda: drawn.append(torch.rand(1)))
        thread.start()
        thread.join()

    torch.manual_seed(1)
    hooks = torch.nn.modules.module
    with (
        hooks.register_module_parameter_registration_hook(draw_in_another_thread),
        hooks.register_module_forward_hook(draw_in_another_thread),
    ):
        encoder = load_encoder("model")
        encoder.embed(samples)
        assert encoder.description["fingerprint"]
    drawn.append(torch.rand(1))
    torch.manual_seed(1)
    assert len(drawn) > 20
    assert drawn == [torch.rand(1) for _ in drawn]


def test_all_unreadable_samples_are_raised_together_or_skipped(text_encoder):
    samples = ["the card", 7, 8, 9, "my card", None]
    with pytest.raises(UnreadableError, match="Unreadable samples: 4") as raised:
        text_encoder.embed(samples, batch_size=2)
    assert [line.split(":")[0] for line in raised.value.lines] == [f"Cannot read sample {row}" for row in (1, 2, 3, 5)]
    embeddings, known = embed_with_doubts(text_encoder, samples, 2, None, skip=True)
    assert (known.rows, list(known.unreadable), len(known.doubts)) == ([0, 4], [1, 2, 3, 5], 2)
    torch.testing.assert_close(embeddings, embed_with_doubts(text_encoder, samples[::4], 1, None)[0])
    embeddings, known = embed_with_doubts(text_encoder, [7, 8], 1, None, skip=True)
    assert (len(embeddings), known.rows, list(known.unreadable)) == (0, [], [0, 1])

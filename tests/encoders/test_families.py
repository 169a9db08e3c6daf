"""open_clip, SpeechBrain, ONNX and PEFT, on small models that each library saves, against that library's own way."""

import json
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import small_models as small
import torch
import transformers as tf
from PIL import Image
from small_models import CLIP, HYPERPARAMS, TEXT, TEXTS, Faces, assert_embeds, clips, export, images
from support import write_photos

from cove_lightning import load_encoder

ARCFACE = "mean=127.5,std=127.5,channels=rgb"


def assert_restored(encoder, samples, *, saved=True):
    """From its description, in a process that is sent it, and from a folder."""
    copies = [load_encoder(json.loads(json.dumps(encoder.description))), pickle.loads(pickle.dumps(encoder))]
    copies += [load_encoder(encoder.save_pretrained("saved"))] if saved else []
    for copy in copies:
        assert torch.equal(copy.embed(samples), encoder.embed(samples))


def test_open_clip_gives_either_tower_at_the_recorded_commit(hub):
    import open_clip

    small.save_open_clip("model", resize_mode="squash")
    # As in Marqo's repositories, which transformers can read only through their own code.
    Path("model/config.json").write_text('{"model_type": "siglip", "auto_map": {"AutoModel": "own.Model"}}')
    repository = hub.add("me/clip", small.files_of("model"))
    library, transform = open_clip.create_model_from_pretrained("hf-hub:me/clip")
    tokenizer, encoder = open_clip.get_tokenizer("hf-hub:me/clip"), load_encoder("hf-hub:me/clip")
    assert_embeds(encoder, images(), lambda image: library.eval().encode_image(transform(image)[None]))
    texts = load_encoder("me/clip", modality="text")
    assert_embeds(texts, TEXTS, lambda text: library.encode_text(tokenizer([text])))
    assert [texts.preprocessor.read(text, "").doubts for text in TEXTS] == [[], ["cut"], []]

    small.edit_json(Path("model/open_clip_config.json"), model_cfg=CLIP | {"embed_dim": 8})
    repository.commit(small.files_of("model"))
    assert_restored(encoder, images())
    with pytest.raises(ValueError, match="do not fit"):
        load_encoder("me/clip")
    Path("model/open_clip_model.safetensors").unlink()
    with pytest.raises(ValueError, match="would be random"):
        load_encoder("model")


def test_speechbrain_gives_encode_batch_from_the_repositorys_own_files(hub):
    Path("model").mkdir()
    Path("model/hyperparams.yaml").write_text(HYPERPARAMS)
    Path("model/config.json").write_text('{"speechbrain_interface": "SpeakerRecognition"}')
    precision = torch.get_float32_matmul_precision()
    with pytest.raises(ValueError, match=r"has no embedding_model\.ckpt"):
        load_encoder("model")
    assert torch.get_float32_matmul_precision() == precision

    from speechbrain.inference.speaker import SpeakerRecognition

    small.save_speechbrain("model")
    library = SpeakerRecognition.from_hparams(
        "model", overrides={"pretrained_path": "model"}, run_opts={"device": "cpu"}
    )
    hub.add("me/ecapa", small.files_of("model"))
    encoder, samples = load_encoder("me/ecapa"), clips()
    samples[1]["array"] = samples[1]["array"][:24_000]
    assert_embeds(encoder, samples, lambda clip: library.encode_batch(torch.tensor(clip["array"])))
    assert encoder.embed([samples[0] | {"array": samples[0]["array"][:1600]}]).isfinite().all()
    assert_restored(encoder, samples)

    Path("model/hyperparams.yaml").write_text(HYPERPARAMS + "sign: !apply:os.mkdir [ran]\n")
    with pytest.raises(ValueError, match=r"!apply:os\.mkdir.*trust_remote_code"):
        load_encoder("model")
    assert not Path("ran").exists()
    load_encoder("model", trust_remote_code=True)
    assert Path("ran").exists()
    Path("model/hyperparams.yaml").write_text(HYPERPARAMS.replace("lin_neurons: 12", "lin_neurons: 6"))
    with pytest.raises(ValueError, match="does not fit"):
        load_encoder("model")


class Frames(torch.nn.Conv1d):
    def forward(self, frames):
        return super().forward(frames.transpose(1, 2) if frames.ndim == 3 else frames[:, None]).relu().mean(2)


@pytest.mark.parametrize(("last", "batch", "free"), [(False, 1, [0]), (True, 2, [])])
def test_an_onnx_image_model_takes_the_stated_preprocessing(hub, last, batch, free):
    model = Faces(3, 4, 8, 8)
    model.last = last
    run = export(model, (batch, 16, 16, 3) if last else (batch, 3, 16, 16), free)
    hub.add("me/faces", {"onnx/model.onnx": Path("model.onnx").read_bytes()})
    encoder = load_encoder("me/faces/onnx/model.onnx", preprocessing="mean=100, 110, 120 std=60 channels=BGR")

    def embed(image):
        # Halving a side, OpenCV's bilinear resize gives the mean of each square of four.
        pixels = np.array(image).reshape(16, image.width // 16, 16, -1, 3).mean((1, 3)).round()
        pixels = (pixels[..., ::-1] - [100, 110, 120]) / 60
        return model(torch.tensor(pixels[None]).float()) if last else run(pixels.transpose(2, 0, 1))

    samples = [image.resize((side, side)) for image, side in zip(images(), (16, 32, 16), strict=True)]
    assert_embeds(encoder, samples, embed)
    assert encoder.description["preprocessing"] == {
        "mean": [100, 110, 120],
        "std": 60,
        "channels": "bgr",
        "layout": "nhwc" if last else "nchw",
        "size": [16, 16],
    }
    assert_restored(encoder, samples, saved=False)


def test_onnx_speaker_models_take_kaldi_filterbanks_or_the_waveform():
    from torchaudio.compliance import kaldi

    torch.manual_seed(0)
    run, samples = export(Frames(80, 6, 3), (1, 50, 80), [0, 1]), clips()

    def as_wespeaker(clip):
        banks = kaldi.fbank(torch.tensor(clip["array"])[None] * 2**15, num_mel_bins=80, window_type="hamming")
        return run(banks - banks.mean(0))

    encoder = load_encoder("model.onnx", preprocessing="features=fbank,window=hamming")
    assert_embeds(encoder, samples, as_wespeaker)
    assert_restored(encoder, samples[:1], saved=False)
    run = export(Frames(1, 6, 40, 20), (1, 800), [0, 1], "waves.onnx")
    encoder = load_encoder("waves.onnx", preprocessing={"features": "waveform"})
    assert_embeds(encoder, samples, lambda clip: run(clip["array"]))


def test_onnx_is_refused_without_a_usable_statement_and_known_by_its_external_weights():
    import onnx

    export(Faces(3, 4, 8, 8), (1, 3, 16, 16), [0, 2, 3])
    for options, message in [
        ({}, "does not say how"),
        ({"preprocessing": ARCFACE}, "`image_size`"),
        ({"preprocessing": "mean=0,std=1", "image_size": 16}, "missing required field channels"),
        ({"preprocessing": "mean=0.5,std=0.5,channels=rgb", "image_size": 16}, "0 to 255"),
        ({"preprocessing": f"{ARCFACE},sdt=1", "image_size": 16}, "sdt is not one of"),
        ({"preprocessing": ARCFACE, "image_size": 16, "precision": "bf16"}, "Leave `precision` out"),
        ({"preprocessing": ARCFACE, "image_size": 16, "modality": "audio"}, "embeds image, not audio"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_encoder("model.onnx", **options)
    with pytest.raises(ValueError, match="takes the shape"):
        load_encoder("model.onnx", preprocessing=f"{ARCFACE},layout=nhwc", image_size=16).embed(images())
    onnx.save(onnx.load("model.onnx"), "split.onnx", save_as_external_data=True, location="split.data")
    recorded = load_encoder("split.onnx", preprocessing=ARCFACE, image_size=16).description
    Path("split.data").write_bytes(Path("split.data").read_bytes()[:-4] + bytes(4))
    with pytest.raises(ValueError, match="it has weights"):
        load_encoder(recorded)
    Image.new("L", (4, 4)).save("photo.onnx", "png")
    with pytest.raises(ValueError, match="cannot be read as an ONNX model"):
        load_encoder("photo.onnx", preprocessing=ARCFACE)


def test_the_commands_calibrate_and_verify_with_an_onnx_file(cove, tmp_path):
    export(Faces(3, 4, 8, 8), (1, 3, 16, 16), [0])
    write_photos(tmp_path / "photos", [f"item{index}" for index in range(12)], each=1)
    images()[0].save("mug.png")
    cove("calibrate", "--data", "photos", "--encoder", "model.onnx", "--preprocessing", ARCFACE, "--num-workers", 0)
    assert "accept" in cove("verify", "--verifier", "cove-verifier", "--far", 0.2, "mug.png", "mug.png").out.lower()


def save_adapter(kind, **options):
    import peft

    small.save("base", tf.BertModel, tf.BertConfig(**TEXT), small.tokenizer())
    config = peft.LoraConfig(r=2, target_modules=["query", "value"], init_lora_weights=False, **options)
    model = peft.get_peft_model(kind.from_pretrained("base"), config).eval()
    model.save_pretrained("adapter")
    inner = model.get_base_model().base_model
    return lambda text: inner(**small.tokenizer()(text, truncation=True, return_tensors="pt")).last_hidden_state[0]


@pytest.mark.parametrize(
    ("kind", "options"), [(tf.BertModel, {}), (tf.BertForSequenceClassification, {"task_type": "SEQ_CLS"})]
)
def test_an_adapter_is_merged_into_its_base(kind, options):
    states, samples = save_adapter(kind, **options), [TEXTS[0], TEXTS[2]]
    encoder = load_encoder("adapter")
    assert_embeds(encoder, TEXTS, lambda text: states(text).mean(0))
    assert not torch.allclose(encoder.embed(samples), load_encoder("base").embed(samples), atol=1e-3)
    assert all(each.requires_grad for each in encoder.parameters())
    assert_restored(encoder, samples)


def test_an_adapter_beside_its_model_is_used_and_a_stored_verifier_still_goes_without():
    states = save_adapter(tf.BertModel)
    plain, samples = load_encoder("base"), [TEXTS[0], TEXTS[2]]
    shutil.copytree("adapter", "base", dirs_exist_ok=True)
    assert_embeds(load_encoder("base"), TEXTS, lambda text: states(text).mean(0))
    with pytest.warns(UserWarning, match="is not applied"):
        assert torch.equal(load_encoder(small.as_released(plain)).embed(samples), plain.embed(samples))


def test_an_adapter_keeps_the_pooling_of_a_sentence_model_and_must_fit():
    from test_right_or_refused import save_sentence_model

    states = save_adapter(tf.BertModel)
    save_sentence_model("sentences", "base", "cls")
    small.edit_json(Path("adapter/adapter_config.json"), base_model_name_or_path="sentences")
    assert_embeds(load_encoder("adapter"), TEXTS, lambda text: states(text)[0])
    path = "adapter/adapter_model.safetensors"
    weights = {name: each.clone() for name, each in safetensors.torch.load_file(path).items()}
    for changed, message in [
        ({name.replace("layer.0", "layer.7"): each for name, each in weights.items()}, "would go unused"),
        (dict(list(weights.items())[:-1]), "no trained values"),
    ]:
        safetensors.torch.save_file(changed, path)
        with pytest.raises(ValueError, match=message):
            load_encoder("adapter")


@pytest.mark.skipif(tf.__version__.startswith("4."), reason="sentence-transformers cannot load it there either")
def test_a_sentence_model_that_was_saved_with_its_adapter_applies_it():
    import peft
    from sentence_transformers import SentenceTransformer

    small.save("base", tf.BertModel, tf.BertConfig(**TEXT), small.tokenizer())
    library = SentenceTransformer("base", device="cpu")
    library.add_adapter(peft.LoraConfig(r=2, target_modules=["value"], init_lora_weights=False))
    library.save_pretrained("model", create_model_card=False)
    assert_embeds(load_encoder("model"), TEXTS, library.encode)


@pytest.mark.parametrize(
    ("file", "module", "package"),
    [
        ("open_clip_config.json", "open_clip", "open_clip_torch"),
        ("hyperparams.yaml", "speechbrain", "speechbrain"),
        ("adapter_config.json", "peft", "peft"),
        ("model.onnx", "onnxruntime", "onnxruntime"),
    ],
)
def test_a_missing_library_is_named(monkeypatch, file, module, package):
    monkeypatch.setitem(sys.modules, module, None)  # Python then takes it for not installed
    Path(file).write_text("{}")
    with pytest.raises(ValueError, match=f"pip install {package}"):
        load_encoder(file if file.endswith("onnx") else ".")

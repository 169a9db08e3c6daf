"""Randomly initialised models of real architectures, saved as their libraries save them."""

import json
import os
import shutil
import string
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import transformers as tf
from PIL import Image

LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VISION = LAYERS | {"image_size": 32, "patch_size": 8}
WORDS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    *string.ascii_lowercase,
    *(f"##{c}" for c in string.ascii_lowercase),
]
TEXT = LAYERS | {
    "vocab_size": len(WORDS),
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 2,
    "eos_token_id": 3,
}
SPEECH = LAYERS | {"conv_dim": (8,) * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
SQUARE = {"height": 32, "width": 32}
CLIP = {
    "embed_dim": 12,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 16, "head_width": 8, "layers": 1},
    "text_cfg": {"context_length": 24, "vocab_size": 49408, "width": 8, "heads": 2, "layers": 1},
}
HYPERPARAMS = """
n_mels: 80
pretrained_path: speechbrain/spkrec-ecapa-voxceleb
compute_features: !new:speechbrain.lobes.features.Fbank
    n_mels: !ref <n_mels>
mean_var_norm: !new:speechbrain.processing.features.InputNormalization
    norm_type: sentence
    std_norm: False
embedding_model: !new:speechbrain.lobes.models.ECAPA_TDNN.ECAPA_TDNN
    input_size: !ref <n_mels>
    channels: [16, 16, 16, 16, 48]
    attention_channels: 8
    se_channels: 8
    lin_neurons: 12
classifier: !new:speechbrain.lobes.models.ECAPA_TDNN.Classifier
    input_size: 12
    out_neurons: 5
modules:
    compute_features: !ref <compute_features>
    mean_var_norm: !ref <mean_var_norm>
    embedding_model: !ref <embedding_model>
    classifier: !ref <classifier>
pretrainer: !new:speechbrain.utils.parameter_transfer.Pretrainer
    loadables:
        embedding_model: !ref <embedding_model>
        classifier: !ref <classifier>
    paths:
        embedding_model: !ref <pretrained_path>/embedding_model.ckpt
        classifier: !ref <pretrained_path>/classifier.ckpt
"""

TEXTS = ["lost card", "where is the transfer that i sent " * 30, "pin"]


def images():
    random = np.random.default_rng(0)
    sizes = [(300, 240), (64, 90), (224, 224)]
    return [Image.fromarray(random.integers(0, 256, (6, 6, 3), dtype=np.uint8)).resize(size) for size in sizes]


def clips():
    random = np.random.default_rng(0)
    tones = [np.sin(np.arange(seconds * 16_000) * pitch) for seconds, pitch in ((1, 0.1), (10, 0.3), (1, 0.7))]
    return [
        {"array": (0.3 * each + random.normal(0, 0.05, len(each))).astype(np.float32), "sampling_rate": 16_000}
        for each in tones
    ]


def tokenizer():
    # transformers 4 takes a vocabulary only as a file.
    with TemporaryDirectory() as folder:
        Path(folder, "vocab.txt").write_text("\n".join(WORDS), encoding="utf-8")
        tf.BertConfig().save_pretrained(folder)
        names = ["input_ids", "attention_mask"]
        return tf.AutoTokenizer.from_pretrained(folder, model_max_length=64, model_input_names=names)


def save(folder, kind, config, *processors):
    torch.manual_seed(0)
    model = kind(config).eval()
    for part in (model, *processors):
        part.save_pretrained(folder)
    return model


def save_vit(folder):
    return save(folder, tf.ViTForImageClassification, tf.ViTConfig(**VISION), tf.ViTImageProcessor(size=SQUARE))


def save_bert(folder):
    return save(folder, tf.BertForMaskedLM, tf.BertConfig(**TEXT), tokenizer())


def save_wav2vec2(folder):
    return save(folder, tf.Wav2Vec2Model, tf.Wav2Vec2Config(**SPEECH), tf.Wav2Vec2FeatureExtractor())


def save_whisper(folder):
    sizes = {
        f"{part}_{size}": 1 for part in ("encoder", "decoder") for size in ("layers", "attention_heads", "ffn_dim")
    }
    return save(folder, tf.WhisperModel, tf.WhisperConfig(d_model=8, **sizes), tf.WhisperFeatureExtractor())


def save_speaker_model(folder):
    config = tf.WavLMConfig(**SPEECH, tdnn_dim=(8,) * 5, xvector_output_dim=6, initializer_range=0.5)
    return save(folder, tf.WavLMForXVector, config, tf.Wav2Vec2FeatureExtractor())


def save_sentences(folder, *last_layers, **options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    save_bert(folder)
    layers = [Transformer(str(folder)), Pooling(16), *last_layers]
    SentenceTransformer(modules=layers, device="cpu", **options).save_pretrained(str(folder), create_model_card=False)


def save_open_clip(folder, **preprocessing):
    import open_clip
    from open_clip.push_to_hf_hub import save_for_hf

    torch.manual_seed(0)
    model = open_clip.CLIP(**CLIP)
    open_clip.set_model_preprocess_cfg(model, {"mean": (0.2, 0.4, 0.6), "std": (0.5,) * 3, **preprocessing})
    # It has no tokenizer files, and open_clip 3 asks for something that saves them.
    save_for_hf(model, SimpleNamespace(save_pretrained=lambda folder: None), CLIP, folder, safe_serialization=True)


def save_speechbrain(folder):
    # Importing SpeechBrain would otherwise lower the precision of every later test's products.
    os.environ.setdefault("SB_DISABLE_QUIRKS", "allow_tf32,disable_jit_profiling")
    from hyperpyyaml import load_hyperpyyaml

    Path(folder).mkdir(exist_ok=True)
    Path(folder, "hyperparams.yaml").write_text(HYPERPARAMS)
    torch.manual_seed(0)
    for name, module in load_hyperpyyaml(HYPERPARAMS)["pretrainer"].loadables.items():
        torch.save(module.state_dict(), f"{folder}/{name}.ckpt")


def as_released(encoder):
    """The encoder's description as release 0.1 recorded it."""
    later = ("loading", "decoding", "fingerprint")
    return {key: value for key, value in encoder.description.items() if key not in later}


def save_timm(folder, name, **arguments):
    torch.manual_seed(0)
    model = timm.create_model(name, pretrained=False, **arguments).eval()
    timm.models.save_for_hf(model, str(folder), model_args=arguments, safe_serialization=True)
    return model


def create_timm(folder, **arguments):
    """timm's own loading of a folder. 1.0.19 reads safetensors only from a file that it is pointed to."""
    weights = {"source": "", "file": f"{folder}/model.safetensors"}
    return timm.create_model(f"local-dir:{folder}", pretrained=True, pretrained_cfg_overlay=weights, **arguments)


def files_of(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


def add_weights(folder, **weights):
    path = Path(folder, "model.safetensors")
    stored = {name: each.clone() for name, each in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(stored | weights, path)


def assert_embeds(encoder, samples, embed_one, **options):
    """In one batch and one at a time, against a reference that takes one sample. Returns the lowest cosine."""
    with torch.no_grad():
        expected = torch.cat([torch.as_tensor(embed_one(each)).reshape(1, -1) for each in samples]).float()
    assert not torch.allclose(expected[0], expected[1], atol=1e-4, rtol=1e-3)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Inputs that are cut")
        found = [encoder.embed(samples, batch_size=size, **options) for size in (len(samples), 1)]
    for each in found:
        torch.testing.assert_close(each, expected, atol=1e-4, rtol=1e-3)
    cosine = min(torch.cosine_similarity(each.double(), expected.double()).min() for each in found)
    assert cosine > 0.9999
    return cosine


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


class Faces(torch.nn.Conv2d):
    last = False

    def forward(self, pixels):
        return super().forward(pixels.permute(0, 3, 1, 2) if self.last else pixels).flatten(1)


def export(model, shape, free, path="model.onnx"):
    """Returns the way to run it with ONNX Runtime."""
    import onnxruntime

    axes = {"x": {axis: f"free{axis}" for axis in free}}
    with pytest.warns(DeprecationWarning, match="legacy|removed"):
        torch.onnx.export(model, torch.zeros(shape), path, input_names=["x"], dynamic_axes=axes, dynamo=False)
    session = onnxruntime.InferenceSession(path)
    return lambda inputs: session.run(None, {"x": np.asarray(inputs, np.float32)[None]})[0]


class Trap:
    def __reduce__(self):
        return shutil.copyfile, ("last.ckpt", "ran")

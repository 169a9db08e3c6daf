"""Own modules saved as ONNX, and text models that come as ONNX."""

import json
import shutil
from pathlib import Path

import pytest
import small_models
import timm
import torch
import torchvision
from PIL import Image
from torch import nn
from torchvision import transforms
from torchvision.transforms import v2

from cove_lightning import Encoder, Verifier, load_encoder
from cove_lightning.encoders.image_steps import ImageSteps, steps_of

pytestmark = pytest.mark.slow
IMAGES = small_models.images()
TEXTS = ["lost card", "where is the transfer that i sent", "pin"]
USUAL = transforms.Compose([transforms.Resize((24, 16)), transforms.ToTensor(), transforms.Normalize(0.5, 0.2)])


@pytest.mark.parametrize(
    "transform",
    [
        USUAL,
        transforms.Compose(
            [
                transforms.Resize(20, Image.BICUBIC),
                transforms.CenterCrop(16),
                transforms.Grayscale(),
                transforms.ToTensor(),
            ]
        ),
        v2.Compose(
            [
                v2.ToImage(),
                v2.ToDtype(torch.float32, scale=True),
                v2.Resize(20, max_size=22),
                v2.Normalize([0.1, 0.2, 0.3], [1, 2, 3]),
            ]
        ),
        transforms.Compose([transforms.PILToTensor(), transforms.ConvertImageDtype(torch.float)]),
        transforms.functional.to_tensor,
        torchvision.models.ResNet18_Weights.DEFAULT.transforms(),
        timm.data.create_transform(input_size=32, interpolation="bicubic", crop_pct=0.9),
        timm.data.create_transform(input_size=(3, 32, 16), crop_mode="squash"),
    ],
    ids=range(8),
)
def test_the_usual_transforms_are_written_down_exactly(transform):
    for image in IMAGES:
        torch.testing.assert_close(ImageSteps(steps_of(transform))(image), transform(image).as_subclass(torch.Tensor))


def convolutional():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout()
    )


class WithHead(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.encoder, self.head = load_encoder("model", **options), nn.LazyLinear(6)
        with torch.no_grad():
            self(self.encoder.preprocess(TEXTS if self.encoder.modality == "text" else IMAGES, side="probe"))

    def forward(self, inputs):
        return self.head(self.encoder(inputs))


class Spectrum(nn.Module):
    def __init__(self):
        super().__init__()
        self.filters = nn.Conv1d(1, 8, 64, 16)

    def forward(self, waves):
        return self.filters(waves[:, None]).square().mean(dim=2)


def with_head(save, **options):
    save("model")
    return load_encoder(WithHead(**options))


OWN = {
    "any size": lambda: (Encoder(convolutional().train(), transform=transforms.ToTensor()), IMAGES),
    "a head on a processor": lambda: (with_head(small_models.save_vit), IMAGES),
    "a head on texts": lambda: (with_head(small_models.save_sentences, probe_prompt="where "), TEXTS),
    "clips": lambda: (Encoder(Spectrum(), transform=torch.tensor, modality="audio"), small_models.clips()),
}


@pytest.mark.parametrize("kind", OWN)
def test_an_own_module_loads_from_its_folder_with_no_code_and_answers_to_its_verifier(kind, tmp_path):
    encoder, samples = OWN[kind]()
    verifier = Verifier(torch.eye(8)[:4], torch.eye(8)[4:], encoder=encoder)
    loaded = load_encoder(encoder.save_pretrained("saved", samples=samples[:1]))
    for each in (loaded, load_encoder(loaded.save_pretrained("again"))):
        verifier.check_encoder(each)
        torch.testing.assert_close(
            each.embed(samples, side="probe"), encoder.embed(samples, side="probe"), atol=1e-5, rtol=1e-4
        )
    Verifier(torch.eye(8)[:4], torch.eye(8)[4:], encoder=loaded).check_encoder(encoder)
    assert not any(
        part in content
        for content in small_models.files_of("saved").values()
        for part in (b"site-packages", b"test_onnx")
    )

    Path("saved/model.onnx").write_bytes(Path("saved/model.onnx").read_bytes() + b"\x32\x01x")
    with pytest.raises(ValueError, match="is not the file that was saved"):
        load_encoder("saved")


class Branching(nn.Module):
    def forward(self, images):
        return images.flatten(1) if images.mean() > 0 else -images.flatten(1)


class Counting(nn.Module):
    calls = 0

    def forward(self, images):
        self.calls += 1
        return images.flatten(1) + self.calls


@pytest.mark.parametrize(
    ("module", "transform", "message"),
    [
        (convolutional(), lambda image: USUAL(image), "the step <lambda>.*Make the transform a Compose"),
        (convolutional(), transforms.Compose([transforms.RandomCrop(8), USUAL]), "the step RandomCrop"),
        (Branching(), USUAL, "torch cannot export it.*publish without `encoder`"),
        (Counting(), USUAL, "differ from the module's"),
    ],
)
def test_what_cannot_be_exported_is_refused_with_the_way_on(module, transform, message):
    with pytest.raises(ValueError, match=message):
        Encoder(module, transform=transform).save_pretrained("saved")
    assert not list(Path().glob("saved/*"))


class Tokens(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def test_a_text_model_in_onnx_has_its_tokenizer_and_its_declared_pooling():
    small_models.save_sentences("model")
    pooling = Path("model/1_Pooling/config.json")
    pooling.write_text(
        json.dumps({"word_embedding_dimension": 16, "pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False})
    )
    original = load_encoder("model")
    tokens = tuple(original.preprocess(TEXTS)[name] for name in ("input_ids", "attention_mask"))
    free = [dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)] * 2
    Path("model/onnx").mkdir()
    module = Tokens(original.backbone.model[0].auto_model).eval()
    torch.onnx.export(module, tokens, "model/onnx/model.onnx", dynamic_shapes=free, dynamo=True, verbose=False)

    encoder = load_encoder("model/onnx/model.onnx")
    assert (encoder.description["pooling"], encoder.description["library"]) == ("cls", "onnxruntime")
    expected = original.embed(TEXTS)
    shutil.copytree("model", "only", ignore=shutil.ignore_patterns("*.safetensors"))
    for each in (
        encoder,
        load_encoder(encoder.description),
        load_encoder(encoder.save_pretrained("saved")),
        load_encoder("only"),
    ):
        torch.testing.assert_close(each.embed(TEXTS), expected, atol=1e-5, rtol=1e-4)
        Verifier(torch.eye(4), encoder=encoder).check_encoder(each)
    options = {"pooling": "mean", "prompt": "where "}
    found = load_encoder("model/onnx/model.onnx", **options).embed(TEXTS)
    torch.testing.assert_close(found, load_encoder("model", **options).embed(TEXTS), atol=1e-5, rtol=1e-4)
    with pytest.warns(match="cut"):
        encoder.embed(["lost card " * 50])


@pytest.mark.long
@pytest.mark.download
def test_the_published_onnx_copy_of_minilm_embeds_as_its_makers_model_does():
    found = load_encoder("Xenova/all-MiniLM-L6-v2").embed(TEXTS)
    assert (
        torch.cosine_similarity(found, load_encoder("sentence-transformers/all-MiniLM-L6-v2").embed(TEXTS)).min()
        > 0.9999
    )

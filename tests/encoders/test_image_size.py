"""Tall and wide images: the doubt about a centre crop, and the height and width that do without one."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import small_models as small
import torch
import transformers as tf
from PIL import Image
from torchvision import transforms

from cove_lightning import Encoder, InputWarning, Verifier, load_encoder

CROP = {"size": {"shortest_edge": 36}, "crop_size": small.SQUARE}
RESNET = tf.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
CLIP = tf.CLIPConfig(text_config=small.TEXT, vision_config=small.VISION, projection_dim=8)
DINO = tf.Dinov2Config(**small.VISION)
CROPPING = {
    "timm": partial(small.save_timm, name="test_resnet"),
    "timm ViT": partial(small.save_timm, name="vit_tiny_patch16_224", embed_dim=24, depth=1),
    "DINOv2": lambda folder: small.save(folder, tf.Dinov2Model, DINO, tf.BitImageProcessor(**CROP)),
    "CLIP": lambda folder: small.save(folder, tf.CLIPModel, CLIP, tf.CLIPImageProcessor(**CROP)),
    "ResNet": lambda folder: small.save(folder, tf.ResNetModel, RESNET, tf.ConvNextImageProcessor(size=CROP["size"])),
    "open_clip": small.save_open_clip,
}


def picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def figures():
    """Two tall images that are equal but for their top."""
    other = picture(32, 96)
    other.paste("red", (0, 0, 32, 8))
    return [picture(32, 96), other]


@pytest.mark.parametrize("family", CROPPING)
def test_a_crop_of_a_tall_image_is_doubted_and_the_advice_works(family):
    CROPPING[family]("model")
    cropping = load_encoder("model")
    cropping.preprocess([picture(*size) for size in ((40, 30), (30, 45), (64, 36), (36, 64))])
    with pytest.warns(InputWarning, match=r"centre crop.*: 3 .*image_size=\(height, width\)"):
        cropping.preprocess([picture(32, 96), picture(32, 64), picture(200, 20)])

    whole = load_encoder("model", image_size=(64, 32))
    pixels = whole.preprocess(figures())
    assert pixels.shape == (2, 3, 64, 32)
    assert (pixels[0] != pixels[1]).any(dim=0).all(dim=1)[:5].all()
    assert torch.equal(pixels[0, :, 10:], pixels[1, :, 10:])
    recorded = json.loads(json.dumps(whole.description))
    assert recorded["image_size"] == [64, 32]
    for restored in (load_encoder(recorded), load_encoder(whole.save_pretrained("saved"))):
        assert torch.equal(restored.embed(figures()), whole.embed(figures()))
    assert json.loads(Path("saved/cove_encoder.json").read_text())["format_version"] == 3


def test_the_whole_image_is_only_resized_and_normalised():
    model = small.save_timm("model", "test_resnet")
    settings = model.pretrained_cfg
    resize = transforms.Resize((64, 32), transforms.InterpolationMode(settings["interpolation"]))
    steps = transforms.Compose([resize, transforms.ToTensor(), transforms.Normalize(settings["mean"], settings["std"])])
    model.reset_classifier(0)
    encoder = load_encoder("model", image_size=(64, 32))
    small.assert_embeds(encoder, small.images(), lambda image: model(steps(image)[None]))
    verifier = Verifier(torch.randn(20, model.num_features), encoder=encoder)
    with pytest.raises(ValueError, match=r"image_size \[32, 64\], not \[64, 32\]"):
        verifier.check_encoder(load_encoder("model", image_size=(32, 64)))


def test_your_own_crop_is_doubted_and_a_resize_is_not():
    steps = [transforms.Resize(8), transforms.CenterCrop(8), transforms.ToTensor()]
    with pytest.warns(InputWarning, match="centre crop"):
        Encoder(torch.nn.Flatten(), transform=transforms.Compose(steps)).embed(figures()[:1])
    small.save_vit("model")
    assert not torch.equal(*load_encoder("model").embed(figures()))


def test_an_onnx_file_takes_a_height_and_a_width_if_its_shape_allows():
    options = {"preprocessing": "mean=127.5,std=127.5,channels=rgb", "image_size": (32, 16)}
    small.export(small.Faces(3, 4, 8, 8), (1, 3, 16, 16), [0, 2, 3])
    assert load_encoder("model.onnx", **options).preprocess(figures()).shape == (2, 3, 32, 16)
    small.export(small.Faces(3, 4, 8, 8), (1, 3, 16, 16), [0])
    with pytest.raises(ValueError, match=r"cannot take `image_size=\(32, 16\)`.*takes the shape"):
        load_encoder("model.onnx", **options)


def test_a_size_that_cannot_work_is_refused():
    CROPPING["timm ViT"]("model")
    load_encoder("model", image_size=(64, 32)).save_pretrained("saved")
    for name, options, message in [
        ("model", {"image_size": (64, 32), "crop": 0.9}, "Leave `crop` out"),
        ("model", {"image_size": (3, 64, 32)}, "a height and a width"),
        ("model", {"image_size": (64, 0)}, "image_size"),
        ("model", {"image_size": (64, 8)}, "cannot take"),
        ("model", {"image_size": (448, 112)}, "learnt for 224 by 224"),
        ("saved", {"image_size": (32, 64)}, "learnt for 64 by 32"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_encoder(name, **options)


def test_the_flag_that_the_warning_names_is_kept_by_a_verifier(cove):
    small.save_timm("model", "test_resnet")
    for row in range(12):
        Path(f"people/{row}").mkdir(parents=True)
        picture(16, 48, row).save(f"people/{row}/0.png")
    data = "--data", "people", "--encoder", "model", "--num-workers", 0
    cove("embed", *data, "--image-size", 32, warns="such as --image-size 256 128,")
    cove("calibrate", *data, "--image-size", 64, 32, "--far", 0.2)
    assert Verifier.from_pretrained("cove-verifier").encoder["image_size"] == [64, 32]
    figures()[0].save("new.png")
    cove("verify", "--verifier", "cove-verifier", "new.png", "new.png")

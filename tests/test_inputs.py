"""Photos and clips as people save them."""

import numpy as np
import pytest
import soundfile
from PIL import Image

from cove_lightning.encoders.inputs import read_audio, read_image

GREYS = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
UPRIGHT = Image.fromarray(GREYS).convert("RGB")


def rotated_by_exif(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    UPRIGHT.rotate(90, expand=True).save(path, "png", exif=exif)


@pytest.mark.parametrize(
    "save",
    [
        lambda path: Image.fromarray(GREYS).save(path, "png"),
        lambda path: UPRIGHT.convert("CMYK").save(path, "tiff"),
        lambda path: UPRIGHT.convert("RGBA").save(path, "png"),
        lambda path: UPRIGHT.quantize().save(path, "gif"),
        lambda path: Image.fromarray(GREYS.astype(np.uint16) * 257).save(path, "png"),
        lambda path: Image.fromarray(GREYS.astype(np.float32) / 255).save(path, "tiff"),
        lambda path: Image.fromarray(GREYS.astype(np.int32)).save(path, "tiff"),
        rotated_by_exif,
    ],
)
def test_every_form_of_a_photo_gives_the_same_pixels(tmp_path, save):
    save(tmp_path / "photo")
    assert np.array_equal(read_image(tmp_path / "photo"), UPRIGHT)
    assert np.array_equal(read_image((tmp_path / "photo").read_bytes()), UPRIGHT)


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_what_is_transparent_is_white(mode):
    assert read_image(Image.new(mode, (2, 2), 0)).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(("rate", "suffix"), [(8_000, "wav"), (44_100, "flac"), (48_000, "wav")])
def test_stereo_at_any_rate_gives_the_mono_clip(tmp_path, rate, suffix):
    def tone(rate):
        return 0.4 * np.sin(2 * np.pi * 220 * np.arange(rate) / rate)

    soundfile.write(tmp_path / f"clip.{suffix}", np.stack([2 * tone(rate), np.zeros(rate)], axis=1), rate)
    clip = read_audio(tmp_path / f"clip.{suffix}", 16_000, 1)
    assert (clip.shape, clip.dtype) == ((16_000,), np.float32)
    assert np.abs(clip - tone(16_000))[100:-100].max() < 2e-3

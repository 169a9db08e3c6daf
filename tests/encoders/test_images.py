"""Photos as people save them."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageDraw

from cove_lightning.encoders.inputs.images import decode_image

GREYS = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
UPRIGHT = Image.fromarray(GREYS).convert("RGB")


def read_image(source):
    return decode_image(source).value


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


def saved(image, kind, **options):
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


def ring():
    mask = Image.new("L", (64, 64))
    ImageDraw.Draw(mask).ellipse((8, 8, 56, 56), outline=255, width=6)
    return mask


def artwork(mode, grey):
    """One colour everywhere, so that only the transparency draws the ring."""
    if mode == "P":
        image = Image.frombytes("P", (64, 64), ring().point(bool).tobytes())
        image.putpalette([grey] * 6)
        return saved(image, "png", transparency=0)
    image = Image.new("L", (64, 64), grey).convert(mode)
    image.putalpha(ring())
    return saved(image, "png")


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("grey", "ground"), [(0, 255), (128, 255), (240, 128), (255, 128)])
def test_artwork_of_one_colour_keeps_its_shape(mode, grey, ground):
    decoded = decode_image(artwork(mode, grey))
    assert np.array_equal(decoded.value.convert("L"), np.where(ring(), grey, ground))
    assert not decoded.doubts


def test_white_beside_black_is_kept_and_decoding_1_flags_its_loss():
    image = Image.open(io.BytesIO(artwork("RGBA", 255))).copy()
    assert decode_image(image, 1).doubts == ["blank"]
    image.paste((0, 0, 0, 255), (28, 28, 36, 36))
    assert np.unique(read_image(image)).tolist() == [0, 128, 255]
    old = decode_image(image, 1)
    assert (np.unique(old.value).tolist(), old.doubts) == ([0, 255], ["hidden"])


def test_a_cut_out_with_a_white_fringe_stays_on_white():
    image = Image.new("RGBA", (64, 64))
    ImageDraw.Draw(image).ellipse((8, 8, 56, 56), fill="navy", outline="white")
    assert read_image(image).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(("offset", "step"), [(0, 16), (0, 4), (0, 1), (7800, 2), (40_000, 1)])
def test_narrow_data_in_16_bits_keeps_its_detail(offset, step):
    greys = np.arange(256, dtype=np.uint16).reshape(16, 16)
    content = saved(Image.fromarray(offset + step * greys), "png")
    assert np.abs(np.asarray(read_image(content), dtype=int)[..., 0] - greys).max() <= 1
    old = decode_image(content, 1)
    assert np.array_equal(np.asarray(old.value)[..., 0], np.round((offset + step * greys) / 257))
    assert old.doubts in (["flattened"], ["blank"])


def png(width, height, depth, rows):
    def chunk(name, content):
        return struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@pytest.mark.parametrize(("step", "flags"), [(16, ["flattened"]), (257, [])])
def test_narrow_colour_in_16_bits_is_flagged(step, flags):
    row = (np.arange(256).repeat(3) * step).astype(">u2").tobytes()
    assert decode_image(png(256, 2, 16, (b"\0" + row) * 2)).doubts == flags


def test_too_many_pixels_are_refused_from_the_header():
    with pytest.raises(ValueError, match="more pixels than the limit of 178,956,970"):
        read_image(png(20_000, 20_000, 8, b""))


def exif(*entries):
    packed = b"".join(struct.pack("<HHII", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + packed + bytes(4)


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("kind", ["png", "jpeg", "webp"])
@pytest.mark.parametrize(
    "entries",
    [[(274, 3, 1, 6), (282, 2, 2, 55)], [(271, 2, 90, 9000), (274, 3, 1, 6)], [(274, 3, 1, 6), (34665, 4, 1, 9000)]],
)
def test_a_malformed_exif_entry_leaves_the_photo_upright(kind, entries):
    sideways = UPRIGHT.rotate(90, expand=True)
    expected = read_image(saved(sideways, kind)).rotate(-90, expand=True)
    image = read_image(saved(sideways, kind, exif=exif(*entries)))
    assert np.array_equal(image, expected)
    assert np.array_equal(read_image(image), expected)


def test_exif_of_nothing_but_zeros_is_passed_over():
    assert np.array_equal(read_image(saved(UPRIGHT, "png", exif=b"Exif\0\0" + bytes(40))), UPRIGHT)


def test_heic_is_read_and_turned_once():
    upright, tags = UPRIGHT.resize((96, 64)), Image.Exif()
    tags[0x0112] = 6
    content = saved(upright.rotate(90, expand=True), "heif", exif=tags.tobytes(), quality=95)
    assert np.abs(np.asarray(read_image(content), dtype=int) - upright).mean() < 2


@pytest.mark.parametrize(("size", "squeezed"), [((1, 20_000), (1, 200)), ((20_000, 3), (600, 3))])
def test_a_thin_strip_is_squeezed_and_flagged(size, squeezed):
    strip = UPRIGHT.resize(size)
    assert (decode_image(strip).value.size, decode_image(strip).doubts) == (squeezed, ["squeezed"])
    assert decode_image(strip, 1).value.size == size

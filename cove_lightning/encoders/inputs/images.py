"""From a file, bytes or a `PIL` image to an upright, 8-bit RGB image."""

import struct
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from pillow_heif import register_heif_opener
from scipy import ndimage

from cove_lightning.core.doubts import Doubt
from cove_lightning.encoders.inputs.decoded import NEWEST_DECODING, Decoded, open_file

register_heif_opener()

# Most models scale the short side to a fixed size, so memory grows with this ratio.
MOST_ASPECT = 200
_STRIP_PIXELS = 4_000_000
_SURVEY_SIDE = 256
_BACKGROUNDS = (255, 128, 0)
_LEAST_CONTRAST = 32
_MOST_HIDDEN = 0.01
_BLANK_LEVELS = 2
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode_image(source: Any, decoding: int = NEWEST_DECODING["image"]) -> Decoded:
    """The image and its doubts. Decoding 1 always lays it on white, takes 16 bits as full, and never squeezes it."""
    image, deep_colour = _load(source)
    doubts: list[Doubt] = []
    if image.mode.startswith("I") or image.mode == "F":
        image, doubts = _eight_bits(image, decoding)
    if image.has_transparency_data:
        image, doubts = _opaque(image, decoding)
    image = image if image.mode == "RGB" else image.convert("RGB")
    checksum = 0
    for _, strip in _strips(image):
        checksum = zlib.crc32(strip.tobytes(), checksum)
    content, levels = (image.size, checksum), np.ptp(np.array(image.getextrema()), axis=1).max()
    if levels <= _BLANK_LEVELS:
        doubts = [Doubt.BLANK]
    elif deep_colour and levels < 64:  # Pillow keeps only the high byte of each colour
        doubts.append(Doubt.FLATTENED)
    longest = MOST_ASPECT * min(image.size)
    if decoding > 1 and max(image.size) > longest:
        image = image.resize((min(image.width, longest), min(image.height, longest)), Image.Resampling.BOX)
        doubts.append(Doubt.SQUEEZED)
    return Decoded(image, doubts, content)


def _load(source: Any) -> tuple[Image.Image, bool]:
    """An upright copy of the pixels, and whether the file has 16 bits for each colour."""
    if isinstance(source, Image.Image):
        return _upright(source), False
    try:
        with open_file(source) as stream, Image.open(stream) as opened:  # type: ignore[arg-type]
            deep_colour = len(opened.getbands()) > 1 and any(";16" in str(tile[3]) for tile in opened.tile)
            return _upright(opened), deep_colour
    except UnidentifiedImageError:
        raise ValueError("it is damaged, or is not an image in a known format such as JPEG, PNG or HEIC") from None
    except Image.DecompressionBombError:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise ValueError(f"it has more pixels than the limit of {limit:,}. Scale it down") from None


def _upright(image: Image.Image) -> Image.Image:
    # `ImageOps.exif_transpose` also writes the EXIF data back, which fails on any malformed entry.
    image.load()
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):
        orientation = None
    upright = image.transpose(_TURNS[orientation]) if orientation in _TURNS else image.copy()
    for key in ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp"):
        upright.info.pop(key, None)  # or a model's own preprocessing might turn it again
    return upright


def _eight_bits(image: Image.Image, decoding: int) -> tuple[Image.Image, list[Doubt]]:
    """Pillow's own conversion would clip everything over 255 to white."""
    values = np.asarray(image)
    least, most = values.min().item(), values.max().item()
    black, white = 0, 1.0 if image.mode == "F" else 65535
    if image.mode == "I" and most <= 255:  # 32 bits say nothing of the range in use
        white = 255
    if not 0 <= least <= most <= white:
        raise ValueError(f"its grey values are not between 0 and {white}")
    # 8-bit values that were widened to fill 16 bits have no detail to save.
    if decoding > 1 and least < most and (image.mode == "F" or (white > 255 and (values % 257).any())):
        if image.mode != "F":
            white = next(2**bits - 1 for bits in (8, 10, 12, 14, 16) if most < 2**bits)
        if white != 255 and most - least < white / 4:
            black, white = least, most

    def scaled(part: np.ndarray) -> np.ndarray:
        return np.round((part - black) * (255 / (white - black))).astype(np.uint8)

    survey = values[:: -(-image.height // _SURVEY_SIDE), :: -(-image.width // _SURVEY_SIDE)]
    flattened = len(np.unique(scaled(survey))) < min(len(np.unique(survey)), 64) / 2
    return _by_strips(image, lambda strip: Image.fromarray(scaled(np.asarray(strip)))), [Doubt.FLATTENED] * flattened


def _opaque(image: Image.Image, decoding: int) -> tuple[Image.Image, list[Doubt]]:
    """The image on white, or on grey or black where its outline would be lost on white."""
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    survey = np.asarray(image.reduce(-(-max(image.size) // _SURVEY_SIDE)), dtype=np.float64)
    hidden = {grey: _hidden_share(survey, grey) for grey in (_BACKGROUNDS if decoding > 1 else _BACKGROUNDS[:1])}
    grey = min(hidden, key=lambda each: max(hidden[each], _MOST_HIDDEN))
    laid = _by_strips(image, lambda strip: Image.alpha_composite(Image.new("RGBA", strip.size, (grey,) * 3), strip))
    return laid, [Doubt.HIDDEN] * (hidden[grey] > 10 * _MOST_HIDDEN)


def _hidden_share(pixels: np.ndarray, grey: int) -> float:
    """How much of the outline that the alpha channel draws has nothing around it that stands out from this grey."""
    alpha, contrast = pixels[..., 3], np.abs(pixels[..., :3] - grey).max(axis=2)
    outline = (alpha > 0) & (ndimage.minimum_filter(alpha, 3) < ndimage.maximum_filter(alpha, 3))
    faint = ndimage.uniform_filter(alpha * (contrast - _LEAST_CONTRAST), 9) < 0
    return float(faint[outline].mean()) if outline.any() else 0.0


def _by_strips(image: Image.Image, convert: Callable[[Image.Image], Image.Image]) -> Image.Image:
    """An RGB image from a conversion whose working copies would be too large for the whole."""
    converted = Image.new("RGB", image.size)
    for top, strip in _strips(image):
        converted.paste(convert(strip).convert("RGB"), (0, top))
    return converted


def _strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    rows = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))

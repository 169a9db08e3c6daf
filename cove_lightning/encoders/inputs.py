"""From files, bytes and arrays to what a model's preprocessing expects: an RGB image, a mono clip or a text."""

import io
import os
from collections.abc import Mapping
from math import gcd
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError


def read_image(source: Any) -> Image.Image:
    """An upright, 8-bit RGB image. Transparent parts are laid on white."""
    if isinstance(source, Image.Image):
        image = ImageOps.exif_transpose(source)
    else:
        try:
            with Image.open(_file(source)) as opened:
                image = ImageOps.exif_transpose(opened)
        except UnidentifiedImageError:
            raise ValueError("it is damaged, or in a format such as HEIC that must be converted first") from None
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion would clip everything over 255 to white.
        values, white = np.asarray(image), 1.0 if image.mode == "F" else 65535
        if image.mode == "I" and values.max() <= 255:  # 32 bits say nothing of the range in use
            white = 255
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its grey values are not between 0 and {white}")
        image = Image.fromarray(np.round(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def read_audio(source: Any, rate: int, shortest: int) -> np.ndarray:
    """A float32 mono clip at `rate`, from a file or a mapping with `array` and `sampling_rate`."""
    import soundfile
    from scipy.signal import resample_poly

    if isinstance(source, Mapping) and "array" in source:
        clip, own_rate = np.asarray(source["array"], dtype=np.float32), int(source["sampling_rate"])
        if clip.ndim != 1:
            raise ValueError(f"its array must be mono, found the shape {clip.shape}")
    else:
        channels, own_rate = soundfile.read(_file(source), dtype="float32", always_2d=True)
        clip = channels.mean(axis=1)
    if own_rate != rate and len(clip):
        clip = resample_poly(clip, rate // gcd(rate, own_rate), own_rate // gcd(rate, own_rate)).astype(np.float32)
    if len(clip) < shortest:
        raise ValueError(f"it lasts {len(clip) / rate:.3f} s, and the model needs {shortest / rate:.3f} s")
    return clip


def read_text(source: Any) -> str:
    """A text that has something in it."""
    if not isinstance(source, str) or not source.strip():
        raise ValueError("it is empty, or is not UTF-8 text")
    source.encode()  # half of a surrogate pair raises here, and not deep in a tokenizer
    return source


def _file(source: Any) -> Any:
    """A path, bytes, or the `bytes` and `path` mapping of `datasets`, as something that a decoder opens."""
    if isinstance(source, Mapping):
        source = source["path"] if source.get("bytes") is None else source["bytes"]
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"it is {type(source).__name__}, not a file")
    return os.fspath(source)

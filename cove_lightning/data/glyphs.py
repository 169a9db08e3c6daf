"""The default data, which needs no download: characters as identities, drawn in the DejaVu faces of matplotlib."""

import io
import unicodedata
from collections import Counter
from hashlib import sha256
from pathlib import Path

import matplotlib
from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFont

from cove_lightning.core import hashing
from cove_lightning.data import schema
from cove_lightning.data.source import Source

SIDE = 112
SAMPLES_EACH = 4
FACES = [
    f"DejaVu{family}{style}"
    for family, slant in (("Sans", "Oblique"), ("SansMono", "Oblique"), ("Serif", "Italic"))
    for style in ("", "-Bold", f"-{slant}", f"-Bold{slant}")
]


def read_glyphs() -> Source:
    """Each letter that all the faces have, in a few of them."""
    paths = {face: str(Path(matplotlib.get_data_path(), "fonts", "ttf", f"{face}.ttf")) for face in FACES}
    fonts = {
        face: ImageFont.truetype(path, SIDE * 0.6, layout_engine=ImageFont.Layout.BASIC) for face, path in paths.items()
    }
    codes = set.intersection(*(set(FT2Font(path).get_charmap()) for path in paths.values()))
    letters = [chr(code) for code in sorted(codes) if unicodedata.category(chr(code)).startswith("L")]
    # Latin A and Greek Alpha are one shape, and would be impostors that nothing can tell apart.
    shapes = {
        letter: {face: sha256(_draw(letter, font).tobytes()).digest() for face, font in fonts.items()}
        for letter in letters
    }
    owners = Counter(shape for by_face in shapes.values() for shape in set(by_face.values()))
    images, identities, ids = [], [], []
    for character, by_face in shapes.items():
        if any(owners[shape] > 1 for shape in by_face.values()):
            continue
        identity = f"U+{ord(character):04X} {character}"
        unlike = {shape: face for face, shape in by_face.items()}
        for face in hashing.shuffle(unlike.values(), "faces", identity)[:SAMPLES_EACH]:
            stream = io.BytesIO()
            _draw(character, fonts[face]).save(stream, "png")
            images.append({"bytes": stream.getvalue(), "path": None})
            identities.append(identity)
            ids.append(f"{identity}/{face}")
    return Source(schema.make_dataset("image", images, identities, sample_id=ids), {"kind": "built-in"})


def _draw(character: str, font: ImageFont.FreeTypeFont) -> Image.Image:
    image = Image.new("L", (SIDE, SIDE), "white")
    ImageDraw.Draw(image).text((SIDE / 2, SIDE / 2), character, fill="black", font=font, anchor="mm")
    return image

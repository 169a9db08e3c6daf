"""Thumbnails and texts of the samples that a report names."""

import io
from base64 import b64encode
from typing import Any

from cove_lightning.data import schema
from cove_lightning.encoders.inputs import read_image

THUMBNAIL_SIDE = 96
PREVIEW_CHARACTERS = 200


def previews(dataset: Any, named: set[tuple[str, str]]) -> dict[str, dict[str, str]]:
    """The `previews` field of a report, for some samples by identity and id."""
    labels = zip(schema.column(dataset, "identity"), schema.column(dataset, "sample_id"), strict=True)
    shown: dict[str, dict[str, str]] = {}
    rows = list(schema.undecoded(dataset).select([index for index, label in enumerate(labels) if label in named]))
    for row in sorted(rows, key=_is_reference):
        key = f"{row['identity']}\n{row['sample_id']}"
        if key in shown and _is_reference(row):  # an id need only be unique within its side
            key += "\nreference"
        if "text" in row:
            shown[key] = {"text": row["text"][:PREVIEW_CHARACTERS]}
        elif "image" in row:
            image, stream = read_image(row["image"]), io.BytesIO()
            image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
            image.save(stream, "png")
            shown[key] = {"thumbnail": b64encode(stream.getvalue()).decode()}
    return shown


def _is_reference(row: dict[str, Any]) -> bool:
    return str(row.get("side")).casefold() in ("reference", "gallery")

"""Thumbnails and texts of the samples that a report names."""

import io
from base64 import b64encode

from cove_lightning.core.rows import REFERENCE
from cove_lightning.data import schema
from cove_lightning.data.source import Source
from cove_lightning.encoders.inputs.images import decode_image

THUMBNAIL_SIDE = 96
PREVIEW_CHARACTERS = 200


def previews(source: Source, named: set[tuple[str, str]]) -> dict[str, dict[str, str]]:
    """The `previews` field of a report, for some samples by identity and id."""
    labels = list(zip(source.labels["identities"], source.labels["sample_ids"], strict=True))
    is_reference = [side == REFERENCE for side in source.labels.get("sides", [None] * len(source))]
    places = sorted((place for place, label in enumerate(labels) if label in named), key=is_reference.__getitem__)
    shown: dict[str, dict[str, str]] = {}
    for place, row in zip(places, schema.undecoded(source.dataset).select(places), strict=True):
        key = "\n".join(labels[place])
        if key in shown and is_reference[place]:  # an id need only be unique within its side
            key += "\nreference"
        if "text" in row:
            shown[key] = {"text": row["text"][:PREVIEW_CHARACTERS]}
        elif "image" in row:
            image, stream = decode_image(row["image"]).value, io.BytesIO()
            image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
            image.save(stream, "png")
            shown[key] = {"thumbnail": b64encode(stream.getvalue()).decode()}
    return shown

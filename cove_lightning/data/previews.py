"""Thumbnails and texts of the samples that a report names, or that a person reviews."""

import io
from base64 import b64encode
from collections.abc import Sequence
from typing import Any

from cove_lightning.core.rows import REFERENCE
from cove_lightning.data import schema
from cove_lightning.data.source import Source
from cove_lightning.encoders.inputs.images import decode_image

THUMBNAIL_SIDE, REVIEWED_SIDE = 96, 480
CLIP_SECONDS, CLIP_RATE = 20, 16_000
PREVIEW_CHARACTERS = 200


def previews(source: Source, named: set[tuple[str, str]]) -> dict[str, dict[str, str]]:
    """Return the `previews` field of a report, for the samples that are `named` by identity and id."""
    labels = list(zip(source.labels["identities"], source.counted_labels["sample_ids"], strict=True))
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
            shown[key] = {"thumbnail": _picture(row["image"], THUMBNAIL_SIDE, "png")}
    return shown


def media_of(source: Source, rows: Sequence[int]) -> dict[int, str]:
    """Return each row's picture, or the start of its clip, as a data URL for the review page."""
    if source.dataset is None or "text" in source.dataset.column_names:
        return {}
    found = {}
    for row, sample in zip(rows, schema.undecoded(source.dataset).select(rows), strict=True):
        if "image" in sample:
            found[row] = f"data:image/jpeg;base64,{_picture(sample['image'], REVIEWED_SIDE, 'jpeg')}"
        else:
            found[row] = f"data:audio/mpeg;base64,{_sound(sample['audio'])}"
    return found


def _picture(sample: Any, side: int, kind: str) -> str:
    image, stream = decode_image(sample).value, io.BytesIO()
    image.thumbnail((side, side))
    image.save(stream, kind)
    return b64encode(stream.getvalue()).decode()


def _sound(sample: Any) -> str:
    import av

    from cove_lightning.encoders.inputs.clips import decode_clip

    wave = decode_clip(sample, rate=CLIP_RATE, shortest=1).value[None, : CLIP_SECONDS * CLIP_RATE]
    frame, stream = av.AudioFrame.from_ndarray(wave, format="fltp", layout="mono"), io.BytesIO()
    frame.sample_rate = CLIP_RATE
    with av.open(stream, "w", format="mp3") as file:
        track: Any = file.add_stream("mp3", rate=CLIP_RATE, layout="mono")
        file.mux([*track.encode(frame), *track.encode(None)])
    return b64encode(stream.getvalue()).decode()

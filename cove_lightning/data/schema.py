"""The one schema of all data sets of samples, and which files hold samples."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from hashlib import sha256
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

import numpy as np

from cove_lightning.core import options
from cove_lightning.core.labels import as_labels
from cove_lightning.core.rows import HEADERS
from cove_lightning.storage import files

if TYPE_CHECKING:
    from datasets import Dataset
# Formats that may not decode are listed too, so that they are named as unreadable and not passed over.
_SUFFIXES = {
    "image": "jpg jpeg jfif png webp bmp gif tif tiff pgm ppm pbm pnm jp2 avif heic heif",
    "audio": "wav flac ogg oga opus mp3 aif aiff au m4a aac wma sph",
    "text": "txt md",
}
_MODALITY_OF_SUFFIX = {f".{suffix}": modality for modality, listed in _SUFFIXES.items() for suffix in listed.split()}


def modality_of(dataset: "Dataset") -> str:
    """The name of a data set's input column."""
    found = [modality for modality in options.MODALITIES if modality in dataset.column_names]
    if len(found) != 1:
        raise ValueError(
            "The data needs exactly one of image, text and audio; found "
            f"{dataset.column_names}. Rename its columns, or read it with `load_data`."
        )
    return found[0]


def media_feature(modality: str, *, decode: bool) -> Any:
    """The `datasets` type of a column. Audio is never decoded by `datasets`, which would need FFmpeg."""
    import datasets  # slow to import, and tables of embeddings do without

    if modality == "text":
        return datasets.Value("string")
    return datasets.Image(decode=decode) if modality == "image" else datasets.Audio(decode=False)


def joined_texts(columns: Sequence[Sequence[str]]) -> list[str]:
    """Each row's cells with a space between them. Empty ones are left out."""
    return [" ".join(filter(None, cells)) for cells in zip(*columns, strict=True)]


def not_joinable(source: object, name: str) -> ValueError:
    """The error for a column that holds no texts, among several that are to be joined."""
    return ValueError(
        f"Only texts can be joined, and the column {name} of {source} is not read as text. Give one `input_column`."
    )


def one_or_all(names: Sequence[str]) -> str | list[str]:
    """Input columns as a description records them."""
    return list(names) if names[1:] else names[0]


def make_dataset(
    modality: str, inputs: Sequence[Any], identities: Sequence[str] | None, **labels: Sequence[Any] | None
) -> "Dataset":
    """A data set of texts, or of images or clips as paths or bytes. Labels that are None are left out."""
    from datasets import Dataset

    given = {modality: inputs, "identity": identities, **labels}
    columns = {name: each for name, each in given.items() if each is not None}
    return with_input_type(Dataset.from_dict(columns), modality, decode=True)


def with_input_type(dataset: "Dataset", modality: str, *, decode: bool) -> "Dataset":
    """Return the data set with its input column in our type. Casting texts would copy them, and show a progress bar."""
    feature = dataset.features[modality]
    if holds_arrays(feature) or feature == media_feature(modality, decode=decode):
        return dataset
    return dataset.cast_column(modality, media_feature(modality, decode=decode))


def from_files(modality: str, paths: Iterable[str | PurePath]) -> list[str | None]:
    """Return the input column for files: their paths or, for texts, their content (None if unreadable)."""
    if modality == "text":
        return [_read_text(Path(path)) for path in paths]
    names = list(map(str, paths))
    if odd := next((name for name in names if not is_utf8(name)), None):
        raise ValueError(f"The path {display_name(odd)} is not UTF-8. Rename the file or folder.")
    return list(names)


def is_utf8(name: str) -> bool:
    """Whether a name from the file system can be stored as text."""
    return name.isascii() or not any("\ud800" <= character <= "\udfff" for character in name)


def display_name(path: str | PurePath) -> str:
    """A path for a message: on one line, and with the bytes that are not UTF-8 escaped."""
    text = os.fsencode(path).decode(errors="backslashreplace")
    return text if text.isprintable() else repr(text)


def _read_text(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8-sig").strip() if path.is_file() else None  # a pipe would never end
    except (OSError, ValueError):
        return None


def undecoded(dataset: "Dataset") -> "Dataset":
    """The data set with images and clips as `bytes` and `path`, for the encoder to decode."""
    return with_input_type(dataset.with_format(None), modality_of(dataset), decode=False)


def holds_arrays(feature: object) -> bool:
    """Whether a column has clips as `array` and `sampling_rate`. A cast to `datasets.Audio` would drop the array."""
    return isinstance(feature, dict) and {"array", "sampling_rate"} <= set(feature)


def column(dataset: "Dataset", name: str, *, allow_missing: bool = False) -> list[str]:
    """A column of labels as text."""
    if name not in dataset.column_names:
        raise ValueError(f"The data has no column {name}. Its columns are {', '.join(dataset.column_names)}.")
    values = dataset.select_columns(name).with_format(None)[:][name]
    return as_labels(values, f"The column {name}", allow_missing=allow_missing)


def content_hashes(dataset: "Dataset") -> Iterator[str | None]:
    """A hash of each input's bytes, or None where there are none to read."""
    modality = modality_of(dataset)
    inputs = undecoded(dataset).select_columns(modality)
    if holds_arrays(inputs.features[modality]):
        yield from (_hash_of_array(row[modality]) for row in inputs)
        return
    for batch in inputs.iter(256):
        for item in batch[modality]:
            try:
                content = item.encode() if modality == "text" else item["bytes"]
                is_held = content or modality == "text"
                digest = sha256(content).hexdigest() if is_held else files.sha256_of(Path(item["path"]))
                yield digest and digest[:32]
            except (OSError, AttributeError, TypeError):
                yield None


def contents_under_transform(dataset: "Dataset", hashes: Sequence[str | None], inputs: Sequence[str]) -> list[Any]:
    """Return a key for each sample that its copies share. A transform may cut a file by any column but the labels."""
    others = [name for name in dataset.column_names if name not in (*inputs, *HEADERS, *HEADERS.values())]
    if not others:
        return list(hashes)
    return [digest and (digest, repr(row)) for digest, row in zip(hashes, dataset.select_columns(others), strict=True)]


def _hash_of_array(clip: Mapping[str, Any] | None) -> str | None:
    if clip is None or clip["array"] is None:
        return None
    try:
        samples = np.asarray(clip["array"])
    except ValueError:  # channels of unlike lengths
        return None
    header = f"{clip['sampling_rate']} {samples.dtype} {samples.shape}"
    return sha256(header.encode() + samples.tobytes()).hexdigest()[:32]


def ids_from_content(identities: Iterable[str], hashes: Iterable[str | None]) -> list[str]:
    """Sample ids that do not depend on row order. Equal inputs of one identity are numbered, and so kept apart."""
    copies: Counter[str] = Counter()
    ids = []
    for identity, digest in zip(identities, hashes, strict=True):
        name = f"{identity}#{(digest or 'empty')[:12]}"
        copies[name] += 1
        ids.append(name if copies[name] == 1 else f"{name}-{copies[name]}")
    return ids


def with_sample_ids(dataset: "Dataset") -> "Dataset":
    """The data set with a `sample_id` column, made from the content if it has none."""
    if "sample_id" in dataset.column_names:
        return dataset
    hashes, modality = list(content_hashes(dataset)), modality_of(dataset)
    # Equal inputs on two sides or in two sessions must not be numbered by the order of their rows.
    owners = ["identity", *(name for name in ("side", "session") if name in dataset.column_names)]
    ids = ids_from_content(map("#".join, zip(*(column(dataset, name) for name in owners), strict=True)), hashes)
    if modality != "text" and None in hashes:  # a missing file has no content, and messages must lead to it
        rows = [row for row, digest in enumerate(hashes) if digest is None]
        for row, item in zip(rows, undecoded(dataset).select(rows)[:][modality], strict=True):
            ids[row] = (item or {}).get("path") or ids[row]
    return dataset.add_column("sample_id", ids)


def modality_of_file(name: str) -> str | None:
    """What a file holds, by its suffix."""
    return _MODALITY_OF_SUFFIX.get(name[name.rfind(".") :].lower())

"""What the decoders of images, clips and texts share."""

import io
import os
from collections.abc import Hashable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import file_digest
from typing import Any

from cove_lightning.core.doubts import Doubt

# Raise a modality's number when its inputs decode otherwise, and keep the earlier ways for the verifiers that use them.
NEWEST_DECODING = {"image": 2, "audio": 2, "text": 1}
CHANGED = "it changed while the command ran"
_QUOTED = 20


@dataclass(frozen=True)
class Decoded:
    """An RGB image, a mono clip or a text, with its doubts, and a key that is equal for inputs of equal content."""

    value: Any
    doubts: list[Doubt]
    content: Hashable


def require_list(samples: Any, name: str) -> None:
    """Refuse raw inputs, which messages call `name`, unless looping over them gives each input once and in order."""
    kind = type(samples)
    if isinstance(samples, Mapping) or hasattr(kind, "columns") or hasattr(kind, "column_names"):
        advice = 'Give the one column that holds the inputs, such as table["text"], or put a single input in a list.'
    elif isinstance(samples, set | frozenset):
        advice = "It has no order for the results to follow, so make a list of it."
    elif isinstance(samples, Iterator):
        advice = "It can be read only once, so make a list of it."
    elif isinstance(samples, str | bytes) or not isinstance(samples, Sized):
        advice = "Put a single one in a list too."
    elif getattr(samples, "ndim", 1) != 1:
        advice = f"It has the shape {tuple(samples.shape)}. Give one column of inputs, or embeddings and no `encoder`."  # type: ignore[attr-defined]
    else:
        return
    raise ValueError(f"The {name} must be a list of texts, paths, images or clips, found {kind.__name__}. {advice}")


@contextmanager
def open_file(source: Any) -> Iterator[io.BufferedIOBase]:
    """A local path, bytes, or the `bytes` and `path` mapping of `datasets`, as a stream.

    A mapping may also have `sha256`, the start of the file's hash. Reading anything else is then an error.
    """
    expected = None
    if isinstance(source, Mapping):
        expected = source.get("sha256")
        source = source.get("path") if source.get("bytes") is None else source["bytes"]
    if isinstance(source, bytes):
        yield io.BytesIO(source)
        return
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"it is {type(source).__name__}, not a file")
    file = io.FileIO(source)
    file.name = ""  # the bytes alone decide the format, as they alone find an embedding in the cache
    with io.BufferedReader(file) as stream:
        if expected is None:
            yield stream
            return
        written = os.fstat(file.fileno()).st_mtime_ns
        _require_content(stream, expected)
        yield stream
        # The hash shows an edit that keeps the time, and the time one that was undone again.
        _require_content(stream, expected)
        if os.fstat(file.fileno()).st_mtime_ns != written:
            raise ValueError(CHANGED)


def _require_content(stream: io.BufferedIOBase, expected: str) -> None:
    stream.seek(0)
    if not file_digest(stream, "sha256").hexdigest().startswith(expected):
        raise ValueError(CHANGED)
    stream.seek(0)


def name_of(source: Any, row: int, modality: str) -> str:
    """What messages call an input: its file or its text, and otherwise its place in the list."""
    if modality == "text" and isinstance(source, str) and source.strip():
        # Texts that are cut often start alike.
        return repr(source if len(source) <= 3 * _QUOTED else f"{source[: 2 * _QUOTED]}...{source[-_QUOTED:]}")
    file = source.get("path") if isinstance(source, Mapping) else getattr(source, "filename", source)
    is_file = isinstance(file, os.PathLike) or (isinstance(file, str) and modality != "text")
    return str(file) if is_file and file else f"sample {row}"

"""Kaldi's archives of vectors, the scp files that index them, and utt2spk."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from cove_lightning.data.tables import text_tables

SPEAKERS = "utt2spk"
# How a matrix starts, in binary or as text. The library prints its errors, so it cannot be left to try both kinds.
_MATRIX = re.compile(rb"\0B[FDC]M|\s*\[\s*\n")
_DAMAGED = "it is cut short or damaged, or holds other things than one vector for each utterance"


def read_vectors(path: Path, encoding: str) -> tuple[list[str], np.ndarray]:
    """Each utterance's key, and their vectors."""
    try:
        import kaldi_native_io
    except ImportError:
        raise ValueError(f'Reading {path} needs a Kaldi library: pip install "cove-lightning[kaldi]".') from None
    if path.suffix.lower() == ".ark":
        vectors = _archive(kaldi_native_io, path)
    else:
        listed = _by_key(path, encoding).items()
        vectors = {key: _indexed(kaldi_native_io, path, number, key, place) for key, (number, place) in listed}
    if len(widths := sorted({len(each) for each in vectors.values()})) != 1:
        raise ValueError(f"{path} must hold vectors of one length, found {widths or 'none'}.")
    return list(vectors), np.stack(list(vectors.values()))


def read_speakers(path: Path, keys: list[str], encoding: str) -> list[str]:
    """The speaker of each key, from an utt2spk file, which may list others too."""
    listed = _by_key(path, encoding)
    for number, speaker in listed.values():
        if len(speaker.split()) > 1:
            raise ValueError(
                f"{path}, line {number}: found {speaker!r:.60} for one speaker. Give utt2spk, not spk2utt."
            )
    if absent := [key for key in keys if key not in listed]:
        raise ValueError(f"Utterances that {path} lacks: {len(absent):,}, such as {absent[0]!r}. Add their speakers.")
    return [listed[key][1] for key in keys]


def _by_key(path: Path, encoding: str) -> dict[str, tuple[int, str]]:
    """The number and the rest of each line, by its first word."""
    listed: dict[str, tuple[int, str]] = {}
    for number, line in enumerate(text_tables.plain_lines(path, encoding), 1):
        if len(words := line.split(maxsplit=1)) == 1:
            raise ValueError(f"{path}, line {number}: found {line!r:.60}, but a line has a key, a space and a value.")
        if words and listed.setdefault(words[0], (number, words[1]))[1] != words[1]:
            raise ValueError(f"{path}, line {number}: {words[0]!r} is on line {listed[words[0]][0]} too. Delete one.")
    return listed


def _archive(library: Any, path: Path) -> dict[str, np.ndarray]:
    first_value = _bytes_at(path, 0, 4096).lstrip().partition(b" ")[2]
    base: Any = (
        library.SequentialFloatMatrixReader if _MATRIX.match(first_value) else library.SequentialFloatVectorReader
    )

    class Reader(base):
        def close(self) -> bool:
            # Damage merely ends the iteration. Only this result tells of it, and the library's wrapper drops that.
            return bool(self._impl is None or not self.is_open or self._impl.close())

    vectors: dict[str, np.ndarray] = {}
    try:
        # An absolute path that ends in .ark is never read as a command.
        with Reader(f"ark:{path.absolute()}") as reader:
            for key, vector in reader:
                if key in vectors:
                    raise ValueError(f"{path} holds the utterance {key!r} twice. Give each its own key.")
                vectors[key] = _as_vector(vector, path, key)
            if reader.close():
                return vectors
    except (RuntimeError, UnicodeDecodeError):
        pass
    raise ValueError(f"Cannot read {path}: {_DAMAGED}.")


def _indexed(library: Any, path: Path, number: int, key: str, place: str) -> np.ndarray:
    """The library would run a command that stands for a file, so it is given only a file that exists, and an offset."""
    if "|" in place:
        raise ValueError(
            f"{path}, line {number}: {place!r:.80} is a command, and none is run. Write the vectors to an ark file."
        )
    name, _, offset = place.rpartition(":")
    name, offset = (name, offset) if offset.isdecimal() else (place, "0")
    archive = next(filter(Path.is_file, (Path(name), path.parent / name)), None)
    if archive is None:
        raise ValueError(
            f"{path}, line {number}: there is no file {name}. Run from the folder that its paths start from, correct "
            "its paths, or give the ark file itself."
        )
    kind = library.FloatMatrix if _MATRIX.match(_bytes_at(archive, int(offset), 16)) else library.FloatVector
    try:
        stored = kind.read(f"{archive.absolute()}:{int(offset)}")
        return _as_vector(stored.numpy(), path, key)
    except (RuntimeError, UnicodeDecodeError):
        raise ValueError(f"{path}, line {number}: cannot read {place}: {_DAMAGED}.") from None


def _bytes_at(path: Path, offset: int, count: int) -> bytes:
    with path.open("rb") as stream:
        stream.seek(offset)
        return stream.read(count)


def _as_vector(values: np.ndarray, path: Path, key: str) -> np.ndarray:
    """A copy of an utterance's vector, which may be stored as a matrix of one row."""
    if values.ndim == 2 and len(values) != 1:
        raise ValueError(
            f"{path} holds a matrix of {len(values):,} rows for {key!r}, which looks like frame features. Give one "
            "vector for each utterance."
        )
    return np.array(values).reshape(-1)

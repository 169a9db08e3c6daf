"""Kaldi's archives of vectors, the scp files that index them, and utt2spk."""

from pathlib import Path
from typing import Any

import numpy as np

from cove_lightning.data import text_tables

SPEAKERS = "utt2spk"
_DAMAGED = "it is cut short or damaged, or holds other things than one vector for each utterance"


def read_vectors(path: Path, encoding: str) -> tuple[list[str], np.ndarray]:
    """Each utterance's key, and their vectors."""
    try:
        import kaldi_native_io
    except ImportError:
        raise ValueError(f'Reading {path} takes a Kaldi library: pip install "cove-lightning[kaldi]".') from None
    if path.suffix.lower() == ".ark":
        vectors = _archive(kaldi_native_io, path)
    else:
        listed = _by_key(path, encoding).items()
        vectors = {key: _indexed(kaldi_native_io, path, number, place) for key, (number, place) in listed}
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
    class Reader(library.SequentialFloatVectorReader):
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
                vectors[key] = np.array(vector)
            if reader.close():
                return vectors
    except (RuntimeError, UnicodeDecodeError):
        pass
    raise ValueError(f"Cannot read {path}: {_DAMAGED}.")


def _indexed(library: Any, path: Path, number: int, place: str) -> np.ndarray:
    """The library would run a command that stands for a file, so it is given only a file that exists, and an offset."""
    if "|" in place:
        raise ValueError(
            f"{path}, line {number}: {place!r:.80} is a command, and none is run. Write the vectors to an ark file."
        )
    name, _, offset = place.rpartition(":")
    name, offset = (name, offset) if offset.isdecimal() else (place, "0")
    # Kaldi's paths start from where the recipe ran, which is seldom known.
    archive = next((each for each in (Path(name), path.parent / name) if each.is_file()), None)
    if archive is None:
        raise ValueError(
            f"{path}, line {number}: there is no file {name}. Run from the folder that its paths start from, or give "
            "the ark file itself."
        )
    try:
        return np.array(library.FloatVector.read(f"{archive.absolute()}:{int(offset)}").numpy())
    except (RuntimeError, UnicodeDecodeError):
        raise ValueError(f"{path}, line {number}: cannot read {place}: {_DAMAGED}.") from None

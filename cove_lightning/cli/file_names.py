"""Tells the names of files from texts. Names in one folder differ by a few letters, so as texts they would match."""

import os
import re
from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path

from cove_lightning.core.warning_classes import InputWarning, warn
from cove_lightning.data.suffixes import modality_of_file

_DOCUMENTS = "text rtf pdf doc docx odt ppt pptx xls xlsx csv tsv json jsonl xml htm html eml msg log rst tex srt mp4"
_DOCUMENT = re.compile(rf"\.({_DOCUMENTS.replace(' ', '|')})$", re.IGNORECASE)
_WEB_ADDRESS = re.compile(r"(https?://|www\.)\S+$")
_ROOTED = re.compile(r"[A-Za-z]:/|file:/|(\.\.?|~)/\w|//\w[^/]*/|/\w[^/\s]*/\w")
LONGEST_NAME = 1024
FEW_WORDS = 3


class _Sign(IntEnum):
    NONE = 0
    SENTENCE = 1  # ends with a file's name, as "I cannot open report.pdf" does
    DOUBTFUL = 2  # such as "meeting notes.txt", or a word that a file is called too
    SURE = 3


def require_texts(texts: Sequence[str], folder: Path) -> None:
    """Refuse probes, followed by their references, among which is the name of a file, whether it exists or not."""
    signs = {text: _sign(text, folder) for text in dict.fromkeys(texts)}
    count, doubted = len(texts) // 2, None
    for pair in zip(texts[:count], texts[count:], strict=True):
        weaker, stronger = sorted(pair, key=lambda text: signs[text])
        alone = count == 1 and _exists(stronger, folder)
        if signs[stronger] == _Sign.SURE or signs[weaker] == _Sign.DOUBTFUL or alone:
            raise ValueError(
                f"{stronger!r:.200} names a file, but this verifier is one of texts and would compare the name itself. "
                "To compare what text files hold, set `text_files=True`. If the name is the text, put it in a file too."
            )
        if signs[weaker] or (signs[stronger] and _exists(stronger, folder)):
            doubted = doubted or stronger
    if doubted:
        warn(
            f"{doubted!r:.200} may name a file, but is compared as a text. To read files, set `text_files=True`.",
            InputWarning,
        )


def _sign(text: str, folder: Path) -> _Sign:
    if len(text) > LONGEST_NAME or "\n" in text:
        return _Sign.NONE
    path = text.strip("\"'").replace("\\", "/")
    parent, _, name = path.rpartition("/")
    if _exists(text, folder):
        return _Sign.DOUBTFUL if path.replace(" ", "").isalpha() else _Sign.SURE
    words, is_media = path.split(), modality_of_file(name) is not None
    if _WEB_ADDRESS.search(path):
        return _Sign.SURE if is_media and len(words) == 1 else _Sign.NONE
    in_a_folder = bool(parent.strip("/.")) and any(os.path.isdir(place / parent) for place in (folder, Path()))  # noqa: PTH112
    if (is_media or _DOCUMENT.search(name)) and name.rfind(".") > 0:
        numbered = re.search(r" [\d(][\d()._-]*\.\w+$", name)
        if len(words) == 1 or "/" in words[0] or in_a_folder or numbered:
            return _Sign.SURE
        return _Sign.DOUBTFUL if len(words) <= FEW_WORDS or parent else _Sign.SENTENCE
    if len(words) == 1 and parent:
        # Neither "and/or" nor "24/7" has a numbered or joined name at its end.
        generated = re.search(r"[^\W\d]_\w|[^\W\d]-?\d{3}|\d\.[a-z]+$", name)
        if in_a_folder or _ROOTED.match(path) or generated:
            return _Sign.SURE
    return _Sign.NONE


def _exists(text: str, folder: Path) -> bool:
    # These functions of os.path answer for any text, where those of Path raise on a long one.
    spellings = {text, os.path.expanduser(text.strip("\"'").replace("\\", "/").replace("\0", ""))}  # noqa: PTH111
    return any(os.path.isfile(place / each) for place in (folder, Path()) for each in spellings)  # noqa: PTH113

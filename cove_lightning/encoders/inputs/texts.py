"""Texts, and how much of one a tokenizer lets through."""

import math
import re
import unicodedata
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from cove_lightning.core import labels
from cove_lightning.core.doubts import Doubt
from cove_lightning.encoders.inputs.decoded import Decoded

# Uncased tokenizers drop these by design. The marks of other scripts, such as vowel signs, do count.
_ACCENTS = re.compile("[\u0300-\u036f]")
# Marks of a missing value that are met among texts, beside those that are met among labels.
_OTHER_MARKS = re.compile(r"-nan|-?1\.#(ind|qnan)|#?n ?/ ?a|not (available|applicable)", re.IGNORECASE)
# Letters, marks and symbols that draw nothing: fillers, variation selectors, and the blanks of Braille and of music.
_DRAWN_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2065\u2800\u3164\ufe00-\ufe0f\uffa0\ufff0-\ufff8\ufffc"
    "\U0001d159\U000e0000-\U000e0fff]"
)
_AROUND_A_MARK = "\"'[]{},;|"


class TokenCheck:
    """The doubts of a text under a transformers tokenizer that keeps `most` tokens, and is given it `cleaned`."""

    def __init__(self, tokenizer: Any, prompt: str | None, most: float, cleaned: Callable[[str], str] = str) -> None:
        # Each call sets a tokenizer's truncation, so sharing the model's would change it under another thread.
        self.tokenizer = deepcopy(tokenizer)
        self.cleaned = cleaned
        self.most = most
        self._prompt, self._room = prompt or "", most - tokenizer.num_special_tokens_to_add()

    def __call__(self, text: str) -> list[Doubt]:
        tokens = self._tokens(text)
        ids = tokens["input_ids"]
        if not ids:
            return [Doubt.BLANK]
        unknown_id = self.tokenizer.unk_token_id
        unknown = [place for place, token in enumerate(ids) if token == unknown_id]
        # One unknown token can stand for a whole sentence in a script without spaces.
        spans = [tokens.token_to_chars(place) for place in unknown] if tokens.is_fast else []
        lost = sum(end - start for start, end in spans)
        mostly_unknown = 2 * len(unknown) >= len(ids) or 2 * lost >= len("".join(text.split()))
        length = len(self._tokens(self._prompt + text)["input_ids"] if self._prompt else ids)
        return [Doubt.UNKNOWN] * mostly_unknown + [Doubt.CUT] * (length > self._room)

    def knows_part_of(self, text: str) -> bool:
        """Whether more than spaces is left of a text without its unknown tokens."""
        known = [token for token in self._tokens(text)["input_ids"] if token != self.tokenizer.unk_token_id]
        return bool(self.tokenizer.decode(known).strip())

    def _tokens(self, text: str) -> Any:
        return self.tokenizer(self.cleaned(text), add_special_tokens=False, verbose=False)


def decode_text(source: Any, check: Callable[[str], list[Doubt]] | None = None, *, keyed: bool = True) -> Decoded:
    """A text that has something in it, and if `keyed` its content: all but case, spacing, accents and Unicode form."""
    if not isinstance(source, str):
        found = "it is missing, or is not UTF-8 text" if source is None else f"it is {type(source).__name__}, not text"
        raise ValueError(found)
    if not source.strip():
        raise ValueError("it is empty, or is not UTF-8 text")
    source.encode()  # half of a surrogate pair raises here, and not deep in a tokenizer
    content = _ACCENTS.sub("", "".join(unicodedata.normalize("NFKD", source).casefold().split())) if keyed else ""
    if not (visible := _visible(source)):
        return Decoded(source, [Doubt.BLANK], hash(content))
    doubts = check(source) if check else []
    return Decoded(source, doubts + [Doubt.MISSING] * _only_marks_missing(visible), hash(content))


def is_empty(source: Any) -> bool:
    """Whether a text has nothing to see, or is the None, NaN or NA of a table's empty cell."""
    if isinstance(source, str):
        return not _visible(source)
    return source is None or type(source).__name__ == "NAType" or (isinstance(source, float) and math.isnan(source))


def _visible(text: str) -> str:
    """A text without the characters that draw nothing, and without spaces at its ends."""
    if not text.isprintable():
        text = "".join(each for each in text if each.isspace() or unicodedata.category(each) not in ("Cc", "Cf"))
    return _DRAWN_BLANK.sub("", text).strip()


def _only_marks_missing(text: str) -> bool:
    """Whether a text is nothing but marks such as nan or NULL. Columns that are joined give one mark each."""
    text = labels.tidy_label(text)
    for word in text.split():
        if (bare := word.strip(_AROUND_A_MARK)) and not labels.PLACEHOLDER.fullmatch(bare):
            return bool(_OTHER_MARKS.fullmatch(text))
    return bool(text)

"""Identities, groups and sample ids. All are kept as text, so 7 and "7" are one label and "007" is another."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from typing import Any, TypeVar

import numpy as np

Label = TypeVar("Label")

# What data sets, data frames, databases and spreadsheets write where they have no label.
PLACEHOLDER = re.compile(
    r"-1([.,]0+)?|-+|\?+|n[/.]?a\.?|na[nt]|none|null|nil|\\n|undefined|unknown|unlabell?ed|missing"
    r"|[(<](na|null|none|blank)[)>]|#(n/?a|nv|ref|value|name|div/0|num|null|error)[!?]?",
    re.IGNORECASE,
)
_INVISIBLE = " \t\r\n\ufeff\u200b\u200e\u200f"  # with the byte-order mark, and the marks that pasting leaves
_SCIENTIFIC = re.compile(r"-?\d(?:[.,](\d+))?[Ee]\+(\d{1,3})")
_DECIMAL = re.compile(r"(-?\d+)[.,](\d{1,2})")  # three decimals may be thousands
_THOUSANDS = re.compile(r"-?\d{1,3}([,.' ])\d{3}(\1\d{3})*")
_KEPT_DIGITS = 15  # of a number, by a spreadsheet or a 64-bit float
_FULLY_SHOWN_DIGITS = 11


def tidy_label(text: str) -> str:
    """Return one spelling for labels that look the same, since two spellings would make two identities."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ").strip(_INVISIBLE)
    return text.rstrip("\0").strip().replace("\r\n", "\n")  # fixed-width exports pad with NUL, which NumPy drops


def as_labels(values: Any, name: str, count: int | None = None, *, allow_missing: bool = False) -> list[str]:
    """Convert integers or strings to `count` tidy labels. Only their types and number are checked.

    With `allow_missing`, None and NaN become the blank label, as an empty cell of a table does.
    """
    if getattr(values, "shape", None) in ((), (count, 1)):  # a column, or a batch of one that was squeezed
        values = values.reshape(-1) if hasattr(values, "reshape") else values
    items = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(items, str | bytes | Mapping | Set) or not isinstance(items, Iterable):
        raise ValueError(f"{name} must be a sequence with one label for each row, found {type(items).__name__}.")
    labels = [
        str(item) if type(item) is int else tidy_label(_as_text(item, name, row, allow_missing))
        for row, item in enumerate(items)
    ]
    if count is not None and len(labels) != count:
        raise ValueError(f"Found {count:,} embeddings but {len(labels):,} {name}. Give one for each row.")
    return labels


def _as_text(item: Any, name: str, row: int, allow_missing: bool) -> str:
    if type(item) is str:
        return item
    value = item.tolist() if hasattr(item, "tolist") else item
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, int | str):
        return str(value)
    if allow_missing and is_missing(value):
        return ""
    # Floats are refused because large ids may already have been rounded into one another.
    hint = " Cast whole numbers to an integer type." if isinstance(value, float) and value.is_integer() else ""
    raise ValueError(f"{name} must be a flat sequence of integers or strings, but row {row} holds {value!r:.60}.{hint}")


def is_missing(value: Any) -> bool:
    """Whether a value is None, NaN or pandas' NA."""
    return value is None or (isinstance(value, float) and math.isnan(value)) or type(value).__name__ == "NAType"


def factorise(labels: Iterable[Label]) -> tuple[list[Label], np.ndarray]:
    """Return the distinct labels in the order first met, and each label's position among them."""
    positions: dict[Label, int] = {}
    codes = np.fromiter((positions.setdefault(label, len(positions)) for label in labels), dtype=np.int64)
    return list(positions), codes


def ignored_labels(ignore_identities: Any) -> frozenset[str]:
    """Return the option `ignore_identities` as a set of tidy labels. It may be one label or several."""
    given = [ignore_identities] if isinstance(ignore_identities, str | int | np.integer) else ignore_identities
    given = () if given is None else list(given) if isinstance(given, Set) else given
    return frozenset(as_labels(given, "`ignore_identities`", allow_missing=True))


def kept_rows(identities: Sequence[str], ignored: Collection[str]) -> list[int]:
    """Return the positions of the rows whose identity is not ignored."""
    return [row for row, identity in enumerate(identities) if identity not in ignored]


def absent_labels(ignored: Collection[str], *identities: Iterable[str]) -> list[str]:
    """Return a warning if an ignored label is in none of the columns of identities."""
    absent = sorted(set(ignored).difference(*identities)) if ignored else []
    text = (
        f"`ignore_identities` names {absent!r:.200}, which no row has. Check the spelling; in YAML, put a label with "
        'leading zeros in quotes, as in "007".'
    )
    return [text] if absent else []


def check_identities(identities: Iterable[str], *, can_ignore: bool = True) -> list[str]:
    """Refuse blank and damaged identities, and return a warning for each doubt about the others.

    Args:
        can_ignore: Whether the caller has the option `ignore_identities`, which a warning may then advise.

    Example:
        >>> check_identities(["7", "007", "-1"])[0].split(".")[0]
        "The identity '-1' looks like a mark for no label, but its samples count as one identity"
    """
    distinct = set(identities)
    if damaged := find_damage(distinct):
        raise ValueError(f"An identity is {damaged[1]}")
    doubts = [
        f"The identity {label!r} looks like a mark for no label, but its samples count as one identity."
        + (f" To leave them out, add {label!r} to `ignore_identities`." if can_ignore else "")
        for label in sorted(filter(PLACEHOLDER.fullmatch, distinct))
    ]
    return (
        doubts + [f"An identity is {cause}" for _, cause, _ in _numeric_faults(distinct)] + _spelling_warnings(distinct)
    )


def find_damage(identities: Collection[str]) -> tuple[str, str] | None:
    """Return an identity that cannot be trusted, with the end of a sentence "the identity is ..." that says why."""
    if "" in identities:
        return "", "empty. Fill it in, or leave such samples out by adding '' to `ignore_identities`."
    return next(((label, cause) for label, cause, certain in _numeric_faults(identities) if certain), None)


def rounding_of(label: str) -> str | None:
    """If a label is a number that has lost digits, return the end of a sentence "the label is ..." that says so."""
    if not (match := _SCIENTIFIC.fullmatch(label)):
        return None
    decimals, digits = len(match[1] or ""), int(match[2]) + 1
    # R writes the id 100000 as 1e+05, and loses nothing.
    if digits > _KEPT_DIGITS or (digits > decimals + 1 and (decimals or digits > _FULLY_SHOWN_DIGITS)):
        return (
            f"{label}, a long number that a spreadsheet has rounded, so different ones may have merged. Export the "
            "ids again from their source, as text."
        )
    return None


def spelling_key(label: str) -> str:
    """Return a key that is equal for labels which `check_identities` takes for two spellings of one."""
    decimal = _DECIMAL.fullmatch(label)
    return _normal_spelling(decimal[1] if decimal and not decimal[2].strip("0") else label)


def _spelling_warnings(identities: Iterable[str]) -> list[str]:
    """Warn of labels that differ only in how they were typed. They are not merged, since they may really differ."""
    first: dict[str, str] = {}
    twins = [
        (twin, label)
        for label in sorted(identities)
        if (twin := first.setdefault(_normal_spelling(label), label)) != label
    ]
    return [
        f"Identities that differ from another only in case, spacing or notation: {len(twins):,}, such as {one!r} and "
        f"{other!r}. They count as different. If they are the same, write them in one way."
        for one, other in twins[:1]
    ]


def _normal_spelling(label: str) -> str:
    if len(label) < 2 and not label.isdecimal():  # in a set of characters, a and A are two
        return label
    if label.isascii() and label.isalnum():  # most labels, for which the rest is slow and does nothing
        return label.lower()
    text = " ".join(unicodedata.normalize("NFKC", label).casefold().split()).removesuffix(".")
    if match := _THOUSANDS.fullmatch(text):
        return text.replace(match[1], "")
    return f"{float(text.replace(',', '.')):.15g}" if _SCIENTIFIC.fullmatch(text) else text


def _numeric_faults(identities: Iterable[str]) -> list[tuple[str, str, bool]]:
    """Find ids that were damaged as numbers. Each fault has an example, its cause, and whether it is certain."""
    numbers = [label for label in identities if label[-1:].isdigit()]
    whole = {label for label in numbers if label.removeprefix("-").isdecimal()}
    others = sorted(label for label in numbers if label not in whole and label.removeprefix("-")[0].isdigit())
    faults = [(label, cause, True) for label in others if (cause := rounding_of(label))][:1]

    decimals = [match for label in others if (match := _DECIMAL.fullmatch(label))]
    round_ones = [match for match in decimals if not match[2].strip("0")]
    if twin := next((match for match in round_ones if match[1] in whole), None):
        cause = (
            f"{twin[0]} and another is {twin[1]}, so one identity may have been split in two. Write each id in one "
            "way, or put a letter before ids that differ."
        )
        # Beside 7.1 and 7.2, as in a code of diagnoses, 7.0 may well be another thing than 7.
        faults.append((twin[0], cause, len(round_ones) == len(decimals)))
    return faults

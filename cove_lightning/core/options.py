"""The choices and limits of options, and the checks of single values. Free of torch, for the parser's sake."""

from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any

SCORES = ("cosine", "csls", "snorm", "whitened")
SPLITS = ("random", "fixed", "group")
MODALITIES = ("image", "text", "audio")
PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")

MAX_CALIBRATION = 20_000
MAX_WIDTH = 65_536
MAX_WHITENED_WIDTH = 4096
MAX_DRAWS = 100_000
MAX_DRAWN_UNITS = 200_000_000
DEFAULT_COHORT_SHARE = 0.2
MIN_COHORT = 10
MAX_COHORT = 10_000
MAX_TEMPLATE = 10_000
MAX_GALLERY = 10_000_000
MAX_MATCHED_ROWS = 1_000_000
MAX_MATCHED_VALUES = 2_048_000_000
MAX_PROPOSALS = 2_000_000
MAX_REVIEWED = 10_000
MAX_CANDIDATES = 1000
SMALLEST_RATE = 1e-30
_ERROR_RATES = ("far", "fpir")


def share(name: str, value: Any) -> float:
    """`value` as a float strictly between 0 and 1. Text is taken because YAML reads `1e-4` as a string."""
    try:
        number = float(value)
        if _is_narrow(value):
            number = _shortest_decimal(value)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a number between 0 and 1, found {value!r}.") from None
    if not 0 < number < 1:
        raise ValueError(f"{name} must be strictly between 0 and 1, found {value!r}.")
    if name in _ERROR_RATES and number < SMALLEST_RATE:
        raise ValueError(f"{name} must be at least {SMALLEST_RATE:g}, found {number}. No data set could reach it.")
    return number


def cosine(name: str, value: Any) -> float:
    """`value` as a float strictly between -1 and 1."""
    if isinstance(value, bool) or not isinstance(value, Real) or not -1 < float(value) < 1:
        raise ValueError(f"{name} must be a number strictly between -1 and 1, found {value!r}.")
    return float(value)


def _is_narrow(value: Any) -> bool:
    return str(getattr(value, "dtype", "")).endswith(("float32", "float16"))


def _shortest_decimal(value: Any) -> float:
    """The decimal that a number of low precision stands for: a float32 0.01 is a hair under 0.01."""
    decimals = (float(f"{float(value):.{digits}g}") for digits in range(1, 10))
    narrowed = value.new_tensor if hasattr(value, "new_tensor") else value.dtype.type
    return next((each for each in decimals if float(narrowed(each)) == float(value)), float(value))


def whole(name: str, value: Any, least: int, most: int | None = None) -> int:
    """`value` as an int within the given bounds."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ValueError(f"{name} must be a whole number, found {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least:,}, found {value}.")
    if most is not None and int(value) > most:
        raise ValueError(f"{name} must be at most {most:,}, found {int(value):,}.")
    return int(value)


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    """`value`, if it is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; found {value!r}.")
    return value


def listed(value: Any) -> list[Any]:
    """One value or several, as a list."""
    if hasattr(value, "tolist"):
        if not _is_narrow(value):
            return listed(value.tolist())
        return list((value.to_numpy() if hasattr(value, "to_numpy") else value).reshape(-1))
    return list(value) if isinstance(value, Collection) and not isinstance(value, str) else [value]


def cohort_top_k(score: str, value: Any) -> int | None:
    """The k of adaptive S-norm, which no other score has."""
    if value is None:
        return None
    if score != "snorm":
        raise ValueError(f"cohort_top_k belongs to the snorm score, but the score is {score}.")
    return whole("cohort_top_k", value, 2, MAX_COHORT)


def precision(value: Any) -> str:
    """Lightning's name for a precision, which may be given without its second half."""
    return choice("precision", {name.split("-")[0]: name for name in PRECISIONS}.get(str(value), value), PRECISIONS)


def holds_rows(value: Any) -> bool:
    """Whether an option that takes either a share or embeddings was given the latter."""
    return isinstance(value, tuple | list | Mapping) or getattr(value, "ndim", 0) > 1


def no_proof(option: str, other: str) -> str:
    """The refusal of two options under which the guarantee is not proved."""
    return f"There is no proof of the guarantee for `{option}` together with `{other}`. Leave one of them out."

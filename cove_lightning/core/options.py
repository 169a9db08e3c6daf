"""Options: their limits, their checks, and the declarations that flags are built from. It imports no torch."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from functools import partial
from numbers import Integral, Real
from typing import Any, Self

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
Check = Callable[[str, Any], Any]


def check_share(name: str, value: Any) -> float:
    """Return `value` as a float strictly between 0 and 1. It may be text, because YAML reads `1e-4` as a string."""
    try:
        number = float(value)
        if _has_low_precision(value):
            number = _shortest_decimal(value)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a number between 0 and 1, found {value!r}.") from None
    if not 0 < number < 1:
        raise ValueError(f"{name} must be strictly between 0 and 1, found {value!r}.")
    if name in _ERROR_RATES and number < SMALLEST_RATE:
        raise ValueError(f"{name} must be at least {SMALLEST_RATE:g}, found {number}. No data set could reach it.")
    return number


def check_cosine(name: str, value: Any) -> float:
    """Return `value` as a float strictly between -1 and 1."""
    if isinstance(value, bool) or not isinstance(value, Real) or not -1 < float(value) < 1:
        raise ValueError(f"{name} must be a number strictly between -1 and 1, found {value!r}.")
    return float(value)


def _has_low_precision(value: Any) -> bool:
    return str(getattr(value, "dtype", "")).endswith(("float32", "float16"))


def _shortest_decimal(value: Any) -> float:
    """Return the decimal that a float32 or float16 stands for. A float32 0.01 is slightly under 0.01."""
    decimals = (float(f"{float(value):.{digits}g}") for digits in range(1, 10))
    narrowed = value.new_tensor if hasattr(value, "new_tensor") else value.dtype.type
    return next((each for each in decimals if float(narrowed(each)) == float(value)), float(value))


def check_integer(name: str, value: Any, least: int, most: int | None = None) -> int:
    """Return `value` as an int within the given bounds."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ValueError(f"{name} must be a whole number, found {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least:,}, found {value}.")
    if most is not None and int(value) > most:
        raise ValueError(f"{name} must be at most {most:,}, found {int(value):,}.")
    return int(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    """Return `value` if it is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; found {value!r}.")
    return value


def as_list(value: Any) -> list[Any]:
    """Return one value or several as a list."""
    if hasattr(value, "tolist"):
        if not _has_low_precision(value):
            return as_list(value.tolist())
        return list((value.to_numpy() if hasattr(value, "to_numpy") else value).reshape(-1))
    return list(value) if isinstance(value, Collection) and not isinstance(value, str) else [value]


def check_cohort_top_k(score: str, value: Any) -> int | None:
    """Return the k of adaptive S-norm, and refuse one for any other score."""
    if value is None:
        return None
    if score != "snorm":
        raise ValueError(f"cohort_top_k belongs to the snorm score, but the score is {score}.")
    return check_integer("cohort_top_k", value, 2, MAX_COHORT)


def check_precision(value: Any) -> str:
    """Return Lightning's name for a precision, which may be shortened as in `bf16`."""
    return check_choice(
        "precision", {name.split("-")[0]: name for name in PRECISIONS}.get(str(value), value), PRECISIONS
    )


def holds_rows(value: Any) -> bool:
    """Whether an option that takes either a share or embeddings was given embeddings."""
    return isinstance(value, tuple | list | Mapping) or getattr(value, "ndim", 0) > 1


def no_proof_message(option: str, other: str) -> str:
    """Return the message that refuses two options under which the guarantee is not proved."""
    return f"There is no proof of the guarantee for `{option}` together with `{other}`. Leave one of them out."


@dataclass(frozen=True)
class Declaration:
    """What is declared of one option, beside its name and default.

    Attributes:
        help: The text of its flag.
        check: Takes the option's name and value, and returns the value in built-in types or raises `ValueError`.
        flag: Further arguments for argparse.
    """

    help: str
    check: Check | None
    flag: Mapping[str, Any]


@dataclass(frozen=True)
class Section:
    """A field that holds a group of other options. `without` names those that the holder declares itself."""

    kind: type["Options"]
    title: str | None
    without: tuple[str, ...]


def option(default: Any, help: str, check: Check | None = None, **flag: Any) -> Any:
    """Declare a field of `Options`. If its default is None, a value of None is not checked."""
    if check is None and "choices" in flag:
        check = partial(check_choice, choices=flag["choices"])
    return field(default=default, metadata={Declaration: Declaration(help, check, flag)})


def switch(help: str, *, default: bool = False) -> Any:
    """Declare an option that is on or off."""
    return option(default, help, lambda _, value: bool(value))


def copy_of(owner: type["Options"], name: str, help: str | None = None, **flag: Any) -> Any:
    """Declare an option as `owner` does, perhaps with help that suits another command."""
    original = next(each for each in fields(owner) if each.name == name)
    declared = original.metadata[Declaration]
    changed = replace(declared, help=help or declared.help, flag={**declared.flag, **flag})
    return field(default=original.default, metadata={Declaration: changed})


def section(kind: type["Options"], title: str | None = None, *, without: tuple[str, ...] = ()) -> Any:
    """Declare a field that holds other `Options`, which `--help` lists under `title`."""
    return field(default_factory=kind, metadata={Section: Section(kind, title, without)})


def integer_check(least: int, most: int | None = None) -> Check:
    """Return a check for an integer within the given bounds."""
    return partial(check_integer, least=least, most=most)


def list_check(check: Check) -> Check:
    """Return a check for one value or several, which gives a tuple without repeats."""

    def each(name: str, values: Any) -> tuple[Any, ...]:
        if not as_list(values):
            raise ValueError(f"{name} is empty. Give at least one value.")
        return tuple(dict.fromkeys(check(name, value) for value in as_list(values)))

    return each


@dataclass(frozen=True, kw_only=True)
class Options:
    """A dataclass of declared options. Making one runs every option's check."""

    def __post_init__(self) -> None:
        for each in fields(self):
            declared, value = each.metadata.get(Declaration), getattr(self, each.name)
            if declared and declared.check and not (value is None and each.default is None):
                object.__setattr__(self, each.name, declared.check(each.name, value))

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any], **changes: Any) -> Self:
        """Pick these options from a flat mapping that may hold other keys too, such as a function's arguments."""
        values, own = {**values, **changes}, {}
        for each in fields(cls):
            if inner := each.metadata.get(Section):
                own[each.name] = inner.kind.from_mapping(
                    {key: values[key] for key in values if key not in inner.without}
                )
            elif each.name in values:
                own[each.name] = values[each.name]
        return cls(**own)

    @classmethod
    def declared(cls, title: str | None = None) -> Iterator[tuple[str | None, Field[Any]]]:
        """Yield every option, also those of sections, with the title that `--help` lists it under."""
        for each in fields(cls):
            if inner := each.metadata.get(Section):
                nested = inner.kind.declared(inner.title or title)
                yield from ((heading, member) for heading, member in nested if member.name not in inner.without)
            elif Declaration in each.metadata:
                yield title, each

"""Signs that an embedding may not represent its input, so that different inputs could be accepted as one."""

from collections.abc import Collection, Sequence
from enum import Enum, StrEnum, auto

from cove_lightning.core.warning_classes import InputWarning, warn

_MOST_NAMED = 3


class Severity(Enum):
    """How much of an input its embedding has lost."""

    MILD = auto()  # it still represents most of the input
    SEVERE = auto()  # different inputs can share it; a verifier can see that in a pair, but a search cannot
    EMPTY = auto()  # nothing of the input is left


class Doubt(StrEnum):
    """A reason to distrust one input's embedding. Caches and saved embeddings store the values: never change them.

    Attributes:
        severity: A verifier rejects `EMPTY` inputs, and a search takes only `MILD` ones.
        inputs: What a warning calls the inputs that have this doubt.
        advice: What the warning says to change.
        in_search: The reason that a search gives. For a mild doubt it follows "the input was".
        in_pair: The reason for rejecting a pair with an empty input. It follows "the probe" or "the reference".
    """

    severity: Severity
    inputs: str
    advice: str
    in_search: str
    in_pair: str

    def __new__(
        cls, value: str, severity: Severity, inputs: str, advice: str, in_search: str = "", in_pair: str = ""
    ) -> "Doubt":
        doubt = str.__new__(cls, value)
        doubt._value_ = value
        doubt.severity = severity
        doubt.inputs = inputs
        doubt.advice = advice
        doubt.in_search = in_search or f"it is flagged as {value}"
        doubt.in_pair = in_pair
        return doubt

    BLANK = (
        "blank",
        Severity.EMPTY,
        "Inputs that reach the model blank or silent",
        "They all embed alike. Fix them or leave them out.",
        "it is blank or silent",
        "is blank or silent",
    )
    MISSING = (
        "missing",
        Severity.EMPTY,
        "Texts that hold only a marker of a missing value, such as nan or NULL",
        "Equal markers would match each other. Fill them in or leave them out.",
        "it is blank but for a mark of a missing value",
        "is blank but for a mark of a missing value",
    )
    HIDDEN = (
        "hidden",
        Severity.EMPTY,
        "Transparent images whose artwork vanishes into the background colour",
        "Save them on a background that shows it.",
        "its artwork vanishes into the background",
        "has artwork that vanishes into the background",
    )
    FLATTENED = (
        "flattened",
        Severity.SEVERE,
        "Images that lose most of their detail in 8 bits",
        "Scale their values to the full range, and save them again.",
        "it loses its detail in 8 bits",
    )
    SQUEEZED = (
        "squeezed",
        Severity.MILD,
        "Images so long and thin that they are squeezed",
        "Crop them to their subject.",
        "squeezed",
    )
    CANCELLED = (
        "cancelled",
        Severity.SEVERE,
        "Clips whose channels cancel when they are mixed",
        "Save one channel of each.",
        "its channels cancel",
    )
    DECODER = (
        "decoder",
        Severity.MILD,
        "Clips whose codec is decoded slightly differently from when the verifier was calibrated",
        "Calibrate again with a newly loaded encoder.",
        "decoded slightly otherwise",
    )
    UNSCALED = (
        "unscaled",
        Severity.SEVERE,
        "Clips of integers that reach the model unscaled",
        "Give them as floats between -1 and 1.",
    )
    UNKNOWN = (
        "unknown",
        Severity.EMPTY,
        "Texts that are mostly unknown to the tokenizer",
        "Such texts can share one embedding. Choose an encoder that knows their script.",
        "the tokenizer does not know its script",
        "has no token that the encoder knows",
    )
    CUT = (
        "cut",
        Severity.MILD,
        "Inputs that are cut at the model's length limit",
        "Those that differ only after the cut share one embedding. Shorten them, or choose a model that takes more.",
        "cut at the model's length limit",
    )
    CROPPED = (
        "cropped",
        Severity.MILD,
        "Images so tall or wide that the centre crop keeps half of them or less",
        "Those that differ only outside it share one embedding. To embed them whole, load the encoder with "
        "`image_size=(height, width)`, such as `image_size=(256, 128)`, or take the crop out of your own transform.",
        "cropped to its middle",
    )
    SHARED = (
        "shared",
        Severity.SEVERE,
        "Inputs of different content that share one embedding",
        "A verifier would accept them as one. Choose an encoder that tells them apart.",
    )
    NOT_FINITE = (
        "not_finite",
        Severity.SEVERE,
        "Inputs whose embedding is not finite",
        "Check them, and the model's weights and precision.",
    )


def warning_messages(names: Sequence[object], doubts: Sequence[Collection[str]]) -> list[str]:
    """Return one message for each kind of doubt among the inputs, with their number and first few names."""
    found = []
    doubted = [(name, own) for name, own in zip(names, doubts, strict=True) if own]
    for doubt in Doubt:
        if named := [str(name) for name, own in doubted if doubt in own]:
            listed = ", ".join(named[:_MOST_NAMED]) + (", ..." if len(named) > _MOST_NAMED else "")
            found.append(f"{doubt.inputs}: {len(named):,} ({listed}). {doubt.advice}")
    return found


def warn_about(names: Sequence[object], doubts: Sequence[Collection[str]]) -> None:
    """Give an `InputWarning` for each kind of doubt among the inputs, even if it was given before."""
    for message in warning_messages(names, doubts):
        warn(message, InputWarning, every_time=True)

"""The classes of our warnings, and the one function that gives them."""

import inspect
import warnings
from collections.abc import Iterable

# A warning points past these, at the line of the user's own program.
_PASSED_OVER = ("cove_lightning", "contextlib")


class COVEWarning(UserWarning):
    """Any warning of this package. By itself it tells of something minor, such as an option that has no effect."""


class GuaranteeWarning(COVEWarning):
    """The guarantee does not hold here, cannot be checked, or is out of reach so that nothing is accepted.

    A service can refuse to run so with `warnings.simplefilter("error", GuaranteeWarning)`.
    """


class InputWarning(COVEWarning):
    """Inputs or labels may not be what was meant, such as a blank image, a cut text or a file that is left out."""


def warn(message: str, category: type[COVEWarning] = COVEWarning, *, every_time: bool = False) -> None:
    """Give a warning at the nearest line outside this package.

    Args:
        every_time: Python shows the same words only once, which would hide each blank probe of a service but the first.
    """
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _PASSED_OVER:
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "<string>")
    shown = None if every_time else frame.f_globals.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category, frame.f_code.co_filename, frame.f_lineno, module, shown)


def warn_all(found: Iterable[COVEWarning], prefix: str = "") -> None:
    """Give each distinct warning once, with `prefix` before its text."""
    for category, text in dict.fromkeys((type(each), str(each)) for each in found):
        warn(prefix + text, category)

"""Progress and status messages of long work. They are dropped unless a command installs a listener."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

Advance = Callable[[int], None]


class Feedback:
    """A listener that ignores everything. The commands use a subclass that prints."""

    def say(self, message: str) -> None:
        """Receive a status message."""

    @contextmanager
    def progress(self, label: str, total: int) -> Iterator[Advance]:
        """Start a progress bar, and yield the function that advances it."""
        yield lambda count: None


_SILENT = Feedback()
_listener = ContextVar("listener", default=_SILENT)


@contextmanager
def use_listener(listener: Feedback) -> Iterator[None]:
    """Send this thread's progress and status messages to `listener` inside the block."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def say(message: str) -> None:
    """Send a status message to the listener."""
    _listener.get().say(message)


def progress(label: str, total: int) -> AbstractContextManager[Advance]:
    """Return a context manager whose value is the function that advances a progress bar of `total` steps."""
    return _listener.get().progress(label, total)


def counted(count: int, noun: str) -> str:
    """Return a number and its noun for a message, such as "1 pair" or "2,000 identities"."""
    plural = f"{noun[:-1]}ies" if noun.endswith("ty") else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"

"""How long work tells of its progress. Nobody listens, unless a command has said that it does."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

Advance = Callable[[int], None]


class Feedback:
    """A listener that ignores everything. The commands have one that prints."""

    def say(self, message: str) -> None:
        """Take note of something that is not a result."""

    @contextmanager
    def progress(self, label: str, total: int) -> Iterator[Advance]:
        """Yield a function that counts finished work."""
        yield lambda count: None


_SILENT = Feedback()
_listener = ContextVar("listener", default=_SILENT)


@contextmanager
def use_listener(listener: Feedback) -> Iterator[None]:
    """Let a listener hear all that this thread does inside the block."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def say(message: str) -> None:
    """Tell of something that is not a result."""
    _listener.get().say(message)


def progress(label: str, total: int) -> AbstractContextManager[Advance]:
    """A block whose value is a function that counts finished work, out of `total`."""
    return _listener.get().progress(label, total)

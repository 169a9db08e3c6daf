"""One reader or writer of a folder at a time, among the threads and processes of a machine."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

_held: set[tuple[int, int, Path]] = set()


@contextmanager
def locked(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Keep every other save, and every other holder of this lock, out of a folder.

    It is made if need be. The thread that holds the lock may itself load and save, so a change made between the
    two loses no other.
    """
    if is_held(folder):
        yield
        return
    _, _, folder = holder = _holder(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with _system_lock(folder):
        try:
            _held.add(holder)
            yield
        finally:
            _held.discard(holder)


def is_held(folder: str | os.PathLike[str]) -> bool:
    """Whether this thread holds the lock of a folder. All its asyncio tasks share that lock."""
    return _holder(folder) in _held


def _holder(folder: str | os.PathLike[str]) -> tuple[int, int, Path]:
    return os.getpid(), threading.get_ident(), Path(folder).expanduser().resolve()


def reading(source: str | os.PathLike[str]) -> AbstractContextManager[None]:
    """The lock of a source that is a folder. Any other source needs none."""
    return locked(source) if Path(source).expanduser().is_dir() else nullcontext()


if sys.platform == "win32":

    def _system_lock(folder: Path) -> AbstractContextManager[object]:
        from hashlib import sha256
        from tempfile import gettempdir

        from filelock import FileLock

        return FileLock(Path(gettempdir(), f"cove-{sha256(bytes(folder)).hexdigest()}.lock"))

else:
    import fcntl

    @contextmanager
    def _system_lock(folder: Path) -> Iterator[None]:
        """Locking the folder itself leaves no file behind, and works for a reader who may not write there."""
        with ExitStack() as stack:
            with suppress(OSError):  # some network file systems have no locks, and must still be usable
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child would keep it past the close
            yield

"""Replaces many files of a folder in one step, and touches nothing else in it.

A file system changes only one name at a time. So each name first becomes a link that leads through `current` to its old
file, then `current` is turned to the new files, and then the links give way to those files. Whenever this stops, every
name opens as the old result or every name as the new one, in any program.
"""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from cove_lightning.storage import files

WORK = ".cove-saving"


def names_in(folder: Path) -> list[str]:
    """The files at any depth of a folder."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def is_listing(name: str) -> bool:
    """Whether a name is that of the hidden list of a result's files."""
    return Path(name).match(".*.files")


def is_passing_link(path: Path) -> bool:
    """Whether a switch put this link here."""
    return path.is_symlink() and WORK in path.readlink().parts


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """An empty folder for the new files. The caller holds the lock, and gives a path without links."""
    _settle(folder)
    try:
        (folder / WORK / "new").mkdir(0o700, parents=True)  # private until each file has its mode
        yield folder / WORK / "new"
    finally:
        _settle(folder)


def switch(folder: Path, old: Collection[str]) -> None:
    """Put the drafted files in the place of the `old` ones."""
    work = folder / WORK
    new = names_in(work / "new")
    for name in new:
        files.keep_access(folder / name, work / "new" / name)
        _flush(work / "new" / name)
    with suppress(OSError):
        shutil.copymode(work, work / "new")
    names = sorted({*old, *new})
    (work / "old").mkdir()
    for name in names:
        _keep(folder / name, work / "old" / name)
    try:
        (work / "current").symlink_to("old", target_is_directory=True)
        _point(work / "current", "old", work)  # tried before any name depends on it
    except OSError:  # FAT and some shares have no links, and Windows cannot replace one that leads to a folder
        _move_one_by_one(folder, new, old)
        return
    for inner, _, _ in os.walk(work):
        _flush(Path(inner))
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        _point(folder / name, os.path.relpath(work / "current" / name, (folder / name).parent.resolve()), work)
    for parent in {(folder / name).parent for name in names}:
        _flush(parent)
    _point(work / "current", "new", work)
    _flush(work)


def _move_one_by_one(folder: Path, new: Collection[str], old: Collection[str]) -> None:
    """Switch without links. A failure, such as a file that another program holds open, brings the old files back."""
    with ExitStack() as undoing:
        lists = set(filter(is_listing, old))
        for name in lists:  # after a kill, an old list would disown the new files
            _remove(folder, name)
            undoing.callback(_restore, folder, name)
        # A result is loaded through its JSON file, so what that names arrives before it, and leaves after it.
        for name in sorted(new, key=lambda name: (is_listing(name), name.endswith(".json"))):
            _move(folder / WORK / "new" / name, folder / name)
            if name not in lists:
                undoing.callback(_restore, folder, name)
        for name in set(old) - set(new) - lists:
            _remove(folder, name)
            undoing.callback(_restore, folder, name)
        undoing.pop_all()


def _restore(folder: Path, name: str) -> None:
    if (folder / WORK / "old" / name).exists():
        _move(folder / WORK / "old" / name, folder / name)
    else:
        _remove(folder, name)


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)


def _keep(path: Path, kept: Path) -> None:
    kept.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        return
    if path.is_symlink() and not is_passing_link(path):
        with suppress(OSError):  # a user who may not make links can still have one
            kept.symlink_to(path.resolve())
            return
    try:
        kept.hardlink_to(path.resolve())
    except OSError:  # another user's file, or a file system without hard links
        shutil.copy2(path, kept)


def _point(link: Path, target: str, work: Path) -> None:
    (work / "link").symlink_to(target, target_is_directory=link.parent == work)
    (work / "link").replace(link)


def _settle(folder: Path) -> None:
    """Turn the links of a switch, finished or cut off, into the files that they lead to."""
    work = folder / WORK
    if not work.exists():
        return
    for name in {*names_in(work / "old"), *names_in(work / "new")}:
        path, source = folder / name, work / "current" / name
        if is_passing_link(path) and os.path.normpath(path.parent.resolve() / path.readlink()) == str(source):
            if source.exists():
                source.replace(path)
            else:
                _remove(folder, name)
    _flush(folder)
    shutil.rmtree(work)


def _remove(folder: Path, name: str) -> None:
    (folder / name).unlink()
    with suppress(OSError):  # a folder that holds anything else stays
        for parent in Path(name).parents[:-1]:
            (folder / parent).rmdir()


def _flush(path: Path) -> None:
    """Wait for the disk, so that a power cut keeps the order of the steps."""
    # Not every system can flush a folder, and Windows flushes only what is open for writing.
    with suppress(OSError) if path.is_dir() else nullcontext():
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

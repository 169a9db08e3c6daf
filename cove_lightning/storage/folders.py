"""The one way to save a result of several files: whole or not at all, and over nothing but an earlier result."""

import glob
import io
import os
import re
import tempfile
import uuid
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from cove_lightning.core.warning_classes import warn
from cove_lightning.storage import files, locks, switch

# From a folder to the files in it that an earlier result of the same kind consists of.
Earlier = Callable[[Path], Iterable[str]]


def save(
    folder: str | os.PathLike[str], contents: Mapping[str, bytes], earlier: Earlier, unsure: Earlier = lambda _: ()
) -> Path:
    """Replace the `earlier` result in a folder by these files, whose names may hold slashes, and return the folder.

    A copy is kept of the earlier files that `unsure` names.
    """
    folder = Path(folder).expanduser()
    with _replacing(folder, earlier) as draft:
        copy = _zipped(folder, unsure(folder))
        for name, content in {**copy, **contents}.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content)
    _tell_of_copy(copy, folder)
    return folder


def names_inside(folder: Path, names: Iterable[str]) -> list[str]:
    """The names that lie inside a folder. A list may have come with a download, and name anything."""
    return [name for name in names if (folder / name).parent.resolve().is_relative_to(folder.resolve())]


def _zipped(folder: Path, names: Iterable[str]) -> dict[str, bytes]:
    """A zip file of those of these files that exist, under a name of its own. Nothing if none does."""
    present = sorted({name for name in names if (folder / name).is_file()})
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name in present:
            archive.writestr(name, content_of(folder / name))
    return {f"replaced-{uuid.uuid4().hex[:8]}.zip": stream.getvalue()} if present else {}


def _tell_of_copy(copy: Iterable[str], folder: object) -> None:
    for name in copy:
        warn(
            f"The earlier result in {folder} had no list of its files, so changes to them could not be seen. They are "
            f"kept in {name} there. Delete that file if you had changed none of them."
        )


@contextmanager
def filling(folder: str | os.PathLike[str], marker: str, unlisted: Collection[str] = ()) -> Iterator[Path]:
    """An empty folder for a library to fill. Unless the block raises, its files then replace the earlier result.

    A hidden list of the files is saved with them, since only the library knows their names.

    Args:
        marker: A file that every such result holds, and no other folder.
        unlisted: Glob patterns for what a result that has the marker but no list may hold, beside the new names.
    """
    listing = f".{Path(marker).stem}.files"

    def earlier(place: Path) -> list[str]:
        if (place / listing).is_file():
            return [listing, *names_inside(place, msgspec.json.decode((place / listing).read_bytes(), type=list[str]))]
        found = (path.relative_to(place).as_posix() for pattern in unlisted for path in place.glob(pattern))
        return [*found, *switch.names_in(draft)] if (place / marker).is_file() else []

    with _replacing(folder, earlier) as draft:
        yield draft
        (draft / listing).write_bytes(files.to_json(switch.names_in(draft)))


@contextmanager
def _replacing(folder: str | os.PathLike[str], earlier: Earlier) -> Iterator[Path]:
    place = Path(folder).expanduser().resolve()
    with locks.locked(place), ExitStack() as inner_locks, switch.drafting(place) as draft:
        yield draft
        new = switch.names_in(draft)
        old = {name for name in earlier(place) if (place / name).is_file()}
        _refuse_others(place, new, old)
        # A sub-folder can be loaded and saved by itself.
        for parent in sorted({(place / name).parent for name in (*old, *new)}):
            inner_locks.enter_context(locks.reading(parent))
        switch.switch(place, old)


def require_free(folder: Path, names: Iterable[str], earlier: Earlier) -> None:
    """Refuse, before any long work, a folder in which these files could not be saved."""
    names = list(names)
    for parent in {folder, *((folder / name).parent for name in names)}:
        files.require_folder(parent)
    with locks.reading(folder):
        _refuse_others(folder, names, set(earlier(folder)))


def _refuse_others(folder: Path, names: Iterable[str], ours: Collection[str], shown: str | None = None) -> None:
    for name in names:
        path = folder / name
        holds_nothing = path.stat().st_size == 0 if path.is_file() else switch.is_passing_link(path)
        if os.path.lexists(path) and not holds_nothing and not (name in ours and path.is_file()):
            raise FileExistsError(
                f"{shown or folder} holds a {name} that COVE did not write, or that was changed since, and saving "
                "would replace it. Move or rename it, or save in another folder."
            )


def is_url(place: object) -> bool:
    """Whether a place is named by an fsspec URL, such as s3://bucket/run."""
    return isinstance(place, str) and bool(re.match(r"[A-Za-z][\w+.:-]+://", place))


def save_at_url(
    url: str,
    contents: Mapping[str, bytes],
    earlier: Earlier,
    unsure: Earlier = lambda _: (),
    names: Iterable[str] = (),
) -> None:
    """`save`, as far as a remote store allows: all files are uploaded under other names, and then renamed in order.

    `earlier` and `unsure` see only the files that have the new ones' names, or these other `names`.
    """
    system, root = _file_system(url)
    if "file" in system.protocol:
        save(root, contents, earlier, unsure)
        return
    with tempfile.TemporaryDirectory() as temporary:
        fetched = Path(temporary)
        for name in {*contents, *names}:
            with suppress(FileNotFoundError):
                (fetched / name).write_bytes(system.cat_file(f"{root}/{name}"))
        old = {name for name in earlier(fetched) if (fetched / name).is_file()}
        _refuse_others(fetched, contents, old, url)
        copy = _zipped(fetched, unsure(fetched))
    contents = {**copy, **contents}
    system.makedirs(root, exist_ok=True)
    drafts = {name: f"{root}/.{uuid.uuid4().hex}.partial" for name in contents}
    try:
        for name, draft in drafts.items():
            system.pipe_file(draft, contents[name])
        for name in filter(switch.is_listing, old):  # if this is cut off, a list would disown the new files
            system.rm_file(f"{root}/{name}")
        for name in contents:
            _rename(system, drafts[name], f"{root}/{name}")
            del drafts[name]
        for name in old - set(contents):
            system.rm_file(f"{root}/{name}")
    finally:
        for draft in drafts.values():
            with suppress(OSError):
                system.rm_file(draft)
    _tell_of_copy(copy, url)


def _rename(system: Any, source: str, target: str) -> None:
    # fsspec's own `mv` takes its source for a pattern. A store that cannot copy has one of its own, which does not.
    if glob.has_magic(source):
        with suppress(NotImplementedError):
            system.cp_file(source, target)
            system.rm_file(source)
            return
    system.mv(source, target)


def read_url(url: str) -> bytes:
    """The file at an fsspec URL."""
    system, path = _file_system(url)
    return bytes(system.cat_file(path))


def _file_system(url: str) -> Any:
    from fsspec.core import url_to_fs  # type: ignore[import-untyped]

    return url_to_fs(url)


def content_of(path: Path) -> bytes:
    """A file's bytes, and none if there is no such file."""
    return path.read_bytes() if path.is_file() else b""


def has_keys(path: Path, *keys: str) -> bool:
    """Whether a file names a format version and these keys. It is not parsed, so a damaged one is known too."""
    content = content_of(path)
    return all(f'"{key}"'.encode() in content for key in ("format_version", *keys))

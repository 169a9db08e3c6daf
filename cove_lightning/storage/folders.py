"""The one way to save a result of several files: whole or not at all, and over nothing but an earlier result."""

import os
import re
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec

from cove_lightning.storage import files, locks, switch

# From a folder to the files in it that an earlier result of the same kind consists of.
Earlier = Callable[[Path], Iterable[str]]

_SEAL = re.compile(rb"<!-- cove ([0-9a-f]{16}) -->")


def save(folder: str | os.PathLike[str], contents: Mapping[str, bytes], earlier: Earlier) -> Path:
    """Replace the `earlier` result in a folder by these files, whose names may hold slashes, and return the folder."""
    with _replacing(folder, earlier) as draft:
        for name, content in contents.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content)
    return Path(folder).expanduser()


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
            listed = msgspec.json.decode((place / listing).read_bytes(), type=list[str])
            # The list may have come with a download, so only what lies inside the folder counts.
            return [listing, *(name for name in listed if (place / name).parent.resolve().is_relative_to(place))]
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


def save_at_url(url: str, contents: Mapping[str, bytes], earlier: Earlier) -> None:
    """`save`, as far as a remote store allows: all files are uploaded under other names, and then renamed in order."""
    system, root = _file_system(url)
    if "file" in system.protocol:
        save(root, contents, earlier)
        return
    with tempfile.TemporaryDirectory() as copy:
        for name in contents:
            with suppress(FileNotFoundError):
                Path(copy, name).write_bytes(system.cat_file(f"{root}/{name}"))
        _refuse_others(Path(copy), contents, set(earlier(Path(copy))), url)
    system.makedirs(root, exist_ok=True)
    drafts = {name: f"{root}/.{uuid.uuid4().hex}.partial" for name in contents}
    try:
        for name, draft in drafts.items():
            system.pipe_file(draft, contents[name])
        for name in contents:
            system.mv(drafts[name], f"{root}/{name}")
            del drafts[name]
    finally:
        for draft in drafts.values():
            with suppress(OSError):
                system.rm_file(draft)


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


def sealed(markdown: str) -> bytes:
    """A page with a comment at its end, by which `is_our_page` sees whether someone has written in it."""
    content = markdown.encode()
    return b"%s\n<!-- cove %s -->\n" % (content, _digest(content))


def is_our_page(path: Path, opening: str) -> bool:
    """Whether a Markdown page is as `sealed` left it or, having no seal, starts with `opening`."""
    content = content_of(path)
    if seal := _SEAL.search(content):
        return seal[1] == _digest(content.replace(seal[0], b""))
    return content.replace(b"\r\n", b"\n").startswith(opening.encode())


def _digest(page: bytes) -> bytes:
    return sha256(b" ".join(page.split())).hexdigest()[:16].encode()  # git may change the ends of lines

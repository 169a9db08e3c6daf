"""The one CSV file of a command, which replaces nothing but an earlier one that is unchanged."""

from pathlib import Path

from cove_lightning.storage import files, reports


def require_replaceable(path: Path) -> None:
    """Refuse a file that COVE did not write, or that was changed since."""
    place = path.resolve()
    if (
        _is_plain_file(path)
        and place.stat().st_size
        and place.name not in reports.listed(place.parent, _listing(place))
    ):
        raise FileExistsError(
            f"{path} is a file that COVE did not write, or that was changed since, and saving would replace it. Move "
            "or rename it, or choose another `output`."
        )


def write_table(path: Path, content: bytes) -> None:
    """Write the file and, beside a plain one, the hidden hash by which a later run knows it."""
    require_replaceable(path)
    if path.exists() and not _is_plain_file(path):
        files.write_file(path, content)
    else:
        place = path.resolve()
        files.write_files(place.parent, reports.with_list(_listing(place), {place.name: content}))


def _is_plain_file(path: Path) -> bool:
    """A name such as /dev/stdout may lead to a file too, which the shell has opened for us."""
    if path.absolute().parent.resolve().match("/proc/*/fd") or path.absolute().parent == Path("/dev/fd"):
        return False
    return path.is_file() and (not path.is_symlink() or _is_plain_file(path.parent / path.readlink()))


def _listing(path: Path) -> str:
    return f".{path.name}.files"

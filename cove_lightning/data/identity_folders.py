"""A folder of identities. It is walked directly: `imagefolder` guesses splits from names, and drops files silently."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from cove_lightning.core import options
from cove_lightning.core.labels import tidy_label
from cove_lightning.core.warning_classes import InputWarning, warn
from cove_lightning.data import schema
from cove_lightning.data.schema import modality_of_file
from cove_lightning.data.source import Source

_Parts = tuple[str, ...]

# Plots saved inside the data would otherwise become an identity on the next run.
_OWN_OUTPUT = (
    {"report.json", "report.html", "tar.png"},
    {"report.json", "report.html", "report-scores.png"},
    {"comparison.json", "comparison.html"},
)
# Thumbnails, bins and snapshots of Synology, QNAP, Asustor, Buffalo, NetApp, Windows, macOS and Linux, beyond those
# that are hidden. Plain words such as "trash" or "recycled" may well be identities.
_SYSTEM_FOLDER = re.compile(
    r"(?i:@eaDir|@tmp|@sharebin|@__thumb|@Transcode|[#@]recycle|\$recycle\.bin|[#~]snapshot|@Recently-Snapshot"
    r"|Network Recycle Bin( \d+)?|System Volume Information|Network Trash Folder|lost\+found|__MACOSX)"
    r"|RECYCLE[RD]|FOUND\.\d{3}|Temporary Items|trashbox"
)
_SYSTEM_FILE = re.compile(r"\._.*|\.DS_Store|\.git\w+|(eh)?thumbs\.db|desktop\.ini|Icon\r|~\$.*", re.I | re.DOTALL)
# Why something is left out, and how a warning says so. What nobody could take for a sample is only counted.
_REASONS = {
    "loose_files": "Files outside any identity's folder were left out: {}.",
    "unknown_suffix": "Files with no known suffix were left out: {}. Give samples the suffix of their format.",
    "other_modality": "Files of another kind were left out: {}. To read that kind, give `modality`.",
    "not_utf8_names": "Files whose path is not UTF-8 were left out: {}. Rename them.",
    "not_files": "Pipes, sockets, devices and loops of links were left out: {}.",
    "hidden": "Hidden files and folders were left out: {}.",
    "system_folders": "Folders of thumbnails, snapshots or deleted files were left out: {}.",
    "notes": None,
    "system_files": None,
    "reports": None,
}


def read_folder(root: Path, depth: int, modality: str | None, session_depth: int | None = None) -> Source:
    """Identities are the paths of the first `depth` folders. With more than one, the outermost is the group.

    Sessions are the paths of the first `session_depth` folders. At depth 0 every file is read, and has no identity.
    """
    if session_depth is not None and session_depth <= depth:
        raise ValueError(
            f"With {session_depth} as `session_depth`, all of an identity's samples share one session, and no genuine "
            f"trial is left. It counts the identity's folders too: set `session_depth={depth + 1}`."
        )
    left_out: dict[str, list[_Parts]] = defaultdict(list)
    files = [(parts, modality_of_file(parts[-1])) for parts in _walk(root, (), frozenset(), left_out)]
    counts = Counter(kind for parts, kind in files if kind and len(parts) > depth)
    # Text files often stand beside media as captions, one each.
    modality = modality or max(options.MODALITIES, key=lambda kind: counts[kind] / (2 if kind == "text" else 1))
    chosen: list[_Parts] = []
    for parts, kind in files:
        reason = _reason_against(parts, kind, modality, depth)
        (left_out[reason] if reason else chosen).append(parts)
    told = [
        message.format(f"{len(left_out[reason]):,}, such as {schema.display_name('/'.join(left_out[reason][0]))}")
        for reason, message in _REASONS.items()
        if message and reason in left_out
    ]
    if not chosen:
        expected = "/".join([schema.display_name(root), *["<group>"] * (depth - 1), *["<identity>"][:depth], "<file>"])
        wanted = modality if counts else "image, audio or text"
        raise ValueError(" ".join([f"Found no {wanted} files laid out as {expected}.", *told]))
    for message in told:
        warn(message, InputWarning)
    nested = session_depth is None and depth > 0 and all(len(parts) > depth + 1 for parts in chosen)
    if_nested = (
        f"Identities are taken to be folders such as {'/'.join(chosen[0][:depth])}, which hold only further folders. "
        f"If those are the identities, set `identity_depth={depth + 1}`, and if they are videos or recordings, "
        f"`session_depth={depth + 1}`."
    )
    dataset = schema.make_dataset(
        modality,
        schema.from_files(modality, [os.sep.join((str(root), *parts)) for parts in chosen]),  # noqa: PTH118 (speed)
        [name_of(parts[:depth]) for parts in chosen],
        group=[tidy_label(parts[0]) for parts in chosen] if depth > 1 else None,
        sample_id=sample_ids_of(chosen),
        session=None if session_depth is None else _sessions(chosen, session_depth),
    )
    layout = {"identity_depth": depth, "nested": nested, "other_files": len(files) - len(chosen)}
    layout |= {} if session_depth is None else {"session_depth": session_depth}
    counted = {reason: len(left_out[reason]) for reason in _REASONS if reason in left_out}
    return Source(dataset, {"kind": "folder", **layout, "left_out": counted}, cautions=[if_nested] if nested else [])


def name_of(folders: _Parts) -> str:
    """Return the label of an identity or a session, from the names of its folders."""
    return "/".join(map(tidy_label, folders))


def is_flat(root: Path) -> bool:
    """Whether a folder's files all lie directly in it."""
    return all(len(parts) == 1 for parts in _walk(root, (), frozenset(), defaultdict(list)))


def _sessions(files: Sequence[_Parts], depth: int) -> list[str]:
    if shallow := [parts for parts in files if len(parts) <= depth]:
        raise ValueError(
            f"Samples in no session's folder, {depth} levels down: {len(shallow):,}, such as "
            f"{schema.display_name('/'.join(shallow[0]))}. Move them into one, or change `session_depth`."
        )
    return [name_of(parts[:depth]) for parts in files]


def _reason_against(parts: _Parts, kind: str | None, modality: str, depth: int) -> str | None:
    if len(parts) <= max(depth, 1) and Path(parts[-1]).stem.upper() in ("README", "LICENSE", "LICENCE"):
        return "notes"
    if kind != modality:
        return "other_modality" if kind else "unknown_suffix"
    if len(parts) <= depth:
        return "loose_files"
    return None if schema.is_utf8("".join(parts)) else "not_utf8_names"


def sample_ids_of(files: Sequence[_Parts]) -> list[str]:
    """Paths as ids. Those that tidy to one label are numbered, or all but one would be dropped as repeats."""
    copies: Counter[str] = Counter()
    ids = []
    for parts in files:
        name = unicodedata.normalize("NFC", "/".join(parts))  # macOS stores accents apart
        label = tidy_label(name)
        copies[label] += 1
        ids.append(name if copies[label] == 1 else f"{name} ({copies[label]})")
    return ids


def _walk(folder: Path, parts: _Parts, above: frozenset[Path], left_out: dict[str, list[_Parts]]) -> Iterator[_Parts]:
    """Visible files in sorted order. Links are followed, but not round a loop."""
    try:
        real = folder.resolve()
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
    except OSError as error:
        raise ValueError(
            f"Cannot list the folder {schema.display_name(folder)}: {error.strerror}. Make it readable, or move it "
            "away."
        ) from None
    names = {entry.name for entry in entries}
    if real in above or (parts and any(own <= names for own in _OWN_OUTPUT)):
        left_out["not_files" if real in above else "reports"].append(parts)
        return
    for entry in entries:
        inner = (*parts, entry.name)
        is_folder, is_special = _kind_of(entry)
        if (_SYSTEM_FOLDER if is_folder else _SYSTEM_FILE).fullmatch(entry.name):
            left_out["system_folders" if is_folder else "system_files"].append(inner)
        elif entry.name.startswith("."):
            left_out["hidden"].append(inner)
        elif is_special:
            left_out["not_files"].append(inner)
        elif is_folder:
            yield from _walk(Path(entry.path), inner, above | {real}, left_out)
        else:
            yield inner


def _kind_of(entry: os.DirEntry[str]) -> tuple[bool, bool]:
    """Whether an entry is a folder, and whether it is neither that nor a file. A broken link is a missing file."""
    try:
        return entry.is_dir(), not (entry.is_dir() or entry.is_file()) and Path(entry.path).exists()
    except OSError:
        return False, False

"""A folder of identities. It is walked directly: `imagefolder` guesses splits from names, and drops files silently."""

import os
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from cove_lightning.core import options
from cove_lightning.data import schema

# Plots saved inside the data would otherwise become an identity on the next run.
_OWN_OUTPUT = ({"report.json", "report.html", "tar.png"}, {"comparison.json", "comparison.html"})


def read_folder(root: Path, depth: int, modality: str | None) -> schema.Source:
    """Identities are the paths of the first `depth` folders. With more than one, the outermost is the group."""
    depth = options.whole("identity_depth", depth, 1)
    files = [(parts, schema.modality_of_file(parts[-1])) for parts in _walk(root, (), frozenset())]
    counts = Counter(kind for parts, kind in files if kind and len(parts) > depth)
    # Text files often stand beside media as captions, one each.
    modality = modality or max(options.MODALITIES, key=lambda kind: counts[kind] / (2 if kind == "text" else 1))
    if not counts[modality]:
        expected = "/".join([str(root), *["<group>"] * (depth - 1), "<identity>", "<file>"])
        raise ValueError(f"Found no {modality if counts else 'image, audio or text'} files laid out as {expected}.")
    chosen = [parts for parts, kind in files if kind == modality and len(parts) > depth]
    loose = ["/".join(parts) for parts, kind in files if kind == modality != "text" and len(parts) <= depth]
    if loose:
        warnings.warn(
            f"Files outside any identity's folder were left out: {len(loose):,}, such as {loose[0]}.", stacklevel=2
        )
    if nested := all(len(parts) > depth + 1 for parts in chosen):
        warnings.warn(
            f"Identities are taken to be folders such as {'/'.join(chosen[0][:depth])}, which hold only further "
            f"folders. If those are the identities, set `identity_depth={depth + 1}`.",
            stacklevel=2,
        )

    def name(parts: tuple[str, ...]) -> str:
        return unicodedata.normalize("NFC", "/".join(parts))  # macOS stores accents apart

    dataset = schema.make_dataset(
        modality,
        schema.from_files(modality, [os.sep.join((str(root), *parts)) for parts in chosen]),  # noqa: PTH118 (speed)
        [name(parts[:depth]) for parts in chosen],
        group=[name(parts[:1]) for parts in chosen] if depth > 1 else None,
        sample_id=[name(parts) for parts in chosen],
    )
    layout = {"identity_depth": depth, "nested": nested, "other_files": len(files) - len(chosen)}
    return schema.Source(dataset, {"kind": "folder", **layout})


def _walk(folder: Path, parts: tuple[str, ...], above: frozenset[Path]) -> Iterator[tuple[str, ...]]:
    """Visible files in sorted order. Links are followed, but not round a loop."""
    real = folder.resolve()
    if real in above:
        return
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    names = {entry.name for entry in entries}
    if parts and any(own <= names for own in _OWN_OUTPUT):
        return
    for entry in entries:
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        if entry.is_dir():
            yield from _walk(Path(entry.path), (*parts, entry.name), above | {real})
        else:
            yield (*parts, entry.name)

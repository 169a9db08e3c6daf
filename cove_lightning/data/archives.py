"""The benchmarks' official archives, unpacked in a folder."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from cove_lightning.data import schema


class Entry(NamedTuple):
    """One image, with its `label` as the Hub mirror's identity column has it."""

    path: Path
    label: str
    split: str = ""
    group: str | None = None


def _lines(path: Path, form: str, headers: int = 0) -> list[list[str]]:
    """The fields of a listing's lines, which must each have this form."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not text") from None
    rows = [(number, line.split()) for number, line in enumerate(lines, 1) if line.strip()][headers:]
    if not rows:
        raise ValueError(f"{path} lists nothing")
    for number, fields in rows:
        if not re.fullmatch(form, " ".join(fields)):
            raise ValueError(f"line {number} of {path} is damaged or cut short: {' '.join(fields)!r:.80}")
    return [fields for _, fields in rows]


def _cub(root: Path) -> Iterator[Entry]:
    classes = {image: int(label) for image, label in _lines(root / "image_class_labels.txt", r"\d+ \d+")}
    for image, path in _lines(root / "images.txt", r"\d+ \S+"):
        if image not in classes:
            raise ValueError(f"image_class_labels.txt has no class for image {image} of images.txt")
        yield Entry(root / "images" / path, str(classes[image] - 1))


def _annotations(path: Path) -> Any:
    from scipy.io import loadmat

    try:
        annotations = loadmat(path, squeeze_me=True)["annotations"].reshape(-1)
        annotations["fname"]
    except Exception as error:  # SciPy raises whatever its parser runs into
        raise ValueError(f"{path} is damaged or holds no annotations ({error!r})") from error
    return annotations


def _cars(root: Path) -> Iterator[Entry]:
    for folder in ("cars_train", "cars_test"):
        names = [f"{folder}_annos_withlabels.mat", f"{folder}_annos.mat"]
        paths = [path for name in names for path in (root / name, root / "devkit" / name) if path.is_file()]
        if not paths:
            raise ValueError(f"it has no {names[folder == 'cars_train']}")
        annotations = _annotations(paths[0])
        if "class" not in annotations.dtype.names:
            raise ValueError(f"{paths[0].name} has no classes, so it is the devkit's own. Get {names[0]}")
        for row in annotations:
            yield Entry(root / folder / str(row["fname"]), str(int(row["class"]) - 1))


def _sop(root: Path) -> Iterator[Entry]:
    for split in ("train", "test"):
        for _, label, _, path in _lines(root / f"Ebay_{split}.txt", r"\S+ \S+ \S+ \S+", headers=1):
            yield Entry(root / path, label, split, path.split("/")[0].removesuffix("_final"))


def _inshop(root: Path) -> Iterator[Entry]:
    images = root / "Img" if (root / "Img" / "img").is_dir() else root
    for path, _, _ in _lines(root / "Eval" / "list_eval_partition.txt", r"([^/ ]+/){4}\S+ \S+ \S+", headers=2):
        parts = path.split("/")
        yield Entry(images / path, "_".join(parts[1:4]), group=parts[2])


def _imagenet(root: Path) -> Iterator[Entry]:
    images = root / "val" if (root / "val").is_dir() else root
    for label, folder in enumerate(sorted(each for each in images.glob("n*") if each.is_dir())):
        files = (path for path in sorted(folder.iterdir()) if not path.name.startswith("."))
        yield from (Entry(path, str(label)) for path in files if schema.modality_of_file(path.name) == "image")


READERS: dict[str, Callable[[Path], Iterator[Entry]]] = {
    "cub": _cub,
    "cars": _cars,
    "sop": _sop,
    "inshop": _inshop,
    "imagenet": _imagenet,
}


def read_archive(name: str, root: Path) -> list[Entry]:
    """Every image that an archive lists."""
    if name not in READERS:
        raise ValueError(f"{name} has no official archive. Give a copy of its Hub repository, with a data folder.")
    try:
        entries = list(READERS[name](root))
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{root} is not a whole {name} archive: {error}. See docs/benchmarks.md for its layout."
        ) from error
    if not entries:
        raise ValueError(f"Found no {name} images in {root}. See docs/benchmarks.md for its layout.")
    return entries

"""The benchmarks' official archives, unpacked in a folder."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from cove_lightning.data.schema import modality_of_file

_DEVKIT = "ILSVRC2012_devkit_t12"


class Entry(NamedTuple):
    """One image, with its `label` as the Hub mirror's identity column has it, and its class's name if it has one."""

    path: Path
    label: str
    split: str = ""
    group: str | None = None
    class_name: str | None = None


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
        yield Entry(root / "images" / path, str(classes[image] - 1), class_name=path.split("/")[0])


def _records(path: Path, name: str, *fields: str) -> Any:
    """The array of structures that a MATLAB file has under a name, which must have these fields."""
    from scipy.io import loadmat

    try:
        records = loadmat(path, squeeze_me=True)[name].reshape(-1)
        for field in fields:
            records[field]
    except Exception as error:  # SciPy raises whatever its parser runs into
        raise ValueError(f"{path} is damaged or holds no {name} ({error!r})") from error
    return records


def _car_names(root: Path) -> dict[int, str]:
    """The name of each class by its number from 0, if the archive has the devkit's list."""
    path = next(filter(Path.is_file, (root / "devkit" / "cars_meta.mat", root / "cars_meta.mat")), None)
    return dict(enumerate(map(str, _records(path, "class_names")))) if path else {}


def _cars(root: Path) -> Iterator[Entry]:
    class_names = _car_names(root)
    for folder in ("cars_train", "cars_test"):
        names = [f"{folder}_annos_withlabels.mat", f"{folder}_annos.mat"]
        paths = [path for name in names for path in (root / name, root / "devkit" / name) if path.is_file()]
        if not paths:
            raise ValueError(f"it has no {names[folder == 'cars_train']}")
        annotations = _records(paths[0], "annotations", "fname")
        if "class" not in annotations.dtype.names:
            raise ValueError(f"{paths[0].name} has no classes, so it is the devkit's own. Get {names[0]}")
        for row in annotations:
            number = int(row["class"]) - 1
            yield Entry(root / folder / str(row["fname"]), str(number), class_name=class_names.get(number))


def _sop(root: Path) -> Iterator[Entry]:
    for split in ("train", "test"):
        for _, label, _, path in _lines(root / f"Ebay_{split}.txt", r"\S+ \S+ \S+ \S+", headers=1):
            yield Entry(root / path, label, split, path.split("/")[0].removesuffix("_final"))


def _inshop(root: Path) -> Iterator[Entry]:
    images = root / "Img" if (root / "Img" / "img").is_dir() else root
    for path, _, split in _lines(root / "Eval" / "list_eval_partition.txt", r"([^/ ]+/){4}\S+ \S+ \S+", headers=2):
        parts = path.split("/")
        yield Entry(images / path, "_".join(parts[1:4]), split, parts[2])


def _imagenet(root: Path) -> Iterator[Entry]:
    images = next((root / name for name in ("val", "ILSVRC2012_img_val") if (root / name).is_dir()), root)
    classes = sorted(each for each in images.glob("n*") if each.is_dir())
    flat = sorted(images.glob("ILSVRC2012_val_*.JPEG"))
    if flat and not classes:
        yield from _flat_imagenet(root, flat)
    for label, folder in enumerate(classes):
        files = (path for path in sorted(folder.iterdir()) if not path.name.startswith("."))
        yield from (
            Entry(path, str(label), class_name=folder.name) for path in files if modality_of_file(path.name) == "image"
        )


def _flat_imagenet(root: Path, images: list[Path]) -> Iterator[Entry]:
    """The official archive has no labels. Its devkit has one on the line of each image's number."""
    places = [folder / _DEVKIT / "data" for folder in (root, images[0].parent, root.parent)]
    devkit = next((place for place in places if place.is_dir()), None)
    if devkit is None:
        raise ValueError(f"its images are in one folder, without labels. Unpack {_DEVKIT}.tar.gz there too")
    classes = [int(number) for (number,) in _lines(devkit / "ILSVRC2012_validation_ground_truth.txt", r"\d+")]
    synsets = _records(devkit / "meta.mat", "synsets", "ILSVRC2012_ID", "WNID", "num_children")
    # The devkit numbers its classes in an order of its own. The mirror's is that of their WordNet ids.
    leaves = sorted((str(row["WNID"]), int(row["ILSVRC2012_ID"])) for row in synsets if not row["num_children"])
    labels = {number: str(label) for label, (_, number) in enumerate(leaves)}
    by_name = {f"ILSVRC2012_val_{line:08}.JPEG": labels.get(number) for line, number in enumerate(classes, 1)}
    for path in images:
        if (label := by_name.get(path.name)) is None:
            raise ValueError(f"{devkit} has no class for {path.name}")
        yield Entry(path, label, class_name=leaves[int(label)][0])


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

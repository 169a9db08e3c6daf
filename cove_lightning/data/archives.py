"""The benchmarks' official archives, unpacked in a folder."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from cove_lightning.data import schema


class Entry(NamedTuple):
    """One image, with its `label` as the Hub mirror's identity column has it."""

    path: Path
    label: str
    split: str = ""
    group: str | None = None


def _lines(path: Path) -> list[list[str]]:
    return [line.split() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]


def _cub(root: Path) -> Iterator[Entry]:
    classes = {image: int(label) for image, label in _lines(root / "image_class_labels.txt")}
    for image, path in _lines(root / "images.txt"):
        yield Entry(root / "images" / path, str(classes[image] - 1))


def _cars(root: Path) -> Iterator[Entry]:
    from scipy.io import loadmat

    for folder in ("cars_train", "cars_test"):
        names = [f"{folder}_annos_withlabels.mat", f"{folder}_annos.mat"]
        paths = [path for name in names for path in (root / name, root / "devkit" / name) if path.is_file()]
        if not paths:
            raise ValueError(f"it has no {names[folder == 'cars_train']}")
        annotations = loadmat(paths[0], squeeze_me=True)["annotations"]
        if "class" not in annotations.dtype.names:
            raise ValueError(f"{paths[0].name} has no classes, so it is the devkit's own. Get {names[0]}")
        for row in annotations:
            yield Entry(root / folder / str(row["fname"]), str(int(row["class"]) - 1))


def _sop(root: Path) -> Iterator[Entry]:
    for split in ("train", "test"):
        for _, label, _, path in _lines(root / f"Ebay_{split}.txt")[1:]:
            yield Entry(root / path, label, split, path.split("/")[0].removesuffix("_final"))


def _inshop(root: Path) -> Iterator[Entry]:
    images = root / "Img" if (root / "Img" / "img").is_dir() else root
    for path, _, _ in _lines(root / "Eval" / "list_eval_partition.txt")[2:]:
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
    except (OSError, ValueError, KeyError) as error:
        raise ValueError(
            f"{root} is not a whole {name} archive: {error}. See docs/benchmarks.md for its layout."
        ) from error
    if not entries:
        raise ValueError(f"Found no {name} images in {root}. See docs/benchmarks.md for its layout.")
    return entries

"""A user's checkpoint, read as weights only, so that none of its code runs."""

import pickle
import zipfile
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import safetensors.torch
import torch

# torch's older format has a magic number, a version and facts of the system before its content.
_PICKLES_OF_OLDER_FORMAT = 4


def read_checkpoint(path: Path) -> Mapping[str, Any]:
    """All that a Lightning checkpoint or a file of weights holds. Other classes than torch's become empty stand-ins."""
    if not path.is_file():
        raise ValueError(f"The checkpoint {path} is not a file. Check `checkpoint`.")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(for_checkpoint(path)):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # a damaged archive or pickle raises all sorts
        raise ValueError(
            f"{path} cannot be read as weights only: it is damaged, or holds objects that would have to run. Save the "
            "module's state_dict() with torch.save, and give that file."
        ) from error
    return content if isinstance(content, Mapping) else {}


class _Inert:
    """Takes whatever a pickle gives an object and keeps none of it. Its class notes the kinds of thing in `given`."""

    given: set[str]

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.given.add("state")

    def __setitem__(self, key: Any, value: Any) -> None:
        self.given.add("entries")

    def extend(self, items: Any) -> None:
        self.given.add("items")


class _Survey(pickle.Unpickler):
    """Reads a pickle without importing anything, to learn what it names and how it fills each of those."""

    def __init__(self, stream: IO[bytes], named: dict[str, type[_Inert]]) -> None:
        super().__init__(stream, encoding="latin-1")
        self._named = named

    def find_class(self, module: str, name: str) -> type[_Inert]:
        # torch writes the names of Python 2, and looks up those of Python 3.
        module, name = NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name))
        return self._named.setdefault(f"{module}.{name}", type("Inert", (_Inert,), {"given": set()}))

    def persistent_load(self, storage: Any) -> None:
        return None


def for_checkpoint(path: Path) -> list[Any]:
    """What `torch.serialization.safe_globals` takes. torch prefers its own list, so tensors are still built."""
    named: dict[str, type[_Inert]] = {}
    with path.open("rb") as stream:
        if stream.peek(2).startswith(b"PK"):
            archive = zipfile.ZipFile(stream)
            folder = archive.namelist()[0].partition("/")[0]
            with archive.open(f"{folder}/data.pkl") as content:
                _Survey(content, named).load()
        else:
            for _ in range(_PICKLES_OF_OLDER_FORMAT):
                _Survey(stream, named).load()
    for each in torch.serialization.get_safe_globals():
        named.pop(each[1] if isinstance(each, tuple) else f"{each.__module__}.{each.__qualname__}", None)
    return [(_stand_in(inert), name) for name, inert in named.items()]


def _stand_in(inert: type[_Inert]) -> type:
    """torch puts entries only into plain dictionaries, and items only into lists."""
    if "entries" in inert.given:
        return type("Entries", (), {"__new__": lambda *arguments: OrderedDict()})
    if inert.given == {"items"}:
        return type("Items", (), {"__new__": lambda *arguments: []})
    return type("ItemsWithState", (inert, list), {}) if "items" in inert.given else inert

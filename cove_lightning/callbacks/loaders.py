"""A Trainer's loaders: their names, and which of them are scored together."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from lightning.pytorch.utilities import CombinedLoader

from cove_lightning.core.rows import PROBE, REFERENCE
from cove_lightning.core.warning_classes import warn


def named_loaders(trainer: Any) -> list[tuple[str, Any]]:
    """Return the running loop's loaders in the order of `dataloader_idx`, each named by its index or key."""
    given = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
    leaves = [id(each) for each in CombinedLoader(given).flattened]
    if len(leaves) > 1:
        mode = _read_from_loop(trainer, "_combined_loader._mode", "sequential", "several loaders run one after another")
        if mode != "sequential":
            return [(f"one CombinedLoader in {mode} mode", given)]

    def walk(node: Any, *path: object) -> Iterator[tuple[str, Any]]:
        if id(node) in leaves:
            yield "_".join(map(str, path or [0])), node
        else:
            for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
                yield from walk(child, *path, key)

    return list(walk(given))


def _read_from_loop(trainer: Any, name: str, default: Any, assumption: str) -> Any:
    """Read an attribute of the Trainer's private evaluation loop. If it is gone, warn and return `default`."""
    try:
        return attrgetter(f"_evaluation_loop.{name}")(trainer)
    except AttributeError:
        warn(f"COVECallback: This version of Lightning does not tell whether {assumption}, so that is assumed.")
        return default


def key_part(name: str) -> str:
    """Return a name with only the characters that every logger and file system takes."""
    return re.sub(r"[^A-Za-z0-9_]", "_", name)


def is_resumed(trainer: Any) -> bool:
    """Whether the validation that is about to start counts batches as done by an earlier run."""
    return bool(
        _read_from_loop(trainer, "batch_progress.current.ready", 0, "a resumed validation runs all its batches")
    )


def ran_all_batches(trainer: Any, steps: int) -> bool:
    """Whether a resumed validation still saw every batch, as it does when a stream starts again."""
    planned = sum(trainer.num_val_batches)
    if planned == float("inf"):
        return not any(hasattr(loader, "load_state_dict") for _, loader in named_loaders(trainer))
    return bool(steps >= planned)


@dataclass(frozen=True)
class ScoredSet:
    """One data set to score, which comes from one loader or several.

    Attributes:
        name: Its name in the logged keys, or None if it is the only data set.
        sides: For the index of each of its loaders, the side of all that loader's rows, or None.
        calibration: The index of the loader to calibrate on.
    """

    name: str | None
    sides: dict[int, str | None]
    calibration: int | None

    @property
    def loaders(self) -> list[int]:
        """The index of every loader that it takes rows from."""
        return [*self.sides] if self.calibration is None else [*self.sides, self.calibration]


@dataclass(frozen=True)
class LoaderRoles:
    """The loaders that the callback's options name, by index or key."""

    calibration_loader: int | str | None
    probe_loader: int | str | None
    reference_loader: int | str | None

    def __post_init__(self) -> None:
        if (self.probe_loader is None) != (self.reference_loader is None):
            raise ValueError("`probe_loader` and `reference_loader` go together. Give both, or neither.")

    def scored_sets(self, names: list[str], stage: str) -> list[ScoredSet]:
        """Return the data sets to score, given the names of a stage's loaders."""
        indices = {str(index): index for index in range(len(names))} | {name: index for index, name in enumerate(names)}
        found: dict[str, int] = {}
        for option, wanted in vars(self).items():
            if wanted is None:
                continue
            if str(wanted) not in indices or len(names) < 2:
                raise ValueError(
                    f"{option} is {wanted!r}, but the {stage} loaders are {names}. It must name one of several, in a "
                    "list, a dictionary or a sequential CombinedLoader."
                )
            if twin := next((other for other, index in found.items() if index == indices[str(wanted)]), None):
                raise ValueError(f"`{twin}` and `{option}` both name the loader {wanted!r}. Give each its own.")
            found[option] = indices[str(wanted)]
        sets: dict[int, dict[int, str | None]] = {
            index: {index: None} for index in range(len(names)) if index not in found.values()
        }
        if "probe_loader" in found:
            sets[found["probe_loader"]] = {found["probe_loader"]: PROBE, found["reference_loader"]: REFERENCE}
        return [
            ScoredSet(names[index] if len(sets) > 1 else None, sets[index], found.get("calibration_loader"))
            for index in sorted(sets)
        ]

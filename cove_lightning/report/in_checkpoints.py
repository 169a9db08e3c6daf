"""The reports that the callback keeps in a Lightning checkpoint, and which of them belongs to its weights."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path, PureWindowsPath
from typing import Any

from cove_lightning.storage import folders

SUFFIXES = (".ckpt", ".pt", ".pth")
_OURS = "COVECallback["
_LOGGED_KEY = re.compile(r"(val.*?)[_/](?:plain_)?(?:(tar_far_\w+)|dir_fpir_\w+|rank\d+|map|map_at_r|eer|min_dcf)")


@dataclass(frozen=True)
class KeptReport:
    """One of a checkpoint's reports.

    Attributes:
        callback, prefix: The state key of the callback that made it, and the start of its logged keys.
        content: Its JSON.
        weights: The hashes of some weights as they were when it was made, by name. Releases up to 0.3 kept none.
    """

    callback: str
    prefix: str
    content: bytes
    weights: Mapping[str, str]

    def was_logged_as(self, key: str) -> bool:
        """Return whether a logged key is one of this report's. Callbacks without a name differ only in their FARs."""
        parts = _LOGGED_KEY.fullmatch(key.replace("/", "_"))
        fars = self.callback.removesuffix("]").rpartition(":")[2].split(",")
        return parts is not None and parts[1] == self.prefix and parts[2] in (None, *fars)


def weights_at(step: int) -> str:
    """Return what a report made during training calls the weights that it scored."""
    return f"weights at step {step}"


def is_checkpoint(source: str | os.PathLike[str]) -> bool:
    """Return whether the name of a report's source is that of a local checkpoint."""
    path = Path(source).expanduser()
    return path.suffix in SUFFIXES and not path.is_dir() and not folders.is_url(source)


def reports_in(checkpoint: Mapping[str, Any]) -> list[KeptReport]:
    """Return all the reports that a checkpoint holds."""
    return [
        KeptReport(key, prefix, text.encode(), state.get("weights", {}).get(prefix, {}))
        for key, state in (checkpoint.get("callbacks") or {}).items()
        if str(key).startswith(_OURS)
        for prefix, text in state["reports"].items()
    ]


def report_in(checkpoint: Mapping[str, Any], path: Path, name: str | None, *, or_default: bool) -> KeptReport:
    """Choose one of a checkpoint's reports.

    Args:
        name: The start of the report's keys, such as `val_birds`, perhaps without `val_`, or one whole key. By default
            it is the report by whose key the file was picked, or else the only one of validation.
        or_default: Take the default where no report has the name.
    """
    reports = reports_in(checkpoint)
    if not reports:
        raise ValueError(
            f"{path} holds no report. A checkpoint has one if COVECallback had scored an epoch by then, unless it was "
            "saved with save_weights_only."
        )
    monitors = _monitors_that_saved(checkpoint["callbacks"], path)
    picked = [each for each in reports if any(map(each.was_logged_as, monitors))]
    fitting = [each for each in reports if name and (each.prefix in (name, f"val_{name}") or each.was_logged_as(name))]
    if name is None or (or_default and not fitting):
        fitting = picked if monitors else [each for each in reports if each.prefix.startswith("val")]
    if len(fitting) > 1:
        fitting = [each for each in fitting if each in picked]
    if len(fitting) != 1:
        prefixes = [each.prefix for each in reports]
        whole = "" if len(set(prefixes)) == len(prefixes) else ", or a key that it logged, such as val_tar_far_1e_3"
        raise ValueError(f"{path} holds the reports {', '.join(prefixes)}. Give one of them as `name`{whole}.")
    return fitting[0]


def is_of_its_weights(checkpoint: Mapping[str, Any], report: KeptReport, scored: str | None) -> bool:
    """Return whether a report describes its checkpoint's weights. `scored` is the report's name for its weights."""
    from cove_lightning.overlap.weights import hash_of  # it brings torch

    stored, step = checkpoint.get("state_dict", {}), checkpoint.get("global_step", 0)
    agreed = [hash_of(stored[name]) == then for name, then in report.weights.items() if name in stored]
    is_same_step = (scored or weights_at(0)) == weights_at(step)
    # A report that was made from a loaded checkpoint is called by that file's name, so only the hashes can tell.
    is_of_a_file = scored is not None and is_checkpoint(scored)
    return all(agreed) and (is_same_step or (is_of_a_file and bool(agreed)))


def _monitors_that_saved(callbacks: Mapping[Any, Any], path: Path) -> list[str]:
    """Return the COVE keys that are monitored by the `ModelCheckpoint`s that may have written `path`."""
    savers = [state for state in callbacks.values() if isinstance(state, Mapping) and "best_model_path" in state]

    def likeness(saver: Mapping[str, Any]) -> int:
        """How many last parts of the path are those of a file that it keeps. A run's folder may have been moved."""
        kept = [saver["best_model_path"], saver.get("last_model_path"), *saver.get("best_k_models", ())]
        return max(_common_ending(path.absolute().parts, PureWindowsPath(each or "").parts) for each in kept)

    closest = max(map(likeness, savers), default=0)
    keys = (str(saver.get("monitor")) for saver in savers if likeness(saver) == closest)
    return list(filter(_LOGGED_KEY.fullmatch, keys))


def _common_ending(first: Sequence[str], second: Sequence[str]) -> int:
    are_equal = map(str.__eq__, reversed(first), reversed(second))
    return len(list(takewhile(bool, are_equal)))

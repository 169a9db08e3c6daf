"""The reports that the callback keeps in a Lightning checkpoint."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cove_lightning.storage import folders

SUFFIXES = (".ckpt", ".pt", ".pth")
_OURS = "COVECallback["


def weights_at(step: int) -> str:
    """What a report of a training run calls the weights that it scored."""
    return f"weights at step {step}"


def is_checkpoint(source: str | os.PathLike[str]) -> bool:
    """Whether the source of a report is a checkpoint on this machine, by its name."""
    path = Path(source).expanduser()
    return path.suffix in SUFFIXES and not path.is_dir() and not folders.is_url(source)


def report_in(path: Path, name: str | None, *, or_default: bool) -> tuple[str, bytes, str]:
    """The name and the JSON of one of a checkpoint's reports, and what a report of its own weights calls them.

    Args:
        name: The start of the report's keys, such as `val_birds`, perhaps without `val_`. By default it is the report
            whose key a `ModelCheckpoint` monitored, or else the only one of validation.
        or_default: Take that one too where no report has the name.
    """
    from cove_lightning.storage.checkpoint_files import read_checkpoint  # it brings torch

    checkpoint = read_checkpoint(path)
    callbacks: Mapping[Any, Any] = checkpoint.get("callbacks") or {}
    states = [state for key, state in callbacks.items() if str(key).startswith(_OURS)]
    reports = {prefix: text for state in states for prefix, text in state["reports"].items()}
    if not reports:
        raise ValueError(
            f"{path} holds no report. A checkpoint has one if COVECallback had scored an epoch by then, unless it was "
            "saved with save_weights_only."
        )
    fitting = [prefix for prefix in reports if name and prefix in (name, f"val_{name}")][:1]
    if name is None or (or_default and not fitting):
        monitors = [str(state.get("monitor")) for state in callbacks.values() if isinstance(state, Mapping)]
        by_length = sorted(reports, key=len, reverse=True)
        monitored = [prefix for prefix in by_length if any(key.startswith(f"{prefix}_") for key in monitors)]
        fitting = monitored[:1] or [prefix for prefix in reports if prefix.startswith("val")]
    if len(fitting) != 1:
        raise ValueError(f"{path} holds the reports {', '.join(reports)}. Give one of them as `name`.")
    return fitting[0], reports[fitting[0]].encode(), weights_at(checkpoint.get("global_step", 0))

"""What the callback owes to those that monitor its keys, such as `ModelCheckpoint` and `EarlyStopping`."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from cove_lightning.metrics.scoring import Outcome
from cove_lightning.render.blocks import far_key, far_text


def warnings_of(trainer: Any, prefix: str, keys: Mapping[float, str], outcome: Outcome) -> list[str]:
    """Each monitor that seeks the wrong end, and each FAR out of reach, with what that means for a monitor."""
    monitored = {getattr(callback, "monitor", None) for callback in trainer.callbacks}
    messages = [
        f'{type(each).__name__} seeks the lowest {each.monitor}, but a higher TAR is better. Give it mode="max".'
        for each in trainer.callbacks
        if getattr(each, "monitor", None) in keys.values() and getattr(each, "mode", None) == "min"
    ]
    for far, message in outcome.unreachable.items():
        if keys[far] in monitored:
            message += f" {keys[far]} is monitored, but will stay 0 and pick no best epoch."
            if outcome.in_reach is not None:
                add = "" if outcome.in_reach in keys else f", and add {far_text(outcome.in_reach)} to `far`"
                message += f" Monitor {prefix}_{far_key(outcome.in_reach)}, which is in reach{add}."
        messages.append(message)
    return messages


def pass_over(trainer: Any, keys: Iterable[str]) -> None:
    """Give no TAR for an epoch that ran in part. A monitor fails on a missing key and stops at NaN, so it sees 0."""
    # `log` would put the 0 on the loggers' curves too.
    trainer.callback_metrics.update({key: torch.zeros((), device=trainer.strategy.root_device) for key in keys})
    warnings.warn(
        "COVECallback: The run resumed inside validation, and Lightning ran only some of its batches, so this epoch "
        "has no TAR. Loggers get none, and callbacks that monitor it see 0.",
        stacklevel=2,
    )

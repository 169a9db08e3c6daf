"""What the callback owes to those that monitor its keys, such as `ModelCheckpoint` and `EarlyStopping`."""

from collections.abc import Collection, Mapping
from typing import Any

from cove_lightning.core.warning_classes import COVEWarning, GuaranteeWarning
from cove_lightning.metrics.scoring import Outcome
from cove_lightning.report.render.elements import far_key, far_text

# With these settings, a monitor passes over a key that is missing. Lightning has no hook for that.
_IDLE: dict[str, Any] = {"save_top_k": 0, "strict": False, "verbose": False}
_NEVER = "never"


def warnings_of(trainer: Any, prefix: str, modes: Mapping[str, str], outcome: Outcome) -> list[COVEWarning]:
    """Each monitor that seeks the wrong end, and each FAR out of reach, with what that means for a monitor.

    `modes` has the right mode for each key.
    """
    monitored = {getattr(callback, "monitor", None) for callback in trainer.callbacks}
    found = []
    for each in trainer.callbacks:
        right, mode = modes.get(str(getattr(each, "monitor", None))), getattr(each, "mode", None)
        if {right, mode} == {"min", "max"}:
            sought, better = ("lowest", "higher") if mode == "min" else ("highest", "lower")
            figure = "TAR" if "tar_far" in each.monitor else "value"
            fault = f"{type(each).__name__} seeks the {sought} {each.monitor}, but a {better} {figure} is better."
            found.append(COVEWarning(f'{fault} Give it mode="{right}".'))
    for far, message in outcome.unreachable.items():
        if (key := f"{prefix}_{far_key(far)}") in monitored:
            message += f" {key} is monitored, but will stay 0 and pick no best epoch."
            if outcome.in_reach is not None:
                add = "" if outcome.in_reach in outcome.tars else f", and add {far_text(outcome.in_reach)} to `far`"
                message += f" Monitor {prefix}_{far_key(outcome.in_reach)}, which is in reach{add}."
        found.append(GuaranteeWarning(message))
    return found


class Pause:
    """Keeps the monitors of some keys from acting while those have no fresh value.

    Any stand-in would do harm: an old value would pick the wrong weights, a bad one would use up patience, NaN would
    stop the run, and a key that is merely missing would raise.
    """

    def __init__(self) -> None:
        self._changed: list[tuple[Any, str, Any]] = []

    def begin(self, trainer: Any, keys: Collection[str]) -> None:
        """Withdraw the keys, and idle the callbacks and schedulers that monitor them."""
        self.end()
        for key in keys:
            trainer.callback_metrics.pop(key, None)
        idle = [(each, _IDLE) for each in trainer.callbacks]
        idle += [(each, {"interval": _NEVER}) for each in trainer.lr_scheduler_configs if each.reduce_on_plateau]
        for owner, settings in idle:
            for name, value in settings.items():
                if getattr(owner, "monitor", None) in list(keys) and name in vars(owner):
                    self._changed.append((owner, name, getattr(owner, name)))
                    setattr(owner, name, value)

    def end(self) -> None:
        """Put back what `begin` changed."""
        while self._changed:
            setattr(*self._changed.pop())

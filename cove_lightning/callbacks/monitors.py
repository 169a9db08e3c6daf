"""Checking and pausing what monitors the logged keys, such as `ModelCheckpoint` and `EarlyStopping`."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from cove_lightning.metrics.scoring import Outcome
from cove_lightning.report.figures import far_key
from cove_lightning.report.render.elements import far_text

# With these settings, a monitor passes over a key that is missing. Lightning has no hook for that.
_IDLE: dict[str, Any] = {"save_top_k": 0, "strict": False, "verbose": False}
_NEVER = "never"


def wrong_modes(trainer: Any, modes: Mapping[str, str]) -> Iterator[str]:
    """Yield a message for each monitor that would keep the worst value. `modes` has each key's right mode."""
    for key, monitor in _monitors(trainer):
        right, mode = modes.get(key), getattr(monitor, "mode", None)
        if {right, mode} == {"min", "max"}:
            sought, better = ("lowest", "higher") if mode == "min" else ("highest", "lower")
            yield (
                f"{type(monitor).__name__} seeks the {sought} {key}, but a {better} value is better. Give it "
                f'mode="{right}".'
            )


def require_in_reach(trainer: Any, key_start: str, outcome: Outcome) -> None:
    """Refuse a monitored figure that no weights could give on this data, since it would keep only the first epoch."""
    monitored = {key for key, _ in _monitors(trainer)}
    for figure, reason in outcome.unreachable.items():
        if (key := key_start + figure) in monitored:
            far, other = outcome.reachable_far, ""
            if far is not None and far_key(far) not in outcome.unreachable:
                add = "" if far_key(far) in outcome.figures else f", and add {far_text(far)} to `far`"
                other = f" Or monitor {key_start}{far_key(far)}, which is in reach{add}."
            raise ValueError(f"{key} is monitored, but cannot change, and so would pick no best epoch. {reason}{other}")


def is_debugging(trainer: Any) -> bool:
    """Whether a run validates on only a part of its batches, so that a full run may reach stricter FARs."""
    is_whole = isinstance(trainer.limit_val_batches, float) and trainer.limit_val_batches == 1
    return bool(trainer.fast_dev_run or trainer.overfit_batches or not is_whole)


def _monitors(trainer: Any) -> list[tuple[str, Any]]:
    """Return each monitored key, with the callback or the scheduler that monitors it."""
    callbacks = [(getattr(each, "monitor", None), each) for each in trainer.callbacks]
    schedulers = [(each.monitor, each.scheduler) for each in trainer.lr_scheduler_configs if each.reduce_on_plateau]
    return [(key, monitor) for key, monitor in (*callbacks, *schedulers) if isinstance(key, str)]


class Pause:
    """Keeps the monitors of the given keys from acting in an epoch that is not scored.

    Logging a substitute would do harm: an old value would pick the wrong weights, a bad one would use up patience, and
    NaN would stop the run. A key that is merely missing would raise.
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

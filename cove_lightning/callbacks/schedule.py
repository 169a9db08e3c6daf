"""Which validations of a fit are scored under `every_n_epochs`."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Schedule:
    """Every so many epochs, and each validation that may be the last.

    Attributes:
        step: The global step of the latest validation, or of the start of training.
        longest_gap: The most steps that a validation has come after the one before.
    """

    every_n_epochs: int
    step: int = 0
    longest_gap: int = 0
    scored_any: bool = False
    skipped_latest: bool = False

    def take_turn(self, trainer: Any) -> bool:
        """Count a validation that starts, and say whether to score it."""
        self.longest_gap = max(self.longest_gap, trainer.global_step - self.step)
        self.step = trainer.global_step
        is_due = not (trainer.current_epoch + 1) % self.every_n_epochs or self._may_be_last(trainer)
        self.scored_any |= is_due
        self.skipped_latest = not is_due
        return is_due

    def _may_be_last(self, trainer: Any) -> bool:
        may_stop = trainer.current_epoch >= (trainer.min_epochs or 0) and self.step >= (trainer.min_steps or 0)
        if trainer.should_stop and may_stop:
            return True
        period = trainer.check_val_every_n_epoch
        if 0 <= (trainer.max_epochs or -1) < trainer.current_epoch + 1 + (period or 1):
            return True
        last_step = trainer.max_steps if period else trainer.estimated_stepping_batches
        return bool(0 <= last_step < self.step + max(self.longest_gap, 1))

    def warning(self) -> str | None:
        """What to say if training ends now."""
        if not self.skipped_latest:
            return None
        missed = "the last validation was not scored" if self.scored_any else "no validation was scored"
        return (
            f"Training ended before the next epoch that every_n_epochs={self.every_n_epochs} scores, so {missed}. "
            "Call `trainer.validate()` to score the final weights, or lower `every_n_epochs`."
        )

"""Which validations of a fit are scored under `every_n_epochs`."""

import math
from dataclasses import dataclass
from typing import Any

from cove_lightning.core.warning_classes import COVEWarning


@dataclass
class Schedule:
    """Decides which validations to score: that of every n-th epoch, and any that may be the last.

    Attributes:
        step: The global step of the latest validation, or of the start of training.
        longest_gap: The most steps that have passed between two validations.
    """

    every_n_epochs: int
    step: int = 0
    longest_gap: int = 0
    scored_any: bool = False
    skipped_latest: bool = False

    def start(self, trainer: Any) -> None:
        """Begin a fit. One that resumes may have been scored before, and may come to its first validation early."""
        self.step = trainer.global_step
        self.scored_any = self.step > 0
        self.skipped_latest = False
        batches = trainer.val_check_batch if self.step and isinstance(trainer.val_check_batch, int) else 0
        self.longest_gap = math.ceil(batches / trainer.accumulate_grad_batches) * (trainer.check_val_every_n_epoch or 1)

    def start_validation(self, trainer: Any) -> bool:
        """Count a validation that starts, and return whether to score it."""
        self.longest_gap = max(self.longest_gap, trainer.global_step - self.step)
        self.step = trainer.global_step
        is_due = not (trainer.current_epoch + 1) % self.every_n_epochs or self._may_be_last(trainer)
        self.scored_any |= is_due
        self.skipped_latest = not is_due
        return is_due

    def _may_be_last(self, trainer: Any) -> bool:
        period = trainer.check_val_every_n_epoch
        # The epochs and the steps that will be done by the next validation.
        epochs = trainer.current_epoch + 1 + (period or 1)
        steps = self.step + max(self.longest_gap, 1)
        # A stop at `min_steps` brings a validation of its own, unless it falls in an epoch that has none.
        stops_by = steps - 1 if (period or 1) > 1 else self.step
        if trainer.should_stop and (trainer.min_epochs or 0) < epochs and (trainer.min_steps or 0) <= stops_by:
            return True
        last_step = trainer.max_steps if period else trainer.estimated_stepping_batches
        return bool(0 <= (trainer.max_epochs or -1) < epochs or 0 <= last_step < steps)

    def final_warnings(self) -> list[COVEWarning]:
        """Return a warning if training ends now with its last validation not scored."""
        missed = "the last validation was not scored" if self.scored_any else "no validation was scored"
        text = (
            f"Training ended before the next epoch that every_n_epochs={self.every_n_epochs} scores, so {missed}. "
            "Call `trainer.validate()` to score the final weights, or lower `every_n_epochs`."
        )
        return [COVEWarning(text)] if self.skipped_latest else []

"""Reading the embeddings and labels of one validation or test step."""

import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from cove_lightning.core.rows import Rows, has_identities
from cove_lightning.metrics.scoring import batch_rows


class StepReader:
    """Turns what a step returned into rows, through the callback's `extract` if it has one."""

    def __init__(self, extract: Callable[..., Any] | str | None) -> None:
        self.extract = None if extract is None else _resolve_function(extract)

    def read(self, trainer: Any, module: Any, outputs: Any, batch: Any) -> Rows | None:
        """Return the step's rows on the CPU, or None if the step returned None for a batch of another task."""
        step = outputs if self.extract is None else self.extract(module, outputs, batch)
        if step is None:
            return None
        if not isinstance(step, Mapping) or step.get("embeddings") is None or not has_identities(step):
            raise ValueError(self.explain_unusable(trainer, step))
        return batch_rows(step).to("cpu")

    def explain_unusable(self, trainer: Any, step: Any) -> str:
        """Say what a step gave in place of embeddings and identities, and what to change."""
        found = type(step).__name__
        if isinstance(step, Mapping):
            found = f"the keys {[key for key, value in step.items() if value is not None]}"
        wanted = 'COVECallback needs a mapping with "embeddings" and "identities" from'
        if self.extract is not None:
            return f"{wanted} `extract`, found {found}."
        return (
            f"{wanted} {'test' if trainer.testing else 'validation'}_step, found {found}. Return one, or pass "
            "`extract=lambda module, outputs, batch: {...}`."
        )


def _resolve_function(extract: Any) -> Callable[..., Any]:
    try:
        function = pkgutil.resolve_name(extract) if isinstance(extract, str) else extract
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"`extract` is {extract!r}, which cannot be imported: {error}.") from error
    if not callable(function):
        raise ValueError(f"`extract` must be a function or its dotted name, found {extract!r}.")
    return function

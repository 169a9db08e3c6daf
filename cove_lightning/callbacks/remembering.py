"""Whom a run has trained and validated on. Labels stay in memory, and only their salted hashes are saved."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cove_lightning.core import processes
from cove_lightning.core.labels import as_labels
from cove_lightning.core.seen import TRAINED, VALIDATED, Overlap, SeenIdentities
from cove_lightning.core.warning_classes import GuaranteeWarning
from cove_lightning.metrics.scoring import Outcome
from cove_lightning.report.overlap import with_warning

# Reading a tensor waits for its device, so so many are collected first.
TENSORS_HELD = 256


class Memory:
    """What a callback remembers of a run.

    Attributes:
        seen: All that has been settled, which includes what a checkpoint or an encoder brought along.
    """

    def __init__(self) -> None:
        self.seen = SeenIdentities()
        self._tensors: list[Tensor] = []
        self._labels: dict[str, set[Any]] = {TRAINED: set(), VALIDATED: set()}

    def note_training(self, batch: Any) -> None:
        """Take the labels of a training batch or of a step's output, if it shows any."""
        for labels in _labels_in(batch):
            if isinstance(labels, Tensor):
                self._tensors.append(labels.detach())
            else:
                with suppress(TypeError):
                    self._labels[TRAINED].update(labels)
        if len(self._tensors) >= TENSORS_HELD:
            self._read_tensors()

    def note(self, role: str, labels: Iterable[str]) -> None:
        """Take some labels that were `TRAINED` or `VALIDATED` on."""
        self._labels[role].update(labels)

    def settle(self, *, together: bool = True) -> SeenIdentities:
        """Hash the new labels, and return all that is remembered. If `together`, every process must call this."""
        self._read_tensors()
        own = {role: _as_text(labels) for role, labels in self._labels.items()}
        self._labels = {role: set() for role in own}
        parts = processes.gather(own) if together else [own]
        for role in own:
            self.seen = self.seen.with_labels(role, set().union(*(part[role] for part in parts)))
        return self.seen

    def share_with(self, module: Any) -> None:
        """Settle, and hand all that is remembered to a module's encoders. Every process must call this."""
        remembered = self.settle()
        for encoder in encoders_in(module):
            encoder.backbone.seen = encoder.backbone.seen.joined(remembered)

    def _read_tensors(self) -> None:
        tensors, self._tensors = self._tensors, []
        if tensors:
            device = tensors[0].device
            self._labels[TRAINED].update(torch.cat([each.flatten().to(device) for each in tensors]).tolist())


def with_overlap(outcome: Outcome, overlap: Overlap | None, *, fitting: bool) -> Outcome:
    """The outcome, saying whether its identities picked the checkpoint, and with a warning if some were trained on."""
    if outcome.report is None:
        return outcome
    picked = fitting or (None if overlap is None else overlap.picked_checkpoint)
    report = replace(outcome.report, picked_checkpoint=picked)
    if overlap is None or not overlap.trained or (fitting and overlap.numbered):
        return replace(outcome, report=report)
    trained = replace(overlap, validated=None)
    warnings = [*outcome.warnings, GuaranteeWarning(str(trained))]
    return replace(outcome, report=with_warning(report, trained), warnings=warnings)


def encoders_in(module: Any) -> list[Any]:
    """The `Encoder`s that a module is or holds."""
    return [each for each in module.modules() if hasattr(type(each), "preprocessor") and hasattr(each, "backbone")]


def _labels_in(batch: Any) -> Iterator[Any]:
    """What stands under the key `identities` or `identity`, in one batch or in those of several loaders."""
    if isinstance(batch, Mapping):
        yield from (batch[key] for key in ("identities", "identity") if batch.get(key) is not None)
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    for part in parts:
        if isinstance(part, Mapping):
            yield from _labels_in(part)


def _as_text(labels: set[Any]) -> list[str]:
    """Labels as everything else spells them. Training must not fail over those that cannot be, such as floats."""
    with suppress(ValueError):
        return as_labels(list(labels), "identities", allow_missing=True)
    return []

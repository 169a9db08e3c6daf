"""Records the identities that a `fit` trains and validates on. Labels stay in memory, and only hashes are saved."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor

from cove_lightning.core import batches, processes
from cove_lightning.core.rows import label_columns_in
from cove_lightning.overlap import hash_keys, weights
from cove_lightning.overlap.record import TRAINED, VALIDATED, Gap, TrainingRecord

# Reading a tensor waits for its device, so this many batches are collected first.
BATCHES_HELD = 256


class Recorder:
    """Collects the identities of one `fit`, and ties them to the module's weights. Every process makes one.

    Args:
        identities: The callback's option of that name.
        label_sources: A set that the callback keeps up. It has True once a validation step's identities were its
            batch's labels, and False once they were others. Then a training batch's labels may be others too.
    """

    def __init__(self, trainer: Any, module: Any, identities: batches.Key | None, label_sources: set[bool]) -> None:
        self._identities = identities
        self._label_sources = label_sources
        self._has_taken_labels = False
        self._has_bare_labels = False
        # A resumed run keeps its key, so that an identity which comes again adds no hash.
        earlier = weights.record_of(module).key_ids
        key = processes.run_on_first(
            lambda: next(filter(None, map(hash_keys.find, earlier)), None) or hash_keys.new_key()
        )
        self._key_id = hash_keys.keep(key)
        self._key_ids = [*earlier, self._key_id]
        saves = trainer.is_global_zero and not trainer.fast_dev_run
        self._folders = {each.dirpath for each in trainer.checkpoint_callbacks if saves and getattr(each, "dirpath", 0)}
        self._names: dict[int, Mapping[str, str] | None] = {}
        self._unread: list[tuple[Any, Mapping[str, str] | None]] = []
        self._labels: dict[str, set[str]] = {TRAINED: set(), VALIDATED: set()}
        self._roles_with_names: set[str] = set()
        self._gaps: set[str] = set()
        self._unshared: set[str] = set()
        self._record: TrainingRecord | None = None
        # Lightning calls no callback for a checkpoint of weights only, but it does take the module's state_dict.
        self._hook = module.register_state_dict_post_hook(weights.write_to_state_dict)
        self.add_labels(TRAINED, getattr(trainer.datamodule, "training_identities", ()))
        self.start_epoch(module)

    def start_epoch(self, module: Any) -> None:
        """Notice layers that were unfrozen, and loaders that were reloaded, since the last epoch."""
        self._names.clear()
        weights.start_training(module, self.record)

    def add_step(self, loaders: Any, batch: Any, outputs: Any) -> None:
        """Add the identities of a training step, from each loader's batch or else from the step's output."""
        parts = list(_by_loader(loaders, batch))
        returned = label_columns_in(outputs)["identities"] if isinstance(outputs, Mapping) else None
        for loader, part in parts:
            key = batches.identity_key(part, self._identities)
            if id(loader) not in self._names:
                self._names[id(loader)] = batches.class_names(getattr(loader, "dataset", None), key)
            labels, names = batches.value_at(part, key), self._names[id(loader)]
            is_likely = self._label_sources == {True} and returned is None and _could_be_labels(labels, part)
            if (
                labels is not None
                and key not in batches.IDENTITY_KEYS
                and (names or is_likely or key == self._identities)
            ):
                self._has_taken_labels = True
                self._has_bare_labels |= not names
            elif labels is None or key not in batches.IDENTITY_KEYS:
                labels, names = returned, None
                if parts[1:]:  # the output may not cover this loader
                    self._unread.append((None, None))
            self._unread.append((labels.detach() if isinstance(labels, Tensor) else labels, names))
        if processes.process_count() > 1:
            self._gaps.add(Gap.OTHER_PROCESSES)
        if len(self._unread) >= BATCHES_HELD:
            self._read_batches()

    def add_labels(self, role: str, labels: Iterable[str], names: Mapping[str, str] | None = None) -> None:
        """Add labels that were `TRAINED` or `VALIDATED` on. `names` are the class names of their data set, if any."""
        new = batches.to_class_names(set(labels), names) - self._labels[role] - {""}
        if names is not None:
            self._roles_with_names.add(role)
        if new:
            self._labels[role] |= new
            self._unshared |= new if role == TRAINED else set()
            self._record = None

    def gather(self) -> None:
        """Add the training identities of the other processes. Every process must call this."""
        self._read_batches()
        for labels, gaps in processes.gather((self._unshared, self._gaps)):
            self.add_labels(TRAINED, labels)
            self._gaps |= gaps
        self._unshared = set()
        self._gaps.discard(Gap.OTHER_PROCESSES)

    def record(self) -> TrainingRecord:
        """Return the record of this run so far, as this process knows it."""
        self._read_batches()
        if self._record is None:
            self._record = TrainingRecord.union(
                TrainingRecord.of_labels(self._key_id, role, labels, has_indices=role in self._roles_with_names)
                for role, labels in self._labels.items()
            )
        while self._record and self._folders:
            with suppress(OSError):  # the key is in the cache too, and saving the checkpoint will report the cause
                hash_keys.write_into(str(self._folders.pop()), self._key_ids)
        gaps = set(self._gaps)
        if self._has_taken_labels and False in self._label_sources:
            gaps.add(Gap.UNLABELLED)
        counts = (part.counting for part in self._record.parts if part.role == TRAINED)
        if self._has_bare_labels and any(counts):
            gaps.add(Gap.RENUMBERED)
        return TrainingRecord(self._record.parts, tuple(sorted(gaps)))

    def end(self, module: Any) -> None:
        """Stop recording, and tie the record to the weights as they are now."""
        self._hook.remove()
        weights.end_training(module)

    def _read_batches(self) -> None:
        unread, self._unread = self._unread, []
        for labels, names in unread:
            if isinstance(labels, Tensor):
                labels = labels.flatten()
            if (text := batches.as_text(labels)) is None:
                self._gaps.add(Gap.UNLABELLED)
            else:
                self.add_labels(TRAINED, text, names)


def _by_loader(loaders: Any, batch: Any) -> Iterator[tuple[Any, Any]]:
    """Pair each training loader with its part of a batch. Lightning nests the parts as the loaders are nested."""
    if isinstance(loaders, Mapping) and isinstance(batch, Mapping) and loaders.keys() == batch.keys():
        for key in loaders:
            yield from _by_loader(loaders[key], batch[key])
    elif isinstance(loaders, list | tuple) and isinstance(batch, list | tuple) and len(loaders) == len(batch):
        for loader, part in zip(loaders, batch, strict=True):
            yield from _by_loader(loader, part)
    elif batch is not None:  # a loader that has run out gives None
        yield loaders, batch


def _could_be_labels(values: Any, batch: Any) -> bool:
    """Whether what stands in the place of labels cannot be the second half of a batch of pairs: tokens, or texts."""
    if isinstance(values, Tensor):
        return values.numel() == len(values) if values.ndim else True
    return not isinstance(batch, list | tuple) or type(values) is not type(batch[0])

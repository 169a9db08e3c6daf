"""Filling the cache through a Trainer, on as many devices as are asked for."""

import logging
import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from torch.utils.data import DataLoader, Dataset

from cove_lightning.core import feedback, processes
from cove_lightning.core.feedback import counted
from cove_lightning.core.launch import is_first_rank
from cove_lightning.encoders.cache import EmbeddingCache
from cove_lightning.encoders.encoder import Encoder
from cove_lightning.encoders.machine import Machine
from cove_lightning.encoders.modes import evaluating, new_tensors_on, without_autocast
from cove_lightning.encoders.preprocessor import Collator

PART_SAMPLES = 512
MOST_WORKERS = 8


@dataclass
class _Batches(Dataset):
    """Whole batches as items, so that a sample has the same batch, and the same bits, on any number of devices."""

    samples: Any
    known: Sequence[tuple[str, str | None]]
    collate: Collator
    batches: list[list[int]]

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> dict[str, Any]:
        rows, modality = self.batches[index], self.collate.modality
        samples = []
        for item, row in zip(self.samples[rows][modality], rows, strict=True):
            name, digest = self.known[row]
            # A file may have been edited since it was hashed.
            source = item if modality == "text" else item | {"sha256": digest}
            # The cache knows a sample by its content, so that is the only identity that it needs.
            samples.append({modality: source, "sample_id": name, "identity": digest})
        return self.collate(samples)


class _Missing(LightningDataModule):
    def __init__(self, batches: _Batches, workers: int | None) -> None:
        super().__init__()
        self._batches, self._workers = batches, workers

    def val_dataloader(self) -> DataLoader:
        assert self.trainer is not None
        # Other nodes may not see the first one's cache.
        self._batches.batches = self.trainer.strategy.broadcast(self._batches.batches)
        device = self.trainer.strategy.root_device
        return DataLoader(
            self._batches,
            batch_size=None,
            collate_fn=_as_it_is,
            num_workers=_default_workers(device, self.trainer.num_devices) if self._workers is None else self._workers,
            pin_memory=device.type == "cuda",
        )


def _default_workers(device: torch.device, num_devices: int) -> int:
    """The spare cores, where workers are forked. A spawned one runs the user's script again, and takes no lambda."""
    if (multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]) != "fork":
        return 0
    spare = (os.cpu_count() or 1) // num_devices - (torch.get_num_threads() if device.type == "cpu" else 1)
    return min(max(spare, 0), MOST_WORKERS)


def _as_it_is(batch: Any) -> Any:
    return batch


class _Writer(Callback):
    """Sends each rank's embeddings to the first, which writes them in parts, unless they are to stay in memory."""

    def __init__(self, cache: EmbeddingCache, batch_size: int, advance: Callable[[int], None], to_disk: bool) -> None:
        self._cache, self._batch_size = cache, batch_size
        self._to_disk = to_disk
        self._pending: list[Mapping[str, Any]] = []
        self._advance = advance
        self.unreadable: dict[str, str] = {}

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._pending.append(outputs)
        self._advance(self._batch_size * trainer.world_size)
        # The sampler pads every rank to the same number of batches, so all of them flush together.
        if len(self._pending) * self._batch_size * trainer.world_size >= PART_SAMPLES:
            self._flush(trainer)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._flush(trainer)
        trainer.strategy.barrier()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        # The other ranks may be gone, so nothing is gathered. A failure here must not hide the first one.
        with suppress(Exception):
            self._write(self._own(), trainer)

    def _own(self) -> list[dict[str, Any]]:
        return [{**step, "embeddings": step["embeddings"].float().cpu()} for step in self._pending]

    def _flush(self, trainer: Any) -> None:
        self._write([step for part in processes.gather(self._own()) for step in part], trainer)
        self._pending = []

    def _write(self, steps: list[dict[str, Any]], trainer: Any) -> None:
        self.unreadable |= {digest: reason for step in steps for digest, reason in step["unreadable"]}
        steps = [step for step in steps if step["identities"]]
        if not steps:
            return
        hashes = [digest for step in steps for digest in step["identities"]]
        doubts = [own for step in steps for own in step["doubts"]]
        embeddings = torch.cat([step["embeddings"] for step in steps])
        if not self._to_disk:
            # Every rank must know what is done, or they would disagree on whether to meet for another pass.
            self._cache.hold(hashes, embeddings if trainer.is_global_zero else embeddings[:, :0].clone(), doubts)
        elif trainer.is_global_zero:
            self._cache.add_doubts(hashes, doubts)
            self._cache.add(hashes, embeddings)


class _Stopping(Callback):
    """Leaves it to the caller how a stopped run ends."""

    def __init__(self) -> None:
        self._handler = signal.getsignal(signal.SIGTERM)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        # Lightning's handler exits with 0, after waiting for ranks that may never answer.
        if self._handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._handler)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        # Lightning watches this list, and would kill this process too on seeing that one of the others has ended.
        ranks = getattr(trainer.strategy.launcher, "procs", [])
        while ranks and isinstance(exception, KeyboardInterrupt):
            ranks.pop().kill()


def fill_cache(
    cache: EmbeddingCache, encoder: Encoder, samples: Any, known: Sequence[tuple[str, str | None]], machine: Machine
) -> dict[str, str]:
    """Embed the samples that have a hash and are not cached. Return why each unreadable one failed, by hash.

    Args:
        samples: A data set of undecoded inputs.
        known: Each one's name and hash.
    """
    # On a CPU, the activations of a larger batch are mapped afresh at every step, which is slower.
    size = machine.batch_size or (32 if machine.uses_cuda else 16)
    modality, hashes = encoder.modality, [digest for _, digest in known]
    rows = list({digest: row for row, digest in enumerate(hashes) if digest}.values())
    if modality == "text":  # texts of like length need less padding
        lengths = [len(text or "") for text in samples[:]["text"]]
        rows.sort(key=lambda row: (-lengths[row], hashes[row] or ""))
    cached = cache.hashes()
    # Batches are cut before the finished rows are dropped, so that a resumed run has the batches of an unbroken one.
    batches = [
        [row for row in rows[start : start + size] if hashes[row] not in cached] for start in range(0, len(rows), size)
    ]
    batches = [batch for batch in batches if batch]
    missing = sum(map(len, batches))
    feedback.say(f"Embedding {counted(missing, 'distinct sample')}; {len(rows) - missing:,} in the cache already.")
    if not rows or (not batches and machine.num_nodes == 1):
        return {}
    if machine.add_to_cache and is_first_rank():
        cache.make_folder()  # a place that cannot be written is refused before the work

    # Several nodes meet even with nothing to do, and a loader cannot be empty.
    work = _Batches(samples, known, Collator(encoder.preprocessor, modality, skip=True), batches or [rows[:1]])
    with _quiet_lightning(), feedback.progress("Embedding", missing) as advance:
        writer = _Writer(cache, size, advance, machine.add_to_cache)
        trainer = Trainer(
            accelerator=machine.accelerator,
            devices=machine.devices,
            num_nodes=machine.num_nodes,
            strategy=machine.strategy,
            callbacks=[_Stopping(), writer],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        device = next(encoder.parameters(), torch.empty(0, device="cpu")).device
        target = trainer.strategy.root_device
        try:
            with evaluating(encoder), without_autocast(target), new_tensors_on(target):
                trainer.validate(encoder, _Missing(work, machine.num_workers), verbose=False)
        except SystemExit:  # Lightning's answer to an interrupt
            raise KeyboardInterrupt from None
        encoder.to(device)  # a Trainer leaves its module on the CPU
    return writer.unreadable


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """This Trainer is not the user's, so its notices and advice would only confuse."""
    with ExitStack() as restoring, warnings.catch_warnings():
        for logger in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric")):
            restoring.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", module=r"lightning\.")
        yield

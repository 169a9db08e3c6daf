"""Small Lightning parts that the tests and their subprocesses share."""

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from support import NOISY, noisy
from torch.utils.data import DataLoader, IterableDataset

from cove_lightning import evaluate


def loader(embeddings, identities, *, ids=False, batch_size=16, labels=None, **options):
    columns = {"embeddings": embeddings, "identities": identities, **(labels or {})}
    columns |= {"sample_ids": range(len(embeddings))} if ids else {}
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return DataLoader(rows, batch_size=batch_size, **options)


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def stream(*data):
    return DataLoader(Stream(loader(*data).dataset), batch_size=16)


def by_position(embeddings, identities, **options):
    """The report that the callback must give for a loader of these rows."""
    return evaluate(embeddings, identities, **{"sample_ids": range(len(embeddings))} | NOISY | options)


def trainer(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    return Trainer(callbacks=list(callbacks), **quiet | options)


class Passthrough(LightningModule):
    """Returns its batches. In epoch e it keeps only the first `widths[e]` coordinates, which sets how good it is."""

    def __init__(self, widths: tuple[int, ...] = ()):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.widths = widths

    def training_step(self, batch, batch_idx):
        return self.weight.sum()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return batch | {
            "embeddings": batch["embeddings"][:, : self.widths[self.current_epoch] if self.widths else None]
        }

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class NoisyData(LightningDataModule):
    def train_dataloader(self):
        return loader(*noisy(4))

    def val_dataloader(self):
        return loader(*noisy())

    test_dataloader = val_dataloader

"""Small Lightning parts that the tests and their subprocesses share."""

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from support import noisy
from torch.utils.data import DataLoader


def loader(embeddings, identities, *, ids=False, batch_size=16):
    rows = [
        {"embeddings": vector, "identities": identity} for vector, identity in zip(embeddings, identities, strict=True)
    ]
    return DataLoader(
        [row | {"sample_ids": index} for index, row in enumerate(rows)] if ids else rows, batch_size=batch_size
    )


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

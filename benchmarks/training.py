"""What the metric and the callback cost a training loop: python benchmarks/training.py"""

import statistics
from functools import partial

import datasets
import torch
from lightning.pytorch import LightningModule, Trainer
from measuring import announce, table, timed
from torch.utils.data import DataLoader

from cove_lightning import COVEFAR, COVECallback, IdentityDataModule, load_data, load_encoder

IMAGES = 8000
QUIET = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)


class Passthrough(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def training_step(self, batch):
        return self.weight.sum()

    def validation_step(self, batch):
        return {"embeddings": batch[0], "identities": batch[1]}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class TimedTraining(COVECallback):
    seconds = 0.0

    def on_train_batch_end(self, *arguments):
        self.seconds += timed(partial(super().on_train_batch_end, *arguments))


class TimedCallback(COVECallback):
    """Two whole epochs differ by more noise than the callback costs, so its hooks are timed within one."""

    seconds = 0.0

    def on_validation_batch_end(self, *arguments):
        self.seconds += timed(partial(super().on_validation_batch_end, *arguments))

    def on_validation_epoch_end(self, *arguments):
        self.seconds += timed(partial(super().on_validation_epoch_end, *arguments))


def update_costs():
    metric, embeddings, identities = COVEFAR(), torch.randn(32, 512), torch.arange(32)
    seconds = [timed(partial(metric.update, embeddings, identities)) for _ in range(10_000)]
    for name, part in (("first 100", seconds[:100]), ("last 100 of 10,000", seconds[-100:])):
        yield name, f"{1e6 * statistics.median(part):.0f}"


def remembering_costs():
    """The mean counts the steps at which the held tensors are read."""
    numbers = torch.randint(100_000, (10_000, 256))
    for name, batches in (
        ("a tensor", list(numbers)),
        ("strings", [list(map(str, each)) for each in numbers.tolist()]),
    ):
        callback, loader = TimedTraining(), DataLoader([{"identities": each} for each in batches], None)
        Trainer(callbacks=[callback], max_epochs=1, limit_val_batches=0, **QUIET).fit(Passthrough(), loader)
        yield name, f"{1e6 * callback.seconds / len(batches):.0f}"


if __name__ == "__main__":
    announce()
    table(["update, batches of 32 x 512", "microseconds"], update_costs())
    table(["remembering a training batch of 256 identities", "microseconds"], remembering_costs())
    glyphs = load_data("glyphs")
    # The glyphs are too few, so some come again, mirrored and as other identities.
    mirrored = glyphs.select(range(IMAGES - len(glyphs))).map(
        lambda row: {"image": row["image"].transpose(0), "identity": f"mirrored {row['identity']}"}
    )
    data, callback = IdentityDataModule(datasets.concatenate_datasets([glyphs, mirrored])), TimedCallback()
    encoder, trainer = (
        load_encoder("timm/resnet18.a1_in1k"),
        Trainer(callbacks=[callback], logger=False, devices=1, enable_progress_bar=False),
    )
    epoch = timed(partial(trainer.validate, encoder, data, verbose=False))
    share = callback.seconds / (epoch - callback.seconds)
    table(
        ["ResNet-18, 224 px", "epoch seconds", "in the callback", "added"],
        [[f"{IMAGES:,} images", f"{epoch:.1f}", f"{callback.seconds:.2f}", f"{share:.1%}"]],
    )

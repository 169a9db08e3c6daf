"""Pick the best model of a transformers.Trainer by its guaranteed TAR: python metrics/transformers_trainer.py"""

import torch
from torch import nn
from torch.nn import functional
from transformers import Trainer, TrainingArguments, set_seed

from cove_lightning import evaluate


class Embedder(nn.Module):
    """Draws each embedding towards a learnt vector for its identity. The Trainer gathers every output but the loss."""

    def __init__(self, classes):
        super().__init__()
        self.net = nn.Linear(32, 16)
        self.proxies = nn.Parameter(0.01 * torch.randn(classes, 16))

    def forward(self, inputs, labels):
        embeddings = self.net(inputs)
        cosines = functional.normalize(embeddings) @ functional.normalize(self.proxies).T
        # Validation's identities have no proxy.
        loss = functional.cross_entropy(16 * cosines, labels) if self.training else cosines.new_zeros(())
        return {"loss": loss, "embeddings": embeddings}


def samples(identities):
    """Four samples of each identity, in which half of the values are only noise."""
    labels = torch.tensor(identities).repeat(4)
    centres = torch.randn(max(identities) + 1, 16)
    inputs = torch.cat([centres[labels] + 0.3 * torch.randn(len(labels), 16), torch.randn(len(labels), 16)], dim=1)
    return [{"inputs": each, "labels": label} for each, label in zip(inputs, labels, strict=True)]


def compute_metrics(predicted):
    # With the same sample ids, every evaluation makes the same draws.
    ids = range(len(predicted.label_ids))
    return evaluate(predicted.predictions, predicted.label_ids, sample_ids=ids, far=1e-2).scalars()


if __name__ == "__main__":
    set_seed(0)
    arguments = TrainingArguments(
        output_dir="cove-output/checkpoints",
        num_train_epochs=4,
        per_device_train_batch_size=32,
        learning_rate=3e-2,
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
        metric_for_best_model="tar_far_1e_2",
        dataloader_pin_memory=False,
        report_to="none",
    )
    trainer = Trainer(
        Embedder(200),
        arguments,
        train_dataset=samples(range(200)),
        eval_dataset=samples(range(200, 300)),
        compute_metrics=compute_metrics,
    )
    before = trainer.evaluate()["eval_tar_far_1e_2"]
    trainer.train()
    print(f"TAR at a guaranteed FAR of 0.01: {before:.4f} before, {trainer.evaluate()['eval_tar_far_1e_2']:.4f} after")

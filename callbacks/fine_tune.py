"""Fine-tune an encoder, and keep the checkpoint with the best guaranteed TAR: python callbacks/fine_tune.py"""

import argparse

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn import functional

from cove_lightning import COVECallback, IdentityDataModule, load_data, load_encoder, split_by_identity

KEY = "val_tar_far_1e_2"
BASE, SIZE = "timm/resnet18.a1_in1k", 64


class ProxyLearner(LightningModule):
    """Draws each embedding towards a learnt vector for its identity."""

    def __init__(self, identities: list[str]):
        super().__init__()
        self.encoder = load_encoder(BASE, image_size=SIZE).train()
        self.classes = {identity: index for index, identity in enumerate(sorted(set(identities)))}
        self.proxies = torch.nn.Parameter(0.01 * torch.randn(len(self.classes), 512))

    def training_step(self, batch, batch_idx):
        cosines = functional.normalize(self.encoder(batch["inputs"])) @ functional.normalize(self.proxies).T
        targets = torch.tensor([self.classes[identity] for identity in batch["identities"]], device=self.device)
        return functional.cross_entropy(16 * cosines, targets)

    def validation_step(self, batch, batch_idx):
        return {
            "embeddings": self.encoder(batch["inputs"]),
            "identities": batch["identities"],
            "sample_ids": batch["sample_ids"],
        }

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.AdamW([{"params": self.encoder.parameters()}, {"params": self.proxies, "lr": 1e-2}], lr=1e-3)


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", default="glyphs", help="images that load_data can read")
    parser.add_argument("--identity-depth", type=int, default=1, help="2 for Omniglot's alphabet/character")
    parser.add_argument("--identities", type=int, default=800)
    parser.add_argument("--epochs", type=int, default=4)
    return parser


def samples(options):
    limits = {"max_identities": options.identities, "max_per_identity": 8}
    return load_data(options.data, identity_depth=options.identity_depth, **limits)


if __name__ == "__main__":
    options = arguments(__doc__).parse_args()
    seed_everything(0)
    parts = split_by_identity(samples(options), {"train": 0.7, "validation": 0.3})
    model, data = (
        ProxyLearner(parts["train"]["identity"]),
        IdentityDataModule(parts["validation"], train=parts["train"]),
    )
    best = ModelCheckpoint(monitor=KEY, mode="max")
    trainer = Trainer(max_epochs=options.epochs, log_every_n_steps=10, callbacks=[COVECallback(far=1e-2), best])
    before = trainer.validate(model, data, verbose=False)[0][KEY]
    trainer.fit(model, data)
    print(
        f"TAR at a guaranteed FAR of 0.01: {before:.3f} before, {best.best_model_score:.3f} in {best.best_model_path}"
    )

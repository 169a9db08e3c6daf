"""Log COVEFAR from a LightningModule: python metrics/in_a_module.py"""

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader, TensorDataset

from cove_lightning import COVEFAR, hub_model


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.network = torch.nn.Linear(64, 32)
        self.tar = COVEFAR(far=1e-3)

    def validation_step(self, batch, batch_idx):
        inputs, identities, sample_ids = batch
        # Under DDP the ids are how a sampler's padding is counted once.
        self.tar.update(self.network(inputs), identities, sample_ids=sample_ids)
        self.log("val_tar", self.tar)


if __name__ == "__main__":
    inputs, identities = map(torch.from_numpy, hub_model(num_identities=500))
    loader = DataLoader(TensorDataset(inputs, identities, torch.arange(len(inputs))), batch_size=256)
    Trainer(logger=False).validate(Model(), loader)

"""The metric in a loop of your own, on two processes: python metrics/fabric_loop.py"""

import torch
from lightning.fabric import Fabric
from torch.utils.data import DataLoader, TensorDataset

from cove_lightning import COVEFAR, evaluate, hub_model

if __name__ == "__main__":
    fabric = Fabric(accelerator="cpu", devices=2)
    fabric.launch()
    # An odd number of samples, so that the sampler repeats one. Its id makes it count once.
    embeddings, identities = (torch.as_tensor(each[:-1]) for each in hub_model(num_identities=200))
    embeddings = embeddings[:, :16]
    dataset = TensorDataset(embeddings, identities, torch.arange(len(identities)))

    metric = COVEFAR(far=1e-2).to(fabric.device)
    for batch, labels, positions in fabric.setup_dataloaders(DataLoader(dataset, batch_size=64)):
        metric.update(batch, labels, sample_ids=positions)  # with a model, give model(batch)
    tar = metric.compute()

    alone = evaluate(embeddings, identities, sample_ids=range(len(identities)), far=1e-2).scalars()["tar_far_1e_2"]
    fabric.print(f"TAR at a guaranteed FAR of 0.01: {tar:.6f} on {fabric.world_size} processes, {alone:.6f} on one")

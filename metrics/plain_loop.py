"""Track several FARs over epochs, without Lightning: python metrics/plain_loop.py"""

import torch
from torchmetrics import MetricCollection
from torchmetrics.wrappers import MetricTracker

from cove_lightning import COVEFAR, hub_model

if __name__ == "__main__":
    embeddings, identities = map(torch.from_numpy, hub_model(num_identities=500))
    tracker = MetricTracker(MetricCollection({"loose": COVEFAR(far=1e-2), "strict": COVEFAR(far=1e-4)}))
    for noise in (0.2, 0.05, 0.1):  # stands for a model that improves, then overfits
        tracker.increment()
        for rows in torch.arange(len(embeddings)).split(256):
            tracker.update(embeddings[rows] + noise * torch.randn(len(rows), 64), identities[rows])
    tars, epochs = tracker.best_metric(return_step=True)
    print(f"Best epoch: {epochs['strict']}, with TAR {tars['strict']:.3f} at FAR 1e-4")

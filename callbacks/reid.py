"""Add COVE to a project that was not written for it: python callbacks/reid.py FOLDER

FOLDER has train/, val/ and fresh/, each with a folder of images for every identity, and no identity in two of them.
"""

import argparse
from pathlib import Path

from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from reid_model import Net, ReID, transform
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from cove_lightning import COVECallback, Verifier, load_embeddings, load_encoder

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=4)
    options = parser.parse_args()
    seed_everything(0)
    train, val, fresh = (ImageFolder(options.folder / split, transform) for split in ("train", "val", "fresh"))

    cove = COVECallback(far=1e-2, embeddings="net.neck")
    best = ModelCheckpoint(monitor="val_tar_far_1e_2", mode="max")
    trainer = Trainer(max_epochs=options.epochs, log_every_n_steps=10, callbacks=[cove, best])
    trainer.fit(ReID(len(train.classes)), DataLoader(train, 32, shuffle=True, drop_last=True), DataLoader(val, 64))
    print(f"Best TAR at a guaranteed FAR of 0.01: {best.best_model_score:.4f} in {best.best_model_path}")

    encoder = load_encoder(Net(), transform=transform, checkpoint=best.best_model_path, prefix="net.")
    try:
        Verifier.from_samples(load_embeddings(train, encoder=encoder), far=1e-2)
    except ValueError as refusal:
        print(f"The training folder cannot calibrate. {refusal}")
    verifier = Verifier.from_samples(load_embeddings(fresh, encoder=encoder), far=1e-2)
    print(verifier.overlap)
    verifier.save_pretrained("cove-output/verifier")

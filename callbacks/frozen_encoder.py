"""Evaluate a frozen encoder with a Trainer: python callbacks/frozen_encoder.py"""

from lightning.pytorch import Trainer

from cove_lightning import COVECallback, IdentityDataModule, load_data, load_encoder

if __name__ == "__main__":
    encoder = load_encoder("timm/resnet18.a1_in1k", image_size=112)
    data = load_data("glyphs", max_identities=100)  # or a folder, a table, a benchmark or a Hub data set
    callback = COVECallback(far=(1e-2, 1e-3))
    Trainer(callbacks=[callback], logger=False).validate(encoder, IdentityDataModule(data))
    print(callback.report)

"""Fit, test, save, push, calibrate and verify, each on identities of its own: python callbacks/whole_journey.py"""

import torch
from fine_tune import KEY, ProxyLearner, arguments
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint

from cove_lightning import COVECallback, IdentityDataModule, Verifier, load_data, load_encoder, split_by_identity

SHARES = {"train": 0.45, "validation": 0.15, "test": 0.15, "calibration": 0.15, "deployment": 0.1}

if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--repository", help="owner/name on the Hub; without it nothing is pushed")
    options = parser.parse_args()
    seed_everything(0)
    parts = split_by_identity(load_data(options.data, max_identities=options.identities), SHARES)

    model, callback = ProxyLearner(parts["train"]["identity"]), COVECallback(far=1e-2)
    data = IdentityDataModule(parts["validation"], train=parts["train"], test=parts["test"])
    trainer = Trainer(
        max_epochs=options.epochs,
        log_every_n_steps=10,
        devices=1,
        callbacks=[callback, ModelCheckpoint(monitor=KEY, mode="max")],
    )
    trainer.fit(model, data)
    trainer.test(model, data, ckpt_path="best")  # this also leaves the best weights in the model
    model.encoder.save_pretrained("cove-output/encoder")
    callback.report.save("cove-output/report")
    if options.repository:
        print(callback.report.push_to_hub(options.repository).url)

    # These identities neither trained the encoder nor chose its checkpoint, and will not be enrolled.
    encoder, pool = load_encoder("cove-output/encoder"), parts["calibration"]
    Verifier.from_samples(encoder.embed(pool["image"]), pool["identity"], encoder=encoder).save_pretrained(
        "cove-output/verifier"
    )

    verifier, new = Verifier.from_pretrained("cove-output/verifier"), parts["deployment"]
    verifier.check_encoder(encoder)
    embeddings, names = encoder.embed(new["image"]), list(new["identity"])
    pairs = torch.combinations(torch.arange(len(names)))
    genuine = torch.tensor([names[probe] == names[reference] for probe, reference in pairs.tolist()])
    accepted = verifier.verify(embeddings[pairs[:, 0]], embeddings[pairs[:, 1]], far=1e-2).float()
    print(f"On new identities: TAR {accepted[genuine].mean():.3f}, FAR {accepted[~genuine].mean():.4f}")

"""From a training run to a published model, each step on identities of its own: python callbacks/whole_journey.py"""

import os
import subprocess
import sys
from tempfile import TemporaryDirectory

from fine_tune import BASE, KEY, SIZE, ProxyLearner, arguments, samples
from huggingface_hub import get_token
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint

from cove_lightning import (
    COVECallback,
    IdentityDataModule,
    Report,
    Verifier,
    compare,
    load_embeddings,
    load_encoder,
    publish,
    split_by_identity,
)

SHARES = {"train": 0.5, "validation": 0.15, "gate": 0.2, "calibration": 0.13, "new": 0.02}
FAR = 1e-2


def verify_as_a_stranger(repository, images):
    """Decide one pair in a new process whose cache is empty, so that it has only what the repository holds."""
    with TemporaryDirectory() as folder:
        paths = [f"{folder}/{number}.png" for number in range(2)]
        for image, path in zip(images, paths, strict=True):
            image.save(path)
        empty = {"HF_HOME": folder, "HF_HUB_CACHE": f"{folder}/hub", "HF_TOKEN": get_token()}
        command = [sys.executable, "-m", "cove_lightning", "verify", "--verifier", repository, "--json", *paths]
        print(subprocess.run(command, env=os.environ | empty, stdout=subprocess.PIPE, text=True).stdout)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--owner", help="your name on the Hub; without it nothing is pushed")
    options = parser.parse_args()
    seed_everything(0)
    parts = split_by_identity(samples(options), SHARES)

    # Fine-tune, and pick the checkpoint with the best guaranteed TAR.
    best = ModelCheckpoint(monitor=KEY, mode="max")
    trainer = Trainer(
        max_epochs=options.epochs, log_every_n_steps=10, devices=1, callbacks=[COVECallback(far=FAR), best]
    )
    trainer.fit(ProxyLearner(parts["train"]["identity"]), IdentityDataModule(parts["validation"], train=parts["train"]))
    picked = Report.load(best.best_model_path)
    print(f"Picked {picked.checkpoint}, with a TAR of {picked.result(FAR).tar:.3f} on the identities that picked it.")

    # Prove that it is no worse than the model that it started from.
    encoders = {
        "base": load_encoder(BASE, image_size=SIZE),
        "tuned": load_encoder(BASE, image_size=SIZE, checkpoint=best.best_model_path, prefix="encoder."),
    }
    judges = parts["gate"]
    embeddings = {name: encoder.embed(judges["image"]) for name, encoder in encoders.items()}
    comparison = compare(embeddings, judges["identity"], encoder=encoders, far=FAR, baseline="base", max_drop=0.02)
    print(comparison)
    if not comparison.gate:
        sys.exit(1)

    # The checkpoint records who trained it, so calibrating on parts["train"] would be refused.
    tuned = encoders["tuned"]
    verifier = Verifier.from_samples(load_embeddings(parts["calibration"], encoder=tuned), far=FAR)
    print(verifier.overlap)
    verifier.save_pretrained("cove-output/verifier")
    tuned.save_pretrained("cove-output/encoder")

    # Publish all three in one commit, and verify two samples of a new identity as anyone else could.
    if options.owner:
        repository, report = f"{options.owner}/tuned", comparison.reports["tuned"]
        print(publish(repository, encoder=tuned, report=report, verifier=verifier, name="characters").url)
        verify_as_a_stranger(repository, parts["new"].sort("identity")["image"][:2])

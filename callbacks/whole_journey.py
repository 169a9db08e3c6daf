"""From a training run to a published model, each step on identities of its own: python callbacks/whole_journey.py"""

import sys

from fine_tune import BASE, KEY, SIZE, ProxyLearner, arguments, samples
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint

from cove_lightning import (
    Comparison,
    COVECallback,
    IdentityDataModule,
    Report,
    Verifier,
    compare,
    load_encoder,
    split_by_identity,
)

SHARES = {"train": 0.5, "validation": 0.15, "gate": 0.2, "calibration": 0.15}
FAR = 1e-2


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
    tuned, fresh = encoders["tuned"], parts["calibration"]
    verifier = Verifier.from_samples(tuned.embed(fresh["image"]), fresh["identity"], far=FAR, encoder=tuned)
    print(verifier.overlap)
    verifier.save_pretrained("cove-output/verifier")
    tuned.save_pretrained("cove-output/encoder")

    # Publish both reports, and rank the two models from their repositories, as anyone else could.
    if options.owner:
        repositories = {name: f"{options.owner}/{name}" for name in encoders}
        for name, report in comparison.reports.items():
            print(report.push_to_hub(repositories[name], name="characters").url)
        ranking = Comparison.of_reports(list(repositories.values()), name="characters")
        print("From the Hub:", ", then ".join(ranking.ranking(FAR)))
        ranking.push_to_hub(f"{options.owner}/leaderboard", name="characters")

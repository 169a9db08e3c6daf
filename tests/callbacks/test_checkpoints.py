"""What a checkpoint remembers: who trained and chose the encoder, and the report that picked it."""

import copy
import pickle
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from modules import Passthrough, loader, trainer
from support import NOISY, noisy

from cove_lightning import (
    Comparison,
    COVECallback,
    Gallery,
    GuaranteeWarning,
    IdentityDataModule,
    Report,
    Verifier,
    compare,
    evaluate,
    load_data,
    load_embeddings,
    load_encoder,
)
from cove_lightning.overlap.record import ENTRY, TrainingRecord

MODELS = """
import torch
from lightning.pytorch import LightningModule
from cove_lightning import Encoder

def letters(text):
    return torch.bincount(torch.tensor([ord(letter) % 16 for letter in text]), minlength=16).float()

def base():
    layer = torch.nn.Linear(16, 16, bias=False)
    torch.nn.init.eye_(layer.weight)
    return Encoder(layer, transform=letters, modality="text", name="letters")

class Learner(LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = base().train()

    def training_step(self, batch, batch_idx):
        return self.encoder(batch["inputs"]).mean()

    def validation_step(self, batch, batch_idx):
        return self.encoder.validation_step(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)
"""
TUNED = "--encoder", "learners:Learner@best.ckpt", "--cache-dir", "cache", "--num-workers", 0


def write_part(name, *parts):
    random = np.random.default_rng(list(name.encode()))
    words = {
        f"secret-{part}-{number}": "".join(random.choice(list("abcdefghijklmnop"), 9))
        for part in parts
        for number in range(30)
    }
    Path(name).write_text(
        "text,identity\n" + "".join(f"{word}{end},{who}\n" for who, word in words.items() for end in "ab")
    )


@pytest.fixture
def trained(monkeypatch):
    """A module that was fitted, and saved as best.ckpt."""
    Path("learners.py").write_text(MODELS)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "learners", raising=False)
    from learners import Learner

    for part in ("train", "validation", "fresh"):
        write_part(f"{part}.csv", part)
    best, module = ModelCheckpoint(".", "best", monitor="val_tar_far_5e_2", mode="max"), Learner()
    data = IdentityDataModule(load_data("validation.csv"), train="train.csv")
    trainer(COVECallback(far=0.05), best, max_epochs=1, limit_train_batches=1).fit(module, data)
    return module


pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory", "ignore:Inputs of different content")


def test_a_verifier_and_a_gallery_refuse_those_that_trained_the_encoder(trained):
    write_part("mixed.csv", "train", "validation", "fresh")
    for encoder in (load_encoder("learners:Learner", checkpoint="best.ckpt"), trained.encoder):
        mixed, picking, fresh = (
            load_embeddings(f"{name}.csv", encoder=encoder, num_workers=0) for name in ("mixed", "validation", "fresh")
        )
        for build, role in (
            (Verifier.from_samples, "embeddings"),
            (Gallery, "embeddings"),
            (partial(Gallery, fresh), "calibration"),
        ):
            with pytest.raises(ValueError, match=r"Of these 90 identities, 30 trained the encoder.*check_overlap"):
                build(**{role: mixed})
        assert "none of these 30 identities" in str(Verifier.from_samples(fresh).overlap)
        assert str(Verifier.from_samples(picking).overlap).endswith("30 were used to pick its checkpoint.")
    assert Verifier.from_samples(mixed, check_overlap=False).overlap is None
    Gallery(mixed, check_overlap=False).add(mixed["embeddings"][:1], ["secret-train-0"])
    gallery = Gallery.from_pretrained(Gallery(fresh, fpir=0.2).save_pretrained("gallery"))
    with pytest.raises(ValueError, match="1 trained the encoder"):
        gallery.add(mixed["embeddings"][:1], ["secret-train-0"])
    assert (gallery.overlap.checked, gallery.overlap.trained, gallery.overlap.validated) == (30, 0, 0)


def test_the_hashes_go_wherever_the_weights_go(trained):
    write_part("mixed.csv", "train", "validation", "fresh")
    rows = load_data("mixed.csv")[:]
    warm = type(trained).load_from_checkpoint("best.ckpt")
    second = trainer(COVECallback(far=0.05), max_epochs=1, enable_checkpointing=False)
    second.fit(warm, IdentityDataModule(load_data("validation.csv"), train="fresh.csv"))
    second.save_checkpoint("light.ckpt", weights_only=True)
    loaded = type(trained).load_from_checkpoint("best.ckpt").encoder
    copies = loaded, copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))
    counts = dict.fromkeys(copies, 30) | {load_encoder("learners:Learner", checkpoint="light.ckpt"): 60}
    for encoder, count in counts.items():
        with pytest.raises(ValueError, match=f"{count} trained the encoder"):
            Verifier.from_samples(encoder.embed(rows["text"]), rows["identity"], encoder=encoder)


def test_an_audit_warns_of_those_that_trained_the_encoder(trained, hub):
    used, fresh = (
        load_embeddings(f"{part}.csv", encoder=trained.encoder, num_workers=0) for part in ("train", "fresh")
    )
    sound = Verifier.from_pretrained(Verifier.from_samples(fresh, far=0.05).save_pretrained("sound"))
    assert b"does not hold" not in sound.push_to_hub("me/other").files["README.md"]
    with pytest.warns(GuaranteeWarning, match="30 trained the encoder"):
        sound.audit(used)


def test_evaluate_and_compare_look_for_the_overlap_as_the_commands_do(trained, hub):
    encoder, quick = trained.encoder, {"far": 0.05, "draws": 3}
    used, fresh = (load_embeddings(f"{part}.csv", encoder=encoder, num_workers=0) for part in ("train", "fresh"))
    with pytest.warns(GuaranteeWarning, match="30 trained the encoder"):
        report = evaluate(**used, encoder=used.encoder, **quick)
    assert (report.warning_codes, report.encoder["name"], ENTRY in report.encoder) == (["overlap"], "letters", False)
    assert b"guaranteed FAR" not in report.push_to_hub("me/model").files["README.md"]
    assert not evaluate(**used, encoder=encoder, check_overlap=False, **quick).warnings
    report = evaluate(**fresh, encoder=encoder, **quick)
    assert (report.picked_checkpoint, report.warnings) == (False, [])
    assert b"guaranteed FAR" in report.push_to_hub("me/other").files["README.md"]

    both = {"base": used["embeddings"][:, :8], "tuned": used["embeddings"]}
    with pytest.warns(GuaranteeWarning, match="For tuned: Of these 30"):
        comparison = compare(both, used["identities"], encoder={"tuned": encoder}, **quick)
    card = comparison.push_to_hub("me/leaderboard").files["README.md"]
    assert (b"For tuned: Of these 30" in card, b"For base" in card) == (True, False)
    with pytest.raises(ValueError, match=r"The gate cannot judge tuned\. Of these 30"):
        compare(both, used["identities"], encoder={"tuned": encoder}, baseline="base", **quick)
    assert compare(
        both, used["identities"], encoder={"tuned": encoder}, baseline="base", check_overlap=False, **quick
    ).gate
    with pytest.raises(ValueError, match="as a mapping from any of base, tuned"):
        compare(both, used["identities"], encoder=encoder)
    with pytest.raises(ValueError, match="unpack it"):
        evaluate(used, used["identities"])


def test_the_callback_warns_of_scoring_those_that_it_trained_on():
    embeddings, numbers = noisy()
    named, numbered = loader(embeddings, [f"bird {each}" for each in numbers]), loader(embeddings, numbers)

    def fitted(data, **options):
        callback, module = COVECallback(**NOISY, **options), Passthrough()
        run = trainer(callback, max_epochs=1, enable_checkpointing=False)
        run.fit(module, data, data)
        return run, module, callback

    with pytest.warns(GuaranteeWarning, match="Of these 40 identities, 40 trained the encoder, so"):
        assert fitted(named)[2].report.warning_codes == ["overlap"]
    assert not fitted(named, check_overlap=False)[2].report.warnings
    run, module, callback = fitted(numbered)
    assert (callback.report.warnings, callback.report.picked_checkpoint) == ([], True)
    run.test(module, numbered, verbose=False)
    assert (callback.report.warnings, callback.report.picked_checkpoint) == ([], None)
    assert "count from 0 or 1" in callback.report.notes[-1]
    run.test(module, loader(embeddings, numbers + 100), verbose=False)
    run.save_checkpoint("tested.ckpt")
    assert [Report.load("tested.ckpt", name=name).picked_checkpoint for name in ("val", "test")] == [True, False]


def test_the_commands_say_what_they_found_and_the_hub_gets_no_hash(trained, cove, hub):
    printed = " ".join(cove("calibrate", "--data", "fresh.csv", *TUNED).out.split())
    assert "none of these 30 identities trained the encoder" in printed
    for command in ("calibrate", "enroll"):
        refused = cove(command, "--data", "train.csv", *TUNED, code=2).err
        assert "30 trained the encoder" in refused
        assert "--no-check-overlap" in refused
    cove("embed", "--data", "validation.csv", *TUNED)
    printed = " ".join(cove("enroll", "--data", "cove-embeddings.npz", "--fpir", 0.2).out.split())
    assert "30 were used to pick its checkpoint" in printed
    cove("evaluate", "--data", "cove-embeddings.npz", "--draws", 3)
    report = Report.load("cove-output")
    assert (report.picked_checkpoint, report.checkpoint, report.warning_codes) == (True, "best.ckpt", [])
    cove("embed", "--data", "train.csv", *TUNED)
    printed = cove("evaluate", "--data", "cove-embeddings.npz", "--draws", 3)
    assert (printed.out + printed.err).count("30 trained the encoder") == 1
    assert "is not promised here" in " ".join(repr(Report.load("cove-output")).split())
    cove("push", "cove-output", "me/model")
    cove("push", "cove-verifier", "me/model", "--verifier")
    cove("push", "cove-gallery", "me/model", "--gallery")
    assert not [name for name, content in hub.repositories["me/model"].files.items() if ENTRY.encode() in content]
    cove("evaluate", "--data", "cove-embeddings.npz", "--draws", 3, "--no-check-overlap")
    assert not Report.load("cove-output").warnings


def test_the_gate_takes_a_checkpoint_and_refuses_the_identities_that_trained_it(trained, cove):
    gate = (
        "compare",
        "--encoder",
        "learners:base",
        *TUNED[1:],
        "--baseline",
        "learners:base",
        "--far",
        0.05,
        "--draws",
        5,
    )
    assert "must not calibrate it" in " ".join(cove(*gate, "--data", "fresh.csv", "--max-drop", 0.1).out.split())
    assert "may be optimistic" in " ".join(cove(*gate, "--data", "validation.csv", "--max-drop", 0.1).out.split())
    assert "30 trained the encoder" in cove(*gate, "--data", "train.csv", code=2).err
    cove(*gate, "--data", "train.csv", "--max-drop", 0.1, "--no-check-overlap")
    assert "leave --checkpoint out" in cove(*gate, "--checkpoint", "best.ckpt", code=2).err
    assert "give --revision" in cove("evaluate", "--encoder", "me/model@main", code=2).err


def test_a_checkpoints_report_names_its_encoder_and_can_be_pushed(trained, cove, hub):
    report = Report.load("best.ckpt")
    assert (report.encoder["name"], report.data["name"]) == ("letters", None)
    cove("push", "best.ckpt", "me/model", "--name", "words")
    card = hub.repositories["me/model"].files["README.md"].decode()
    assert "The data is words: 60 texts of 30 identities" in card
    assert "These identities picked the checkpoint" in card


def test_the_best_checkpoint_has_the_report_of_its_own_epoch(cove, hub):
    best, callback = ModelCheckpoint(monitor="val_1_tar_far_5e_2", mode="max"), COVECallback(**NOISY)
    loaders = [loader(*noisy(seed=1)), loader(*noisy())]
    trainer(callback, best, max_epochs=3).fit(Passthrough((4, 16, 8)), loader(*noisy(4)), loaders)
    report = Report.load(best.best_model_path)
    assert report.result(0.05).tar == pytest.approx(best.best_model_score.item())
    assert report.result(0.05).tar > callback.report.result(0.05).tar
    assert (report.checkpoint, report.score_trial) == (Path(best.best_model_path).name, None)
    assert Report.load(best.best_model_path, name="val_0").results != report.results
    with pytest.raises(ValueError, match="holds the reports val_0, val_1"):
        Report.load(best.best_model_path, name="birds")
    for name, expected in (("val_0", "val_0"), ("birds", "val_1")):
        cove("push", best.best_model_path, "me/model", "--name", name)
        assert Report.load("me/model", name=name).results == Report.load(best.best_model_path, name=expected).results
    ranking = Comparison.of_reports({"mine": best.best_model_path, "pushed": "me/model"}, name="birds")
    assert ranking.reports["mine"].results == report.results
    assert "picked the checkpoint of mine" in repr(ranking)


def test_a_checkpoint_without_a_report_of_its_own_says_so():
    every_step = ModelCheckpoint("steps", "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer(COVECallback(**NOISY), every_step, max_epochs=2).fit(Passthrough(), loader(*noisy(4)), loader(*noisy()))
    with pytest.raises(ValueError, match="holds no report"):
        Report.load("steps/step=1.ckpt")
    with pytest.raises(ValueError, match="of other weights"):
        Report.load("steps/step=2.ckpt")


def test_a_report_is_refused_once_the_weights_change_without_a_step():
    module, run = Passthrough(), trainer(COVECallback(**NOISY), max_epochs=1, enable_checkpointing=False)
    run.fit(module, loader(*noisy(4)), loader(*noisy()))
    run.save_checkpoint("scored.ckpt")
    torch.nn.init.constant_(module.weight, 7)
    run.save_checkpoint("changed.ckpt")
    assert Report.load("scored.ckpt").checkpoint == "scored.ckpt"
    with pytest.raises(ValueError, match="of other weights"):
        Report.load("changed.ckpt")


def test_a_callback_that_is_used_again_keeps_no_report_of_the_earlier_model():
    callback = COVECallback(**NOISY)
    trainer(callback, max_epochs=1, enable_checkpointing=False).fit(Passthrough(), loader(*noisy(4)), loader(*noisy()))
    every_step = ModelCheckpoint("steps", "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer(callback, every_step, max_epochs=1).fit(Passthrough(), loader(*noisy(4)), loader(*noisy()))
    with pytest.raises(ValueError, match="holds no report"):
        Report.load("steps/step=1.ckpt")


def test_each_file_gives_the_report_of_the_monitor_that_picked_it():
    callbacks = COVECallback(**NOISY), COVECallback(far=0.1, score="csls"), COVECallback(**NOISY, name="birds", seed=1)
    keys = "val_birds_tar_far_5e_2", "val_birds_birds_tar_far_5e_2", "val_cars_tar_far_5e_2", "val_cars_tar_far_1e_1"
    savers = [ModelCheckpoint(f"run/{key}", "best", monitor=key, mode="max") for key in keys]
    sets = {"birds": loader(*noisy()), "cars": loader(*noisy(seed=1))}
    trainer(*callbacks, *savers, max_epochs=1).fit(Passthrough(), loader(*noisy(4)), sets)
    Path("run").rename("moved")
    for key, saver in zip(keys, savers, strict=True):
        assert Report.load(f"moved/{key}/best.ckpt").results[0].tar == pytest.approx(saver.best_model_score.item())
    renamed = Path(f"moved/{keys[-1]}/best.ckpt").rename("renamed.ckpt")
    for name in ("default", "cars"):
        with pytest.raises(ValueError, match="Give one of them as `name`, or a key"):
            Report.load(renamed, name=name)
    assert Report.load(renamed, name=keys[-1]).settings.score == "csls"


def test_a_checkpoint_names_no_identity_or_group():
    embeddings, numbers = noisy()
    names, groups = [f"secret {each}" for each in numbers], [f"secret group {each % 2}" for each in numbers]
    callback = COVECallback(**NOISY, diagnostics=True)
    best = ModelCheckpoint("run", "best")
    data = loader(embeddings, names, labels={"groups": groups})
    trainer(callback, best, max_epochs=1).fit(Passthrough(), loader(*noisy(4)), data)
    assert {row.group for row in callback.report.groups} == set(groups)
    assert b"secret" not in Path("run/best.ckpt").read_bytes()


def test_a_resume_with_other_options_and_data_remembers_both_runs():
    embeddings, identities = noisy()

    def fit(far, offset, epochs, **resume):
        run = trainer(COVECallback(far=far), max_epochs=epochs)
        run.fit(
            Passthrough(),
            loader(embeddings[:12], identities[:12] + offset),
            loader(embeddings, identities + 500),
            **resume,
        )
        run.save_checkpoint("last.ckpt")
        return TrainingRecord.within(torch.load("last.ckpt", weights_only=True))

    first = fit(0.05, 100, 1)
    with pytest.warns(UserWarning, match="callbacks used to create the checkpoint"):
        resumed = fit(0.1, 200, 2, ckpt_path="last.ckpt")
    overlap = resumed.overlap(map(str, range(100, 600)))
    assert (overlap.trained, overlap.validated) == (8, 40)
    assert first.key_ids == resumed.key_ids != fit(0.05, 100, 1).key_ids

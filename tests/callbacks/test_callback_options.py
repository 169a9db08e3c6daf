import csv
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from modules import Passthrough, by_position, loader, trainer
from support import NOISY, noisy

from cove_lightning import COVEFAR, COVECallback, Report, evaluate, load_embeddings

KEY = "val_tar_far_5e_2"
FEW = NOISY | {"draws": 5}
MORE = {"fpir": 0.2, "gallery_size": 25, "metrics": "all", "target_prior": 0.1}


def test_searches_and_the_standard_metrics_are_those_of_evaluate():
    run, metric = trainer(COVECallback(**FEW, **MORE, prog_bar=True)), COVEFAR(**FEW)
    (logged,) = run.validate(Passthrough(), loader(*noisy()), verbose=False)
    report = by_position(*noisy(), **FEW, **MORE)
    expected = {f"val_{name}": report.metrics[name] for name in ("rank1", "map", "eer", "min_dcf")} | {
        KEY: report.result(0.05).tar,
        "val_plain_tar_far_5e_2": report.metrics["tar_far_5e_2"],
        "val_dir_fpir_2e_1": report.search(0.2).dir,
    }
    assert logged == run.progress_bar_metrics == pytest.approx(expected)
    assert all(0 < value < 1 for value in logged.values())
    metric.update(*noisy(), sample_ids=range(120))
    assert metric.report(**MORE) == report


@pytest.mark.parametrize("search", [{"fpir": 0.01}, {"fpir": 0.01, "gallery_size": 400}])
def test_a_missing_dir_is_0_and_spares_the_tar(search):
    with pytest.warns(UserWarning, match="The DIR is given as 0"):
        (logged,) = trainer(COVECallback(**FEW, **search)).validate(Passthrough(), loader(*noisy()), verbose=False)
    assert logged == pytest.approx({KEY: by_position(*noisy(), **FEW).result(0.05).tar, "val_dir_fpir_1e_2": 0})


def test_missing_figures_are_at_their_worst():
    embeddings, identities = noisy()
    run = trainer(COVECallback(**FEW, **MORE))
    with pytest.warns(UserWarning, match="COVECallback"):
        (logged,) = run.validate(Passthrough(), loader(embeddings * torch.nan, identities), verbose=False)
    assert {key: value for key, value in logged.items() if value} == {"val_eer": 1, "val_min_dcf": 1}


class WithPlateau(Passthrough):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max")
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self.plateau, "monitor": KEY}}


@pytest.mark.parametrize("at_validation_end", [False, True])
def test_monitors_see_only_the_epochs_that_are_scored(at_validation_end):
    when = not at_validation_end
    kept = ModelCheckpoint("kept", "{epoch}", monitor=KEY, mode="max", save_top_k=-1, save_on_train_epoch_end=when)
    stopping = EarlyStopping(KEY, mode="max", patience=2, verbose=True, check_on_train_epoch_end=when)
    logger, module = CSVLogger("logs"), WithPlateau((16, 4, 16, 12, 16, 8, 16, 6, 16, 16))
    run = trainer(stopping, COVECallback(**FEW, every_n_epochs=2), kept, max_epochs=10, logger=logger)
    run.fit(module, loader(*noisy(4)), loader(*noisy()))
    assert sorted(path.name for path in Path("kept").glob("*.ckpt")) == [f"epoch={each}.ckpt" for each in (1, 3, 5, 7)]
    assert (Path(kept.best_model_path).name, stopping.stopped_epoch) == ("epoch=3.ckpt", 7)
    assert (module.plateau.last_epoch, module.plateau.num_bad_epochs) == (4, 2)
    with Path(logger.experiment.metrics_file_path).open() as lines:
        assert [row["epoch"] for row in csv.DictReader(lines) if row[KEY]] == ["1", "3", "5", "7"]


def test_the_last_epoch_is_scored_and_a_failed_run_leaves_monitors_as_they_were():
    class Failing(Passthrough):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                raise InterruptedError

    kept, data = ModelCheckpoint("kept", "{epoch}", monitor=KEY, mode="max"), (loader(*noisy(4)), loader(*noisy()))
    with pytest.raises(InterruptedError):
        trainer(COVECallback(**FEW, every_n_epochs=5), kept, max_epochs=2).fit(Failing(), *data)
    trainer(COVECallback(**FEW, every_n_epochs=5), kept, max_epochs=2).fit(Passthrough(), *data)
    assert Path(kept.best_model_path).name == "epoch=1.ckpt"


def test_saved_embeddings_give_the_same_report(cove):
    (embeddings, identities), callback = noisy(80), COVECallback(**FEW, calibration_loader=1, save_embeddings=True)
    loaders = [loader(embeddings[rows], identities[rows]) for rows in (slice(120), slice(120, None))]
    trainer(callback).validate(Passthrough(), loaders, verbose=False)
    pool = load_embeddings("cove/val.calibration.npz")
    assert evaluate(**load_embeddings("cove/val.npz"), **FEW, split="fixed", calibration=pool) == callback.report
    flags = "--far 0.05 --num-calibration 20 --draws 5 --split fixed --calibration cove/val.calibration.npz"
    cove("evaluate", "--data", "cove/val.npz", *flags.split())
    assert Report.load("cove-output").results == callback.report.results

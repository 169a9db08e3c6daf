"""A monitor that could pick no best epoch stops the run at once, and one epoch's bad embeddings never do."""

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from modules import NoisyData, Passthrough, loader, trainer
from support import NOISY, noisy

from cove_lightning import COVECallback, COVEWarning, GuaranteeWarning

KEY = "val_tar_far_5e_2"


class Scheduled(Passthrough):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": KEY}}


@pytest.mark.parametrize(
    ("module", "monitors", "cause"),
    [
        (Passthrough, [ModelCheckpoint(monitor=KEY)], 'ModelCheckpoint seeks the lowest.*mode="max"'),
        (Passthrough, [EarlyStopping("val_eer", mode="max")], 'EarlyStopping seeks the highest.*mode="min"'),
        (Scheduled, [], "ReduceLROnPlateau seeks the lowest"),
    ],
)
def test_a_wrong_mode_is_refused_before_the_first_step(module, monitors, cause):
    run = trainer(COVECallback(**NOISY, metrics="eer"), *monitors, max_epochs=2)
    with pytest.raises(ValueError, match=cause):
        run.fit(module(), NoisyData())
    assert run.global_step == 0


@pytest.mark.parametrize(
    ("options", "key", "identities", "cause"),
    [
        ({}, "val_tar_far_1e_3", noisy()[1], "88 in all.*monitor val_tar_far_1e_2, which is in reach"),
        (NOISY | {"fpir": 1e-3}, "val_dir_fpir_1e_3", noisy()[1], "FPIR 0.001 is unreachable"),
        (NOISY, KEY, range(120), "has a single sample"),
        (NOISY, KEY, [0, 1] * 60, "Too few identities"),
    ],
)
def test_a_monitored_figure_out_of_reach_is_refused_by_the_first_validation(options, key, identities, cause):
    run = trainer(COVECallback(**options), ModelCheckpoint(monitor=key, mode="max"), max_epochs=3)
    with pytest.raises(ValueError, match=f"{key} is monitored.*{cause}"):
        run.fit(Passthrough(), loader(*noisy(4)), loader(noisy()[0], identities))
    assert run.current_epoch == 0


@pytest.mark.parametrize("debugging", [{"limit_val_batches": 1}, {"limit_val_batches": 0.5}, {"fast_dev_run": 2}])
def test_a_run_that_limits_its_batches_is_only_warned(debugging):
    run = trainer(COVECallback(), ModelCheckpoint(monitor="val_tar_far_1e_3"), max_epochs=1, **debugging)
    with pytest.warns(COVEWarning) as caught:
        run.fit(Passthrough(), NoisyData())
    assert ["seeks the lowest" in str(each.message) for each in caught].count(True) == 1
    assert run.callback_metrics["val_tar_far_1e_3"] == 0


@pytest.mark.filterwarnings("ignore:All of the cohort's embeddings are equal")
@pytest.mark.parametrize(("spoil", "score"), [(lambda rows: rows * torch.nan, "cosine"), (torch.ones_like, "whitened")])
def test_bad_embeddings_in_the_first_epoch_do_not_stop_the_run(spoil, score):
    def extract(module, step, batch):
        return step if module.current_epoch else step | {"embeddings": spoil(step["embeddings"])}

    best = ModelCheckpoint(monitor=KEY, mode="max")
    with pytest.warns(GuaranteeWarning, match="given as 0"):
        trainer(COVECallback(**NOISY, score=score, extract=extract), best, max_epochs=2).fit(Passthrough(), NoisyData())
    assert "epoch=1" in best.best_model_path


def test_a_far_that_nothing_monitors_is_told_of_once():
    with pytest.warns(GuaranteeWarning, match="unreachable") as caught:
        trainer(COVECallback(draws=2), max_epochs=3).fit(Passthrough(), NoisyData())
    assert [each.category for each in caught].count(GuaranteeWarning) == 1

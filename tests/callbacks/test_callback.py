from dataclasses import replace
from pathlib import Path

import pytest
import pytorch_lightning
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import CombinedLoader
from modules import NoisyData, Passthrough, by_position, loader, trainer
from support import NOISY, ROOT, noisy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

from cove_lightning import COVECallback, Report
from cove_lightning.core.rows import Rows
from cove_lightning.report.sharing import public

KEY = "val_tar_far_5e_2"


def tar(embeddings, identities, **options):
    return torch.tensor(by_position(embeddings, identities, **options).result(0.05).tar).item()


def test_a_default_trainer_counts_each_epoch_alone():
    callback, (embeddings, identities) = COVECallback(**NOISY), noisy()
    run = Trainer(callbacks=[callback], max_epochs=2, log_every_n_steps=1)
    run.fit(Passthrough(widths=(16, 6)), NoisyData())
    assert run.callback_metrics[KEY] == tar(embeddings[:, :6], identities)
    expected = replace(by_position(embeddings[:, :6], identities), picked_checkpoint=True, score_trial=None)
    assert replace(callback.report, checkpoint=None, notes=callback.report.notes[:-1]) == expected


def test_keys_under_validate_and_test():
    callbacks = COVECallback(**NOISY), COVECallback(far=(0.015, 0.1), name="top-1")
    run = trainer(*callbacks)
    for stage, method in (("val", run.validate), ("test", run.test)):
        (logged,) = method(Passthrough(), NoisyData(), verbose=False)
        assert set(logged) == {f"{stage}_tar_far_5e_2", f"{stage}_top_1_tar_far_1p5e_2", f"{stage}_top_1_tar_far_1e_1"}
        assert logged[f"{stage}_tar_far_5e_2"] == tar(*noisy())
    assert list(callbacks[0].reports) == ["val", "test"]


def test_many_small_batches_are_joined_without_loss():
    callback = COVECallback(**NOISY)
    trainer(callback).validate(Passthrough(), loader(*noisy(), batch_size=1), verbose=False)
    assert replace(callback.report, checkpoint=None) == by_position(*noisy())

    batches = []
    for row in range(130):
        Rows.from_embeddings(torch.ones(1, 3 if row == 100 else 2), [row]).append_to(batches)
    assert len(batches[0]) == 64
    assert [name for batch in batches for name in batch.identities] == list(map(str, range(130)))


def test_short_runs():
    run = trainer(COVECallback(**NOISY), fast_dev_run=True)
    with pytest.warns(UserWarning, match="num_calibration is 20"):
        run.fit(Passthrough(), NoisyData())
    assert run.callback_metrics[KEY] == 0
    run = trainer(COVECallback(**NOISY), limit_val_batches=6, max_epochs=1)
    run.fit(Passthrough(), NoisyData())
    assert run.callback_metrics[KEY] == tar(*(each[:96] for each in noisy()))


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_precisions(precision):
    embeddings, identities = noisy()
    embeddings = embeddings.bfloat16().float()
    (logged,) = trainer(COVECallback(**NOISY), precision=precision).validate(
        Passthrough(), loader(embeddings, identities)
    )
    assert logged[KEY] == tar(embeddings, identities)


@pytest.mark.parametrize("callback_first", [True, False])
def test_the_best_epoch_is_kept_across_a_resume_with_two_loaders(callback_first):
    key, widths = "val_a_b_tar_far_5e_2", (3, 5, 16, 8, 4, 2, 2)

    def fit(epochs, resume=None):
        checkpoint = ModelCheckpoint("kept", f"{{epoch}}-{{{key}:.3f}}", monitor=key, mode="max", save_last=True)
        callbacks = [COVECallback(**NOISY), checkpoint, EarlyStopping(key, mode="max", patience=2)]
        run = trainer(*callbacks[:: 1 if callback_first else -1], max_epochs=epochs)
        loaders = {"a/b": loader(*noisy()), "other": loader(*noisy(seed=1))}
        run.fit(Passthrough(widths), loader(*noisy(4)), loaders, ckpt_path=resume)
        return run, callbacks[0], checkpoint

    _, first, checkpoint = fit(2)
    unnamed = {key: public(report) for key, report in first.reports.items()}
    with pytest.warns(UserWarning, match="exists and is not empty"):
        assert fit(2, checkpoint.last_model_path)[1].reports == unnamed != {}
    with pytest.warns(UserWarning, match="exists and is not empty"):
        run, _, checkpoint = fit(7, checkpoint.last_model_path)
    assert Path(checkpoint.best_model_path).name == f"epoch=2-{key}={tar(*noisy()):.3f}.ckpt"
    assert run.current_epoch == 5


def test_checkpoint_state_of_format_1_loads():
    callback, stored = COVECallback(), ROOT / "tests" / "stored" / "report_1.json"
    assert callback.state_key == "COVECallback[:tar_far_1e_2,tar_far_1e_3]"
    callback.load_state_dict({"reports": {"val": stored.read_text()}})
    assert callback.report == Report.load(stored)


@pytest.mark.parametrize(
    ("container", "names"),
    [(list, ("0", "1")), (lambda both: CombinedLoader(dict(zip("ab", both, strict=True)), "sequential"), "ab")],
)
def test_loaders_are_scored_apart(container, names):
    logged, _ = trainer(COVECallback(**NOISY)).validate(
        Passthrough(), container([loader(*noisy(seed=seed)) for seed in (0, 1)])
    )
    assert logged == {f"val_{name}_tar_far_5e_2": tar(*noisy(seed=seed)) for seed, name in enumerate(names)}


def test_a_calibration_loader():
    (embeddings, identities), callback = noisy(80), COVECallback(**NOISY, calibration_loader="known")
    known = embeddings[120:], identities[120:]
    logged, _ = trainer(callback).test(
        Passthrough(), {"new": loader(embeddings[:120], identities[:120]), "known": loader(*known)}
    )
    assert logged == {
        "test_tar_far_5e_2": tar(embeddings[:120], identities[:120], split="fixed", calibration=(*known, range(120)))
    }
    with pytest.warns(UserWarning, match="share 2 identities"):
        logged, _ = trainer(callback).test(
            Passthrough(), {"new": loader(embeddings[:126], identities[:126]), "known": loader(*known)}
        )
    assert (logged, callback.report) == ({"test_tar_far_5e_2": 0}, None)
    with pytest.raises(ValueError, match="calibration_loader is 'known'"):
        trainer(callback).test(Passthrough(), loader(*known))


def test_colliding_keys_raise_before_any_step():
    with pytest.raises(ValueError, match="val_tar_far_1e_2 would be logged twice"):
        trainer(COVECallback(), COVECallback(far=0.01), max_epochs=1).fit(Passthrough(), NoisyData())
    with pytest.raises(ValueError, match="logged twice"):
        trainer(COVECallback()).validate(Passthrough(), {"a-b": loader(*noisy()), "a b": loader(*noisy())})


def test_extract_and_the_message_without_it():
    class Silent(Passthrough):
        def validation_step(self, batch, batch_idx):
            return None

    with pytest.raises(ValueError, match=r"found NoneType.*embeddings="):
        trainer(COVECallback()).validate(Silent(), NoisyData())
    callback = COVECallback(**NOISY, extract=lambda module, outputs, batch: batch)
    assert trainer(callback).validate(Silent(), NoisyData()) == [{KEY: tar(*noisy())}]


def test_the_other_namespace():
    class Legacy(pytorch_lightning.LightningModule):
        def validation_step(self, batch, batch_idx):
            return batch

    run = pytorch_lightning.Trainer(callbacks=COVECallback(**NOISY), logger=False, accelerator="cpu")
    assert run.validate(Legacy(), loader(*noisy())) == [{KEY: tar(*noisy())}]


def test_the_report_reaches_the_log_folder_and_the_plot_the_logger():
    callback, logger = COVECallback(**NOISY, save_report=True), TensorBoardLogger("logs")
    trainer(callback, logger=logger).validate(Passthrough(), NoisyData())
    assert Report.load(Path(logger.log_dir, "cove", "val")) == callback.report
    assert EventAccumulator(logger.log_dir).Reload().Tags()["images"] == ["val_cove"]


def test_one_push_after_test_names_the_checkpoint(hub):
    callback = COVECallback(**NOISY, push_to_hub="me/model", check_overlap=False)
    run = trainer(callback, ModelCheckpoint(monitor=KEY, mode="max"), max_epochs=2)
    run.fit(Passthrough(widths=(16, 16, 16)), NoisyData())
    assert hub.requests == []
    run.test(datamodule=NoisyData(), ckpt_path="best")
    assert sum("/commit/" in path for path in hub.paths("POST")) == 1
    assert Report.load("me/model").checkpoint == "epoch=0-step=1.ckpt"


def test_a_failed_push_loses_neither_the_run_nor_the_report(hub):
    hub.token, callback = "another", COVECallback(**NOISY, push_to_hub="me/model")
    with pytest.warns(UserWarning, match="did not accept the token.*saved in"):
        assert trainer(callback).validate(Passthrough(), NoisyData()) == [{KEY: tar(*noisy())}]
    assert Report.load("cove/val") == callback.report


def test_a_loader_or_a_stage_of_another_task_is_left_out():
    class TwoTasks(Passthrough):
        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            return None if dataloader_idx == 0 else batch

        def test_step(self, batch, batch_idx):
            return None

    runner = trainer(COVECallback(**NOISY))
    assert list(runner.validate(TwoTasks(), [loader(*noisy())] * 2, verbose=False)[0]) == ["val_1_tar_far_5e_2"]
    with pytest.warns(UserWarning, match="from test_step, found NoneType"):
        assert runner.test(TwoTasks(), loader(*noisy()), verbose=False) == [{}]
    with pytest.raises(ValueError, match="from validation_step, found NoneType"):
        runner.validate(TwoTasks(), loader(*noisy()))


def keep_batch(module, outputs, batch):
    return batch


def test_extract_may_be_a_dotted_name():
    callback = COVECallback(**NOISY, extract=f"{__name__}.keep_batch")
    assert trainer(callback).validate(Passthrough(widths=(2,)), NoisyData()) == [{KEY: tar(*noisy())}]
    for name, cause in (("no_such.module", "cannot be imported"), ("math.pi", "must be a function")):
        with pytest.raises(ValueError, match=cause):
            COVECallback(extract=name)


def test_a_steps_keys_may_be_singular():
    (embeddings, identities), sessions, sides = noisy(), [0, 0, 1] * 40, ["probe", "reference", "reference"] * 40
    rows = zip(embeddings, identities, sessions, sides, strict=True)
    batches = DataLoader(
        [dict(zip(("embeddings", "identity", "session", "side"), row, strict=True)) for row in rows], 16
    )
    expected = tar(embeddings, identities, sessions=sessions, sides=sides)
    assert trainer(COVECallback(**NOISY)).validate(Passthrough(), batches) == [{KEY: expected}]
    assert expected != tar(embeddings, identities, sides=sides)


@pytest.mark.parametrize(
    "shaped", [torch.squeeze, lambda rows: rows[:, None], lambda rows: rows[..., None, None]], ids=["D", "B1D", "BD11"]
)
def test_spare_axes_and_a_squeezed_last_row_are_taken(shaped):
    callback = COVECallback(**NOISY, extract=lambda _, step, __: step | {"embeddings": shaped(step["embeddings"])})
    assert trainer(callback).validate(Passthrough(), loader(*noisy(), batch_size=17)) == [{KEY: tar(*noisy())}]


def test_tokens_that_were_not_pooled_are_refused():
    callback = COVECallback(extract=lambda _, step, __: step | {"embeddings": step["embeddings"].view(-1, 2, 8)})
    with pytest.raises(ValueError, match=r"shape \(16, 2, 8\)"):
        trainer(callback).validate(Passthrough(), NoisyData())

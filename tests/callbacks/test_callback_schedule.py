"""Which validations are scored under `every_n_epochs`, however a run ends or resumes."""

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, Timer
from modules import Passthrough, loader, trainer
from support import NOISY, noisy

from cove_lightning import COVECallback, COVEWarning
from cove_lightning.callbacks import loaders

KEY = "val_tar_far_5e_2"


class Log(Callback):
    """The global step of each validation, and of each that was scored."""

    def __init__(self):
        self.validated = []
        self.scored = []

    def on_validation_end(self, trainer, pl_module):
        self.validated.append(trainer.global_step)
        if KEY in trainer.callback_metrics:
            self.scored.append(trainer.global_step)


def fit(*callbacks, every, resume=None, module=None, **limits):
    """An epoch has four steps."""
    log = Log()
    ours = COVECallback(**NOISY, draws=2, every_n_epochs=every)
    run = trainer(ours, log, *callbacks, num_sanity_val_steps=0, **{"max_epochs": 20} | limits)
    run.fit(module or Passthrough(), loader(*noisy(4), batch_size=3), loader(*noisy()), ckpt_path=resume)
    return log


@pytest.fixture
def a_second_a_step(monkeypatch):
    """Lightning's timer reads a clock that counts training steps."""
    check = Timer._check_time_remaining

    def by_steps(timer, trainer):
        timer.time_elapsed = lambda *stage, **named: trainer.global_step
        check(timer, trainer)

    monkeypatch.setattr(Timer, "_check_time_remaining", by_steps)


@pytest.mark.parametrize(
    ("limits", "scored"),
    [
        ({}, [6]),
        ({"min_epochs": 3}, [12]),
        ({"min_steps": 11}, [11]),
        ({"min_epochs": 5, "check_val_every_n_epoch": 2}, [16]),
        ({"min_steps": 19, "check_val_every_n_epoch": 2}, [16]),
        ({"min_epochs": 2, "min_steps": 14}, [14]),
        ({"min_epochs": 3, "val_check_interval": 3, "check_val_every_n_epoch": None}, [9, 12]),
    ],
)
def test_the_last_validation_before_max_time_ends_a_run_is_scored(a_second_a_step, limits, scored):
    log = fit(every=9, max_time={"seconds": 6}, **limits)
    assert log.scored == scored
    assert scored[-1] == log.validated[-1]


@pytest.mark.parametrize("at_epoch_end", [True, False])
@pytest.mark.parametrize("after", [0, 1])
def test_a_resumed_run_scores_the_epochs_that_a_whole_one_does(at_epoch_end, after):
    def callbacks():
        when = {"save_on_train_epoch_end": at_epoch_end}
        every = ModelCheckpoint("all", "{epoch}", save_top_k=-1, enable_version_counter=False, **when)
        return every, ModelCheckpoint("best", monitor=KEY, mode="max"), EarlyStopping(KEY, mode="max", patience=9)

    whole = fit(*callbacks(), every=2, max_epochs=5)
    assert whole.scored == [8, 16, 20]
    with pytest.warns(UserWarning, match="exists and is not empty"):
        resumed = fit(*callbacks(), every=2, max_epochs=5, resume=f"all/epoch={after}.ckpt")
    assert resumed.scored == whole.scored[after:]


def test_a_run_that_resumes_inside_an_epoch_scores_its_last_validation():
    limits = {"every": 9, "max_steps": 10}
    fit(ModelCheckpoint("all", "{step}", every_n_train_steps=7), **limits)
    with pytest.warns(UserWarning, match="resuming from a checkpoint that ended"):
        log = fit(resume="all/step=7.ckpt", **limits)
    assert log.scored == log.validated[-1:] != []


def test_a_resumed_run_that_stops_early_does_not_deny_earlier_scores():
    class Stopping(Passthrough):
        def on_validation_end(self):
            self.trainer.should_stop = True

    fit(ModelCheckpoint("all", "{epoch}"), every=2, max_epochs=2)
    with pytest.warns(COVEWarning, match="the last validation was not scored"):
        fit(every=2, resume="all/epoch=1.ckpt", module=Stopping())


def test_a_resume_in_a_lightning_without_the_private_loop_gives_a_warning(monkeypatch):
    fit(ModelCheckpoint("all", "{epoch}"), every=1, max_epochs=1)
    # Lightning itself needs the name, so it is hidden from the callback alone.
    read = loaders.attrgetter
    monkeypatch.setattr(loaders, "attrgetter", lambda name: read(name.replace("_evaluation_loop", "_renamed")))
    with pytest.warns(COVEWarning, match="does not tell whether a resumed validation runs all its batches"):
        assert fit(every=1, max_epochs=2, resume="all/epoch=0.ckpt").scored == [8]

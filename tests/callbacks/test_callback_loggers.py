"""Where `save_report` puts each run's report."""

from pathlib import Path

import fsspec
import pytest
from lightning.pytorch.loggers import CSVLogger, Logger, MLFlowLogger
from modules import Passthrough, loader, trainer
from support import NOISY, noisy

from cove_lightning import COVECallback, Report
from cove_lightning.report.render import plots


@pytest.fixture(autouse=True)
def without_plots(monkeypatch):
    """Drawing is most of the time that saving takes."""
    monkeypatch.setattr(plots, "pictures", lambda report: {})


def run(seed=0, **options):
    callback = COVECallback(**NOISY, save_report=True)
    running = trainer(callback, max_epochs=2, enable_checkpointing=False, log_every_n_steps=1, **options)
    running.fit(Passthrough(), loader(*noisy(4)), loader(*noisy(seed=seed)))
    return callback.report


@pytest.mark.slow
def test_each_run_keeps_its_report_with_each_of_its_loggers(monkeypatch, tmp_path):
    for name in ("MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK", "MLFLOW_ALLOW_FILE_STORE"):
        monkeypatch.setenv(name, "true")
    store = (tmp_path / "mlruns").as_uri()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    runs = [(MLFlowLogger(tracking_uri=store), CSVLogger("logs", version=seed)) for seed in (0, 1)]
    reports = [run(seed, logger=loggers) for seed, loggers in enumerate(runs)]
    assert reports[0] != reports[1]
    for (mlflow, csv), report in zip(runs, reports, strict=True):
        assert Report.load(mlflow.experiment.download_artifacts(mlflow.run_id, "cove/val")) == report
        assert Report.load(Path(csv.log_dir, "cove", "val")) == report
    assert not (tmp_path / "mlruns" / "cove").exists()


def test_a_log_folder_that_is_a_url(tmp_path):
    root = f"memory://{tmp_path.name}"
    report = run(logger=CSVLogger(root))
    assert [path.name for path in tmp_path.iterdir()] == ["assets"]  # the user's cache
    memory, folder = fsspec.filesystem("memory"), f"{root}/lightning_logs/version_0/cove/val"
    assert sorted(Path(name).name for name in memory.ls(folder, detail=False)) == [
        ".report.files",
        "report.html",
        "report.json",
        "report.md",
    ]
    memory.get(f"{folder}/report.json", "fetched.json")
    assert Report.load("fetched.json") == report


class Bare(Logger):
    name, version = "bare", 3

    def log_metrics(self, metrics, step=None):
        pass

    def log_hyperparams(self, params):
        pass


def test_a_logger_with_no_experiment_or_folder():
    assert run(logger=Bare()) == Report.load("bare/version_3/cove/val")


def test_a_place_that_fails_spares_the_run_and_the_other_places():
    Path("bare").write_text("in the way")
    with pytest.warns(UserWarning, match="could not save its report in .*bare"):
        report = run(logger=[Bare(), CSVLogger("logs")])
    assert Report.load("logs/lightning_logs/version_0/cove/val") == report

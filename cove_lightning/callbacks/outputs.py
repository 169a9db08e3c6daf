"""What a report says was evaluated, and where plots, reports and embeddings go. A failed save only warns."""

import glob
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from cove_lightning.core import batches
from cove_lightning.core.options import MODALITIES
from cove_lightning.core.rows import Rows
from cove_lightning.core.scoring import exact
from cove_lightning.core.warning_classes import warn
from cove_lightning.evaluation.inputs import Origin
from cove_lightning.hub import remote
from cove_lightning.overlap.record import without_hashes
from cove_lightning.report import sharing
from cove_lightning.report.in_checkpoints import weights_at
from cove_lightning.report.report import Report
from cove_lightning.storage import files, folders, npz

FOLDER = "cove"


def describe_origin(trainer: Any, module: Any, loader: Any) -> Origin:
    """Name the weights that are evaluated, and the encoder and the data if the module and the loader know them."""
    fitting = trainer.state.fn == "fit"
    checkpoint = weights_at(trainer.global_step) if trainer.global_step else None
    if trainer.ckpt_path and not fitting:
        checkpoint = Path(trainer.ckpt_path).name
    held = [each for each in module.modules() if hasattr(type(each), "preprocessor") and hasattr(each, "backbone")]
    encoder = without_hashes(_describe_encoder(trainer, module)) or (held[0].origin if len(held) == 1 else None)
    data = _description(trainer.datamodule) or _describe_data(loader)
    return Origin(encoder=encoder, checkpoint=checkpoint, data=data, in_fit=fitting)


def _describe_data(loader: Any) -> dict[str, Any] | None:
    """Name a loader's data set, of `datasets` or torchvision. The name may be a path, so it counts as local."""
    dataset = batches.without_subsets(getattr(loader, "dataset", None))[0]
    if (name := batches.name_of(dataset)) is None:
        return None
    modality = next((each for each in MODALITIES if each in (getattr(dataset, "column_names", None) or ())), None)
    return {"name": name, "local": True, "modality": modality}


def _describe_encoder(trainer: Any, module: Any) -> dict[str, Any] | None:
    # Describing an encoder hashes its weights, which is too slow for every epoch.
    encoder = None if trainer.state.fn == "fit" else _description(module)
    if encoder and trainer.precision != "32-true":
        encoder["precision"] = trainer.precision
    return encoder


def _description(owner: Any) -> dict[str, Any] | None:
    ours = any(kind.__module__.startswith("cove_lightning.") for kind in type(owner).__mro__)
    return dict(owner.description) if ours and owner.description else None


@dataclass(frozen=True)
class Publisher:
    """Sends an epoch's reports to the loggers, the run's folder and the Hub, as the callback's options ask."""

    plots: bool
    save_report: bool
    repository: str | None
    private: bool
    create_pr: bool

    def __post_init__(self) -> None:
        if self.repository is not None:
            remote.check_repository(self.repository)

    def send(self, trainer: Any, stage: str, reports: Mapping[str, Report]) -> None:
        """Send reports, which are given by the start of their logged keys, such as `val_` or `val/birds/`."""
        if trainer.fast_dev_run or not reports or not trainer.is_global_zero:
            return
        for start, report in reports.items() if self.plots else ():
            _log_plot(report, f"{start}cove", trainer)
        named = {report_name(start): report for start, report in reports.items()}
        places = _save_reports(named, trainer) if self.save_report else []
        if self.repository is None or trainer.state.fn == "fit":
            return
        pushed = {name[len(stage) + 1 :] or sharing.DEFAULT_NAME: report for name, report in named.items()}
        try:
            sharing.push(pushed, self.repository, private=self.private, create_pr=self.create_pr)
        except Exception as error:  # the Hub's client has no one base class for its errors
            places = places if self.save_report else _save_reports(named, trainer)
            kept = f"saved in {places[0]}, for `cove push`" if places else "in `callback.reports`"
            warn(f"COVECallback: {error} The report is {kept}.")


def report_name(key_start: str) -> str:
    """Return what a report is called, given the start of its logged keys: `val_birds` for `val/birds/`."""
    return key_start[:-1].replace("/", "_")


def _log_plot(report: Report, key: str, trainer: Any) -> None:
    """Send the report's plots to each logger that takes a figure."""
    takers = [logger for logger in trainer.loggers if hasattr(logger, "log_image") or _has_method(logger, "add_figure")]
    if not takers:
        return
    from cove_lightning.report.render import plots

    figure = plots.overview(report)
    for logger in takers:
        try:
            if hasattr(logger, "log_image"):
                logger.log_image(key=key, images=[figure])
            else:
                logger.experiment.add_figure(key, figure, global_step=trainer.global_step, close=False)
        except Exception as error:  # a logger can fail in any way of its own
            warn(f"COVECallback could not send its plot to {type(logger).__name__}: {error}")


def _has_method(logger: Any, method: str) -> bool:
    """Whether a logger has an experiment with this method. A logger need not have one, and may raise when asked."""
    with suppress(Exception):
        return hasattr(logger.experiment, method)
    return False


def _save_reports(reports: Mapping[str, Report], trainer: Any) -> list[str]:
    """Save each report under its name, among each logger's files of this run. Return the places that worked."""

    def write(folder: str) -> None:
        for name, report in reports.items():
            report.save(f"{folder}/{name}")

    return _with_each_logger(write, "report", trainer)


def save_embeddings(rows_by_name: Mapping[str, Rows | None], trainer: Any, module: Any) -> None:
    """Save each set of rows where the reports go, as an npz file that gives the same figures."""
    encoder = _describe_encoder(trainer, module)
    contents = {
        f"{name}.npz": npz.to_npz(exact.unit_vectors(rows.vectors), rows.labels, encoder)
        for name, rows in rows_by_name.items()
        if rows is not None
    }

    def write(folder: str) -> None:
        if folders.is_url(folder):
            folders.save_at_url(folder, contents, lambda _: contents)
        else:
            files.write_files(folder, contents)

    _with_each_logger(write, "embeddings", trainer)


def _with_each_logger(write: Callable[[str], None], what: str, trainer: Any) -> list[str]:
    places: list[str] = []
    for logger in trainer.loggers or [None]:
        place = f"the files of {type(logger).__name__}"
        try:
            if hasattr(logger, "run_id") and _has_method(logger, "log_artifacts"):
                place = f"{FOLDER} among the artifacts of the MLflow run {logger.run_id}"
                with TemporaryDirectory() as draft:
                    write(draft)
                    logger.experiment.log_artifacts(logger.run_id, draft, FOLDER)
            elif (place := f"{_run_folder(logger, trainer.default_root_dir)}/{FOLDER}") not in places:
                write(place)
            if _has_method(logger, "use_artifact"):
                _add_to_wandb_run(logger.experiment, place)
        except Exception as error:  # loggers and remote file systems each fail in their own way
            warn(f"COVECallback could not save its {what} in {place}: {error}")
        else:
            places.append(place)
    return places


def _add_to_wandb_run(run: Any, folder: str) -> None:
    """Make a folder's files those of a Weights & Biases run, which sends only what it is told of."""
    folder = os.path.abspath(folder)  # noqa: PTH100 (its parent must stay the run's)
    for pattern in ("*.npz", "*/[!.]*"):
        if any(Path(folder).glob(pattern)):
            run.save(f"{glob.escape(folder)}/{pattern}", base_path=str(Path(folder).parent), policy="now")


def _run_folder(logger: Any, root: str) -> str:
    """Return a logger's folder for this run, or else the one under which Lightning puts the run's checkpoints."""
    if logger is None or logger.log_dir:
        return os.fspath(root if logger is None else logger.log_dir).rstrip("/")
    version = f"version_{logger.version}" if isinstance(logger.version, int) else logger.version
    return "/".join(str(part).rstrip("/") for part in (logger.save_dir or root, logger.name, version) if part)

"""Where the callback's reports go, and what they say was evaluated. No failure here may end a training run."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from cove_lightning.report import publishing
from cove_lightning.report.report import Report


def with_provenance(report: Report, trainer: Any, module: Any) -> Report:
    """The report, naming the weights, and the encoder and data if they are this package's own."""
    fitting = trainer.state.fn == "fit"
    checkpoint = f"weights at step {trainer.global_step}" if trainer.global_step else None
    if trainer.ckpt_path and not fitting:
        checkpoint = Path(trainer.ckpt_path).name
    # Describing an encoder hashes its weights, which is too slow for every epoch.
    encoder = None if fitting else _description(module)
    if encoder and trainer.precision != "32-true":
        encoder["precision"] = trainer.precision
    return replace(report, checkpoint=checkpoint, encoder=encoder, data=_description(trainer.datamodule))


def _description(owner: Any) -> dict[str, Any] | None:
    ours = any(kind.__module__.startswith("cove_lightning.") for kind in type(owner).__mro__)
    return dict(owner.description) if ours and owner.description else None


def log_plot(report: Report, key: str, trainer: Any) -> None:
    """Send the report's plots to each logger that takes a figure."""
    takers = [
        logger for logger in trainer.loggers if hasattr(logger, "log_image") or hasattr(logger.experiment, "add_figure")
    ]
    if not takers:
        return
    from cove_lightning.render import plots

    figure = plots.overview(report.to_dict())
    for logger in takers:
        try:
            if hasattr(logger, "log_image"):
                logger.log_image(key=key, images=[figure])
            else:
                logger.experiment.add_figure(key, figure, global_step=trainer.global_step, close=False)
        except Exception as error:  # a logger can fail in any way of its own
            warnings.warn(f"COVECallback could not send its plot to {type(logger).__name__}: {error}", stacklevel=2)


def save(reports: Mapping[str, Report], folder: Path) -> bool:
    """Save each report under its name, and say whether that worked."""
    try:
        for name, report in reports.items():
            report.save(folder / name)
    except OSError as error:
        warnings.warn(f"COVECallback could not save its report in {folder}: {error}", stacklevel=2)
        return False
    return True


def push(reports: Mapping[str, Report], repo_id: str, *, private: bool, create_pr: bool) -> str | None:
    """Push the reports by name in one commit, and return why that failed, if it did."""
    try:
        publishing.push(
            {name: each.to_dict() for name, each in reports.items()}, repo_id, private=private, create_pr=create_pr
        )
    except Exception as error:  # the Hub's client has no one base class for its errors
        return str(error)
    return None

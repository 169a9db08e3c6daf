"""The one way from rows to a report. The metric, the callback, `evaluate`, `compare` and the commands all take it."""

from dataclasses import dataclass
from enum import Enum, auto

import torch

from cove_lightning.core import devices
from cove_lightning.core.warning_classes import COVEWarning, GuaranteeWarning, InputWarning
from cove_lightning.evaluation import summary
from cove_lightning.evaluation.inputs import Inputs, Origin
from cove_lightning.evaluation.measurements import Measurements
from cove_lightning.evaluation.measuring import measure, measure_tar
from cove_lightning.evaluation.protocol import Protocol
from cove_lightning.evaluation.score_trial import compare_scores
from cove_lightning.evaluation.settings import Settings
from cove_lightning.evaluation.standard.trial_list import measure_trial_list
from cove_lightning.report.figures import leading_row
from cove_lightning.report.records import Code
from cove_lightning.report.report import Report


class Effort(Enum):
    """How much an evaluation measures. The TAR is the same at every effort."""

    TAR = auto()  # no impostor trial, and so no measured FAR
    EPOCH = auto()  # all the figures, as an epoch of `fit` logs them
    FULL = auto()  # also tries the whitened score on a part of the data, for the report's advice
    COMPARISON = auto()  # also reweights the identities, for the interval on a difference


@dataclass(frozen=True)
class Evaluation:
    """A report, with what it was made from. A trial list without identities has no `protocol`."""

    report: Report
    protocol: Protocol | None
    measured: Measurements


def make_report(
    inputs: Inputs, settings: Settings, effort: Effort = Effort.FULL, device: torch.device | None = None
) -> Evaluation:
    """Evaluate checked inputs on `device`, which by default is that of the embeddings.

    Raises:
        ValueError: If the data cannot be evaluated under these settings.
    """
    rows, trials = inputs.rows, inputs.trials
    if rows is None:
        assert trials is not None
        measured = measure_trial_list(trials, trials.build_score(settings), settings)
        return Evaluation(summary.summarise_trial_list(trials, settings, measured, inputs.origin), None, measured)

    def evaluate_on(device: torch.device) -> Evaluation:
        protocol = Protocol(rows.to(device), settings)
        if effort is Effort.TAR:
            measured = measure_tar(protocol, protocol.rules)
        else:
            measured = measure(protocol, reweight=effort is Effort.COMPARISON, trials=trials and trials.to(device))
        results = summary.result_rows(protocol, measured)
        score_trial = compare_scores(protocol, leading_row(results)) if effort is Effort.FULL else None
        report = summary.summarise(protocol, measured, inputs.origin, results, score_trial)
        return Evaluation(report, protocol, measured)

    return devices.run_scoring(device or rows.device, evaluate_on)


def warnings_in(report: Report, origin: Origin, prefix: str = "") -> list[COVEWarning]:
    """Return a report's warnings as Python warnings, less those of `origin`, which were given when it was read.

    Args:
        prefix: Starts each warning that is about the embeddings, and not about the labels alone.
    """
    found: list[COVEWarning] = [InputWarning(text) for text in report.data_warnings if text not in origin.doubts]
    for code, text in zip(report.warning_codes, report.warnings, strict=True):
        category = InputWarning if code == Code.REPEATS else GuaranteeWarning
        found.append(category(prefix + text))
    return found

"""Scoring inside a training loop, where unusable data must give a warning and not an exception."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from cove_lightning.core import hashing, options
from cove_lightning.core.labels import as_labels
from cove_lightning.core.rows import Rows, label_columns_in
from cove_lightning.core.rules import RULES
from cove_lightning.core.scoring import exact
from cove_lightning.core.warning_classes import COVEWarning, GuaranteeWarning, InputWarning
from cove_lightning.evaluation import remarks
from cove_lightning.evaluation.inputs import Inputs
from cove_lightning.evaluation.protocol import Protocol, RowsByRole
from cove_lightning.evaluation.reporting import Effort, Evaluation, make_report, warnings_in
from cove_lightning.evaluation.settings import Settings
from cove_lightning.report.figures import PLAIN, dir_key, far_key
from cove_lightning.report.report import Report

# These two are error rates, whose worst value is 1. The worst value of every other figure is 0.
_LOWER_IS_BETTER = ("eer", "min_dcf")


@dataclass(frozen=True)
class Outcome:
    """The result of scoring one epoch.

    Attributes:
        figures: Every figure to log, by its key. A figure that the data does not allow has its worst value.
        warnings: What to warn of.
        unreachable: For each figure that no weights could give on these labels, the reason.
        reachable_far: The smallest FAR in reach among those asked for, or else among the default ones.
        report: The report, or None if the data allowed none.
    """

    figures: dict[str, float]
    warnings: list[COVEWarning]
    unreachable: dict[str, str]
    reachable_far: float | None = None
    report: Report | None = None


def monitor_modes(settings: Settings) -> dict[str, str]:
    """Return the key of each figure that these settings log, with `max` or `min` for the way to monitor it."""
    tars = list(map(far_key, settings.far or ()))
    standard = [name for name in settings.metrics if name != "tar"]
    plain_tars = [PLAIN + key for key in tars if "tar" in settings.metrics]
    keys = (*tars, *map(dir_key, settings.fpir or ()), *standard, *plain_tars)
    return {key: "min" if key in _LOWER_IS_BETTER else "max" for key in keys}


def with_rule(settings: Settings, rule: str) -> Settings:
    """Return the settings with `rule` among their rules. Only a rule whose guarantee is proved may be logged."""
    options.check_choice("rule", rule, [each.name for each in RULES.values() if each.valid])
    return replace(settings, rules=(*settings.rules, rule))


def batch_rows(batch: Mapping[str, Any]) -> Rows:
    """Quantise one batch of `embeddings` and labels. A missing label is kept, and judged with the whole epoch's."""
    columns = label_columns_in(batch)
    matrix = exact.as_matrix(_without_spare_axes(batch["embeddings"], columns["identities"]))
    for name, column in columns.items():
        if column is not None and not isinstance(column, str):
            labels = as_labels(column, name, len(matrix), allow_missing=True)
            columns[name] = list(map(_encodable, labels))
    return Rows.from_embeddings(matrix, **columns)


def _encodable(label: str) -> str:
    """Half of a character, as in a file name that is not UTF-8, could not be written to a checkpoint."""
    return label if label.isascii() else label.encode(errors="backslashreplace").decode()


def _without_spare_axes(embeddings: Any, identities: Any) -> Any:
    """Reshape embeddings to `(batch, width)`, where a model left axes of length 1 or squeezed a batch of one."""
    shape = tuple(getattr(embeddings, "shape", ()))
    if len(shape) == 1 and np.prod(np.shape(identities)) == 1:
        return embeddings[None]
    if len(shape) > 2 and np.prod(shape[1:]) == max(shape[1:]):
        return embeddings.reshape(shape[0], max(shape[1:]))
    return embeddings


def score_epoch(inputs: Inputs, settings: Settings, rule: str, effort: Effort, device: torch.device) -> Outcome:
    """Evaluate an epoch's rows on a module's device, and read the figures to log from the report."""
    assert inputs.rows is not None
    try:
        evaluation, why_no_search = _evaluate(inputs, settings, effort, device)
    except ValueError as error:
        return failed_epoch(error, settings, is_permanent=_fails_with_any_embeddings(inputs.rows, settings))
    report, protocol, measured = evaluation.report, evaluation.protocol, evaluation.measured
    assert protocol is not None
    figures = _worst_figures(settings)
    figures |= {key: value for key, value in report.scalars(rule).items() if key in figures}

    rules = [RULES[rule](settings.guarantee(far)) for far in settings.far or ()]
    no_tars = {far_key(each.far): why for each, why in remarks.missing_tars(protocol, measured, rules).items()}
    no_dirs = {dir_key(fpir): why for fpir, why in remarks.missing_dirs(protocol, measured).items()}
    if why_no_search:
        no_dirs = {dir_key(fpir): why_no_search for fpir in settings.fpir or ()}
    warnings = [
        *warnings_in(report, inputs.origin),
        *_blank_label_warnings(inputs.rows.embeddings),
        *inputs.rows.absent_label_warnings(settings.ignore_identities),
        *(GuaranteeWarning(f"{why} The TAR is given as 0.") for why in no_tars.values()),
        *(GuaranteeWarning(f"{why} The DIR is given as 0.") for why in no_dirs.values()),
    ]
    if absent := [name for name in settings.metrics if not any(name in key for key in report.metrics)]:
        lack = f"There is no {' or '.join(absent)} without both true matches and pairs of different identities"
        warnings.append(COVEWarning(f"{lack}, so each is given as its worst."))
    if not any(figures[far_key(each.far)] for each in rules):
        warnings += map(COVEWarning, remarks.tie_notes(measured))
    elif not inputs.rows.embeddings.has_own_ids:  # equal rows may then be one sample that came twice
        warnings += map(InputWarning, remarks.copy_notes(protocol))
    reachable_far = min(protocol.reachable or protocol.defaults_in_reach, default=None)
    return Outcome(figures, warnings, no_tars | no_dirs, reachable_far, report)


def failed_epoch(error: ValueError, settings: Settings, *, is_permanent: bool = True) -> Outcome:
    """Return the outcome of an epoch that cannot be evaluated. If `is_permanent`, no later epoch can be either."""
    figures = _worst_figures(settings)
    others = ", and every other figure as its worst" if settings.fpir or settings.metrics else ""
    warning = GuaranteeWarning(f"{error} The TAR is given as 0{others}.")
    return Outcome(figures, [warning], dict.fromkeys(figures, str(error)) if is_permanent else {})


def _worst_figures(settings: Settings) -> dict[str, float]:
    return {key: 1.0 if mode == "min" else 0.0 for key, mode in monitor_modes(settings).items()}


def _evaluate(inputs: Inputs, settings: Settings, effort: Effort, device: torch.device) -> tuple[Evaluation, str]:
    """Also return why the search was left out, if it was. A gallery that cannot be filled must not cost the TAR."""
    try:
        return make_report(inputs, settings, effort, device), ""
    except ValueError as error:
        if not settings.fpir:
            raise
        return make_report(inputs, _without_search(settings), effort, device), str(error)


def _without_search(settings: Settings) -> Settings:
    return replace(settings, fpir=None, gallery_size=None)


def _fails_with_any_embeddings(data: RowsByRole, settings: Settings) -> bool:
    """Whether the labels alone rule out an evaluation, so that better weights will not help."""
    made_up = {}
    for role, rows in data.present().items():
        values = hashing.generator("stand-ins", role).integers(1, 1000, (len(rows), 8), dtype=np.int16)
        made_up[role] = replace(rows, vectors=torch.from_numpy(values))
    try:
        Protocol(RowsByRole(**made_up), _without_search(settings))
    except ValueError:
        return True
    return False


def _blank_label_warnings(rows: Rows) -> list[COVEWarning]:
    return [
        InputWarning(f"{count:,} rows have blank `{name}`, which count as one label. Fill them in, or leave it out.")
        for name, labels in rows.labels.items()
        if name != "identities" and labels and (count := labels.count(""))
    ]

"""Scoring inside a training loop, where unusable data must give a reason and not an exception."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import numpy as np
import torch

from cove_lightning.core import devices, hashing, options
from cove_lightning.core.labels import as_labels
from cove_lightning.core.rows import Rows, label_columns_in
from cove_lightning.core.rules import RULES
from cove_lightning.core.scoring import exact
from cove_lightning.core.warning_classes import COVEWarning, GuaranteeWarning, InputWarning
from cove_lightning.evaluation import remarks
from cove_lightning.evaluation.measurements import Measurements
from cove_lightning.evaluation.measuring import measure, measure_tar
from cove_lightning.evaluation.protocol import Protocol, RowsByRole
from cove_lightning.evaluation.score_trial import with_score_trial
from cove_lightning.evaluation.settings import Settings
from cove_lightning.evaluation.summary import summarise
from cove_lightning.report.figures import far_key
from cove_lightning.report.report import Report

# The other figures are shares of what is right. These two are errors, and 1 is the worst of both.
_LOWER_IS_BETTER = ("eer", "min_dcf")
_PLAIN = "plain_"


class Effort(Enum):
    """How much of an evaluation is paid for."""

    TAR = auto()  # no report
    EPOCH = auto()  # the report of an epoch of training, with a thinly measured FAR and no trial of another score
    FULL = auto()


@dataclass(frozen=True)
class Outcome:
    """A finite TAR for every FAR, and what to warn of.

    Attributes:
        unreachable: Why each figure is missing that no weights could give on these labels, by the end of its key.
        in_reach: The smallest FAR in reach among those asked for, or else among the default ones.
        others: The figures other than guaranteed TARs that the data allows, by the end of their keys.
    """

    tars: dict[float, float]
    warnings: list[COVEWarning]
    unreachable: dict[str, str]
    in_reach: float | None = None
    report: Report | None = None
    others: dict[str, float] = field(default_factory=dict)

    def values(self, settings: Settings) -> dict[str, float]:
        """Each figure to log. One that the data does not allow is at its worst, so that it picks no epoch."""
        known = {far_key(far): tar for far, tar in self.tars.items()} | self.others
        return {name: known.get(name, float(mode == "min")) for name, mode in figures(settings).items()}


def figures(settings: Settings) -> dict[str, str]:
    """The end of each key that the callback logs, with the mode in which to monitor it."""
    tars = list(map(far_key, settings.far or ()))
    standard = [name for name in settings.metrics if name != "tar"]
    plain_tars = [_PLAIN + key for key in tars if "tar" in settings.metrics]
    names = (*tars, *map(_dir_key, settings.fpir or ()), *standard, *plain_tars)
    return {name: "min" if name in _LOWER_IS_BETTER else "max" for name in names}


def _dir_key(fpir: float) -> str:
    return far_key(fpir).replace("tar_far", "dir_fpir")


def check_rule(name: str, settings: Settings) -> Settings:
    """The settings, with the rule whose TAR is to be given among their rules. It must be one with a proof."""
    options.check_choice("rule", name, [each.name for each in RULES.values() if each.valid])
    return replace(settings, rules=(*settings.rules, name))


def rows_among(values: Mapping[str, Any]) -> Rows:
    """A batch's rows. A missing or damaged label is kept, to be judged with the whole epoch's."""
    given = label_columns_in(values)
    lists = {name: each for name, each in given.items() if each is not None and not isinstance(each, str)}
    matrix = exact.as_matrix(_without_spare_axes(values["embeddings"], given["identities"]))
    for name, each in lists.items():
        labels = as_labels(each, name, len(matrix), allow_missing=True)
        # Half of a character, as in a file name that is not UTF-8, could not be written to a checkpoint.
        given[name] = [
            label if label.isascii() else label.encode(errors="backslashreplace").decode() for label in labels
        ]
    return Rows.from_embeddings(matrix, **given)


def _without_spare_axes(embeddings: Any, identities: Any) -> Any:
    """Embeddings as `(batch, width)`, where a model left axes of one or squeezed a batch of one row."""
    shape = tuple(getattr(embeddings, "shape", ()))
    if len(shape) == 1 and np.prod(np.shape(identities)) == 1:
        return embeddings[None]
    if len(shape) > 2 and np.prod(shape[1:]) == max(shape[1:]):
        return embeddings.reshape(shape[0], max(shape[1:]))
    return embeddings


def _blanks(rows: Rows) -> list[str]:
    return [
        f"{count:,} rows have blank `{name}`, which count as one and the same. Fill them in, or leave `{name}` out."
        for name, labels in rows.labels.items()
        if name != "identities" and labels and (count := labels.count(""))
    ]


def score(
    data: Callable[[], RowsByRole],
    settings: Settings,
    rule: str,
    effort: Effort,
    device: torch.device,
    *,
    has_ids: bool,
) -> Outcome:
    """Evaluate on a module's device. Without the user's ids, equal rows may be repeats."""
    try:
        rows = data()
    except ValueError as error:
        return _failed(error, settings, is_of_labels=True)
    return devices.run_scoring(device, lambda chosen: _scored(rows.to(chosen), settings, rule, effort, has_ids))


def _failed(error: ValueError, settings: Settings, *, is_of_labels: bool) -> Outcome:
    rest = ", and every other figure as its worst" if settings.fpir or settings.metrics else ""
    warning = GuaranteeWarning(f"{error} The TAR is given as 0{rest}.")
    unreachable = dict.fromkeys(figures(settings), str(error)) if is_of_labels else {}
    return Outcome(dict.fromkeys(settings.far or (), 0.0), [warning], unreachable)


def _fails_with_any_embeddings(data: RowsByRole, settings: Settings) -> bool:
    """Whether the labels alone allow no evaluation, so that no later epoch will have one either."""
    made_up = {}
    for role, rows in data.present().items():
        values = hashing.generator("stand-ins", role).integers(1, 1000, (len(rows), 8), dtype=np.int16)
        made_up[role] = replace(rows, vectors=torch.from_numpy(values))
    try:
        _protocol(RowsByRole(**made_up), settings, in_training=True)
    except ValueError:
        return True
    return False


def _scored(rows: RowsByRole, settings: Settings, rule: str, effort: Effort, has_ids: bool) -> Outcome:
    with_report = effort is not Effort.TAR
    rules = [RULES[rule](settings.guarantee(far)) for far in settings.far or ()]
    try:
        protocol, unfilled = _protocol(rows, settings, effort is Effort.EPOCH)
    except ValueError as error:
        return _failed(error, settings, is_of_labels=_fails_with_any_embeddings(rows, settings))
    measured = measure(protocol) if with_report else measure_tar(protocol, rules)
    tars = {each.far: measured.tar(each) or 0.0 for each in rules}
    no_tars = remarks.missing_tars(protocol, measured, rules)
    no_dirs = dict.fromkeys(settings.fpir or (), unfilled) if unfilled else remarks.missing_dirs(protocol, measured)
    of_labels = (*protocol.intake.doubts, *_blanks(rows.embeddings), *rows.absent(settings.ignore_identities))
    warnings = [
        *map(InputWarning, of_labels),
        *(remark.category(remark.text) for remark in remarks.warnings_of(protocol, measured)),
        *(GuaranteeWarning(f"{why} The TAR is given as 0.") for why in no_tars.values()),
        *(GuaranteeWarning(f"{why} The DIR is given as 0.") for why in dict.fromkeys(no_dirs.values())),
    ]
    others = _others(measured)
    if with_report and (absent := [name for name in settings.metrics if not any(name in key for key in others)]):
        lack = f"There is no {' or '.join(absent)} without both true matches and pairs of different identities"
        warnings.append(COVEWarning(f"{lack}, so each is given as its worst."))
    if not any(tars.values()):
        warnings += map(COVEWarning, remarks.ties(measured))
    elif not has_ids:
        warnings += map(InputWarning, remarks.copies(protocol))
    report = summarise(protocol, measured) if with_report else None
    return Outcome(
        tars=tars,
        warnings=warnings,
        unreachable={far_key(each.far): why for each, why in no_tars.items()}
        | {_dir_key(fpir): why for fpir, why in no_dirs.items()},
        in_reach=min(protocol.reachable or protocol.defaults_in_reach, default=None),
        report=with_score_trial(report, protocol) if report and effort is Effort.FULL else report,
        others=others,
    )


def _protocol(rows: RowsByRole, settings: Settings, in_training: bool) -> tuple[Protocol, str | None]:
    """The protocol, and why it has no search if so. A gallery that cannot be filled must not cost the TAR too."""
    try:
        return Protocol(rows, settings, in_training=in_training), None
    except ValueError as error:
        if not settings.fpir:
            raise
        return Protocol(rows, replace(settings, fpir=None, gallery_size=None), in_training=in_training), str(error)


def _others(measured: Measurements) -> dict[str, float]:
    dirs = {_dir_key(rule.fpir): each.dir.mean or 0.0 for rule, each in measured.searches.items()}
    standard = measured.standard.values if measured.standard else {}
    return dirs | {_PLAIN + key if key.startswith("tar_") else key: value for key, value in standard.items()}

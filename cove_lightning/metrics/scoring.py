"""Scoring inside a training loop, where unusable data must give a reason and not an exception."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from cove_lightning.core import exact, options
from cove_lightning.core.labels import as_labels
from cove_lightning.core.rows import HEADERS, Rows
from cove_lightning.core.rules import RULES
from cove_lightning.evaluation import remarks
from cove_lightning.evaluation.engine.measuring import measure, measure_tar
from cove_lightning.evaluation.protocol import Protocol, RowsByRole
from cove_lightning.evaluation.settings import Settings
from cove_lightning.evaluation.summary import summarise
from cove_lightning.report.report import Report


@dataclass(frozen=True)
class Outcome:
    """A finite TAR for every FAR, and what to warn of.

    Attributes:
        unreachable: The FARs out of reach, each with its explanation.
        in_reach: The smallest FAR in reach among those asked for, or else among the default ones.
    """

    tars: dict[float, float]
    warnings: list[str]
    unreachable: dict[float, str]
    in_reach: float | None = None
    report: Report | None = None


def check_rule(name: str, settings: Settings) -> Settings:
    """The settings, with the rule whose TAR is to be given among their rules. It must be one with a proof."""
    options.choice("rule", name, [each.name for each in RULES.values() if each.valid])
    return replace(settings, rules=(*settings.rules, name))


def rows_among(values: Mapping[str, Any]) -> Rows:
    """A batch's rows. A missing or damaged label is kept, to be judged with the whole epoch's."""
    given = {name: values.get(name) for name in HEADERS}
    lists = {name: each for name, each in given.items() if each is not None and not isinstance(each, str)}
    matrix = exact.as_matrix(values["embeddings"])
    for name, each in lists.items():
        labels = as_labels(each, name, len(matrix), allow_missing=True)
        # Half of a character, as in a file name that is not UTF-8, could not be written to a checkpoint.
        given[name] = [
            label if label.isascii() else label.encode(errors="backslashreplace").decode() for label in labels
        ]
    return Rows.of(matrix, **given)


def _blanks(rows: Rows) -> list[str]:
    return [
        f"{count:,} rows have blank `{name}`, which count as one and the same. Fill them in, or leave `{name}` out."
        for name, labels in rows.labels.items()
        if name != "identities" and labels and (count := labels.count(""))
    ]


def score(
    data: Callable[[], RowsByRole], settings: Settings, rule: str, *, with_report: bool, has_ids: bool
) -> Outcome:
    """Evaluate. Without a report, only the TAR is paid for. Without the user's ids, equal rows may be repeats."""
    rules = [RULES[rule](settings.guarantee(far)) for far in settings.far or ()]
    try:
        rows = data()
        protocol = Protocol(rows, settings)
    except ValueError as error:
        return Outcome({each.far: 0.0 for each in rules}, [f"{error} The TAR is given as 0."], {})
    measured = measure(protocol) if with_report else measure_tar(protocol, rules)
    tars = {each.far: measured.tar(each) or 0.0 for each in rules}
    missing = {
        each: f"{why} The TAR is given as 0." for each, why in remarks.missing_tars(protocol, measured, rules).items()
    }
    warnings = [*protocol.intake.label_warnings, *_blanks(rows.embeddings), *remarks.warnings_of(protocol, measured)]
    warnings += [reason for each, reason in missing.items() if each in protocol.rules]
    if not any(tars.values()):
        warnings += remarks.ties(measured)
    elif not has_ids:
        warnings += remarks.copies(protocol)
    return Outcome(
        tars=tars,
        warnings=warnings,
        unreachable={each.far: reason for each, reason in missing.items() if each not in protocol.rules},
        in_reach=min(protocol.reachable or protocol.defaults_in_reach, default=None),
        report=summarise(protocol, measured) if with_report else None,
    )

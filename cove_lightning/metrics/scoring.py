"""Scoring inside a training loop, where unusable data must give a reason and not an exception."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from cove_lightning.core import options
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


def score(data: Callable[[], RowsByRole], settings: Settings, rule: str, *, with_report: bool) -> Outcome:
    """Evaluate. Without a report, only the TAR is paid for."""
    rules = [RULES[rule](settings.guarantee(far)) for far in settings.far or ()]
    try:
        protocol = Protocol(data(), settings)
    except ValueError as error:
        return Outcome({each.far: 0.0 for each in rules}, [f"{error} The TAR is given as 0."], {})
    measured = measure(protocol) if with_report else measure_tar(protocol, rules)
    tars = {each.far: measured.tar(each) or 0.0 for each in rules}
    missing = {
        each: f"{why} The TAR is given as 0." for each, why in remarks.missing_tars(protocol, measured, rules).items()
    }
    warnings = [*protocol.intake.label_warnings, *remarks.warnings_of(protocol, measured)]
    warnings += [reason for each, reason in missing.items() if each in protocol.rules]
    warnings += remarks.ties(measured) if not any(tars.values()) else []
    return Outcome(
        tars=tars,
        warnings=warnings,
        unreachable={each.far: reason for each, reason in missing.items() if each not in protocol.rules},
        in_reach=min(protocol.reachable or protocol.defaults_in_reach, default=None),
        report=summarise(protocol, measured) if with_report else None,
    )

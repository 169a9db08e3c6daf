"""Scoring inside a training loop, where unusable data must give a reason and not an exception."""

from collections.abc import Callable
from dataclasses import dataclass

from cove_lightning.evaluation import remarks
from cove_lightning.evaluation.engine.loop import measure, measure_tar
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


def score(data: Callable[[], RowsByRole], settings: Settings, *, with_report: bool) -> Outcome:
    """Evaluate. Without a report, only the TAR is paid for."""
    fars = settings.far or ()
    try:
        protocol = Protocol(data(), settings)
    except ValueError as error:
        return Outcome(dict.fromkeys(fars, 0.0), [f"{error} The TAR is given as 0."], {})
    measured = measure(protocol) if with_report else measure_tar(protocol)
    tars = {far: measured.tar(settings.cove(far)) or 0.0 for far in fars}
    missing = {far: f"{why} The TAR is given as 0." for far, why in remarks.missing_tars(protocol, measured).items()}
    warnings = remarks.warnings_of(protocol, measured)
    warnings += [reason for far, reason in missing.items() if far in protocol.reachable]
    warnings += remarks.ties(measured) if not any(tars.values()) else []
    return Outcome(
        tars=tars,
        warnings=warnings,
        unreachable={far: reason for far, reason in missing.items() if far not in protocol.reachable},
        in_reach=min(protocol.reachable or settings.defaults_in_reach(protocol.shape), default=None),
        report=summarise(protocol, measured) if with_report else None,
    )

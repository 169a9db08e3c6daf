"""Scoring inside a training loop, where unusable data must give a reason and not an exception."""

from collections.abc import Callable
from dataclasses import dataclass

from cove_lightning.evaluation import remarks
from cove_lightning.evaluation.engine import Engine
from cove_lightning.evaluation.protocol import Pools, Protocol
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


def score(pools: Callable[[], Pools], settings: Settings, *, with_report: bool) -> Outcome:
    """Evaluate. Without a report, only the TAR is paid for."""
    try:
        protocol = Protocol(pools(), settings)
    except ValueError as error:
        return Outcome(dict.fromkeys(settings.far, 0.0), [f"{error} The TAR is given as 0."], {})
    engine = Engine(protocol, measure_far=with_report)
    report = summarise(engine) if with_report else None
    tars = {far: engine.tar(far) or 0.0 for far in settings.far}
    missing = {far: f"{reason} The TAR is given as 0." for far, reason in remarks.missing_tars(engine).items()}
    warnings = [*(report.warnings if report else remarks.repeats(protocol))]
    warnings += [reason for far, reason in missing.items() if far in engine.reachable]
    warnings += remarks.ties(engine) if not any(tars.values()) else []
    return Outcome(
        tars=tars,
        warnings=warnings,
        unreachable={far: reason for far, reason in missing.items() if far not in engine.reachable},
        in_reach=min(engine.reachable or settings.defaults_in_reach(protocol.size), default=None),
        report=report,
    )

"""From measurements to a report."""

import platform
from dataclasses import fields
from importlib.metadata import version
from typing import Any

import numpy as np

from cove_lightning.core.rules import Rule
from cove_lightning.evaluation import remarks
from cove_lightning.evaluation.diagnostics import diagnose
from cove_lightning.evaluation.measurements import Figures, Measurements
from cove_lightning.evaluation.protocol import Protocol
from cove_lightning.report.records import Counts, Result, Setup
from cove_lightning.report.report import Report


def summarise(protocol: Protocol, measured: Measurements) -> Report:
    """The report of an evaluation."""
    rules = [rule for far in protocol.fars for rule in protocol.settings.rules_at(far)]
    recorded: dict[str, Any] = {each.name: getattr(protocol.settings, each.name) for each in fields(Setup)}
    recorded["num_calibration"] = protocol.size
    return Report(
        settings=Setup(**recorded),
        counts=_counts(protocol),
        results=[_result(protocol, rule, measured.figures.get(rule)) for rule in rules],
        groups=measured.groups,
        diagnostics=diagnose(protocol, measured),
        shift_p_value=measured.shift_p_value,
        warnings=remarks.warnings_of(protocol, measured),
        notes=remarks.notes_of(protocol, measured),
        versions={"python": platform.python_version()}
        | {name: version(name) for name in ("cove-lightning", "torch", "numpy")},
    )


def _counts(protocol: Protocol) -> Counts:
    population = protocol.population
    return Counts(
        samples=len(population),
        identities=len(population.names),
        width=population.vectors.shape[1],
        calibration_identities=len(protocol.calibrating),
        trial_identities=len(protocol.tried),
        cohort_identities=protocol.cohort_identities,
        cohort_units=len(protocol.cohort),
    )


def _result(protocol: Protocol, rule: Rule, figures: Figures | None) -> Result:
    level = rule.yardstick.level(protocol.shape)
    measured: dict[str, Any] = {}
    if figures:
        for name, rate in (("tar", figures.tar), ("measured_far", figures.far)):
            measured |= {
                name: rate.mean,
                f"{name}_error": rate.error,
                f"{name}_spread": rate.spread,
                f"{name}_by_draw": [None if np.isnan(value) else value for value in rate.by_draw.tolist()],
            }
        measured |= {
            "share_over_level": figures.far.share_over(level),
            "share_over_far": figures.far.share_over(rule.far),
            "sampled": figures.sampled,
        }
    return Result(
        rule=rule.name,
        far=rule.far,
        level=level,
        budget=rule.yardstick.budget(protocol.shape),
        reachable=figures is not None,
        promise=rule.promise,
        identities_needed=rule.identities_needed(),
        **measured,
    )

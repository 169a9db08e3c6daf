"""Building a report from the engine's measurements."""

import platform
from collections import Counter
from dataclasses import fields, replace
from importlib.metadata import version
from statistics import fmean, median_low
from typing import Any

import numpy as np
from scipy.special import stdtrit

from cove_lightning.core import hashing
from cove_lightning.core.options import MAX_COHORT
from cove_lightning.core.rules import Rule
from cove_lightning.evaluation import remarks
from cove_lightning.evaluation.calibration_cells import Cell
from cove_lightning.evaluation.grouping import Grouping
from cove_lightning.evaluation.inputs import Origin
from cove_lightning.evaluation.measurements import Figures, Measurements, Rate
from cove_lightning.evaluation.protocol import Protocol
from cove_lightning.evaluation.search.galleries import Search
from cove_lightning.evaluation.settings import LIST_OPTIONS, Settings
from cove_lightning.evaluation.standard.trial_list import TrialList
from cove_lightning.report.figures import COVERAGE
from cove_lightning.report.records import CellResult, Code, Counts, Fingerprint, Result, ScoreTrial, SearchResult, Setup
from cove_lightning.report.report import Report


def result_rows(protocol: Protocol, measured: Measurements) -> list[Result]:
    """Return a result for each rule at each FAR."""
    return [
        Result(**_result_fields(protocol, protocol.calibrated, rule, measured.figures.get(rule)))
        for rule in protocol.asked
    ]


def summarise(
    protocol: Protocol, measured: Measurements, origin: Origin, results: list[Result], score_trial: ScoreTrial | None
) -> Report:
    """Build the report of an evaluation with identities. `results` are its `result_rows`."""
    settings, population, search = protocol.settings, protocol.population, protocol.search
    sessions = population.session is not None
    setup = _setup(settings, two_sided=population.two_sided, across_sessions=sessions, num_calibration=protocol.size)
    warned = list(remarks.coded_warnings(protocol, measured))
    notes = remarks.report_notes(protocol, measured)
    if origin.overlap:
        warned.append((Code.OVERLAP, str(origin.overlap)))
    elif origin.overlap is not None:
        # The pages have a sentence of their own for identities that picked the checkpoint.
        notes.append(str(replace(origin.overlap, validated=None)))
    return _report(
        setup,
        measured,
        origin,
        counts=_counts(protocol),
        fingerprint=Fingerprint(_labels_hash(protocol), hashing.short_hash(setup.protocol)),
        results=results,
        cells=[
            _cell_row(protocol, name, cell, rule, measured.cells.get(name, {}).get(rule))
            for name, cell in (protocol.grouping.within if protocol.grouping else {}).items()
            for rule in protocol.asked
        ],
        searches=[_search_row(search, fpir, measured) for fpir in settings.fpir or ()] if search else [],
        search_curve=sorted(
            (rule.fpir, each.dir.mean) for rule, each in measured.searches.items() if each.dir.mean is not None
        ),
        score_trial=score_trial,
        warnings=[text for _, text in warned],
        warning_codes=[code.value for code, _ in warned],
        data_warnings=[*protocol.intake.doubts, *origin.doubts],
        notes=notes,
    )


def summarise_trial_list(trials: TrialList, settings: Settings, measured: Measurements, origin: Origin) -> Report:
    """Build the report of a trial list whose identities are not known."""
    used = Settings.from_mapping({name: getattr(settings, name) for name in LIST_OPTIONS})
    setup = _setup(used, num_calibration=0, draws=0)
    cohort = trials.cohort.identities if trials.cohort else []
    counts = Counts(
        samples=len(trials.vectors),
        identities=0,
        width=trials.vectors.shape[1],
        calibration_identities=0,
        trial_identities=0,
        cohort_identities=len(set(cohort)),
        cohort_units=min(len(cohort), MAX_COHORT),
    )
    notes = remarks.trial_list_notes(settings, int((~trials.same).sum()))
    doubts = list(origin.doubts)
    return _report(setup, measured, origin, counts=counts, results=[], warnings=[], data_warnings=doubts, notes=notes)


def _report(setup: Setup, measured: Measurements, origin: Origin, **other_fields: Any) -> Report:
    """Build a report. This is the one place where an evaluation makes one."""
    picked_checkpoint = None if origin.overlap is None else origin.overlap.picked_checkpoint
    libraries = {name: version(name) for name in ("cove-lightning", "torch", "numpy")}
    return Report(
        format_version=setup.format_needed,
        settings=setup,
        encoder=origin.encoder,
        checkpoint=origin.checkpoint,
        layer_hashes=list(origin.layer_hashes),
        data=origin.data,
        picked_checkpoint=origin.in_fit or picked_checkpoint,
        metrics=measured.standard.values if measured.standard else {},
        metric_counts=measured.standard.counts if measured.standard else None,
        cmc=measured.standard.cmc if measured.standard else [],
        copy_share=measured.copy_share,
        trials=measured.listed,
        separation=measured.separation,
        mistakes=measured.mistakes,
        groups=measured.groups,
        diagnostics=measured.diagnostics,
        shift_p_value=measured.shift_p_value,
        versions={"python": platform.python_version(), **libraries},
        **other_fields,
    )


def _setup(settings: Settings, **known: Any) -> Setup:
    recorded: dict[str, Any] = vars(settings) | known | {"ignore_identities": list(settings.ignore_identities or ())}
    return Setup(**{each.name: recorded[each.name] for each in fields(Setup) if each.name in recorded})


def _labels_hash(protocol: Protocol) -> str:
    """Hash every sample's role and labels. Sample ids are left out, since they depend on how the data was read."""
    keys = []
    for role, rows in protocol.rows_by_role.items():
        columns = [each for name, each in rows.labels.items() if each and name != "sample_ids"]
        # Rows that repeat a sample id count once, as they do in the figures.
        if rows.sample_ids and len(set(rows.sample_ids)) < len(rows):
            counts = Counter(sample[:-1] for sample in set(zip(*columns, rows.sample_ids, strict=True)))
        else:
            counts = Counter(zip(*columns, strict=True))
        keys.append(hashing.derive_keys(hashing.text_keys(map(ascii, counts.items())), role))
    return f"{np.concatenate(keys).sum():016x}"


def _counts(protocol: Protocol) -> Counts:
    population = protocol.population
    return Counts(
        samples=protocol.intake.samples,
        identities=len(population.names),
        width=population.vectors.shape[1],
        calibration_identities=len(protocol.calibrating),
        trial_identities=len(protocol.tried),
        cohort_identities=protocol.cohort_identities,
        cohort_units=len(protocol.cohort),
    )


def _cell_row(protocol: Protocol, name: str, cell: Cell, rule: Rule, figures: Figures | None) -> CellResult:
    row = _result_fields(protocol, cell, rule, figures) | {"reachable": cell.reaches(rule.yardstick)}
    # Each draw's figure for each of thousands of groups would swell the report.
    brief: dict[str, Any] = {key: value for key, value in row.items() if not key.endswith("_by_draw")}
    return CellResult(group=name, identities=len(cell.tried), num_calibration=cell.shape.size, **brief)


def _result_fields(
    protocol: Protocol, calibrated: Cell | Grouping, rule: Rule, figures: Figures | None
) -> dict[str, Any]:
    level = calibrated.level(rule.yardstick)
    measured: dict[str, Any] = {}
    if figures:
        for name, rate in (("tar", figures.tar), ("measured_far", figures.far)):
            measured |= {
                name: rate.mean,
                f"{name}_error": rate.error,
                f"{name}_spread": rate.spread,
                f"{name}_by_draw": _by_draw(rate),
            }
        measured |= _tar_interval(figures) | {
            "share_over_level": figures.far.share_over(level),
            "share_over_far": figures.far.share_over(rule.far),
            "sampled": figures.sampled,
        }
    return measured | {
        "rule": rule.name,
        "far": rule.far,
        "level": level,
        "budget": calibrated.budget(rule.yardstick),
        "reachable": figures is not None,
        "promise": rule.promise,
        "identities_needed": rule.identities_needed(protocol.population.two_sided),
    }


def _tar_interval(figures: Figures) -> dict[str, float]:
    """Return a result's `tar_population_error`, `tar_low` and `tar_high`. They need two draws and two identities."""
    tar, spread, varied = figures.tar.mean, figures.tar.spread, figures.variation
    if tar is None or spread is None or varied is None or varied.identities < 2:
        return {}
    draws = int(np.isfinite(figures.tar.by_draw).sum())
    parts = np.array([varied.error**2, spread**2 / draws])
    freedoms = np.array([varied.freedom, draws - 1])
    variance = float(parts.sum())
    # Wilson's interval, on as many independent trials as would give this variance. Where all identities agree, the
    # variance says nothing, and each counts as one trial.
    trials, freedom = float(varied.identities), float(varied.identities - 1)
    if variance > 0 and 0 < tar < 1:
        trials, freedom = tar * (1 - tar) / variance, 1 / float(np.sum((parts / variance) ** 2 / freedoms))
    pull = float(stdtrit(freedom, (1 + COVERAGE) / 2)) ** 2 / trials
    centre = (tar + pull / 2) / (1 + pull)
    reach = (pull * tar * (1 - tar) + pull**2 / 4) ** 0.5 / (1 + pull)
    return {
        "tar_population_error": variance**0.5,
        "tar_low": min(max(centre - reach, 0.0), tar),
        "tar_high": max(min(centre + reach, 1.0), tar),
    }


def _search_row(search: Search, fpir: float, measured: Measurements) -> SearchResult:
    rule = search.rule(fpir)
    sizes = [len(draw.calibrating[: rule.most_counted]) for draw in search.draws]
    figures = measured.searches.get(rule)
    found: dict[str, Any] = {}
    if figures:
        for name, rate in (("dir", figures.dir), ("measured_fpir", figures.fpir)):
            found |= {name: rate.mean, f"{name}_error": rate.error, f"{name}_by_draw": _by_draw(rate)}
        found |= {
            "wrong_match": figures.wrong_match.mean,
            "share_over_fpir": figures.fpir.share_over(fpir),
            "sampled": figures.sampled,
        }
    return SearchResult(
        fpir=fpir,
        gallery_size=search.size,
        calibrated_on=rule.name,
        num_calibration=median_low(sizes),
        level=min(fmean(map(rule.level, sizes)), fpir),
        budget=rule.budget(median_low(sizes)),
        reachable=figures is not None,
        promise=rule.promise,
        identities_needed=rule.identities_needed(),
        **found,
    )


def _by_draw(rate: Rate) -> list[float | None]:
    return [None if np.isnan(value) else value for value in rate.by_draw.clip(0, 1).tolist()]

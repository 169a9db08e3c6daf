"""From an engine's figures to a report."""

import platform
from importlib.metadata import version

import numpy as np

from cove_lightning.core.rules import THRESHOLD_RULES, promise
from cove_lightning.evaluation import remarks
from cove_lightning.evaluation.diagnostics import diagnose
from cove_lightning.evaluation.engine import Engine
from cove_lightning.evaluation.protocol import Protocol
from cove_lightning.report.records import Counts, Result, Setup
from cove_lightning.report.report import Report


def summarise(engine: Engine) -> Report:
    """The report of an engine that measured the FAR."""
    protocol, settings = engine.protocol, engine.protocol.settings
    shift_p_value = remarks.shift_p_value(protocol)
    return Report(
        settings=_setup(protocol),
        counts=_counts(protocol),
        results=[_result(engine, rule, far) for far in protocol.fars for rule in settings.rules],
        groups=[
            row for far, tally in engine.group_tallies.items() for row in tally.results(far, engine.series["cove", far])
        ],
        diagnostics=diagnose(engine) if settings.diagnostics and engine.reachable else None,
        shift_p_value=shift_p_value,
        warnings=[*remarks.over_level(engine), *remarks.shift_warning(shift_p_value), *remarks.repeats(protocol)],
        notes=[
            *dict.fromkeys(remarks.missing_tars(engine).values()),
            *remarks.ties(engine),
            *remarks.copies(protocol),
            *_sampling(engine),
        ],
        versions={"python": platform.python_version()}
        | {name: version(name) for name in ("cove-lightning", "torch", "numpy")},
    )


def _setup(protocol: Protocol) -> Setup:
    settings = protocol.settings
    return Setup(
        score=settings.score,
        split=settings.split,
        num_calibration=protocol.size,
        draws=settings.draws,
        seed=settings.seed,
        confidence=settings.confidence,
        probe_in_calibration=settings.probe_in_calibration,
        cohort=settings.cohort,
        cohort_top_k=settings.cohort_top_k,
    )


def _counts(protocol: Protocol) -> Counts:
    samples = protocol.samples
    return Counts(
        samples=len(samples),
        identities=len(samples.names),
        width=samples.vectors.shape[1],
        calibration_identities=len(protocol.calibrating),
        trial_identities=len(protocol.tried),
        cohort_identities=protocol.cohort_identities,
        cohort_units=len(protocol.cohort),
    )


def _result(engine: Engine, rule: str, far: float) -> Result:
    size, guarantee = engine.protocol.size, engine.protocol.settings.guarantee(far)
    compared = THRESHOLD_RULES.get(rule)
    row = {
        "rule": rule,
        "far": far,
        "level": guarantee.level(size),
        "budget": guarantee.budget(size),
        "reachable": far in engine.reachable,
        "promise": promise(rule, guarantee.confidence),
        "identities_needed": compared.identities_needed(far) if compared else guarantee.identities_needed(),
    }
    if series := engine.series.get((rule, far)):
        for name, estimate, by_draw in (
            ("tar", series.tar_estimate(), series.tar),
            ("measured_far", series.far_estimate(), series.far),
        ):
            row |= {
                name: estimate.mean,
                f"{name}_error": estimate.error,
                f"{name}_spread": estimate.spread,
                f"{name}_by_draw": [None if np.isnan(value) else value for value in by_draw.tolist()],
            }
        row |= {
            "share_over_level": series.share_over(guarantee.level(size)),
            "share_over_far": series.share_over(far),
            "sampled": series.sampled or (rule == "oracle" and _oracle_sampled(engine, far)),
        }
    return Result(**row)  # type: ignore[arg-type]


def _oracle_sampled(engine: Engine, far: float) -> bool:
    assert engine.ladder is not None
    return engine.ladder.holding(far, engine.protocol.settings.guarantee(far).level(engine.protocol.size)).sampled


def _sampling(engine: Engine) -> list[str]:
    """What was sampled, if anything."""
    if not engine.reachable:
        return []
    genuine, total = engine.genuine, int(engine.protocol.samples.counts[engine.protocol.tried].sum())
    parts = []
    if genuine.sampled:
        parts.append(
            f"genuine trials use {len(genuine.units):,} samples of {len(genuine.members):,} identities, "
            f"at most {genuine.kept.max()} of each"
        )
    for far in engine.reachable:
        pools = {pool for (_, at), series in engine.series.items() if at == far for pool in series.pools}
        if any(pool.sampled for pool in pools):
            sizes = sorted({len(pool.units) for pool in pools})
            span = f"{sizes[0]:,}" + (f" to {sizes[-1]:,}" if sizes[1:] else "")
            parts.append(f"impostor trials at FAR {far:g} use {span} samples")
    text = (
        f"Trials were sampled from {total:,} samples: {'; '.join(parts)}. Ranks are exact, means are unbiased and "
        "their errors count the sampling. The oracle, the spreads and the shares of draws are approximate."
    )
    return [text] if parts else []

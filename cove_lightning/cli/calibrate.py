"""`cove calibrate`."""

from cove_lightning.cli import console
from cove_lightning.core.rules import Cove
from cove_lightning.evaluation.settings import DEFAULT_FARS
from cove_lightning.report.render import guarantee
from cove_lightning.report.render.elements import MISSING, Block, TableBlock, Text, count_text, far_text, rate_text
from cove_lightning.verifier import storage, threshold
from cove_lightning.verifier.verifier import Verifier
from cove_lightning.workflows.calibrating import HELD_BACK, Calibrated, calibrate
from cove_lightning.workflows.requests import Calibrating

LEVEL = "The level bounds the mean FAR, and can be well under the FAR that you ask for."
FIXED_THRESHOLD = "The verifier works without a fixed threshold, which is for systems that only compare cosines."


def run(options: Calibrating) -> int:
    """Save a verifier, and say what it can promise."""
    if (done := calibrate(options, console.FEEDBACK)) is None:
        return 0
    console.show(_describe(done, options))
    console.say(
        f"Saved the verifier in {done.folder}. {storage.ROLES} lists each identity's role, and is never pushed."
    )
    if promise := done.verifier.promise:
        console.say(f"It remembers its promise of {promise}, by the rule {promise.rule}, so cove verify needs no FAR.")
    elif options.confidence is not None:
        console.say(
            f"Warning: a confidence is stored only with a single `far`. Give `confidence={options.confidence}` to cove "
            "verify too."
        )
    return 0


def _describe(done: Calibrated, options: Calibrating) -> list[Block]:
    verifier, cells = done.verifier, done.verifier._cells
    shapes = [cells.set_of((name, name)).shape for name in cells.names] or [cells.whole.shape]
    in_reach = [far for far in DEFAULT_FARS if any(map(options.settings.cove(far).reaches, shapes))]
    rules = [options.settings.cove(far) for far in options.far or in_reach or DEFAULT_FARS[:1]]
    rules = [verifier._rule(None, None, None)] if verifier.promise else rules
    counts = ", ".join(f"{len(set(part.identities)):,} {role}" for role, part in done.parts.items())
    return [
        Text(f"Identities: {counts}.", "title"),
        _by_group(verifier, rules) if cells.names else _by_far(verifier, rules, options.gallery_size),
        guarantee.promise(verifier.num_calibration, options.confidence, per_group=options.per_group),
        Text(LEVEL if cells.names else f"{LEVEL} {FIXED_THRESHOLD}", "note"),
        *guarantee.layout(two_sided=cells.whole.shape.two_sided, template_size=verifier.template_size),
        Text(
            "Calibration and cohort identities must not be enrolled, nor be those that trained or chose the encoder. "
            + ("Those held back may be enrolled." if HELD_BACK in done.parts else "Use --hold-back to keep some out."),
            "warning",
        ),
    ]


def _by_far(verifier: Verifier, rules: list[Cove], gallery: int | None) -> TableBlock:
    calibration, rows = verifier._cells.whole, []
    for rule in rules:
        level = rule.level(calibration.shape)
        fixed = f"needs {threshold.identities_needed(rule.guarantee, calibration.shape.two_sided):,} identities"
        if (pairs := threshold.order_of(rule.guarantee, calibration.shape).place) >= 1:
            fixed = threshold.rounded_up(threshold.cosine_threshold(calibration.units, rule.guarantee))
            if pairs < threshold.STEADY_PAIRS:
                steady = threshold.identities_needed(
                    rule.guarantee, calibration.shape.two_sided, threshold.STEADY_PAIRS
                )
                fixed += f" (unsteady under {steady:,} identities)"
        needs = f"needs {rule.identities_needed(calibration.shape.two_sided):,} identities"
        row = [far_text(rule.far), rate_text(level) if level else needs, fixed]
        rows.append(row + ([f"up to {count_text(gallery * rule.far)}" if level else MISSING] if gallery else []))
    return TableBlock(
        ["FAR", "COVE's level", "fixed cosine threshold", *(["false accepts a query"] if gallery else [])], rows
    )


def _by_group(verifier: Verifier, rules: list[Cove]) -> TableBlock:
    rows = []
    for name in verifier._cells.names:
        shape = verifier._cells.set_of((name, name)).shape
        levels = [
            rate_text(rule.level(shape)) if rule.budget(shape) else f"needs {rule.identities_needed(shape.two_sided):,}"
            for rule in rules
        ]
        rows.append([name, f"{shape.size:,}", *levels])
    return TableBlock(["group", "identities", *(f"level at {far_text(rule.far)}" for rule in rules)], rows)

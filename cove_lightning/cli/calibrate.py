"""`cove calibrate`."""

from cove_lightning.cli import console
from cove_lightning.core.shapes import Shape
from cove_lightning.evaluation.settings import DEFAULT_FARS
from cove_lightning.render import guarantee
from cove_lightning.render.blocks import MISSING, Block, Table, Text, count_text, far_text, rate_text
from cove_lightning.verifier import storage, threshold
from cove_lightning.workflows.calibrating import HELD_BACK, Calibrated, calibrate
from cove_lightning.workflows.requests import Calibrating


def run(options: Calibrating) -> int:
    """Save a verifier, and say what it can promise."""
    if (done := calibrate(options, console.FEEDBACK)) is None:
        return 0
    console.show(_describe(done, options))
    console.say(
        f"Saved the verifier in {done.folder}. {storage.ROLES} lists each identity's role, and is never pushed."
    )
    if options.confidence is not None:
        console.say(
            f"Warning: a verifier stores no confidence. Give `confidence={options.confidence}` to cove verify too."
        )
    return 0


def _describe(done: Calibrated, options: Calibrating) -> list[Block]:
    verifier, parts, settings, gallery = done.verifier, done.parts, options.settings, options.gallery_size
    size, rows = verifier.num_calibration, []
    for far in (
        settings.far or [far for far in DEFAULT_FARS if settings.cove(far).reaches(Shape(size))] or DEFAULT_FARS[:1]
    ):
        rule = settings.cove(far)
        level, needed = rule.level(Shape(size)), threshold.identities_needed(rule.guarantee, False)
        fixed = (
            f"needs {needed:,} identities"
            if needed > size
            else threshold.rounded_up(verifier.cosine_threshold(far=far, confidence=settings.confidence))
        )
        row = [
            far_text(far),
            rate_text(level) if level else f"needs {rule.identities_needed():,} identities",
            fixed,
        ]
        rows.append(row + ([f"up to {count_text(gallery * far)}" if level else MISSING] if gallery else []))
    header = ["FAR", "COVE's level", "fixed cosine threshold", *(["false accepts a query"] if gallery else [])]
    counts = ", ".join(f"{len(set(part.identities)):,} {role}" for role, part in parts.items())
    return [
        Text(f"Identities: {counts}.", "title"),
        Table(header, rows),
        guarantee.promise(size, settings.confidence),
        Text(
            "Calibration and cohort identities must not be enrolled, nor be those that trained or chose the encoder. "
            + ("Those held back may be enrolled." if HELD_BACK in parts else "Use --hold-back to keep some out."),
            "warning",
        ),
    ]

"""`cove enroll`."""

from cove_lightning.cli import console
from cove_lightning.gallery.gallery import Gallery
from cove_lightning.report.render import guarantee
from cove_lightning.report.render.elements import Block, TableBlock, Text, rate_text
from cove_lightning.workflows.enrolling import enroll
from cove_lightning.workflows.entry_requests import Enrolling

SHOWN_PAIRS = 10


def run(options: Enrolling) -> int:
    """Save or change a gallery, and say what it promises."""
    if (gallery := enroll(options, console.FEEDBACK)) is None:
        return 0
    console.show(_describe(gallery))
    if options.matches:
        console.say("The known matches must be a random part of all matches, and not the easy ones.")
    console.say(f"Saved the gallery in {options.output}.")
    return 0


def _describe(gallery: Gallery) -> list[Block]:
    calibrated = gallery._contents.calibrated
    title = Text(
        f"Enrolled identities: {len(gallery):,}. Calibrated on {gallery.num_calibration:,} "
        f"{calibrated.rule.calibrates_on}.",
        "title",
    )
    if reason := calibrated.why_unreachable():
        return [title, Text(f"{console.as_flags(reason)} Until then, nothing is matched.", "warning")]
    pairs = gallery.threshold_pairs()
    shown = list(enumerate(pairs, 1))
    shown = shown if len(shown) <= SHOWN_PAIRS else [*shown[: SHOWN_PAIRS - 1], shown[-1]]
    rows = [[each.identity, each.nearest, f"{each.score:.4f}", f"{rank:,}"] for rank, each in shown]
    return [
        title,
        *guarantee.search_promise(calibrated.rule),
        Text("The pairs that set the threshold", "heading"),
        TableBlock(["identity", "nearest other", "score", "rank"], rows, labels=2),
        Text(
            f"A match must beat the last of these scores, which gives a level of {rate_text(gallery.level)}. If a pair "
            "is one thing under two names, give both to --merge, and more probes will be matched.",
            "note",
        ),
    ]

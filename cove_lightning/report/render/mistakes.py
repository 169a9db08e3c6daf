"""Why matches are missed: the scores of both kinds of pair, the pairs at the wrong end of each, and look-alikes."""

from collections.abc import Iterator

from cove_lightning.report.records import Findings, Mistakes, Pair
from cove_lightning.report.render.elements import MISSING, Block, Picture, TableBlock, TableCell, Text, far_text, number

SCORES = Picture(
    "report-scores.png",
    "The scores of true matches and of impostor pairs. True matches left of a threshold are missed. A strict FAR puts "
    "it among the highest impostors, which may be too few to see here.",
)
DET = Picture(
    "report-det.png",
    "The detection error trade-off (DET) on this data, with no guarantee: the stricter the FAR, the more true matches "
    "are missed. Lower is better.",
)
_NUMBERED = (
    "Each sample is shown by its id, with its identity in brackets. Unless the validation step gives sample_ids, the "
    "callback's id is the sample's position in the data set, counted from 0."
)
BRIEF_ROWS = 3
PAGE_ROWS = 10
_NO_MISTAKES = Mistakes(
    false_accepts=[], missed_matches=[], near_identical=[], misfiled=[], zoo_index=None, samples_searched=0
)


def pictures_of(report: Findings) -> list[Picture]:
    """Those of the two plots that the report has something for."""
    found = report.separation
    return [SCORES, *([DET] if any(0 < tar < 1 for tar in found.tars) else [])] if found else []


def _sample_cell(report: Findings, identity: str, sample: str, side: str = "") -> TableCell:
    """A sample as its thumbnail or text where the report has one, and otherwise by name."""
    key = f"{identity}\n{sample}"
    preview = report.previews.get(f"{key}\n{side}") or report.previews.get(key, {})
    if not (shown_as := preview.get("text", sample)):
        return TableCell(f"identity {identity}")
    name = shown_as if f"{shown_as}/".startswith(f"{identity}/") else f"{shown_as} ({identity})"
    return TableCell(name, preview.get("thumbnail"))


def _pair_table(report: Findings, pairs: list[Pair], score: str, header: tuple[str, str] | None = None) -> TableBlock:
    """Pairs side by side. Without a `header`, a probe comes first."""
    sides = ("", "")
    if header is None and report.settings.two_sided:
        sides = ("probe", "reference")
        header = ("probe", "one sample of the template") if report.settings.template_size else sides
    rows: list[list[str | TableCell]] = []
    for pair in pairs:
        named = zip(pair.identities, pair.samples, sides, strict=True)
        rows.append([*(_sample_cell(report, *each) for each in named), f"{pair.score:.4f}"])
    return TableBlock([*(header or ("one sample", "the other")), score], rows, labels=2)


def mistake_blocks(report: Findings, rows: int) -> Iterator[Block]:
    """The worst pairs of each kind. Diagnostics search more samples, so theirs come first."""
    quick = report.mistakes or _NO_MISTAKES
    full = report.diagnostics
    score = report.settings.score
    if pairs := (full and full.worst_pairs) or quick.false_accepts:
        yield Text("The worst false accepts", "heading")
        yield Text("These are the highest-scoring impostor pairs, and so the first to be accepted wrongly.")
        if pairs[0].samples[0].isdecimal() and not report.previews:
            yield Text(_NUMBERED, "note")
        yield _pair_table(report, pairs[:rows], score)
    if pairs := quick.missed_matches:
        yield Text("The worst missed matches", "heading")
        yield Text("These are the lowest-scoring true matches, and so the first to be missed.")
        yield _pair_table(report, pairs[:rows], score)
    count = full.near_identical_count if full else 0
    if count or quick.near_identical or quick.misfiled:
        yield Text("Likely label errors", "heading")
    if full and count:
        yield Text(
            f"Near-identical pairs (cosine over 0.999) under different identities: {count:,}, among "
            f"{full.samples_searched:,} samples. They outrank true matches, and so cap the TAR at low FARs."
        )
        if pairs := full.near_identical:
            yield _pair_table(report, pairs[:rows], "cosine", ("one sample", "the other"))
    elif pairs := quick.near_identical:
        yield Text("These samples are near-identical (cosine over 0.999), but are labelled as different identities.")
        yield _pair_table(report, pairs[:rows], score)
    if pairs := quick.misfiled:
        yield Text(
            "Each of these samples scores low against every other sample of its identity, and high against several "
            "samples of another. Either its label is wrong, or the encoder misreads it."
        )
        yield _pair_table(report, pairs[:rows], score, ("the sample", "its closest in the other identity"))


def left_out(report: Findings) -> Iterator[Block]:
    """What the page does not show, and how to get it."""
    quick = report.mistakes
    if not quick or not quick.false_accepts:
        if report.separation and report.results:
            yield Text("The worst pairs are left out of this copy, because they name samples.", "note")
        return
    if not report.diagnostics:
        none = " No label error stood out, though errors are hard to see where the scores overlap a lot."
        none = "" if quick.near_identical or quick.misfiled else none
        unnamed = not quick.false_accepts[0].samples[0]
        rows = " It also gives the row of each sample above, since these have no ids." if unnamed else ""
        yield Text(
            f"The worst impostor pairs come from {quick.samples_searched:,} samples, and near-identical pairs were "
            f"looked for only among those.{none} The option diagnostics (--diagnostics) adds a fuller count of such "
            f"pairs, and the samples that resemble many identities, if any FAR is reachable.{rows}",
            "note",
        )
    if not report.previews:
        yield Text("Thumbnails and texts are shown where the command embeds the samples itself.", "note")


def diagnostics_blocks(report: Findings, *, brief: bool) -> Iterator[Block]:
    """The tail and its look-alikes, and in brief the suspect pairs too. Nothing if diagnostics were not asked for."""
    found = report.diagnostics
    shown = BRIEF_ROWS if brief else PAGE_ROWS
    if not found or not found.tails:
        return

    yield Text("Look-alikes", "heading")
    yield Text(
        "A look-alike scores highly against many identities. The zoo index is 0 when there are none; as it grows, the "
        "calibration pairs are worth fewer independent ones, and the FAR varies more between calibration sets."
    )
    rows = []
    for tail in found.tails:
        by_load = {row.load: f"{row.accepted:.0%}" for row in tail.acceptance_by_load}
        figures = [number(tail.zoo_index, ".1f"), f"{tail.pairs:,}", number(tail.effective_pairs, ",.0f")]
        rows.append([far_text(tail.far), *figures, " / ".join(by_load.get(load, MISSING) for load in range(4))])
    yield TableBlock(["FAR", "zoo index", "pairs", "effective pairs", "kept at hub load 0 / 1 / 2 / 3+"], rows)
    yield Text(
        "A pair's hub load is the number of scores between its two samples and the calibration set that are at least "
        "its own score. Kept: of the true matches that the oracle accepts, the share that COVE accepts too.",
        "note",
    )

    # The strictest FAR has too few passing impostors to rank look-alikes by, so take the one nearest 1e-3.
    tail = min(found.tails, key=lambda tail: max(tail.far / 1e-3, 1e-3 / tail.far))
    if tail.hubs:
        worst = [(_sample_cell(report, each.identity, each.sample), f"{each.rate:.2%}") for each in tail.hubs[:shown]]
        yield TableBlock(["worst look-alikes", f"impostors accepted at FAR {far_text(tail.far)}"], worst)
    if brief:
        yield from mistake_blocks(report, shown)

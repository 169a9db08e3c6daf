"""Why matches are missed: the scores of both kinds of pair, and the pairs at the wrong end of each."""

from collections.abc import Iterator
from typing import Any

from cove_lightning.render.blocks import Block, Cell, Picture, Table, Text

Plain = dict[str, Any]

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


def pictures_of(report: Plain) -> list[Picture]:
    """Those of the two plots that the report has something for."""
    found = report["separation"]
    return [SCORES, *([DET] if any(0 < tar < 1 for tar in found["tars"]) else [])] if found else []


def sample_cell(report: Plain, identity: str, sample: str, side: str = "") -> Cell:
    """A sample as its thumbnail or text where the report has one, and otherwise by name."""
    key = f"{identity}\n{sample}"
    preview = report["previews"].get(f"{key}\n{side}") or report["previews"].get(key, {})
    if not (shown_as := preview.get("text", sample)):
        return Cell(f"identity {identity}")
    name = shown_as if f"{shown_as}/".startswith(f"{identity}/") else f"{shown_as} ({identity})"
    return Cell(name, preview.get("thumbnail"))


def pair_table(report: Plain, pairs: list[Plain], score: str, header: tuple[str, str] | None = None) -> Table:
    """Pairs side by side. Without a `header`, a probe comes first."""
    sides = ("", "")
    if header is None and report["settings"]["two_sided"]:
        sides = ("probe", "reference")
        header = ("probe", "one sample of the template") if report["settings"]["template_size"] else sides
    rows: list[list[str | Cell]] = []
    for pair in pairs:
        named = zip(pair["identities"], pair["samples"], sides, strict=True)
        rows.append([*(sample_cell(report, *each) for each in named), f"{pair['score']:.4f}"])
    return Table([*(header or ("one sample", "the other")), score], rows, labels=2)


def mistake_blocks(report: Plain, rows: int) -> Iterator[Block]:
    """The worst pairs of each kind. Diagnostics search more samples, so theirs come first."""
    quick, full, score = report["mistakes"] or {}, report["diagnostics"] or {}, report["settings"]["score"]
    if pairs := full.get("worst_pairs") or quick.get("false_accepts"):
        yield Text("The worst false accepts", "heading")
        yield Text("These are the highest-scoring impostor pairs, and so the first to be accepted wrongly.")
        yield pair_table(report, pairs[:rows], score)
    if pairs := quick.get("missed_matches"):
        yield Text("The worst missed matches", "heading")
        yield Text("These are the lowest-scoring true matches, and so the first to be missed.")
        yield pair_table(report, pairs[:rows], score)
    count = full.get("near_identical_count")
    if count or quick.get("near_identical") or quick.get("misfiled"):
        yield Text("Likely label errors", "heading")
    if count:
        yield Text(
            f"Near-identical pairs (cosine over 0.999) under different identities: {count:,}, among "
            f"{full['samples_searched']:,} samples. They outrank true matches, and so cap the TAR at low FARs."
        )
        if pairs := full["near_identical"]:
            yield pair_table(report, pairs[:rows], "cosine", ("one sample", "the other"))
    elif pairs := quick.get("near_identical"):
        yield Text("These samples are near-identical (cosine over 0.999), but stand under different identities.")
        yield pair_table(report, pairs[:rows], score)
    if pairs := quick.get("misfiled"):
        yield Text(
            "Each of these samples scores low with all of its own identity, and high with several samples of another. "
            "Either its label is wrong, or the encoder misreads it."
        )
        yield pair_table(report, pairs[:rows], score, ("the sample", "its closest in the other identity"))


def left_out(report: Plain) -> Iterator[Block]:
    """What the page does not show, and how to get it."""
    quick = report["mistakes"]
    if not quick or not quick["false_accepts"]:
        if report["separation"] and report["results"]:
            yield Text("The worst pairs are left out of this copy, because they name samples.", "note")
        return
    if not report["diagnostics"]:
        none = ". No label error stood out, though few can where the scores overlap much"
        none = "" if quick["near_identical"] or quick["misfiled"] else none
        unnamed = not quick["false_accepts"][0]["samples"][0]
        rows = " It also gives the row of each sample above, since these have no ids." if unnamed else ""
        yield Text(
            f"The impostor pairs come from {quick['samples_searched']:,} samples{none}. The option diagnostics "
            "(--diagnostics) adds a full count of near-identical pairs, and the samples that resemble many identities, "
            f"wherever a FAR is in reach.{rows}",
            "note",
        )
    if not report["previews"]:
        yield Text("Thumbnails and texts are shown where the command embeds the samples itself.", "note")

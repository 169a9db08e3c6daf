"""A report's diagnostics, as blocks."""

from collections.abc import Iterator
from typing import Any

from cove_lightning.render.blocks import MISSING, Block, Table, Text, far_text, number
from cove_lightning.render.mistakes import mistake_blocks, sample_cell

BRIEF_ROWS = 3
PAGE_ROWS = 10


def diagnostics_blocks(report: dict[str, Any], *, brief: bool) -> Iterator[Block]:
    """The tail and its look-alikes, and in brief the suspect pairs too. Nothing if diagnostics were not asked for."""
    found, shown = report["diagnostics"], BRIEF_ROWS if brief else PAGE_ROWS
    if not found or not found["tails"]:
        return

    yield Text("Look-alikes", "heading")
    yield Text(
        "A look-alike scores highly against many identities. The zoo index is 0 when there are none; as it grows, the "
        "calibration pairs are worth fewer independent ones, and single calibration sets stray further."
    )
    rows = []
    for tail in found["tails"]:
        by_load = {row["load"]: f"{row['accepted']:.0%}" for row in tail["acceptance_by_load"]}
        figures = [number(tail["zoo_index"], ".1f"), f"{tail['pairs']:,}", number(tail["effective_pairs"], ",.0f")]
        rows.append([far_text(tail["far"]), *figures, " / ".join(by_load.get(load, MISSING) for load in range(4))])
    yield Table(["FAR", "zoo index", "pairs", "effective pairs", "kept at hub load 0 / 1 / 2 / 3+"], rows)
    yield Text(
        "A pair's hub load is how many scores between its two samples and the calibration set reach its own. Kept: of "
        "the true matches that the oracle accepts, the share that COVE accepts too.",
        "note",
    )

    # The strictest FAR has too few passing impostors to rank look-alikes by, so take the one nearest 1e-3.
    tail = min(found["tails"], key=lambda tail: max(tail["far"] / 1e-3, 1e-3 / tail["far"]))
    if tail["hubs"]:
        worst = [
            (sample_cell(report, each["identity"], each["sample"]), f"{each['rate']:.2%}")
            for each in tail["hubs"][:shown]
        ]
        yield Table(["worst look-alikes", f"impostors passed at FAR {far_text(tail['far'])}"], worst)
    if brief:
        yield from mistake_blocks(report, shown)

"""A report's diagnostics, as blocks."""

from collections.abc import Iterator
from typing import Any

from cove_lightning.render.blocks import MISSING, Block, Cell, Table, Text, far_text, number

BRIEF_ROWS = 3
PAGE_ROWS = 10


def diagnostics_blocks(report: dict[str, Any], *, brief: bool) -> Iterator[Block]:
    """The tail, its look-alikes and the suspect pairs. Nothing if diagnostics were not asked for."""
    found, shown = report["diagnostics"], BRIEF_ROWS if brief else PAGE_ROWS
    if not found or not found["tails"]:
        return

    def cell(identity: str, sample: str) -> Cell:
        preview = report["previews"].get(f"{identity}\n{sample}", {})
        shown_as = preview.get("text", sample)
        name = shown_as if f"{shown_as}/".startswith(f"{identity}/") else f"{shown_as} ({identity})"
        return Cell(name, preview.get("thumbnail"))

    def pair_table(pairs: list[dict[str, Any]], score: str) -> Table:
        rows = [[*map(cell, pair["identities"], pair["samples"]), f"{pair['score']:.4f}"] for pair in pairs[:shown]]
        return Table(["one sample", "the other", score], rows, labels=2)  # type: ignore[arg-type]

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
    yield Text("Kept: of the genuine pairs that the oracle accepts, the share that COVE accepts too.", "note")

    # The strictest FAR has too few passing impostors to rank look-alikes by, so take the one nearest 1e-3.
    tail = min(found["tails"], key=lambda tail: max(tail["far"] / 1e-3, 1e-3 / tail["far"]))
    if tail["hubs"]:
        worst = [(cell(each["identity"], each["sample"]), f"{each['rate']:.2%}") for each in tail["hubs"][:shown]]
        yield Table(["worst look-alikes", f"impostors passed at FAR {far_text(tail['far'])}"], worst)

    if found["worst_pairs"]:
        yield Text("The highest-scoring impostor pairs", "heading")
        yield pair_table(found["worst_pairs"], report["settings"]["score"])
    if count := found["near_identical_count"]:
        yield Text("Likely label errors", "heading")
        yield Text(
            f"Near-identical pairs (cosine over 0.999) under different identities: {count:,}, among "
            f"{found['samples_searched']:,} samples. They outrank genuine pairs, and so cap the TAR at low FARs."
        )
        if found["near_identical"]:
            yield pair_table(found["near_identical"], "cosine")

"""`cove plan`."""

from collections.abc import Callable, Mapping
from typing import Any

from cove_lightning.cli import console
from cove_lightning.evaluation.planning import PlanRow, plan
from cove_lightning.render.blocks import Table, Text, count_text, far_text, rate_text


def run(chosen: Mapping[str, Any]) -> int:
    """Print the plan."""
    if chosen["confidence"] is not None and chosen["probe_in_calibration"]:
        raise ValueError("`probe_in_calibration` holds only on average, so it cannot take a `confidence`.")
    rows = plan(**{key: value for key, value in chosen.items() if value is not None})
    columns: dict[str, Callable[[PlanRow], str]] = {
        "FAR": lambda row: far_text(row.far),
        "rule": lambda row: row.rule,
        "promise": lambda row: row.promise,
        "identities needed": lambda row: f"{row.identities_needed:,}",
    }
    notes = [
        "These are calibration identities, which must not be enrolled. An evaluation needs twice as many by default."
    ]
    if chosen["num_calibration"] is not None:
        columns["in reach"] = lambda row: "yes" if row.reachable else "no"
        columns["level"] = lambda row: rate_text(row.level or None)
    if chosen["zoo_index"] is not None:
        columns["FAR spread"] = lambda row: rate_text(row.far_spread)
        size = "those identities" if chosen["num_calibration"] else "the fewest identities"
        notes.append(
            f"The spread is about the standard deviation between calibration sets of {size}. The zoo index grows as "
            "the FAR falls."
        )
    if chosen["gallery_size"] is not None:
        columns["false accepts a query"] = lambda row: count_text(row.false_accepts)
    table = Table(list(columns), [[cell(row) for cell in columns.values()] for row in rows], labels=3)
    console.show([table, *(Text(note, "note") for note in notes)])
    return 0

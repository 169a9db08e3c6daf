"""`cove plan`."""

from collections.abc import Callable

from cove_lightning.cli import console
from cove_lightning.core.rules.best_score import SEARCH_RULES
from cove_lightning.evaluation.planning import Planning, PlanRow, plan_rows
from cove_lightning.report.render.elements import TableBlock, Text, count_text, far_text, rate_text


def run(options: Planning) -> int:
    """Print the plan."""
    rows = plan_rows(options)
    columns: dict[str, Callable[[PlanRow], str]] = {
        "FAR or FPIR" if options.fpir else "FAR": lambda row: far_text(row.far),
        "rule": lambda row: row.rule,
        "promise": lambda row: row.promise,
        "identities needed": lambda row: f"{row.identities_needed:,}",
    }
    notes = [
        "These are calibration identities, which must not be enrolled. An evaluation needs twice as many by default."
    ]
    if options.fpir:
        notes = [
            *(notes if options.far else ()),
            *(f"search_{each.name} counts {each.calibrates_on}." for each in SEARCH_RULES.values()),
        ]
    if options.num_calibration is not None:
        columns["in reach"] = lambda row: "yes" if row.reachable else "no"
        columns["level"] = lambda row: rate_text(row.level or None)
    if options.zoo_index is not None:
        columns["FAR spread"] = lambda row: rate_text(row.far_spread)
        size = "those identities" if options.num_calibration else "the fewest identities"
        notes.append(
            f"The spread is about the standard deviation between calibration sets of {size}. The zoo index grows as "
            "the FAR falls."
        )
    if options.gallery_size is not None:
        columns["false accepts per query"] = lambda row: count_text(row.false_accepts)
    table = TableBlock(list(columns), [[cell(row) for cell in columns.values()] for row in rows], labels=3)
    console.show([table, *(Text(note, "note") for note in notes)])
    return 0

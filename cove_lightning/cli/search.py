"""`cove search`."""

from cove_lightning.cli import console
from cove_lightning.report.render import guarantee
from cove_lightning.workflows.entry_requests import Searching
from cove_lightning.workflows.searching import search


def run(options: Searching) -> int:
    """Write the table of matches, and count them."""
    if (done := search(options, console.FEEDBACK)) is None:
        return 0
    total, matched = len(done.columns["match"]), sum(each is not None for each in done.columns["match"])
    if left_out := done.columns["p_value"].count(None):
        console.say(f"Warning: probes that were not searched: {left_out:,}. The column reason says why.")
    # The table itself may be going to standard output.
    opening, *conditions = guarantee.search_promise(done.gallery._contents.calibrated.rule)
    console.say("\n- ".join(each.text for each in (opening, *conditions)))
    console.say(f"Matched {matched:,} of {total:,} probes. Saved {options.output}.")
    return 0

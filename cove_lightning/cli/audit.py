"""`cove audit`."""

import json
from dataclasses import asdict

from cove_lightning.cli import console
from cove_lightning.cli.parser import Audit
from cove_lightning.report.render.elements import MISSING, Block, TableBlock, Text, far_text, rate_text
from cove_lightning.verifier import auditing
from cove_lightning.workflows.auditing import audit

KEPT, EXCEEDED = 0, 1


def run(options: Audit) -> int:
    """Print what the verifier did on the data."""
    if (found := audit(options.request, console.FEEDBACK)) is None:
        return KEPT
    if options.json:
        print(json.dumps(asdict(found) | {"exceeded": found.exceeded, "advice": console.as_flags(found.advice)}))
    else:
        console.show(_describe(found))
    return EXCEEDED if found.exceeded else KEPT


def _describe(found: auditing.Audit) -> list[Block]:
    figures = (("FAR", found.measured_far, found.measured_far_interval), ("TAR", found.tar, found.tar_interval))
    rows = [
        [name, rate_text(rate), " to ".join(map(rate_text, ends)) if ends else MISSING] for name, rate, ends in figures
    ]
    asked = far_text(found.far)
    if found.exceeded:
        verdict = Text(console.as_flags(found.advice), "warning")
    elif found.measured_far_interval[1] <= found.far:
        verdict = Text(f"The whole interval is within the FAR of {asked}.")
    else:
        verdict = Text(f"The interval holds the FAR of {asked}, so these identities neither refute nor confirm it.")
    method = (
        "The intervals allow for trials that share identities. They are approximate, and too "
        "narrow if look-alikes are rare."
    )
    title = Text(f"Audit on {found.identities:,} new identities, by the rule {found.rule}", "title")
    return [title, TableBlock(["", "measured", "95% interval"], rows), verdict, Text(method, "note")]

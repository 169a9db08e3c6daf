"""`cove audit`."""

import json
from dataclasses import asdict
from typing import Any

from cove_lightning.cli import console, preparing
from cove_lightning.cli.requests import Auditing
from cove_lightning.data.reading import read_source
from cove_lightning.deploy.verifier.auditing import Audit
from cove_lightning.deploy.verifier.choosing import require_like_calibration
from cove_lightning.deploy.verifier.verifier import Verifier
from cove_lightning.report.render.elements import MISSING, Block, TableBlock, Text, far_text, rate_text

KEPT, EXCEEDED = 0, 1


def run(options: Auditing) -> int:
    """Print what the verifier did on the data."""
    verifier = Verifier.from_pretrained(options.verifier)
    promise: dict[str, Any] = {"far": options.far, "confidence": options.confidence, "rule": options.rule}
    with preparing.silently():  # a promise that cannot be judged is refused at once
        verifier.reach(**promise, groups=verifier.groups[:1] * 2 or None)
    source = read_source(options.data, options.preparation.reading)
    if not source.is_embedded:  # before the long work of embedding
        require_like_calibration(verifier, source.labels)
    if not (loaded := preparing.embedded({"data": source}, options.preparation, verifier)):
        return KEPT
    found = verifier.audit(loaded["data"], **promise, seed=options.seed)
    if options.json:
        print(json.dumps(asdict(found) | {"exceeded": found.exceeded, "advice": console.as_flags(found.advice)}))
    else:
        console.show(_describe(found))
    return EXCEEDED if found.exceeded else KEPT


def _describe(found: Audit) -> list[Block]:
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
        verdict = Text(f"The interval contains the FAR of {asked}, so these identities neither refute nor confirm it.")
    method = (
        "The intervals allow for trials that share identities. They are approximate, and too "
        "narrow if look-alikes are rare."
    )
    title = Text(f"Audit on {found.identities:,} new identities, by the rule {found.rule}", "title")
    return [title, TableBlock(["", "measured", "95% interval"], rows), verdict, Text(method, "note")]

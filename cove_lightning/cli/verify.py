"""`cove verify`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cove_lightning.cli import console
from cove_lightning.cli.parser import Verify
from cove_lightning.core.budgets import Guarantee
from cove_lightning.render import guarantee, pages
from cove_lightning.render.blocks import Table, count_text, rate_text
from cove_lightning.storage import files
from cove_lightning.verifier import threshold
from cove_lightning.verifier.verifier import Verifier
from cove_lightning.workflows.verifying import decide

ACCEPTED, REJECTED, CALIBRATION_UNIT = 0, 1, 3


def run(options: Verify) -> int:
    """Decide the pairs, or print a threshold."""
    request = options.request
    promised, samples = request.guarantee, list(request.samples or ())
    if [bool(samples), request.pairs is not None, options.threshold].count(True) != 1 or len(samples) not in (0, 2):
        raise ValueError(
            "Give one of these: a probe and a reference, each quoted; a table as `pairs`, with two `pair_columns` at "
            f"most; or `threshold=True`. Found the samples {samples!r:.200}."
        )
    if options.threshold and (options.json or options.output):
        raise ValueError("`threshold=True` prints one number, and takes neither `json=True` nor `output`.")
    verifier = Verifier.from_pretrained(request.verifier)
    if options.threshold:
        return _print_threshold(verifier, promised, options.gallery_size)
    output = None if options.output is None else Path(options.output).expanduser()
    if output and request.pairs and output.resolve() == Path(request.pairs).expanduser().resolve():
        raise ValueError("`output` would overwrite the table of pairs. Choose another file.")

    columns = decide(verifier, request)
    _print_decisions(columns, output, as_json=options.json)
    if units := sum(columns["calibration_unit"]):
        console.say(
            f"Warning: pairs with a sample identical to a calibration unit: {units:,}. The "
            "guarantee does not cover them, and at strict FARs even genuine ones are rejected. Do not enrol "
            "calibration identities."
        )
        return CALIBRATION_UNIT
    return REJECTED if "reject" in columns["decision"] else ACCEPTED


def _print_threshold(verifier: Verifier, promised: Guarantee, gallery: int | None) -> int:
    if promised.probe_in_calibration:
        raise ValueError("No fixed threshold covers a probe in calibration. Leave `probe_in_calibration` out.")
    lines = [
        "Accept a pair whose cosine is above this.",
        guarantee.promise(verifier.num_calibration, promised.confidence).text,
    ]
    if gallery is not None:
        expected = count_text(gallery * promised.far)
        lines.append(f"A query against {gallery:,} references expects up to {expected} false accepts.")
    print(threshold.rounded_up(verifier.cosine_threshold(far=promised.far, confidence=promised.confidence)))
    console.say("\n".join(lines))
    return 0


def _print_decisions(columns: Mapping[str, list[Any]], output: Path | None, *, as_json: bool) -> None:
    rows = list(zip(*columns.values(), strict=True))
    if output:
        files.write_files(output.parent, {output.name: pages.to_csv(list(columns), rows)})
        console.say(f"Accepted {columns['decision'].count('accept'):,} of {len(rows):,} pairs. Saved {output}.")
    if as_json:
        print(*(json.dumps(dict(zip(columns, row, strict=True)), default=str) for row in rows), sep="\n")
    elif not output:
        cells = [
            [
                probe,
                reference,
                decision + (" (calibration unit)" if unit else ""),
                rate_text(p_value),
                str(load),
                f"{score:.4f}",
            ]
            for probe, reference, decision, p_value, load, score, unit, *_ in rows
        ]
        console.show([Table(["probe", "reference", "decision", "p-value", "hub load", "score"], cells, labels=3)])

"""`cove verify`."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cove_lightning.cli import console
from cove_lightning.cli.parser import Verify
from cove_lightning.report.render import guarantee, pages
from cove_lightning.report.render.elements import TableBlock, count_text, rate_text
from cove_lightning.storage import files
from cove_lightning.verifier import threshold
from cove_lightning.verifier.manifest import VERIFIER
from cove_lightning.verifier.verifier import Verifier
from cove_lightning.workflows.requests import Verifying
from cove_lightning.workflows.verifying import decide, rule_of

ACCEPTED, REJECTED, CALIBRATION_UNIT = 0, 1, 3
PAGE_ROWS = 2000


def run(options: Verify) -> int:
    """Decide the pairs, or print a threshold."""
    request = options.request
    samples = list(request.samples or ())
    if [bool(samples), request.pairs is not None, options.threshold].count(True) != 1 or len(samples) == 1:
        raise ValueError(
            "Give one of these: a probe and a reference, each quoted; a table as `pairs`, with two `pair_columns` at "
            f"most; or `threshold=True`. Found the samples {samples!r:.200}."
        )
    if options.threshold and (options.json or options.output):
        raise ValueError("`threshold=True` prints one number, and takes neither `json=True` nor `output`.")
    verifier = Verifier.from_pretrained(request.verifier)
    _warn_of_idle_options(options, verifier)
    if options.threshold:
        return _print_threshold(verifier, request, options.gallery_size)
    output = None if options.output is None else Path(options.output).expanduser()
    if output:
        _require_output(output, request)

    columns = decide(verifier, request, output)
    _print_decisions(columns, output, as_json=options.json)
    if units := sum(columns["calibration_unit"]):
        console.say(
            f"Warning: pairs with a sample identical to a calibration unit: {units:,}. The "
            "guarantee does not cover them, and at strict FARs even genuine ones are rejected. Do not enrol "
            "calibration identities."
        )
        return CALIBRATION_UNIT
    return REJECTED if "reject" in columns["decision"] else ACCEPTED


def _warn_of_idle_options(options: Verify, verifier: Verifier) -> None:
    request, of_table = options.request, ["pair_columns", "encoding"]
    if options.threshold:
        embedding = ["text_files", "encoder", "checkpoint", "trust_remote_code", "batch_size", "rule"]
        console.warn_of_idle(request, [*of_table, *embedding], "with `threshold=True`")
        return
    console.warn_of_idle(options, ["gallery_size"], "without `threshold=True`")
    if not verifier._cells.groups:
        console.warn_of_idle(request, ["groups"], "unless the verifier was calibrated for each group")
    if request.pairs is None:
        console.warn_of_idle(request, of_table, "without `pairs`")
    elif request.pairs.lower().endswith((".parquet", ".xlsx")):
        console.warn_of_idle(request, ["encoding"], "on this kind of table")
    if verifier.encoder and verifier.encoder.get("modality") != "text":
        console.warn_of_idle(request, ["text_files"], "unless the verifier is one of texts")


def _require_output(output: Path, request: Verifying) -> None:
    files.require_file(output)
    folder = Path(request.verifier).expanduser()
    inputs = {folder / name: "a file of the verifier" for name in VERIFIER.files_in(folder)}
    if request.pairs:
        inputs[Path(request.pairs).expanduser()] = "the table of pairs"
    for path, what in inputs.items():
        if output.is_file() and path.is_file() and output.samefile(path):
            raise ValueError(f"`output` would overwrite {what}. Choose another file.")


def _print_threshold(verifier: Verifier, request: Verifying, gallery: int | None) -> int:
    promised = rule_of(verifier, request).guarantee
    if promised.probe_in_calibration:
        raise ValueError("No fixed threshold covers a probe in calibration. Leave `probe_in_calibration` out.")
    lines = [
        "Accept a pair whose cosine is above this.",
        guarantee.promise(verifier.num_calibration, promised.confidence, per_group=bool(verifier._cells.groups)).text,
    ]
    if gallery is not None:
        expected = count_text(gallery * promised.far)
        lines.append(f"A query against {gallery:,} references expects up to {expected} false accepts. See cove enroll.")
    print(
        threshold.rounded_up(
            verifier.cosine_threshold(far=request.far, confidence=request.confidence, groups=request.groups)
        )
    )
    console.say("\n".join(lines))
    return 0


def _print_decisions(columns: Mapping[str, list[Any]], output: Path | None, *, as_json: bool) -> None:
    rows = list(zip(*columns.values(), strict=True))
    if output:
        files.write_file(output, pages.to_csv(list(columns), rows))
        console.say(f"Accepted {columns['decision'].count('accept'):,} of {len(rows):,} pairs. Saved {output}.")
    if as_json:
        sys.stdout.writelines(json.dumps(dict(zip(columns, row, strict=True)), default=str) + "\n" for row in rows)
    elif not output:
        cells = [
            [
                probe,
                reference,
                decision + (" (calibration unit)" if unit else f" ({reason})" if reason else ""),
                rate_text(p_value),
                str(load),
                f"{score:.4f}",
            ]
            for probe, reference, decision, p_value, load, score, unit, reason, *_ in rows
        ]
        header = ["probe", "reference", "decision", "p-value", "hub load", "score"]
        for start in range(0, len(cells), PAGE_ROWS):  # laying out a table takes far more memory than its text
            console.show([TableBlock(header, cells[start : start + PAGE_ROWS], labels=3)])

"""What a report says of the identities that trained its encoder, or picked its checkpoint."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from cove_lightning.overlap.record import Overlap, look_up, without_hashes
from cove_lightning.report.records import Code
from cove_lightning.report.report import Report


def with_encoder(report: Report, description: Mapping[str, Any] | None, identities: Iterable[str]) -> Report:
    """Return the report with its encoder named, and with whether `identities` trained it. It keeps no hashes."""
    checkpoint = ((description or {}).get("checkpoint") or {}).get("name")
    report = replace(report, encoder=without_hashes(description), checkpoint=checkpoint and Path(checkpoint).name)
    scored = set(identities) - set(report.settings.ignore_identities)
    return with_overlap(report, look_up(description, scored)) if description and scored else report


def with_overlap(report: Report, overlap: Overlap) -> Report:
    """Return the report with the answer of the check. An overlap is a warning, by which its pages promise no FAR."""
    report = replace(report, picked_checkpoint=overlap.picked_checkpoint)
    if not overlap:  # the pages have a sentence of their own for identities that picked the checkpoint
        return replace(report, notes=[*report.notes, str(replace(overlap, validated=None))])
    codes = [*report.warning_codes, Code.OVERLAP.value]
    return replace(report, warnings=[*report.warnings, str(overlap)], warning_codes=codes)

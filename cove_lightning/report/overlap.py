"""What a report says of the identities that trained or chose its encoder."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from cove_lightning.core import seen
from cove_lightning.report.records import Code
from cove_lightning.report.report import Report


def with_encoder(report: Report, description: Mapping[str, Any] | None, identities: Iterable[str]) -> Report:
    """The report, naming its encoder, and saying which of some identities that remembers. It keeps no hashes."""
    checkpoint = ((description or {}).get("checkpoint") or {}).get("name")
    report = replace(report, encoder=seen.forgotten(description), checkpoint=checkpoint and Path(checkpoint).name)
    overlap = seen.SeenIdentities.within(description).overlap(set(identities) - set(report.settings.ignore_identities))
    if overlap is None or not overlap.checked:
        return report
    report = replace(report, picked_checkpoint=overlap.picked_checkpoint)
    return with_warning(report, overlap) if overlap else replace(report, notes=[*report.notes, str(overlap)])


def with_warning(report: Report, overlap: seen.Overlap) -> Report:
    """The report with the warning of an overlap, by which its pages promise no FAR."""
    codes = [*report.warning_codes, Code.OVERLAP.value]
    return replace(report, warnings=[*report.warnings, str(overlap)], warning_codes=codes)

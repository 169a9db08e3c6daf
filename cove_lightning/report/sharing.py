"""What of a report goes to the Hub, and where."""

import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from cove_lightning.hub import card, remote
from cove_lightning.report.records import Findings, with_pairs
from cove_lightning.report.render import pages
from cove_lightning.report.render.elements import far_key, far_text, printable
from cove_lightning.report.render.headline import cove_rows
from cove_lightning.report.render.outline import card_blocks, page_blocks
from cove_lightning.storage import files

DEFAULT_NAME = "default"
_DOUBTED_DATA = "Some labels or inputs are in doubt. The report's owner has the details, which name them."


def folder(name: str) -> str:
    """Where the report of this name lies in a repository."""
    if not re.fullmatch(r"[A-Za-z0-9_]+([.-][A-Za-z0-9_]+)*", name):
        raise ValueError(
            f"A report's name takes letters, digits, underscores, and single dots or hyphens; found {name!r}."
        )
    return f"cove/{name}/"


def public(report: Findings) -> Findings:
    """The report with its figures, and with nothing that names or shows the user's identities or files."""
    groups = dict.fromkeys([row.group for row in report.groups] + [row.group for row in report.cells])
    numbered = {group: f"group {index}" for index, group in enumerate(groups, 1)}
    if diagnostics := report.diagnostics:
        tails = [replace(tail, hubs=[]) for tail in diagnostics.tails]
        diagnostics = replace(diagnostics, tails=tails, worst_pairs=[], near_identical=[])
    return replace(
        report,
        encoder=remote.without_local_names(report.encoder),
        data=remote.without_local_names(report.data),
        settings=replace(report.settings, ignore_identities=[]),
        groups=[replace(row, group=numbered[row.group]) for row in report.groups],
        cells=[replace(row, group=numbered[row.group]) for row in report.cells],
        diagnostics=diagnostics,
        mistakes=report.mistakes and with_pairs(report.mistakes, lambda pairs: []),
        data_warnings=[_DOUBTED_DATA] if report.data_warnings else [],
        previews={},
    )


def push(
    reports: Mapping[str, Findings],
    repo_id: str,
    *,
    private: bool,
    create_pr: bool,
    dry_run: bool = False,
    token: str | None = None,
) -> remote.Push:
    """Push reports by name, all in one commit."""
    from cove_lightning.hub import client
    from cove_lightning.report.render import plots

    reports = {name: public(report) for name, report in reports.items()}
    contents: dict[str, bytes] = {}
    for name, report in reports.items():
        own = {
            "report.json": files.to_json(asdict(report)),
            "report.md": pages.to_markdown(page_blocks(report)).encode(),
        }
        contents |= {folder(name) + file: content for file, content in (own | plots.pictures(report)).items()}

    def edit(text: str, url: str) -> str:
        for name, report in reports.items():
            page = f"{url}/blob/main/{folder(name)}report.md"
            section = f"{pages.to_markdown(card_blocks(report), folder(name))}\n[The full report]({page})"
            text = card.with_section(text, f"report:{name}", section)
            text = card.with_result(text, repo_id.split("/")[1], name, _index_result(report), page)
        return text

    message = f"Report TAR at a guaranteed FAR ({', '.join(reports)})"
    return client.push(
        repo_id, contents, edit, message=message, private=private, create_pr=create_pr, dry_run=dry_run, token=token
    )


def _index_result(report: Findings) -> dict[str, Any] | None:
    settings, data = report.settings, report.data or {}
    confidence = "" if settings.confidence is None else f", confidence {settings.confidence:g}"
    how = f"{settings.score}, m = {settings.num_calibration}{confidence}"
    metrics = [
        {
            "type": far_key(row.far),
            "name": f"TAR at guaranteed FAR {far_text(row.far)} ({how})",
            "value": round(row.tar or 0.0, 6),
        }
        for row in cove_rows(report)
    ]
    dataset = {
        "type": printable(data.get("repository") or "custom"),
        "name": printable(data.get("name") or "custom data"),
    }
    if data.get("revision"):
        dataset["revision"] = printable(data["revision"])
    return (
        {"task": {"type": "verification", "name": "Verification"}, "dataset": dataset, "metrics": metrics}
        if metrics
        else None
    )

"""Pushing reports to the Hub, without anything that names the user's identities or files."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any, TypeVar

from cove_lightning.core.hashing import short_hash
from cove_lightning.core.warning_classes import warn
from cove_lightning.hub import card, remote
from cove_lightning.report.figures import cove_rows, far_key
from cove_lightning.report.records import Findings, with_pairs
from cove_lightning.report.render import pages
from cove_lightning.report.render.elements import far_text, printable
from cove_lightning.report.render.headline import is_promised
from cove_lightning.report.render.outline import card_blocks, page_blocks
from cove_lightning.storage import files

AnyReport = TypeVar("AnyReport", bound=Findings)
DEFAULT_NAME = "default"
_DOUBTED_DATA = "Some labels or inputs look suspect. The details name them, so only the report's owner has those."


def folder(name: str) -> str:
    """Return the folder of the report of this name in a repository."""
    if not re.fullmatch(r"[A-Za-z0-9_]+([.-][A-Za-z0-9_]+)*", name):
        raise ValueError(
            f"A report's name takes letters, digits, underscores, and single dots or hyphens; found {name!r}."
        )
    return f"cove/{name}/"


def public(report: AnyReport) -> AnyReport:
    """Return the report with its figures, and with nothing that names or shows the user's identities or files."""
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
            section = pages.to_markdown(card_blocks(report, data_name(report, name)), folder(name))
            text = card.with_section(text, f"report:{name}", f"{section}\n[The full report]({page})")
            text = card.with_result(text, repo_id.split("/")[1], name, _index_result(report, name), page)
        return text

    message = f"Report TAR at a guaranteed FAR ({', '.join(reports)})"
    inspect = {
        f"{folder(name)}report.json": partial(warn_of_other_data, report, name, repo_id)
        for name, report in reports.items()
    }
    return client.push(
        repo_id,
        contents,
        edit,
        inspect=inspect,
        message=message,
        private=private,
        create_pr=create_pr,
        dry_run=dry_run,
        token=token,
    )


def without_folders(name: str) -> str:
    """Return a contender's name with each local path cut to its last part."""

    def short(part: str) -> str:
        is_repository = remote.REPOSITORY.fullmatch(part.split(", ")[0]) and not Path(part.split(", ")[0]).exists()
        return part if is_repository else PureWindowsPath(part).name or part  # it knows both kinds of slash

    encoder, *checkpoint = name.split("@", 1)
    return "@".join([short(encoder), *(PureWindowsPath(each).name for each in checkpoint)])


def data_name(report: Findings, name: str) -> str:
    """Return what a card calls the data: its public name, the name of the push, or both."""
    own, pushed_as = (report.data or {}).get("name"), None if name == DEFAULT_NAME else name
    return f"{own} ({pushed_as})" if own and pushed_as not in (None, own) else own or pushed_as or "an unnamed set"


def warn_of_other_data(report: Findings, name: str, repo_id: str, replaced: bytes) -> None:
    """Warn if the JSON that a push replaces, of a report or a comparison, came from other data than `report`."""
    try:
        earlier = json.loads(replaced)
        earlier = next(iter(earlier.get("reports", {}).values()), earlier)
        sizes = earlier["counts"]["samples"], earlier["counts"]["identities"]
    except (ValueError, KeyError, TypeError, AttributeError):
        return  # it holds no results to lose
    if earlier.get("fingerprint") and report.fingerprint:
        is_same = earlier["fingerprint"]["labels"] == report.fingerprint.labels
    else:
        same_name = (earlier.get("data") or {}).get("name") == (report.data or {}).get("name")
        is_same = same_name and sizes == (report.counts.samples, report.counts.identities)
    if not is_same:
        warn(
            f"This push replaces the results called {name} in {repo_id}, which are from other data: {sizes[0]:,} "
            f"samples of {sizes[1]:,} identities. To keep both, give each its own `name`."
        )


def _index_result(report: Findings, name: str) -> dict[str, Any] | None:
    """Return the card's `model-index` entry. Each data set and protocol gets its own entry."""
    settings, data = report.settings, report.data or {}
    mark = short_hash(report.fingerprint or (settings.protocol, report.counts))[:8]
    # The Hub links a data set by its type, so there the mark goes on the metric.
    repository = data.get("repository")
    dataset = {"type": printable(repository or f"{name}-{mark}"), "name": printable(data_name(report, name))}
    if data.get("revision"):
        dataset["revision"] = printable(data["revision"])
    confidence = "" if settings.confidence is None else f", confidence {settings.confidence:g}"
    how = f"{settings.score}, m = {settings.num_calibration}{confidence}"
    sense = "guaranteed" if is_promised(report) else "requested"
    metrics = [
        {
            "type": far_key(row.far) + (f"_{mark}" if repository else ""),
            "name": f"TAR at {sense} FAR {far_text(row.far)} ({how})",
            "value": round(row.tar or 0.0, 6),
        }
        for row in cove_rows(report.results)
    ]
    task = {"type": "verification", "name": "Verification"}
    return {"task": task, "dataset": dataset, "metrics": metrics} if metrics else None

"""Pushing reports to the Hub, without anything that names the user's identities or files."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any, TypeVar

from cove_lightning.core.hashing import short_hash
from cove_lightning.core.warning_classes import warn
from cove_lightning.hub import card, remote, stored_model
from cove_lightning.hub.drafts import OUR_FOLDER, Draft
from cove_lightning.report.figures import PLAIN, cove_rows, far_key
from cove_lightning.report.records import Findings, with_pairs
from cove_lightning.report.render import pages
from cove_lightning.report.render.elements import far_text, printable
from cove_lightning.report.render.headline import is_promised
from cove_lightning.report.render.metric_section import name_of
from cove_lightning.report.render.outline import card_blocks, page_blocks
from cove_lightning.storage import files
from cove_lightning.storage.reports import REPORT

AnyReport = TypeVar("AnyReport", bound=Findings)
DEFAULT_NAME = "default"
REPORT_FILE = "report.json"
_DOUBTED_DATA = "Some labels or inputs look suspect. The details name them, so only the report's owner has those."


def folder(name: str) -> str:
    """Return the folder of the report of this name in a repository."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_]+([.-][A-Za-z0-9_]+)*", name):
        raise ValueError(
            f"A report's name takes letters, digits, underscores, and single dots or hyphens; found {name!r}."
        )
    return f"{OUR_FOLDER}{name}/"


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

    parts = [partial(add_report, report=report, name=name) for name, report in reports.items()]
    message = f"Report TAR at a guaranteed FAR ({', '.join(reports)})"
    return client.push(repo_id, parts, message, private=private, create_pr=create_pr, dry_run=dry_run, token=token)


def add_report(draft: Draft, report: Findings, name: str) -> None:
    """Add a report to a commit: its files, its section of the card and, if it may be of this model, its results."""
    from cove_lightning.report.render import plots

    layers = stored_model.Layers(report.layer_hashes, report.counts.width)
    is_its_model = stored_model.is_its_model(report.encoder, draft, layers)
    measured = f"It measures {stored_model.encoder_phrase(report.encoder, draft, layers)}."
    if is_its_model is False:
        measured = f"{measured[:-1]}, which is not this repository's model."
    elif is_its_model is None and stored_model.holds_model(draft):
        measured += " Whether that is this repository's model could not be checked."
    report, place = public(report), folder(name)
    if replaced := draft.read(place + REPORT_FILE):
        warn_of_other_data(report, name, draft.repo_id, replaced)
    own = {REPORT_FILE: files.to_json(asdict(report)), "report.md": pages.to_markdown(page_blocks(report)).encode()}
    draft.replace(_files_of(name), {place + file: content for file, content in (own | plots.pictures(report)).items()})
    section = pages.to_markdown(card_blocks(report, data_name(report, name), measured), place)
    link = f"[The full report]({_page_of(draft, name)})"
    _put_on_card(draft, name, f"{section}\n{link}", None if is_its_model is False else _index_result(report, name))


def withdraw_other_reports(draft: Draft) -> None:
    """Remove the reports that were results of the model which a commit replaces. History keeps them."""
    for path in set(draft.matching(f"{OUR_FOLDER}*/{REPORT_FILE}")) - set(draft.files):
        name = path.split("/")[1]
        with suppress(ValueError, AttributeError):  # a damaged one is left as it is
            stored = json.loads(draft.fetch(path))
            held = stored_model.saved_options(draft)
            layers = stored_model.Layers(stored.get("layer_hashes") or (), stored.get("counts", {}).get("width"))
            found = stored_model.differences(held, stored.get("encoder"), layers)
            # One that records no weights was a result of whatever model the repository held.
            is_stale = stored_model.is_changed(draft) if found is None else bool(found)
            if is_stale and card.with_result(draft.card, "", name, None, str) != draft.card:
                draft.replace(_files_of(name), {})
                _put_on_card(draft, name, None, None)
                warn(
                    f"The report called {name} in {draft.repo_id} is of the model that this push replaces, so it is "
                    "withdrawn. Evaluate the new model on that data, and push that report under the same `name`."
                )


def _files_of(name: str) -> list[str]:
    return [folder(name) + file for file in REPORT.names]


def _page_of(draft: Draft, name: str) -> str:
    return f"{draft.url}/blob/main/{OUR_FOLDER}{name}/report.md"


def _put_on_card(draft: Draft, name: str, section: str | None, result: dict[str, Any] | None) -> None:
    draft.card = card.with_section(draft.card, f"report:{name}", section)
    draft.card = card.with_result(draft.card, draft.repo_id.split("/")[1], name, result, partial(_page_of, draft))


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
    split = data.get("split") or "+".join(data.get("pools") or ())
    placed = {"config": data.get("config"), "split": split, "revision": data.get("revision")}
    dataset |= {key: printable(str(value)) for key, value in placed.items() if value}
    confidence = "" if settings.confidence is None else f", confidence {settings.confidence:g}"
    how = f"{settings.score}, m = {settings.num_calibration}{confidence}"
    sense = "guaranteed" if is_promised(report) else "requested"
    figures = [
        (far_key(row.far), f"TAR at {sense} FAR {far_text(row.far)} ({how})", row.tar or 0.0)
        for row in cove_rows(report.results)
    ]
    figures += [(PLAIN * key.startswith("tar_") + key, name_of(key), value) for key, value in report.metrics.items()]
    metrics = [
        {"type": key + (f"_{mark}" if repository else ""), "name": title, "value": round(value, 6)}
        for key, title, value in figures
    ]
    task = {"type": "verification", "name": "Verification"}
    return {"task": task, "dataset": dataset, "metrics": metrics} if metrics else None

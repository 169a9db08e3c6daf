"""The files of a job of `cove match`: the rows that it keeps, what a person reviews, and the lists that result."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from cove_lightning.cli import console
from cove_lightning.core.feedback import counted
from cove_lightning.core.labels import is_missing
from cove_lightning.core.rows import HEADERS
from cove_lightning.core.warning_classes import InputWarning, warn
from cove_lightning.data import previews
from cove_lightning.data.source import Source
from cove_lightning.data.tables.answers import ANSWER, PAIR, Answer
from cove_lightning.data.tables.headers import column_key
from cove_lightning.deploy.matching import commitment
from cove_lightning.deploy.matching.commitment import Commitment
from cove_lightning.deploy.matching.matching import MatchList
from cove_lightning.report.render import pages
from cove_lightning.report.render.elements import Block, Picture, TableBlock, Text
from cove_lightning.storage import files

ROWS_FILE = "rows.json"
ROWS_VERSION = 2
JOB_FILES = (ROWS_FILE, "review.csv", "review.html", commitment.FILE)
RESULT_FILES = ("matches.csv", "unsure.csv", "groups.csv", "matches.png", "matches.html")
Columns = dict[str, list[Any]]
SHOWN_GROUPS, SHOWN_ROWS, SHOWN_CHARACTERS = 5, 3, 80
_FILES = {
    "matches.csv": "the listed pairs, best first, with both rows' columns",
    "groups.csv": "every row with the number of its group, to merge by",
    "unsure.csv": "the rows that are in no listed pair, with their best candidates",
}


@dataclass(frozen=True)
class KeptTable:
    """A table as it was read, so that the second step needs none of the inputs.

    Attributes:
        sha256: That of its file, if it is one.
        ids: A name of its own for each row: its id, with its place in the file if that is blank or repeated.
        texts: What stands for each row in a list of candidates: the text that was embedded, or else its file.
        columns: The user's own columns.
        has_id_column: Whether the ids are from one of those that is called `id`.
    """

    path: str
    sha256: str | None
    ids: list[str]
    texts: list[str]
    columns: dict[str, list[str]]
    has_id_column: bool = False

    @classmethod
    def of(cls, source: Source, id_column: str) -> Self:
        """The rows of a source, with their own columns as text."""
        path, ids = Path(source.name).expanduser().absolute(), list(source.names)
        has_texts = source.dataset is not None and "text" in source.dataset.column_names
        texts = [each or "" for each in source.dataset[:]["text"]] if has_texts else list(source.files or ids)
        labels = {HEADERS[name]: each for name, each in source.labels.items() if each != ids}
        given = source.columns or labels | ({"text": texts} if has_texts else {})
        columns = {name: ["" if is_missing(cell) else str(cell) for cell in cells] for name, cells in given.items()}
        has_id_column = column_key(id_column) == "id" and "id" in map(column_key, columns)
        return cls(str(path), files.sha256_of(path), ids, texts, columns, has_id_column)

    def cells(self, rows: Sequence[int], prefix: str = "") -> Columns:
        """Return the ids and the user's columns for these rows, under headers that start with `prefix`."""
        ours = {"id": self.ids}
        if self.has_id_column:
            ours = {} if self.ids in self.columns.values() else {"row": self.ids}
        columns = pages.with_columns(ours, self.columns)
        return {prefix + name: [cells[row] for row in rows] for name, cells in columns.items()}


@dataclass(frozen=True, kw_only=True)
class KeptRows:
    """The content of rows.json.

    Attributes:
        job: The checksum of the matching that the tables belong to.
        review: A hash of that and of all that the review shows. It names the job in its answers, as `job` did in
            format 1.
    """

    format_version: int = ROWS_VERSION
    job: str
    review: str | None = None
    tables: list[KeptTable]

    def labels(self, count: int) -> list[str]:
        """What a table of answers calls each pair of the sample. No spreadsheet takes these for numbers or dates."""
        name = (self.review or self.job)[:8]
        return [f"job-{name}-{number:0{len(str(count))}}" for number in range(1, count + 1)]

    @classmethod
    def load(cls, folder: Path, fixed: Commitment) -> Self:
        """The rows of a job, with a warning for each input that has changed since."""
        if not (path := folder / ROWS_FILE).is_file():
            raise ValueError(
                f"{folder} has no {ROWS_FILE}. A matching that was saved from Python must be decided from Python."
            )
        kept = files.from_json(path.read_bytes(), cls, ROWS_VERSION, path)
        if kept.job != fixed.sha256 or [len(table.ids) for table in kept.tables] != fixed.rows:
            raise ValueError(f"{path} belongs to another job. Restore it, or start a new job.")
        for table in kept.tables:
            if files.sha256_of(Path(table.path)) not in (None, table.sha256):
                warn(
                    f"{table.path} has changed since the pairs were proposed. The lists hold its old rows.",
                    InputWarning,
                )
        return kept

    def pair_columns(self, pairs: np.ndarray) -> Columns:
        """Return the ids and the user's columns for both rows of each pair."""
        prefixes = ("probe_", "reference_") if self.tables[1:] else ("first_", "second_")
        return self.tables[0].cells(pairs[:, 0].tolist(), prefixes[0]) | self.tables[-1].cells(
            pairs[:, 1].tolist(), prefixes[1]
        )


def job_files(fixed: Commitment, sources: Sequence[Source], tables: list[KeptTable]) -> dict[str, bytes]:
    """What the first step writes."""
    pairs = fixed.pairs[fixed.places]
    sides = [_shown(tables[side], sources[side], pairs[:, side].tolist()) for side in (0, -1)]
    review = sha256(msgspec.json.encode([fixed.sha256, sides])).hexdigest()
    kept = KeptRows(job=fixed.sha256, review=review, tables=tables)
    labels = kept.labels(len(pairs))
    shown = [{"label": label, "rows": rows} for label, *rows in zip(labels, *sides, strict=True)]
    # What a person compares stands side by side, before the other columns.
    texts = {
        f"row_{number}": [kept.tables[side].texts[row] for row in pairs[:, side]] for number, side in ((1, 0), (2, -1))
    }
    contents = (
        msgspec.json.encode(kept),
        _csv({PAIR: labels, ANSWER: [""] * len(pairs)} | texts | kept.pair_columns(pairs)),
        pages.filled("review.html", pairs=shown).encode(),
        fixed.to_json(),
    )
    return dict(zip(JOB_FILES, contents, strict=True))


def result_tables(fixed: Commitment, kept: KeptRows, found: MatchList, answers: Sequence[Answer]) -> dict[str, bytes]:
    """The tables that the second step writes."""
    confirmed = list(map(_yes_or_no, found.reviewed))
    tables = {
        "matches.csv": {"confirmed": confirmed, "score": found.scores.tolist()} | kept.pair_columns(found.pairs),
        "unsure.csv": _unsure(fixed, kept, found, answers),
    }
    if not kept.tables[1:]:
        ours = {"group": (found.groups + 1).tolist(), "group_size": np.bincount(found.groups)[found.groups].tolist()}
        tables["groups.csv"] = pages.with_columns(ours, kept.tables[0].cells(range(fixed.rows[0])))
    return {name: _csv(columns) for name, columns in tables.items()}


def _shown(table: KeptTable, source: Source, rows: list[int]) -> list[dict[str, Any]]:
    """Return these rows as the review page shows them."""
    media, columns = previews.media_of(source, sorted(set(rows))), table.cells(rows)
    if not table.has_id_column and table.ids in table.columns.values():
        del columns["id"]  # the user's own column of ids is shown
    return [
        {
            "table": Path(table.path).name,
            "cells": [[name, cells[place]] for name, cells in columns.items() if cells[place].strip()],
            "media": media.get(row),
        }
        for place, row in enumerate(rows)
    ]


def _unsure(fixed: Commitment, kept: KeptRows, found: MatchList, answers: Sequence[Answer]) -> Columns:
    """The rows of the first table that are in no listed pair, those with the best candidates first."""
    own, others = kept.tables[0], kept.tables[-1]
    refused = {
        fixed.proposals[place] for place, each in zip(fixed.sample, answers, strict=True) if each == Answer.DIFFERENT
    }
    listed, taken = set(found.pairs[:, 0].tolist()), set(found.pairs[:, 1].tolist())
    if own is others:
        refused |= {(second, first) for first, second in refused}
        listed = taken = listed | taken
    candidates = {
        row: [
            (nearest[row], scores[row])
            for nearest, scores in zip(fixed.candidates, fixed.candidate_scores, strict=True)
            if nearest[row] >= 0 and (row, nearest[row]) not in refused
        ]
        for row in range(fixed.rows[0])
        if row not in listed
    }
    rows = sorted(candidates, key=lambda row: -max((score for _, score in candidates[row]), default=-np.inf))
    columns: Columns = {"id": [own.ids[row] for row in rows], "text": [own.texts[row] for row in rows]}
    for rank in range(len(fixed.candidates)):
        nearest = [candidates[row][rank] if candidates[row][rank:] else None for row in rows]
        columns[f"candidate_{rank + 1}"] = [each and others.ids[each[0]] for each in nearest]
        columns[f"text_{rank + 1}"] = [each and others.texts[each[0]] for each in nearest]
        columns[f"score_{rank + 1}"] = [each and each[1] for each in nearest]
        columns[f"already_matched_{rank + 1}"] = [each and _yes_or_no(each[0] in taken) for each in nearest]
    return columns | {"reason": [fixed.left_out[0].get(row) for row in rows]}


def _yes_or_no(holds: bool) -> str:
    return "yes" if holds else "no"


def _csv(columns: Columns) -> bytes:
    return pages.to_csv(list(columns), zip(*columns.values(), strict=True))


def summary(
    fixed: Commitment, kept: KeptRows, found: MatchList, right: np.ndarray, truth: list[np.ndarray] | None
) -> list[Block]:
    """Return the title, the promise, the count of groups and any advice.

    Args:
        right: Whether each answer said "same".
        truth: For each table, each row's true group, if a table of matches stood in for the review.
    """
    names = " and ".join(f"{Path(table.path).name} ({counted(len(table.ids), 'row')})" for table in kept.tables)
    title = f"Matches between {names}" if kept.tables[1:] else f"Duplicates in {names}"
    sizes = np.bincount(found.groups)
    sizes = sizes[sizes > 1]
    blocks: list[Block] = [Text(title, "title"), Text(found.promise, "lead")]
    if len(sizes):
        blocks.append(Text(f"Groups: {len(sizes):,}, with {sizes.sum():,} rows. The largest has {sizes.max():,}."))
    if unlisted := int(right.sum() - found.reviewed.sum()):
        why = "Each would join rows of which not every pair is confirmed."
        blocks.append(Text(f"Confirmed pairs that are not listed: {unlisted:,}. {why}"))
    if not (kept.tables[1:] or fixed.rule.of_groups):
        blocks.append(Text("This job proposed single pairs and not groups, so only confirmed pairs make its groups."))
    if found.advice:
        blocks.append(Text(console.as_flags(found.advice), "body" if found.cut else "warning"))
    if truth:
        blocks.append(_against(truth, found))
    return blocks


def page_files(
    summary: list[Block], fixed: Commitment, kept: KeptRows, found: MatchList, right: np.ndarray
) -> dict[str, bytes]:
    """Return matches.html and its plot."""
    from cove_lightning.report.render import plots

    confirmed = set(map(tuple, found.pairs[found.reviewed].tolist()))
    is_listed = np.array([fixed.proposals[place] in confirmed for place in fixed.sample])
    shaded = 0 if found.reviewed.all() else found.cut
    title = f"{len(found.pairs):,} of {len(fixed.proposals):,} proposals are listed"
    plot = {"matches.png": plots.review(fixed.places, right, is_listed, shaded, title, len(fixed.proposals))}
    caption = "The answers along the order of the proposals."
    if shaded:
        caption += " The listed pairs that nobody reviewed are from the shaded part."
    files = [[name, holds] for name, holds in _FILES.items() if name != "groups.csv" or not kept.tables[1:]]
    blocks = [
        *summary,
        Picture("matches.png", caption),
        *_largest_groups(kept, found),
        Text("The files beside this page", "heading"),
        TableBlock(["file", "holds"], files, labels=2),
    ]
    return plot | {"matches.html": pages.to_html(blocks, plot).encode()}


def are_true(truth: list[np.ndarray], pairs: np.ndarray) -> np.ndarray:
    """Return whether each pair is a true match, from each table's true groups."""
    return np.asarray(truth[0][pairs[:, 0]] == truth[-1][pairs[:, 1]])


def _largest_groups(kept: KeptRows, found: MatchList) -> list[Block]:
    texts = [text for table in kept.tables for text in table.texts]
    sizes = np.bincount(found.groups)
    rows = []
    for group in np.argsort(-sizes, kind="stable")[: min(SHOWN_GROUPS, int((sizes > 1).sum()))]:
        own = list(dict.fromkeys(texts[row][:SHOWN_CHARACTERS] for row in np.flatnonzero(found.groups == group)))
        shown = " | ".join(own[:SHOWN_ROWS]) + (f" | and {len(own) - SHOWN_ROWS:,} more" if own[SHOWN_ROWS:] else "")
        rows.append([str(group + 1), shown, f"{sizes[group]:,}"])
    table = TableBlock(["group", "its distinct texts or files", "rows"], rows, labels=2)
    return [Text("The largest groups", "heading"), table] if rows else []


def _against(truth: list[np.ndarray], found: MatchList) -> Text:
    """How the list does against a table that knows every match."""
    right = are_true(truth, found.pairs)
    count = int(np.concatenate(truth).max()) + 1
    first, second = (np.bincount(each, minlength=count) for each in (truth[0], truth[-1]))
    true_pairs = first @ second if truth[1:] else first @ (first - 1) // 2
    return Text(
        f"The table of matches replaced the review. According to it, the list has {right.sum():,} of the "
        f"{true_pairs:,} true pairs, and {counted(int((~right).sum()), 'wrong one')}."
    )

"""The answers to a review, from the table that a person filled in or from one that knows every match."""

import codecs
import re
from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum
from pathlib import Path

import numpy as np

from cove_lightning.core.chains import label_components
from cove_lightning.core.labels import factorise
from cove_lightning.data.choices import Choices
from cove_lightning.data.tables import table_files
from cove_lightning.data.tables.listings import plain_word
from cove_lightning.data.tables.match_tables import Catalogue, read_matches
from cove_lightning.data.tables.table_files import BINARY_SUFFIXES, Table, first_column, is_table, read_table
from cove_lightning.storage import folders

PAIR, ANSWER = "pair", "answer"
_LABEL = re.compile(rb"job-[0-9a-f]{8}-\d", re.IGNORECASE)
_UNREAD_SPREADSHEETS = (".ods", ".fods", ".xls", ".xlsm", ".xlsb", ".numbers")


class Answer(StrEnum):
    """What a person says of a pair. Only the first counts as a match."""

    SAME = "same"
    DIFFERENT = "different"
    UNSURE = "unsure"


_WORDS = {
    **dict.fromkeys(("same", "s", "yes", "y", "1", "true", "match"), Answer.SAME),
    **dict.fromkeys(("different", "d", "no", "n", "0", "false"), Answer.DIFFERENT),
    **dict.fromkeys(("unsure", "u", "?", "maybe", "not sure"), Answer.UNSURE),
}


def read_answers(path: Path, labels: Sequence[str], encoding: str) -> list[Answer]:
    """The answer for each label of a sample. Only the columns `pair` and `answer` are read, in any order of rows."""
    table = _two_columns(path, encoding)
    pairs, words = (
        [plain_word(str("" if cell is None else cell)) for cell in table.columns[key]] for key in (PAIR, ANSWER)
    )
    known, given, faults = set(labels), dict[str, Answer](), []
    for row, (pair, word) in enumerate(zip(pairs, words, strict=True)):
        if not pair and word not in _WORDS:
            continue  # a note or a total under the table
        if pair not in known:
            cause = (
                f"{pair!r:.40}, which is not of this job's sample, such as {labels[0]}. Give this job's own answers."
            )
            faults.append(table.fault(row, PAIR, cause))
        elif word not in _WORDS:
            found = f"{word!r:.40}" if word else "missing"
            faults.append(table.fault(row, ANSWER, f"{found} for {pair}. Write same, different or unsure."))
        elif given.setdefault(pair, _WORDS[word]) != _WORDS[word]:
            faults.append(table.fault(row, ANSWER, f"{word}, but an earlier row for {pair} says otherwise. Keep one."))
    lines = list(map(str, faults))
    if not known.isdisjoint(pairs) or not lines:
        lines += [f"{path} has no row for {label}. Answer every pair." for label in sorted(known.difference(pairs))]
    if lines:
        raise ValueError(table_files.summary("Answers that are missing or cannot be used", lines))
    return [given[label] for label in labels]


def holds_answers(path: Path) -> bool:
    """Whether a file may hold answers: it names a pair of some review, or is a spreadsheet that we cannot read."""
    suffix = path.suffix.lower()
    if not is_table(path):
        return suffix in _UNREAD_SPREADSHEETS
    if suffix in BINARY_SUFFIXES:
        return first_column(path, (PAIR,), Choices()) is not None
    with path.open("rb") as stream:
        return _LABEL.search(stream.read(2**20).replace(b"\0", b"")) is not None  # UTF-16 has zeros between


def _two_columns(path: Path, encoding: str) -> Table:
    if folders.content_of(path).startswith(codecs.BOM_UTF8):  # as the review page saves it, whatever `encoding` says
        encoding = Choices.encoding
    elif encoding == Choices.encoding and path.suffix.lower() not in BINARY_SUFFIXES:
        encoding = "latin-1"  # both columns are ASCII, so they read alike in any code page
    return read_table(path, (PAIR, ANSWER), "those headers", encoding, keep=())


def true_groups(path: Path, catalogues: Sequence[Catalogue], choices: Choices) -> np.ndarray:
    """For the rows of one table or of two in turn, a number that true matches share, from a complete table of them.

    For one table, that may also be a table with a row for each id and its identity.
    """
    encoding = Choices.encoding if path.suffix.lower() in BINARY_SUFFIXES else choices.encoding
    if not catalogues[1:] and not choices.match_columns:
        table = read_table(path, (), "`match_columns`", encoding)
        if table.find(choices.identity_column):
            return _by_identity(table, catalogues[0], choices)
        # Both columns hold ids of the same table, so their values cannot tell them apart.
        choices = replace(choices, match_columns=table.names if len(table.names) == 2 else None)
    found = read_matches(path, catalogues[0], catalogues[-1], choices, encoding)
    offset = len(catalogues[0].rows) if catalogues[1:] else 0
    count = sum(len(each.rows) for each in catalogues)
    return label_components(found.probes[found.same], found.references[found.same] + offset, count)


def _by_identity(table: Table, catalogue: Catalogue, choices: Choices) -> np.ndarray:
    identities = dict(zip(table.ids(choices.id_column[0]), table.ids(choices.identity_column), strict=True))
    if absent := [name for name in catalogue.rows if name not in identities]:
        raise ValueError(
            f"{table.path} has no identity for {len(absent):,} rows, such as {absent[0]!r}. Give them all."
        )
    return factorise(identities[name] for name in catalogue.rows)[1]

"""The sources of a gallery, each with an identity for every entry: enrolled, calibration and cohort."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from cove_lightning.core import labels
from cove_lightning.core.rows import PROBE, REFERENCE, Rows
from cove_lightning.data import entries, tables
from cove_lightning.data.choices import Choices
from cove_lightning.workflows.entries import IDENTITY_PER_ROW, Opened
from cove_lightning.workflows.entry_requests import Enrolling
from cove_lightning.workflows.feedback import Feedback
from cove_lightning.workflows.requests import Embedding


@dataclass(frozen=True)
class Named:
    """A source, the identity of each of its entries, and the side that it is embedded as."""

    source: Opened
    identities: Sequence[Any]
    side: str | None

    @property
    def used(self) -> set[str]:
        return {self.identities[row] for row in self.source.rows}

    def load(self, recorded: Any) -> tuple[Rows, Any]:
        found, read = self.source.load_and_warn(recorded), self.source.entries
        columns: dict[str, Any] = {"identities": self.identities, "sample_ids": read.names}
        columns["sides"] = None if self.side else read.labels.get("sides")
        if len(found.rows) < len(read.names):
            columns = {name: each and [each[row] for row in found.rows] for name, each in columns.items()}
        return Rows(found.vectors, **columns), found.encoder


def _reading(request: Enrolling, **changes: Any) -> Embedding:
    return replace(request.embedding, reading=replace(request.embedding.reading, **changes))


def _beside(request: Enrolling, name: str) -> Embedding:
    """How to read what is not enrolled. Only a match table needs it to have the column of ids."""
    path, reading = Path(name).expanduser(), request.embedding.reading
    is_table = path.suffix.lower() in tables.SUFFIXES and path.is_file()
    has_ids = request.matches or (is_table and tables.first_column(path, reading.id_column[:1], reading))
    return _reading(request, labels=None, id_column=reading.id_column[:1] if has_ids else Choices.id_column)


def to_enrol(name: str, request: Enrolling) -> Named:
    reading = request.embedding.reading
    encoding = request.reference_encoding or reading.encoding
    source = Opened(name, _reading(request, id_column=reading.id_column[-1:], encoding=encoding), with_ids=True)
    read = source.entries
    identities = read.labels.get("identities") or read.ids
    if request.identity_per_row and identities is not None:
        warnings.warn(f"`identity_per_row` has no effect, since {name} has names for what it holds.", stacklevel=2)
    if request.identity_per_row and identities is None:
        identities = source.own_identities()
    if identities is None:
        raise ValueError(
            f"{name} has no names for what it holds. Give it a column identity or id, or name one as "
            f"`identity_column`; for an npy file, give `labels`. {IDENTITY_PER_ROW}"
        )
    if "identities" not in read.labels and read.description.get("kind") == "folder":
        identities = [labels.tidy_label(PurePosixPath(each).stem) for each in identities]
    if PROBE in read.labels.get("sides", ()):
        raise ValueError(f"{name} holds probes, which must not be enrolled. Save the references by themselves.")
    source.select(reading, identities)
    return Named(source, identities, REFERENCE)


def to_calibrate_on(request: Enrolling, name: str, enrolled: Named, feedback: Feedback) -> Named:
    source = Opened(name, _beside(request, name), with_ids=True)
    given, strangers = source.entries.labels.get("identities"), request.unmatched_are_strangers
    if request.matches is None:
        if given is None and not strangers:
            raise ValueError(
                f"{name} does not say whose its samples are. Give it identities, or give `matches`; if none of them "
                "is enrolled, set `unmatched_are_strangers=True`."
            )
        source.select(request.embedding.reading)
        source.rows = _probe_rows(source)
        if not source.rows:
            raise ValueError(f"{name} holds only references. Give samples that are captured like probes.")
        return Named(source, given or source.own_identities(), PROBE)

    known = _matched(request, source, enrolled)
    # Two shops' labels have nothing in common, so those of the calibration rows only tell the strangers apart.
    others = [f"{each} in {Path(name).name}" for each in given] if given else source.own_identities()
    identities = [known.get(row, others[row] if strangers else None) for row in source.rows]
    source.rows = [row for row in _probe_rows(source) if identities[row] is not None]
    if several := sum(identity is None for identity in known.values()):
        feedback.say(
            f"Calibration rows that matches join to several enrolled identities: {several:,}. They are left out, since "
            "each would pass for a false match. To use them, give those enrolled rows one name in a column identity."
        )
    if omitted := len(identities) - len(known):
        feedback.say(
            f"Calibration rows that no match names: {omitted:,}. "
            + ("They count as strangers." if strangers else "They are left out, since they may be enrolled.")
        )
    if not source.rows:
        raise ValueError(f"No row of {name} is left to calibrate on.")
    return Named(source, identities, PROBE)


def _probe_rows(source: Opened) -> list[int]:
    sides = source.entries.labels.get("sides")
    return [row for row in source.rows if not sides or sides[row] != REFERENCE]


def _matched(request: Enrolling, probes: Opened, enrolled: Named) -> dict[int, str | None]:
    from cove_lightning.data.match_tables import Catalogue, read_matches

    def catalogue(source: Opened) -> Catalogue:
        if (ids := source.entries.ids) is None:
            raise ValueError(f"{source.name} has no ids for `matches` to refer to. Name their column as `id_column`.")
        if len(rows := {each: row for row, each in enumerate(ids)}) < len(ids):
            repeated = Counter(ids).most_common(1)[0][0]
            raise ValueError(f"{source.name} has the id {repeated!r} more than once. Give each row its own id.")
        return Catalogue(Path(source.name), rows)

    path, reading = tables.existing("matches", request.matches), request.embedding.reading
    choices = Choices(match_columns=request.match_columns)
    encoding = Choices.encoding if path.suffix.lower() in tables.BINARY_SUFFIXES else reading.encoding
    found = read_matches(path, catalogue(probes), catalogue(enrolled.source), choices, encoding)
    return entries.matched_identities(found.probes, found.references, found.same, list(enrolled.identities))


def as_cohort(name: str, request: Enrolling) -> Named:
    """Entries with no identity each count as one of their own."""
    source = Opened(name, _beside(request, name))
    source.select(request.embedding.reading)
    return Named(source, source.entries.labels.get("identities") or source.own_identities(), None)

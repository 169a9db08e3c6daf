"""A table of matches between the ids of two others: which column is whose, and which rows are matches."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import permutations
from pathlib import Path

import numpy as np

from cove_lightning.core import feedback
from cove_lightning.core.chains import label_components
from cove_lightning.core.labels import tidy_label
from cove_lightning.data.choices import Choices
from cove_lightning.data.source import Source
from cove_lightning.data.tables import listings
from cove_lightning.data.tables.headers import column_key
from cove_lightning.data.tables.table_files import BINARY_SUFFIXES, Table, existing, read_table

_LABEL = re.compile(
    r"(is_?)?(label|match(ed|es|ing)?|same|duplicate|gold|target|class|y)|(gold|match)_label|(ground_)?truth"
)
# A few mistyped ids must not decide which column is whose.
_RIVAL_SHARE = 0.9
_LISTED_IDS = 5
_ADVICE = "Name the column of the probes' ids and then that of the references' as `match_columns`."


@dataclass(frozen=True)
class Catalogue:
    """A table's path, and the row of each of its ids."""

    path: Path
    rows: Mapping[str, int]


@dataclass(frozen=True)
class Matches:
    """For each row of a match table: the row of its probe, that of its reference, and whether they match."""

    table: Table
    columns: list[str]
    probes: np.ndarray
    references: np.ndarray
    same: np.ndarray


def read_matches(path: Path, probes: Catalogue, references: Catalogue, choices: Choices, encoding: str) -> Matches:
    """The rows of a match table, all of whose ids must be known."""
    named = list(map(column_key, choices.match_columns or ()))
    table = read_table(path, named, "`match_columns`", encoding)
    first, second = named[:2] or _id_columns(table, probes, references)
    rows = _rows(table, first, probes, references), _rows(table, second, references, probes)
    label = named[2] if named[2:] else _label_column(table, (first, second), ask=not named)
    same = np.ones(len(table.places), dtype=bool) if label is None else listings.match_labels(table, label)
    if not same.any():
        raise ValueError(f"No row of {path} is a match, by its column {label}. At least one must be.")
    return Matches(table, [first, second, *([label] if label else [])], *rows, same)


def _id_columns(table: Table, probes: Catalogue, references: Catalogue) -> tuple[str, str]:
    """The two columns whose values are the most often ids of the probes and of the references."""
    names = [name for name in table.names if not (_LABEL.fullmatch(name) and listings.are_match_labels(table, name))]
    cells = {name: [tidy_label(str(cell)) for cell in table.columns[name]] for name in names}
    hits = [{name: sum(cell in each.rows for cell in cells[name]) for name in names} for each in (probes, references)]
    fits = {(one, other): min(hits[0][one], hits[1][other]) for one, other in permutations(names, 2)}
    ranked = sorted(fits, key=lambda pair: -fits[pair])
    if not ranked or not fits[ranked[0]]:
        found = ", ".join(f"{name} ({table.columns[name][0]!r:.30})" for name in table.names)
        raise ValueError(
            f"{table.path} needs a column with ids of {probes.path}, such as {next(iter(probes.rows))!r}, and another "
            f"with ids of {references.path}, such as {next(iter(references.rows))!r}. Found {found}. If those tables "
            "have their ids in another column, name it as `id_column`."
        )
    best = ranked[0]
    if all(name in map(column_key, each.rows) for name, each in zip(best, (probes, references), strict=True)):
        raise ValueError(f"{table.path} starts with the ids {' and '.join(best)}. Put a header above them.")
    if ranked[1:] and fits[ranked[1]] >= _RIVAL_SHARE * fits[best]:
        raise ValueError(
            f"The values in {table.path} do not tell which column refers to which table, as when both are numbered "
            f"from 0: the ids of {probes.path} and {references.path} may be {' and '.join(best)}, or "
            f"{' and '.join(ranked[1])}. {_ADVICE}"
        )
    return best


def _rows(table: Table, name: str, own: Catalogue, other: Catalogue) -> np.ndarray:
    ids = table.ids(name)
    if unknown := list(dict.fromkeys(each for each in ids if each not in own.rows)):
        swapped = all(each in other.rows for each in ids)
        line = table.places[ids.index(unknown[0])]
        advice = f"They are ids of {other.path}. {_ADVICE}" if swapped else "Mend these ids, or delete their rows."
        raise ValueError(
            f"The column {name} of {table.path} has ids that {own.path} lacks: {len(unknown):,}, such as "
            f"{', '.join(map(repr, unknown[:_LISTED_IDS]))}, the first on {line}. {advice}"
        )
    return np.array([own.rows[each] for each in ids])


def _label_column(table: Table, ids: tuple[str, str], *, ask: bool) -> str | None:
    """The column that says which rows match. One that only looks so is not guessed at, since 1 may mean anything."""
    others = [name for name in table.names if name not in ids]
    called_so = list(filter(_LABEL.fullmatch, others))
    if len(called_so) == 1:
        return called_so[0]
    alike = [name for name in others if listings.are_match_labels(table, name)] if ask else []
    if doubtful := called_so or [name for name in alike if not listings.match_labels(table, name).all()]:
        otherwise = "" if called_so else ", or as those two alone if all rows match"
        raise ValueError(
            f"{' or '.join(doubtful)} may say which rows of {table.path} are matches. Give `match_columns` as "
            f"{' '.join(ids)} and the column that does{otherwise}."
        )
    return None


def matched_probes(
    probes: Source, enrolled: Source, matches: str | os.PathLike[str], choices: Choices, keep_unmatched: bool
) -> Source:
    """Those probes that may calibrate a gallery, each with the enrolled identity that a table of matches gives it.

    Args:
        keep_unmatched: Take the probes that no match names for strangers, and do not leave them out.
    """
    path = existing("matches", os.fspath(matches))
    encoding = Choices.encoding if path.suffix.lower() in BINARY_SUFFIXES else choices.encoding
    found = read_matches(path, _catalogue_of(probes), _catalogue_of(enrolled), choices, encoding)
    known = _reached(found, enrolled.labels["identities"])
    if several := sum(identity is None for identity in known.values()):
        feedback.say(
            f"Calibration rows that matches join to several enrolled identities: {several:,}. They are left out, since "
            "each would pass for a false match. To use them, give those enrolled rows one name in a column identity."
        )
    if omitted := len(probes) - len(known):
        fate = "count as strangers" if keep_unmatched else "are left out, since they may be enrolled"
        feedback.say(f"Calibration rows that no match names: {omitted:,}. They {fate}.")
    # Two shops' labels have nothing in common, so those of the probes only tell the strangers apart.
    own = replace(probes, ids=probes.labels.get("identities") or probes.ids).with_identity_per_row()
    identities = [known.get(row, name if keep_unmatched else None) for row, name in enumerate(own.labels["identities"])]
    rows = [row for row, identity in enumerate(identities) if identity is not None]
    if not rows:
        raise ValueError(f"No row of {probes.name} is left to calibrate on.")
    return probes.take(rows).with_labels(identities=list(filter(None, identities)))


def _catalogue_of(source: Source) -> Catalogue:
    if not source.ids:
        raise ValueError(f"{source.name} has no ids for `matches` to refer to. Name their column as `id_column`.")
    if len(rows := {each: row for row, each in enumerate(source.ids)}) < len(source):
        repeated = Counter(source.ids).most_common(1)[0][0]
        raise ValueError(f"{source.name} has the id {repeated!r} more than once. Give each row its own id.")
    return Catalogue(Path(source.name), rows)


def _reached(found: Matches, identities: list[str]) -> dict[int, str | None]:
    """For each probe that a match names, the identity of its references, or None if its chain reaches several."""
    left, right = found.probes[found.same], found.references[found.same]
    offset = int(found.probes.max()) + 1
    chains = label_components(left, right + offset, offset + len(identities))[left].tolist()
    reached: dict[int, set[str]] = defaultdict(set)
    for chain, row in zip(chains, right.tolist(), strict=True):
        reached[chain].add(identities[row])
    sole = {chain: min(names) if len(names) == 1 else None for chain, names in reached.items()}
    return {probe: sole[chain] for probe, chain in zip(left.tolist(), chains, strict=True)}

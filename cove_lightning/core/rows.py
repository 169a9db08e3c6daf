"""Labelled rows: checked, quantised embeddings with their labels, in the caller's order."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cove_lightning.core import devices, hashing
from cove_lightning.core.labels import as_labels, kept_rows
from cove_lightning.core.scoring import exact

MERGED_AT_ONCE = 64
SMALL_BYTES = 1 << 22
PROBE, REFERENCE = "probe", "reference"
SIDES = {PROBE: PROBE, "query": PROBE, REFERENCE: REFERENCE, "gallery": REFERENCE}
# Keys of booleans, with the side that True stands for.
SIDE_FLAGS = {f"is_{name}": side for name, side in SIDES.items()}


@dataclass(frozen=True)
class Rows:
    """Rows of a data set, whatever they were read from.

    Each field with a `header` is a column of labels, named as in Python calls. Its `header` is its name in a table. The
    metric's stored state lists the columns in this order, so a new one goes last. A row without a direction is all
    zeros here. Like a row of an unknown side, it is refused when it is scored.
    """

    vectors: Tensor
    identities: list[str] = field(metadata={"header": "identity"})
    sample_ids: list[str] | None = field(default=None, metadata={"header": "sample_id"})
    groups: list[str] | None = field(default=None, metadata={"header": "group"})
    sides: list[str] | None = field(default=None, metadata={"header": "side"})
    sessions: list[str] | None = field(default=None, metadata={"header": "session"})
    ids_are_made: bool = False  # by this package, for rows that came without any

    @classmethod
    def from_embeddings(cls, embeddings: Any, identities: Any, **labels: Any) -> "Rows":
        """Check and quantise a user's embeddings, and convert their labels to text."""
        matrix = exact.as_matrix(embeddings)
        given = {"identities": identities} | {name: each for name, each in labels.items() if each is not None}
        if isinstance(given.get("sides"), str):
            given["sides"] = [given["sides"]] * len(matrix)
        columns: dict[str, Any] = {
            name: as_labels(each, name, len(matrix), allow_missing=name == "identities") for name, each in given.items()
        }
        if "sides" in columns:
            columns["sides"] = normalise_sides(columns["sides"])
        return cls(devices.run_scoring(matrix.device, lambda device: exact.quantise(matrix.to(device))), **columns)

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> "Rows":
        """Read rows from a mapping with `embeddings` and labels, which may hold other keys too."""
        return cls.from_embeddings(values["embeddings"], **label_columns_in(values))

    @classmethod
    def from_argument(cls, name: str, value: Any, *, needs_identities: bool = True) -> "Rows":
        """Read a pool: a mapping with `embeddings` and labels, or `(embeddings, identities)` and perhaps sample ids.

        Unless it `needs_identities`, embeddings alone will do, and each row is then an identity of its own.
        """
        if _is_pair(value):
            value = dict(zip(("embeddings", *HEADERS), value, strict=False))
        if not needs_identities and not has_identities(value):
            value = dict(value) if isinstance(value, Mapping) else {"embeddings": value}
            count = len(exact.as_matrix(value["embeddings"], name)) if "embeddings" in value else 0
            value["identities"] = [f"row {row} of {name}" for row in range(count)]
        if not isinstance(value, Mapping) or "embeddings" not in value or not has_identities(value):
            raise ValueError(
                f"{name} must be a pair (embeddings, identities), or a mapping with those keys; found "
                f"{list(value) if isinstance(value, Mapping) else type(value).__name__}."
            )
        try:
            return cls.from_mapping(value)
        except ValueError as error:
            raise ValueError(f"In {name}: {error}") from None

    @classmethod
    def concatenate(cls, batches: Sequence["Rows"]) -> "Rows":
        """Join the rows of several batches."""
        batches = [batch for batch in batches if len(batch)]
        if not batches:
            raise ValueError("Found no samples.")
        if len(batches) == 1:
            return batches[0]
        require_same_width([batch.vectors for batch in batches])
        columns: dict[str, Any] = {}
        for name in HEADERS:
            parts = [getattr(batch, name) for batch in batches]
            if None not in parts:
                columns[name] = list(chain.from_iterable(parts))
            elif any(parts):
                raise ValueError(f"Some batches have {name} and some do not. Give them always or never.")
        device = batches[0].vectors.device
        return cls(
            torch.cat([batch.vectors.to(device) for batch in batches]),
            ids_are_made=any(batch.ids_are_made for batch in batches),
            **columns,
        )

    @property
    def labels(self) -> dict[str, list[str] | None]:
        """Every column of labels, by name."""
        return {name: getattr(self, name) for name in HEADERS}

    @property
    def has_own_ids(self) -> bool:
        """Whether the user gave the sample ids."""
        return self.sample_ids is not None and not self.ids_are_made

    def __len__(self) -> int:
        return len(self.vectors)

    def __getitem__(self, rows: Sequence[int]) -> "Rows":
        picked: dict[str, Any] = {name: each and [each[row] for row in rows] for name, each in self.labels.items()}
        return replace(self, vectors=self.vectors[list(rows)], **picked)

    def without_identities(self, identities: Collection[str] | None) -> "Rows":
        """Return the rows whose identity is not among the given ones."""
        return self[kept_rows(self.identities, set(identities))] if identities else self

    def append_to(self, batches: list["Rows"]) -> None:
        """Append these rows to a list of batches, and join its small batches now and then."""
        batches.append(self)
        if ends_in_small_pieces([batch.vectors for batch in batches[-MERGED_AT_ONCE:]]):
            with suppress(ValueError):  # batches that do not fit together are reported when they are scored
                batches[-MERGED_AT_ONCE:] = [Rows.concatenate(batches[-MERGED_AT_ONCE:])]

    def describe(self, row: int) -> str:
        """Return a row's number and labels, for messages."""
        sample = f", sample {self.sample_ids[row]!r}" if self.sample_ids else ""
        return f"{row} (identity {self.identities[row]!r}{sample})"

    def to(self, device: torch.device | str) -> "Rows":
        """Return the same rows on another device."""
        return replace(self, vectors=self.vectors.to(device))


HEADERS: dict[str, str] = {each.name: each.metadata["header"] for each in fields(Rows) if each.metadata}


def label_columns_in(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return each column of labels in a mapping, or None. A key may be singular too, as a table's header is.

    Sides may be booleans under a key that says which is which, such as `is_query`.
    """
    found = {name: values.get(header) if values.get(name) is None else values[name] for name, header in HEADERS.items()}
    flags = {key: values[key] for key in SIDE_FLAGS if values.get(key) is not None}
    return found | {"sides": sides_from_flags(flags)} if flags and found["sides"] is None else found


def sides_from_flags(flags: Mapping[str, Any]) -> list[str] | None:
    """Return the sides that columns such as `is_query` give, or None if every sample is on both sides."""
    readings, truths = [], set()
    for key, column in flags.items():
        values = [each.casefold() for each in as_labels(np.atleast_1d(_plain(column)), key)]
        if odd := set(values) - {"true", "1", "false", "0"}:
            raise ValueError(f"{key} must be true or false for each sample, found {min(odd)!r}.")
        if_false = REFERENCE if SIDE_FLAGS[key] == PROBE else PROBE
        readings.append([SIDE_FLAGS[key] if each in ("true", "1") else if_false for each in values])
        truths |= {each in ("true", "1") for each in values}
    if all(each == readings[0] for each in readings):
        return readings[0]
    if truths == {True}:
        return None
    raise ValueError(
        f"By {' and '.join(flags)}, only a part of the samples is on both sides or on neither. List a sample once for "
        "each of its sides, with `sides`."
    )


def _plain(column: Any) -> Any:
    return column.tolist() if hasattr(column, "tolist") else column


def has_identities(pool: Any) -> bool:
    """Whether a calibration pool or a cohort, in any of its forms, comes with identities."""
    return label_columns_in(pool)["identities"] is not None if isinstance(pool, Mapping) else _is_pair(pool)


def _is_pair(pool: Any) -> bool:
    """Whether a pool is `(embeddings, identities)`, perhaps with ids. A list of embeddings has more than three rows."""
    return isinstance(pool, tuple | list) and len(pool) in (2, 3)


def ends_in_small_pieces(matrices: Sequence[Tensor]) -> bool:
    """Whether the last `MERGED_AT_ONCE` matrices should be joined. Many small ones would fragment the heap."""
    tail = matrices[-MERGED_AT_ONCE:]
    return len(tail) == MERGED_AT_ONCE and all(matrix.nbytes < SMALL_BYTES for matrix in tail)


def normalise_sides(sides: Iterable[str]) -> list[str]:
    """Return each side as `probe` or `reference`, whichever synonym it used. An unknown side is left as it is."""
    return [SIDES.get(side.casefold(), side) for side in sides]


def check_side(text: object, name: str = "a sample") -> str:
    """Return a side as `probe` or `reference`, or raise an error in which `name` says where it stood."""
    (side,) = normalise_sides([str(text)])
    if side not in SIDES:
        hint = " Give booleans under the key `is_query` or `is_gallery`." if str(text) in ("True", "False") else ""
        raise ValueError(f"A side is probe or reference, or else query or gallery; {name} has {text!r}.{hint}")
    return side


def require_known_sides(sides: Iterable[str], name: str) -> None:
    """Refuse any side that is neither probe nor reference. `name` says whose sides they are."""
    for side in sorted(set(sides)):
        check_side(side, name)


def ids_from_embeddings(versions: Sequence[Rows]) -> list[str]:
    """Make a sample id for each row from its embeddings, so that the ids do not depend on the order of the rows.

    Args:
        versions: The same samples in the same order, as one encoder or several embed them.
    """
    first = versions[0]
    keys = np.sum([hashing.mix(hashing.row_keys(each.vectors.cpu().numpy())) for each in versions], axis=0)
    if first.sessions:
        keys += hashing.text_keys(first.sessions)
    copies: Counter[tuple[str, int, str]] = Counter()
    ids = []
    for identity, key, side in zip(first.identities, keys.tolist(), first.sides or first.identities, strict=True):
        copies[identity, key, side] += 1
        ids.append(f"{key:016x}-{copies[identity, key, side]}")
    return ids


def require_same_width(matrices: Sequence[Tensor]) -> None:
    """Refuse embeddings that cannot come from one encoder."""
    widths = sorted({matrix.shape[1] for matrix in matrices})
    if len(widths) > 1:
        raise ValueError(f"Embeddings must all have one width, found {' and '.join(map(str, widths))}.")

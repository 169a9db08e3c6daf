"""`TrainingRecord`, the hashes of the identities that trained an encoder, and `Overlap`, the answer to a look-up."""

import re
from base64 import b64decode, b64encode
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum, StrEnum
from itertools import compress
from typing import Any

import msgspec
import numpy as np

from cove_lightning.core import hashing
from cove_lightning.overlap import hash_keys

# The record's name in a checkpoint, a state_dict's metadata, a saved encoder and an encoder's description.
ENTRY = "cove_training_identities"
_ENTRY_OF_0_3 = "cove_seen_identities"
ENTRIES = (ENTRY, _ENTRY_OF_0_3)
TRAINED, VALIDATED = "trained", "validated"
# A loader may number the identities that a folder names, so labels of one kind say nothing about those of the other.
NUMBERS, NAMES = "numbers", "names"
_NUMBER = re.compile("0|-?[1-9][0-9]*")
_DIGITS = re.compile("-?[0-9]{1,18}")
_NO_RECORD = "the encoder has no record of the identities that trained it"


@dataclass(frozen=True)
class Overlap:
    """Whether any of a set of identities trained an encoder. The answer is yes, no, or not checked.

    It is true only for yes. `str` gives the answer in a sentence.

    Attributes:
        checked: The number of identities that were looked up, by their labels.
        trained: How many of them trained the encoder, or None if that could not be checked.
        validated: How many of them were validated on in training, or None if that could not be checked. Those
            identities only picked the checkpoint, and may calibrate.
        numbered: Whether all the labels that were looked up are numbers.
        reason: Why `trained` is None, if the encoder has a record of its training.
    """

    checked: int
    trained: int | None
    validated: int | None
    numbered: bool
    reason: str | None = None

    def __bool__(self) -> bool:
        return bool(self.trained)

    @property
    def picked_checkpoint(self) -> bool | None:
        """Whether any of the identities were validated on in training, or None if that is not known."""
        return None if self.validated is None else self.validated > 0

    def __str__(self) -> str:
        if self.trained:
            other = "numbers" if self.numbered else "names"
            return (
                f"Of these {self.checked:,} identities, {self.trained:,} trained the encoder, so the guarantee does "
                f"not hold for them. Use other identities. If they only share their {other} with the training "
                "identities, set `check_overlap=False`."
            )
        if self.trained is None:
            answer = f"Not checked for overlap with training: {self.reason or _NO_RECORD}."
        else:
            answer = (
                f"By their labels, none of these {self.checked:,} identities trained the encoder in a recorded run."
            )
        if self.validated:
            return f"{answer} Of these identities, {self.validated:,} were used to pick its checkpoint."
        return answer


class Gap(StrEnum):
    """Why a record may lack training identities. Such a record can show an overlap, but never rule one out."""

    UNLABELLED = "unlabelled"
    OTHER_PROCESSES = "other_processes"
    RENUMBERED = "renumbered"
    RELEASE_0_3 = "release_0_3"


_REASONS: dict[str, str] = {
    Gap.UNLABELLED: "some training batches showed no identities. Tell the callback where they are, as `identities`",
    Gap.RENUMBERED: "its training labels count from 0 or 1, as labels that were numbered afresh for a loss do",
    Gap.OTHER_PROCESSES: "the weights were saved in the middle of an epoch, with the identities of one process only",
    Gap.RELEASE_0_3: "its training was recorded by release 0.3, which could miss batches",
}


class Counting(IntEnum):
    """Whether a set of labels counts from 0 or 1, as those of a separately numbered split do."""

    NO = 0
    MAYBE = 1  # they could be a random part of such labels
    YES = 2

    @classmethod
    def of(cls, labels: Collection[str]) -> "Counting":
        """Judge a set of distinct labels."""
        if not all(map(_DIGITS.fullmatch, labels)):
            return cls.NO
        least, greatest = min(map(int, labels)), max(map(int, labels))
        if least <= 1:
            return cls.YES
        # The least of a random part lies within ten mean gaps of the start, all but once in 20,000 times.
        return cls.MAYBE if least <= 1 + 10 * greatest / len(labels) else cls.NO

    def may_collide_with(self, other: "Counting") -> bool:
        """Whether two sets of labels can be expected to share numbers by chance."""
        return min(self, other) >= Counting.MAYBE and max(self, other) == Counting.YES


@dataclass(frozen=True)
class HashedLabels:
    """The labels of one role and one kind, as sorted 64-bit hashes in base64, under the key with the id `key`."""

    key: str
    role: str
    kind: str
    counting: Counting
    hashes: str

    def found_among(self, labels: list[str], key: str) -> Iterable[str]:
        """Return the labels whose hashes are here."""
        known, asked = _decoded(self.hashes), _hashed(key, labels)
        return compress(labels, known.take(np.searchsorted(known, asked), mode="clip") == asked)


@dataclass(frozen=True)
class TrainingRecord:
    """The hashed identities of the runs that trained a set of weights. It is false if nothing is known."""

    parts: tuple[HashedLabels, ...] = ()
    gaps: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.parts or self.gaps)

    @classmethod
    def of_labels(cls, key_id: str, role: str, labels: Collection[str], *, has_indices: bool) -> "TrainingRecord":
        """Hash the labels of one role. `has_indices` says that their data set also numbers them from 0."""
        parts = []
        for kind, own in _by_kind(labels).items():
            counting = Counting.YES if has_indices and kind == NUMBERS else Counting.of(own)
            hashes = _encoded(_hashed(hash_keys.find(key_id) or "", own))
            parts.append(HashedLabels(key_id, role, kind, counting, hashes))
        return cls(tuple(parts))

    @classmethod
    def within(cls, holder: Mapping[str, Any] | None) -> "TrainingRecord":
        """Read the record of a checkpoint or of an encoder's description. It is empty if that has none."""
        holder = holder or {}
        if ENTRY in holder:
            return msgspec.convert(holder[ENTRY], cls)
        # Release 0.3 stored each key in the open, as `salt`. From here on it is kept apart like any other.
        parts = tuple(
            HashedLabels(hash_keys.keep(each["salt"]), each["role"], each["kind"], Counting.YES, each["hashes"])
            for each in holder.get(_ENTRY_OF_0_3) or ()
        )
        return cls(parts, (Gap.RELEASE_0_3,) if parts else ())

    @classmethod
    def union(cls, records: Iterable["TrainingRecord"]) -> "TrainingRecord":
        """Return one record with the hashes and the gaps of several."""
        parts: dict[tuple[str, str, str], HashedLabels] = {}
        gaps: set[str] = set()
        for record in records:
            gaps.update(record.gaps)
            for part in record.parts:
                first = parts.setdefault((part.key, part.role, part.kind), part)
                if first != part:
                    hashes = _encoded(np.r_[_decoded(first.hashes), _decoded(part.hashes)])
                    counting = max(first.counting, part.counting)
                    parts[part.key, part.role, part.kind] = replace(part, hashes=hashes, counting=counting)
        return cls(tuple(parts.values()), tuple(sorted(gaps)))

    @property
    def key_ids(self) -> list[str]:
        """The ids of the keys that its hashes need."""
        return list(dict.fromkeys(part.key for part in self.parts))

    def entry(self) -> dict[str, Any]:
        """Return what to add to a checkpoint or a description, in built-in types."""
        return {ENTRY: msgspec.to_builtins(self)} if self else {}

    def overlap(self, identities: Iterable[str]) -> Overlap:
        """Look up identities by their labels."""
        labels = set(identities)
        by_kind = _by_kind(labels) if self.parts else {}
        trained, reasons = self._count(TRAINED, by_kind)
        validated, doubts = self._count(VALIDATED, by_kind)
        reasons += [_REASONS.get(gap, "its record is incomplete") for gap in self.gaps]
        is_known = trained or (trained == 0 and not reasons)
        return Overlap(
            checked=len(labels),
            trained=trained if is_known else None,
            validated=validated if validated or not doubts else None,
            numbered=all(map(str.isdecimal, labels)),
            reason=None if is_known else next(iter(reasons), None),
        )

    def _count(self, role: str, by_kind: Mapping[str, list[str]]) -> tuple[int | None, list[str]]:
        """Count the labels that had a role, or None if nobody had it. Also return why any hashes were unusable."""
        parts = [part for part in self.parts if part.role == role]
        found: set[str] = set()
        reasons = []
        for part in parts:
            key, labels = hash_keys.find(part.key), by_kind.get(part.kind)
            if key is None:
                reasons.append(
                    f"the key of its record is missing. Copy {hash_keys.file_name(part.key)} from beside the run's "
                    "checkpoints to beside this one, and load the checkpoint with load_encoder"
                )
            elif labels is None:
                reasons.append(f"its training labels were {part.kind}, and these are not")
            elif part.counting.may_collide_with(Counting.of(labels)):
                reasons.append("both its training labels and these count from 0 or 1, so equal numbers prove nothing")
            else:
                found.update(part.found_among(labels, key))
        return (len(found) if parts else None), reasons


def look_up(description: Mapping[str, Any] | None, identities: Iterable[str]) -> Overlap:
    """Look up identities in the training record of an encoder's description."""
    overlap = TrainingRecord.within(description).overlap(identities)
    return overlap if description else replace(overlap, reason="the encoder of these embeddings is not known")


def without_hashes(description: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Return an encoder's description without its training record."""
    return None if description is None else {key: value for key, value in description.items() if key not in ENTRIES}


def _by_kind(labels: Iterable[str]) -> dict[str, list[str]]:
    by_kind: dict[str, list[str]] = {}
    for label in labels:
        by_kind.setdefault(NUMBERS if _NUMBER.fullmatch(label) else NAMES, []).append(label)
    return by_kind


def _hashed(key: str, labels: Iterable[str]) -> np.ndarray:
    return hashing.text_keys(key + label for label in labels)


def _encoded(hashes: np.ndarray) -> str:
    return b64encode(np.unique(hashes).astype("<u8").tobytes()).decode()


def _decoded(text: str) -> np.ndarray:
    return np.frombuffer(b64decode(text), "<u8")

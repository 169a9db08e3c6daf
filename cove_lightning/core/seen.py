"""The identities that trained an encoder or chose its checkpoint, and so must not calibrate it."""

import re
import secrets
from base64 import b64decode, b64encode
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np

from cove_lightning.core import hashing
from cove_lightning.core.warning_classes import GuaranteeWarning, warn

# The key in a checkpoint and in an encoder's description.
KEY = "cove_seen_identities"
TRAINED, VALIDATED = "trained", "validated"
# A loader may number the identities that a folder names, so labels of one kind say nothing about those of the other.
NUMBERS, NAMES = "numbers", "names"
_NUMBER = re.compile("0|-?[1-9][0-9]*")


@dataclass(frozen=True)
class Overlap:
    """How many of some identities an encoder's training run had seen. As text, it says so in plain words.

    Attributes:
        checked: The number of identities that were looked up, by their labels.
        trained, validated: How many of them the run trained on, and validated on. None where that is not known,
            because it saw no labels, or only numbers where these are names, or the reverse.
        numbered: Whether all those labels are numbers, which two splits can share by chance.
    """

    checked: int
    trained: int | None
    validated: int | None
    numbered: bool

    def __bool__(self) -> bool:
        return bool(self.trained or self.validated)

    @property
    def picked_checkpoint(self) -> bool | None:
        """Whether the run validated on any of them, or None if that is not known."""
        return None if self.validated is None else self.validated > 0

    def __str__(self) -> str:
        if not self:
            return self._what_was_checked()
        counts = [f"{self.trained:,} trained the encoder"] if self.trained else []
        counts += [f"{self.validated:,} were validated on, and so picked its checkpoint"] if self.validated else []
        chance = "Labels that are numbered from 0 in each split collide by chance. " if self.numbered else ""
        return (
            f"Of these {self.checked:,} identities, {' and '.join(counts)}. The guarantee does not hold for them: use "
            f"other identities. {chance}If they only share their labels, calibrate or evaluate with "
            "`check_overlap=False`."
        )

    def _what_was_checked(self) -> str:
        known = [role for role in (TRAINED, VALIDATED) if getattr(self, role) is not None]
        unknown = [role for role in (TRAINED, VALIDATED) if role not in known]
        sentences = []
        if unknown:
            sentences.append(
                f"Whom the encoder's run {' or '.join(unknown)} on cannot be checked, since it showed no labels like "
                "these under the key identities."
            )
        if known:
            sentences.append(
                f"By their labels, none of these {self.checked:,} identities is one that the encoder's run "
                f"{' or '.join(known)} on."
            )
        caution = "These must not have trained or chosen it in any way, such as in pretraining or an earlier run."
        return " ".join([*sentences, caution])


@dataclass(frozen=True)
class SeenIdentities:
    """For each salt, role and kind of label, the sorted 64-bit hashes of some labels. It is false while empty."""

    hashes: Mapping[tuple[str, str, str], np.ndarray] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.hashes)

    @classmethod
    def within(cls, holder: Mapping[str, Any] | None) -> "SeenIdentities":
        """Those that a checkpoint or an encoder's description holds."""
        stored = (holder or {}).get(KEY) or ()
        places = ((each["salt"], each["role"], each["kind"]) for each in stored)
        hashes = (np.frombuffer(b64decode(each["hashes"]), "<u8") for each in stored)
        return cls(dict(zip(places, hashes, strict=True)))

    def entry(self) -> dict[str, list[dict[str, str]]]:
        """What to add to a checkpoint or a description. It is empty if there is nothing to remember."""
        stored = [
            {"salt": salt, "role": role, "kind": kind, "hashes": b64encode(keys.astype("<u8").tobytes()).decode()}
            for (salt, role, kind), keys in self.hashes.items()
        ]
        return {KEY: stored} if stored else {}

    def joined(self, other: "SeenIdentities") -> "SeenIdentities":
        """These and some others."""
        hashes = dict(self.hashes)
        for place, keys in other.hashes.items():
            hashes[place] = np.union1d(hashes.get(place, keys), keys)
        return SeenIdentities(hashes)

    def with_labels(self, role: str, labels: Collection[str]) -> "SeenIdentities":
        """These and some more. A run keeps its first salt, so that a label which comes again adds nothing."""
        salt = next((salt for salt, *_ in self.hashes), None) or secrets.token_hex(16)
        hashes = {(salt, role, kind): _hashed(salt, own) for kind, own in _by_kind(labels).items()}
        return self.joined(SeenIdentities(hashes))

    def overlap(self, identities: Iterable[str]) -> Overlap | None:
        """How many of some identities are among these, or None if nothing is remembered."""
        if not self:
            return None
        labels = set(identities)
        by_kind = _by_kind(labels)
        found: dict[str, set[str]] = {}
        for (salt, role, kind), keys in self.hashes.items():
            if kind in by_kind:
                own = _hashed(salt, by_kind[kind])
                is_seen = keys.take(np.searchsorted(keys, own), mode="clip") == own
                found.setdefault(role, set()).update(compress(by_kind[kind], is_seen))
        trained, validated = (len(found[role]) if role in found else None for role in (TRAINED, VALIDATED))
        return Overlap(len(labels), trained, validated, all(map(str.isdecimal, labels)))


def checked(description: Mapping[str, Any] | None, identities: Iterable[str]) -> Overlap | None:
    """The overlap of some identities with those that a described encoder has seen, with a warning if there is one."""
    overlap = SeenIdentities.within(description).overlap(identities)
    if overlap:
        warn(str(overlap), GuaranteeWarning)
    return overlap


def forgotten(description: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """An encoder's description without the hashes."""
    return None if description is None else {key: value for key, value in description.items() if key != KEY}


def _by_kind(labels: Iterable[str]) -> dict[str, list[str]]:
    by_kind: dict[str, list[str]] = {}
    for label in labels:
        by_kind.setdefault(NUMBERS if _NUMBER.fullmatch(label) else NAMES, []).append(label)
    return by_kind


def _hashed(salt: str, labels: Iterable[str]) -> np.ndarray:
    return hashing.text_keys(salt + label for label in labels)

"""The identities that trained an encoder or chose its checkpoint, and so must not calibrate it."""

import secrets
from base64 import b64decode, b64encode
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cove_lightning.core import hashing
from cove_lightning.core.warning_classes import GuaranteeWarning, warn

# The key in a checkpoint and in an encoder's description.
KEY = "cove_seen_identities"
TRAINED, VALIDATED = "trained", "validated"


@dataclass(frozen=True)
class Overlap:
    """How many of some identities an encoder's training run had seen. As text, it says so in plain words.

    Attributes:
        checked: The number of identities that were looked up, by their labels.
        trained, validated: How many of them the run trained on, and validated on. None where it could not tell.
        numbered: Whether all those labels are numbers, which two splits can share by chance.
    """

    checked: int
    trained: int | None
    validated: int | None
    numbered: bool

    def __bool__(self) -> bool:
        return bool(self.trained or self.validated)

    def __str__(self) -> str:
        if not self:
            known = [verb for verb in (TRAINED, VALIDATED) if getattr(self, verb) is not None]
            unknown = "" if self.trained is not None else " Its batches did not show whom it trained on."
            return (
                f"By their labels, none of these {self.checked:,} identities is one that the encoder's run "
                f"{' or '.join(known)} on.{unknown} They must not have trained or chosen it in any other way either, "
                "such as in pretraining."
            )
        counts = [f"{self.trained:,} trained the encoder"] if self.trained else []
        counts += [f"{self.validated:,} were validated on, and so picked its checkpoint"] if self.validated else []
        chance = "Labels that are numbered from 0 in each split collide by chance. " if self.numbered else ""
        return (
            f"Of these {self.checked:,} identities, {' and '.join(counts)}. The guarantee does not hold for them: use "
            f"other identities. {chance}If they only share their labels, set `check_overlap=False`."
        )


@dataclass(frozen=True)
class SeenIdentities:
    """For each salt and role, the sorted 64-bit hashes of some labels. It is false while it holds none."""

    hashes: Mapping[tuple[str, str], np.ndarray] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.hashes)

    @classmethod
    def within(cls, holder: Mapping[str, Any] | None) -> "SeenIdentities":
        """Those that a checkpoint or an encoder's description holds."""
        stored = (holder or {}).get(KEY) or ()
        return cls({(each["salt"], each["role"]): np.frombuffer(b64decode(each["hashes"]), "<u8") for each in stored})

    def entry(self) -> dict[str, list[dict[str, str]]]:
        """What to add to a checkpoint or a description. It is empty if there is nothing to remember."""
        stored = [
            {"salt": salt, "role": role, "hashes": b64encode(keys.astype("<u8").tobytes()).decode()}
            for (salt, role), keys in self.hashes.items()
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
        if not labels:
            return self
        salt = next((salt for salt, _ in self.hashes), None) or secrets.token_hex(16)
        return self.joined(SeenIdentities({(salt, role): _hashed(salt, labels)}))

    def overlap(self, identities: Iterable[str]) -> Overlap | None:
        """How many of some identities are among these, or None if nothing is remembered."""
        if not self:
            return None
        labels = list(set(identities))
        found: dict[str, np.ndarray] = {}
        for (salt, role), keys in self.hashes.items():
            own = _hashed(salt, labels)
            found[role] = found.get(role, False) | (keys.take(np.searchsorted(keys, own), mode="clip") == own)
        trained, validated = (int(found[role].sum()) if role in found else None for role in (TRAINED, VALIDATED))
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


def _hashed(salt: str, labels: Iterable[str]) -> np.ndarray:
    return hashing.text_keys(salt + label for label in labels)

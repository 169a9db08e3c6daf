"""All that a gallery holds at one moment. A change makes new contents, so other threads see the old or the new."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from cove_lightning.core import hashing
from cove_lightning.core.labels import check_identities, find_damage
from cove_lightning.core.rules.best_score import Strangers
from cove_lightning.core.scoring.scores import Units
from cove_lightning.deploy.gallery import calibration
from cove_lightning.deploy.gallery.calibration import CalibrationScores
from cove_lightning.deploy.gallery.roster import Part, Roster, kin_keys

# A gallery that calibrates on the enrolled takes one newcomer that a search may have picked for so many of its base.
BASE_PER_SEARCHED = 10
# Removals are never refused, and can leave a smaller base. Past this, its FPIR may be a quarter over the promise.
LEAST_BASE_PER_SEARCHED = 4


@dataclass(frozen=True)
class Contents:
    """The enrolled samples, those that were `given` to calibrate on, and the calibration that follows from both.

    Attributes:
        seed: Turns names into the keys of identities.
        searched: The enrolled names that a search may have picked. The other identities are the gallery's base.
    """

    enrolled: Roster
    given: Roster | None
    calibrated: CalibrationScores
    seed: int
    searched: frozenset[str] = frozenset()

    @classmethod
    def empty(cls, like: Units, given: Roster | None, fpir: float, confidence: float | None, seed: int) -> "Contents":
        """Contents in which nobody is enrolled yet."""
        nobody = Roster.empty(like)
        return cls(
            nobody,
            given,
            calibration.score_samples(*calibration.choose_rule_and_samples(nobody, given, fpir, confidence), nobody),
            seed,
        )

    @property
    def _rosters(self) -> list[Roster]:
        return [self.enrolled] if self.given is None else [self.enrolled, self.given]

    @property
    def names(self) -> list[str]:
        """The names of the identities that are enrolled or calibrate. One that does both comes twice."""
        return [name for roster in self._rosters for name in roster.names]

    def one_of_each(self, most: int) -> Tensor:
        """Return one sample each for `most` enrolled identities, and for half as many calibration identities."""
        references = self.enrolled.lowest(most)
        if self.given is None:
            return references.units.vectors
        probes = self.given.lowest(min(most, len(self.given.keys) + 1) // 2)
        others = references[np.flatnonzero(~np.isin(references.owners, probes.owners))]
        return Part.joined([probes, others]).units.vectors

    def every_unit(self) -> Iterator[Tensor]:
        """The enrolled and the calibration samples, in parts."""
        return (part.units.vectors for roster in self._rosters for part in roster.parts)

    def label_doubts(self, newcomers: Collection[str], others: Collection[str]) -> list[str]:
        """Run `check_identities` on new names, together with the gallery's names and the `others`.

        Only names that may be other spellings of the new ones are looked at, so that one `add` stays cheap.
        """
        names = set(newcomers)
        if others or any(len(roster.keys) for roster in self._rosters):
            kin = kin_keys(newcomers)
            names.update(np.array(list(others), dtype=object)[np.isin(kin_keys(others), kin)])
            names.update(*(roster.names[np.isin(roster.kin, kin)] for roster in self._rosters))
        if not find_damage(names):
            return check_identities(names, can_ignore=False)
        # Whether damage is certain depends on all the names, whose own doubts have been told before.
        earlier = set(others).union(*(roster.names for roster in self._rosters))
        doubts = check_identities(names | earlier, can_ignore=False)
        told = check_identities(earlier, can_ignore=False)
        return [doubt for doubt in doubts if doubt not in told]

    def keys_of_known(self, names: Sequence[str], verb: str) -> np.ndarray:
        """The keys of names that must all be enrolled or calibrate. `verb` says what the error has prevented."""
        keys = hashing.identity_keys(names, self.seed)
        unknown = np.flatnonzero(~np.any([roster.has(keys) for roster in self._rosters], axis=0))
        if len(unknown):
            raise ValueError(
                f"The gallery has no identity {names[unknown[0]]!r} ({len(unknown):,} unknown). Nothing was {verb}."
            )
        return keys

    def with_samples(self, units: Units, names: Sequence[str]) -> "Contents":
        """Return the contents with these samples enrolled, each under its name."""
        added = Part.of(units, hashing.identity_keys(names, self.seed))
        return self._recalibrated(self.enrolled.with_samples(added, names), self.given, [added])

    @property
    def _is_exposed_to_searches(self) -> bool:
        """Whether it gives matches and calibrates on its own identities, so that enrolling by search can harm it."""
        return bool(self.calibrated.depth) and not isinstance(self.calibrated.rule, Strangers)

    def with_searched(self, names: Collection[str]) -> "Contents":
        """Return the contents with these names marked as picked by a search, or refuse if that would break the FPIR.

        Enrolling only probes that found no match hides close pairs from every calibration but that on strangers.
        """
        searched = self.searched.union(names)
        base = len(self.enrolled.keys) - len(searched)
        room = base // BASE_PER_SEARCHED
        if names and len(searched) > room and self._is_exposed_to_searches:
            raise ValueError(
                "This gallery calibrates on its own identities, so it takes new ones up to a tenth of its base of "
                f"{base:,} (the identities that no search picked). That leaves room for "
                f"{max(room - len(self.searched), 0):,}, and you are adding {len(names):,}. Enrolling only probes that "
                "found no match hides close pairs, and can multiply the FPIR. If no search decided who is enrolled, "
                "set `unsearched=True`. Otherwise build the gallery again with strangers as `calibration`, and it "
                "takes any number."
            )
        return replace(self, searched=searched)

    def require_sound(self) -> None:
        """Refuse to decide where removals have left a gallery that calibrates mostly on what searches picked."""
        base = len(self.enrolled.keys) - len(self.searched)
        if self._is_exposed_to_searches and len(self.searched) * LEAST_BASE_PER_SEARCHED > base:
            raise ValueError(
                f"This gallery calibrates on its own identities, and a search may have picked {len(self.searched):,} "
                f"of them, against {base:,} that no search picked. That hides close pairs, so its FPIR does not hold. "
                "Build it again with strangers as `calibration`, or with all its identities at once if no search "
                "picked them."
            )

    def without(self, keys: np.ndarray) -> "Contents":
        """Return the contents without these identities and their calibration samples."""
        rest = self._recalibrated(self.enrolled.without(keys), self.given and self.given.without(keys))
        return replace(rest, searched=self.searched - self._enrolled_among(keys))

    def merged(self, keys: np.ndarray, name: str) -> "Contents":
        """Return the contents with all the samples of these identities moved to the identity `name`."""
        key = hashing.identity_keys([name], self.seed)
        keys = np.r_[keys, key]
        rest = self.without(keys)
        if self.given is not None and rest.given is not None:
            probes = self.given.samples_of(keys)
            given = rest.given.with_one_of_each(Part.of(probes, key.repeat(len(probes))), [name] * len(probes))
            rest = replace(rest, given=given)
        if (merged := self._enrolled_among(keys)) and merged <= self.searched:
            rest = replace(rest, searched=rest.searched | {name})
        references = self.enrolled.samples_of(keys)
        return rest.with_samples(references, [name] * len(references))

    def _enrolled_among(self, keys: np.ndarray) -> set[str]:
        return set(self.enrolled.names_of(keys[self.enrolled.has(keys)]))

    def _recalibrated(self, enrolled: Roster, given: Roster | None, added: Sequence[Part] = ()) -> "Contents":
        promised = self.calibrated.rule
        rule, samples = calibration.choose_rule_and_samples(enrolled, given, promised.fpir, promised.confidence)
        calibrated = calibration.score_samples(rule, samples, enrolled, self.calibrated, added)
        return replace(self, enrolled=enrolled, given=given, calibrated=calibrated)

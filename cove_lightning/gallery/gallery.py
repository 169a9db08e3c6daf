"""`Gallery`: which enrolled identity a probe is, or that it is none of them."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from cove_lightning.core import exact, hashing, options
from cove_lightning.core.budgets import Guarantee
from cove_lightning.core.labels import as_labels, check_identities
from cove_lightning.core.nearest import Nearest, nearest
from cove_lightning.core.rows import Rows
from cove_lightning.core.scores import Units, needs_cohort
from cove_lightning.gallery import calibration as calibrating
from cove_lightning.gallery import stored
from cove_lightning.gallery.calibration import Advance, Calibrated
from cove_lightning.gallery.results import Candidate, Found, ThresholdPair
from cove_lightning.gallery.roster import Part, Roster
from cove_lightning.gallery.stored import GALLERY, GalleryManifest
from cove_lightning.hub import remote
from cove_lightning.render import guarantee as wording
from cove_lightning.storage import locks
from cove_lightning.verifier import choosing, publishing
from cove_lightning.verifier.encoder_record import EncoderRecord, description_of, require_sides

NEAR_IDENTICAL = 0.999


@dataclass(frozen=True)
class _State:
    """All that a change replaces, in one step, so that a search in another thread sees the old or the new."""

    enrolled: Roster
    given: Roster | None
    calibrated: Calibrated | None = None


class Gallery:
    """Finds each probe's identity among those enrolled, and gives a stranger a match at a guaranteed rate at most.

    That rate is the FPIR. A match of an enrolled probe to the wrong identity is not covered by it.

    Args:
        embeddings: The enrolled samples, any number for each identity. Products run on their device.
        identities: An integer or string for each row. Results give them as text.
        fpir: The share of strangers that may get a match.
        calibration: `(embeddings, identities)` captured like future probes, of strangers or of enrolled identities.
            Without it the gallery calibrates on itself, which assumes that probes are like its own samples.
        confidence: Keep the FPIR for this one calibration with this probability. It needs strangers.
        score: `cosine`, `csls` or `snorm`. `cohort`, `cohort_top_k` and `encoder` are as for a `Verifier`.
        seed: Picks the sample of each identity that calibrates.

    Example:
        >>> gallery = Gallery(torch.eye(30)[:20], [f"item {each}" for each in range(20)], fpir=0.1)
        >>> gallery.search(torch.eye(30)[[3, 25]]).identities
        ['item 3', None]
    """

    def __init__(
        self,
        embeddings: Any,
        identities: Any,
        *,
        fpir: float = 0.01,
        calibration: Any = None,
        confidence: float | None = None,
        score: str = "cosine",
        cohort: Any = None,
        cohort_top_k: int | None = None,
        encoder: Any = None,
        seed: int = 0,
    ) -> None:
        rows = Rows.of(embeddings, identities)
        given = None if calibration is None else Rows.given_as("calibration", calibration)
        named = [each for each in (rows, given) if each is not None]
        others = choosing.cohort_apart_from(cohort, named)
        self._configure(rows.vectors, fpir, confidence, score, others, cohort_top_k, encoder, seed)
        self._enrol_first(rows, given)

    def _configure(
        self,
        like: Tensor,
        fpir: float,
        confidence: float | None,
        score: str,
        cohort: choosing.Chosen | None,
        top_k: int | None,
        encoder: Any,
        seed: int,
    ) -> Self:
        promised = Guarantee(options.share("fpir", fpir), confidence)
        self.fpir, self.confidence, self.score, self.width = promised.far, promised.confidence, score, like.shape[1]
        self.encoder = None if encoder is None else description_of(encoder)
        self._seed, self._device = options.whole("seed", seed, 0), like.device
        self._score = choosing.score_with(score, cohort, top_k, like)
        return self

    def _enrol_first(self, rows: Rows, given: Rows | None, advance: Advance = lambda count: None) -> None:
        calibrating.require_strangers(self.confidence, given.identities if given else (), rows.identities)
        if given is None and self._score.cohort_is_reference is not None:
            raise ValueError("The cohort has two sides, so probes are unlike the gallery. Give some as `calibration`.")
        require_sides(self.encoder, given is not None, "For a gallery, give probes as `calibration`.")
        probes = None
        if given is not None:
            part = self._part(given, "calibration", enrolled=False)
            chosen = part.one_of_each()  # the other samples are never used, and so are not kept
            probes = Roster.empty(part.units).with_samples(part, given.identities)
            probes = Roster.empty(part.units).with_samples(chosen, probes.names_of(chosen.owners).tolist())
        self._state = _State(Roster.empty(self._units(rows.vectors[:0], enrolled=True)), probes)
        self._add(rows, advance)

    def search(self, probes: Any, *, top_k: int = 1) -> Found:
        """Each probe's match or None, with its `top_k` nearest identities.

        If the FPIR is unreachable, a warning says so and nothing is matched.
        """
        matrix = self._encoder.matrix(probes, "probes")
        found = self._search(exact.quantise(matrix.to(self._device)), top_k)
        device = probes.device if isinstance(probes, Tensor) and not probes.is_mps else "cpu"
        return replace(found, scores=found.scores.to(device), p_values=found.p_values.to(device))

    def add(self, embeddings: Any, identities: Any) -> None:
        """Enrol new identities, or more samples of enrolled ones. A stranger who is enrolled stops being one.

        Enrol whoever comes, not only probes that found no match: that hides close pairs, and breaks the guarantee.
        """
        self._add(Rows.of(embeddings, identities))

    def remove(self, identities: Any) -> None:
        """Forget one identity or several, with their calibration samples."""
        single = isinstance(identities, str | int | np.integer)
        names = as_labels(
            [identities] if single else list(identities) if isinstance(identities, set) else identities, "identities"
        )
        keys, state = hashing.identity_keys(names, self._seed), self._state
        known = state.enrolled.has(keys) | (state.given is not None and state.given.has(keys))
        if not known.all():
            unknown = [name for name, found in zip(names, known, strict=True) if not found]
            raise ValueError(
                f"The gallery has no identity {unknown[0]!r} ({len(unknown):,} unknown). Nothing was removed."
            )
        self._settle(state.enrolled.without(keys), state.given and state.given.without(keys))

    def cosine_threshold(self) -> float:
        """For a vector database: a best cosine strictly above this is a match. Ask again after each change.

        Raises:
            ValueError: If the FPIR is unreachable, or the score is not the cosine.
        """
        if needs_cohort(self.score):
            raise ValueError(f'No cosine threshold stands for the {self.score} score. Enrol with `score="cosine"`.')
        if reason := self._calibrated.why_unreachable():
            raise ValueError(reason)
        # The other system scores unrounded embeddings, so allow for the most that rounding can move a cosine.
        return self._calibrated.threshold / exact.scale(self.width) ** 2 + exact.rounding_margin(self.width)

    def threshold_pairs(self) -> list[ThresholdPair]:
        """The highest calibration scores, the last of which a match must beat. Look here for duplicates."""
        state, best = self._state, self._calibrated.best
        order = np.argsort(-best.scores[:, 0], kind="stable")[: self._calibrated.depth]
        order = order[best.scores[order, 0] > -np.inf]
        names = (state.given or state.enrolled).names_of(self._calibrated.samples.owners[order])
        scores = self._calibrated.samples.units.readable(best.scores[order, 0]).tolist()
        return list(map(ThresholdPair, names, state.enrolled.names_of(best.owners[order, 0]), scores))

    @property
    def identities(self) -> list[str]:
        """The enrolled names, sorted."""
        return sorted(self._state.enrolled.names)

    @property
    def calibrated_on(self) -> str:
        """Whose samples calibrate it now: `strangers`, the `gallery` itself, or samples of the `enrolled`."""
        return self._calibrated.rule.name

    @property
    def assumption(self) -> str:
        """What must be true for the FPIR to hold."""
        return self._calibrated.rule.assumption

    @property
    def num_calibration(self) -> int:
        """How many identities calibrate it."""
        return len(self._calibrated.samples)

    @property
    def level(self) -> float:
        """The most that its FPIR is on average. It is 0 while `fpir` is unreachable."""
        return self._calibrated.rule.level(self.num_calibration)

    def check_encoder(self, encoder: Any) -> None:
        """Raise a ValueError unless this `Encoder` embeds as the one that enrolled did."""
        self._encoder.check(encoder)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> Path:
        """Write the gallery into a folder, whole or not at all, and return the folder."""
        return GALLERY.save(folder, GALLERY.pack(*self._stored()))

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        *,
        revision: str | None = None,
        token: str | None = None,
        device: str | torch.device = "cpu",
    ) -> Self:
        """Load a gallery from a folder or a Hub repository. It answers as it did when it was saved."""
        saved, tensors = GALLERY.load(source, revision, token)
        parts = [each.to(device) for each in stored.parts_in(tensors)]
        cohort = choosing.Chosen(tensors["cohort"], saved.cohort_probes) if "cohort" in tensors else None
        gallery = cls.__new__(cls)._configure(
            parts[0], saved.fpir, saved.confidence, saved.score, cohort, saved.cohort_top_k, saved.encoder, saved.seed
        )
        enrolled, given = gallery._roster(parts, saved.identities, enrolled=True), None
        if saved.calibration is not None:
            given = gallery._roster([tensors["calibration"].to(device)], saved.calibration, enrolled=False)
        chosen = calibrating.choose(enrolled, given, gallery.fpir, gallery.confidence)
        gallery._state = _State(enrolled, given, Calibrated(*chosen, saved.best()))
        return gallery

    @classmethod
    @contextmanager
    def editing(cls, folder: str | os.PathLike[str]) -> Iterator[Self]:
        """Load a saved gallery, and save it if the block ends well. Two edits at once take turns, and lose neither."""
        if not Path(folder).expanduser().is_dir():
            raise FileNotFoundError(f"{folder} is not a folder, so it holds no gallery to change.")
        with locks.locked(folder):
            yield (gallery := cls.from_pretrained(folder))
            gallery.save_pretrained(folder)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool = True,
        create_pr: bool = False,
        dry_run: bool = False,
        token: str | None = None,
    ) -> remote.Push:
        """Upload the gallery, with all its embeddings and names. Options are those of `Report.push_to_hub`."""
        manifest, tensors = self._stored()
        about = wording.about_gallery(len(self), self.score, self._calibrated.rule)
        how = {"private": private, "create_pr": create_pr, "dry_run": dry_run, "token": token}
        return publishing.push(GALLERY, manifest, tensors, about, repo_id, **how)

    def __len__(self) -> int:
        return len(self._state.enrolled.keys)

    def __repr__(self) -> str:
        return f"Gallery({len(self):,} identities, fpir={self.fpir:g}, calibrated_on={self.calibrated_on!r})"

    @property
    def _encoder(self) -> EncoderRecord:
        return EncoderRecord(GALLERY.noun, self.width, self.encoder)

    @property
    def _calibrated(self) -> Calibrated:
        assert self._state.calibrated is not None
        return self._state.calibrated

    def _units(self, vectors: Tensor, *, enrolled: bool) -> Units:
        """A cohort with sides describes each by its other side. Sides then play no further part."""
        return replace(self._score.units(vectors, np.full(len(vectors), enrolled)), is_reference=None)

    def _part(self, rows: Rows, name: str, *, enrolled: bool) -> Part:
        vectors = self._encoder.matrix(rows.vectors, name).to(self._device)
        exact.require_directions(vectors, name, rows.describe)
        for warning in check_identities(rows.identities):
            warnings.warn(warning.partition(" To leave them out")[0], stacklevel=4)
        return Part.of(self._units(vectors, enrolled=enrolled), hashing.identity_keys(rows.identities, self._seed))

    def _roster(self, parts: Sequence[Tensor], names: Sequence[str], *, enrolled: bool) -> Roster:
        roster, start = Roster.empty(self._units(parts[0][:0], enrolled=enrolled)), 0
        for vectors in parts:
            own, start = names[start : start + len(vectors)], start + len(vectors)
            part = Part.of(self._units(vectors, enrolled=enrolled), hashing.identity_keys(own, self._seed))
            roster = roster.with_samples(part, own)
        return roster

    def _add(self, rows: Rows, advance: Advance = lambda count: None) -> None:
        state = self._state
        options.whole("The number of enrolled samples", state.enrolled.samples + len(rows), 0, options.MAX_GALLERY)
        part = self._part(rows, "embeddings", enrolled=True)
        if state.calibrated is not None and self._score.cohort is not None:
            choosing.warn_of_overlap(self._score.cohort, part.units.vectors)
        self._settle(state.enrolled.with_samples(part, rows.identities), state.given, [part], advance)

    def _settle(
        self, enrolled: Roster, given: Roster | None, added: Sequence[Part] = (), advance: Advance = lambda count: None
    ) -> None:
        rule, samples = calibrating.choose(enrolled, given, self.fpir, self.confidence)
        calibrated = calibrating.scored(rule, samples, enrolled, self._state.calibrated, added, advance)
        cosine = calibrated.threshold / exact.scale(self.width) ** 2
        if not needs_cohort(self.score) and NEAR_IDENTICAL < cosine < np.inf:
            warnings.warn(
                "Near-identical samples under different names set this gallery's threshold, so it will match almost "
                "nothing. Merge or remove the identities that its threshold pairs show.",
                stacklevel=4,
            )
        self._state = _State(enrolled, given, calibrated)

    def _search(self, vectors: Tensor, top_k: int, advance: Advance = lambda count: None) -> Found:
        enrolled, calibrated = (state := self._state).enrolled, state.calibrated
        assert calibrated is not None
        count = options.whole("top_k", top_k, 1, options.MAX_CANDIDATES)
        exact.require_directions(vectors, "probes")
        if reason := calibrated.why_unreachable():
            warnings.warn(f"{reason} Nothing is matched.", stacklevel=3)
        probes, most_each = self._units(vectors, enrolled=False), int(enrolled.sizes.max(initial=1)) if count > 1 else 1
        parts = (part.searchable for part in enrolled.parts)
        best = nearest(probes, parts, Nearest.nobody(len(probes), count), most_each=most_each, advance=advance)
        shown, scores = min(count, len(enrolled.keys)), probes.readable(best.scores)
        names = enrolled.names_of(best.owners[:, :shown]).tolist()
        matched = (best.scores[:, 0] > calibrated.threshold).tolist()
        return Found(
            identities=[own[0] if is_match else None for own, is_match in zip(names, matched, strict=True)],
            scores=torch.from_numpy(scores[:, 0].copy()),
            p_values=torch.from_numpy(calibrated.p_values(best.scores[:, 0])),
            candidates=[list(map(Candidate, *each)) for each in zip(names, scores.tolist(), strict=True)],
        )

    def _stored(self) -> tuple[GalleryManifest, dict[str, Tensor]]:
        state, cohort, sides = self._state, self._score.cohort, self._score.cohort_is_reference
        nearest_names, best_scores = stored.best_as_lists(self._calibrated, state.enrolled)
        manifest = GalleryManifest(
            score=self.score,
            cohort_top_k=self._score.top_k,
            encoder=self.encoder,
            fpir=self.fpir,
            confidence=self.confidence,
            seed=self._seed,
            cohort_probes=None if sides is None else int((~sides).sum()),
            identities=stored.names_by_sample(state.enrolled),
            calibration=stored.names_by_sample(state.given) if state.given else None,
            nearest=nearest_names,
            best_scores=best_scores,
        )
        others = {
            "cohort": cohort,
            "calibration": Part.joined(state.given.parts).units.vectors if state.given else None,
        }
        return manifest, stored.part_tensors(state.enrolled) | {
            key: each for key, each in others.items() if each is not None
        }

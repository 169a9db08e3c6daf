"""`Gallery`: which enrolled identity a probe is, or that it is none of them."""

import os
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count as counting
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor

from cove_lightning.core import feedback, hashing, options
from cove_lightning.core.budgets import Guarantee
from cove_lightning.core.doubts import warn_about
from cove_lightning.core.labels import as_labels
from cove_lightning.core.rows import PROBE, REFERENCE, Rows, require_known_sides
from cove_lightning.core.scoring import exact
from cove_lightning.core.scoring.nearest import Nearest, update_nearest
from cove_lightning.core.scoring.scores import Units, needs_cohort
from cove_lightning.core.warning_classes import GuaranteeWarning, InputWarning, warn
from cove_lightning.deploy import arguments, footprint, onnx_files, threshold
from cove_lightning.deploy.cohort import Cohort, require_other_rows, score_with
from cove_lightning.deploy.deployed import Deployed, loading_code
from cove_lightning.deploy.gallery import calibration as calibrating
from cove_lightning.deploy.gallery import stored
from cove_lightning.deploy.gallery.calibration import CalibrationScores
from cove_lightning.deploy.gallery.contents import Contents
from cove_lightning.deploy.gallery.results import Found, Probes, ThresholdPair
from cove_lightning.deploy.gallery.roster import Part, Roster
from cove_lightning.deploy.gallery.stored import GALLERY, GalleryManifest, VersionsSeen
from cove_lightning.deploy.saved_units import version_in
from cove_lightning.encoders.inputs.decoded import require_list
from cove_lightning.hub import stored_model
from cove_lightning.overlap.record import Overlap, look_up
from cove_lightning.report.render import guarantee
from cove_lightning.report.render.elements import Block
from cove_lightning.storage import locks

NEAR_IDENTICAL = 0.999


class Gallery(Deployed):
    """Open-set identification (1:N): finds each probe's identity, and matches strangers at a guaranteed rate.

    That rate is the false-positive identification rate (FPIR). It does not cover a probe of an enrolled identity that
    is matched to the wrong one.

    Threads may share a gallery. Changes run one at a time, and other calls never see half of a change.

    Args:
        embeddings: The samples to enrol, of shape `(samples, width)`. Scores are computed on their device. It may be
            what `load_embeddings` returns, whose identities or else sample ids are the names; rows marked as probes are
            refused.
        identities: An integer or string for each row. Results give them as strings.
        fpir: The share of strangers that may get a match.
        calibration: `(embeddings, identities)` captured like future probes, of strangers or of enrolled identities. It
            may be a mapping with those keys; if that has `sides`, only its probes calibrate. Without it the gallery
            calibrates on itself, which assumes that probes are like its own samples.
        confidence: Keep the FPIR for this one calibration with this probability. It needs strangers as `calibration`.
        score: `cosine`, `whitened`, `csls` or `snorm`.
        cohort: For every score but the cosine, samples of identities that are neither enrolled nor calibrate:
            embeddings of shape `(samples, width)`, `(embeddings, identities)`, or a mapping with those keys. A cohort
            that holds an enrolled or calibration row is refused.
        cohort_top_k: For `snorm`, use only each sample's k highest cohort scores.
        encoder: The `Encoder` that made the embeddings, or its `description`, to be recorded and checked.
        seed: Picks the sample of each identity that calibrates.
        check_overlap: Refuse, now and at each `add`, identities that are recorded as having trained the encoder. Switch
            it off if they only share their labels with the training identities.

    Example:
        >>> import torch
        >>> gallery = Gallery(torch.eye(30)[:20], [f"item {each}" for each in range(20)], fpir=0.1)
        >>> gallery.search(torch.eye(30)[[3, 25]]).identities
        ['item 3', None]
    """

    _format = GALLERY

    def __init__(
        self,
        embeddings: Any,
        identities: Any = None,
        *,
        fpir: float = 0.01,
        calibration: Any = None,
        confidence: float | None = None,
        score: str = "cosine",
        cohort: Any = None,
        cohort_top_k: int | None = None,
        encoder: Any = None,
        seed: int = 0,
        check_overlap: bool = True,
    ) -> None:
        seed = options.check_integer("seed", seed, 0)
        rows = _rows_to_enrol(embeddings, identities)
        given = None if calibration is None else calibrating.probes_in(calibration)
        self.encoder = arguments.common_encoder(
            encoder, check_overlap=check_overlap, embeddings=embeddings, calibration=calibration, cohort=cohort
        )
        self._configure(rows.vectors, fpir, confidence, score, Cohort.from_argument(cohort, seed), cohort_top_k)
        calibrating.require_strangers(self.confidence, given.identities if given else (), rows.identities)
        if given is None and self._score.cohort_is_reference is not None:
            raise ValueError("The cohort has two sides, so `calibration` is needed. Give it probes.")
        arguments.require_sides(self.encoder, given is not None, "For a gallery, give probes as `calibration`.")
        like = self._units(rows.vectors[:0], enrolled=True)
        self._contents = Contents.empty(like, None, self.fpir, None, seed)
        if given is not None:
            probes = self._checked_units(given, "calibration", enrolled=False)
            part = Part.of(probes, hashing.identity_keys(given.identities, seed))
            roster = Roster.empty(probes).with_one_of_each(part, given.identities)
            self._contents = Contents.empty(like, roster, self.fpir, self.confidence, seed)
        self._add(rows, is_checked=True, unsearched=True)

    def search(self, probes: Any, *, top_k: int = 1, encoder: Any = None, batch_size: int = 32) -> Found:
        """Find each probe's identity, or None. If the FPIR is unreachable, a warning says so and nothing is matched.

        Args:
            probes: Embeddings of shape `(probes, width)`, what `load_embeddings` returns or, with `encoder`, a list of
                paths, images or texts. A probe whose input is known to be blank or unreadable is not searched.
            top_k: How many of the nearest identities to list as candidates.
            encoder: For raw inputs, the `Encoder` that embedded the gallery, which is checked.
            batch_size: How many inputs the encoder takes at once.

        Returns:
            The matches, scores, p-values, candidates and reasons. The tensors are on the probes' device.

        Raises:
            ValueError: If the embeddings record another encoder, or record none and look like another encoder's.
        """
        count = options.check_integer("top_k", top_k, 1, options.MAX_CANDIDATES)
        is_checked = self._check_origin(probes) if encoder is None else self.encoder is not None
        asked = self._probes(probes, encoder, batch_size)
        contents = self._contents
        contents.require_sound()
        if shortfall := contents.calibrated.shortfall:
            warn(f"{shortfall} Nothing is matched.", GuaranteeWarning)
        units = self._units(self._score.transform(asked.vectors), enrolled=False)
        is_tested = not is_checked and len(units) >= footprint.MANY_ROWS
        if is_tested and self._footprint(contents).foreign_probes(units.vectors, contents.every_unit()):
            raise self._other_encoder_error("probes")
        parts = contents.enrolled.references_for(len(units))
        with feedback.progress("Searching", contents.enrolled.samples) as advance:
            best = update_nearest(units, parts, Nearest.empty(len(units), max(count, 2)), ranked=count, advance=advance)
        found = asked.results(contents, best, count)
        device = probes.device if isinstance(probes, Tensor) and not probes.is_mps else "cpu"
        return replace(found, scores=found.scores.to(device), p_values=found.p_values.to(device))

    def add(
        self,
        embeddings: Any,
        identities: Any = None,
        *,
        unsearched: bool = False,
        encoder: Any = None,
        batch_size: int = 32,
    ) -> None:
        """Enrol new identities, or more samples of enrolled ones. A stranger who is enrolled stops being a stranger.

        Enrolling only probes that found no match hides close pairs. So unless it calibrates on strangers, a gallery
        takes new identities up to a tenth of its base. The base is the identities that it was built with, those added
        while its FPIR was unreachable, and those added as `unsearched`.

        Args:
            embeddings: Of shape `(samples, width)`, what `load_embeddings` returns or, with `encoder`, a list of paths,
                images or texts.
            identities: An integer or string for each row.
            unsearched: Declare that no search of this gallery decided who is enrolled.
            encoder: For raw inputs, the `Encoder` that embedded the gallery, which is checked.
            batch_size: How many inputs the encoder takes at once.

        Raises:
            ValueError: If a new gallery would refuse these rows together with the enrolled ones, if they look like
                another encoder's, or if they exceed that tenth. The gallery is then unchanged.
        """
        if encoder is not None:
            self._check_embedder(encoder)
            embeddings = encoder.embed(embeddings, batch_size=batch_size, side=REFERENCE)
        is_checked = self._check_origin(embeddings) if encoder is None else self.encoder is not None
        self._add(_rows_to_enrol(embeddings, identities), is_checked=is_checked, unsearched=unsearched)

    def unused_names(self, names: Sequence[str]) -> list[str]:
        """Return names for new identities that no enrolled, calibration or cohort identity has.

        Args:
            names: The names that you want, such as the rows' places in a file. If any is taken, all get a number.
        """
        taken = {*self._contents.names, *((self._cohort and self._cohort.identities) or ())}
        numbered = ([f"{name} ({turn})" if turn > 1 else name for name in names] for turn in counting(1))
        return next(each for each in numbered if taken.isdisjoint(each))

    def remove(self, identities: Any) -> None:
        """Remove identities, with their calibration samples.

        Args:
            identities: One name, or several.
        """
        with self._changing:
            self._change_to(self._contents.without(self._contents.keys_of_known(_names(identities), "removed")))

    def merge(self, identities: Any, *, into: int | str | None = None) -> None:
        """Merge names that stand for one identity, and keep all their samples.

        Args:
            identities: Names that are enrolled, or that calibrate as strangers.
            into: The name to keep, by default the first. It may be a new name.
        """
        names = _names(identities)
        kept = names[:1] if into is None else as_labels([into], "into")
        if len({*names, *kept}) < 2:
            raise ValueError(f"Give two identities to merge, or one and another name as `into`. Found {names}.")
        with self._changing:
            contents = self._contents
            merged = contents.merged(contents.keys_of_known(names, "merged"), kept[0])
            if kept[0] not in names:
                self._check_names(merged, kept)
            self._change_to(merged)

    def cosine_threshold(self) -> float:
        """Return a threshold for a vector database: a best cosine strictly above it is a match.

        Ask again after each change. It warns if the threshold depends on so few scores that it is a matter of luck.

        Raises:
            ValueError: If the FPIR is unreachable, or the score is not the cosine.
        """
        if needs_cohort(self.score):
            raise ValueError(f'No cosine threshold can replace the {self.score} score. Enrol with `score="cosine"`.')
        self._contents.require_sound()
        calibrated = self._contents.calibrated
        if calibrated.shortfall:
            raise ValueError(calibrated.shortfall)
        steady = calibrated.rule.identities_needed(threshold.STEADY_PAIRS)
        remedy = f"{steady:,} {calibrated.rule.calibrates_on} or a higher `fpir` would make it stable."
        threshold.warn_if_unsteady(calibrated.depth, remedy)
        return threshold.as_cosine(calibrated.threshold, self.width)

    def threshold_pairs(self) -> list[ThresholdPair]:
        """Return the highest calibration scores. A match must beat the last. Look here for names to `merge`."""
        contents = self._contents
        samples, best = contents.calibrated.samples, contents.calibrated.best
        order = np.argsort(-best.scores[:, 0], kind="stable")[: contents.calibrated.depth]
        order = order[best.scores[order, 0] > -np.inf]
        names = (contents.given or contents.enrolled).names_of(samples.owners[order])
        scores = samples.units.to_user_scale(best.scores[order, 0]).tolist()
        return list(map(ThresholdPair, names, contents.enrolled.names_of(best.owners[order, 0]), scores))

    @property
    def identities(self) -> list[str]:
        """The enrolled names, sorted."""
        return sorted(self._contents.enrolled.names)

    @property
    def overlap(self) -> Overlap:
        """Whether the enrolled or calibrating identities trained the encoder."""
        return look_up(self.encoder, self._contents.names)

    @property
    def calibrated_on(self) -> str:
        """Whose samples calibrate it now: `strangers`, the `gallery` itself, or samples of the `enrolled`."""
        return self._contents.calibrated.rule.name

    @property
    def assumption(self) -> str:
        """What must be true for the FPIR to hold."""
        return self._contents.calibrated.rule.assumption

    @property
    def num_calibration(self) -> int:
        """The number of identities that calibrate the gallery."""
        return len(self._contents.calibrated.samples)

    @property
    def level(self) -> float:
        """An upper bound on the mean FPIR. It is 0 while `fpir` is unreachable."""
        calibrated = self._contents.calibrated
        return calibrated.rule.level(len(calibrated.samples))

    def save_pretrained(self, folder: str | os.PathLike[str], *, replace: bool = False) -> Path:
        """Write the gallery into a folder, whole or not at all, and return the folder.

        Args:
            folder: Where to write. It is created if it does not exist.
            replace: Write over whatever gallery the folder holds.

        Raises:
            ValueError: If the folder holds another gallery, or was changed since this one was loaded or saved.
        """
        if Path(folder).expanduser().resolve() != self._edited_folder:
            _require_no_open_edit(folder)
        # What is saved is read under the lock, so that of two saves the later one holds every change.
        with locks.locked(folder):
            packed = GALLERY.pack(*stored.as_stored(self._contents, self._cohort, self._score, self.encoder))
            version = version_in(packed[GALLERY.manifest_file])
            if not replace:
                self._versions.require_in_folder(folder, version)
            saved = GALLERY.save(folder, packed)
            self._versions.note(saved, version)
        return saved

    @classmethod
    @contextmanager
    def editing(cls, folder: str | os.PathLike[str]) -> Iterator[Self]:
        """Load a saved gallery for a `with` block, and save it unless the block raises. Other edits wait meanwhile.

        Args:
            folder: The folder of the saved gallery.

        Raises:
            RuntimeError: If this thread is editing the folder already, in an outer block or another asyncio task.
        """
        place = Path(folder).expanduser().resolve()
        if not place.is_dir():
            raise FileNotFoundError(f"{folder} is not a folder, so it holds no gallery to change.")
        _require_no_open_edit(folder)
        with locks.locked(place):
            gallery = cls.from_pretrained(place)
            gallery._edited_folder = place
            try:
                yield gallery
                gallery.save_pretrained(place)
            finally:
                gallery._edited_folder = None

    def export_onnx(self, path: str | os.PathLike[str]) -> Path:
        """Write the search as one ONNX file, which needs no torch and holds the enrolled embeddings and names.

        It takes the float32 embeddings `probes`, of shape `(probes, width)`. It gives `matched`, `score`, and the
        nearest `identity` as its place in `identities`. A zero or non-finite probe is not matched, and gets -1. On
        ONNX Runtime's CPU provider it decides as `search` does. It cannot notice a blank input, or another encoder's
        embeddings. Export again after each change.

        Args:
            path: The file to write.

        Raises:
            ValueError: If the FPIR is unreachable, or the gallery is too large for one file.
        """
        contents = self._contents
        contents.require_sound()
        enrolled, calibrated = contents.enrolled, contents.calibrated
        if calibrated.shortfall or not enrolled.samples:
            raise ValueError(calibrated.shortfall or "This gallery has no identities to search.")
        names = sorted(enrolled.names)
        promise = {"fpir": self.fpir, "confidence": self.confidence, "calibrated_on": calibrated.rule.name}
        metadata = self._onnx_metadata(promise, guarantee.search_promise(calibrated.rule)) | {"identities": names}
        path = onnx_files.require_ready(path, enrolled.parts[0].units, enrolled.samples, metadata, "gallery")
        samples = Part.joined(enrolled.parts)
        samples = samples[np.argsort(samples.owners, kind="stable")]  # a tie goes to the lower key
        numbers = np.argsort(np.argsort(enrolled.names))[np.searchsorted(enrolled.keys, samples.owners)]
        return onnx_files.export_gallery(samples.units, numbers, calibrated.threshold, path, metadata)

    def _example(self, repo_id: str, encoder: Mapping[str, Any] | None) -> str:
        inputs = stored_model.SAMPLES.get(encoder["modality"], "inputs") if encoder else "embeddings"
        return (
            f"{loading_code('Gallery', repo_id, bool(encoder))}\n\n\n"
            f"def identify(probes):  # a list of {inputs}\n"
            f"    return gallery.search(probes{', encoder=encoder' * bool(encoder)}).identities"
        )

    def __len__(self) -> int:
        return len(self._contents.enrolled.keys)

    def __repr__(self) -> str:
        return f"Gallery({len(self):,} identities, fpir={self.fpir:g}, calibrated_on={self.calibrated_on!r})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            "_changing": None,
            "_edited_folder": None,
            "_versions": VersionsSeen(dict(self._versions.by_place)),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _changing=threading.RLock())

    def _configure(
        self, like: Tensor, fpir: float, confidence: float | None, score: str, cohort: Cohort | None, top_k: int | None
    ) -> None:
        promised = Guarantee(options.check_share("fpir", fpir), confidence)
        self.fpir = promised.far
        self.confidence = promised.confidence
        self.score = score
        self.width = like.shape[1]
        self._device = like.device
        self._cohort = cohort
        self._score = score_with(score, cohort, top_k, like)
        self._changing = threading.RLock()
        self._edited_folder: Path | None = None
        self._versions = VersionsSeen()
        self._footprint_by_size: dict[int, footprint.Footprint] = {}

    def _restore(self, saved: GalleryManifest, tensors: Mapping[str, Tensor]) -> None:
        parts = stored.parts_in(tensors)
        self.encoder = saved.encoder
        self._configure(parts[0], saved.fpir, saved.confidence, saved.score, saved.cohort(tensors), saved.cohort_top_k)
        enrolled = self._roster(parts, saved.identities, saved.seed, enrolled=True)
        given = None
        if saved.calibration is not None:
            given = self._roster([tensors["calibration"]], saved.calibration, saved.seed, enrolled=False)
        chosen = calibrating.choose_rule_and_samples(enrolled, given, self.fpir, self.confidence)
        calibrated = CalibrationScores(*chosen, saved.best())
        self._contents = Contents(enrolled, given, calibrated, saved.seed, frozenset(saved.searched))

    def _note_version(self, source: str | os.PathLike[str], version: str, *, is_repository: bool = False) -> None:
        self._versions.note(source, version, is_repository=is_repository)

    def _check_before_push(self, repo_id: str) -> Callable[[bytes], None] | None:
        return partial(self._versions.require_in_repository, repo_id) if repo_id in self._versions.by_place else None

    def _footprint(self, contents: Contents) -> footprint.Footprint:
        """Return the test for another encoder. It is remade only if the size doubles or halves, so `add` is cheap."""
        size = len(contents.enrolled.keys).bit_length()
        if (found := self._footprint_by_size.get(size)) is None:
            found = footprint.Footprint(contents.one_of_each(footprint.KNOWN_UNITS))
            self._footprint_by_size = {size: found}
        return found

    def _published(self) -> tuple[GalleryManifest, dict[str, Tensor], Sequence[Block]]:
        contents = self._contents
        about = guarantee.about_gallery(len(contents.enrolled.keys), self.score, contents.calibrated.rule)
        return *stored.as_stored(contents, self._cohort, self._score, self.encoder), about

    def _probes(self, given: Any, encoder: Any, batch_size: int) -> Probes:
        """Plain embeddings must all have a direction. In the other forms, a probe that is unusable gets a reason."""

        def quantised(embeddings: Any) -> Tensor:
            return exact.quantise(self._matrix(embeddings, "probes").to(self._device))

        if encoder is not None:
            self._check_embedder(encoder)
            require_list(given, "probes")
            matrix, batch = arguments.embed_readable(encoder, given, batch_size, PROBE)
            warn_about(batch.names, batch.doubts)
            vectors = quantised(matrix if batch.rows else np.empty((0, self.width)))
            return Probes.searchable(vectors, self._score, batch.doubts, batch.rows, len(given))
        doubts = arguments.doubts_of(given)
        if not isinstance(given, Mapping) and not any(doubts):
            vectors = quantised(given)
            self._score.require_directions(vectors, "probes")
            return Probes(vectors, range(len(vectors)), [""] * len(vectors))
        arguments.require_prompt(given, PROBE)
        vectors = quantised(arguments.embeddings_in(given))
        return Probes.searchable(vectors, self._score, doubts, range(len(vectors)), len(vectors))

    def _units(self, mapped: Tensor, *, enrolled: bool) -> Units:
        """Return the units of rows. Sides matter only for which side of the cohort describes a row."""
        return replace(self._score.units_from_transformed(mapped, np.full(len(mapped), enrolled)), is_reference=None)

    def _checked_units(self, rows: Rows, argument: str, *, enrolled: bool) -> Units:
        """The units of new rows, which have passed every check against all that is here."""
        vectors = self._matrix(rows.vectors, argument).to(self._device)
        self._score.require_directions(vectors, argument, rows.describe)
        self._check_names(self._contents, set(rows.identities))
        if self._cohort:
            require_other_rows(self._cohort.vectors, vectors, argument, rows.describe)
        return self._units(self._score.transform(vectors), enrolled=enrolled)

    def _check_names(self, contents: Contents, names: Collection[str]) -> None:
        if self._cohort:
            self._cohort.require_apart(names)
        # New numbers that go on from the gallery's own count from 0 with them, and then prove nothing.
        if (overlap := look_up(self.encoder, names)) and look_up(self.encoder, [*contents.names, *names]):
            raise ValueError(str(overlap))
        for doubt in contents.label_doubts(names, (self._cohort and self._cohort.identities) or ()):
            warn(doubt, InputWarning)

    def _roster(self, parts: Sequence[Tensor], names: Sequence[str], seed: int, *, enrolled: bool) -> Roster:
        roster, start = Roster.empty(self._units(parts[0][:0], enrolled=enrolled)), 0
        for vectors in parts:
            own = names[start : start + len(vectors)]
            start += len(vectors)
            part = Part.of(self._units(vectors, enrolled=enrolled), hashing.identity_keys(own, seed))
            roster = roster.with_samples(part, own)
        return roster

    def _add(self, rows: Rows, *, is_checked: bool, unsearched: bool) -> None:
        """Enrol rows. Unless their encoder `is_checked` already, test whether they look like another encoder's."""
        with self._changing:
            before = self._contents
            _require_room(before.enrolled.samples + len(rows))
            units = self._checked_units(rows, "embeddings", enrolled=True)
            keys, firsts = np.unique(hashing.identity_keys(rows.identities, before.seed), return_index=True)
            if not is_checked:
                known, tested = self._footprint(before), units[np.sort(firsts)].vectors
                if known.foreign_samples(tested, before.every_unit()) or known.is_crowd(tested):
                    raise self._other_encoder_error("embeddings")
            after = before.with_samples(units, rows.identities)
            if not unsearched and before.calibrated.depth:  # while nothing is matched, a search picks nobody
                after = after.with_searched([rows.identities[row] for row in firsts[~before.enrolled.has(keys)]])
            if self.confidence is not None and len(before.calibrated.samples) and not len(after.calibrated.samples):
                warn(
                    f"{after.calibrated.shortfall} All its strangers are now enrolled.",
                    GuaranteeWarning,
                )
            self._change_to(after)

    def _change_to(self, contents: Contents) -> None:
        cosine = contents.calibrated.threshold / exact.scale(self.width) ** 2
        if self._score.is_cosine and NEAR_IDENTICAL < cosine < np.inf:
            warn(
                "Near-identical samples under different names set this gallery's threshold, so it will match almost "
                "nothing. Look at its threshold pairs, and `merge` or `remove` the identities there.",
                InputWarning,
            )
        self._contents = contents


def _require_room(samples: int) -> None:
    """Refuse more samples than a gallery can hold."""
    if samples > options.MAX_GALLERY:
        raise ValueError(
            f"A gallery holds at most {options.MAX_GALLERY:,} samples, and this one would have {samples:,}. Enrol "
            "fewer samples of each identity."
        )


def _rows_to_enrol(given: Any, identities: Any) -> Rows:
    matrix = given
    if isinstance(given, Mapping):
        matrix = given.get("embeddings")
        identities = given.get("sample_ids") if identities is None and given.get("identities") is None else identities
    if isinstance(matrix, Sized) and getattr(matrix, "ndim", 2) == 2:  # rounding so many would take long
        _require_room(len(matrix))
    rows = arguments.rows_of(given, identities=identities)
    require_known_sides(rows.sides or (), "embeddings")
    if PROBE in (rows.sides or ()):
        raise ValueError("The embeddings hold probes, which must not be enrolled. Give the references by themselves.")
    return rows


def _names(identities: Any) -> list[str]:
    """One label or several, as text."""
    if isinstance(identities, str | int | np.integer):
        return as_labels([identities], "identities")
    if isinstance(identities, set):
        return sorted(as_labels(list(identities), "identities"))
    return as_labels(identities, "identities")


def _require_no_open_edit(folder: str | os.PathLike[str]) -> None:
    if locks.is_held(folder):
        raise RuntimeError(
            f"This thread is editing the gallery in {folder} already, in an outer block or another asyncio task, and "
            "that edit would undo this one when it is saved. Do not await inside `Gallery.editing`, or let the tasks "
            "take turns with an asyncio.Lock."
        )

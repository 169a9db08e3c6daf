"""COVE against one calibration set."""

import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import comb
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cove_lightning.core import exact, hashing, options, shift
from cove_lightning.core.batch import Batch, require_same_width
from cove_lightning.core.budgets import Guarantee
from cove_lightning.core.ranks import CalibrationSet
from cove_lightning.core.samples import Samples
from cove_lightning.core.scores import Units, make_score, needs_cohort
from cove_lightning.hub import card, files, remote
from cove_lightning.render import guarantee as wording
from cove_lightning.render import pages
from cove_lightning.render.blocks import Text
from cove_lightning.verifier import storage, threshold

CHUNK_VALUES = 1 << 21
IDENTICAL_COSINE = 0.9999
# These change an embedding. A name or a revision may differ while the weights stay the same.
ENCODER_IDENTITY = ("weights", "architecture", "modality", "pooling", "image_size", "crop", "prompt", "preprocessing")


@dataclass(frozen=True)
class Evidence:
    """Why trials rank as they do. Each field has one entry for each trial.

    Attributes:
        hub_load: How many scores of the probe or the reference against calibration units reach the trial's own.
        identical: Whether the probe or the reference is a calibration unit, which the guarantee does not cover.
    """

    score: Tensor
    rank: Tensor
    p_value: Tensor
    hub_load: Tensor
    identical: Tensor


class Verifier:
    """Decides whether pairs of embeddings share an identity, at a guaranteed FAR.

    Probes and references pair row by row, and results are tensors on the probes' device. Calibration identities must
    not be enrolled, nor be those that trained or chose the encoder.

    Args:
        calibration: One embedding from each of m distinct identities. Products run on its device. `from_samples`
            picks them for you.
        score: `cosine`, `csls` or `snorm`.
        cohort: For the last two, embeddings of identities in neither calibration nor trials.
        cohort_top_k: For `snorm`, use only each unit's k highest cohort scores.
        encoder: The `Encoder` that made the embeddings, or its `description`, to be recorded and checked.

    Example:
        >>> angles = torch.tensor([0.0, 120, 240, 60, 3, 65, 10]).deg2rad()
        >>> points = torch.stack([angles.cos(), angles.sin()], dim=1)
        >>> Verifier(points[:3]).p_value(points[3:5], points[5:]).tolist()
        [0.1, 0.2]
    """

    def __init__(
        self,
        calibration: Any,
        *,
        score: str = "cosine",
        cohort: Any = None,
        cohort_top_k: int | None = None,
        encoder: Any = None,
    ) -> None:
        vectors = _checked(calibration, "calibration")
        self._adopt(vectors, score, _checked_cohort(cohort, vectors), cohort_top_k, encoder)

    def _adopt(self, vectors: Tensor, score: str, cohort: Tensor | None, top_k: int | None, encoder: Any) -> "Verifier":
        options.whole("The number of calibration identities", len(vectors), 1, options.MAX_CALIBRATION)
        if cohort is not None:
            require_same_width([vectors, cohort])
            cohort = cohort.to(vectors.device)
        self._score = make_score(score, cohort, top_k)
        if cohort is not None and not needs_cohort(score):
            raise ValueError(f"The {score} score takes no cohort. Choose csls or snorm, or leave the cohort out.")
        self._set = CalibrationSet(self._score.units(vectors))
        self.score = score
        self.num_calibration, self.width = vectors.shape
        self.encoder = None if encoder is None else _description(encoder)
        return self

    @classmethod
    def from_samples(
        cls,
        embeddings: Any,
        identities: Any,
        *,
        seed: int = 0,
        sample_ids: Any = None,
        score: str = "cosine",
        cohort: Any = None,
        cohort_top_k: int | None = None,
        encoder: Any = None,
    ) -> "Verifier":
        """Calibrate on one sample of each identity, chosen uniformly by the seed and whatever the row order."""
        samples = _samples(embeddings, identities, sample_ids, seed)
        units = samples.vectors[torch.as_tensor(samples.starts)]
        return cls.__new__(cls)._adopt(units, score, _checked_cohort(cohort, samples.vectors), cohort_top_k, encoder)

    def rank(self, probes: Any, references: Any) -> Tensor:
        """Each trial's place among all pairs of the calibration units and its own two. Ties count against it."""
        ranks = [self._set.rank(*units) for units in self._chunks(probes, references)]
        return _tensor(ranks, np.int64, probes)

    def p_value(self, probes: Any, references: Any) -> Tensor:
        """The least FAR at which each trial is accepted, in float64."""
        return self._p_values(self.rank(probes, references))

    def verify(
        self,
        probes: Any,
        references: Any,
        *,
        far: float,
        confidence: float | None = None,
        probe_in_calibration: bool = False,
    ) -> Tensor:
        """Which trials are accepted. With neither option this is `p_value <= far`, only faster.

        Args:
            far: The FAR to keep. If it is unreachable, a warning says so and nothing is accepted.
            confidence: Keep it for this one calibration set with this probability, not only on average.
            probe_in_calibration: Keep it even if the probe's identity is in calibration.
        """
        guarantee = Guarantee(far, confidence, probe_in_calibration)
        if not guarantee.budget(self.num_calibration):
            warnings.warn(self._unreachable(guarantee), stacklevel=2)
        left, right = self._matrices(probes, references)
        bar = self._set.kth(guarantee.worst_rank(self.num_calibration))
        accepted = np.zeros(len(left), dtype=bool)
        step = max(1, CHUNK_VALUES // self.width)
        for start in range(0, len(left), step):
            rows = start + self._hopeful(left[start : start + step], right[start : start + step], bar)
            for some in np.array_split(rows, -(-len(rows) // self._step)) if len(rows) else ():
                accepted[some] = self._set.accepts(*self._units(left, right, some), guarantee)
        return _tensor([accepted], np.bool_, probes)

    def explain(self, probes: Any, references: Any) -> Evidence:
        """Each trial's score, rank, p-value and hub load, and whether it holds a calibration unit."""
        scores, ranks, loads, identical = [], [], [], []
        for left, right in self._chunks(probes, references):
            raw = left.paired(right).cpu().numpy()
            scores.append(left.readable(raw))
            ranks.append(self._set.rank(left, right))
            loads.append(self._set.hub_load(left, right, raw))
            identical.append(self._is_unit(left.vectors) | self._is_unit(right.vectors))
        rank = _tensor(ranks, np.int64, probes)
        return Evidence(
            score=_tensor(scores, np.float64, probes),
            rank=rank,
            p_value=self._p_values(rank),
            hub_load=_tensor(loads, np.int64, probes),
            identical=_tensor(identical, np.bool_, probes),
        )

    def cosine_threshold(self, *, far: float, confidence: float | None = None) -> float:
        """A fixed threshold for a vector database: accepting cosines strictly above it keeps the FAR.

        Raises:
            ValueError: With the number of identities needed, if there are too few. It is far more than COVE's.
        """
        return threshold.cosine_threshold(self._set.units.vectors, Guarantee(far, confidence))

    def shift_test(self, embeddings: Any, identities: Any, *, seed: int = 0) -> float:
        """A p-value: small if these new identities have heavier impostor tails. A large one certifies nothing."""
        samples = _samples(embeddings, identities, None, seed)
        self._require_width(samples.vectors, "embeddings")
        if min(len(samples.names), self.num_calibration) < 2:
            raise ValueError(
                f"The shift test needs two identities on each side; found {self.num_calibration} in calibration and "
                f"{len(samples.names)} new."
            )
        own = self._set.units.vectors[: shift.MOST_IDENTITIES]
        new = samples.vectors[torch.as_tensor(samples.starts[: shift.MOST_IDENTITIES])].to(own)
        return shift.shift_p_value(self._score.units(torch.cat([own, new])), len(own), seed)

    def check_encoder(self, encoder: Any) -> None:
        """Raise a ValueError unless this `Encoder` embeds as the one that calibrated did."""
        if self.encoder is None:
            raise ValueError("This verifier records no encoder. Calibrate it with `encoder=` to have it checked.")
        given = _description(encoder)
        if differing := [key for key in ENCODER_IDENTITY if given.get(key) != self.encoder.get(key)]:
            details = "; ".join(
                f"{key} {given.get(key)!s:.200}, not {self.encoder.get(key)!s:.200}" for key in differing
            )
            raise ValueError(
                f"This verifier was calibrated with {self._encoder_name}, and cannot be used with "
                f"{given.get('name') or 'this encoder'}: it has {details}. Use the same encoder, or calibrate again."
            )

    def save_pretrained(self, folder: str | os.PathLike[str]) -> Path:
        """Write the verifier into a folder, atomically, and return the folder."""
        contents = self._files(self.encoder)
        folder = files.write_files(folder, contents)
        for stale in folder.glob(storage.UNITS_PATTERN):
            if stale.name not in contents:
                stale.unlink()
                (folder / storage.ROLES).unlink(missing_ok=True)  # it would name the wrong identities as safe to enrol
        return folder

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        *,
        revision: str | None = None,
        token: str | None = None,
        device: str | torch.device = "cpu",
    ) -> "Verifier":
        """Load a verifier from a folder or a Hub repository. Its ranks are those that it had when saved."""
        manifest, tensors = storage.unpack(remote.reader(source, "", revision, token), source)
        units, cohort = tensors["calibration"].to(device), tensors.get("cohort")
        return cls.__new__(cls)._adopt(units, manifest.score, cohort, manifest.cohort_top_k, manifest.encoder)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool = True,
        create_pr: bool = False,
        dry_run: bool = False,
        token: str | None = None,
    ) -> remote.Push:
        """Upload the verifier, which holds the calibration embeddings. Options are those of `Report.push_to_hub`."""
        encoder = remote.without_local_names(self.encoder)
        blocks = [
            Text("COVE verifier", "heading"),
            Text(
                f"It decides pairs of embeddings from {(encoder or {}).get('name') or 'its own encoder'} by the "
                f"{self.score} score, at the FAR that you ask for. Load it with Verifier.from_pretrained in "
                "cove-lightning. It holds one embedding of each calibration identity."
            ),
            wording.promise(self.num_calibration),
            *wording.CONDITIONS,
            wording.CREDIT,
        ]
        return remote.push(
            repo_id,
            self._files(encoder),
            lambda text, _: card.with_section(text, "verifier", pages.to_markdown(blocks)),
            replaces=storage.UNITS_PATTERN,
            message="Add a COVE verifier",
            private=private,
            create_pr=create_pr,
            dry_run=dry_run,
            token=token,
        )

    def __repr__(self) -> str:
        return f"Verifier(num_calibration={self.num_calibration}, width={self.width}, score={self.score!r})"

    @property
    def _encoder_name(self) -> str:
        return (self.encoder or {}).get("name") or "an unnamed encoder"

    @property
    def _step(self) -> int:
        return max(1, CHUNK_VALUES // max(self.width, self.num_calibration))

    def _unreachable(self, guarantee: Guarantee) -> str:
        return (
            f"FAR {guarantee.far:g} is unreachable, so nothing is accepted: it needs {guarantee.identities_needed():,} "
            f"calibration identities with these settings, and this verifier has {self.num_calibration:,}."
        )

    def _files(self, encoder: dict[str, Any] | None) -> dict[str, bytes]:
        manifest = storage.Manifest(score=self.score, cohort_top_k=self._score.top_k, encoder=encoder)
        cohort = {} if self._score.cohort is None else {"cohort": self._score.cohort}
        return storage.pack(manifest, {"calibration": self._set.units.vectors, **cohort})

    def _p_values(self, ranks: Tensor) -> Tensor:
        # Dividing on the CPU rounds as the rank budget does.
        return (ranks.cpu().double() / comb(self.num_calibration + 2, 2)).to(ranks.device)

    def _require_width(self, matrix: Tensor, name: str) -> None:
        if matrix.shape[1] != self.width:
            raise ValueError(
                f"The {name} have width {matrix.shape[1]}, but this verifier was calibrated at width {self.width} "
                f"with {self._encoder_name}. Embed them with the same encoder."
            )

    def _matrices(self, probes: Any, references: Any) -> tuple[Tensor, Tensor]:
        left, right = exact.as_matrix(probes, "probes"), exact.as_matrix(references, "references")
        self._require_width(left, "probes")
        self._require_width(right, "references")
        if len(left) != len(right):
            raise ValueError(f"Probes and references pair row by row, but there are {len(left):,} and {len(right):,}.")
        return left, right

    def _units(self, left: Tensor, right: Tensor, rows: np.ndarray) -> tuple[Units, Units]:
        def side(matrix: Tensor, name: str) -> Units:
            vectors = exact.quantise(matrix[torch.as_tensor(rows)].to(self._set.units.vectors.device))
            exact.require_directions(vectors, name, rows.item)
            return self._score.units(vectors).widened()

        return side(left, "probes"), side(right, "references")

    def _chunks(self, probes: Any, references: Any) -> Iterator[tuple[Units, Units]]:
        left, right = self._matrices(probes, references)
        for start in range(0, len(left), self._step):
            yield self._units(left, right, np.arange(start, min(start + self._step, len(left))))

    def _hopeful(self, left: Tensor, right: Tensor, bar: float) -> np.ndarray:
        """The rows that a plain float32 cosine cannot turn away. Rows of extreme or no length are among them."""
        if needs_cohort(self.score):
            return np.arange(len(left))
        left, right = left.float(), right.to(left.device).float()
        lengths = torch.stack([torch.linalg.vector_norm(side, dim=1) for side in (left, right)])
        cosines = (left * right).sum(dim=1) / lengths.prod(dim=0)
        hopeless = cosines < bar / exact.scale(self.width) ** 2 - exact.rounding_margin(self.width)
        hopeless &= ((lengths > 1e-12) & (lengths < 1e12)).all(dim=0)
        return np.flatnonzero(~hopeless.cpu().numpy())

    def _is_unit(self, vectors: Tensor) -> np.ndarray:
        own = self._set.units.vectors
        lengths = exact.paired_products(vectors, vectors).double()[:, None] * exact.paired_products(own, own)
        return (exact.products(vectors, own) > IDENTICAL_COSINE * lengths.sqrt()).any(dim=1).cpu().numpy()


def _checked(embeddings: Any, name: str) -> Tensor:
    vectors = exact.quantise(exact.as_matrix(embeddings, name))
    exact.require_directions(vectors, name)
    return vectors


def _checked_cohort(cohort: Any, calibrating: Tensor) -> Tensor | None:
    if cohort is None:
        return None
    vectors = _checked(cohort, "cohort")
    # The cohort comes without identities, so equal rows are the only sign of an overlap.
    own, theirs = (hashing.row_keys(each.cpu().numpy()) for each in (vectors, calibrating))
    if shared := int(np.isin(own, theirs).sum()):
        warnings.warn(
            f"{shared:,} cohort rows equal samples of the calibration identities. An overlap voids the guarantee, and "
            "can multiply the FAR many times: take the cohort from other identities.",
            stacklevel=3,
        )
    return vectors


def _samples(embeddings: Any, identities: Any, sample_ids: Any, seed: int) -> Samples:
    return Samples({"embeddings": Batch.of(embeddings, identities, sample_ids)}, options.whole("seed", seed, 0))


def _description(encoder: Any) -> dict[str, Any]:
    description = getattr(encoder, "description", encoder)
    if not isinstance(description, Mapping):
        raise ValueError(f"encoder must be an Encoder or its description, found {type(encoder).__name__}.")
    return dict(description)


def _tensor(parts: list[np.ndarray], dtype: type[np.generic], like: Any) -> Tensor:
    device = like.device if isinstance(like, Tensor) and not like.is_mps else "cpu"
    return torch.from_numpy(np.concatenate([np.empty(0, dtype), *parts])).to(device)

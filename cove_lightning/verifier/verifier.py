"""COVE against one calibration set."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cove_lightning.core import exact, hashing, options, shift
from cove_lightning.core.budgets import Guarantee
from cove_lightning.core.calibration import CalibrationSet
from cove_lightning.core.population import Population
from cove_lightning.core.rows import Rows, require_same_width
from cove_lightning.core.rules import Cove
from cove_lightning.core.scores import make_score, needs_cohort
from cove_lightning.hub import remote
from cove_lightning.render import guarantee as wording
from cove_lightning.verifier import publishing, threshold
from cove_lightning.verifier.encoder_record import EncoderRecord, description_of
from cove_lightning.verifier.storage import VERIFIER, Manifest
from cove_lightning.verifier.trials import AskedTrials

IDENTICAL_COSINE = 0.9999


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
        self.encoder = None if encoder is None else description_of(encoder)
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
        population = _population(Rows.among(locals()), seed)
        units, others = (
            population.vectors[torch.as_tensor(population.starts)],
            _checked_cohort(cohort, population.vectors),
        )
        return cls.__new__(cls)._adopt(units, score, others, cohort_top_k, encoder)

    @classmethod
    def _from_roles(
        cls, roles: Mapping[str, Rows], seed: int, score: str, top_k: int | None, encoder: Any
    ) -> "Verifier":
        """`from_samples`, on the rows of `calibration` and perhaps `cohort`. No two roles may share an identity."""
        population = Population(roles, seed)
        cohort = population.spread_over(population.of_role("cohort"), options.MAX_COHORT, options.MAX_COHORT)
        chosen = population.starts[population.of_role("calibration")]
        units, others = (population.vectors[torch.as_tensor(each)] for each in (chosen, cohort))
        return cls.__new__(cls)._adopt(units, score, others if len(others) else None, top_k, encoder)

    def rank(self, probes: Any, references: Any) -> Tensor:
        """Each trial's place among all pairs of the calibration units and its own two. Ties count against it."""
        trials = self._trials(probes, references)
        ranks = np.empty(len(trials), dtype=np.int64)
        for rows, *units in trials.chunks():
            ranks[rows] = self._set.rank(*units)
        return trials.answer(ranks)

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
        rule = Cove(Guarantee(far, confidence, probe_in_calibration))
        if unreachable := self._unreachable(rule):
            warnings.warn(f"{unreachable} Nothing is accepted.", stacklevel=2)
        trials = self._trials(probes, references)
        accepted = np.zeros(len(trials), dtype=bool)
        for rows, left, right in trials.chunks(trials.hopeful(rule.threshold(self._set))):
            accepted[rows] = self._set.accepts(left, right, rule)
        return trials.answer(accepted)

    def explain(self, probes: Any, references: Any) -> Evidence:
        """Each trial's score, rank, p-value and hub load, and whether it holds a calibration unit."""
        trials = self._trials(probes, references)
        scores, ranks, loads, identical = (np.empty(len(trials), kind) for kind in (float, np.int64, np.int64, bool))
        for rows, left, right in trials.chunks():
            raw = left.paired(right).cpu().numpy()
            scores[rows], ranks[rows] = left.readable(raw), self._set.rank(left, right)
            loads[rows] = self._set.hub_load(left, right, raw)
            identical[rows] = self._is_unit(left.vectors) | self._is_unit(right.vectors)
        score, rank, hub_load, is_unit = map(trials.answer, (scores, ranks, loads, identical))
        return Evidence(score=score, rank=rank, p_value=self._p_values(rank), hub_load=hub_load, identical=is_unit)

    def cosine_threshold(self, *, far: float, confidence: float | None = None) -> float:
        """A fixed threshold for a vector database: accepting cosines strictly above it keeps the FAR.

        Raises:
            ValueError: With the number of identities needed, if there are too few. It is far more than COVE's.
        """
        return threshold.cosine_threshold(self._set.units.vectors, Guarantee(far, confidence))

    def shift_test(self, embeddings: Any, identities: Any, *, seed: int = 0) -> float:
        """A p-value: small if these new identities have heavier impostor tails. A large one certifies nothing."""
        population = _population(Rows.of(self._encoder.matrix(embeddings, "embeddings"), identities), seed)
        if min(len(population.names), self.num_calibration) < 2:
            raise ValueError(
                f"The shift test needs two identities on each side; found {self.num_calibration} in calibration and "
                f"{len(population.names)} new."
            )
        own = self._set.units.vectors[: shift.MOST_IDENTITIES]
        new = population.vectors[torch.as_tensor(population.starts[: shift.MOST_IDENTITIES])].to(own)
        return shift.shift_p_value(self._score.units(torch.cat([own, new])), len(own), seed)

    def check_encoder(self, encoder: Any) -> None:
        """Raise a ValueError unless this `Encoder` embeds as the one that calibrated did."""
        self._encoder.check(encoder)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> Path:
        """Write the verifier into a folder, atomically, and return the folder."""
        return VERIFIER.save(folder, VERIFIER.pack(*self._stored()))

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
        manifest, tensors = VERIFIER.load(source, revision, token)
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
        about = wording.about_verifier(self.score, self.num_calibration)
        how = {"private": private, "create_pr": create_pr, "dry_run": dry_run, "token": token}
        manifest, tensors = self._stored()
        return publishing.push(VERIFIER, manifest, tensors, about, repo_id, **how)

    def __repr__(self) -> str:
        return f"Verifier(num_calibration={self.num_calibration}, width={self.width}, score={self.score!r})"

    @property
    def _encoder(self) -> EncoderRecord:
        return EncoderRecord(VERIFIER.noun, self.width, self.encoder)

    def _unreachable(self, rule: Cove) -> str | None:
        """Why a rule accepts nothing here, if that is so."""
        if rule.budget(self._set.shape):
            return None
        return (
            f"FAR {rule.far:g} is unreachable: it needs {rule.identities_needed():,} calibration identities with these "
            f"settings, and this verifier has {self.num_calibration:,}."
        )

    def _stored(self) -> tuple[Manifest, dict[str, Tensor]]:
        manifest = Manifest(score=self.score, cohort_top_k=self._score.top_k, encoder=self.encoder)
        cohort = {} if self._score.cohort is None else {"cohort": self._score.cohort}
        return manifest, {"calibration": self._set.units.vectors, **cohort}

    def _trials(self, probes: Any, references: Any) -> AskedTrials:
        return AskedTrials(probes, references, self._set.units, self._encoder)

    def _p_values(self, ranks: Tensor) -> Tensor:
        # Dividing on the CPU rounds as the rank budget does.
        return (ranks.cpu().double() / self._set.shape.pairs(1)).to(ranks.device)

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


def _population(rows: Rows, seed: int) -> Population:
    return Population({"embeddings": rows}, options.whole("seed", seed, 0))

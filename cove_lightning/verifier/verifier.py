"""COVE against one calibration set."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cove_lightning.core import exact, options, shift
from cove_lightning.core.labels import absent_labels, ignored_labels
from cove_lightning.core.population import Population
from cove_lightning.core.rows import Rows, has_identities
from cove_lightning.core.rules import Cove
from cove_lightning.hub import remote
from cove_lightning.report.render import guarantee as wording
from cove_lightning.verifier import auditing, choosing, evidence, publishing, recognising, threshold
from cove_lightning.verifier.cells import Cells
from cove_lightning.verifier.choosing import Chosen
from cove_lightning.verifier.cohort import Cohort, score_with
from cove_lightning.verifier.encoder_record import EncoderRecord, description_of, require_sides
from cove_lightning.verifier.manifest import VERIFIER, VerifierManifest
from cove_lightning.verifier.promise import Promise, rule_asked
from cove_lightning.verifier.trials import AskedTrials

LISTED_CELLS = 3


class Verifier:
    """Decides whether pairs of embeddings share an identity, at a guaranteed FAR.

    Probes and references pair row by row, and results are tensors on the probes' device. Calibration identities must
    not be enrolled, nor be those that trained or chose the encoder.

    Args:
        calibration: One embedding from each of m distinct identities. Products run on its device. `from_samples`
            picks them for you.
        references: Where probes and references are unlike, one reference from each of some further identities.
            `calibration` then holds the probes.
        score: `cosine`, `csls` or `snorm`.
        cohort: For the last two, samples of identities in neither calibration nor trials: embeddings,
            `(embeddings, identities)`, or a mapping with those keys. With two sides, the mapping needs `sides` too.
        cohort_top_k: For `snorm`, use only each unit's k highest cohort scores.
        far: A FAR to remember, which `verify` keeps when it is given none.
        confidence: Remember to keep it for this one calibration set with this probability.
        rule: That promise's rule, `cove` or `cove_capped`. Under a confidence the second is the default.
        encoder: The `Encoder` that made the embeddings, or its `description`, to be recorded and checked.

    Attributes:
        promise: The remembered `far`, `confidence` and `rule`, or None.

    Example:
        >>> angles = torch.tensor([0.0, 120, 240, 60, 3, 65, 10]).deg2rad()
        >>> points = torch.stack([angles.cos(), angles.sin()], dim=1)
        >>> Verifier(points[:3]).p_value(points[3:5], points[5:]).tolist()
        [0.1, 0.2]
    """

    def __init__(
        self,
        calibration: Any,
        references: Any = None,
        *,
        score: str = "cosine",
        cohort: Any = None,
        cohort_top_k: int | None = None,
        far: float | None = None,
        confidence: float | None = None,
        rule: str | None = None,
        encoder: Any = None,
    ) -> None:
        chosen = choosing.as_given(calibration, references)
        if others := Cohort.given(cohort, 0):
            others.warn_of_equal_rows(chosen.vectors)
        self._adopt(chosen, others, score, cohort_top_k, None, Promise.of(far, confidence, rule), encoder)

    def _adopt(
        self,
        chosen: Chosen,
        cohort: Cohort | None,
        score: str,
        top_k: int | None,
        template_size: int | None,
        promise: Promise | None,
        encoder: Any,
    ) -> "Verifier":
        vectors = chosen.vectors
        options.whole("The number of calibration identities", len(vectors), 1, options.MAX_CALIBRATION)
        if cohort:
            cohort.require_sides(chosen.probes is not None)
        scoring = score_with(score, cohort, top_k, vectors)
        self._label_hashes = tuple(chosen.label_hashes)
        self._cells = Cells(scoring.units(vectors, chosen.is_reference), chosen.groups)
        self.score, self.template_size, self.promise = score, template_size, promise
        self.num_calibration, self.width = vectors.shape
        self.encoder = None if encoder is None else description_of(encoder)
        require_sides(self.encoder, chosen.probes is not None)
        return self

    @classmethod
    def from_samples(
        cls,
        embeddings: Any,
        identities: Any,
        *,
        seed: int = 0,
        sample_ids: Any = None,
        sides: Any = None,
        template_size: int | None = None,
        groups: Any = None,
        per_group: bool = False,
        ignore_identities: Sequence[int | str] | None = None,
        score: str = "cosine",
        cohort: Any = None,
        cohort_top_k: int | None = None,
        far: float | None = None,
        confidence: float | None = None,
        rule: str | None = None,
        encoder: Any = None,
    ) -> "Verifier":
        """Calibrate on one sample of each identity, chosen uniformly by the seed and whatever the row order.

        With `sides` or `template_size`, half of the identities are asked for a probe and half for a reference. With
        `per_group`, each pair of groups is calibrated by itself. The options are those of `evaluate` and `Verifier`.
        """
        roles = {"calibration": Rows.among(locals())}
        require_sides(encoder, sides is not None)
        if template_size is not None:
            template_size = options.whole("template_size", template_size, 1, options.MAX_TEMPLATE)
        if groups is not None and not per_group:
            warnings.warn("`groups` has no effect on a verifier without `per_group=True`.", stacklevel=2)
        if has_identities(cohort):
            roles["cohort"] = Rows.given_as("cohort", cohort)
        ignored = ignored_labels(ignore_identities)
        for warning in absent_labels(ignored, *(rows.identities for rows in roles.values())):
            warnings.warn(warning, stacklevel=2)
        roles = {role: rows.without(ignored) for role, rows in roles.items()}
        promise = Promise.of(far, confidence, rule)
        chosen, others = choosing.from_roles(roles, seed, template_size, bool(per_group))
        if others := others or Cohort.given(cohort, seed):
            others.warn_of_equal_rows(roles["calibration"].vectors)
        return cls.__new__(cls)._adopt(chosen, others, score, cohort_top_k, template_size, promise, encoder)

    def verify(
        self,
        probes: Any,
        references: Any,
        *,
        far: float | None = None,
        confidence: float | None = None,
        probe_in_calibration: bool = False,
        rule: str | None = None,
        groups: Any = None,
    ) -> Tensor:
        """Which trials are accepted. With `far` alone this is `p_value <= far`, only faster.

        Args:
            far: The FAR to keep, by default the stored promise. If it is unreachable, a warning says so and nothing is
                accepted.
            confidence: Keep it for this one calibration set with this probability, not only on average.
            probe_in_calibration: Keep it even if the probe's identity is in calibration.
            rule: `cove` or, under a confidence, `cove_capped`, which most often accepts more.
            groups: If it was calibrated `per_group`, a pair: the groups of the probes, and those of the references.
        """
        chosen = self._rule(far, confidence, rule, probe_in_calibration)
        trials = self._trials(probes, references, groups)
        self._warn_of_unreachable(chosen, [pair for pair, _ in trials.by_cell])
        accepted = np.zeros(len(trials), dtype=bool)
        for pair, in_cell in trials.by_cell:
            accepted[in_cell] = trials.accepted(self._cells.set_of(pair), chosen, in_cell)
        return trials.answer(accepted)

    def rank(self, probes: Any, references: Any, *, groups: Any = None) -> Tensor:
        """Each trial's place among all pairs of the calibration units and its own two. Ties count against it."""
        trials = self._trials(probes, references, groups)
        return trials.answer(self._ranks(trials)[0])

    def p_value(self, probes: Any, references: Any, *, groups: Any = None) -> Tensor:
        """The least FAR at which each trial is accepted, in float64."""
        trials = self._trials(probes, references, groups)
        return trials.answer(np.divide(*self._ranks(trials)))

    def explain(
        self,
        probes: Any,
        references: Any,
        *,
        far: float | None = None,
        confidence: float | None = None,
        rule: str | None = None,
        groups: Any = None,
    ) -> evidence.Evidence:
        """Each trial's score, rank, p-value and hub load; and, with a FAR given or stored, its decision and why."""
        deciding = self.promise or any(each is not None for each in (far, confidence, rule))
        chosen = self._rule(far, confidence, rule) if deciding else None
        return evidence.gather(self._cells, self._trials(probes, references, groups), chosen)

    def template(self, samples: Any) -> Tensor:
        """References pooled as in calibration, of shape `(templates, width)`.

        Args:
            samples: The `template_size` embeddings of one identity, or `(templates, template_size, width)` for several.
        """
        if self.template_size is None:
            raise ValueError("This verifier was not calibrated on templates. Calibrate it with `template_size`.")
        shape = tuple(samples.shape) if hasattr(samples, "shape") else (len(samples), self.width)
        if len(shape) not in (2, 3) or shape[-2] != self.template_size:
            raise ValueError(
                f"A template here is the mean of exactly {self.template_size} samples, and another number would void "
                f"the guarantee. Found the shape {shape}."
            )
        vectors = exact.quantise(
            self._encoder.matrix(samples.reshape(-1, shape[-1]) if shape[2:] else samples, "samples")
        )
        exact.require_directions(vectors, "samples")
        return exact.pooled(vectors.reshape(-1, self.template_size, self.width))

    def audit(
        self,
        embeddings: Any,
        identities: Any,
        *,
        sample_ids: Any = None,
        sides: Any = None,
        sessions: Any = None,
        groups: Any = None,
        far: float | None = None,
        confidence: float | None = None,
        rule: str | None = None,
        seed: int = 0,
    ) -> auditing.Audit:
        """The FAR and TAR that this verifier has on new, labelled identities, with 95% intervals.

        Give single samples: templates are pooled here. Identities of calibration or of the cohort are left out,
        with a warning. If the verifier was calibrated `per_group`, each group and pair of groups is judged too.
        """
        if groups is not None and self._cells.groups is None:
            warnings.warn("`groups` has no effect: this verifier was not calibrated with `per_group`.", stacklevel=2)
        return self._audit(Rows.among(locals()), self._rule(far, confidence, rule), seed)

    def cosine_threshold(
        self, *, far: float | None = None, confidence: float | None = None, groups: Sequence[int | str] | None = None
    ) -> float:
        """A fixed threshold for a vector database: accepting cosines strictly above it keeps the FAR.

        It warns if the threshold rests on so few calibration pairs that it is a matter of luck.

        Args:
            groups: If it was calibrated `per_group`, the probe's group and the reference's. Each pair has its own.

        Raises:
            ValueError: With the number of identities needed, if there are too few. It is far more than COVE's.
        """
        ((pair, _),) = self._cells.split(groups, 1)
        units = self._cells.set_of(pair).units
        promised = self._rule(far, confidence, None).guarantee
        found = threshold.cosine_threshold(units, promised)
        steady = threshold.identities_needed(promised, units.shape.two_sided, threshold.STEADY_PAIRS)
        threshold.warn_if_unsteady(
            threshold.order_of(promised, units.shape).place,
            f"{steady:,} calibration identities would steady it, or a higher `far`. The verifier's own decisions rest "
            "on all its pairs.",
        )
        return found

    def shift_test(self, embeddings: Any, identities: Any, *, sides: Any = None, seed: int = 0) -> float:
        """A p-value: small if these new identities have heavier impostor tails. A large one certifies nothing."""
        if self._cells.groups is not None:
            raise ValueError(
                "The shift test pools all groups, so it would flag a change in their shares, which this verifier "
                "withstands. Use its audit."
            )
        population = self._pooled(self._samples(Rows.among(locals()), seed))
        own = self._cells.whole.units
        units = population.representatives(np.arange(len(population.names))[: shift.MOST_IDENTITIES])
        if not (own.shape.pairs() and population.shape_of(units).pairs()):
            raise ValueError(
                f"The shift test needs two identities on each side; found {self.num_calibration} in calibration and "
                f"{len(population.names)} new."
            )
        return shift.against_calibration(own, *population.sided(units), seed)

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
        saved, tensors = VERIFIER.load(source, revision, token)
        chosen = Chosen(tensors["calibration"].to(device), saved.probes, saved.groups, saved.label_hashes)
        cohort = Cohort(tensors["cohort"], saved.cohort_probes) if "cohort" in tensors else None
        return cls.__new__(cls)._adopt(
            chosen, cohort, saved.score, saved.cohort_top_k, saved.template_size, saved.promise, saved.encoder
        )

    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool = True,
        create_pr: bool = False,
        dry_run: bool = False,
        token: str | None = None,
    ) -> remote.Push:
        """Upload the verifier, with its calibration embeddings and group names. Options are as for a `Report`."""
        manifest, tensors = self._stored()
        about = wording.about_verifier(vars(manifest), self.num_calibration)
        how = {"private": private, "create_pr": create_pr, "dry_run": dry_run, "token": token}
        return publishing.push(VERIFIER, replace(manifest, label_hashes=()), tensors, about, repo_id, **how)

    def __repr__(self) -> str:
        promise = f", promise={str(self.promise)!r}" if self.promise else ""
        return f"Verifier(num_calibration={self.num_calibration}, width={self.width}, score={self.score!r}{promise})"

    @property
    def _encoder(self) -> EncoderRecord:
        return EncoderRecord(VERIFIER.noun, self.width, self.encoder)

    def _rule(self, far: float | None, confidence: float | None, rule: str | None, variant: bool = False) -> Cove:
        if variant and (self._cells.groups is not None or self._cells.whole.shape.two_sided):
            other = "per_group" if self._cells.groups else "template_size" if self.template_size else "sides"
            raise ValueError(options.no_proof("probe_in_calibration", other))
        return rule_asked(self.promise, far, confidence, rule, variant)

    def _trials(self, probes: Any, references: Any, groups: Any) -> AskedTrials:
        return AskedTrials(probes, references, groups, self._cells, self._encoder)

    def _ranks(self, trials: AskedTrials) -> np.ndarray:
        """Each trial's rank, and among how many pairs."""
        found = np.empty((2, len(trials)), dtype=np.int64)
        for pair, in_cell in trials.by_cell:
            calibration = self._cells.set_of(pair)
            for rows, *units in trials.chunks(in_cell):
                found[0, rows], found[1, rows] = calibration.rank(*units), calibration.shape.pairs(1)
        return found

    def _warn_of_unreachable(self, rule: Cove, pairs: Sequence[tuple[str, str] | None]) -> None:
        if reasons := [reason for pair in pairs if (reason := self._cells.unreachable(rule, pair))]:
            more = f" So it is in {len(reasons) - LISTED_CELLS:,} more cells." if reasons[LISTED_CELLS:] else ""
            where = " there" if self._cells.groups else ""
            warnings.warn(f"{' '.join(reasons[:LISTED_CELLS])}{more} Nothing is accepted{where}.", stacklevel=3)

    def _samples(self, rows: Rows, seed: int) -> Population:
        """New samples, which must be laid out as those of calibration were."""
        self._encoder.matrix(rows.vectors, "embeddings")
        rows = rows.to(self._cells.whole.units.vectors.device)
        self._require_like_calibration(rows)
        return choosing.population_of({"embeddings": rows}, seed, None)

    def _pooled(self, samples: Population) -> Population:
        return samples.with_templates(self.template_size) if self.template_size else samples

    def _require_like_calibration(self, rows: Rows) -> None:
        require_sides(self.encoder, bool(rows.sides))
        if not self.template_size and bool(rows.sides) != self._cells.whole.shape.two_sided:
            advice = "one side. Leave `sides` out" if rows.sides else "two sides. Give `sides`"
            raise ValueError(f"This verifier was calibrated on {advice}.")
        if self._cells.groups is not None and not rows.groups:
            raise ValueError("This verifier was calibrated for each group. Give `groups`.")

    def _audit(self, rows: Rows, rule: Cove, seed: int) -> auditing.Audit:
        samples = self._samples(rows, seed)
        known = recognising.own_identities(samples, self._cells.whole.units, self._label_hashes, self.template_size)
        if known:
            warnings.warn(
                f"{len(known):,} identities have a sample that is a calibration unit, or are otherwise known from "
                "calibration or the cohort, and were left out of the audit.",
                stacklevel=3,
            )
        population = self._pooled(samples)
        groups = sorted(set(rows.groups or ())) if self._cells.groups else None
        self._warn_of_unreachable(rule, [None] if groups is None else [(name, name) for name in groups])
        return auditing.audit(
            self._cells, rule, population, np.flatnonzero([name not in known for name in population.names])
        )

    def _stored(self) -> tuple[VerifierManifest, dict[str, Tensor]]:
        units = self._cells.whole.units
        cohort, cohort_sides = units.score.cohort, units.score.cohort_is_reference
        manifest = VerifierManifest(
            score=self.score,
            cohort_top_k=units.score.top_k,
            encoder=self.encoder,
            probes=units.shape.probes,
            cohort_probes=None if cohort_sides is None else int((~cohort_sides).sum()),
            groups=self._cells.groups,
            template_size=self.template_size,
            promise=self.promise,
            label_hashes=self._label_hashes,
        )
        return manifest, {"calibration": units.vectors} | ({} if cohort is None else {"cohort": cohort})

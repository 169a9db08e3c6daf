"""`Verifier`: COVE against one calibration set."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor

from cove_lightning.core import options
from cove_lightning.core.labels import absent_labels, ignored_labels
from cove_lightning.core.population import Population
from cove_lightning.core.rows import PROBE, REFERENCE, has_identities
from cove_lightning.core.rules import Cove
from cove_lightning.core.scoring import exact, shift
from cove_lightning.core.warning_classes import GuaranteeWarning, InputWarning, warn
from cove_lightning.deploy import arguments, onnx_files, saved_units, threshold
from cove_lightning.deploy.cohort import Cohort, require_other_rows, score_with, tensors_of
from cove_lightning.deploy.deployed import Deployed, loading_code
from cove_lightning.deploy.footprint import MANY_ROWS, Footprint
from cove_lightning.deploy.verifier import auditing, choosing
from cove_lightning.deploy.verifier.cells import IDLE_GROUPS, Cells, Reach
from cove_lightning.deploy.verifier.choosing import CalibrationUnits
from cove_lightning.deploy.verifier.promise import VERIFIER, Promise, VerifierManifest, make_promise, rule_for_call
from cove_lightning.deploy.verifier.trials import Evidence, Trials, gather_evidence, rejection_reasons
from cove_lightning.hub import stored_model
from cove_lightning.overlap.record import Overlap, look_up
from cove_lightning.report.render import guarantee, pages
from cove_lightning.report.render.elements import Block


class Verifier(Deployed):
    """Decides whether two samples share an identity, at a guaranteed false-accept rate (FAR).

    Probes and references pair row by row, and results are tensors on the probes' device. Calibration identities must
    not be enrolled, and must not have trained the encoder.

    Args:
        calibration: Of shape `(m, width)`, one embedding from each of m distinct identities. Scores are computed on its
            device. `from_samples` picks them for you.
        references: Where probes and references are captured differently, one reference from each of n further
            identities, of shape `(n, width)`. `calibration` then holds the probes.
        score: `cosine`, `whitened`, `csls` or `snorm`.
        cohort: For every score but the cosine, samples of identities in neither calibration nor trials: embeddings of
            shape `(samples, width)`, `(embeddings, identities)`, or a mapping with those keys. With two sides, the
            mapping needs `sides` too. A cohort that holds a calibration row is refused.
        cohort_top_k: For `snorm`, use only each sample's k highest cohort scores.
        far: A false-accept rate to remember, which `verify` keeps when it is given none.
        confidence: Remember to keep the FAR for this one calibration set with this probability, not only on average.
        rule: The rule to remember, `cove` or `cove_capped`. With a confidence the default is `cove_capped`.
        encoder: The `Encoder` that made the embeddings, or its `description`, to be recorded and checked.

    Attributes:
        promise: The remembered `far`, `confidence` and `rule`, or None.
        num_calibration: The number of calibration identities.
        two_sided: Whether it was calibrated on probes and references separately.
        template_size: How many samples make a reference, or None without templates.
        groups: The names of its groups. It is empty unless it was calibrated `per_group`.

    Example:
        >>> import torch
        >>> angles = torch.tensor([0.0, 120, 240, 60, 3, 65, 10]).deg2rad()
        >>> points = torch.stack([angles.cos(), angles.sin()], dim=1)
        >>> Verifier(points[:3]).p_value(points[3:5], points[5:]).tolist()
        [0.1, 0.2]
    """

    _format = VERIFIER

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
        units = choosing.units_from_embeddings(calibration, references)
        if others := Cohort.from_argument(cohort, 0):
            require_other_rows(others.vectors, units.vectors, "calibration")
        self.encoder = arguments.common_encoder(encoder, calibration=calibration, references=references, cohort=cohort)
        self._set_up(units, others, score, cohort_top_k, None, make_promise(far, confidence, rule))

    @classmethod
    def from_samples(
        cls,
        embeddings: Any,
        identities: Any = None,
        *,
        seed: int = 0,
        sample_ids: Any = None,
        sides: Any = None,
        sessions: Any = None,
        template_size: int | None = None,
        groups: Any = None,
        per_group: bool = False,
        ignore_identities: Sequence[int | str] | None = None,
        hold_back: float | None = None,
        score: str = "cosine",
        cohort: Any = None,
        cohort_top_k: int | None = None,
        far: float | None = None,
        confidence: float | None = None,
        rule: str | None = None,
        encoder: Any = None,
        check_overlap: bool = True,
    ) -> Self:
        """Calibrate on one sample of each identity, chosen uniformly by the seed, whatever the order of the rows.

        Args:
            embeddings: Of shape `(samples, width)`; or what `load_embeddings` returns, which brings its own labels.
            identities: An integer or string for each row.
            seed: Picks the samples, and the identities of each role.
            sample_ids: An id for each row. Rows of one identity that share an id count once.
            sides: `probe` or `reference` for each row. Half of the identities then give a probe, and half a reference.
            sessions: Ignored, since calibration never pairs two samples of one identity. It lets `**saved` work.
            template_size: Make each reference the mean of this many samples.
            groups: A group for each row, for `per_group`.
            per_group: Calibrate each pair of groups separately, so that the FAR holds within each.
            ignore_identities: Labels that name nobody, such as -1. Their rows are left out.
            hold_back: A share of the identities to leave out, which may then be enrolled or tried. `roles` names them.
            score: `cosine`, `whitened`, `csls` or `snorm`.
            cohort: For every score but the cosine, samples of other identities, as embeddings or `(embeddings,
                identities)`; or the share of these identities to take, by default 0.2.
            cohort_top_k: For `snorm`, use only each sample's k highest cohort scores.
            far: A false-accept rate to remember, which `verify` keeps when it is given none.
            confidence: Remember to keep the FAR for this one calibration set with this probability, not only on
                average.
            rule: The rule to remember, `cove` or `cove_capped`. With a confidence the default is `cove_capped`.
            encoder: The `Encoder` that made the embeddings, or its `description`, to be recorded and checked.
            check_overlap: Refuse calibration identities that are recorded as having trained the encoder. Switch it off
                if they only share their labels with the training identities.
        """
        given = {
            "embeddings": arguments.rows_of(
                embeddings, identities=identities, sample_ids=sample_ids, sides=sides, groups=groups
            )
        }
        verifier = cls.__new__(cls)
        verifier.encoder = arguments.common_encoder(
            encoder, check_overlap=check_overlap, embeddings=embeddings, cohort=cohort
        )
        arguments.require_sides(verifier.encoder, bool(given["embeddings"].sides))
        if template_size is not None:
            template_size = options.check_integer("template_size", template_size, 1, options.MAX_TEMPLATE)
        if groups is not None and not per_group:
            warn("`groups` has no effect on a verifier without `per_group=True`.")
        if has_identities(cohort):
            given["cohort"] = arguments.rows_of_pool("cohort", cohort)
        ignored = ignored_labels(ignore_identities)
        for message in absent_labels(ignored, *(rows.identities for rows in given.values())):
            warn(message, InputWarning)
        given = {role: rows.without_identities(ignored) for role, rows in given.items()}
        rows = given.pop("embeddings")
        parts = choosing.assign_roles(rows, cohort, score, hold_back, options.check_integer("seed", seed, 0)) | given
        overlap = look_up(verifier.encoder, parts["calibration"].identities) if check_overlap else None
        if overlap:
            raise ValueError(str(overlap))
        promise = make_promise(far, confidence, rule)
        units, others = choosing.from_roles(parts, seed, template_size, bool(per_group))
        others = others or Cohort.from_argument(cohort, seed)
        if others and options.holds_rows(cohort):  # labelled rows may have been pooled into templates since
            require_other_rows(given.get("cohort", others).vectors, rows.vectors, "embeddings", rows.describe)
        verifier._set_up(units, others, score, cohort_top_k, template_size, promise)
        verifier._samples_by_role = {role: (rows.identities, rows.sample_ids or []) for role, rows in parts.items()}
        verifier._overlap = overlap
        return verifier

    @property
    def overlap(self) -> Overlap | None:
        """Whether the calibration identities trained the encoder. It is None unless `from_samples` looked them up."""
        return self._overlap

    @property
    def roles(self) -> dict[str, list[str]]:
        """The sorted identities that `from_samples` gave each role: `calibration`, `cohort` and `held back`.

        It is empty for a verifier that was made otherwise, or loaded.
        """
        return {role: sorted(set(identities)) for role, (identities, _) in self._samples_by_role.items()}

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
        encoder: Any = None,
        batch_size: int = 32,
    ) -> Tensor:
        """Accept or reject each pair. For embeddings and no confidence, this is `p_value <= far`, only faster.

        Args:
            probes: Embeddings of shape `(pairs, width)`, what `load_embeddings` returns or, with `encoder`, a list of
                paths, images or texts.
            references: Each probe's reference, in the same form. With templates, a raw reference is a list of samples.
            far: The false-accept rate to keep, by default the remembered one. If it is unreachable, a
                `GuaranteeWarning` says so and nothing is accepted.
            confidence: Keep the FAR for this one calibration set with this probability. By default, the remembered one.
            probe_in_calibration: Keep the FAR even if the probe's identity is a calibration identity.
            rule: `cove` or `cove_capped`. With a confidence, the default is the remembered rule or else `cove_capped`.
            groups: If it was calibrated `per_group`, a pair: the groups of the probes, and those of the references.
            encoder: For raw inputs, the `Encoder` that calibrated it, which is checked. A pair is then rejected if an
                input is blank, or if its inputs differ but get the same embedding.
            batch_size: How many inputs the encoder takes at once.

        Returns:
            Of shape `(pairs,)`, whether each pair is accepted.

        Raises:
            ValueError: If the embeddings record another encoder, or record none and look like another encoder's.
        """
        chosen = self._rule(far, confidence, rule, probe_in_calibration)
        trials = self._trials(probes, references, groups, encoder, batch_size)
        self._cells.warn_of_unreachable(chosen, [pair for pair, _ in trials.by_cell])
        accepted = np.zeros(len(trials), dtype=bool)
        for pair, in_cell in trials.by_cell:
            accepted[in_cell] = trials.accepted(self._cells.set_of(pair), chosen, in_cell)
        return trials.answer(trials.without_rejected(accepted))

    def explain(
        self,
        probes: Any,
        references: Any,
        *,
        far: float | None = None,
        confidence: float | None = None,
        probe_in_calibration: bool = False,
        rule: str | None = None,
        groups: Any = None,
        encoder: Any = None,
        batch_size: int = 32,
    ) -> Evidence:
        """Return each pair's score, rank, p-value and hub load and, given a FAR, the decision of `verify` and why.

        Args:
            probes: Embeddings of shape `(pairs, width)`, what `load_embeddings` returns or, with `encoder`, a list of
                paths, images or texts.
            references: Each probe's reference, in the same form. With templates, a raw reference is a list of samples.
            far: The false-accept rate to keep, by default the remembered one. Without any, no decision is made.
            confidence: Keep the FAR for this one calibration set with this probability. By default, the remembered one.
            probe_in_calibration: Keep the FAR even if the probe's identity is a calibration identity.
            rule: `cove` or `cove_capped`. With a confidence, the default is the remembered rule or else `cove_capped`.
            groups: If it was calibrated `per_group`, a pair: the groups of the probes, and those of the references.
            encoder: For raw inputs, the `Encoder` that calibrated it, which is checked. A pair is then rejected if an
                input is blank, or if its inputs differ but get the same embedding.
            batch_size: How many inputs the encoder takes at once.
        """
        remembered = self.promise and self.promise.far
        deciding = probe_in_calibration or any(each is not None for each in (remembered, far, confidence, rule))
        chosen = self._rule(far, confidence, rule, probe_in_calibration) if deciding else None
        trials = self._trials(probes, references, groups, encoder, batch_size)
        if chosen:
            self._cells.warn_of_unreachable(chosen, [pair for pair, _ in trials.by_cell])
        return gather_evidence(self._cells, trials, chosen)

    def rank(self, probes: Any, references: Any, *, groups: Any = None) -> Tensor:
        """Return each pair's rank by score among all pairs of its two samples and the calibration set. The best is 1.

        Args:
            probes: Embeddings of shape `(pairs, width)`.
            references: Each probe's reference, of the same shape.
            groups: If it was calibrated `per_group`, a pair: the groups of the probes, and those of the references.
        """
        return self._ranks(probes, references, groups)[0]

    def p_value(self, probes: Any, references: Any, *, groups: Any = None) -> Tensor:
        """Return the lowest FAR at which each pair is accepted, in float64.

        Args:
            probes: Embeddings of shape `(pairs, width)`.
            references: Each probe's reference, of the same shape.
            groups: If it was calibrated `per_group`, a pair: the groups of the probes, and those of the references.
        """
        ranks, among = self._ranks(probes, references, groups)
        return ranks.double() / among

    def reach(
        self,
        *,
        far: float | None = None,
        confidence: float | None = None,
        probe_in_calibration: bool = False,
        rule: str | None = None,
        groups: Sequence[int | str] | None = None,
    ) -> Reach:
        """Return whether there are enough calibration identities for a FAR, and the FAR that is then kept on average.

        Args:
            far: The false-accept rate to keep, by default the remembered one.
            confidence: Keep the FAR for this one calibration set with this probability. By default, the remembered one.
            probe_in_calibration: Keep the FAR even if the probe's identity is a calibration identity.
            rule: `cove` or `cove_capped`. With a confidence, the default is the remembered rule or else `cove_capped`.
            groups: If it was calibrated `per_group`, the probe's group and the reference's.
        """
        ((pair, _),) = self._cells.split(groups, 1)
        return self._cells.reach(self._rule(far, confidence, rule, probe_in_calibration), pair)

    def template(self, samples: Any) -> Tensor:
        """Average samples into references as calibration did, of shape `(templates, width)`.

        Args:
            samples: The `template_size` embeddings of one identity, or `(templates, template_size, width)` for several.
        """
        if self.template_size is None:
            raise ValueError("This verifier was not calibrated on templates. Calibrate it with `template_size`.")
        self._check_origin(samples)
        shape = tuple(samples.shape) if hasattr(samples, "shape") else (len(samples), self.width)
        if len(shape) not in (2, 3) or shape[-2] != self.template_size:
            raise ValueError(
                f"A template here is the mean of exactly {self.template_size} samples, and another number would void "
                f"the guarantee. Found the shape {shape}."
            )
        matrix = self._matrix(samples.reshape(-1, shape[-1]) if shape[2:] else samples, "samples")
        return exact.pool_templates(
            exact.quantise_checked(matrix, "samples").reshape(-1, self.template_size, self.width)
        )

    def audit(
        self,
        embeddings: Any,
        identities: Any = None,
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
        """Measure this verifier's FAR and TAR on new, labelled identities, with 95% intervals.

        Calibration and cohort identities are left out, with a warning. If the verifier was calibrated `per_group`, each
        group and each pair of groups is judged too.

        Args:
            embeddings: Single samples of shape `(samples, width)`, since templates are made here; or what
                `load_embeddings` returns, which brings its own labels.
            identities: An integer or string for each row.
            sample_ids: An id for each row. Rows of one identity that share an id count once.
            sides: `probe` or `reference` for each row, if calibration had sides.
            sessions: A camera or recording for each row. Two samples of one session make no genuine trial.
            groups: A group for each row, if it was calibrated `per_group`.
            far: The false-accept rate to keep, by default the remembered one.
            confidence: Keep the FAR for this one calibration set with this probability. By default, the remembered one.
            rule: `cove` or `cove_capped`. With a confidence, the default is the remembered rule or else `cove_capped`.
            seed: Picks the templates, and the samples where there are too many.
        """
        chosen = self._rule(far, confidence, rule)
        if groups is not None and not self.groups:
            warn(IDLE_GROUPS)
        is_checked = self._check_origin(embeddings)
        samples = self._samples(
            embeddings,
            seed,
            identities=identities,
            sample_ids=sample_ids,
            sides=sides,
            sessions=sessions,
            groups=groups,
        )
        if not is_checked and self._footprint.foreign_samples(samples.vectors, [self._calibration.vectors]):
            raise self._other_encoder_error("embeddings")
        own, cohort = self._calibration, self._cells.whole.units.score.cohort
        known = auditing.own_identities(samples, own.vectors, cohort, own.label_hashes, self.template_size)
        present = sorted(set(filter(None, samples.groups or ())))
        self._cells.warn_of_unreachable(chosen, [(name, name) for name in present] if self.groups else [None])
        population = self._pooled(samples)
        new = np.flatnonzero([name not in known for name in population.names])
        if overlap := look_up(self.encoder, (population.names[each] for each in new)):
            warn(str(overlap), GuaranteeWarning)
        return auditing.audit(self._cells, chosen, population, new)

    def cosine_threshold(
        self, *, far: float | None = None, confidence: float | None = None, groups: Sequence[int | str] | None = None
    ) -> float:
        """Return a fixed threshold for a vector database: accepting cosines strictly above it keeps the FAR.

        It warns if the threshold depends on so few calibration pairs that it is a matter of luck.

        Args:
            far: The false-accept rate to keep, by default the remembered one.
            confidence: Keep the FAR for this one calibration set with this probability. By default, the remembered one.
            groups: If it was calibrated `per_group`, the probe's group and the reference's. Each pair of groups has its
                own threshold.

        Raises:
            ValueError: If there are too few calibration identities, since a threshold needs far more than `verify`. And
                always under the whitened score, which no cosine threshold can replace.
        """
        ((pair, _),) = self._cells.split(groups, 1)
        return threshold.cosine_threshold(self._cells.set_of(pair).units, self._rule(far, confidence, None).guarantee)

    def shift_test(self, embeddings: Any, identities: Any = None, *, sides: Any = None, seed: int = 0) -> float:
        """Test whether new identities have more high impostor scores than the calibration identities.

        Args:
            embeddings: Of shape `(samples, width)`; or what `load_embeddings` returns, which brings its own labels.
            identities: An integer or string for each row.
            sides: `probe` or `reference` for each row, if calibration had sides.
            seed: Picks one sample of each identity, and the test's permutations.

        Returns:
            A p-value, which is small if they have. A large one does not show that the guarantee holds.
        """
        if self.groups:
            raise ValueError(
                "The shift test pools all groups, so it would flag a change in their sizes, which does not harm this "
                "verifier. Use its audit."
            )
        self._check_origin(embeddings)
        population = self._pooled(self._samples(embeddings, seed, identities=identities, sides=sides))
        own = self._cells.whole.units
        units = population.representatives(np.arange(len(population.names))[: shift.MOST_IDENTITIES])
        if not (own.shape.pairs() and population.shape_of(units).pairs()):
            raise ValueError(
                f"The shift test needs two identities on each side; found {self.num_calibration} in calibration and "
                f"{len(population.names)} new."
            )
        return shift.deployment_p_value(own, *population.vectors_and_sides(units), seed)

    def save_pretrained(self, folder: str | os.PathLike[str], *, with_roles: bool = False) -> Path:
        """Write the verifier into a folder, whole or not at all, and return the folder.

        Args:
            folder: Where to write. It is created if it does not exist.
            with_roles: Also write identities.csv, with the role and identity of each sample that `from_samples` had.
        """
        contents = VERIFIER.pack(*self._stored())
        if with_roles:
            if not self._samples_by_role:
                raise ValueError("`with_roles` needs a verifier made by `from_samples`, not a loaded one.")
            listed = {
                (role, *sample)
                for role, columns in self._samples_by_role.items()
                for sample in zip_longest(*columns, fillvalue="")
            }
            contents[saved_units.ROLES] = pages.to_csv(saved_units.ROLES_HEADER, sorted(listed))
        return VERIFIER.save(folder, contents)

    def export_onnx(
        self,
        path: str | os.PathLike[str],
        *,
        far: float | None = None,
        confidence: float | None = None,
        rule: str | None = None,
    ) -> Path:
        """Write the decision as one ONNX file, which needs no torch and holds the calibration embeddings.

        It takes the float32 embeddings `probes` and `references`, of shape `(pairs, width)`. With templates,
        `references` are their samples, of shape `(pairs, template_size, width)`. It gives `accepted` and `score`, and
        rejects a pair with a zero or non-finite embedding. On ONNX Runtime's CPU provider it decides as `verify` does.
        It cannot notice a blank input, or another encoder's embeddings.

        Args:
            path: The file to write.
            far: The false-accept rate to keep, by default the remembered one.
            confidence: Keep the FAR for this one calibration set with this probability. By default, the remembered one.
            rule: `cove` or `cove_capped`. With a confidence, the default is the remembered rule or else `cove_capped`.

        Raises:
            ValueError: If the FAR is unreachable, or the verifier was calibrated `per_group`.
        """
        chosen, calibration = self._rule(far, confidence, rule), self._cells.whole
        if self.groups:
            raise ValueError(
                "A verifier with groups cannot be exported. Calibrate one for each group, and export those."
            )
        if shortfall := self._cells.reach(chosen, None).shortfall:
            raise ValueError(shortfall)
        promise = vars(Promise(chosen.far, chosen.guarantee.confidence, chosen.name))
        about = guarantee.about_verifier(
            vars(self._stored()[0]) | {"promise": Promise(**promise)}, self.num_calibration
        )
        metadata = self._onnx_metadata(promise | {"num_calibration": self.num_calibration}, about[1:])
        return onnx_files.export_verifier(calibration, chosen, self.template_size, path, metadata)

    def _example(self, repo_id: str, encoder: Mapping[str, Any] | None) -> str:
        inputs = stored_model.SAMPLES.get(encoder["modality"], "inputs") if encoder else "embeddings"
        asked = ["far"] * (not self.promise or self.promise.far is None) + ["groups"] * bool(self.groups)
        passed = [f"{name}={name}" for name in asked + ["encoder"] * bool(encoder)]
        reference = "verifier.template(reference)" if self.template_size and not encoder else "[reference]"
        note = f", the reference a list of {self.template_size}" if self.template_size else ""
        return (
            f"{loading_code('Verifier', repo_id, bool(encoder))}\n\n\n"
            f"def is_same({', '.join(['probe', 'reference', *asked])}):  # {inputs}{note}\n"
            f"    return bool(verifier.verify({', '.join(['[probe]', reference, *passed])}))"
        )

    def __repr__(self) -> str:
        promise = f", promise={str(self.promise)!r}" if self.promise else ""
        return f"Verifier(num_calibration={self.num_calibration}, width={self.width}, score={self.score!r}{promise})"

    def _set_up(
        self,
        units: CalibrationUnits,
        cohort: Cohort | None,
        score: str,
        top_k: int | None,
        template_size: int | None,
        promise: Promise | None,
    ) -> None:
        self.num_calibration, self.width = units.vectors.shape
        options.check_integer("The number of calibration identities", self.num_calibration, 1, options.MAX_CALIBRATION)
        self.two_sided = units.probes is not None
        arguments.require_sides(self.encoder, self.two_sided)
        if cohort:
            cohort.require_sides(self.two_sided)
        scoring = score_with(score, cohort, top_k, units.vectors)
        scoring.require_directions(units.vectors, "calibration")
        self._calibration = units
        self._cells = Cells(scoring.units(units.vectors, units.is_reference), units.groups)
        self._cohort_probes = cohort.probes if cohort else None
        self._samples_by_role: dict[str, tuple[list[str], list[str]]] = {}
        self._overlap: Overlap | None = None
        self.score = score
        self.template_size = template_size
        self.promise = promise
        self.groups = list(self._cells.names)

    def _restore(self, saved: VerifierManifest, tensors: Mapping[str, Tensor]) -> None:
        self.encoder = saved.encoder
        units = CalibrationUnits(tensors["calibration"], saved.probes, saved.groups, saved.label_hashes)
        cohort = Cohort.stored_in(tensors, saved.cohort_probes)
        self._set_up(units, cohort, saved.score, saved.cohort_top_k, saved.template_size, saved.promise)
        self._overlap = saved.overlap

    def _stored(self) -> tuple[VerifierManifest, dict[str, Tensor]]:
        units = self._cells.whole.units
        manifest = VerifierManifest(
            score=self.score,
            cohort_top_k=units.score.top_k,
            encoder=self.encoder,
            probes=units.shape.probes,
            cohort_probes=self._cohort_probes,
            groups=self._cells.groups,
            template_size=self.template_size,
            promise=self.promise,
            label_hashes=tuple(self._calibration.label_hashes),
            overlap=self._overlap,
        )
        return manifest, {"calibration": self._calibration.vectors} | tensors_of(units.score)

    def _published(self) -> tuple[VerifierManifest, dict[str, Tensor], Sequence[Block]]:
        manifest, tensors = self._stored()
        about = guarantee.about_verifier(vars(manifest), self.num_calibration)
        return replace(manifest, label_hashes=()), tensors, about

    def _rule(self, far: float | None, confidence: float | None, rule: str | None, variant: bool = False) -> Cove:
        if variant and (self.groups or self.two_sided):
            other = "per_group" if self.groups else "template_size" if self.template_size else "sides"
            raise ValueError(options.no_proof_message("probe_in_calibration", other))
        return rule_for_call(self.promise, far, confidence, rule, variant)

    def _trials(self, probes: Any, references: Any, groups: Any, encoder: Any, batch_size: int) -> Trials:
        if encoder is None:
            return self._trials_of_embeddings(probes, references, groups, deciding=True)
        from cove_lightning.deploy.verifier.pair_inputs import Gathered, PairInputs  # it brings Lightning

        self._check_embedder(encoder)
        inputs = PairInputs(encoder, probes, references, self.template_size, batch_size)
        matrix = self._matrix(inputs.embeddings, "inputs")
        if self.encoder is None and self._footprint.foreign_samples(matrix, [self._calibration.vectors], MANY_ROWS):
            raise self._other_encoder_error("inputs' embeddings")
        left = Gathered(matrix, inputs.rows[:, :1])
        right = Gathered(matrix, inputs.rows[:, 1:], self.template if self.template_size else left.pool)
        return Trials(left, right, groups, self._cells, "cpu", inputs.objections())

    def _trials_of_embeddings(self, probes: Any, references: Any, groups: Any, *, deciding: bool) -> Trials:
        """Check pairs of embeddings. When `deciding`, another encoder's are refused even if they all score low."""
        are_checked = [self._check_origin(probes), self._check_origin(references)]
        arguments.require_prompt(probes, PROBE)
        arguments.require_prompt(references, REFERENCE)
        left = self._matrix(arguments.embeddings_in(probes), "probes")
        right = self._matrix(arguments.embeddings_in(references), "references")
        if not all(are_checked):
            known, units = self._footprint, [self._calibration.vectors]
            is_lost = deciding and any(known.foreign_side(side, units) for side in (left, right))
            if is_lost or known.foreign_pairs(left, right, units):
                raise self._other_encoder_error("probes or references")
        doubts = [arguments.doubts_of(probes), arguments.doubts_of(references)]
        return Trials(left, right, groups, self._cells, left.device, rejection_reasons(left, right, doubts))

    @cached_property
    def _footprint(self) -> Footprint:
        return Footprint(self._calibration.vectors, has_groups=bool(self.groups))

    def _ranks(self, probes: Any, references: Any, groups: Any) -> Tensor:
        """Return two rows: each trial's rank, and the number of pairs that it was ranked among."""
        trials = self._trials_of_embeddings(probes, references, groups, deciding=False)
        found = np.empty((2, len(trials)), dtype=np.int64)
        for pair, in_cell in trials.by_cell:
            calibration = self._cells.set_of(pair)
            for rows, *units in trials.chunks(in_cell):
                found[0, rows] = calibration.rank(*units)
                found[1, rows] = calibration.shape.pairs(1)
        return trials.answer(found)

    def _samples(self, embeddings: Any, seed: int, **labels: Any) -> Population:
        """New samples, which must be laid out as those of calibration were."""
        rows = arguments.rows_of(embeddings, **labels).to(self._cells.whole.units.vectors.device)
        vectors = self._matrix(rows.vectors, "embeddings")
        self._cells.whole.units.score.require_directions(vectors, "embeddings", rows.describe)
        choosing.require_like_calibration(self, rows.labels)
        return choosing.population_of({"embeddings": rows}, seed, None)

    def _pooled(self, samples: Population) -> Population:
        return samples.with_templates(self.template_size) if self.template_size else samples

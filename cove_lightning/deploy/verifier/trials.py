"""The pairs that a verifier is asked about, scored a bounded number at a time, and the `Evidence` on them."""

from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cove_lightning.core.doubts import Doubt, Severity
from cove_lightning.core.rows import PROBE, REFERENCE
from cove_lightning.core.rules import Cove
from cove_lightning.core.scoring import exact
from cove_lightning.core.scoring.calibration_set import CalibrationSet
from cove_lightning.core.scoring.scores import Units, needs_cohort
from cove_lightning.deploy.verifier.auditing import is_among
from cove_lightning.deploy.verifier.cells import Cells

CHUNK_VALUES = 1 << 21
DOUBTED_ALIKE = "an input is in doubt, and the two share one embedding"
OVER_CAP = "the two resemble too many calibration identities"


class Trials:
    """Probes and references that pair row by row, and the rows of each cell among them.

    Args:
        probes, references: Matrices, or what gives their rows when it is indexed.
        device: Where the answers go.
        objections: Why each pair must be rejected whatever its score, or else the empty string.
    """

    def __init__(
        self, probes: Any, references: Any, groups: Any, cells: Cells, device: Any, objections: Sequence[str] = ()
    ) -> None:
        require_pairs(probes, references)
        self._probes, self._references = probes, references
        self._calibration = cells.whole.units
        self._width = self._calibration.vectors.shape[1]
        self._device = device
        self.by_cell = list(cells.split(groups, len(self)))
        self.objections = objections

    def __len__(self) -> int:
        return len(self._probes)

    def without_rejected(self, accepted: np.ndarray) -> np.ndarray:
        """A decision for each row, less the pairs that an objection rejects."""
        return accepted & ~np.array(list(map(bool, self.objections))) if self.objections else accepted

    def accepted(self, calibration: CalibrationSet, rule: Cove, rows: np.ndarray) -> np.ndarray:
        """Return the rule's decisions on these rows, which are all of one cell."""
        accepted = np.zeros(len(rows), dtype=bool)
        for chunk, left, right in self.chunks(self._not_ruled_out(rows, rule.threshold(calibration))):
            accepted[np.searchsorted(rows, chunk)] = calibration.accepts(left, right, rule)
        return accepted

    def chunks(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Units, Units]]:
        """Yield these rows in chunks, each with its probes and references."""
        step = max(1, CHUNK_VALUES // max(self._width, len(self._calibration)))
        for start in range(0, len(rows), step):
            chunk = rows[start : start + step]
            yield chunk, self._units(self._probes, "probes", chunk), self._units(self._references, "references", chunk)

    def _not_ruled_out(self, rows: np.ndarray, bar: float) -> np.ndarray:
        """Drop the rows whose float32 cosine is clearly under the raw score `bar`. Rows of extreme length stay."""
        if needs_cohort(self._calibration.score.name) or len(rows) < 2:
            return rows
        least = bar / exact.scale(self._width) ** 2 - exact.rounding_margin(self._width)
        step, found = max(1, CHUNK_VALUES // self._width), []
        for start in range(0, len(rows), step):
            chunk = rows[start : start + step]
            taken = self._index(chunk)
            left = self._probes[taken].float()
            right = self._references[taken].to(left.device).float()
            lengths = np.array([torch.linalg.vector_norm(side, dim=1).cpu().numpy() for side in (left, right)])
            usable = ((lengths > 1e-12) & (lengths < 1e12)).all(axis=0)
            dots = exact.paired_products(left, right).cpu().numpy()
            found.append(chunk[~usable | (dots >= least * lengths.prod(axis=0, where=usable))])
        return np.concatenate(found)

    def answer(self, values: np.ndarray) -> Tensor:
        """A value for each row, on the probes' device."""
        return torch.from_numpy(values).to(self._device)

    @staticmethod
    def _index(ascending: np.ndarray) -> slice | Tensor:
        """Return an index for ascending rows. It is a slice where possible, which spares a copy."""
        first, last = int(ascending[0]), int(ascending[-1])
        return slice(first, last + 1) if last - first + 1 == len(ascending) else torch.from_numpy(ascending)

    def _units(self, matrix: Any, name: str, rows: np.ndarray) -> Units:
        vectors = exact.quantise(matrix[self._index(rows)].to(self._calibration.vectors.device))
        self._calibration.score.require_directions(vectors, name, rows.item)
        side = None if self._calibration.is_reference is None else np.full(len(rows), name == "references")
        return self._calibration.score.units(vectors, side).to_float()


def rejection_reasons(probes: Tensor, references: Tensor, doubts: Sequence[Sequence[Sequence[str]]]) -> list[str]:
    """For each pair of embeddings, why its score says nothing of its inputs. It is empty if no row is in doubt.

    Args:
        doubts: Those of each probe, and those of each reference. Either list may be empty.
    """
    if not any(map(any, doubts)):
        return []
    require_pairs(probes, references)
    found = []
    for row in range(len(probes)):
        own = [each[row] if each else () for each in doubts]
        empty = [
            f"the {side} {doubt.in_pair}"
            for side, flags in zip((PROBE, REFERENCE), own, strict=True)
            for doubt in Doubt
            if doubt in flags and doubt.severity is Severity.EMPTY
        ]
        is_alike = any(own) and _are_alike(probes[row], references[row])
        found.append(empty[0] if empty else DOUBTED_ALIKE * is_alike)
    return found


def _are_alike(probe: Tensor, reference: Tensor) -> bool:
    cosine = torch.cosine_similarity(probe.cpu().double(), reference.cpu().double(), dim=0)
    return bool(cosine >= exact.SAME_SAMPLE_COSINE)


def require_pairs(probes: Sized, references: Sized) -> None:
    """Refuse probes and references that do not pair row by row."""
    if len(probes) != len(references):
        raise ValueError(
            f"Probes and references pair row by row, but there are {len(probes):,} and {len(references):,}."
        )


@dataclass(frozen=True)
class Evidence:
    """What `Verifier.explain` returns. Each field has one entry for each pair.

    Attributes:
        score: The pair's score, by default its cosine.
        rank: Its rank among all pairs of the calibration samples and its own two. Ties count against it.
        p_value: The lowest FAR, kept on average, at which it is accepted.
        hub_load: How often the probe or the reference scores at least as high against a calibration sample.
        identical: Whether the probe or the reference is a calibration sample, which the guarantee does not cover.
        accepted: The decision, or None unless a FAR was given or remembered.
        over_cap: Whether `cove_capped` rejects the pair although its rank is good enough, because its samples resemble
            too many calibration samples. It is None if `accepted` is.
        reasons: Why the pair is rejected whatever its p-value, such as a blank input. It is the empty string if the
            p-value decides.
    """

    score: Tensor
    rank: Tensor
    p_value: Tensor
    hub_load: Tensor
    identical: Tensor
    accepted: Tensor | None = None
    over_cap: Tensor | None = None
    reasons: list[str] = field(default_factory=list)


def gather_evidence(cells: Cells, trials: Trials, rule: Cove | None) -> Evidence:
    """Return the evidence on the trials, with the rule's decisions if there is a rule."""
    scores, p_values = np.empty((2, len(trials)))
    ranks, loads = np.empty((2, len(trials)), dtype=np.int64)
    identical, accepted, over_cap = np.zeros((3, len(trials)), dtype=bool)
    units = cells.whole.units.vectors
    for pair, in_cell in trials.by_cell:
        calibration = cells.set_of(pair)
        for rows, left, right in trials.chunks(in_cell):
            raw = left.score_pairs(right).cpu().numpy()
            scores[rows], loads[rows] = left.to_user_scale(raw), calibration.hub_load(left, right, raw)
            ranks[rows] = 1 + calibration.count_pairs_at_least(raw) + loads[rows]
            p_values[rows] = ranks[rows] / calibration.shape.pairs(1)
            identical[rows] = is_among(left.vectors, units) | is_among(right.vectors, units)
            if rule is not None:
                accepted[rows] = calibration.accepts(left, right, rule)
                over_cap[rows] = (ranks[rows] <= rule.budget(calibration.shape)) & ~accepted[rows]
    objections = trials.objections or [""] * len(trials)
    reasons = [objection or OVER_CAP * over for objection, over in zip(objections, over_cap.tolist(), strict=True)]
    figures = {"score": scores, "rank": ranks, "p_value": p_values, "hub_load": loads, "identical": identical}
    if rule is not None:
        figures |= {"accepted": trials.without_rejected(accepted), "over_cap": over_cap}
    return Evidence(**{name: trials.answer(each) for name, each in figures.items()}, reasons=reasons)

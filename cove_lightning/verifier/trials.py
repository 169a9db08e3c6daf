"""The pairs that a verifier is asked about, turned into units a bounded number at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cove_lightning.core import exact
from cove_lightning.core.calibration import CalibrationSet
from cove_lightning.core.rules import Cove
from cove_lightning.core.scores import Units, needs_cohort
from cove_lightning.verifier.cells import Cells
from cove_lightning.verifier.encoder_record import EncoderRecord

CHUNK_VALUES = 1 << 21


class AskedTrials:
    """Probes and references that pair row by row, and the rows of each cell among them."""

    def __init__(self, probes: Any, references: Any, groups: Any, cells: Cells, encoder: EncoderRecord) -> None:
        self._probes, self._references = encoder.matrix(probes, "probes"), encoder.matrix(references, "references")
        if len(self._probes) != len(self._references):
            raise ValueError(
                f"Probes and references pair row by row, but there are {len(self._probes):,} and "
                f"{len(self._references):,}."
            )
        self._calibration, self._width = cells.whole.units, encoder.width
        self.by_cell = list(cells.split(groups, len(self)))
        self._device = probes.device if isinstance(probes, Tensor) and not probes.is_mps else "cpu"

    def __len__(self) -> int:
        return len(self._probes)

    def accepted(self, calibration: CalibrationSet, rule: Cove, rows: np.ndarray) -> np.ndarray:
        """A rule's decisions on some rows, all of one cell."""
        accepted = np.zeros(len(rows), dtype=bool)
        for some, left, right in self.chunks(self._hopeful(rows, rule.threshold(calibration))):
            accepted[np.searchsorted(rows, some)] = calibration.accepts(left, right, rule)
        return accepted

    def chunks(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Units, Units]]:
        """Some rows in parts, each with its probes and references."""
        step = max(1, CHUNK_VALUES // max(self._width, len(self._calibration)))
        for start in range(0, len(rows), step):
            some = rows[start : start + step]
            yield some, self._units(self._probes, "probes", some), self._units(self._references, "references", some)

    def _hopeful(self, rows: np.ndarray, bar: float) -> np.ndarray:
        """Those rows that a plain float32 cosine cannot put under a raw score, and those of extreme or no length."""
        if needs_cohort(self._calibration.score.name) or not len(rows):
            return rows
        least = bar / exact.scale(self._width) ** 2 - exact.rounding_margin(self._width)
        step, found = max(1, CHUNK_VALUES // self._width), []
        for start in range(0, len(rows), step):
            some = rows[start : start + step]
            taken = slice(start, start + step) if len(rows) == len(self) else torch.as_tensor(some)
            left = self._probes[taken].float()
            right = self._references[taken].to(left.device).float()
            lengths = torch.stack([torch.linalg.vector_norm(side, dim=1) for side in (left, right)])
            hopeless = (left * right).sum(dim=1) / lengths.prod(dim=0) < least
            hopeless &= ((lengths > 1e-12) & (lengths < 1e12)).all(dim=0)
            found.append(some[~hopeless.cpu().numpy()])
        return np.concatenate(found)

    def answer(self, values: np.ndarray) -> Tensor:
        """A value for each row, on the probes' device."""
        return torch.from_numpy(values).to(self._device)

    def _units(self, matrix: Tensor, name: str, rows: np.ndarray) -> Units:
        vectors = exact.quantise(matrix[torch.as_tensor(rows)].to(self._calibration.vectors.device))
        exact.require_directions(vectors, name, rows.item)
        side = None if self._calibration.is_reference is None else np.full(len(rows), name == "references")
        return self._calibration.score.units(vectors, side).widened()

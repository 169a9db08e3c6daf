"""COVE's figures for each group of identities, when all groups share one calibration set."""

import numpy as np

from cove_lightning.core.labels import factorise
from cove_lightning.evaluation.cells import Cell
from cove_lightning.evaluation.engine.impostors import ImpostorTrials
from cove_lightning.evaluation.engine.series import Series
from cove_lightning.evaluation.engine.trials import Accepted
from cove_lightning.report.records import GroupResult


class GroupTally:
    """Accepted and tried identity pairs at one FAR, by the probe's group: against anyone, and within the group."""

    def __init__(self, cell: Cell) -> None:
        groups = cell.population.groups or []
        self._names, codes = factorise(str(groups[identity]) for identity in cell.tried)
        self._group = np.zeros(len(groups), dtype=np.intp)
        self._group[cell.tried] = codes
        self._sizes = np.bincount(codes)
        self._two_sided = cell.population.two_sided
        self._accepted, self._tried, self._accepted_within, self._tried_within = np.zeros((4, len(self._names)))

    def add(self, impostors: ImpostorTrials, accepted: Accepted, tried: np.ndarray) -> None:
        """Count one draw."""
        taken = np.flatnonzero(accepted.mask() & impostors.open_between(0, accepted.end, tried))
        weights, groups = impostors.weights[taken], len(self._names)
        first, second = self._group[impostors.probe_identity[taken]], self._group[impostors.reference_identity[taken]]
        # With one side, either end of a pair may be its probe.
        ends = (first,) if self._two_sided else (first, second)
        self._accepted += sum(np.bincount(end, weights, groups) for end in ends)
        self._accepted_within += len(ends) * np.bincount(first, weights * (first == second), groups)
        present = (impostors.kept_by_run > 0) & tried[:, None]
        probes, references, both = (
            np.bincount(self._group, each, groups) for each in (present[:, 0], present[:, -1], present.all(axis=1))
        )
        self._tried += probes * references.sum() - both
        self._tried_within += probes * references - both

    def results(self, far: float, series: Series) -> list[GroupResult]:
        """One row for each group, by name."""
        group, count = self._group[series.genuine.members], len(self._names)
        tar_sums, tar_counts = (
            np.bincount(group, each, count) for each in (series.member_tar_sums, series.member_draws)
        )
        rows = [
            GroupResult(
                group=name,
                far=far,
                identities=int(self._sizes[index]),
                tar=_ratio(tar_sums[index], tar_counts[index]),
                measured_far=_ratio(self._accepted[index], self._tried[index]),
                within_far=_ratio(self._accepted_within[index], self._tried_within[index]),
            )
            for index, name in enumerate(self._names)
        ]
        return sorted(rows, key=lambda row: row.group)


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole > 0 else None

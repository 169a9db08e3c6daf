"""One run: its data by role, and its reports with where they came from."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from cove_lightning.core import roles
from cove_lightning.core.rows import Rows
from cove_lightning.data.catalogue import BENCHMARKS
from cove_lightning.evaluation import api
from cove_lightning.evaluation.protocol import RowsByRole
from cove_lightning.report.report import Report
from cove_lightning.workflows import inputs
from cove_lightning.workflows.feedback import SILENT, Feedback
from cove_lightning.workflows.requests import DEFAULT_DATA, Run


def folder_name(name: str) -> str:
    """A name that is safe as one folder."""
    return re.sub(r"[^\w.-]+", "-", name).strip(".-") or "run"


def check(run: Run) -> None:
    """Refuse, before anything is embedded, a run whose options do not go together."""
    own_pools = run.settings.split == "fixed" and run.data in BENCHMARKS and run.embedding.reading.pool is None
    run.sweep[0].check_calibration_pool(run.calibration is not None or own_pools)


@dataclass(frozen=True)
class PreparedRun:
    """A run whose data is embedded, by role: `embeddings`, and perhaps `calibration` and `cohort`."""

    run: Run
    sources: dict[str, inputs.Prepared]
    feedback: Feedback

    @classmethod
    def of(cls, run: Run, feedback: Feedback = SILENT) -> "PreparedRun":
        """Embed all that the run needs. Every rank calls this, and only the first goes on."""
        named = {"embeddings": run.data or DEFAULT_DATA, "calibration": run.calibration, "cohort": run.cohort}
        sources = {role: source for role, source in named.items() if isinstance(source, str)}
        return cls(
            run, {role: inputs.prepare(each, run.embedding, feedback) for role, each in sources.items()}, feedback
        )

    def reports(self) -> Iterator[Report]:
        """The report at each calibration size."""
        data, provenance = self.load()
        for settings in self.run.sweep:
            yield self.finish(api.run(data, settings, self.feedback.progress), provenance)

    def load(self) -> tuple[RowsByRole, dict[str, Any]]:
        """The rows, and the `encoder` and `data` fields of their reports."""
        loaded = {role: each.load() for role, each in self.sources.items()}
        main, parts = loaded["embeddings"], {role: each.rows for role, each in loaded.items()}
        data = main.data | {role: each.data for role, each in loaded.items() if each is not main}
        if main.pools and len(set(main.pools)) > 1:
            parts |= self._by_pool(main.rows, main.pools)
            data["cohort_pool"] = "calibration" if "cohort" in parts and "cohort" not in loaded else None
        device = "cuda" if self.run.embedding.machine.uses_cuda else "cpu"
        by_role = RowsByRole(**{role: rows.to(device) for role, rows in parts.items()})
        return by_role, {"encoder": main.encoder, "data": data}

    def _by_pool(self, rows: Rows, pools: list[str]) -> dict[str, Rows]:
        """A benchmark's calibration pool supplies a cohort share, as in the paper, and the fixed split's units."""
        first, second = ([row for row, pool in enumerate(pools) if pool == name] for name in ("calibration", "test"))
        parts, share = {}, self.run.sweep[0].cohort
        if share is not None:
            identities = [rows.identities[row] for row in first]
            cut = roles.rows_by_role(identities, {"cohort": share, "rest": 1 - share}, self.run.settings.seed)
            parts["cohort"], first = rows[[first[row] for row in cut["cohort"]]], [first[row] for row in cut["rest"]]
        if self.run.settings.split == "fixed" and self.run.calibration is None:
            return parts | {"embeddings": rows[second], "calibration": rows[first]}
        return parts | {"embeddings": rows[first + second]}

    def finish(self, report: Report, provenance: dict[str, Any]) -> Report:
        """The report with where it came from, its previews, and its remarks in the caller's terms."""
        spelled, dataset = self.feedback.in_callers_terms, self.sources["embeddings"].dataset
        report = replace(
            report, **provenance, notes=list(map(spelled, report.notes)), warnings=list(map(spelled, report.warnings))
        )
        if dataset is None or report.diagnostics is None:
            return report
        from cove_lightning.workflows.previews import previews

        return replace(report, previews=previews(dataset, report.diagnostics))

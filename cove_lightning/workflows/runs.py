"""One run: its data by role, and its reports with where they came from."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from cove_lightning.core import roles
from cove_lightning.core.scores import needs_cohort
from cove_lightning.data.catalogue import BENCHMARKS
from cove_lightning.data.embeddings import Embedded
from cove_lightning.evaluation import api
from cove_lightning.evaluation.protocol import Protocol, RowsByRole
from cove_lightning.evaluation.settings import DEFAULT_COHORT_SHARE
from cove_lightning.evaluation.standard.trial_list import TrialList
from cove_lightning.report.report import Report
from cove_lightning.workflows.feedback import SILENT, Feedback
from cove_lightning.workflows.inputs import Source, open_source, require_same_encoder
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
    sources: dict[str, Source]
    feedback: Feedback

    @classmethod
    def of(cls, run: Run, feedback: Feedback = SILENT) -> "PreparedRun":
        """Embed all that the run needs. Every rank calls this, and only the first goes on."""
        named = {"embeddings": run.data or DEFAULT_DATA, "calibration": run.calibration, "cohort": run.cohort}
        sources = {role: _open(run, role, each) for role, each in named.items() if isinstance(each, str)}
        prepared = cls(run, sources, feedback)
        labels = {role: found for role, source in sources.items() if (found := source.labels_only())}
        for settings in run.sweep if len(labels) == len(sources) else ():
            Protocol(prepared._by_role(labels), settings)
        for source in sources.values():
            source.embed(feedback)
        return prepared

    def reports(self) -> Iterator[Report]:
        """The report at each calibration size."""
        data, loaded = self.load()
        trials = self.trials(loaded)
        for settings in self.run.sweep:
            report = api.run(data if self.has_identities else None, settings, trials=trials)
            yield self.finish(report, loaded)

    @property
    def has_identities(self) -> bool:
        """Only a trial list can do without."""
        return getattr(self.sources["embeddings"], "has_identities", True)

    def trials(self, loaded: Mapping[str, Embedded]) -> TrialList | None:
        """The run's trial list, if it has one."""
        if self.run.trials is None:
            return None
        source: Any = self.sources["embeddings"]
        listed: TrialList = source.trials(
            loaded["embeddings"].rows, loaded["cohort"].rows if "cohort" in loaded else None
        )
        return replace(listed, vectors=listed.vectors.to(self._device))

    def load(self) -> tuple[RowsByRole, dict[str, Embedded]]:
        """The rows to evaluate, and the sources that they come from."""
        loaded = {role: source.load() for role, source in self.sources.items()}
        for each in loaded.values():
            require_same_encoder(loaded["embeddings"].encoder, each.encoder, each.data.get("name"))
        return RowsByRole(
            **{role: rows.to(self._device) for role, rows in self._by_role(loaded).present().items()}
        ), loaded

    def finish(self, report: Report, loaded: Mapping[str, Embedded]) -> Report:
        """The report with where it came from, its previews, and its remarks in the caller's terms."""
        main, spelled = loaded["embeddings"], self.feedback.in_callers_terms
        data = main.data | {role: each.data for role, each in loaded.items() if each is not main}
        if _has_pools(main):
            data["cohort_pool"] = "calibration" if self._pool_share else None
            report = replace(report, settings=replace(report.settings, cohort=self._pool_share))
        doubts = [*report.data_warnings, *(warning for each in loaded.values() for warning in each.warnings)]
        named = {sample for part in (report.mistakes, report.diagnostics) if part for sample in part.samples()}
        return replace(
            report,
            encoder=main.encoder,
            data=data,
            notes=list(map(spelled, report.notes)),
            warnings=list(map(spelled, report.warnings)),
            data_warnings=list(map(spelled, doubts)),
            previews=self.sources["embeddings"].previews(named) if named else {},
        )

    @property
    def _device(self) -> str:
        return "cuda" if self.run.embedding.machine.uses_cuda else "cpu"

    @property
    def _pool_share(self) -> float | None:
        """The share of a benchmark's calibration pool that is the cohort, as in the paper."""
        if isinstance(self.run.cohort, str):
            return None
        return self.run.cohort or (DEFAULT_COHORT_SHARE if needs_cohort(self.run.settings.score) else None)

    def _by_role(self, loaded: Mapping[str, Embedded]) -> RowsByRole:
        main, parts = loaded["embeddings"], {role: each.rows for role, each in loaded.items()}
        if not _has_pools(main):
            return RowsByRole(**parts)
        first, second = (
            [row for row, pool in enumerate(main.pools or ()) if pool == name] for name in ("calibration", "test")
        )
        if share := self._pool_share:
            identities = [main.rows.identities[row] for row in first]
            cut = roles.rows_by_role(identities, {"cohort": share, "rest": 1 - share}, self.run.settings.seed)
            parts["cohort"], first = (
                main.rows[[first[row] for row in cut["cohort"]]],
                [first[row] for row in cut["rest"]],
            )
        if self.run.settings.split == "fixed" and self.run.calibration is None:
            return RowsByRole(**parts | {"embeddings": main.rows[second], "calibration": main.rows[first]})
        return RowsByRole(**parts | {"embeddings": main.rows[first + second]})


def _open(run: Run, role: str, name: str) -> Source:
    if role != "embeddings":
        return open_source(name, run.embedding.for_other_sources)
    if run.trials is None:
        return open_source(name, run.embedding)
    from cove_lightning.workflows.listed import Listed

    source = Listed(name, run.trials, run.embedding)
    if not source.has_identities and run.calibration is not None:
        raise ValueError(f"`calibration` has no effect, since {name} has no identities. Give those, or leave it out.")
    if not source.has_identities and needs_cohort(run.settings.score) and not isinstance(run.cohort, str):
        raise ValueError(f"No cohort can be held out of {name}, which has no identities. Give other data as `cohort`.")
    return source


def _has_pools(found: Embedded) -> bool:
    return len(set(found.pools or ())) > 1

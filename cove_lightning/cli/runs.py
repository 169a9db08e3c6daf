"""One run of `cove evaluate` or `cove compare`: its data by role, and its reports with where they came from."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from hashlib import file_digest
from pathlib import Path

import numpy as np

from cove_lightning.cli import preparing
from cove_lightning.cli.console import as_flags
from cove_lightning.cli.requests import DEFAULT_DATA, Run
from cove_lightning.core import doubts, encoder_match, options, roles
from cove_lightning.core.rows import Rows
from cove_lightning.core.scoring import exact
from cove_lightning.core.scoring.scores import needs_cohort
from cove_lightning.data import reading
from cove_lightning.data.benchmarks.catalogue import BENCHMARKS
from cove_lightning.data.schema import modality_of
from cove_lightning.data.source import Source
from cove_lightning.evaluation import api
from cove_lightning.evaluation.protocol import Protocol, RowsByRole
from cove_lightning.evaluation.standard.trial_list import TrialList
from cove_lightning.report.overlap import with_encoder
from cove_lightning.report.report import Report


def folder_name(name: str) -> str:
    """A name that is safe as one folder."""
    return re.sub(r"[^\w.-]+", "-", name).strip(".-") or "run"


def check(run: Run) -> None:
    """Refuse, before anything is embedded, a run whose options do not go together."""
    own_pools = run.settings.split == "fixed" and run.data in BENCHMARKS and run.preparation.reading.pool is None
    run.sweep[0].check_calibration_pool(run.calibration is not None or own_pools)


class PreparedRun:
    """A run whose data is in the cache. Every rank makes one, and only the first goes on to `load` it."""

    def __init__(self, run: Run) -> None:
        sources = _read(run)
        if "identities" in sources["embeddings"].labels and not any(each.is_embedded for each in sources.values()):
            stand_ins = _by_role(run, {role: source.with_stand_ins() for role, source in sources.items()})
            for settings in run.sweep:
                try:
                    Protocol(stand_ins, settings)
                except ValueError as error:  # no report will tell of doubts that may be the cause
                    raise ValueError(" ".join([str(error), *sources["embeddings"].cautions])) from error
        self._run, self._loaders = run, preparing.fill_caches(sources, run.preparation)

    def load(self) -> "LoadedRun":
        """Its rows. This can be done once, since the unrounded embeddings are then let go."""
        run, sources = self._run, {role: self._loaders.pop(role)() for role in list(self._loaders)}
        main = sources["embeddings"]
        for each in sources.values():
            encoder_match.require_same(main.encoder, each.encoder, each.name)
        device = run.preparation.machine.scoring_device
        data = RowsByRole(**{role: rows.to(device) for role, rows in _by_role(run, sources).present().items()})
        is_labelled, trials = "identities" in main.labels, None
        if main.trials:
            rows = _rows_of(main).to(device) if _pools_of(main) else data.embeddings
            cohort = None if is_labelled else data.cohort
            trials = TrialList.from_arguments(main.trials.among(main), rows.vectors, rows.sides, cohort)
        sources = {role: replace(source, embeddings=None) for role, source in sources.items()}
        return LoadedRun(run, sources, data, is_labelled, trials)


@dataclass(frozen=True)
class LoadedRun:
    """The rows of a run, and the sources that they come from. Only a trial list can do without being labelled."""

    run: Run
    sources: dict[str, Source]
    data: RowsByRole
    is_labelled: bool
    trials: TrialList | None

    def reports(self) -> Iterator[Report]:
        """The report at each calibration size."""
        for settings in self.run.sweep:
            report = api.run(self.data if self.is_labelled else None, settings, trials=self.trials)
            yield self.finish(report, is_shown=True)

    def finish(self, report: Report, *, is_shown: bool = False) -> Report:
        """The report with where it came from, its previews, and its remarks with options spelled as flags.

        A report that `is_shown` tells the doubts about identities itself. A comparison tells only `data_warnings`.
        """
        main = self.sources["embeddings"]
        data = main.description | {role: each.description for role, each in self.sources.items() if each is not main}
        if _pools_of(main):
            data["cohort_pool"] = "calibration" if _pool_share(self.run) else None
            report = replace(report, settings=replace(report.settings, cohort=_pool_share(self.run)))
        of_inputs = [
            message
            for each in self.sources.values()
            if each.doubts
            for message in doubts.warning_messages(each.names, each.doubts)
        ]
        of_trials = main.trials.contradictions(main) if main.trials else []
        named = {sample for part in (report.mistakes, report.diagnostics) if part for sample in part.samples()}
        shown = {}
        if named and main.dataset is not None:
            from cove_lightning.data.previews import previews

            shown = previews(main, named)
        if main.dataset is not None:
            data["modality"] = modality_of(main.dataset)
        is_checked = self.run.check_overlap and self.is_labelled
        report = with_encoder(report, main.encoder, self.data.identities() if is_checked else ())
        cautions = () if is_shown else main.cautions
        return replace(
            report,
            data=data,
            notes=list(map(as_flags, report.notes)),
            warnings=list(map(as_flags, report.warnings)),
            data_warnings=list(map(as_flags, [*cautions, *report.data_warnings, *of_inputs, *of_trials])),
            previews=shown,
        )


def _read(run: Run) -> dict[str, Source]:
    name, choices = run.data or DEFAULT_DATA, run.preparation.reading
    if run.trials is None:
        sources = {"embeddings": reading.selected(reading.open_source(name, choices, warns=False), choices)}
    else:
        from cove_lightning.data.trial_lists import read_with_trials

        sources = {"embeddings": read_with_trials(name, run.trials, choices, warns=False)}
    if "identities" not in sources["embeddings"].labels:
        if run.calibration is not None:
            raise ValueError(
                f"`calibration` has no effect, since {name} has no identities. Give those, or leave it out."
            )
        if needs_cohort(run.settings.score) and not isinstance(run.cohort, str):
            raise ValueError(
                f"No cohort can be held out of {name}, which has no identities. Give other data as `cohort`."
            )
    if run.calibration is not None:
        sources["calibration"] = reading.read_source(run.calibration, choices.for_other_sources)
    if isinstance(run.cohort, str):
        sources["cohort"] = reading.read_cohort(run.cohort, choices)
    for source in sources.values():
        if source.is_embedded and source.description["local"]:
            with Path(source.name).expanduser().open("rb") as stream:
                source.description["sha256"] = file_digest(stream, "sha256").hexdigest()
    return sources


def _rows_of(source: Source) -> Rows:
    """Without identities, each row has its own name in their place."""
    return Rows.from_embeddings(source.embeddings, **{"identities": source.names} | source.counted_labels)


def _pools_of(source: Source) -> list[str]:
    """Each row's pool, if it is a benchmark with both."""
    pools = source.dataset["pool"][:] if len(source.description.get("pools", ())) > 1 else []
    return pools if len(set(pools)) > 1 else []


def _pool_share(run: Run) -> float | None:
    """The share of a benchmark's calibration pool that is the cohort, as in the paper."""
    if isinstance(run.cohort, str):
        return None
    return run.cohort or (options.DEFAULT_COHORT_SHARE if needs_cohort(run.settings.score) else None)


def _by_role(run: Run, sources: Mapping[str, Source]) -> RowsByRole:
    parts = {role: _rows_of(source) for role, source in sources.items()}
    if not (pools := _pools_of(sources["embeddings"])):
        return RowsByRole(**parts)
    everyone = parts["embeddings"]
    first, second = ([row for row, pool in enumerate(pools) if pool == name] for name in ("calibration", "test"))
    if share := _pool_share(run):
        identities = [everyone.identities[row] for row in first]
        cut = roles.rows_by_role(identities, {"cohort": share, "rest": 1 - share}, run.settings.seed)
        parts["cohort"] = everyone[[first[row] for row in cut["cohort"]]]
        first = [first[row] for row in cut["rest"]]
        # A benchmark may hold one image under two identities, and a cohort must hold no sample that is scored.
        is_scored = exact.are_among(parts["cohort"].vectors, everyone[first + second].vectors)
        parts["cohort"] = parts["cohort"][np.flatnonzero(~is_scored).tolist()]
    if run.settings.split == "fixed" and run.calibration is None:
        return RowsByRole(**parts | {"embeddings": everyone[second], "calibration": everyone[first]})
    return RowsByRole(**parts | {"embeddings": everyone[first + second]})

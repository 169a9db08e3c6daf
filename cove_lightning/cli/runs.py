"""One run of `cove evaluate` or `cove compare`: its data by role, and its reports with where they came from."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from hashlib import file_digest
from pathlib import Path
from typing import Self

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
from cove_lightning.encoders.preprocessor import require_fit
from cove_lightning.evaluation.inputs import Inputs, Origin
from cove_lightning.evaluation.protocol import Protocol, RowsByRole
from cove_lightning.evaluation.reporting import make_report
from cove_lightning.evaluation.standard.trial_list import TrialList
from cove_lightning.report.report import Report


def folder_name(name: str) -> str:
    """Return a name with only the characters that are safe in a folder's name."""
    return re.sub(r"[^\w.-]+", "-", name).strip(".-") or "run"


def check(run: Run) -> None:
    """Refuse, before anything is embedded, a run whose options do not go together."""
    choices = run.preparation.reading
    has_both_pools = run.data in BENCHMARKS and choices.pool is None and choices.protocol != "official"
    own_pools = run.settings.split == "fixed" and has_both_pools
    run.sweep[0].check_calibration_pool(run.calibration is not None or own_pools)


class PreparedRun:
    """A run whose data is read and checked. Every rank makes one and calls `embed`, and only the first `load`."""

    def __init__(self, run: Run) -> None:
        sources = _read(run)
        if "identities" in sources["embeddings"].labels and not any(each.is_embedded for each in sources.values()):
            stand_ins = _by_role(run, {role: source.with_stand_ins() for role, source in sources.items()})
            for settings in run.sweep:
                try:
                    Protocol(stand_ins, settings)
                except ValueError as error:  # no report will tell of doubts that may be the cause
                    raise ValueError(" ".join([str(error), *sources["embeddings"].cautions])) from error
        self._run = run
        self._sources = sources
        self._loaders: dict[str, Callable[[], Source]] = {}

    def check_encoder(self) -> None:
        """Refuse an encoder that cannot be loaded with its options, or does not suit the data. It is not kept."""
        with preparing.silently():
            encoder = preparing.encoder_for(self._sources, self._run.preparation)
        for source in self._sources.values():
            if not source.is_embedded:
                require_fit(encoder, modality_of(source.dataset), "sides" in source.labels)

    def embed(self) -> Self:
        """Put what the cache lacks of the data into it."""
        self._loaders = preparing.fill_caches(self._sources, self._run.preparation)
        self._sources = {}
        return self

    def load(self, *, for_comparison: bool = False) -> "LoadedRun":
        """Read the embeddings and quantise them. This works only once, since the float embeddings are then freed."""
        run, sources = self._run, {role: self._loaders.pop(role)() for role in list(self._loaders)}
        main = sources["embeddings"]
        for each in sources.values():
            encoder_match.require_same(main.encoder, each.encoder, each.name)
        device = run.preparation.machine.scoring_device
        data = RowsByRole(**{role: rows.to(device) for role, rows in _by_role(run, sources).present().items()})
        is_labelled = "identities" in main.labels
        trials = None
        if main.trials:
            rows = _rows_of(main).to(device) if _pools_of(main) else data.embeddings
            cohort = None if is_labelled else data.cohort
            trials = TrialList.from_arguments(main.trials.among(main), rows.vectors, rows.sides, cohort)
        looked_up = data.scored_identities(run.settings.ignore_identities) if run.check_overlap and is_labelled else ()
        origin = _origin(run, sources, for_comparison).with_encoder(main.encoder, looked_up)
        return LoadedRun(run, replace(main, embeddings=None), Inputs(data if is_labelled else None, origin, trials))


@dataclass(frozen=True)
class LoadedRun:
    """A run with its inputs, and with the source of its main data, whose samples a report shows."""

    run: Run
    source: Source
    inputs: Inputs

    def reports(self) -> Iterator[Report]:
        """Yield the report at each calibration size."""
        for settings in self.run.sweep:
            yield self.for_display(make_report(self.inputs, settings).report)

    def for_display(self, report: Report) -> Report:
        """Return the report with previews of the samples that it names, and with options written as flags."""
        named = {sample for part in (report.mistakes, report.diagnostics) if part for sample in part.samples()}
        shown = {}
        if named and self.source.dataset is not None:
            from cove_lightning.data.previews import previews

            shown = previews(self.source, named)
        # A benchmark's cohort reaches the evaluation as rows, but the user asked for it as a share.
        cohort = _pool_share(self.run) if _pools_of(self.source) else report.settings.cohort
        return replace(
            report,
            settings=replace(report.settings, cohort=cohort),
            notes=list(map(as_flags, report.notes)),
            warnings=list(map(as_flags, report.warnings)),
            data_warnings=list(map(as_flags, report.data_warnings)),
            previews=shown,
        )


def _origin(run: Run, sources: Mapping[str, Source], for_comparison: bool) -> Origin:
    """Describe a run's data, with the doubts about it."""
    main = sources["embeddings"]
    data = main.description | {role: each.description for role, each in sources.items() if each is not main}
    if _pools_of(main):
        data["cohort_pool"] = "calibration" if _pool_share(run) else None
    if main.dataset is not None:
        data["modality"] = modality_of(main.dataset)
    # A report's own page tells the cautions from `data`. A comparison shows only each report's `data_warnings`.
    found = list(main.cautions) if for_comparison else []
    for each in sources.values():
        found += doubts.warning_messages(each.names, each.doubts) if each.doubts else []
    found += main.trials.contradictions(main) if main.trials else []
    return Origin(data=data, doubts=found)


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
    """Quantise a source. If it has no identities, each row's name stands in for one."""
    return Rows.from_embeddings(source.embeddings, **{"identities": source.names} | source.counted_labels)


def _pools_of(source: Source) -> list[str]:
    """Return each row's pool if the source is a benchmark with both pools, and otherwise nothing."""
    pools = source.dataset["pool"][:] if len(source.description.get("pools", ())) > 1 else []
    return pools if len(set(pools)) > 1 else []


def _pool_share(run: Run) -> float | None:
    """Return the share of a benchmark's calibration pool that is held out as the cohort, as in the paper."""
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

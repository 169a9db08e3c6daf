"""`COVECallback`: the Lightning hooks that collect an epoch's embeddings, score them and log the figures."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import lightning.pytorch
import pytorch_lightning
import torch

from cove_lightning.callbacks import epochs, loaders, monitors, naming, outputs, recording, schedule, steps
from cove_lightning.core import batches, options, processes
from cove_lightning.core.rows import Rows
from cove_lightning.core.rules import DEFAULT_RULES, RULES
from cove_lightning.core.warning_classes import COVEWarning, warn, warn_all
from cove_lightning.evaluation.inputs import Inputs
from cove_lightning.evaluation.protocol import RowsByRole, cohort_rows
from cove_lightning.evaluation.reporting import Effort
from cove_lightning.evaluation.settings import Settings
from cove_lightning.metrics import scoring
from cove_lightning.overlap import hash_keys, weights
from cove_lightning.overlap.record import VALIDATED, TrainingRecord
from cove_lightning.report import sharing
from cove_lightning.report.figures import far_key
from cove_lightning.report.report import Report, parse_report
from cove_lightning.storage import files


# Lightning ships under two names, and each Trainer wants its own base class.
class COVECallback(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Log the TAR at guaranteed FARs after each validation or test epoch.

    Name the submodule that gives the embeddings, and the labels are read from the batch. Or let the step return
    `(embeddings, labels)`, or a mapping with `embeddings` of shape `(batch, width)` and `identities`. Such a mapping,
    or a batch that is one, may also have `sample_ids`, `groups`, `sides` and `sessions`, each in the singular too. The
    logged keys are `{stage}[_{name}][_{loader}]_tar_far_{far}`, such as `val_tar_far_1e_3`. If an epoch's data allows
    no TAR, the callback warns with the cause and logs 0.

    Checkpoints keep the reports, and keyed hashes of the identities that `fit` trained and validated on.

    Args:
        far: One FAR or several to guarantee.
        embeddings: The name of the submodule whose output in the step is the embeddings, such as `"net.neck"`.
        identities: The key or position of the identities in a batch. By default it is the second item of a tuple, or
            the key `identities`, `labels` or `targets` of a mapping, or one of those in the singular.
        num_calibration: Calibration identities in each draw. By default half of all, and 2,000 at most.
        draws: How many calibration sets to average over.
        score: `cosine`, `whitened`, `csls` or `snorm`. All but the first take a cohort.
        rules: The rules to put in the report beside `cove`, or `"all"`.
        confidence: Keep the FAR of a single calibration set with this probability, and not only on average.
        probe_in_calibration: Use the stricter rule that still holds when the probe's identity is in calibration.
        split: `random` or `group`. With `calibration_loader` it is `fixed`.
        cohort: The share of identities to hold out as a cohort, or a pool `(embeddings, identities)` of others.
        cohort_top_k: For `snorm`, use only each sample's k highest cohort scores.
        diagnostics: Also report look-alikes, the worst impostor pairs and likely label errors.
        template_size: Make each identity's reference the mean of this many of its samples.
        per_group: Calibrate each group by itself, so that the FAR holds within each.
        fpir: Also evaluate a search at these FPIRs, and log keys such as `val_dir_fpir_1e_2`.
        gallery_size: The identities that such a search enrols. By default half of all.
        metrics: Standard metrics to log too, under keys such as `val_eer` and `val_plain_tar_far_1e_3`: `"all"`, or
            any of `tar`, `eer`, `min_dcf`, `map`, `map_at_r` and `rank<k>`.
        target_prior: For `min_dcf`, the share of trials that are true matches.
        miss_cost: For `min_dcf`, the cost of a missed match.
        false_accept_cost: For `min_dcf`, the cost of a false accept.
        ignore_identities: Labels that name nobody, such as -1. Their rows are left out.
        rule: Whose TAR to log. With `confidence`, `cove_capped` keeps the same promise, most often with more matches.
        seed: Picks the draws. The global random state is neither read nor changed.
        name: Goes into the keys, to tell several callbacks apart. Callbacks that share a FAR need one each.
        key_separator: What stands between the parts of a key: `_`, or `/` for keys such as `val/tar_far_1e_3`.
        extract: A function from `(module, outputs, batch)` to the mapping, or its dotted name, for a step that
            returns something else.
        calibration_loader: The index or key of a loader to calibrate on. The other loaders are tried against it.
        probe_loader: The index or key of a loader of probes, which is scored together with `reference_loader`.
        reference_loader: The index or key of the loader of their references.
        prog_bar: Show the figures in the progress bar.
        plots: Send each report's plots to the loggers that take images.
        every_n_epochs: In `fit`, score only every so many epochs, and the last. Monitors wait for those epochs.
        save_embeddings: Save the latest embeddings beside the reports, as `val.npz` or the like.
        save_report: Save each report under `cove/`, where each logger keeps the run's files.
        push_to_hub: A repository to push the reports to after `validate` or `test`, and never during `fit`.
        hub_private: Whether a repository that the push creates is private.
        hub_create_pr: Push as a pull request.
        check_overlap: Warn, and promise no FAR in the report, if identities that are scored also trained the module.

    Raises:
        ValueError: If an option is unusable. In a run, also if a step gives no embeddings or labels, if it calls the
            named submodule twice or never, or if a monitor could not pick a best epoch because its mode is wrong or
            its FAR is out of reach.

    Attributes:
        reports: The latest report of each stage and loader, by a name such as `val` or `val_birds`.
    """

    def __init__(
        self,
        *,
        far: float | Sequence[float] = (1e-2, 1e-3),
        embeddings: str | None = None,
        identities: str | int | None = None,
        num_calibration: int | None = None,
        draws: int = 100,
        score: str = "cosine",
        rules: str | Sequence[str] = DEFAULT_RULES,
        confidence: float | None = None,
        probe_in_calibration: bool = False,
        split: str | None = None,
        cohort: float | Sequence[Any] | Mapping[str, Any] | None = None,
        cohort_top_k: int | None = None,
        diagnostics: bool = False,
        template_size: int | None = None,
        per_group: bool = False,
        fpir: float | Sequence[float] | None = None,
        gallery_size: int | None = None,
        metrics: str | Sequence[str] = (),
        target_prior: float = 0.01,
        miss_cost: float = 1.0,
        false_accept_cost: float = 1.0,
        # LightningCLI tries the types in order, and would turn "007" into 7 if `int` came first.
        ignore_identities: Sequence[str | int] | None = None,
        rule: str = "cove",
        seed: int = 0,
        name: str | None = None,
        key_separator: str = "_",
        extract: Callable[[Any, Any, Any], Mapping[str, Any] | None] | str | None = None,
        calibration_loader: str | int | None = None,
        probe_loader: str | int | None = None,
        reference_loader: str | int | None = None,
        prog_bar: bool = False,
        plots: bool = True,
        every_n_epochs: int = 1,
        save_embeddings: bool = False,
        save_report: bool = False,
        push_to_hub: str | None = None,
        hub_private: bool = True,
        hub_create_pr: bool = False,
        check_overlap: bool = True,
    ) -> None:
        split = split or ("random" if calibration_loader is None else "fixed")
        self._settings = scoring.with_rule(Settings.from_arguments(locals(), far=options.as_list(far)), rule)
        self._rule = rule
        if (self._settings.split == "fixed") != (calibration_loader is not None):
            raise ValueError(
                "The fixed split and `calibration_loader` go together. Name that loader, and leave `split` out."
            )
        self._cohort = cohort_rows(cohort)
        self._name = loaders.key_part(name) if name else None
        self._reader = steps.StepReader(embeddings, identities, extract)
        self._separator = options.check_choice("key_separator", key_separator, ("_", "/"))
        self._roles = loaders.LoaderRoles(calibration_loader, probe_loader, reference_loader)
        self._prog_bar = prog_bar
        self._check_overlap = check_overlap
        self._save_embeddings = save_embeddings
        self._publisher = outputs.Publisher(plots, save_report, push_to_hub, hub_private, hub_create_pr)
        self._received: dict[int, epochs.StepRows] = defaultdict(epochs.StepRows)
        self._namer = naming.Namer(())
        # For each validation step of this run, whether its identities were its batch's own labels.
        self._label_sources: set[bool] = set()
        self._resumed = False
        self._is_due = True
        self._schedule = schedule.Schedule(options.check_integer("every_n_epochs", every_n_epochs, 1))
        self._pause = monitors.Pause()
        self._history = epochs.IdHistory()
        self._recorder: recording.Recorder | None = None
        self._warned: set[str] = set()
        self._has_scored = False
        # Hashes of a few tensors, now and for each report. They show whether a checkpoint holds a report's weights.
        self._weights: dict[str, str] = {}
        self._layers: list[str] = []
        self._weights_of_reports: dict[str, dict[str, str]] = {}
        self.reports: dict[str, Report] = {}

    @property
    def report(self) -> Report | None:
        """The latest report, or None if the data allowed none."""
        return next(reversed(self.reports.values()), None)

    @property
    def state_key(self) -> str:
        # Lightning refuses equal keys before `setup` can advise a name. Options that stored checkpoints leave out of
        # the key must stay out of it.
        settings = self._settings
        rule = not RULES[self._rule].is_default and self._rule
        variant = (rule, settings.template_size, settings.per_group, settings.ignore_identities)
        sides = (self._roles.probe_loader, self._roles.reference_loader)
        unnamed = f"{(*variant, *sides)}" if any(variant) or None not in sides else ""
        return f"COVECallback[{self._name or unnamed}:{','.join(map(far_key, settings.far or ()))}]"

    def state_dict(self) -> dict[str, Any]:
        # Text, because checkpoints are loaded with weights_only. They get shared, so they hold what a push would send.
        reports = {prefix: files.to_json(sharing.public(report)).decode() for prefix, report in self.reports.items()}
        return {"reports": reports, "weights": dict(self._weights_of_reports)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = state_dict["reports"].items()
        self.reports = {prefix: parse_report(text.encode(), "The checkpoint's COVE report") for prefix, text in saved}
        self._weights_of_reports = dict(state_dict.get("weights", {}))

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._recorder:
            self._recorder.gather()
        # The record lies outside this callback's state, so that it outlasts a resume with other options.
        checkpoint.update(weights.record_of(pl_module).entry())

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        record = TrainingRecord.within(checkpoint)
        if trainer.ckpt_path:
            hash_keys.take_from(os.path.dirname(trainer.ckpt_path), record.key_ids)  # noqa: PTH120, it may be a URL
        weights.remember(pl_module, record, trainable_only=True)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._history = epochs.IdHistory()
        self._namer = naming.Namer(self._settings.ignore_identities or ())
        self._label_sources = {True} if self._reader.tap and not self._reader.extract else set()
        self._warned = set()
        self._has_scored = False
        if stage == "fit":  # earlier reports may be of another model, and a resumed run loads its own after this
            self.reports = {}
        if stage != "predict" and trainer.world_size > processes.process_count():
            raise ValueError(
                f"{type(trainer.strategy).__name__} runs {trainer.world_size} processes without torch.distributed, "
                "through which COVECallback gathers their samples. Validate on one device, or use COVEFAR with a "
                "`dist_sync_fn` and a `distributed_available_fn`."
            )
        _require_distinct([key for each in _cove_callbacks(trainer) for key in each._keys(each._key_start("val"))])

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._pause.end()
        self._namer = naming.Namer(())
        if self._reader.tap:
            self._reader.tap.detach()
        if self._recorder:
            self._recorder.end(pl_module)
            self._recorder = None

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._schedule.start(trainer)
        if self._reader.tap:  # without a sanity check, a wrong name would otherwise cost an epoch
            self._reader.tap.find_in(pl_module)
        if self is _cove_callbacks(trainer)[0]:
            self._recorder = recording.Recorder(trainer, pl_module, self._reader.identities, self._label_sources)
        # A run that was saved as a validation ended goes on with that epoch's last hooks, but without its keys.
        if trainer.ckpt_path is not None and trainer.val_dataloaders is not None:
            self._pause.begin(trainer, self._logged_keys(trainer, "val"))

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._recorder and not batch_idx:
            self._recorder.start_epoch(pl_module)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._recorder:
            self._recorder.add_step(trainer.train_dataloader, batch, outputs)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._recorder:
            self._recorder.gather()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self.on_train_epoch_end(trainer, pl_module)
        self._warn_once(self._schedule.final_warnings())

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._start_epoch(trainer, pl_module, "val")

    def on_test_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._start_epoch(trainer, pl_module, "test")

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._reader.start_step()

    on_test_batch_start = on_validation_batch_start

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if not self._is_due:
            return
        if not self._received:  # by now, a callback that averages weights has swapped them in
            self._weights = {} if _is_sharded(trainer) else weights.hashes_by_name(pl_module)
            self._layers = [] if _is_sharded(trainer) else weights.layer_hashes(pl_module)
        rows = self._reader.read(trainer, pl_module, outputs, batch)
        key = self._reader.batch_key(rows, batch) if rows else None
        self._received[dataloader_idx].add(rows, key)
        if rows:
            self._label_sources.add(key is not None)

    on_test_batch_end = on_validation_batch_end

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_epoch(trainer, pl_module, "val")

    def on_test_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_epoch(trainer, pl_module, "test")

    def _key_start(self, stage: str, loader: str | None = None) -> str:
        """Return what a data set's keys start with, such as `val_` or `val/birds/`."""
        parts = (stage, self._name, loader and loaders.key_part(loader))
        return "".join(part + self._separator for part in parts if part)

    def _keys(self, start: str) -> list[str]:
        return [start + name for name in scoring.monitor_modes(self._settings)]

    def _scored_sets(self, trainer: Any, stage: str) -> list[tuple[str, loaders.ScoredSet]]:
        """Return each data set that is scored, with the start of its keys."""
        names = [name for name, _ in loaders.named_loaders(trainer)]
        return [(self._key_start(stage, each.name), each) for each in self._roles.scored_sets(names, stage)]

    def _logged_keys(self, trainer: Any, stage: str) -> list[str]:
        return [key for start, _ in self._scored_sets(trainer, stage) for key in self._keys(start)]

    def _check_modes(self, trainer: Any) -> None:
        """Refuse a monitor that would keep the worst epoch."""
        figures = scoring.monitor_modes(self._settings)
        starts = [start for start, _ in self._scored_sets(trainer, "val")]
        modes = {start + name: mode for start in starts for name, mode in figures.items()}
        for fault in monitors.wrong_modes(trainer, modes):
            if not monitors.is_debugging(trainer):
                raise ValueError(fault)
            self._warn_once([COVEWarning(fault)])

    def _warn_once(self, found: Iterable[COVEWarning], prefix: str = "COVECallback: ") -> None:
        """Give the warnings that this run has not given yet. Most faults of the data are there in every epoch."""
        new = [each for each in found if f"{prefix}{each}" not in self._warned]
        self._warned.update(f"{prefix}{each}" for each in new)
        warn_all(new, prefix)

    def _start_epoch(self, trainer: Any, module: Any, stage: str) -> None:
        self._received.clear()
        if self._reader.tap:  # also in an epoch that is not scored, or torch.compile would keep a graph without it
            self._reader.tap.attach(module)
        in_training = trainer.state.fn == "fit" and not trainer.sanity_checking
        self._resumed = in_training and trainer.ckpt_path is not None and loaders.is_resumed(trainer)
        self._is_due = not in_training or self._schedule.start_validation(trainer)
        _require_distinct([key for each in _cove_callbacks(trainer) for key in each._logged_keys(trainer, stage)])
        if trainer.state.fn == "fit":
            self._check_modes(trainer)

    def _idle_loaders(self, trainer: Any, received: Mapping[int, epochs.StepRows]) -> set[int]:
        """Return the loaders of other tasks: those whose steps returned None on every rank."""
        own = [(index, each.skipped, bool(each.batches)) for index, each in received.items()]
        everyone = [each for part in processes.gather(own) for each in part]
        passed = {index for index, skipped, _ in everyone if skipped}
        used = {index for index, _, has_rows in everyone if has_rows}
        if not passed or used:
            return passed - used
        if trainer.testing and not self._reader.tap:
            warn(f"{self._reader.explain_unusable(trainer, None)} Nothing is logged.")
            return passed
        if self._reader.extract is None:
            raise ValueError(self._reader.explain_unusable(trainer, None))
        return set()  # a monitored key must still be logged

    def _end_epoch(self, trainer: Any, module: Any, stage: str) -> None:
        """Gather the epoch's rows from every process, score each data set, and log its figures."""
        received, self._received = self._received, defaultdict(epochs.StepRows)
        if self._reader.tap:
            self._reader.tap.detach()
        step_count = sum(each.steps for each in received.values())
        is_partial = (
            self._is_due and self._resumed and not all(processes.gather(loaders.ran_all_batches(trainer, step_count)))
        )
        if is_partial:
            warn(
                "COVECallback: The run resumed in the middle of validation, so Lightning skipped batches and this "
                "epoch is not scored. Nothing is logged, and callbacks that monitor the TAR wait for the next epoch."
            )
        if is_partial or not self._is_due:
            self._pause.begin(trainer, self._logged_keys(trainer, stage))
            return
        self._pause.end()
        idle = self._idle_loaders(trainer, received)
        if trainer.sanity_checking:
            return
        gathered = [received[index].gather(loader) for index, (_, loader) in enumerate(loaders.named_loaders(trainer))]
        if recorder := _cove_callbacks(trainer)[0]._recorder:
            recorder.gather()
            for index, each in enumerate(gathered):
                recorder.add_labels(VALIDATED, each.identities, _class_names(trainer, index, each))
        new_reports = {}
        for start, scored in self._scored_sets(trainer, stage):
            if idle.issuperset(scored.sides):
                continue
            name = outputs.report_name(start)
            outcome = processes.run_on_first(partial(self._score, trainer, module, name, scored, gathered))
            if trainer.state.fn == "fit" and not self._has_scored and not monitors.is_debugging(trainer):
                monitors.require_in_reach(trainer, start, outcome)
            self._log(module, start, outcome.figures)
            self._warn_once(outcome.warnings, f"COVECallback ({name}): ")
            self.reports.pop(name, None)
            if outcome.report is not None:
                new_reports[start] = self.reports[name] = outcome.report
                self._weights_of_reports[name] = self._weights
        self._has_scored |= bool(new_reports)
        self._publisher.send(trainer, stage, new_reports)

    def _score(
        self, trainer: Any, module: Any, name: str, scored: loaders.ScoredSet, gathered: Sequence[epochs.LoaderRows]
    ) -> scoring.Outcome:
        """Score one data set of the epoch. Only the first process runs this."""
        every_loader = [loader for _, loader in loaders.named_loaders(trainer)]
        try:
            numbered = {index: gathered[index].rows(scored.sides.get(index)) for index in scored.loaders}
            named = self._namer.rename(numbered, gathered, every_loader)
            rows = named or numbered
            main = Rows.concatenate([rows[index] for index in scored.sides])
        except ValueError as error:
            return scoring.failed_epoch(error, self._settings)
        calibration = None if scored.calibration is None else rows[scored.calibration]
        if self._save_embeddings and not trainer.fast_dev_run:
            outputs.save_embeddings({name: main, f"{name}.calibration": calibration}, trainer, module)

        origin = outputs.describe_origin(trainer, module, every_loader[scored.loaders[0]])
        origin = replace(origin, layer_hashes=self._layers)
        if self._check_overlap and (record := weights.record_of(module)):
            # They must be spelled as training recorded its own, even where they are scored by their numbers.
            identities: set[str] = set()
            for index, own in rows.items():
                labels = set(own.identities).difference(self._settings.ignore_identities or ())
                names = None if named else _class_names(trainer, index, gathered[index])
                identities |= batches.to_class_names(labels, names)
            origin = replace(origin, overlap=record.overlap(identities))
        inputs = Inputs(RowsByRole(main, calibration, self._cohort), origin)
        effort = Effort.EPOCH if origin.in_fit else Effort.FULL
        outcome = scoring.score_epoch(inputs, self._settings, self._rule, effort, module.device)

        warnings = [warning for index in rows for warning in gathered[index].warnings]
        for index in rows if origin.in_fit else ():
            warnings += self._history.warnings(index, gathered[index], rows[index])
        return replace(outcome, warnings=[*warnings, *outcome.warnings])

    def _log(self, module: Any, key_start: str, figures: Mapping[str, float]) -> None:
        for name, value in figures.items():
            # The value is the same on every rank. A maximum keeps it to the bit, and a mean would not.
            module.log(
                key_start + name,
                torch.tensor(value, dtype=torch.float32, device=module.device),
                prog_bar=self._prog_bar,
                sync_dist=True,
                reduce_fx="max",
                batch_size=1,
                add_dataloader_idx=False,
            )


def _class_names(trainer: Any, index: int, rows: epochs.LoaderRows) -> dict[str, str] | None:
    """Return the class names that a loader's numbered identities stand for, if its data set has any."""
    return batches.class_names(getattr(loaders.named_loaders(trainer)[index][1], "dataset", None), rows.batch_key)


def _is_sharded(trainer: Any) -> bool:
    """Whether each process holds only a part of the weights that a checkpoint holds whole."""
    kinds = {kind.__name__ for kind in type(trainer.strategy).__mro__}
    return not kinds.isdisjoint(("FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy"))


def _cove_callbacks(trainer: Any) -> list[COVECallback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, COVECallback)]


def _require_distinct(keys: list[str]) -> None:
    for key, count in Counter(keys).items():
        if count > 1:
            raise ValueError(
                f"The key {key} would be logged twice. Give each COVECallback its own `name`, and each loader its own."
            )

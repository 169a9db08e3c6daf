"""`COVECallback`: Lightning hooks around the engine."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import lightning.pytorch
import pytorch_lightning
import torch

from cove_lightning.callbacks import loaders, outputs
from cove_lightning.core import options
from cove_lightning.core.rows import Rows
from cove_lightning.core.rules import DEFAULT_RULES
from cove_lightning.evaluation.protocol import RowsByRole, given_rows
from cove_lightning.evaluation.settings import Settings
from cove_lightning.hub import remote
from cove_lightning.metrics import processes, scoring
from cove_lightning.render.blocks import far_key, far_text
from cove_lightning.report import publishing
from cove_lightning.report.report import Report, parse_report
from cove_lightning.storage import files


# Lightning ships under two names, and each Trainer wants its own base class.
class COVECallback(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Logs the TAR at guaranteed FARs after each validation or test epoch.

    The module's step returns a mapping with `embeddings` and `identities`, and optionally `sample_ids` and `groups`.
    Keys are `{stage}[_{name}][_{loader}]_tar_far_{far}`, such as `val_tar_far_1e_3`. Where the data allows no TAR, the
    callback warns with the cause and logs 0.

    Args:
        name: Tells several callbacks' keys apart.
        extract: From `(module, outputs, batch)` to that mapping, for a step that returns something else.
        calibration_loader: The index or key of a loader to calibrate on. The others are tried against it.
        save_report: Save each report under `cove/` in the run's log folder.
        push_to_hub: A repository to push to after `validate()` or `test()`, never during `fit()`.
        hub_private: Whether a repository that the push creates is private.
        hub_create_pr: Push as a pull request. The other options are those of `evaluate`.

    Attributes:
        reports: The latest report of each stage and loader, by the start of its keys, such as `val`.
    """

    def __init__(
        self,
        *,
        far: float | Sequence[float] = (1e-2, 1e-3),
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
        ignore_identities: Sequence[int | str] | None = None,
        rule: str = "cove",
        seed: int = 0,
        name: str | None = None,
        extract: Callable[[Any, Any, Any], Mapping[str, Any] | None] | None = None,
        calibration_loader: int | str | None = None,
        save_report: bool = False,
        push_to_hub: str | None = None,
        hub_private: bool = True,
        hub_create_pr: bool = False,
    ) -> None:
        split = split or ("random" if calibration_loader is None else "fixed")
        self._settings = scoring.check_rule(rule, Settings.of_call(locals(), far=options.listed(far)))
        self._rule = rule
        self._fars = self._settings.far or ()
        if (self._settings.split == "fixed") != (calibration_loader is not None):
            raise ValueError(
                "The fixed split and `calibration_loader` go together. Name that loader, and leave `split` out."
            )
        _, self._cohort = given_rows(locals())
        self._name = loaders.key_part(name) if name else None
        self._extract = extract
        self._calibration_loader = calibration_loader
        self._save_report = save_report
        self._repository = None if push_to_hub is None else remote.check_repository(push_to_hub)
        self._hub_options = {"private": hub_private, "create_pr": hub_create_pr}
        self._batches: dict[int, list[Rows]] = defaultdict(list)
        self._steps: Counter[int] = Counter()
        self._passed_over: set[int] = set()
        self.reports: dict[str, Report] = {}

    @property
    def report(self) -> Report | None:
        """The latest report, or None if the data allowed none."""
        return next(reversed(self.reports.values()), None)

    @property
    def state_key(self) -> str:
        return f"COVECallback[{self._name or ''}:{','.join(map(far_key, self._fars))}]"

    def state_dict(self) -> dict[str, Any]:
        # Text, because checkpoints are loaded with weights_only.
        return {"reports": {prefix: files.to_json(report).decode() for prefix, report in self.reports.items()}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = state_dict["reports"].items()
        self.reports = {prefix: parse_report(text.encode(), "The checkpoint's COVE report") for prefix, text in saved}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        _require_distinct([key for each in _ours(trainer) for key in each._keys(each._prefix("val", None)).values()])

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._start(trainer, "val")

    def on_test_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._start(trainer, "test")

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        step = outputs if self._extract is None else self._extract(pl_module, outputs, batch)
        self._steps[dataloader_idx] += 1
        if step is None:
            self._passed_over.add(dataloader_idx)
            return
        if not isinstance(step, Mapping) or any(step.get(key) is None for key in ("embeddings", "identities")):
            raise ValueError(self._unusable(trainer, step))
        rows = Rows.among(step)
        if len(rows):
            rows.append_to(self._batches[dataloader_idx])

    on_test_batch_end = on_validation_batch_end

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish(trainer, pl_module, "val")

    def on_test_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish(trainer, pl_module, "test")

    def _prefix(self, stage: str, loader: str | None) -> str:
        return "_".join(part for part in (stage, self._name, loader and loaders.key_part(loader)) if part)

    def _keys(self, prefix: str) -> dict[float, str]:
        return {far: f"{prefix}_{far_key(far)}" for far in self._fars}

    def _layout(self, trainer: Any, stage: str) -> tuple[int | None, dict[int, str]]:
        """The index of the calibration loader, and the key prefix of each loader that is scored."""
        names, wanted = list(_loaders(trainer, stage)), self._calibration_loader
        indices = {str(index): index for index in range(len(names))} | {name: index for index, name in enumerate(names)}
        if wanted is not None and (str(wanted) not in indices or len(names) < 2):
            raise ValueError(
                f"calibration_loader is {wanted!r}, but the {stage} loaders are {names}. It must name one of them, "
                "and leave another to try."
            )
        calibrating = None if wanted is None else indices[str(wanted)]
        scored = {index: name for index, name in enumerate(names) if index != calibrating}
        return calibrating, {
            index: self._prefix(stage, name if len(scored) > 1 else None) for index, name in scored.items()
        }

    def _start(self, trainer: Any, stage: str) -> None:
        self._batches.clear()
        self._passed_over.clear()
        self._steps.clear()
        prefixes = [(each, prefix) for each in _ours(trainer) for prefix in each._layout(trainer, stage)[1].values()]
        _require_distinct([key for each, prefix in prefixes for key in each._keys(prefix).values()])

    def _unusable(self, trainer: Any, step: Any) -> str:
        found = type(step).__name__
        if isinstance(step, Mapping):
            found = f"the keys {[key for key, value in step.items() if value is not None]}"
        wanted = 'COVECallback needs a mapping with "embeddings" and "identities" from'
        if self._extract is not None:
            return f"{wanted} `extract`, found {found}."
        return (
            f"{wanted} {'test' if trainer.testing else 'validation'}_step, found {found}. Return one, or pass "
            "`extract=lambda module, outputs, batch: {...}`."
        )

    def _idle_loaders(self, trainer: Any, batches: Mapping[int, list[Rows]]) -> set[int]:
        """The loaders of other tasks: those whose every batch was passed over, on every rank."""
        passed, used = (
            set().union(*each) for each in zip(*processes.gather((self._passed_over, set(batches))), strict=True)
        )
        if not passed or used:
            return passed - used
        if trainer.testing:
            warnings.warn(f"{self._unusable(trainer, None)} Nothing is logged.", stacklevel=2)
            return passed
        if self._extract is None:
            raise ValueError(self._unusable(trainer, None))
        return set()  # a monitored key must still be logged

    def _finish(self, trainer: Any, module: Any, stage: str) -> None:
        batches, self._batches = self._batches, defaultdict(list)
        idle = self._idle_loaders(trainer, batches)
        if trainer.sanity_checking:
            return
        if processes.process_count() > 1:
            for index, loader in enumerate(_loaders(trainer, stage).values()):
                own = [batch.to("cpu") for batch in loaders.without_padding(batches[index], loader, self._steps[index])]
                batches[index] = [batch for part in processes.gather(own) for batch in part]
        calibrating, prefixes = self._layout(trainer, stage)

        def joined(index: int) -> Rows:
            rows = Rows.joined(batches[index])
            return rows.to(module.device) if module.device.type == "cuda" else rows

        def score(index: int) -> scoring.Outcome:
            outcome = scoring.score(
                lambda: RowsByRole(joined(index), None if calibrating is None else joined(calibrating), self._cohort),
                self._settings,
                self._rule,
                with_report=True,
            )
            return replace(outcome, report=outcome.report and outputs.with_provenance(outcome.report, trainer, module))

        fresh = {}
        for index, prefix in prefixes.items():
            if index in idle:
                continue
            outcome = processes.on_first(partial(score, index))
            for far, key in self._keys(prefix).items():
                # The value is the same on every rank, and a maximum, unlike a mean, leaves it so to the bit.
                tar = torch.tensor(outcome.tars[far], dtype=torch.float32, device=module.device)
                module.log(key, tar, sync_dist=True, reduce_fx="max", batch_size=1, add_dataloader_idx=False)
            self._warn(trainer, prefix, outcome)
            self.reports.pop(prefix, None)
            if outcome.report is not None:
                fresh[prefix] = self.reports[prefix] = outcome.report
        self._deliver(trainer, stage, fresh)

    def _warn(self, trainer: Any, prefix: str, outcome: scoring.Outcome) -> None:
        monitored = {getattr(callback, "monitor", None) for callback in trainer.callbacks}
        keys, messages = self._keys(prefix), list(outcome.warnings)
        messages += [
            f'{type(each).__name__} seeks the lowest {each.monitor}, but a higher TAR is better. Give it mode="max".'
            for each in trainer.callbacks
            if getattr(each, "monitor", None) in keys.values() and getattr(each, "mode", None) == "min"
        ]
        for far, message in outcome.unreachable.items():
            if keys[far] in monitored:
                message += f" {keys[far]} is monitored, but will stay 0 and pick no best epoch."
                if outcome.in_reach is not None:
                    add = "" if outcome.in_reach in keys else f", and add {far_text(outcome.in_reach)} to `far`"
                    message += f" Monitor {prefix}_{far_key(outcome.in_reach)}, which is in reach{add}."
            messages.append(message)
        for message in messages:
            warnings.warn(f"COVECallback ({prefix}): {message}", stacklevel=2)

    def _deliver(self, trainer: Any, stage: str, reports: dict[str, Report]) -> None:
        pushing = self._repository is not None and trainer.state.fn != "fit"
        if trainer.fast_dev_run or not reports:
            return
        # Every rank must ask for the log folder, since Lightning broadcasts it.
        folder = Path(trainer.log_dir or trainer.default_root_dir, "cove") if self._save_report or pushing else None
        if not trainer.is_global_zero:
            return
        for prefix, report in reports.items():
            outputs.log_plot(report, f"{prefix}_cove", trainer)
        if folder and self._save_report:
            outputs.save(reports, folder)
        if folder and pushing and self._repository:
            named = {
                prefix.removeprefix(stage).removeprefix("_") or publishing.DEFAULT_NAME: each
                for prefix, each in reports.items()
            }
            if failure := outputs.push(named, self._repository, **self._hub_options):
                kept = (
                    f"saved in {folder}, for `cove push`" if outputs.save(reports, folder) else "in `callback.reports`"
                )
                warnings.warn(f"COVECallback: {failure} The report is {kept}.", stacklevel=2)


def _ours(trainer: Any) -> list[COVECallback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, COVECallback)]


def _loaders(trainer: Any, stage: str) -> dict[str, Any]:
    return loaders.named_loaders(trainer.val_dataloaders if stage == "val" else trainer.test_dataloaders)


def _require_distinct(keys: list[str]) -> None:
    for key, count in Counter(keys).items():
        if count > 1:
            raise ValueError(
                f"The key {key} would be logged twice. Give each COVECallback, and each loader, its own name."
            )

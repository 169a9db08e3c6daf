"""`COVEFAR`: the torchmetrics metric, which keeps the embeddings and gathers them from every process."""

import inspect
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from cove_lightning.core import options, processes
from cove_lightning.core.rows import MERGED_AT_ONCE, Rows, ends_in_small_pieces, require_same_width
from cove_lightning.core.rules import DEFAULT_RULES
from cove_lightning.core.scoring import exact
from cove_lightning.core.warning_classes import warn_all
from cove_lightning.evaluation.inputs import Inputs
from cove_lightning.evaluation.protocol import RowsByRole, calibration_rows, cohort_rows
from cove_lightning.evaluation.reporting import Effort
from cove_lightning.evaluation.settings import Settings
from cove_lightning.metrics import scoring
from cove_lightning.report.figures import far_key
from cove_lightning.report.report import Report


class COVEFAR(Metric):
    """The true-accept rate (TAR) at a guaranteed false-accept rate (FAR), over all embeddings since the last reset.

    `compute()` returns one scalar, the TAR that `evaluate` gives. If the data allows none (non-finite embeddings, too
    few identities, a FAR out of reach), it warns with the cause and returns 0. Under DDP, call it on every rank.

    Args:
        far: The FAR to guarantee.
        num_calibration: Calibration identities in each draw. By default half of all, and 2,000 at most.
        draws: How many calibration sets to average over.
        score: `cosine`, `whitened`, `csls` or `snorm`. All but the first take a cohort.
        confidence: Keep the FAR of a single calibration set with this probability, and not only on average.
        probe_in_calibration: Use the stricter rule that still holds when the probe's identity is in calibration.
        split: `random`, `fixed` (needs `calibration`) or `group` (needs `groups` in each update).
        calibration: The pool `(embeddings, identities)` that the fixed split calibrates on.
        cohort: The share of identities to hold out as a cohort, or a pool `(embeddings, identities)` of others.
        cohort_top_k: For `snorm`, use only each sample's k highest cohort scores.
        template_size: Make each identity's reference the mean of this many of its samples.
        per_group: Calibrate each group by itself, so that the FAR holds within each.
        ignore_identities: Labels that name nobody, such as -1. Their rows are left out.
        rule: Whose TAR to give. With `confidence`, `cove_capped` keeps the same promise, most often with more matches.
        seed: Picks the draws. The global random state is neither read nor changed.
        **kwargs: The options of `torchmetrics.Metric`.

    Example:
        >>> identities = torch.arange(30).repeat(2)
        >>> metric = COVEFAR(far=1e-2)
        >>> metric.update(torch.eye(30)[identities], identities, sample_ids=range(60))
        >>> metric.compute().item()
        1.0
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0

    # The state is integers, which `.to(dtype)` leaves alone. No option affects it, so a collection may share it.
    # `labels` holds a line of JSON for each batch.
    vectors: list[Tensor]
    labels: list[Tensor]

    def __init__(
        self,
        *,
        far: float = 1e-3,
        num_calibration: int | None = None,
        draws: int = 100,
        score: str = "cosine",
        confidence: float | None = None,
        probe_in_calibration: bool = False,
        split: str = "random",
        calibration: Sequence[Any] | Mapping[str, Any] | None = None,
        cohort: float | Sequence[Any] | Mapping[str, Any] | None = None,
        cohort_top_k: int | None = None,
        template_size: int | None = None,
        per_group: bool = False,
        ignore_identities: Sequence[str | int] | None = None,
        rule: str = "cove",
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        settings = Settings.from_arguments(locals(), rules=())
        # A rank with a cached result would stay out of the gather that the others enter.
        super().__init__(**{"compute_with_cache": False, **kwargs})
        self.far = options.check_share("far", far)
        self._settings = scoring.with_rule(settings, rule)
        self._rule = rule
        self._settings.check_calibration_pool(calibration is not None)
        self._calibration = calibration_rows(calibration)
        self._cohort = cohort_rows(cohort)
        # From the latest gather: how many rows each process had, and whether torch.distributed gathered them.
        self._rows_by_process: list[int] = []
        self._by_torch = True
        self.add_state("vectors", default=[], dist_reduce_fx=None)
        self.add_state("labels", default=[], dist_reduce_fx=None)

    def update(
        self,
        embeddings: Any,
        identities: Any,
        *,
        sample_ids: Any = None,
        groups: Any = None,
        sides: Any = None,
        sessions: Any = None,
    ) -> None:
        """Add a batch.

        Args:
            embeddings: Shape `(batch, width)`, in any float dtype. Further axes of length 1 are dropped.
            identities: An integer or string for each row.
            sample_ids: An id for each row. With them a repeated sample counts once, and epochs share their draws.
            groups: A category for each row, for the group split and for results by group.
            sides: `probe` or `reference`, for each row or for the whole batch.
            sessions: A camera, video or recording for each row.

        Raises:
            ValueError: If an argument has the wrong shape or type. Bad values are warned of by `compute()`.
        """
        optional = {"sample_ids": sample_ids, "groups": groups, "sides": sides, "sessions": sessions}
        batch = scoring.batch_rows({"embeddings": embeddings, "identities": identities, **optional})
        if not len(batch):
            return
        require_same_width([*self.vectors[:1], batch.vectors])
        labels = json.dumps(list(batch.labels.values())).encode() + b"\n"
        self.vectors.append(batch.vectors)
        self.labels.append(torch.frombuffer(bytearray(labels), dtype=torch.uint8))
        if ends_in_small_pieces(self.vectors):
            for state in (self.vectors, self.labels):
                tail = state[-MERGED_AT_ONCE:]
                state[-MERGED_AT_ONCE:] = [torch.cat([piece.to(tail[0].device) for piece in tail])]

    def forward(
        self,
        embeddings: Any,
        identities: Any,
        *,
        sample_ids: Any = None,
        groups: Any = None,
        sides: Any = None,
        sessions: Any = None,
    ) -> None:
        """Add a batch as `update` does, and return None: one batch holds too few identities for a TAR of its own.

        Args:
            embeddings: Shape `(batch, width)`.
            identities: An integer or string for each row.
            sample_ids: An id for each row.
            groups: A category for each row.
            sides: `probe` or `reference`, for each row or for the whole batch.
            sessions: A camera, video or recording for each row.
        """
        # A collection that has merged its members' states still calls each member here.
        self.vectors, self.labels = list(self.vectors), list(self.labels)
        self.update(embeddings, identities, sample_ids=sample_ids, groups=groups, sides=sides, sessions=sessions)

    def compute(self) -> Tensor:
        """Return the TAR as a float32 scalar. It is 0, with a warning, if the data allows none."""
        tar = self._score(self._settings, Effort.TAR).figures[far_key(self.far)]
        return torch.tensor(tar, dtype=torch.float32, device=self.device)

    def report(
        self,
        *,
        rules: str | Sequence[str] = DEFAULT_RULES,
        diagnostics: bool = False,
        fpir: float | Sequence[float] | None = None,
        gallery_size: int | None = None,
        metrics: str | Sequence[str] = (),
        target_prior: float = 0.01,
        miss_cost: float = 1.0,
        false_accept_cost: float = 1.0,
    ) -> Report | None:
        """Return the full report, or None with a warning if the data allows none. Call it on every rank.

        Args:
            rules: The rules to run beside `cove`, or `"all"`.
            diagnostics: Also find look-alikes, the worst impostor pairs and likely label errors.
            fpir: Also evaluate a search of a gallery, in which this share of strangers may get a match.
            gallery_size: The identities that such a search enrols. By default half of all.
            metrics: The standard metrics to add: `"all"`, or any of `tar`, `eer`, `min_dcf`, `map`, `map_at_r` and
                `rank<k>`.
            target_prior: For `min_dcf`, the share of trials that are true matches.
            miss_cost: For `min_dcf`, the cost of a missed match.
            false_accept_cost: For `min_dcf`, the cost of a false accept.
        """
        asked = {
            "rules": [*options.as_list(rules), self._rule],
            "diagnostics": diagnostics,
            "fpir": fpir,
            "gallery_size": gallery_size,
            "metrics": metrics,
            "target_prior": target_prior,
            "miss_cost": miss_cost,
            "false_accept_cost": false_accept_cost,
        }
        settings = Settings.from_mapping(vars(self._settings) | asked)
        with self.sync_context(self.dist_sync_fn, should_sync=self._to_sync):
            return self._score(settings, Effort.FULL).report

    def reset(self) -> None:
        """Forget all the batches."""
        # torchmetrics empties the lists in place, which would also empty those that its `Running` wrapper has kept.
        self.vectors, self.labels = [], []
        super().reset()

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        """Plot the TAR, and return the figure and its axes.

        Args:
            val: One result of `compute` or several. By default it is called.
            ax: The matplotlib axes to draw on. By default new ones.
        """
        return self._plot(val, ax)

    def set_dtype(self, dst_type: str | torch.dtype) -> "COVEFAR":
        """Do nothing: the state is exact integers, which a cast would corrupt.

        Args:
            dst_type: It is ignored.
        """
        return self

    def _sync_dist(self, dist_sync_fn: Any = None, process_group: Any = None) -> None:
        own = [(vectors.cpu(), labels.cpu()) for vectors, labels in zip(self.vectors, self.labels, strict=True)]
        group = process_group or self.process_group
        self._by_torch = dist_sync_fn in (None, gather_all_tensors)
        if not self._by_torch:
            parts = processes.gather_with(dist_sync_fn, own, self.device, group)
        elif processes.is_distributed():
            parts = processes.gather(own, group)  # the stock gather aborts the process when a rank has had no update
        else:
            raise ValueError(
                "`distributed_available_fn` says that there are several processes, but torch.distributed is not "
                "running. Give COVEFAR a `dist_sync_fn` that gathers a tensor from each."
            )
        self._rows_by_process = [sum(len(vectors) for vectors, _ in part) for part in parts]
        self.vectors = [vectors for part in parts for vectors, _ in part]
        self.labels = [labels for part in parts for _, labels in part]

    def _batches(self) -> Iterator[Rows]:
        for vectors, labels in zip(self.vectors, self.labels, strict=True):
            lines = [json.loads(line) for line in labels.cpu().numpy().tobytes().splitlines()]
            for rows, line in zip(vectors.split([len(line[0]) for line in lines]), lines, strict=True):
                yield Rows(rows.cpu(), *line)

    def _score(self, settings: Settings, effort: Effort) -> scoring.Outcome:
        """Score the state, on the first process alone if torch.distributed gathered it, and give the warnings."""
        sizes = self._rows_by_process if self._is_synced else []
        work = partial(self._score_here, settings, effort, sizes)
        outcome = processes.run_on_first(work, self.process_group) if sizes[1:] and self._by_torch else work()
        if outcome.warnings and not _is_in_a_sanity_check():
            warn_all(outcome.warnings, "COVEFAR: ")
        return outcome

    def _score_here(self, settings: Settings, effort: Effort, rows_by_process: Sequence[int]) -> scoring.Outcome:
        try:
            rows = Rows.concatenate(list(self._batches()))
        except ValueError as error:
            return scoring.failed_epoch(error, settings)
        if not rows.sample_ids:
            rows = _without_padding(rows, rows_by_process)
        device = self.vectors[0].device if self.vectors[0].is_cuda else self.device
        inputs = Inputs(RowsByRole(rows, self._calibration, self._cohort))
        return scoring.score_epoch(inputs, settings, self._rule, effort, device)


def _without_padding(rows: Rows, sizes: Sequence[int]) -> Rows:
    """Drop the samples that a distributed sampler repeated, which would each be their own true match.

    To give every process as many samples, it ends the last processes with the first samples of the first ones.
    """
    if len(sizes) < 2 or len(set(sizes)) > 1:
        return rows
    starts = np.arange(len(sizes)) * sizes[0]
    for count in range(len(sizes) - 1, 0, -1):
        firsts, lasts = starts[:count], starts[-count:] + sizes[0] - 1
        have_same_labels = rows[firsts.tolist()].labels == rows[lasts.tolist()].labels
        if have_same_labels and exact.nearly_equal(rows.vectors, firsts, lasts).all():
            return rows[np.setdiff1d(np.arange(len(rows)), lasts).tolist()]
    return rows


def _is_in_a_sanity_check() -> bool:
    """Whether a Trainer is trying a few batches, whose result it discards. A metric can only ask its callers."""
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self")
        if hasattr(type(caller), "sanity_checking"):
            return bool(caller.sanity_checking)  # type: ignore[union-attr]
        frame = frame.f_back
    return False

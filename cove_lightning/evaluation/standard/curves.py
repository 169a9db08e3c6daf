"""The usual metrics of an ROC curve. They count every pair once, and carry no guarantee."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from cove_lightning.core import hashing
from cove_lightning.core.budgets import largest_count
from cove_lightning.evaluation.calibration_cells import Cell
from cove_lightning.evaluation.settings import Settings
from cove_lightning.report.figures import far_key

Window = tuple[float, float]
PILOT_PAIRS = 1 << 19
LEAST_SIDE = 32
STANDARD_ERRORS = 6
RELATIVE_MARGIN = 0.03


class NotCounted(Exception):
    """A metric lies in a part of the curve that was not counted."""


@dataclass(frozen=True)
class Curve:
    """The impostor and genuine pairs accepted as the threshold falls, from none of them to all.

    Attributes:
        gaps: For each step from one point to the next, whether points between them may be missing.
    """

    false_accepts: np.ndarray
    true_accepts: np.ndarray
    gaps: np.ndarray

    @classmethod
    def from_scores(cls, genuine: np.ndarray, impostors: np.ndarray) -> "Curve":
        """Return the whole curve of the given scores."""
        tally = Tally(np.sort(genuine), [full_window(impostors.dtype)])
        tally.add(impostors)
        return tally.curve(len(impostors))

    def tar(self, far: float) -> float:
        """Return the highest TAR of any threshold whose FAR is at most `far`."""
        allowed = largest_count(far, int(self.false_accepts[-1]))
        last = int(np.searchsorted(self.false_accepts, allowed, side="right")) - 1
        if self.gaps[last]:
            raise NotCounted
        return float(self.true_accepts[last] / self.true_accepts[-1])

    def eer(self) -> float:
        """Return the equal error rate, interpolated between the points on either side of it."""
        fars, misses = self._rates()
        lead = fars - misses
        after = int(np.searchsorted(lead, 0))
        if self.gaps[after - 1]:
            raise NotCounted
        return float(np.interp(0, lead[after - 1 : after + 1], fars[after - 1 : after + 1]))

    def min_dcf(self, weights: tuple[float, float]) -> float:
        """Return the lowest detection cost of any threshold, given the weights of the miss rate and of the FAR."""
        fars, misses = self._rates()
        least = float((weights[0] * misses + weights[1] * fars).min())
        # No threshold in a gap can do better than the FAR of its start with the misses of its end.
        if (weights[0] * misses[1:][self.gaps] + weights[1] * fars[:-1][self.gaps] < least).any():
            raise NotCounted
        return least

    def _rates(self) -> tuple[np.ndarray, np.ndarray]:
        return self.false_accepts / self.false_accepts[-1], 1 - self.true_accepts / self.true_accepts[-1]


def curve_metrics(curve: Curve, settings: Settings, names: Collection[str]) -> dict[str, float]:
    """Return those of the named metrics that an ROC curve gives, by their keys in a report."""
    fars = settings.plain_fars(int(curve.false_accepts[-1])) if "tar" in names else ()
    values = {far_key(far): curve.tar(far) for far in fars}
    values |= {"eer": curve.eer()} if "eer" in names else {}
    return values | ({"min_dcf": curve.min_dcf(settings.cost_weights)} if "min_dcf" in names else {})


def full_window(dtype: np.dtype) -> Window:
    """Return the window that holds every score, but not the -inf that stands for no pair."""
    return float(np.finfo(dtype).min), float(np.finfo(dtype).max)


class Tally:
    """Builds an ROC curve from batches of impostor scores, without keeping them.

    The curve is exact within the *windows*, which are ranges of scores. Only the scores within them are sorted.
    """

    HELD, SPARSE = 1 << 22, 32

    def __init__(self, ascending_genuine: np.ndarray, windows: Sequence[Window]) -> None:
        """`windows` include their ends, do not overlap, and come from the highest down."""
        self._genuine, self._windows = ascending_genuine, windows
        self.lowest = min((low for low, _ in windows), default=np.inf)
        self._steps = [self._steps_in(np.array(window, dtype=ascending_genuine.dtype)) for window in windows]
        # For each step, the impostors over it and those that reach it.
        self._counts = [np.zeros((len(steps), 2), dtype=np.int64) for steps in self._steps]
        self._held: list[list[np.ndarray]] = [[] for _ in windows]

    def add(self, impostors: np.ndarray) -> None:
        """Count a batch of impostor scores."""
        scores = impostors.ravel()
        for index, (low, high) in reversed(list(enumerate(self._windows))):
            over = scores > high
            count = np.count_nonzero(over)
            self._counts[index] += count
            self._held[index].append(scores.take(np.flatnonzero((scores >= low) ^ over)))
            if count < len(scores) // self.SPARSE:  # the higher windows need no others
                scores = scores.take(np.flatnonzero(over))
            if sum(map(len, self._held[index])) > self.HELD:
                self._flush(index)

    def curve(self, impostor_count: int) -> Curve:
        """Return the curve, once all the impostor scores are added."""
        false_accepts, true_accepts, gaps = [np.zeros(1, dtype=np.int64)], [np.zeros(1, dtype=np.int64)], []
        for index, steps in enumerate(self._steps):
            self._flush(index)
            false_accepts.append(self._counts[index][::-1].ravel())
            true_accepts.append(_count_above_and_at_least(self._genuine, steps)[::-1].ravel())
            gaps.append(np.arange(2 * len(steps)) == 0)
        false, true = np.concatenate([*false_accepts, [impostor_count]]), np.r_[*true_accepts, len(self._genuine)]
        # Where only one count moves, the curve is straight, and so nothing is missing.
        return Curve(false, true, np.concatenate([*gaps, [True]]) & (np.diff(false) > 0) & (np.diff(true) > 0))

    def _steps_in(self, ends: np.ndarray) -> np.ndarray:
        start, end = np.searchsorted(self._genuine, ends)
        steps = np.concatenate([ends[:1], self._genuine[start:end], ends[1:]])
        return steps[np.r_[True, steps[1:] != steps[:-1]]]

    def _flush(self, index: int) -> None:
        if self._held[index]:
            scores = np.concatenate(self._held[index])
            self._held[index].clear()
            scores.sort()
            self._counts[index] += _count_above_and_at_least(scores, self._steps[index])


def _count_above_and_at_least(ascending: np.ndarray, steps: np.ndarray) -> np.ndarray:
    return len(ascending) - np.c_[np.searchsorted(ascending, steps, "right"), np.searchsorted(ascending, steps)]


def pilot_scores(cell: Cell, queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Sample impostor scores with every sample used equally often, so that a few look-alikes cannot skew them."""
    random, identity = hashing.generator("pilot", cell.settings.seed), cell.population.identity
    longer = max(len(queries), len(references))
    side = max(PILOT_PAIRS // longer, LEAST_SIDE)
    shape = (min(-(-longer // side), max(4 * PILOT_PAIRS // side**2, 1)), side)
    down, across = (np.resize(random.permutation(each), shape) for each in (queries, references))
    scores = []
    for rows, columns in zip(*(np.array_split(each, each.size // 2048 + 1) for each in (down, across)), strict=True):
        block = cell.units[rows].score_matrix(cell.units[columns]).cpu().numpy()
        scores.append(block[identity[rows][:, :, None] != identity[columns][:, None, :]])
    return np.concatenate(scores)


def windows_for(
    genuine: np.ndarray, pilot: np.ndarray, fars: Sequence[float], eer: bool, weights: tuple[float, float] | None
) -> list[Window]:
    """Return windows around `fars`, around the EER if `eer`, and with `weights` wherever the cost could be least."""
    lowest, highest = full_window(genuine.dtype)
    if not len(pilot):
        return [(lowest, highest)]
    rough = Curve.from_scores(genuine[:: len(genuine) // PILOT_PAIRS + 1], pilot)
    spans = [(far, far) for far in (*fars, *([rough.eer()] if eer else []))]
    if weights:
        spans.append((0, rough.min_dcf(weights) / weights[1]))
    descending = np.r_[highest, np.sort(pilot)[::-1], lowest]

    def score_at(share: float, direction: int) -> float:
        count = share * len(pilot)
        margin = STANDARD_ERRORS * (count**0.5 + STANDARD_ERRORS) + RELATIVE_MARGIN * count
        return float(descending[int(np.clip(count + direction * margin, 0, len(descending) - 1))])

    windows: list[Window] = []
    for high, low in sorted(((score_at(first, -1), score_at(last, 1)) for first, last in spans), reverse=True):
        if windows and high >= windows[-1][0]:
            windows[-1] = (min(low, windows[-1][0]), windows[-1][1])
        else:
            windows.append((low, high))
    return windows

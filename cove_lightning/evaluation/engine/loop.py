"""The loop over one cell's draws, which gives every rule's TAR and FAR in each."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from cove_lightning.core.rules import Rule
from cove_lightning.core.scoring.pairs import Edges
from cove_lightning.evaluation.calibration_cells import Cell
from cove_lightning.evaluation.engine.draw import Draw
from cove_lightning.evaluation.engine.graph import build_graph
from cove_lightning.evaluation.engine.ladder import Ladder
from cove_lightning.evaluation.engine.sampled_loads import SampledLoads
from cove_lightning.evaluation.engine.scored_trials import Accepted, GenuineTrials, ImpostorTrials
from cove_lightning.evaluation.engine.series import GroupTally, Series
from cove_lightning.evaluation.engine.variation import variation
from cove_lightning.evaluation.measurements import Figures


@dataclass(frozen=True)
class DrawResults:
    """A cell's trials, and each rule's results on them. `ladder` is None where no FAR was measured."""

    cell: Cell
    genuine: GenuineTrials
    ladder: Ladder | None
    series: dict[Rule, Series]
    tallies: dict[Rule, GroupTally]

    def figures(self, *, with_variation: bool = False) -> dict[Rule, Figures]:
        """Return each rule's figures. `with_variation` adds the TAR's variation for the rules that rank."""
        return {
            rule: each.figures(
                decisions_sampled=self._decisions_are_sampled(rule),
                variation=variation(self.cell, each) if with_variation and rule.ranks else None,
                threshold_error=self._threshold_error(rule),
            )
            for rule, each in self.series.items()
        }

    def _threshold_error(self, rule: Rule) -> float:
        """Return how far the oracle's TAR moves within its threshold's error, where the ladder is a short one."""
        if not (rule.sees_trials and self.ladder and self.cell.samples_loads):
            return 0.0
        tars = self.genuine.cumulative_tar[list(map(self.genuine.count_above, self.ladder.oracle_range(rule.far)))]
        return float(np.abs(tars - tars[1]).max()) / 2

    def _decisions_are_sampled(self, rule: Rule) -> bool:
        if rule.sees_trials:
            return bool(self.ladder and self.ladder.oracle_is_sampled(rule.far))
        return rule.ranks and self.cell.samples_loads


def run_draws(
    cell: Cell,
    rules: Sequence[Rule],
    *,
    measure_far: bool,
    tally: Sequence[Rule] = (),
    known: Edges | None = None,
    advance: Callable[[int], None] = lambda count: None,
) -> DrawResults:
    """Run the rules on every draw, and count those in `tally` by group too. `known` is as in `build_graph`."""
    genuine = GenuineTrials(cell)
    ladder = Ladder(cell, cell.tried) if measure_far and cell.impostor_pairs.any() else None
    series = {rule: Series(len(cell.draws), genuine) for rule in rules if ladder or not rule.sees_trials}
    tallies = {rule: GroupTally(cell) for rule in tally}
    rungs = sorted({ladder.first_rung(rule.far) for rule in rules}) if ladder else []
    graph = None if cell.samples_loads else build_graph(cell, cell.depths(rules), genuine, ladder, rungs, known)
    decide = SampledLoads().accepted if cell.samples_loads else Draw.accepted
    lowest = np.inf  # the lowest calibration score that a draw has read so far: a good guess for the next draw
    for index, shape in enumerate(cell.shapes):
        deepest = max(rule.depth(shape) for rule in rules)
        draw = Draw(cell, index, graph, ladder, deepest, lowest if lowest < np.inf else -np.inf)
        lowest = min(lowest, draw.kth(deepest))
        by_rung: dict[ImpostorTrials, dict[Series, Accepted]] = defaultdict(dict)
        tried = draw.tried[genuine.members]
        for rule, own in series.items():
            own.thresholds[index] = threshold = rule.threshold(draw)
            if len(genuine):
                own.add_genuine(index, decide(draw, rule, genuine, threshold), tried)
            if ladder is None:
                continue
            impostors = ladder.rung_for_threshold(rule.far, threshold)
            by_rung[impostors][own] = accepted = decide(draw, rule, impostors, threshold)
            if rule in tallies:
                tallies[rule].add(impostors, accepted, draw.tried)
        for impostors, asked in by_rung.items():
            for own, rate in zip(asked, impostors.rates(draw.tried, list(asked.values())), strict=True):
                own.add_impostors(index, rate, impostors)
        advance(1)
    return DrawResults(cell, genuine, ladder, series, tallies)

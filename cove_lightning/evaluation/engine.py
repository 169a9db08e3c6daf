"""The loop over draws, which gives every rule's TAR and FAR in each."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np

from cove_lightning.core.rules import THRESHOLD_RULES
from cove_lightning.evaluation import thresholds
from cove_lightning.evaluation.draw import Draw
from cove_lightning.evaluation.genuine import GenuineTrials
from cove_lightning.evaluation.graph import build_graph
from cove_lightning.evaluation.groups import GroupTally
from cove_lightning.evaluation.impostors import ImpostorTrials, Ladder
from cove_lightning.evaluation.protocol import Protocol
from cove_lightning.evaluation.series import Series
from cove_lightning.evaluation.trials import Accepted, Trials

Progress = Callable[[range], Iterable[int]]


class Engine:
    """Runs a protocol. Without `measure_far` it runs COVE alone and scores no impostor trial.

    Attributes:
        series: The figures of each rule at each reachable FAR.
        group_tallies: COVE's figures by group at each reachable FAR, if groups are known.
    """

    def __init__(self, protocol: Protocol, *, measure_far: bool = True, progress: Progress = iter) -> None:
        self.protocol = protocol
        settings, size = protocol.settings, protocol.size
        self.reachable = [far for far in protocol.fars if settings.guarantee(far).budget(size)]
        self.series: dict[tuple[str, float], Series] = {}
        self.group_tallies: dict[float, GroupTally] = {}
        if not self.reachable:
            return

        self.genuine = GenuineTrials(protocol)
        self.ladder = Ladder(protocol, protocol.tried) if measure_far else None
        rules = settings.rules if measure_far else ("cove",)
        self.series = {(rule, far): Series(settings.draws, self.genuine) for far in self.reachable for rule in rules}
        self._orders = {(rule, far): self._order(rule, far) for rule, far in self.series}
        if measure_far and protocol.samples.groups:
            self.group_tallies = {far: GroupTally(protocol, self.genuine) for far in self.reachable}

        read = [order for (rule, _), order in self._orders.items() if _reads_calibration_pairs(rule) and order > 0]
        rung = self.ladder.first_rung(min(self.reachable)) if self.ladder else 0
        graph = build_graph(protocol, read, self.genuine.units, self.ladder, rung)
        self._oracles = {far: self.oracle(far) for far in self.reachable if "oracle" in rules}
        for index in progress(range(settings.draws)):
            self._run(Draw(protocol, index, graph, max(read)))

    def oracle(self, far: float) -> float:
        """The oracle's raw threshold."""
        assert self.ladder is not None
        return self.ladder.oracle(far, self.protocol.settings.guarantee(far).level(self.protocol.size))

    def _order(self, rule: str, far: float) -> int:
        if rule in THRESHOLD_RULES:
            return THRESHOLD_RULES[rule].order(far, self.protocol.size)
        return self.protocol.settings.guarantee(far).worst_rank(self.protocol.size)

    def _threshold(self, rule: str, far: float, draw: Draw) -> float:
        """The score at or under which a rule accepts nothing."""
        if rule == "oracle":
            return self._oracles[far]
        order = self._orders[rule, far]
        return draw.kth(order) if rule == "cove" else thresholds.threshold(THRESHOLD_RULES[rule], far, order, draw)

    def _accepted(self, rule: str, far: float, draw: Draw, trials: Trials, threshold: float) -> Accepted:
        return draw.cove(trials, self.protocol.settings.guarantee(far)) if rule == "cove" else trials.above(threshold)

    def _run(self, draw: Draw) -> None:
        by_pool: dict[ImpostorTrials, dict[Series, Accepted]] = defaultdict(dict)
        tried = draw.tried[self.genuine.members]
        for (rule, far), series in self.series.items():
            threshold = self._threshold(rule, far, draw)
            rates = self.genuine.rates(self._accepted(rule, far, draw, self.genuine, threshold))
            series.add_genuine(draw.index, threshold, rates, tried)
            if self.ladder is None:
                continue
            pool = self.ladder.reaching(far, threshold)
            by_pool[pool][series] = accepted = self._accepted(rule, far, draw, pool, threshold)
            if rule == "cove" and self.group_tallies:
                self.group_tallies[far].add(pool, accepted, draw.tried)
        for pool, asked in by_pool.items():
            for series, rate in zip(asked, pool.rates(draw.tried, list(asked.values())), strict=True):
                series.add_impostors(draw.index, rate, pool)

    def tar(self, far: float) -> float | None:
        """COVE's mean TAR, or None where there is none."""
        tars = self.series["cove", far].tar if far in self.reachable else np.array([np.nan])
        return None if np.isnan(tars).all() else float(np.nanmean(tars))


def _reads_calibration_pairs(rule: str) -> bool:
    return rule == "cove" or (rule in THRESHOLD_RULES and THRESHOLD_RULES[rule].pairs == "all")

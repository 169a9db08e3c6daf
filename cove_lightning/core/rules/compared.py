"""The rules that COVE is compared with. Each accepts the scores strictly above one threshold."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cove_lightning.core.budgets import Guarantee, Shape, clopper_pearson_order, largest_count
from cove_lightning.core.rules.cove import Cove, Rule

if TYPE_CHECKING:
    from cove_lightning.core.counts import Calibration, Experiment

PAC_CONFIDENCE = 0.95


class Oracle(Rule):
    """The best threshold for COVE's level, chosen from the labels of the trials."""

    name, promise, sees_trials = "oracle", "yardstick", True
    reads_top_pairs = False

    def _budget(self, shape: Shape) -> int:
        return self.yardstick.budget(shape)

    def threshold(self, calibration: Experiment) -> float:
        return calibration.oracle(self.far)


class UConformal(Rule):
    """COVE with the worst hub load assumed for every trial."""

    name, valid = "u_conformal", True

    def _budget(self, shape: Shape) -> int:
        return Cove(Guarantee(self.far)).budget(shape) - shape.max_hub_load


class Disjoint(Rule):
    """A conformal threshold on pairs that share no identity."""

    name, valid = "disjoint", True
    reads_top_pairs = False

    def _budget(self, shape: Shape) -> int:
        return largest_count(self.far, shape.disjoint_pairs + 1)

    def threshold(self, calibration: Calibration) -> float:
        return calibration.kth_disjoint(self.budget(calibration.shape))


class DisjointPAC(Disjoint):
    """A Clopper-Pearson bound on pairs that share no identity."""

    name, promise = "disjoint_pac", "valid at 95%"

    def _budget(self, shape: Shape) -> int:
        return clopper_pearson_order(self.far, shape.disjoint_pairs, PAC_CONFIDENCE)


class Quantile(Rule):
    """Common practice: the quantile of all calibration pairs."""

    name = "quantile"

    def _budget(self, shape: Shape) -> int:
        return largest_count(self.far, shape.pairs()) + 1 if shape.pairs() else 0


class Binomial(Rule):
    """A Clopper-Pearson bound on all pairs, as if they were independent."""

    name, promise = "binomial", "claims 95%, fails"

    def _budget(self, shape: Shape) -> int:
        return clopper_pearson_order(self.far, shape.pairs(), PAC_CONFIDENCE)


class PairConformal(Rule):
    """COVE without the hub load."""

    name = "pair_conformal"

    def _budget(self, shape: Shape) -> int:
        return largest_count(self.far, shape.pairs() + 1)


class Bootstrap(Quantile):
    """A high percentile of the quantile over resamples of the identities."""

    name, promise = "bootstrap", "asymptotic"
    reads_top_pairs = False

    def threshold(self, calibration: Experiment) -> float:
        return calibration.bootstrap(self.far) if self.reaches(calibration.shape) else float("inf")

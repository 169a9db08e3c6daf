"""A valid fixed cosine threshold, for systems that cannot compute hub loads."""

from math import ceil

from torch import Tensor

from cove_lightning.core import exact, hashing
from cove_lightning.core.budgets import Guarantee, clopper_pearson_order, least_passing
from cove_lightning.core.calibration import CalibrationSet
from cove_lightning.core.rules import Cove
from cove_lightning.core.rules.compared import Disjoint
from cove_lightning.core.scores import Score
from cove_lightning.core.shapes import Shape


def _orders(guarantee: Guarantee, shape: Shape) -> tuple[int, int]:
    """The orders of `u_conformal` among all pairs, and of `disjoint` or `disjoint_pac` in a matching."""
    among_all = Cove(guarantee).budget(shape) - shape.most_load
    if guarantee.confidence is None:
        return among_all, Disjoint(guarantee).budget(shape)
    return among_all, clopper_pearson_order(guarantee.far, shape.matching, guarantee.confidence)


def identities_needed(guarantee: Guarantee) -> int:
    """The fewest calibration identities that give a valid fixed threshold."""
    return least_passing(lambda count: max(_orders(guarantee, Shape(count))) >= 1)


def rounded_up(threshold: float) -> str:
    """A threshold as text. Rounding it down would void the guarantee."""
    return f"{ceil(threshold * 1e6) / 1e6:.6f}"


def cosine_threshold(vectors: Tensor, guarantee: Guarantee) -> float:
    """The threshold of the valid rule that reaches deeper. That choice must not look at the scores."""
    size, width = vectors.shape
    shape = Shape(size)
    among_all, in_matching = _orders(guarantee, shape)
    if max(among_all, in_matching) < 1:
        needed = identities_needed(guarantee)
        raise ValueError(
            f"A valid fixed threshold at FAR {guarantee.far:g} needs {needed:,} calibration identities, and this "
            f"verifier has {size:,}. COVE itself needs {Cove(guarantee).identities_needed():,}."
        )
    units = Score().units(vectors)
    if among_all / (shape.pairs() + 1) >= in_matching / (shape.matching + 1):
        raw = CalibrationSet(units).kth(among_all)
    else:
        raw = CalibrationSet(units[hashing.generator("matching").permutation(size)]).kth_matched(in_matching)
    # The other system scores unrounded embeddings, so allow for the most that rounding can move a cosine.
    return raw / exact.scale(width) ** 2 + exact.rounding_margin(width)

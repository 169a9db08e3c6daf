"""A valid fixed cosine threshold, for systems that cannot compute hub loads."""

from math import ceil

import numpy as np

from cove_lightning.core import exact, hashing
from cove_lightning.core.budgets import Guarantee, clopper_pearson_order, least_passing
from cove_lightning.core.calibration import CalibrationSet
from cove_lightning.core.rules import Cove
from cove_lightning.core.rules.compared import Disjoint
from cove_lightning.core.scores import Score, Units
from cove_lightning.core.shapes import Shape


def _orders(guarantee: Guarantee, shape: Shape) -> tuple[int, int]:
    """The orders of `u_conformal` among all pairs, and of `disjoint` or `disjoint_pac` in a matching."""
    among_all = Cove(guarantee).budget(shape) - shape.most_load
    if guarantee.confidence is None:
        return among_all, Disjoint(guarantee).budget(shape)
    return among_all, clopper_pearson_order(guarantee.far, shape.matching, guarantee.confidence)


def reaches(guarantee: Guarantee, shape: Shape) -> bool:
    """Whether such a calibration set gives a valid fixed threshold."""
    return max(_orders(guarantee, shape)) >= 1


def identities_needed(guarantee: Guarantee, two_sided: bool) -> int:
    """The fewest calibration identities that give a valid fixed threshold."""
    return least_passing(lambda count: reaches(guarantee, Shape.balanced(count, two_sided)))


def rounded_up(threshold: float) -> str:
    """A threshold as text. Rounding it down would void the guarantee."""
    return f"{ceil(threshold * 1e6) / 1e6:.6f}"


def cosine_threshold(calibration: Units, guarantee: Guarantee) -> float:
    """The threshold of the valid rule that reaches deeper. That choice must not look at the scores."""
    shape, (size, width) = calibration.shape, calibration.vectors.shape
    among_all, in_matching = _orders(guarantee, shape)
    if not reaches(guarantee, shape):
        needed = identities_needed(guarantee, shape.two_sided)
        raise ValueError(
            f"A valid fixed threshold at FAR {guarantee.far:g} needs {needed:,} calibration identities, and this "
            f"verifier has {size:,}. COVE itself needs {Cove(guarantee).identities_needed(shape.two_sided):,}."
        )
    units = Score().units(calibration.vectors, calibration.is_reference)
    if among_all / (shape.pairs() + 1) >= in_matching / (shape.matching + 1):
        raw = CalibrationSet(units).kth(among_all)
    else:
        order = hashing.generator("matching").permutation(size)
        if units.is_reference is not None:
            order = order[np.argsort(units.is_reference[order], kind="stable")]
        raw = CalibrationSet(units[order]).kth_matched(in_matching)
    # The other system scores unrounded embeddings, so allow for the most that rounding can move a cosine.
    return raw / exact.scale(width) ** 2 + exact.rounding_margin(width)

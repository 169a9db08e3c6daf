"""A valid fixed cosine threshold, for systems that cannot compute hub loads."""

from math import ceil
from typing import NamedTuple

import numpy as np

from cove_lightning.core import hashing
from cove_lightning.core.budgets import Guarantee, Shape, clopper_pearson_order, least_passing
from cove_lightning.core.rules import Cove
from cove_lightning.core.rules.compared import Disjoint
from cove_lightning.core.scoring import exact
from cove_lightning.core.scoring.calibration_set import CalibrationSet
from cove_lightning.core.scoring.scores import Score, Units
from cove_lightning.core.warning_classes import warn

# The share of impostors above the k-th highest score varies by about 1 / sqrt(k) of itself.
STEADY_PAIRS = 10


class Order(NamedTuple):
    """A fixed threshold is the score of this `place` from the top, among all calibration pairs or in a matching."""

    place: int
    among_all: bool


def order_of(guarantee: Guarantee, shape: Shape) -> Order:
    """The deeper of the valid rules `u_conformal` and `disjoint` or `disjoint_pac`. No score plays a part in that."""
    among_all = Cove(guarantee).budget(shape) - shape.max_hub_load
    if guarantee.confidence is None:
        in_matching = Disjoint(guarantee).budget(shape)
    else:
        in_matching = clopper_pearson_order(guarantee.far, shape.disjoint_pairs, guarantee.confidence)
    if among_all / (shape.pairs() + 1) >= in_matching / (shape.disjoint_pairs + 1):
        return Order(among_all, among_all=True)
    return Order(in_matching, among_all=False)


def identities_needed(guarantee: Guarantee, two_sided: bool, pairs: int = 1) -> int:
    """The fewest calibration identities that give a valid fixed threshold, which rests on so many `pairs`."""
    return least_passing(lambda count: order_of(guarantee, Shape.balanced(count, two_sided)).place >= pairs)


def rounded_up(threshold: float) -> str:
    """A threshold as text. Rounding it down would void the guarantee."""
    return f"{ceil(threshold * 1e6) / 1e6:.6f}"


def warn_if_unsteady(pairs: int, remedy: str) -> None:
    """Warn that a threshold rests on few `pairs`, if it does."""
    if pairs < STEADY_PAIRS:
        warn(
            "This threshold depends on "
            f"{f'only {pairs} calibration pairs' if pairs > 1 else 'a single calibration pair'}. It keeps its promise, "
            "but another seed or calibration set could give it several times the false accepts, or a fraction of the "
            f"true matches. {remedy}"
        )


def cosine_threshold(calibration: Units, guarantee: Guarantee) -> float:
    """The cosine above which accepting a pair keeps a guarantee."""
    if calibration.score.whitening:
        raise ValueError(
            "No cosine threshold can replace the whitened score: on embeddings that are not whitened it would accept "
            'most impostors. Decide with the verifier itself, or calibrate with `score="cosine"`.'
        )
    shape = calibration.shape
    order = order_of(guarantee, shape)
    if order.place < 1:
        needed = identities_needed(guarantee, shape.two_sided)
        raise ValueError(
            f"A valid fixed threshold at FAR {guarantee.far:g} needs {needed:,} calibration identities, and this "
            f"verifier has {shape.size:,}. COVE itself needs {Cove(guarantee).identities_needed(shape.two_sided):,}."
        )
    steady = identities_needed(guarantee, shape.two_sided, STEADY_PAIRS)
    remedy = f"{steady:,} calibration identities or a higher `far` would make it stable."
    warn_if_unsteady(order.place, f"{remedy} The verifier's own decisions use all its calibration pairs.")
    units = Score().units(calibration.vectors, calibration.is_reference)
    if order.among_all:
        raw = CalibrationSet(units).kth(order.place)
    else:
        shuffled = hashing.generator("matching").permutation(shape.size)
        if units.is_reference is not None:
            shuffled = shuffled[np.argsort(units.is_reference[shuffled], kind="stable")]
        raw = CalibrationSet(units[shuffled]).kth_disjoint(order.place)
    return as_cosine(raw, calibration.vectors.shape[1])


def as_cosine(raw: float, width: int) -> float:
    """A raw threshold for a system that scores unrounded embeddings, with room for the most that rounding can move."""
    return raw / exact.scale(width) ** 2 + exact.rounding_margin(width)

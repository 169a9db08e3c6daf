"""A valid fixed cosine threshold, for systems that cannot compute hub loads."""

from math import ceil, comb

import numpy as np
from torch import Tensor

from cove_lightning.core import exact, hashing, pairs
from cove_lightning.core.budgets import Guarantee, least_passing
from cove_lightning.core.ranks import kth_highest
from cove_lightning.core.rules import THRESHOLD_RULES, clopper_pearson_order
from cove_lightning.core.scores import Score


def _orders(guarantee: Guarantee, size: int) -> tuple[int, int]:
    """The orders of `u_conformal` among all pairs, and of `disjoint` or `disjoint_pac` in a matching."""
    among_all = guarantee.budget(size) - 2 * size
    if guarantee.confidence is None:
        return among_all, THRESHOLD_RULES["disjoint"].order(guarantee.far, size)
    return among_all, clopper_pearson_order(guarantee.far, size // 2, guarantee.confidence)


def identities_needed(guarantee: Guarantee) -> int:
    """The fewest calibration identities that give a valid fixed threshold."""
    return least_passing(lambda count: max(_orders(guarantee, count)) >= 1)


def rounded_up(threshold: float) -> str:
    """A threshold as text. Rounding it down would void the guarantee."""
    return f"{ceil(threshold * 1e6) / 1e6:.6f}"


def cosine_threshold(vectors: Tensor, guarantee: Guarantee) -> float:
    """The threshold of the valid rule that reaches deeper. That choice must not look at the scores."""
    size, width = vectors.shape
    among_all, in_matching = _orders(guarantee, size)
    if max(among_all, in_matching) < 1:
        needed = identities_needed(guarantee)
        raise ValueError(
            f"A valid fixed threshold at FAR {guarantee.far:g} needs {needed:,} calibration identities, and this "
            f"verifier has {size:,}. COVE itself needs {guarantee.identities_needed():,}."
        )
    units = Score().units(vectors)
    if among_all / (comb(size, 2) + 1) >= in_matching / (size // 2 + 1):
        raw = kth_highest(pairs.highest_scores(units, among_all), among_all)
    else:
        first, second = hashing.generator("matching").permutation(size)[: size // 2 * 2].reshape(2, -1)
        raw = kth_highest(np.sort(units[first].paired(units[second]).cpu().numpy()), in_matching)
    # The other system scores unrounded embeddings, so allow for the most that rounding can move a cosine.
    return raw / exact.scale(width) ** 2 + exact.rounding_margin(width)

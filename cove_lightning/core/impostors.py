"""The pairs of identities that impostor trials are uniform over."""

import numpy as np


def partners(present: np.ndarray) -> np.ndarray:
    """For each run, the total weight of the other identities' runs that it pairs with.

    Args:
        present: A weight or a mask, with a row for each identity and a column for each side.
    """
    opposite = present[:, ::-1].astype(np.float64)
    return opposite.sum(axis=0) - opposite


def identity_pairs(present: np.ndarray) -> float:
    """The total weight of the impostor pairs. With two sides, two identities can meet either way round."""
    first, last = present[:, 0].astype(np.float64), present[:, -1].astype(np.float64)
    return float(first.sum() * last.sum() - first @ last) / (1 if present.shape[1] == 2 else 2)

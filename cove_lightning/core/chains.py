"""The groups that chains of matching pairs make."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components


def label_components(left: np.ndarray, right: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` samples, a number that it shares with those that a chain of these pairs joins it to."""
    graph = coo_array((np.ones(len(left)), (left, right)), shape=(count, count))
    numbers: np.ndarray = connected_components(graph, directed=False)[1].astype(np.int64)
    return numbers

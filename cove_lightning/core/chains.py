"""Connected components of matching pairs."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components


def label_components(left: np.ndarray, right: np.ndarray, count: int) -> np.ndarray:
    """Return a label for each of `count` samples, equal for samples that a chain of the pairs connects."""
    graph = coo_array((np.ones(len(left)), (left, right)), shape=(count, count))
    numbers: np.ndarray = connected_components(graph, directed=False)[1].astype(np.int64)
    return numbers

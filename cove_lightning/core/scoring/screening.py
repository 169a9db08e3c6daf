"""Screening: an int8 product, with a bound on its error, finds the few pairs that are worth scoring exactly.

Each unit u is written as centre + step * code + error, all in integers. Then u.v differs from what the codes and the
centre give by at most |error u| |v - centre| + (|u - centre| + |error u|) |error v|. No pair that could reach a floor
is passed over, so screening changes the time alone.
"""

import warnings
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from cove_lightning.core.scoring import exact

CENTRE_SAMPLES = 1024
CODED_AT_ONCE = 256  # few enough to stay in the processor's cache
# Rescoring one pair takes as long as this many pairs of a plain product.
RESCORING_COST = 12
FEW_PAIRS = 64
# The lengths in the bound are float32 sums, which can round down.
LENGTH_SAFETY = 1.001


@dataclass(frozen=True)
class Codes:
    """Quantised rows rounded again to int8, with one step size for all.

    Attributes:
        along: Each row's dot product with the centre.
        lengths, errors: Each row's distance from the centre, and from the vector that its code stands for.
    """

    codes: Tensor
    centre: Tensor
    step: int
    along: np.ndarray
    lengths: np.ndarray
    errors: np.ndarray

    @classmethod
    def encode(cls, vectors: Tensor, centre: Tensor | None = None) -> "Codes":
        """Encode quantised rows. Every intermediate value is an integer that float32 holds exactly."""
        centre = centre_of(vectors) if centre is None else centre
        reach = torch.maximum(vectors.amax(dim=0) - centre, centre - vectors.amin(dim=0)).max()
        step = max(1, -(-int(reach) // 127))
        codes = vectors.new_empty(vectors.shape, dtype=torch.int8)
        figures = np.empty((3, len(vectors)))
        for start in range(0, len(vectors), CODED_AT_ONCE):
            rows = slice(start, start + CODED_AT_ONCE)
            rest = vectors[rows].to(torch.float32, copy=True)
            figures[0, rows] = exact.products(rest, centre[None])[:, 0].numpy()
            figures[1, rows] = torch.linalg.vector_norm(rest.sub_(centre), dim=1).numpy()
            codes[rows] = rounded = rest.mul(1 / step).round_()
            figures[2, rows] = torch.linalg.vector_norm(rest.sub_(rounded, alpha=step), dim=1).numpy()
        return cls(codes, centre, step, *figures)

    def __getitem__(self, rows: slice) -> "Codes":
        return Codes(self.codes[rows], self.centre, self.step, self.along[rows], self.lengths[rows], self.errors[rows])


def centre_of(vectors: Tensor) -> Tensor:
    """Estimate the rows' mean. Real embeddings share a large common direction, which would use up int8's range."""
    # Truncating keeps it shorter than a unit, so that products with it are exact.
    return vectors[:: max(1, len(vectors) // CENTRE_SAMPLES)].float().mean(dim=0).trunc_()


def candidates(left: Codes, right: Codes, floors: np.ndarray | float) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the rows and columns of the pairs that could reach their row's floor, or None if there are too many."""
    unit, centre = left.step * right.step, right.centre
    bound = left.errors * right.lengths.max() + (left.lengths + left.errors) * right.errors.max()
    needed = floors - left.along + float(exact.paired_products(centre, centre)) - LENGTH_SAFETY * bound
    cutoffs = torch.from_numpy(np.floor(needed / unit).clip(-(2**31), 2**31 - 1).astype(np.int32))
    block = torch._int_mm(left.codes, right.codes.T)
    block += torch.from_numpy(np.ceil(right.along / unit).astype(np.int32))
    active = (block.amax(dim=1) >= cutoffs).nonzero().flatten()
    if 2 * len(active) < len(block):
        block, cutoffs = block[active], cutoffs[active]
    else:
        active = torch.arange(len(block), device="cpu")
    passing = (block >= cutoffs[:, None]).numpy()
    if RESCORING_COST * np.count_nonzero(passing) > len(left.codes) * len(right.codes):
        return None
    rows, columns = np.divmod(np.flatnonzero(passing).astype(np.int32), len(right.codes))
    return active.numpy()[rows], columns


def rescore(left: Tensor, right: Tensor, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the exact dot products of the pairs at `rows` and `columns`, which are sorted by row and then column."""
    if len(rows) < max(FEW_PAIRS, len(right) // 4):  # gathering them costs less than widening every row
        return exact.paired_products(left[torch.from_numpy(rows)], right[torch.from_numpy(columns)]).numpy()
    starts, places = np.searchsorted(rows, np.arange(len(left) + 1)), columns.astype(np.int64)
    with torch.autocast("cpu", enabled=False):
        wanted = torch.sparse_csr_tensor(
            torch.from_numpy(starts),
            torch.from_numpy(places),
            torch.zeros(len(rows), dtype=torch.float32, device="cpu"),
            (len(left), len(right)),
            device="cpu",
            check_invariants=False,
        )
        scores: np.ndarray = torch.sparse.sampled_addmm(wanted, left.float(), right.float().T, beta=0).values().numpy()
    return scores


def _is_exact() -> bool:
    """Test torch's int8 product on extreme values, since it is private and on certain processors it saturates."""
    random = torch.Generator().manual_seed(0)
    codes = (254 * torch.randint(0, 2, (64, 256), generator=random) - 127).to(torch.int8)
    rows, columns = np.divmod(np.arange(64 * 64), 64)
    expected = codes.double() @ codes.double().T
    try:
        with warnings.catch_warnings(action="ignore"):  # torch says once that sparse tensors are in beta
            again = rescore(codes, codes, rows, columns)
        products = torch._int_mm(codes, codes.T).double()
        return torch.equal(products, expected) and np.array_equal(again, expected.flatten())
    except (AttributeError, RuntimeError):
        return False


@cache
def is_worthwhile() -> bool:
    """Return whether this processor multiplies int8 exactly, and much faster than float32. That takes VNNI."""
    if not _is_exact():
        return False
    codes = torch.ones(512, 512, dtype=torch.int8, device="cpu")
    floats = codes.float()
    return exact.time_ratio(lambda: torch._int_mm(codes, codes.T), lambda: exact.products(floats, floats)) < 0.6

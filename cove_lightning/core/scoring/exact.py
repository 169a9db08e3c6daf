"""Integer embeddings and their exact products.

The guarantee needs one pair to get one score, whatever batch or kernel computes it. Rows are rounded to integers with
a norm under 2**12, so every partial sum of a dot product is an integer under 2**24, which float32 holds exactly.
"""

import math
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cache
from timeit import timeit
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cove_lightning.core import hashing, options, versions
from cove_lightning.core.warning_classes import InputWarning, warn

LONGEST = 4095
CHUNK_VALUES = 1 << 17
FEW_ROWS = 16
POOLED_AT_ONCE = 1 << 22
LARGE_PRODUCT = 1 << 25
SAME_SAMPLE_COSINE = 0.999
BYTES_READ = 1 << 16


def scale(width: int) -> float:
    """Return the length that a row is scaled to before rounding, which can add up to sqrt(width) / 2 to it."""
    return LONGEST - math.sqrt(width) / 2


def rounding_margin(width: int) -> float:
    """Return the most by which a pair's score can differ from its cosine computed in float32."""
    relative = math.sqrt(width) / 2 / scale(width)
    return 2 * relative + relative**2 + (2 * width + 8) * 2.0**-24


def as_matrix(embeddings: Any, name: str = "embeddings") -> Tensor:
    """Convert a tensor, array or nested list to a real `(samples, width)` tensor, without a copy where possible."""
    if isinstance(embeddings, Mapping):
        raise ValueError(f'{name} is a mapping. Give its "embeddings", or unpack it as in evaluate(**saved).')
    if not isinstance(embeddings, Tensor):
        if isinstance(embeddings, list | tuple) and embeddings and isinstance(embeddings[0], Tensor):
            if len(shapes := {tuple(each.shape) for each in embeddings}) > 1:
                raise ValueError(
                    f"{name} is a list of tensors of different shapes, such as {min(shapes)} and {max(shapes)}. Give "
                    "one embedding in each, all of one width. If these are batches, join them with torch.cat."
                )
            embeddings = torch.stack(list(embeddings))
        else:
            try:
                array = np.asarray(embeddings)
            except ValueError:
                raise ValueError(
                    f"{name} is a list whose items differ in shape. Give one embedding in each, all of one width. If "
                    "these are batches, join them with numpy.concatenate."
                ) from None
            if array.dtype.kind not in "fiub":
                hint = " Embed texts and files first." if array.dtype.kind == "U" else ""
                raise ValueError(f"{name} must hold real numbers, found {array.dtype}.{hint}")
            # torch warns of a read-only array, but it is only read.
            with nullcontext() if array.flags.writeable else warnings.catch_warnings(action="ignore"):
                embeddings = torch.from_numpy(np.ascontiguousarray(array, dtype=array.dtype.newbyteorder("=")))
    if embeddings.ndim != 2 or embeddings.is_complex():
        raise ValueError(
            f"{name} must be real, with shape (samples, width); found {embeddings.dtype} with shape "
            f"{tuple(embeddings.shape)}."
        )
    options.check_integer(f"The width of {name}", embeddings.shape[1], 1, options.MAX_WIDTH)
    # Apple's GPUs have no float64.
    return embeddings.detach().cpu() if embeddings.is_mps else embeddings.detach()


def quantise(embeddings: Tensor) -> Tensor:
    """Scale rows to one length and round them to int16. A row that is zero, infinite or NaN becomes all zeros."""
    if embeddings.dtype in (torch.uint8, torch.int8):
        _warn_if_packed_bits(embeddings)
    count, width = embeddings.shape
    vectors = torch.empty((count, width), dtype=torch.int16, device=embeddings.device)
    step = max(1, CHUNK_VALUES * (64 if embeddings.is_cuda else 1) // width)
    for start in range(0, count, step):
        rows = embeddings[start : start + step].to(torch.float64, copy=True)
        if embeddings.dtype == torch.float64:
            # Scaling by a power of two is exact, and keeps the squares in range.
            exponent = torch.frexp(rows.abs().amax(dim=1, keepdim=True)).exponent
            rows *= torch.exp2(-exponent.clamp(min=-1000).double())
        rows /= square_root(_ordered_sum(rows * rows))
        rows *= scale(width)
        vectors[start : start + step] = rows.round_().nan_to_num_(0.0, 0.0, 0.0)
    return vectors


def square_root(values: Tensor) -> Tensor:
    """Return correctly rounded roots. On x86 processors torch's own are off in the last bit for about 1 in 70."""
    return torch.from_numpy(np.sqrt(values.cpu().numpy())).to(values.device)


def _ordered_sum(values: Tensor) -> Tensor:
    """Sum each row in a fixed order, in place. The order of `Tensor.sum` depends on the batch and the device."""
    width = values.shape[1]
    # The same memory and the same sums, but each of NumPy's steps starts several times sooner.
    folded: Any = values.numpy() if values.is_cpu and len(values) <= FEW_ROWS else values
    while width > 1:
        half = width // 2
        folded[:, :half] += folded[:, width - half : width]
        width -= half
    return values[:, :1]


def are_zero(vectors: Tensor) -> np.ndarray:
    """Return which quantised rows are all zeros, and so cannot be scored."""
    return ~np.asarray(vectors.numpy().any(axis=1) if vectors.is_cpu else vectors.any(dim=1).cpu())


def are_among(vectors: Tensor, others: Tensor) -> np.ndarray:
    """Return which quantised rows equal a row of `others`."""
    return np.isin(hashing.row_keys(vectors.cpu().numpy()), hashing.row_keys(others.cpu().numpy()))


def require_directions(vectors: Tensor, name: str, describe: Callable[[int], object] = str) -> None:
    """Refuse quantised rows that are all zeros. `describe` names a row for the message."""
    blank = np.flatnonzero(are_zero(vectors))
    if len(blank):
        first = describe(int(blank[0]))
        others = f" ({len(blank):,} rows in all)" if len(blank) > 1 else ""
        raise ValueError(
            f"{name}: row {first} is NaN, infinite or zero{others}. Such an embedding cannot be scored: check the "
            "encoder and its precision."
        )


def _warn_if_packed_bits(embeddings: Tensor) -> None:
    """Warn if bytes hold eight sign bits each. Both halves of such a byte vary alike, and those of a number do not."""
    values = embeddings[: 1 + BYTES_READ // embeddings.shape[1]].cpu().numpy().astype(int).ravel()
    # Clipped and sparse numbers pile up at zero and at the ends.
    octets = values[~np.isin(values, (0, -128, 127, 255))] & 255
    if len(octets) < 256 or len(np.unique(octets)) < 32:
        return
    high, low = (np.bincount(half, minlength=16) / len(octets) for half in (octets >> 4, octets & 15))
    if np.abs(high - low).sum() < 0.4:
        warn(
            "The embeddings look like sign bits packed eight to a byte, but each byte is scored as one number. If they "
            "are bits, unpack them first: `numpy.unpackbits(embeddings.astype('uint8'), axis=1) * 2.0 - 1`.",
            InputWarning,
        )


def quantise_checked(embeddings: Any, name: str) -> Tensor:
    """Quantise the embeddings of the argument `name`, and refuse any that is zero, infinite or NaN."""
    vectors = quantise(as_matrix(embeddings, name))
    require_directions(vectors, name)
    return vectors


def products(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """Return exact float32 dot products of quantised rows: `(..., n, d)` and `(..., k, d)` give `(..., n, k)`.

    Args:
        out: Memory of that shape, which the result may use.
    """
    device = left.device.type
    with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
        if _precision_is_lowered(left):
            # Slower than overriding the precision for a moment, but that setting is shared by all threads.
            return (left.double() @ right.double().mT).float()
        if left.is_cpu and left.ndim == 2 and left.numel() * len(right) >= LARGE_PRODUCT and _has_fast_onednn():
            return _by_onednn(left, right)
        return torch.matmul(left.float(), right.float().mT, out=out)


def _precision_is_lowered(tensor: Tensor) -> bool:
    modes = [os.environ.get(f"{prefix}_DEFAULT_FPMATH_MODE", "strict").lower() for prefix in ("ONEDNN", "DNNL")]
    return versions.matmul_is_lowered(tensor.is_cuda) or (tensor.is_cpu and modes != ["strict", "strict"])


def _by_onednn(left: Tensor, right: Tensor) -> Tensor:
    return torch.nn.functional.linear(left.float().to_mkldnn(), right.float()).to_dense()


def _has_fast_onednn() -> bool:
    onednn = torch.backends.mkldnn
    return bool(onednn.is_available() and onednn.enabled and _onednn_wins())


@cache
def _onednn_wins() -> bool:
    """Time oneDNN against `matmul`. It can be twice as fast on AMD processors, and is slower on Intel's."""
    rows = torch.ones(512, 512, dtype=torch.float32, device="cpu")
    return time_ratio(lambda: _by_onednn(rows, rows), lambda: rows @ rows.T) < 0.85


def time_ratio(first: Callable[[], object], second: Callable[[], object]) -> float:
    """Return the running time of `first` over that of `second`, each at its best of five runs."""
    seconds = [[timeit(work, number=1) for work in (first, second)] for _ in range(5)]
    return float(np.divide(*np.min(seconds, axis=0)))


def nearly_equal(vectors: Tensor, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return whether each pair of quantised rows is as close as two embeddings of one sample."""
    dots = paired_products(vectors[torch.from_numpy(first)], vectors[torch.from_numpy(second)])
    return (dots >= SAME_SAMPLE_COSINE * scale(vectors.shape[1]) ** 2).cpu().numpy()


def paired_products(left: Tensor, right: Tensor) -> Tensor:
    """Return the exact float32 dot product of each row of `left` with the same row of `right`."""
    return (left.float() * right.float()).sum(dim=-1)


def pool_templates(vectors: Tensor) -> Tensor:
    """Average quantised `(templates, samples, width)` into float32 means of unit-length embeddings.

    The sums are of integers, so the order of the samples changes nothing.
    """
    _, size, width = vectors.shape
    parts = vectors.split(max(1, POOLED_AT_ONCE // (size * width)))
    # A GPU would multiply by the reciprocal of a plain number, and round differently from a CPU.
    length = torch.tensor([size * scale(width)], dtype=torch.float64, device=vectors.device)
    return torch.cat([(part.sum(dim=1, dtype=torch.float64) / length).float() for part in parts])


def unit_vectors(vectors: Tensor) -> np.ndarray:
    """Return float32 rows of length 1 that `quantise` turns back into exactly `vectors`.

    Scaling alone could carry a large value past the next half. So every value moves outwards, or inwards, by one and
    the same step, which need not pass a half because the rows that were rounded had the right length.
    """
    units, length = np.empty(vectors.shape, dtype=np.float32), scale(vectors.shape[1])
    size = max(1, CHUNK_VALUES // vectors.shape[1])
    for start in range(0, len(vectors), size):
        rows = vectors[start : start + size].cpu().numpy().astype(np.float64)
        total, excess = np.abs(rows).sum(1, keepdims=True), (rows**2).sum(1, keepdims=True) - length**2
        signs = np.where((rows == 0) & (excess < 0), 1, np.sign(rows))
        count = np.abs(signs).sum(1, keepdims=True)
        step = (np.sqrt(total**2 - count * excess) - total) / count
        units[start : start + size] = (rows + step * signs) * (total > 0) / length
    return units

"""Different inputs that an encoder embeds alike."""

from collections.abc import Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from cove_lightning.core.encoder_match import fixed_bytes
from cove_lightning.encoders.flags import Flag

# Between unit vectors. One input moves by less than this from one batch to another.
_SAME_EMBEDDING = 1e-5


def same_embedding(first: Tensor, second: Tensor) -> Tensor:
    """Row by row, whether two embeddings are as near as those of one input."""
    unit = partial(torch.nn.functional.normalize, dim=-1)
    same: Tensor = (unit(first) - unit(second)).norm(dim=-1) < _SAME_EMBEDDING
    return same


def flags_of(embeddings: Tensor, contents: Sequence[Hashable]) -> list[list[Flag]]:
    """The flags that only the embeddings show. `contents` are equal where two inputs are the same."""
    if embeddings.is_meta:
        return [[] for _ in contents]
    embeddings = embeddings.cpu()
    flags = [[] if finite else [Flag.NOT_FINITE] for finite in embeddings.isfinite().all(dim=1).tolist()]
    units = torch.nn.functional.normalize(embeddings)
    # Equal rows are neighbours along any axis, which spares comparing every pair.
    order = (units * torch.tensor(fixed_bytes("order", units.shape[1]) - 127.5).float()).sum(dim=1).argsort()
    apart = ~(units[order].diff(dim=0).norm(dim=1) < _SAME_EMBEDDING)
    for rows in (run.tolist() for run in order.tensor_split(apart.nonzero().flatten() + 1)):
        if len({contents[row] for row in rows}) > 1:
            for row in rows:
                flags[row].append(Flag.SHARED)
    return flags

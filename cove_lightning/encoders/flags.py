"""Signs that an embedding may not stand for its input, so that different inputs could be accepted as one."""

import inspect
import warnings
from collections.abc import Collection, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from cove_lightning.core.encoder_match import fixed_bytes

# For each flag, the inputs that have it and what to change.
_MEANINGS = {
    "blank": ("Inputs that reach the model blank or silent", "They all embed alike. Mend them or leave them out."),
    "hidden": (
        "Images whose artwork vanishes into the background that their transparent parts are laid on",
        "Save them on a background that shows it.",
    ),
    "flattened": (
        "Images that lose most of their detail in 8 bits",
        "Scale their values to the full range, and save them again.",
    ),
    "squeezed": ("Images so long and thin that they are squeezed", "Crop them to their subject."),
    "cancelled": ("Clips whose channels cancel when they are mixed", "Save one channel of each."),
    "decoder": (
        "Clips whose codec is decoded slightly otherwise than when the verifier was calibrated",
        "Calibrate again with a newly loaded encoder.",
    ),
    "unscaled": ("Clips of integers that reach the model unscaled", "Give them as floats between -1 and 1."),
    "unknown": (
        "Texts that are mostly unknown to the tokenizer",
        "Such texts can share one embedding. Choose an encoder that knows their script.",
    ),
    "cut": (
        "Inputs that are cut at the model's length limit",
        "Those that differ only after the cut share one embedding. Shorten them, or choose a model that takes more.",
    ),
    "shared": (
        "Inputs of different content that share one embedding",
        "A verifier would accept them as one. Choose an encoder that tells them apart.",
    ),
    "not_finite": ("Inputs whose embedding is not finite", "Check them, and the model's weights and precision."),
}
_MOST_NAMED = 3
# Between unit vectors. One input moves by less than this from one batch to another.
_SAME_EMBEDDING = 1e-5


def messages(names: Sequence[object], flags: Sequence[Collection[str]]) -> list[str]:
    """One warning for each flag that some of the inputs have, with their number and the first few names."""
    found = []
    for flag, (inputs, advice) in _MEANINGS.items():
        if named := [str(name) for name, own in zip(names, flags, strict=True) if flag in own]:
            listed = ", ".join(named[:_MOST_NAMED]) + (", ..." if len(named) > _MOST_NAMED else "")
            found.append(f"{inputs}: {len(named):,} ({listed}). {advice}")
    return found


def warn(names: Sequence[object], flags: Sequence[Collection[str]]) -> None:
    """Give those warnings at the line that called our caller.

    `warnings.warn` shows the same words only once, which would hide every blank probe of a service but the first.
    """
    frame = inspect.currentframe()
    for _ in range(2):
        frame = frame and (frame.f_back or frame)
    file, line, module = (frame.f_code.co_filename, frame.f_lineno, frame.f_globals) if frame else (__file__, 0, {})
    for message in messages(names, flags):
        warnings.warn_explicit(message, UserWarning, file, line, module.get("__name__", __name__))


def same_embedding(first: Tensor, second: Tensor) -> Tensor:
    """Row by row, whether two embeddings are as near as those of one input."""
    unit = partial(torch.nn.functional.normalize, dim=-1)
    same: Tensor = (unit(first) - unit(second)).norm(dim=-1) < _SAME_EMBEDDING
    return same


def of_embeddings(embeddings: Tensor, contents: Sequence[Hashable]) -> list[list[str]]:
    """The flags that only the embeddings show. `contents` are equal where two inputs are the same."""
    if embeddings.is_meta:
        return [[] for _ in contents]
    embeddings = embeddings.cpu()
    flags = [[] if finite else ["not_finite"] for finite in embeddings.isfinite().all(dim=1).tolist()]
    units = torch.nn.functional.normalize(embeddings)
    # Equal rows are neighbours along any axis, which spares comparing every pair.
    order = (units * torch.tensor(fixed_bytes("order", units.shape[1]) - 127.5).float()).sum(dim=1).argsort()
    apart = ~(units[order].diff(dim=0).norm(dim=1) < _SAME_EMBEDDING)
    for rows in (run.tolist() for run in order.tensor_split(apart.nonzero().flatten() + 1)):
        if len({contents[row] for row in rows}) > 1:
            for row in rows:
                flags[row].append("shared")
    return flags

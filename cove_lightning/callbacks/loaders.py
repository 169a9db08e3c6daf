"""What the callback needs to know of a Trainer's loaders: their names, and their samplers' padding."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DistributedSampler

from cove_lightning.core.rows import Rows


def named_loaders(loaders: Any) -> dict[str, Any]:
    """The loaders in Lightning's order, by dictionary key or else by index."""
    container = getattr(loaders, "iterables", loaders)
    flat = getattr(loaders, "flattened", None)
    if isinstance(container, Mapping):
        return {str(name): loader for name, loader in container.items()}
    several = isinstance(container, list | tuple) and all(_is_loader(each) for each in container)
    return {str(index): loader for index, loader in enumerate(flat or (container if several else [container]))}


def _is_loader(candidate: Any) -> bool:
    """Tells a list of loaders from a list that is itself a loader, and so holds batches."""
    return (
        hasattr(candidate, "__iter__")
        and not isinstance(candidate, Mapping | tuple)
        and not hasattr(candidate, "shape")
    )


def key_part(name: str) -> str:
    """A name in the characters that every logger and file system takes."""
    return re.sub(r"[^A-Za-z0-9_]", "_", name)


def without_padding(batches: list[Rows], loader: Any, steps: int) -> list[Rows]:
    """One rank's batches, less the sample that a distributed sampler repeats to even out the ranks."""
    if all(batch.sample_ids is not None for batch in batches):
        return batches  # repeats are found by id
    samplers = (getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None))
    sampler = next((each for each in samplers if isinstance(each, DistributedSampler)), None)
    rows = sum(map(len, batches))
    whole = sampler is not None and steps == len(loader) and not getattr(loader.batch_sampler, "drop_last", False)
    if sampler is None or rows > len(sampler) or (whole and rows < len(sampler)):
        warnings.warn(
            "COVECallback cannot tell whether processes repeat each other's samples, which would raise the TAR: "
            "the loader has no DistributedSampler, or samples do not give one row each. Return `sample_ids` from "
            "the step.",
            stacklevel=2,
        )
        return batches
    real = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
    return batches if rows <= real else [*batches[:-1], batches[-1][range(len(batches[-1]) - 1)]]

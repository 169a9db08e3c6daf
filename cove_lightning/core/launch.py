"""Which process of a launch speaks and writes. Free of torch, so that a command knows before it loads any."""

import os
import sys


def is_first_rank() -> bool:
    """Whether this is the one process that writes: a lone one, or the first of a launch of several."""
    if has_joined_others():
        return bool(sys.modules["torch.distributed"].get_rank() == 0)
    return not later_rank_variables()


def has_joined_others() -> bool:
    """Whether this process is in a process group of several. It does not import torch to find out."""
    distributed = sys.modules.get("torch.distributed")
    return bool(
        distributed and distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
    )


def later_rank_variables() -> list[str]:
    """The environment variables by which a launcher says that this process is not its first.

    Anyone's shell may have a RANK, so one counts only beside a number of processes that has room for it.
    """
    sizes = dict.fromkeys(("RANK", "LOCAL_RANK", "NODE_RANK"), "WORLD_SIZE") | {"SLURM_PROCID": "SLURM_NTASKS"}
    names = [name for name, size in sizes.items() if 0 < _number(name) < _number(size)]
    # Nodes that are started by hand need only the first one's address.
    if _number("NODE_RANK") and "MASTER_ADDR" in os.environ and "WORLD_SIZE" not in os.environ:
        names.append("NODE_RANK")
    return names


def _number(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0

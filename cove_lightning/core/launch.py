"""Which process of a distributed launch prints and writes. A command asks this before it imports torch."""

import os
import sys


def is_first_rank() -> bool:
    """Return whether this process is the only one, or the first of a distributed launch."""
    if has_joined_others():
        return bool(sys.modules["torch.distributed"].get_rank() == 0)
    return not later_rank_variables()


def has_joined_others() -> bool:
    """Return whether this process is in a process group with others, without importing torch."""
    distributed = sys.modules.get("torch.distributed")
    return bool(
        distributed and distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
    )


def later_rank_variables() -> list[str]:
    """List the environment variables which say that this process is not the first of its launch.

    A stray RANK may be set in any shell, so a rank counts only if it is under the number of processes set beside it.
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

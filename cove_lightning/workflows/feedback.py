"""How a workflow tells of its progress, and which process speaks."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def is_first_rank() -> bool:
    """Whether this is the one process that writes, under any launcher that Lightning knows."""
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))


class Feedback:
    """It is silent. The commands pass one that prints."""

    def say(self, message: str) -> None:
        """Tell of something that is not a result."""

    def in_callers_terms(self, message: str) -> str:
        """A message that will be stored, with its options spelled as the caller spells them."""
        return message

    @contextmanager
    def progress(self, label: str, total: int) -> Iterator[Callable[[int], None]]:
        """A function that counts finished work."""
        yield lambda count: None


SILENT = Feedback()

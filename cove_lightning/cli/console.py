"""What the commands print. Results go to standard output and all else to standard error, from the first rank only."""

import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

from cove_lightning.render.blocks import Block, printable

_OPTION = re.compile(r'`([a-z_]+)(?:="?([^`"]+)"?)?`')
PROGRESS_SECONDS = 10


def is_first_rank() -> bool:
    """Whether this is the one process that writes, under any launcher that Lightning knows."""
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))


def as_flags(message: str) -> str:
    """A message with the Python options that it names written as flags.

    >>> as_flags("Set `num_calibration=44`, or `check_counts=False`.")
    'Set --num-calibration 44, or --no-check-counts.'
    """

    def flag(match: re.Match[str]) -> str:
        name = match[1].replace("_", "-")
        return {None: f"--{name}", "True": f"--{name}", "False": f"--no-{name}"}.get(match[2], f"--{name} {match[2]}")

    return _OPTION.sub(flag, message)


def say(message: str, *, every_rank: bool = False) -> None:
    """Tell the user something that is not a result."""
    if every_rank or is_first_rank():
        print("\n".join(map(printable, as_flags(message).split("\n"))), file=sys.stderr, flush=True)


def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    """A warning without its source line."""
    say(f"Warning: {message}")


def show(result: Any) -> None:
    """Print blocks, a report or a comparison."""
    from rich.console import Console

    from cove_lightning.render import terminal

    blocks: list[Block] | None = result if isinstance(result, list) else None
    Console(width=None if sys.stdout.isatty() else 110).print(result if blocks is None else terminal.to_rich(blocks))


class Progress:
    """A bar in a terminal, and in a log an occasional line."""

    def __init__(self, label: str, total: int) -> None:
        from tqdm import tqdm

        self._label, self._total, self._done, self._said = label, total, 0, time.monotonic()
        self._bar = tqdm(desc=label, total=total, leave=False, disable=None if is_first_rank() else True)

    def advance(self, count: int) -> None:
        """Count finished work."""
        self._done = min(self._done + count, self._total)
        self._bar.update(self._done - self._bar.n)
        if self._bar.disable and time.monotonic() - self._said > PROGRESS_SECONDS:
            self._said = time.monotonic()
            say(f"{self._label}: {self._done:,} of {self._total:,}")

    def close(self) -> None:
        """Take the bar away."""
        self._bar.close()


def track_draws(draws: range) -> Iterable[int]:
    """The draws, with progress shown."""

    def tracked() -> Iterator[int]:
        progress = Progress("Draws", len(draws))
        for draw in draws:
            yield draw
            progress.advance(1)
        progress.close()

    return tracked()

"""What the commands print. Results go to standard output and all else to standard error, from the first rank only."""

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from cove_lightning.render.blocks import Block, printable
from cove_lightning.workflows.feedback import Feedback, is_first_rank

_OPTION = re.compile(r'`([a-z_]+)(?:="?([^`"]+)"?)?`')
PROGRESS_SECONDS = 10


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


class _Printed(Feedback):
    """Progress is a bar in a terminal, and in a log an occasional line."""

    def say(self, message: str) -> None:
        say(message)

    def in_callers_terms(self, message: str) -> str:
        return as_flags(message)

    @contextmanager
    def progress(self, label: str, total: int) -> Iterator[Callable[[int], None]]:
        from tqdm import tqdm

        done, said = 0, time.monotonic()

        def advance(count: int) -> None:
            nonlocal done, said
            done = min(done + count, total)
            bar.update(done - bar.n)
            if bar.disable and time.monotonic() - said > PROGRESS_SECONDS:
                said = time.monotonic()
                say(f"{label}: {done:,} of {total:,}")

        with tqdm(desc=label, total=total, leave=False, disable=None if is_first_rank() else True) as bar:
            yield advance


FEEDBACK = _Printed()

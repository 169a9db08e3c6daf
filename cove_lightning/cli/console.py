"""What the commands print. Results go to standard output and all else to standard error, from the first rank only."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, TextIO

from cove_lightning.core.feedback import Feedback
from cove_lightning.core.launch import is_first_rank
from cove_lightning.report.render.elements import Block, printable

_OPTION = re.compile(r'`([a-z_]+)(?:="?([^`"]+)"?)?`')
# Python takes these as arrays, and the commands as columns of a table.
_COLUMNS = {"identities": "identity", "groups": "group", "sides": "side", "sessions": "session"}
PROGRESS_SECONDS = 10


class Stopped(KeyboardInterrupt):
    """A signal asked the command to end. Libraries clean up after it as they do after Ctrl-C."""


@dataclass
class Running:
    """The command that is running, and the signals that it has had."""

    command: str | None = None
    signals: list[int] = field(default_factory=list)

    def raise_if_stopped(self) -> None:
        """Stop again, in case a library swallowed the first exception."""
        if self.signals:
            raise Stopped


RUNNING = Running()


@cache
def _flags(command: str | None) -> frozenset[str]:
    from cove_lightning.cli.parser import COMMANDS, parser_of

    parsers = map(parser_of, [command] if command in COMMANDS else COMMANDS)
    return frozenset(flag for parser in parsers for flag in parser.flags)


def as_flags(message: str) -> str:
    """A message with the Python options that it names written as flags, or as words if the command has no such flag.

    >>> as_flags("Set `num_calibration=44`, or `check_counts=False`.")
    'Set --num-calibration 44, or --no-check-counts.'
    >>> as_flags("Give `sessions`, and check that `sample_ids` are unique.")
    'Give --session-column, and check that sample ids are unique.'
    >>> as_flags("Give `image_size=(256, 128)`.")
    'Give --image-size 256 128.'
    """

    def flag(match: re.Match[str]) -> str:
        name, value, known = match[1], match[2], _flags(RUNNING.command)
        own = f"--{'no-' * (value == 'False')}{name.replace('_', '-')}"
        if own in known and value and value.startswith("("):
            return f"{own} {value.strip('()').replace(',', '')}"
        if own in known:
            return own if value in (None, "True", "False") else f"{own} {value}"
        if value is None and (column := f"--{_COLUMNS.get(name)}-column") in known:
            return column
        return name.replace("_", " ") + ("" if value is None else f" = {value}")

    return _OPTION.sub(flag, message)


def say(message: str, *, every_rank: bool = False) -> None:
    """Tell the user something that is not a result."""
    if every_rank or is_first_rank():
        try:
            print("\n".join(map(printable, as_flags(message).split("\n"))), file=sys.stderr, flush=True)
        except BrokenPipeError:
            discard(sys.stderr)


def discard(stream: TextIO) -> None:
    """Drop what a stream with no reader still holds, or Python would fail on it at exit and change the exit code."""
    with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())


def warn_of_idle(options: Any, names: Iterable[str], when: str) -> None:
    """Warn of each of these options that was changed from its default, although it does nothing."""
    defaults = {each.name: each.default for each in fields(options)}
    for name in names:
        value = getattr(options, name)
        if (tuple(value) if isinstance(value, list) else value) != defaults[name]:
            say(f"Warning: `{name}` has no effect {when}.")


def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    """A warning without its source line."""
    say(f"Warning: {message}")


def show(result: Any) -> None:
    """Print blocks, a report or a comparison."""
    from rich.console import Console

    from cove_lightning.report.render import terminal

    class Plain(Console):
        def on_broken_pipe(self) -> None:
            raise BrokenPipeError  # rich would exit with 1, which scripts read as a rejection

    blocks: list[Block] | None = result if isinstance(result, list) else None
    Plain(width=None if sys.stdout.isatty() else 110).print(result if blocks is None else terminal.to_rich(blocks))


class _Printed(Feedback):
    """Progress is a bar in a terminal, and in a log an occasional line."""

    def say(self, message: str) -> None:
        RUNNING.raise_if_stopped()
        say(message)

    @contextmanager
    def progress(self, label: str, total: int) -> Iterator[Callable[[int], None]]:
        from tqdm import tqdm

        done, said = 0, time.monotonic()

        def advance(count: int) -> None:
            nonlocal done, said
            RUNNING.raise_if_stopped()
            done = min(done + count, total)
            bar.update(done - bar.n)
            if bar.disable and time.monotonic() - said > PROGRESS_SECONDS:
                said = time.monotonic()
                say(f"{label}: {done:,} of {total:,}")

        with tqdm(desc=label, total=total, leave=False, disable=None if is_first_rank() else True) as bar:
            yield advance


FEEDBACK = _Printed()

"""The entry point: picks the command, and turns a failure or a signal into one message and an exit code."""

import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from cove_lightning.cli import console
from cove_lightning.core import feedback, launch

ERROR, INTERRUPTED, CLOSED_PIPE, TERMINATED = 2, 130, 141, 143


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code."""
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    running = console.RUNNING = console.Running(command)
    try:
        with _stoppable(running):
            try:
                code = _run(command, rest)
            finally:
                if sys.stdout:
                    sys.stdout.flush()
            running.raise_if_stopped()
        return code
    except BaseException as error:  # a library may turn an interrupt into any other exception
        return _failed(error, running.signals)
    finally:
        console.RUNNING = console.Running()


def _run(command: str, rest: list[str]) -> int:
    # Imported here, where a signal is already handled.
    from importlib.metadata import version

    from cove_lightning.cli.parser import COMMANDS, parse

    if command in ("-h", "--help"):
        listing = "".join(
            f"  {name:<10} {each.description.split('. ')[0].rstrip('.')}.\n" for name, each in COMMANDS.items()
        )
        print(
            f"usage: cove COMMAND [options]\n\nTAR at a guaranteed false-accept rate.\n\n{listing}\nRun cove COMMAND "
            "--help for its options."
        )
        return 0
    if command == "--version":
        print(f"cove-lightning {version('cove-lightning')}")
        return 0
    with warnings.catch_warnings(), _without_stray_ranks(), feedback.use_listener(console.FEEDBACK):
        warnings.showwarning = console.show_warning
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
        options = parse(command, rest, console.show_warning)
        module = import_module(f"cove_lightning.cli.{command}")
        console.RUNNING.raise_if_stopped()
        code: int = module.run(options)
        if not launch.has_joined_others() and (names := launch.later_rank_variables()):
            console.say(
                f"By {' and '.join(names)}, this process is one of several, and leaves the result to the first. If it "
                f"runs alone, unset {' and '.join(names)}.",
                every_rank=True,
            )
        return code


@contextmanager
def _without_stray_ranks() -> Iterator[None]:
    """Hide ranks that no launcher set. Lightning would start no other process, and wait for them all the same."""
    is_launched = any(name in os.environ for name in ("MASTER_ADDR", "WORLD_SIZE"))
    stray = [name for name in ("LOCAL_RANK", "NODE_RANK") if name in os.environ and not is_launched]
    hidden = {name: os.environ.pop(name) for name in stray}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _failed(error: BaseException, signals: Sequence[int]) -> int:
    if isinstance(error, BrokenPipeError):
        try:
            sys.stdout.flush()
        except BrokenPipeError:
            console.discard(sys.stdout)
    if signals or isinstance(error, KeyboardInterrupt):
        terminated = signal.SIGTERM in signals[:1]
        console.say(f"{'Stopped by SIGTERM' if terminated else 'Interrupted'}. Finished embeddings are kept.")
        return TERMINATED if terminated else INTERRUPTED
    if isinstance(error, BrokenPipeError):
        console.say("Stopped: the pipe was closed before everything was written.")
        return CLOSED_PIPE
    if not isinstance(error, Exception) or os.environ.get("COVE_DEBUG"):
        raise error
    # An uncaught one would exit with 1, which scripts read as a rejection.
    expected = isinstance(error, ValueError | OSError)
    console.say(f"Error: {error}" if expected else f"Error: {error!r}. Set COVE_DEBUG=1 to see where.", every_rank=True)
    return ERROR


@contextmanager
def _stoppable(running: console.Running) -> Iterator[None]:
    """Turn SIGINT and SIGTERM into an exception, and afterwards put back the handlers that were there."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    report_unraisable, ending = sys.unraisablehook, False

    def stop(number: int, _: Any) -> None:
        running.signals.append(number)
        if not ending:
            raise console.Stopped

    def unraisable(event: Any) -> None:
        if not isinstance(event.exc_value, console.Stopped):  # one in a finaliser is raised again at the next step
            report_unraisable(event)

    try:
        sys.unraisablehook = unraisable
        for number, handler in handlers.items():
            if handler not in (None, signal.SIG_IGN):  # a shell has its background jobs ignore Ctrl-C
                signal.signal(number, stop)
        yield
    finally:
        ending, sys.unraisablehook = True, report_unraisable
        for number, handler in handlers.items():
            if handler is not None:
                signal.signal(number, handler)

"""The entry point: picks the command, and turns a failure into one message."""

import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from cove_lightning.cli import console
from cove_lightning.cli.parser import COMMANDS, parse

ERROR, INTERRUPTED = 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code."""
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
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
    try:
        with warnings.catch_warnings():
            warnings.showwarning = console.show_warning
            options = parse(command, rest)
            code: int = import_module(f"cove_lightning.cli.{command}").run(options)
            return code
    except KeyboardInterrupt:
        console.say("Interrupted. Finished embeddings are kept.")
        return INTERRUPTED
    except Exception as error:  # an uncaught one would exit with 1, which scripts read as a rejection
        if os.environ.get("COVE_DEBUG"):
            raise
        expected = isinstance(error, ValueError | OSError)
        console.say(
            f"Error: {error}" if expected else f"Error: {error!r}. Set COVE_DEBUG=1 to see where.", every_rank=True
        )
        return ERROR

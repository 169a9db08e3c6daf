"""The entry point: picks the command, and turns a failure into one message."""

import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from cove_lightning.cli import console
from cove_lightning.cli.parser import command_parsers

ERROR, INTERRUPTED = 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code."""
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    parsers = command_parsers()
    if command in ("-h", "--help"):
        listing = "".join(
            f"  {name:<10} {str(parser.description).split('. ')[0].rstrip('.')}.\n" for name, parser in parsers.items()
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
            if command not in parsers:
                raise ValueError(f"{command} is not a command. The commands are {', '.join(parsers)}.")
            parsers[command].require_single_lists(rest)
            chosen = parsers[command].parse_args(rest).as_dict()
            code: int = import_module(f"cove_lightning.cli.{command}").run(chosen)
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

"""`cove compare`."""

from pathlib import Path

from cove_lightning.cli import console
from cove_lightning.cli.parser import Compare
from cove_lightning.workflows.comparing import compare_runs


def run(options: Compare) -> int:
    """Show the comparison."""
    output = Path(options.output).expanduser()
    if comparison := compare_runs(options.planned, options.scores, options.top_k, output, console.FEEDBACK):
        console.show(comparison)
        console.say(f"Saved {output / 'comparison.html'}, and each report in a folder beside it.")
    return 0

"""`cove evaluate`."""

from pathlib import Path

from cove_lightning.cli import console
from cove_lightning.cli.parser import Evaluate
from cove_lightning.workflows.evaluating import evaluate_runs, summary_of


def run(options: Evaluate) -> int:
    """Show each report, and then the table of them all."""
    output, saved = Path(options.output).expanduser(), []
    for each in evaluate_runs(options.planned, output, console.FEEDBACK):
        console.show(each.report)
        console.say(f"Saved {each.folder / 'report.html'}, with report.json and the plots.")
        saved.append(each)
    if summary := summary_of(saved):
        console.show(summary)
    return 0

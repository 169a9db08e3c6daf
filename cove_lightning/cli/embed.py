"""`cove embed`."""

from cove_lightning.cli import console
from cove_lightning.workflows.entry_requests import Exporting
from cove_lightning.workflows.exporting import export


def run(options: Exporting) -> int:
    """Save the embeddings, and say what the file holds."""
    if done := export(options, console.FEEDBACK):
        count, labels = done
        beside = ", ".join(labels).replace("_", " ") or "no labels"
        console.say(f"Saved {count:,} embeddings in {options.output}, with {beside}.")
    return 0

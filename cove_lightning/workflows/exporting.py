"""Saving the embeddings of some data, with its labels and its encoder."""

from pathlib import Path

from cove_lightning.core.encoder_match import has_two_prompts
from cove_lightning.metrics import saved_rows
from cove_lightning.storage import files
from cove_lightning.workflows.entries import Opened, require_other_file, require_use_of_model
from cove_lightning.workflows.entry_requests import Exporting
from cove_lightning.workflows.feedback import SILENT, Feedback, is_first_rank


def export(request: Exporting, feedback: Feedback = SILENT) -> tuple[int, list[str]] | None:
    """Write the npz file, and return its number of rows and the labels in it. Only the first rank gets the result."""
    output, reading = Path(request.output).expanduser(), request.embedding.reading
    if output.suffix.lower() != ".npz":
        raise ValueError(f"`output` must end in .npz, or no command would read it. Found {output}.")
    files.require_file(output)
    require_other_file(output, [request.data, reading.labels])
    source = Opened(request.data, request.embedding, unrounded=True)
    require_use_of_model([source], request.embedding)
    source.select(reading)
    source.embed(request.side, None, feedback)
    if not is_first_rank():
        return None

    found, entries = source.load_and_warn(), source.entries
    known = {"sample_ids": entries.ids and entries.names} | entries.labels
    if "identities" not in known and entries.ids and entries.ids != entries.names:
        known["identities"] = entries.ids  # as when the table itself is enrolled
    if request.side and has_two_prompts(found.encoder):  # so that they cannot be used as the other side's
        known["sides"] = [request.side] * len(entries.names)
    labels = {name: [each[row] for row in found.rows] for name, each in known.items() if each}
    matrix = found.unrounded if found.unrounded.element_size() > 2 else found.unrounded.float()  # NumPy has no bfloat16
    files.write_file(output, saved_rows.to_npz(matrix.numpy(), labels, found.encoder, found.flags))
    return len(found.rows), list(labels)

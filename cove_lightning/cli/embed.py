"""`cove embed`."""

from cove_lightning.cli import console, preparing
from cove_lightning.cli.requests import Embedding
from cove_lightning.core.feedback import counted
from cove_lightning.core.provenance import provenance_of
from cove_lightning.data.choices import Naming
from cove_lightning.data.loaded import require_npz
from cove_lightning.data.reading import read_source
from cove_lightning.storage import files


def run(options: Embedding) -> int:
    """Save the embeddings, and say what the file holds."""
    choices = options.preparation.reading
    files.require_file(require_npz(options.output), [options.data, choices.labels])
    source = read_source(options.data, choices, Naming.ANY)
    if loaded := preparing.embedded({"data": source}, options.preparation, data=options.side):
        saved = loaded["data"]
        provenance_of(saved).warn()
        saved.save(options.output)
        beside = ", ".join(name for name in saved if name != "embeddings").replace("_", " ") or "no labels"
        console.say(f"Saved {counted(len(saved['embeddings']), 'embedding')} in {options.output}, with {beside}.")
    return 0

"""A user's checkpoint, read as weights only, so that none of its code runs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from cove_lightning.storage import stand_ins


def read_checkpoint(path: Path) -> Mapping[str, Any]:
    """All that a Lightning checkpoint or a file of weights holds. Other classes than torch's become empty stand-ins."""
    if not path.is_file():
        raise ValueError(f"The checkpoint {path} is not a file. Check `checkpoint`.")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(stand_ins.for_checkpoint(path)):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # a damaged archive or pickle raises all sorts
        raise ValueError(
            f"{path} cannot be read as weights only: it is damaged, or holds objects that would have to run. Save the "
            "module's state_dict() with torch.save, and give that file."
        ) from error
    return content if isinstance(content, Mapping) else {}

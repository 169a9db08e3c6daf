"""Where a command's work runs. Apart from `embedding`, so that saved embeddings are scored without Lightning."""

from collections.abc import Mapping
from typing import Any

import torch


def uses_cuda(chosen: Mapping[str, Any]) -> bool:
    """Whether there is a CUDA GPU, and `--accelerator` allows it."""
    return chosen["accelerator"] != "cpu" and torch.cuda.is_available()

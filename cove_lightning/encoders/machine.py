"""Where embedding runs. Free of torch, so that the parser can build its flags from it."""

import re
from dataclasses import dataclass

from cove_lightning.core.options import Options, integer_check, option


@dataclass(frozen=True, kw_only=True)
class Machine(Options):
    """Where embedding runs. None of this changes a result.

    Attributes:
        add_to_cache: Write new embeddings to the cache. Otherwise it is only read. Each command decides this itself.
    """

    batch_size: int | None = option(
        None, "samples embedded at once (default: 32 on a CUDA GPU, else 16)", integer_check(1)
    )
    accelerator: str = option("auto", "Lightning's accelerator: cpu, gpu, mps or auto")
    devices: int | str = option("1", "a number of GPUs or CPU processes, a list such as 0,2, or auto")
    num_nodes: int = option(1, "machines that take part", integer_check(1))
    strategy: str = option("auto", "Lightning's strategy", choices=("auto", "ddp"))
    num_workers: int | None = option(
        None,
        "decoding processes for each device (default: spare cores, 8 at most; 0 on macOS and Windows)",
        integer_check(0),
    )
    cache_dir: str | None = option(None, "where embeddings are kept (default: in the Hugging Face cache)")
    add_to_cache: bool = True

    @property
    def uses_cuda(self) -> bool:
        """Whether there is a CUDA GPU, and the accelerator allows it."""
        import torch

        return self.accelerator != "cpu" and torch.cuda.is_available()

    @property
    def scoring_device(self) -> str:
        """The device to score on: the first CUDA GPU of those that embed, or else the CPU."""
        if not self.uses_cuda:
            return "cpu"
        # As in Lightning, a list names the cards, and a lone number says how many to take from the first on.
        is_list = not isinstance(self.devices, int | str) or "," in str(self.devices)
        cards = re.findall(r"\d+", str(self.devices)) if is_list else []
        return f"cuda:{int(cards[0]) if cards else 0}"

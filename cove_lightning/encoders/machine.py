"""Where embedding runs. Free of torch, so that the parser can build its flags from it."""

from dataclasses import dataclass

from cove_lightning.core.declarations import Options, option, whole


@dataclass(frozen=True, kw_only=True)
class Machine(Options):
    """Where embedding runs. None of this changes a result."""

    batch_size: int | None = option(None, "samples embedded at once (default: 32 on a CUDA GPU, else 16)", whole(1))
    accelerator: str = option("auto", "Lightning's: cpu, gpu, mps or auto")
    devices: int | str = option("1", "a number of GPUs or CPU processes, a list such as 0,2, or auto")
    num_nodes: int = option(1, "machines that take part", whole(1))
    strategy: str = option("auto", "Lightning's", choices=("auto", "ddp"))
    num_workers: int | None = option(
        None, "decoding processes for each device (default: spare cores, 8 at most)", whole(0)
    )
    cache_dir: str | None = option(None, "where embeddings are kept (default: in the Hugging Face cache)")

    @property
    def uses_cuda(self) -> bool:
        """Whether there is a CUDA GPU, and the accelerator allows it."""
        import torch

        return self.accelerator != "cpu" and torch.cuda.is_available()

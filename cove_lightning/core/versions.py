"""All that differs between the versions of our libraries. `make test-floors` runs the tests on the oldest."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def matmul_is_lowered(cuda: bool) -> bool:
    """Return whether torch may round the inputs of a float32 product."""
    return matmul_precision(cuda) not in ("none", "ieee")


def matmul_precision(cuda: bool) -> str:
    """Return the precision of float32 products: `tf32` or `bf16` if lowered, and else `ieee` or `none`."""
    import torch

    backend = torch.backends.cuda if cuda else torch.backends.mkldnn
    # Since torch 2.9 each backend has a setting, and the older getter raises once one of those has been used.
    setting = getattr(getattr(backend, "matmul", None), "fp32_precision", None)
    return setting or {"highest": "ieee", "high": "tf32", "medium": "bf16"}[torch.get_float32_matmul_precision()]


@contextmanager
def default_device(device: "torch.device") -> Iterator[None]:
    """Override a default device. In torch 2.7 the outer of two nested device contexts wins, so that one is changed."""
    from torch.overrides import _get_current_function_mode_stack
    from torch.utils._device import DeviceContext

    outer = [each for each in _get_current_function_mode_stack() if isinstance(each, DeviceContext)]
    if not outer or hasattr(outer[-1], "prev_mode"):
        with device:
            yield
        return
    before, outer[-1].device = outer[-1].device, device
    try:
        yield
    finally:
        outer[-1].device = before


def hub_connection_errors() -> tuple[type[Exception], ...]:
    """Return the errors that the Hub's client raises on no answer. It has used three HTTP libraries."""
    errors: list[type[Exception]] = []
    for library, names in (
        ("httpx2", "TransportError"),
        ("httpx", "TransportError"),
        ("requests", "ConnectionError Timeout"),
    ):
        with suppress(ImportError):
            errors += [getattr(import_module(library), name) for name in names.split()]
    return tuple(errors)


def is_absent_from_hub(error: BaseException) -> bool:
    """Return whether the Hub answered that it has no such file, as opposed to not answering."""
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    return isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError)


def is_missing_vocabulary(error: TypeError) -> bool:
    """Return whether this is the error that transformers 4 raises when a tokenizer's files are missing."""
    return "NoneType" in str(error) or str(error) == "not a string"


def hide_loading_bars() -> None:
    """Hide the progress bar that transformers 5 shows while it loads weights. Downloads keep theirs."""
    import transformers

    if hasattr(transformers.logging, "set_tqdm_hook"):
        transformers.logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True}))

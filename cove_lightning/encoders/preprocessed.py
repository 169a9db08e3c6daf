"""Batches that a user has preprocessed already: telling them from raw inputs, checking them, and cutting them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from lightning_utilities import apply_to_collection
from torch import Tensor

from cove_lightning.core.devices import CPU
from cove_lightning.encoders.backbone import Backbone
from cove_lightning.encoders.fingerprint import fixed_inputs
from cove_lightning.encoders.modes import PrivateRandomness, new_tensors_on
from cove_lightning.encoders.preprocessor import digest_of

# Tokenizers differ in whether they give it, and a single text has only zeros there.
_OPTIONAL = {"token_type_ids"}
# Libraries round a resized image's pixels differently.
_RESIZING_NOISE = 0.015
_TRIALS_OF_RANDOMNESS = 4


def is_preprocessed(inputs: Any) -> bool:
    """Whether inputs are a tensor with a row for each sample, a mapping of those, or `Encoder.preprocess`'s parts."""
    if isinstance(inputs, Mapping):
        return any(map(_is_batch, inputs.values()))
    return _is_batch(inputs) or is_in_parts(inputs)


def is_in_parts(inputs: Any) -> bool:
    """Whether a batch is a list of parts with their `rows`, as inputs of unequal shape are."""
    return isinstance(inputs, list) and bool(inputs) and isinstance(inputs[0], Mapping) and "rows" in inputs[0]


def checked(inputs: Any, examples: Sequence[Any]) -> Any:
    """Return a batch as the model takes it. Refuse one that is unlike the encoder's own, from `examples_of`."""
    if is_in_parts(inputs) or not examples:
        return inputs
    own = examples[0]
    if isinstance(inputs, Mapping) and isinstance(own, Tensor) and set(inputs) == {"pixel_values"}:
        inputs = inputs["pixel_values"]  # as an image processor gives it
    if isinstance(inputs, Mapping) and isinstance(own, Mapping):
        fits = _tensor_keys(inputs) == _tensor_keys(own)
        inputs = dict(inputs)
    elif isinstance(inputs, Tensor) and all(isinstance(each, Tensor) for each in examples):
        has_one_shape = len({each.shape for each in examples}) == 1
        fits = inputs.shape[1:] == own.shape[1:] if has_one_shape else inputs.ndim == own.ndim
        fits &= inputs.is_floating_point() == own.is_floating_point()
    else:
        fits = False
    if not fits:
        raise ValueError(
            f"This batch is {_form_of(inputs)}, but the encoder's own preprocessing gives {_form_of(own)}. Give raw "
            "inputs, or load the encoder with the preprocessing that made the batch, as `transform` or `image_size`."
        )
    return inputs


def is_own_transform(transform: Callable[[Any], Any], backbone: Backbone) -> bool | None:
    """Whether a transform gives the tensors that the encoder's own does. It is None if it gives no tensors."""
    if transform is backbone.steps.transform:
        return True
    for image in fixed_inputs(backbone.recipe):
        theirs = None
        with suppress(Exception):  # it may take other arguments than an image
            theirs = transform(image)
        if not isinstance(theirs, Tensor):
            return None
        own = backbone.steps.transform(image)
        if not isinstance(own, Tensor) or (own.shape, own.dtype) != (theirs.shape, theirs.dtype):
            return False
        if (own.float() - theirs.float()).norm() > _RESIZING_NOISE * own.float().norm():
            return False
    return True


def is_random(backbone: Backbone) -> bool:
    """Whether a transform gives one input other tensors from call to call, as one for training does."""
    passes = []
    for seed in range(_TRIALS_OF_RANDOMNESS):
        with suppress(Exception), PrivateRandomness(seed):
            steps = backbone.steps
            passes.append(digest_of([steps.collate([steps.transform(each)]) for each in fixed_inputs(backbone.recipe)]))
    return len(set(passes)) > 1


def in_slices(inputs: Any, size: int) -> Iterator[Any]:
    """Yield a batch in slices of at most `size` samples. One in parts stays whole."""
    if is_in_parts(inputs):
        yield inputs
        return
    count = len(next(filter(_is_batch, inputs.values())) if isinstance(inputs, Mapping) else inputs)
    if not count:
        raise ValueError("embed takes a batch with at least one sample.")
    for start in range(0, count, size):
        yield apply_to_collection(inputs, Tensor, _rows, slice(start, start + size), count)


def _rows(values: Tensor, rows: slice, count: int) -> Tensor:
    return values[rows] if values.shape[:1] == (count,) else values


def _is_batch(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim >= 2


def _tensor_keys(inputs: Mapping[str, Any]) -> set[str]:
    return {key for key, value in inputs.items() if isinstance(value, Tensor)} - _OPTIONAL


def examples_of(backbone: Backbone) -> list[Any]:
    """Return batches of one fixed input each, or none if a user's transform takes only what it was written for."""
    steps = backbone.steps
    with suppress(Exception), new_tensors_on(CPU), PrivateRandomness(seed=0):
        return [steps.collate([steps.transform(each)]) for each in fixed_inputs(backbone.recipe)]
    return []


def _form_of(inputs: Any) -> str:
    if isinstance(inputs, Tensor):
        return f"{inputs.dtype} of shape (batch, {', '.join(map(str, inputs.shape[1:]))})"
    return f"a mapping of {', '.join(sorted(_tensor_keys(inputs)))}" if isinstance(inputs, Mapping) else "no tensor"

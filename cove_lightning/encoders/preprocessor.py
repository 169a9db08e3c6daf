"""`Preprocessor`: from sources to a batch, one input at a time so that only one is ever held at its full size."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cove_lightning.core import encoder_match
from cove_lightning.core.devices import CPU
from cove_lightning.core.doubts import Doubt, warn_about
from cove_lightning.core.encoder_match import fixed_bytes
from cove_lightning.core.rows import HEADERS, check_side
from cove_lightning.encoders.backbone import Backbone, Recipe, Steps
from cove_lightning.encoders.inputs.decoded import Decoded
from cove_lightning.encoders.inputs.texts import decode_text
from cove_lightning.encoders.modes import PrivateRandomness, new_tensors_on

# A speech model's memory grows with the square of a clip's length.
WINDOW_SECONDS = 30
_MOST_SHOWN = 10
# From a transform, these point to a mistake in its code. Any other error is its refusal of one sample.
_MISTAKES = (ArithmeticError, AttributeError, ImportError, NameError, TypeError)
_TRIAL_SIDE = 224
_MOST_TRIAL_ASPECT = 8


class UnreadableError(ValueError):
    """One or more inputs cannot be decoded, or the transform refuses them.

    Attributes:
        lines: A message for each of them, which names it.
        reason: Why the first cannot, without its name.
    """

    lines: Sequence[str] = ()
    reason = ""

    @classmethod
    def of(cls, lines: Sequence[str], reason: str) -> "UnreadableError":
        """The error whose text has the first few messages, and the number of all."""
        count = [f"Unreadable samples: {len(lines):,}."] if len(lines) > 1 else []
        error = cls("\n".join([*lines[:_MOST_SHOWN], *count]))
        error.lines = lines
        error.reason = reason
        return error


@dataclass
class Batch:
    """What `forward` takes for the `rows` that could be read, what is known of those, and why others could not.

    Attributes:
        contents: For each row, a key that is equal where two inputs are the same.
        keys: If they were asked for, keys that are equal where two inputs reach the model as the same.
    """

    inputs: Any = None
    rows: list[int] = field(default_factory=list)
    names: list[object] = field(default_factory=list)
    doubts: list[list[Doubt]] = field(default_factory=list)
    contents: list[Hashable] = field(default_factory=list)
    keys: list[Hashable] = field(default_factory=list)
    unreadable: dict[int, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Preprocessor:
    """The steps before the model. Loader workers get this, and no weights.

    Args:
        window: A clip with more samples than this is embedded in windows.
        cut_after: A clip with more samples than this is cut by the model.
        sides: The steps of each side, where their prompts differ.
    """

    decode: Callable[[Any], Decoded]
    steps: Steps
    is_image: bool = False
    window: int | None = None
    cut_after: int | None = None
    sides: dict[str, "Preprocessor"] = field(default_factory=dict)
    _crops_by_shape: dict[tuple[int, int], bool] = field(default_factory=dict)

    @classmethod
    def of(cls, backbone: Backbone, decoding: int) -> "Preprocessor":
        """A model's steps under one version of the decoding."""
        recipe, steps = backbone.recipe, backbone.steps
        if recipe.modality == "text":
            sides = {side: cls.of(backbone.of_side(side), decoding) for side in backbone.side_steps}
            decode_own = partial(decode_text, check=steps.check_tokens, keyed=not steps.alike_by_design)
            return cls(decode_own, steps, sides=sides)
        if recipe.modality == "image":
            from cove_lightning.encoders.inputs.images import decode_image

            return cls(partial(decode_image, decoding=decoding), steps, is_image=True)
        from cove_lightning.encoders.inputs.clips import decode_clip

        decode = partial(decode_clip, rate=recipe.sampling_rate, shortest=recipe.shortest_clip, decoding=decoding)
        # The embedding of a user's own module may be one that cannot be averaged over windows.
        if decoding == 1 or recipe.is_own:
            return cls(decode, steps, cut_after=_most_samples(recipe))
        window = WINDOW_SECONDS * recipe.sampling_rate
        return cls(decode, steps, window=min(window, _most_samples(recipe) or window))

    def read(self, source: Any, name: object) -> Decoded:
        """One decoded input, or a ValueError that names it."""
        try:
            decoded = self.decode(source)
        except Exception as error:  # decoders raise all sorts on damaged files
            if is_out_of_memory(error):
                raise MemoryError(f"Memory ran out while reading {name}. Free some, or use fewer workers.") from error
            reason = getattr(error, "strerror", None) or str(error).rstrip(".")
            raise UnreadableError.of([cannot_read(name, reason)], reason) from error
        if self.cut_after and len(decoded.value) > self.cut_after:
            decoded.doubts.append(Doubt.CUT)
        return decoded

    def unreadable_among(self, named: Iterable[tuple[Any, object]]) -> Iterator[str]:
        """A message for each of the named sources that cannot be read."""
        for each in named:
            try:
                self.batch([each])
            except UnreadableError as error:
                yield from error.lines

    def batch(self, named: Iterable[tuple[Any, object]], *, skip: bool = False, with_keys: bool = False) -> Batch:
        """Decode, transform and join named sources. With `skip`, those that cannot be read are listed and left out."""
        with new_tensors_on(CPU):
            return self._batch(named, skip, with_keys)

    def _batch(self, named: Iterable[tuple[Any, object]], skip: bool, with_keys: bool) -> Batch:
        batch, features, long_clips = Batch(), {}, []
        for row, (source, name) in enumerate(named):
            place = len(batch.rows)
            try:
                decoded = self.read(source, name)
                if not self.window or len(decoded.value) <= self.window:
                    features[place] = self._transformed(decoded.value, name)
            except UnreadableError as error:
                if not skip:
                    raise
                batch.unreadable[row] = error.reason
                continue
            if place not in features:
                # It is decoded again when its turn comes, because a batch of such clips would not fit in memory.
                long_clips.append({"rows": torch.tensor([place]), "windows": partial(self._windows, source, name)})
            elif self.is_image and _is_plain(features[place]):  # a crop can leave nothing of the subject
                decoded.doubts.append(Doubt.BLANK)
            elif self.is_image and self._crops_ends(*decoded.value.size):
                decoded.doubts.append(Doubt.CROPPED)
            batch.rows.append(row)
            batch.names.append(name)
            batch.doubts.append(sorted(set(decoded.doubts)))
            batch.contents.append(decoded.content)
            del decoded
        if features:
            with naming([batch.names[place] for place in features]):
                batch.inputs = self.steps.collate(list(features.values()))
        if with_keys:
            batch.keys = [
                self.key_of(features[place]) if place in features else content
                for place, content in enumerate(batch.contents)
            ]
        if long_clips:
            others = [{"rows": torch.tensor(list(features)), "inputs": batch.inputs}] if features else []
            batch.inputs = others + long_clips
        return batch

    def batch_by_side(self, named: Sequence[tuple[Any, object]], sides: Sequence[str], *, skip: bool = False) -> Batch:
        """`batch`, with each source under the steps of its own side."""
        sides = list(map(check_side, sides))
        batch, read = Batch(), []
        found: dict[int, Any] = {}
        for side in dict.fromkeys(sides):
            rows = [row for row, own in enumerate(sides) if own == side]
            part = self.sides[side].batch([named[row] for row in rows], skip=skip)
            kept = [rows[row] for row in part.rows]
            found |= dict(zip(kept, zip(part.names, part.doubts, part.contents, strict=True), strict=True))
            read += [(kept, part.inputs)] if kept else []
            batch.unreadable |= {rows[row]: reason for row, reason in part.unreadable.items()}
        batch.rows = sorted(found)
        batch.names, batch.doubts, batch.contents = ([found[row][column] for row in batch.rows] for column in range(3))
        batch.inputs = [{"rows": torch.tensor(kept), "inputs": inputs} for kept, inputs in read] or None
        return batch

    def key_of(self, features: Any) -> Hashable:
        """A key for what the model is given of one input. Unlike an embedding, it is the same in any batch."""
        return digest_of(self.steps.collate([features]))

    def _transformed(self, value: Any, name: object) -> Any:
        """An input's features. A transform refuses an input by raising, or by giving None as face detectors do."""
        try:
            features = self.steps.transform(value)
        except Exception as error:
            if isinstance(error, _MISTAKES) or is_out_of_memory(error):
                with naming([name]):  # entered only now, since that takes longer than a short text does
                    raise
            reason = f"the transform refused it: {str(error).rstrip('.') or type(error).__name__}"
            raise UnreadableError.of([cannot_read(name, reason)], reason) from error
        if features is None:
            reason = "the transform gave nothing for it"
            raise UnreadableError.of([cannot_read(name, reason)], reason)
        return features

    def _crops_ends(self, width: int, height: int) -> bool:
        """Whether an image is at least twice as long as it is wide, and the transform drops the ends of such images."""
        aspect = min(max(width, height) // min(width, height), _MOST_TRIAL_ASPECT)
        if aspect < 2:
            return False
        shape = (aspect, 1) if height > width else (1, aspect)
        if shape not in self._crops_by_shape:
            self._crops_by_shape[shape] = _ignores_ends(self.steps.transform, *shape)
        return self._crops_by_shape[shape]

    def _windows(self, source: Any, name: object) -> Iterator[Any]:
        """A batch of one for each of a long clip's windows, which are of equal length."""
        clip = self.read(source, name).value
        for window in np.array_split(clip, -(-len(clip) // (self.window or len(clip)))):
            with new_tensors_on(CPU):
                inputs = self.steps.collate([self.steps.transform(window)])
            yield inputs


def cannot_read(name: object, reason: str) -> str:
    """The message for one unreadable input."""
    return f"Cannot read {name}: {reason}."


def is_out_of_memory(error: BaseException) -> bool:
    """torch's CPU allocator raises a plain RuntimeError, and image codecs say it in their own words."""
    wordings = ("allocate memory", "out of memory", "memory allocation", "bad_alloc")
    said = str(getattr(error, "strerror", None) or error).lower()
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(each in said for each in wordings)


@contextmanager
def naming(names: Sequence[object]) -> Iterator[None]:
    """Make an error of a transform or a model say which inputs it met, and keep its type."""
    try:
        yield
    except Exception as error:
        listed = ", ".join(map(str, names[:3])) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
        note = f"This happened while embedding {listed}."
        if type(error) in (ValueError, RuntimeError, MemoryError):
            error.args = (f"{error} {note}".strip(),)
        else:
            error.add_note(note)
        raise


def _most_samples(recipe: Recipe) -> int | None:
    seconds = recipe.preprocessing.get("max_seconds")
    return seconds and seconds * recipe.sampling_rate


def digest_of(inputs: Any) -> Hashable:
    """A key that is equal for equal tensors, in any nesting. What is of an unknown type equals nothing."""
    if isinstance(inputs, Mapping):
        inputs = list(inputs.items())
    if isinstance(inputs, list | tuple):
        return tuple(map(digest_of, inputs))
    if isinstance(inputs, Tensor) and inputs.layout == torch.strided and not inputs.is_meta:
        values = inputs.detach().cpu().contiguous().flatten().view(torch.uint8)
        return inputs.shape, sha256(values.numpy().data).digest()
    return inputs if isinstance(inputs, str | int | float | None) else object()


def _ignores_ends(transform: Callable[[Any], Any], rows: int, columns: int) -> bool:
    """Whether the outer fifths of a long image play no part. Each library states its crop otherwise, so it is tried."""
    long_side = max(rows, columns) * _TRIAL_SIDE
    whole = fixed_bytes("crop", long_side * _TRIAL_SIDE * 3).reshape(long_side, _TRIAL_SIDE, 3)
    middle = whole.copy()
    middle[: long_side // 5] = middle[-(long_side // 5) :] = 0
    found = []
    # Under two seeds, a crop that is drawn at random for training is not taken for a fixed one.
    for seed, pixels in enumerate((whole, middle)):
        try:
            with PrivateRandomness(seed):
                features = transform(Image.fromarray(pixels if rows > columns else pixels.swapaxes(0, 1)))
        except Exception:  # a user's own transform may take only the images that it was written for
            return False
        found.append(object() if features is None else digest_of(features))
    return found[0] == found[1]


def _is_plain(pixels: Any) -> bool:
    if not isinstance(pixels, Tensor) or pixels.ndim != 3 or not pixels.is_floating_point() or pixels[0].numel() < 2:
        return False
    return bool((pixels.amax(dim=(1, 2)) == pixels.amin(dim=(1, 2))).all())


@dataclass(frozen=True)
class Collator:
    """From rows of a data set to a batch, with one warning for each kind of input that could pass for others.

    With `skip` it neither raises nor warns: the batch has the identity and the reason of each row that was left out
    under `unreadable`, and each kept row's `doubts`.
    """

    preprocessor: Any
    modality: str
    skip: bool = False
    _told: set[str] = field(default_factory=set, compare=False)

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        named = [(row[self.modality], row["sample_id"]) for row in rows]
        if self.preprocessor.sides:
            read = self.preprocessor.batch_by_side(named, [row["side"] for row in rows], skip=self.skip)
        else:
            read = self.preprocessor.batch(named, skip=self.skip)
        labels = {plural: [rows[row][name] for row in read.rows] for plural, name in HEADERS.items() if name in rows[0]}
        if self.skip:
            unreadable = [(rows[row]["identity"], reason) for row, reason in read.unreadable.items()]
            return {"inputs": read.inputs, **labels, "unreadable": unreadable, "doubts": read.doubts}
        warn_about(read.names, [[each for each in own if each not in self._told] for own in read.doubts])
        self._told.update(*read.doubts)
        return {"inputs": read.inputs, **labels}


def require_fit(encoder: Any, modality: str, has_sides: bool) -> None:
    """Refuse data of another modality than the encoder's, or without sides if it has a prompt for each."""
    if encoder.modality != modality:
        raise ValueError(
            f"The data is {modality}, but the encoder embeds {encoder.modality}. Choose an encoder for {modality}."
        )
    if encoder.preprocessor.sides and not has_sides:
        raise ValueError(encoder_match.NEEDS_SIDES)
